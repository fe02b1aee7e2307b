"""The layouts of MX checkpoints, and the recipe that ours record beside them. Every later release must read these."""

import dataclasses
import reprlib
from pathlib import Path

from uncann.models.layouts import modelopt
from uncann.models.layouts.block_fp8 import BlockFP8
from uncann.models.layouts.compressed_tensors import CompressedTensors
from uncann.models.layouts.gpt_oss import GptOss
from uncann.models.layouts.layout import Layout, Source
from uncann.models.layouts.modelslim import ModelSlim
from uncann.models.layouts.quark import Quark
from uncann.models.reading import CONFIG, read_json, read_record
from uncann.models.recipe import CALIBRATION_TOKENS, Recipe
from uncann.models.writing import write_json

LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in (CompressedTensors(), ModelSlim())}
_METHODS: dict[str, Source] = {
    CompressedTensors.name: LAYOUTS[CompressedTensors.name],
    "mxfp4": GptOss(),
    "fp8": BlockFP8(),
    "quark": Quark(),
    "modelopt": modelopt.ModelOpt(CONFIG),
}
"""By the `quant_method` of the configuration."""
FILES = [CONFIG, ModelSlim.file, modelopt.FILE]
"""All that `find_layout` reads."""
RECIPE = "mx_recipe.json"
_PLAIN, _ROTATED = "uncann-recipe-v1", "uncann-recipe-v2"
"""A release that knows only the first ignores fields that are new to it, and would run rotated weights as plain."""
_FORMATS = {
    _PLAIN: {"method": "rtn", "rotate": False, "calibration_tokens": CALIBRATION_TOKENS, "seed": 0},
    _ROTATED: {},
}


def find_layout(folder: Path) -> Source | None:
    """A checkpoint's layout, or None if it is not quantised. One that is quantised some other way is refused."""
    if (folder / ModelSlim.file).exists():
        return LAYOUTS[ModelSlim.name]
    if not (description := read_json(folder / CONFIG).get("quantization_config")):
        return modelopt.ModelOpt(modelopt.FILE) if (folder / modelopt.FILE).exists() else None
    method = description.get("quant_method") if isinstance(description, dict) else description
    if not isinstance(description, dict) or not isinstance(method, str) or method not in _METHODS:
        raise ValueError(
            f"{folder / CONFIG} says that the model is quantised already, by {reprlib.repr(method)}, and only the MX "
            "checkpoints of compressed-tensors, msModelSlim, gpt-oss, DeepSeek, Quark and ModelOpt can be read"
        )
    return _METHODS[method]


def check_unquantised(folder: Path) -> None:
    if layout := find_layout(folder):
        raise ValueError(f"model must not be quantised already, but {folder / layout.file} says that it is")


def write_recipe(folder: Path, recipe: Recipe) -> None:
    """Write the recipe to a file of its own, as neither layout has a place for scale rules and roundings."""
    write_json(folder / RECIPE, {"format": _ROTATED if recipe.rotate else _PLAIN, **dataclasses.asdict(recipe)})


def read_recipe(folder: Path) -> Recipe | None:
    """The recipe that uncann recorded, or None if another tool wrote the folder."""
    return read_record(folder / RECIPE, _FORMATS, Recipe)
