"""NVIDIA ModelOpt's layout, which is only read."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from uncann.models.fusion import experts_of
from uncann.models.layouts.layout import Scheme, Source, expect
from uncann.models.reading import CONFIG, read_json
from uncann.models.recipe import Recipe
from uncann.mx.formats import BLOCK

FILE = "hf_quant_config.json"
"""It says the same as the configuration, where older releases said nothing."""
_RECIPES = {  # its scale is the power of two at or above the block's maximum over the format's
    "MXFP8": Recipe("e4m3", "e4m3", "rceil"),
    "MXFP4": Recipe("e2m1", "e2m1", "rceil"),
    "W4A16_MXFP4": Recipe("e2m1"),
}
_MIXED = "MIXED_PRECISION"


def _scheme(prefix: str, config: dict[str, Any], *others: str) -> Scheme:
    expect(f"{prefix}quant_algo", algorithm := str(config.get("quant_algo")).upper(), *_RECIPES, *others)
    expect(f"{prefix}group_size", config.get("group_size") or BLOCK, BLOCK)
    return Scheme(_RECIPES[algorithm])


class ModelOpt(Source):
    name = "modelopt"

    def __init__(self, file: str) -> None:
        self.file = file

    def read(self, folder: Path, layers: Collection[str]) -> dict[str, Scheme]:
        """Each layer's scheme. `exclude_modules` is not needed: a layer that it names has no codes."""
        description = read_json(folder / self.file)
        description = description["quantization_config"] if self.file == CONFIG else description
        description = description.get("quantization", description)
        if extra := next(filter(description.get, ("kv_cache_quant_algo", "kv_cache_scheme")), None):
            raise ValueError(f"only linear layers may be quantised, but it has a {extra}")
        if description.get("quant_algo") != _MIXED:
            return dict.fromkeys(layers, _scheme("", description, _MIXED))
        listed = {name: _scheme(f"{name}'s ", config) for name, config in description["quantized_layers"].items()}
        return {layer: found for layer in layers if (found := listed.get(layer) or listed.get(experts_of(layer)))}
