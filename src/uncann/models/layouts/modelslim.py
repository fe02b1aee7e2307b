"""msModelSlim's layout, which vllm-ascend reads. It follows their sources, and has not been loaded on an NPU."""

import reprlib
from collections.abc import Collection
from pathlib import Path
from types import MappingProxyType
from typing import Any

from uncann.models.layouts.layout import SCALES, Layout
from uncann.models.reading import read_json
from uncann.models.recipe import Recipe
from uncann.models.writing import write_json
from uncann.mx.formats import BLOCK

_SCHEMES = {"e4m3": "W8A8_MXFP8", "e2m1": "W4A4_MXFP4"}
_FORMATS = {scheme: fmt for fmt, scheme in _SCHEMES.items()}
_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def _fused_into(layer: str) -> str:
    """vLLM makes one module of q, k and v, one of gate and up, and one of all a layer's experts."""
    before, experts, _ = layer.partition(".experts.")
    parent, _, last = layer.rpartition(".")
    return before + experts if experts else f"{parent}.{_FUSED.get(last, last)}"


def _as_run(weights: Any, activations: Any) -> Recipe:
    """With the rule and the rounding that vllm-ascend has for activations."""
    return Recipe(weights, activations, activation_rounding="round" if activations == "e2m1" else "rint")


class ModelSlim(Layout):
    name, file, stem = "modelslim", "quant_model_description.json", "quant_model_weights"
    codes = MappingProxyType(dict.fromkeys(_SCHEMES, "weight"))
    ragged = float32_biases = True

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe.weights not in _SCHEMES:
            raise ValueError(f"--fmt must be e4m3 or e2m1, as modelslim has no other, got {recipe.weights!r}")
        if recipe.activations != recipe.weights:
            schemes, got = " and ".join(_FORMATS), recipe.activations or "none"
            raise ValueError(f"--activations must be 'same', as modelslim has only {schemes}, got {got!r}")

    def check_layers(self, quantised: Collection[str], left: Collection[str]) -> None:
        modules = {_fused_into(layer): layer for layer in quantised}
        for layer in left:
            if other := modules.get(_fused_into(layer)):
                raise ValueError(
                    f"modelslim cannot quantise {other} without {layer}, as vLLM fuses them: --skip both or neither"
                )

    def write(
        self, folder: Path, recipe: Recipe, quantised: Collection[str], left: Collection[str], tensors: Collection[str]
    ) -> None:
        scheme = _SCHEMES[recipe.weights]
        kinds = dict.fromkeys([*tensors, *(f"{layer}.weight" for layer in left)], "FLOAT")  # a tied head has no tensor
        kinds |= {f"{layer}.{part}": scheme for layer in quantised for part in ("weight", SCALES)}
        header = {"version": "1.0.0", "model_quant_type": scheme, "group_size": BLOCK, "metadata": {}}
        write_json(folder / self.file, header | dict(sorted(kinds.items())))

    def read(self, folder: Path, layers: Collection[str]) -> dict[str, Recipe]:
        description, recipes = read_json(folder / self.file), {}
        if (size := description.get("group_size") or BLOCK) != BLOCK:
            raise ValueError(f"group_size must be {BLOCK}, got {reprlib.repr(size)}")
        for layer in layers:
            if (scheme := description.get(f"{layer}.weight", "FLOAT")) == "FLOAT":
                continue
            if scheme not in _FORMATS:
                raise ValueError(f"{layer} must be {', '.join(_FORMATS)} or FLOAT, got {reprlib.repr(scheme)}")
            recipes[layer] = _as_run(_FORMATS[scheme], _FORMATS[scheme])
        return recipes
