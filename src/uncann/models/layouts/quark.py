"""AMD Quark's layout, which is only read."""

import functools
import reprlib
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from uncann.models.layouts.layout import Scheme, Source, expect
from uncann.models.reading import CONFIG, read_json
from uncann.models.recipe import Recipe
from uncann.mx.formats import BLOCK, FormatName, ScaleRule

_FORMATS: dict[str, FormatName] = {"fp4": "e2m1", "fp8_e4m3": "e4m3"}
_RULES: dict[str, ScaleRule] = {"even": "even", "floor": "floor", "ceil": "rceil"}
"""By `scale_calculation_mode`. Its "ceil" rounds the block's maximum up to a power of two, and "rceil" is closest."""


def _one(name: str, steps: Any) -> Any:
    """The only quantiser in `steps`. A longer list is a chain of quantisers, as NVFP4 has."""
    if isinstance(steps, list) and len(steps) != 1:
        raise ValueError(f"{name} must be MXFP4 or MXFP8, with one level of scales, got {len(steps)}")
    return steps[0] if isinstance(steps, list) else steps


def _format(name: str, spec: dict[str, Any], *, dynamic: bool) -> tuple[FormatName, tuple[int, int]]:
    subject = f"{name} must be MXFP4 or MXFP8, so its"
    expect(f"{subject} dtype", spec["dtype"], *_FORMATS)
    expect(f"{subject} is_dynamic", spec["is_dynamic"], dynamic)
    if spec["qscheme"] == "per_block" and not dynamic:
        expect(f"{subject} scale_type", spec.get("scale_type"), "float8_e8m0fnu")
        return _FORMATS[spec["dtype"]], tuple(spec["block_size"])
    expect(f"{subject} qscheme", spec["qscheme"], "per_group")
    expect(f"{subject} group_size", spec["group_size"], BLOCK)
    expect(f"{subject} scale_format", spec.get("scale_format"), "e8m0")
    expect(f"{subject} ch_axis", spec.get("ch_axis", -1), -1, *(() if dynamic else (1,)))
    return _FORMATS[spec["dtype"]], (1, BLOCK)


def _scheme(name: str, config: dict[str, Any]) -> Scheme | None:
    if extra := next(filter(config.get, ("output_tensors", "bias")), None):
        raise ValueError(f"{name} must quantise only weights and inputs, but has {extra}")
    if not config["weight"]:
        return None
    weights, block = _format(f"{name}'s weight", _one(f"{name}'s weight", config["weight"]), dynamic=False)
    if not config.get("input_tensors"):
        return Scheme(Recipe(weights), block)
    inputs = _one(name := f"{name}'s input_tensors", config["input_tensors"])
    activations, _ = _format(name, inputs, dynamic=True)
    expect(f"the scale_calculation_mode of {name}", mode := inputs.get("scale_calculation_mode") or "even", *_RULES)
    return Scheme(Recipe(weights, activations, _RULES[mode]), block)


class Quark(Source):
    name = "quark"

    def read(self, folder: Path, layers: Collection[str]) -> dict[str, Scheme]:
        """Each layer's scheme. `exclude` is not needed: a layer that it names has no codes."""
        description = read_json(folder / CONFIG)["quantization_config"]
        export = description["export"]
        expect("export's weight_format", export.get("weight_format", "real_quantized"), "real_quantized")
        if cached := export.get("kv_cache_group") or description.get("kv_cache_quant_config"):
            raise ValueError(f"only linear layers may be quantised, but so is the cache of {reprlib.repr(cached)}")
        if description.get("softmax_quant_spec"):
            raise ValueError("only linear layers may be quantised, but it has a softmax_quant_spec")
        by_name = description.get("layer_quant_config") or {}
        by_type = description.get("layer_type_quant_config") or {}
        if not (isinstance(by_name, dict) and isinstance(by_type, dict)):
            got = f"{reprlib.repr(by_name)} and {reprlib.repr(by_type)}"
            raise ValueError(f"layer_quant_config and layer_type_quant_config must be JSON objects, got {got}")

        @functools.cache
        def scheme(pattern: str | None) -> Scheme | None:
            if pattern:
                return _scheme(f"layer_quant_config's {pattern}", by_name[pattern])
            if "Linear" in by_type:
                return _scheme("layer_type_quant_config's Linear", by_type["Linear"])
            return _scheme("global_quant_config", description["global_quant_config"])

        wildcards = [pattern for pattern in by_name if not set(pattern).isdisjoint("*?[")]

        def find(layer: str) -> Scheme | None:
            matches = (pattern for pattern in wildcards if fnmatchcase(layer, pattern))
            return scheme(layer if layer in by_name else next(matches, None))

        return {layer: found for layer in layers if (found := find(layer))}
