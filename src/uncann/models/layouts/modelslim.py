"""msModelSlim's layout, which vllm-ascend reads. It has been loaded on the emulated chip, and not on an NPU."""

import reprlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from uncann.models.fusion import experts_of
from uncann.models.layouts import deepseek_on_ascend
from uncann.models.layouts.layout import SCALES, Choice, Layout, Scheme
from uncann.models.reading import read_json
from uncann.models.recipe import Recipe
from uncann.models.writing import write_json
from uncann.mx.formats import BLOCK

_FORMATS = {"W8A8_MXFP8": ("e4m3", "e4m3"), "W4A8_MXFP": ("e2m1", "e4m3"), "W4A4_MXFP4": ("e2m1", "e2m1")}
"""Of the weights and the activations. A model that mixes schemes goes by the last of them here."""
_SCHEMES: dict[tuple[str, str | None], str] = {formats: scheme for scheme, formats in _FORMATS.items()}
_NEVER_SPLIT = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}
"""Every architecture fuses these, and its experts. The other groups hold for some, so they get a warning."""


class ModelSlim(Layout):
    name, file, stem = "modelslim", "quant_model_description.json", "quant_model_weights"
    read_by_transformers, float32_biases = False, True

    def as_run(self, weights: Any, activations: Any) -> Recipe:
        return Recipe(weights, activations, activation_rounding="round" if activations == "e2m1" else "rint")

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe.weights not in self.codes:
            raise ValueError(f"--fmt must be e4m3 or e2m1, as modelslim has no other, got {recipe.weights!r}")
        if (recipe.weights, recipe.activations) not in _SCHEMES:
            schemes, got = ", ".join(_FORMATS), recipe.activations or "none"
            raise ValueError(f"--activations must be 'same' or 'e4m3', as modelslim has only {schemes}, got {got!r}")
        if recipe.rotate:
            raise ValueError(
                "--layout must be compressed-tensors for weights that are rotated, as by --rotate: "
                "modelslim cannot express a rotation of each block"
            )

    def misfit(self, layer: str, width: int, recipe: Recipe) -> str | None:
        if recipe.activations == "e2m1":
            return f"a width of {width}, and FP4 needs an even one" if width % 2 else None
        paired = "W4A8" if recipe.weights == "e2m1" else experts_of(layer) and "MXFP8 experts"
        if paired and width % (2 * BLOCK):  # it groups their scales in pairs, without padding
            return f"a width of {width}, and vllm-ascend needs a multiple of {2 * BLOCK} for {paired}"
        return None

    def check_choice(self, choice: Choice) -> list[str]:
        split = list(choice.split(choice.fused))
        for layer, other in split:
            if experts_of(layer) or {name.rpartition(".")[2] for name in (layer, other)} <= _NEVER_SPLIT:
                raise ValueError(
                    f"vllm-ascend cannot load {layer} quantised without {other}, as vLLM fuses them{choice.remedy}"
                )
        warnings = [
            f"vllm-ascend will refuse the output, as it fuses {layer} with {other}{choice.remedy}"
            for layer, other in split[:1]
        ]
        recipe = choice.recipe
        if recipe.scale_rule != "floor":
            warnings.append(
                f"vllm-ascend scales activations by the floor rule, and only uncann will use {recipe.scale_rule}"
            )
        if recipe.activations == "e2m1" and recipe.activation_rounding != "round":
            warnings.append(
                "vllm-ascend rounds FP4 activations' ties away from zero: "
                "--activation-rounding round makes uncann agree"
            )
        return [*warnings, *deepseek_on_ascend.warnings(choice, grouped_format="e4m3")]

    def write(self, folder: Path, choice: Choice, tensors: Collection[str]) -> None:
        left = (*choice.left, *choice.stacked_experts())
        kinds = dict.fromkeys([*tensors, *(f"{layer}.weight" for layer in left)], "FLOAT")  # a tied head has no tensor
        for recipe, layers in choice.by_recipe().items():
            scheme = _SCHEMES[recipe.weights, recipe.activations]
            kinds |= {f"{layer}.{part}": scheme for layer in layers for part in ("weight", SCALES)}
        scheme = [name for name in _FORMATS if name in kinds.values()][-1]
        header = {"version": "1.0.0", "model_quant_type": scheme, "group_size": BLOCK, "metadata": {}}
        write_json(folder / self.file, header | dict(sorted(kinds.items())))

    def read(self, folder: Path, layers: Collection[str]) -> dict[str, Scheme]:
        description, schemes = read_json(folder / self.file), {}
        if (size := description.get("group_size") or BLOCK) != BLOCK:
            raise ValueError(f"group_size must be {BLOCK}, got {reprlib.repr(size)}")
        for layer in layers:
            if (scheme := description.get(f"{layer}.weight", "FLOAT")) == "FLOAT":
                continue
            if scheme not in _FORMATS:
                raise ValueError(f"{layer} must be {', '.join(_FORMATS)} or FLOAT, got {reprlib.repr(scheme)}")
            schemes[layer] = Scheme(self.as_run(*_FORMATS[scheme]))
        return schemes
