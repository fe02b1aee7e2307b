"""The compressed-tensors layout, which transformers, vLLM and vllm-ascend read."""

import reprlib
from collections.abc import Collection, Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import Tensor

from uncann.models.fusion import experts_of
from uncann.models.layouts import deepseek_on_ascend, readers, transforms
from uncann.models.layouts.layout import Choice, Layout, Scheme
from uncann.models.layouts.targets import Targets
from uncann.models.reading import CONFIG, read_json
from uncann.models.recipe import Recipe
from uncann.models.writing import write_json
from uncann.mx.formats import BLOCK, FORMATS
from uncann.mx.tensor import MXTensor

_PACKINGS = {"e4m3": "mxfp8-quantized", "e2m1": "mxfp4-pack-quantized"}
_PRESETS = {
    "MXFP8": ("e4m3", "e4m3"),
    "MXFP8A16": ("e4m3", None),
    "MXFP4": ("e2m1", "e2m1"),
    "MXFP4A16": ("e2m1", None),
}
_BLOCKS = {"type": "float", "strategy": "group", "group_size": BLOCK, "symmetric": True}
_NOT_RUN = ("kv_cache_scheme", "sparsity_config")


def _arguments(fmt: str, *, dynamic: bool) -> dict[str, Any]:
    return {"num_bits": FORMATS[fmt].bits, **_BLOCKS, "dynamic": dynamic, "scale_dtype": "torch.uint8"}


def _format(name: str, arguments: dict[str, Any], *, dynamic: bool) -> str:
    fmt = "e2m1" if arguments["num_bits"] == 4 else "e4m3"
    implied = {"strategy": "group", "symmetric": True, "dynamic": False, "scale_dtype": "torch.uint8"}
    for key, expected in _arguments(fmt, dynamic=dynamic).items():
        if (found := implied.get(key) if arguments.get(key) is None else arguments[key]) != expected:
            raise ValueError(f"{name} must be MXFP4 or MXFP8, whose {key} is {expected!r}, got {reprlib.repr(found)}")
    return fmt


def _targets(choice: Choice) -> dict[Recipe, list[str]]:
    """What each recipe applies to. A class serves for one, since a pattern or a name counts for more."""
    groups, targets = choice.by_recipe(), {}
    experts = sorted(filter(experts_of, choice.quantised))
    for recipe, layers in sorted(groups.items(), key=lambda group: -len(group[1])):
        if layers == experts and len(groups) > 1:  # transformers looks for this word in a pattern
            targets[recipe] = [r"re:.*\.experts\.\d+\."]
        else:
            targets[recipe] = readers.all_names(choice, layers) if ["Linear"] in targets.values() else ["Linear"]
    return targets


class CompressedTensors(Layout):
    name = "compressed-tensors"
    codes = MappingProxyType({"e4m3": "weight", "e2m1": "weight_packed"})
    read_by_transformers, float32_biases = True, False

    def as_run(self, weights: Any, activations: Any) -> Recipe:
        # Its scales step up from a significand of 1.75 on. For FP4 that is "even"; for FP8, "rceil" but at 1.75 itself.
        return Recipe(weights, activations, "even" if activations == "e2m1" else "rceil")

    def check_recipe(self, recipe: Recipe) -> None:
        for flag, fmt in (("--fmt", recipe.weights), ("--activations", recipe.activations)):
            if fmt and fmt not in _PACKINGS:
                raise ValueError(f"{flag} must be e4m3 or e2m1, as compressed-tensors has no other, got {fmt!r}")

    def misfit(self, layer: str, width: int, recipe: Recipe) -> str | None:
        return f"a width of {width}, and {self.name} needs a multiple of {BLOCK}" if width % BLOCK else None

    def check_choice(self, choice: Choice) -> list[str]:
        return [
            *transforms.warnings(choice),
            *readers.transformers_warnings(choice),
            *readers.vllm_warnings(choice),
            *deepseek_on_ascend.warnings(choice, grouped_format=None),
        ]

    def tensors(self, layer: str, weight: MXTensor, recipe: Recipe) -> Iterator[tuple[str, Tensor]]:
        yield from super().tensors(layer, weight, recipe)
        if recipe.rotate:
            yield transforms.matrix_name(layer), transforms.hadamard()

    def write(self, folder: Path, choice: Choice, tensors: Collection[str]) -> None:
        groups = [
            {
                "targets": targets,
                "format": _PACKINGS[recipe.weights],
                "weights": _arguments(recipe.weights, dynamic=False),
                "input_activations": recipe.activations and _arguments(recipe.activations, dynamic=True),
            }
            for recipe, targets in _targets(choice).items()
        ]
        # Readers go by each group's own format. vllm-ascend 0.35 sees a group's activations only under this name.
        is_mixed = any(group["format"] != groups[0]["format"] or group["input_activations"] for group in groups)
        description: dict[str, Any] = {
            "quant_method": self.name,
            "format": "mixed-precision" if is_mixed else groups[0]["format"],
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": readers.ignored(choice),
        }
        if transforms.is_needed(choice):
            description["transform_config"] = transforms.describe(choice)
        if readers.why_decoded_early(choice):
            description["dequantize"] = True
        write_json(folder / CONFIG, read_json(folder / CONFIG) | {"quantization_config": description})

    def _group(self, name: str, group: Any, version: str) -> tuple[Targets, Scheme]:
        if isinstance(group, list):
            if name.upper() not in _PRESETS:
                raise ValueError(f"the scheme must be MXFP4 or MXFP8, got {reprlib.repr(name)}")
            targets, (weights, activations) = group, _PRESETS[name.upper()]
        else:
            if group.get("output_activations"):
                raise ValueError(f"{name} must not quantise its outputs, but has output_activations")
            targets, inputs = group["targets"], group.get("input_activations")
            weights = _format(f"{name}'s weights", group["weights"], dynamic=False)
            activations = _format(f"{name}'s activations", inputs, dynamic=True) if inputs else None
        if weights == "e2m1" and version.startswith("0.13."):
            raise ValueError("compressed-tensors 0.13 wrote MXFP4 scales 4 times too small: quantise the model again")
        return Targets(targets), Scheme(self.as_run(weights, activations))

    def read(self, folder: Path, layers: Collection[str]) -> dict[str, Scheme]:
        description = read_json(folder / CONFIG)["quantization_config"]
        if (status := description.get("quantization_status")) != "compressed":
            raise ValueError(f"quantization_status must be 'compressed', got {reprlib.repr(status)}")
        if extra := next(filter(description.get, _NOT_RUN), None):
            raise ValueError(f"only linear layers may be quantised, but it has a {extra}")
        version = str(description.get("version"))
        groups = [self._group(name, group, version) for name, group in description["config_groups"].items()]
        ignored, schemes = Targets(description.get("ignore") or ()), {}
        for layer in layers:
            targets, scheme = max(groups, key=lambda group: group[0].closeness(layer))
            if targets.closeness(layer) and not ignored.closeness(layer):
                schemes[layer] = scheme
        return schemes

    def rotations(self, folder: Path, layers: Collection[str]) -> dict[str, str]:
        config = read_json(folder / CONFIG)["quantization_config"].get("transform_config")
        return transforms.rotations(config, layers) if config else {}
