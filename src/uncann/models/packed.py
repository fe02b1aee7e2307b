"""A model straight from an MX checkpoint. Its linear layers never exist as floats."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from uncann.models import matrices
from uncann.models.assembly import Assembly
from uncann.models.layouts.layout import Source
from uncann.models.naming import Naming
from uncann.models.reading import GENERATION, blaming, read_json
from uncann.models.shards import FLOAT_DTYPES, Shards
from uncann.models.stored import Stored
from uncann.mx.tensor import MXTensor
from uncann.obfuscation import paths
from uncann.runtime.checks import FLOATS, either


def check_tensors(stored: Stored, naming: Naming) -> None:
    """Check by the headers that the checkpoint has all that the model needs."""
    outline = stored.outline
    outline.require_names(naming.missing(outline.entries))
    layers = [name.removesuffix(".weight") for name in outline.entries if name.endswith(".weight")]
    linears = {layer: names for layer in layers if (names := naming.layers(layer))}
    packed = {f"{layer}.weight": naming.matrix_shape(layer) for layer in stored.layers if layer in linears}
    outline.require(naming.shapes(outline.entries) | packed)
    for name, entry in outline.entries.items():
        if entry.dtype not in FLOAT_DTYPES and naming.holds_floats(name):
            path = outline.folder / entry.file
            raise ValueError(f"cannot load {path}: {name} must be {either(FLOAT_DTYPES)}, got {entry.dtype}")
    plain = [layer for layer, names in linears.items() if isinstance(naming.survey.modules[names[0]], nn.Linear)]
    # A router is a linear layer to vLLM and to earlier releases of transformers, and so to a transform that they wrote.
    stored.check_left({*plain, *(layer for layer in layers if matrices.role(layer) == matrices.ROUTER)})


def read_generation(folder: Path) -> Any:
    """The settings for `generate`, or None if the folder has none."""
    if not paths.exists(path := folder / GENERATION):
        return None
    settings = read_json(path)
    with blaming(path):
        return transformers.GenerationConfig.from_dict(settings)


def read_model(shards: Shards, source: Source, config: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
    """The model of an MX checkpoint, patched as by `patch` with the checkpoint's recipe."""
    dtype = dtype or (config.dtype if config.dtype in FLOATS else shards.float_dtype)
    stored, assembly = Stored(shards, source), Assembly(shards.folder, config, dtype, device)
    check_tensors(stored, assembly.naming)
    for name in assembly.naming.unused(stored.outline.entries)[:1]:
        path = shards.folder / stored.outline.entries[name].file
        raise ValueError(f"cannot load {path}: it holds {name}, which is no part of an MX {config.model_type}")

    for file in shards.files:
        for name, tensor in stored.read(file):
            if isinstance(tensor, MXTensor):
                assembly.add_packed(name if source.stacked else f"{name}.weight", tensor, stored.layers[name].recipe)
            else:
                assembly.add(name, tensor)
    model = assembly.finish()
    if generation := read_generation(shards.folder):
        model.generation_config = generation
    return model
