"""A model straight from an MX checkpoint. Its linear layers never exist as floats."""

from typing import Any

import torch
import transformers
from torch import Tensor

from uncann.models import layouts
from uncann.models.assembly import Assembly
from uncann.models.layouts.layout import SCALES, Layout
from uncann.models.naming import Naming
from uncann.models.reading import GENERATION, blaming, read_json
from uncann.models.recipe import Recipe
from uncann.models.shards import FLOAT_DTYPES, Shards
from uncann.mx.formats import FORMATS, scales_shape
from uncann.mx.tensor import wrap
from uncann.obfuscation import paths
from uncann.runtime.checks import FLOATS, either

_CODES = {"e4m3": ("F8_E4M3",), "e2m1": ("U8",)}
_SCALES = ("U8", "F8_E8M0")


def _stored_layers(shards: Shards, naming: Naming) -> list[str]:
    """The linear layers that a description may call quantised, under their stored names.

    It may exempt a layer under the name that transformers gives it, so one that is renamed counts only with scales.
    """
    layers = dict.fromkeys(name.rpartition(".")[0] for name in shards.entries)
    found = ((layer, names) for layer in layers if (names := naming.layers(layer)))
    return [layer for layer, names in found if names == [layer] or f"{layer}.{SCALES}" in shards.entries]


def _check_tensors(shards: Shards, naming: Naming, layout: Layout, recipes: dict[str, Recipe]) -> None:
    """Check the tensors by their headers.

    A tensor too many, such as a zero point, would mean that the codes stand for something else.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    dtypes: dict[str, tuple[str, ...]] = {}
    for layer, recipe in recipes.items():
        (rows, width), fmt = naming.matrix_shape(layer), recipe.weights
        if width % 2 and "e2m1" in (fmt, recipe.activations):
            raise ValueError(f"cannot load {shards.folder}: {layer} must have an even width for FP4, got {width}")
        codes, scales = f"{layer}.{layout.codes[fmt]}", f"{layer}.{SCALES}"
        shapes |= {codes: (rows, width * FORMATS[fmt].bits // 8), scales: tuple(scales_shape((rows, width), -1))}
        dtypes |= {codes: _CODES[fmt], scales: _SCALES}
    others = [name for name in shards.entries if name not in shapes and not name.endswith(".weight_shape")]
    shards.require_names([*shapes, *naming.missing([*others, *(f"{layer}.weight" for layer in recipes)])])
    shards.require(shapes | naming.shapes(others))
    dtypes |= {name: tuple(FLOAT_DTYPES) for name in others if naming.holds_floats(name)}
    for name, allowed in dtypes.items():
        if (entry := shards.entries[name]).dtype not in allowed:
            path = shards.folder / entry.file
            raise ValueError(
                f"cannot load {path}: by {layout.file}, {name} must be {either(allowed)}, got {entry.dtype}"
            )
    # A layer that the model has no use for, such as one that predicts further tokens, may be quantised too.
    spare = {name.removesuffix(SCALES) for name in others if name.endswith(f".{SCALES}")}
    spare = {prefix for prefix in spare if not naming.place(f"{prefix}weight")}
    as_floats = (f"{prefix}weight" if (prefix := f"{name.rpartition('.')[0]}.") in spare else name for name in others)
    twice = [name for layer in recipes if (name := f"{layer}.weight") in shards.entries and name not in shapes]
    for name in [*twice, *naming.unused(as_floats)][:1]:
        path = shards.folder / shards.entries.get(name, shards.entries.get(f"{name}_scale")).file  # type: ignore[union-attr]
        raise ValueError(f"cannot load {path}: it holds {name}, which is no part of an MX {naming.config.model_type}")


def read_model(shards: Shards, layout: Layout, config: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Patched, as by `patch` with the checkpoint's recipe."""
    dtype = dtype or (config.dtype if config.dtype in FLOATS else shards.float_dtype)
    assembly = Assembly(shards.folder, config, dtype, device)
    recipes = layouts.layer_recipes(shards.folder, layout, _stored_layers(shards, assembly.naming))
    _check_tensors(shards, assembly.naming, layout, recipes)

    packed: dict[str, Tensor] = {}
    for file in shards.files:
        for name, tensor in shards.read(file):
            layer, _, part = name.rpartition(".")
            if layer in recipes and part in (layout.codes[recipes[layer].weights], SCALES):
                packed[name] = tensor.view(torch.uint8)
            else:
                assembly.add(name, tensor)
    for layer, recipe in recipes.items():
        codes, scales = (packed.pop(f"{layer}.{part}") for part in (layout.codes[recipe.weights], SCALES))
        assembly.add_packed(f"{layer}.weight", wrap(codes, scales, recipe.weights), recipe)
    model = assembly.finish()
    if paths.exists(path := shards.folder / GENERATION):
        settings = read_json(path)
        with blaming(path):
            model.generation_config = transformers.GenerationConfig.from_dict(settings)
    return model
