"""The layouts of MX checkpoints, and the recipe that ours record beside them. Every later release must read these."""

import dataclasses
import reprlib
from collections.abc import Collection
from pathlib import Path

from uncann.models.layouts.compressed_tensors import CompressedTensors
from uncann.models.layouts.layout import Layout
from uncann.models.layouts.modelslim import ModelSlim
from uncann.models.reading import CONFIG, read_json, read_record
from uncann.models.recipe import CALIBRATION_TOKENS, Recipe
from uncann.models.writing import write_json

LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in (CompressedTensors(), ModelSlim())}
FILES = [layout.file for layout in LAYOUTS.values()]
"""All that `find_layout` reads."""
RECIPE = "mx_recipe.json"
_PLAIN, _ROTATED = "uncann-recipe-v1", "uncann-recipe-v2"
"""A release that knows only the first ignores fields that are new to it, and would run rotated weights as plain."""
_FORMATS = {
    _PLAIN: {"method": "rtn", "rotate": False, "calibration_tokens": CALIBRATION_TOKENS, "seed": 0},
    _ROTATED: {},
}


def find_layout(folder: Path) -> Layout | None:
    """A checkpoint's layout, or None if it is not quantised. One that is quantised some other way is refused."""
    if (folder / ModelSlim.file).exists():
        return LAYOUTS[ModelSlim.name]
    if not (description := read_json(folder / CONFIG).get("quantization_config")):
        return None
    method = description.get("quant_method") if isinstance(description, dict) else description
    if method != CompressedTensors.name or not isinstance(description, dict):
        raise ValueError(
            f"{folder / CONFIG} says that the model is quantised already, by {reprlib.repr(method)}, "
            "and only MX checkpoints of compressed-tensors and msModelSlim can be read"
        )
    return LAYOUTS[CompressedTensors.name]


def check_unquantised(folder: Path) -> None:
    if layout := find_layout(folder):
        raise ValueError(f"model must not be quantised already, but {folder / layout.file} says that it is")


def write_recipe(folder: Path, recipe: Recipe) -> None:
    """Write the recipe to a file of its own, as neither layout has a place for scale rules and roundings."""
    write_json(folder / RECIPE, {"format": _ROTATED if recipe.rotate else _PLAIN, **dataclasses.asdict(recipe)})


def layer_recipes(folder: Path, layout: Layout, layers: Collection[str]) -> dict[str, Recipe]:
    """The layout says which layers are quantised, and to what. A recorded recipe adds how."""
    path = folder / layout.file
    try:
        recipes = layout.read(folder, layers)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except Exception as error:  # a field that is absent or of another type, or a pattern that does not compile
        raise ValueError(f"cannot load {path}: it is damaged ({type(error).__name__}: {error})") from error
    if not recipes:
        raise ValueError(f"cannot load {path}: it quantises none of the model's linear layers")
    if not (recorded := read_record(folder / RECIPE, _FORMATS, Recipe)):  # another tool wrote the folder
        return recipes
    for layer, recipe in recipes.items():
        if (recipe.weights, recipe.activations) != (recorded.weights, recorded.activations):
            raise ValueError(f"{folder / RECIPE} must agree with {layout.file}, but they differ on {layer}'s formats")
    return dict.fromkeys(recipes, recorded)
