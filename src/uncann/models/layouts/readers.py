"""What the readers of compressed-tensors need to be told of a checkpoint, and what they will not do with it.

transformers and vllm-ascend 0.35 are tested. What is said of vLLM 0.35 on GPUs was read from its sources.
"""

import itertools
import re
from collections.abc import Collection, Iterator

import torch

from uncann.models.fusion import experts_of
from uncann.models.layouts.layout import Choice
from uncann.models.rehearsal import CANNOT_LOAD, Reader
from uncann.mx.formats import BLOCK

_ACTIVATIONS: dict[tuple[str, str | None], str] = {
    ("e2m1", None): "vllm-ascend will refuse FP4 weights alone, and vLLM on Blackwell may quantise the activations",
    ("e2m1", "e4m3"): "vllm-ascend will load FP4 weights with FP8 activations only from --layout modelslim",
    ("e4m3", None): "vllm-ascend will refuse FP8 weights alone, and vLLM on Blackwell will quantise the activations",
    ("e4m3", "e2m1"): "vllm-ascend will refuse FP8 weights with FP4 activations, and vLLM will use FP8 ones or none",
}
"""The engines choose a kernel by the weights' format, and the activations' tells them only W4A8 from W4A4."""


def _linears(layers: Collection[str], reader: Reader) -> set[str]:
    """The linear layers among these, under the reader's names."""
    fed = reader.fed_by(f"{layer}.weight" for layer in layers)
    return {name for name in reader.linears if f"{name}.weight" in fed}


def _quantised_linears(choice: Choice, reader: Reader) -> set[str]:
    return _linears(choice.quantised, reader)


def all_names(choice: Choice, layers: Collection[str]) -> list[str]:
    """These layers as they are stored, and as transformers calls them."""
    return sorted({*layers, *(name for reader in choice.readers for name in _linears(layers, reader))})


def _has_fp4(choice: Choice) -> bool:
    return any(choice.recipe_of(layer).weights == "e2m1" for layer in choice.quantised)


def ignored(choice: Choice) -> list[str]:
    """The `ignore` list of the description.

    vLLM looks for the stored names. transformers takes every linear layer of its own naming to be quantised, unless it
    is listed, and fills at random one whose codes it does not find.
    """
    names, quantised = {*choice.left, *choice.stacked_experts()}, set()
    for reader in choice.readers:
        names |= reader.linears.keys()
        quantised |= _quantised_linears(choice, reader)
    return sorted(names - quantised - choice.quantised.keys())


def _conversion_fault(choice: Choice, reader: Reader, *, early: bool) -> str | None:
    """Why transformers would fail to convert the checkpoint's tensors as it loads them, if it would.

    A tensor that transformers splits, merges or reorders is decoded first, unless it goes to quantised layers.

    In 5.27 that decoder feeds one parameter only, takes FP8 to have a scale for each row, and beside FP4 weights drops
    all that are not packed.
    """
    packed = [] if early else [f"{name}.weight" for name in _quantised_linears(choice, reader)]
    decoding = [
        converter
        for converter in reader.converters
        if all(pattern.endswith(".weight") for pattern in converter.source_patterns)
        and not any(re.search(f"{converter.target_patterns[0]}$", name) for name in packed)
    ]
    for converter in decoding:
        if len(converter.target_patterns) > 1:
            name = converter.source_patterns[0].replace("\\", "").lstrip(".")
            return f"it fails to split {name} in any quantised model"
    has_fp4 = _has_fp4(choice)
    for layer in (*choice.quantised, *choice.left):
        if (place := reader.place(f"{layer}.weight")) and place.converter:
            is_decoded, is_quantised = any(place.converter is item for item in decoding), layer in choice.quantised
            if is_quantised and is_decoded and choice.recipe_of(layer).weights == "e4m3":
                return "it has no decoder for MXFP8 " + ("experts" if experts_of(layer) else f"in {layer}")
            if is_quantised and early and not is_decoded:
                return f"it does not decode {layer}"
            if not is_quantised and is_decoded and has_fp4:
                return f"it loses the unquantised {layer} beside MXFP4 weights"
    return None


def _fault(choice: Choice, *, early: bool) -> str | None:
    if early and len({choice.recipe_of(layer).weights for layer in choice.quantised if not experts_of(layer)}) > 1:
        return "it decodes all the layers outside the experts in one format"
    return next(filter(None, (_conversion_fault(choice, reader, early=early) for reader in choice.readers)), None)


def why_decoded_early(choice: Choice) -> str | None:
    """Why transformers must be told to decode the weights as it loads them, and not at the first call, if it must."""
    fp4 = [layer for layer in choice.quantised if choice.recipe_of(layer).weights == "e2m1"]
    for reader in choice.readers if fp4 else ():
        if reader.needs_weight_attribute(_linears(fp4, reader)):
            return f"it cannot set up {type(reader.model).__name__} with packed layers"
    if any(reader.model.config.model_type == "ctrl" for reader in choice.readers):
        return "CTRL changes the dtype of a buffer as it runs, which compressed-tensors undoes"
    if choice.dtype != torch.bfloat16 and not _fault(choice, early=True):
        return f"it would otherwise put bfloat16 layers into a {str(choice.dtype).removeprefix('torch.')} model"
    return None


def transformers_warnings(choice: Choice) -> Iterator[str]:
    early = why_decoded_early(choice)
    for layer, other in itertools.islice(choice.split(choice.merged), 1):
        yield f"{CANNOT_LOAD}, as it merges {layer} with {other}{choice.remedy}"
        return
    if fault := _fault(choice, early=bool(early)):
        yield f"{CANNOT_LOAD}, as {fault}"
    elif any(hasattr(reader.model, "load_speakers") for reader in choice.readers):
        yield f"{CANNOT_LOAD} until you copy spk_dict.pt there: uncann copies no pickles"
    elif early and any(recipe.activations for recipe in choice.by_recipe()):
        yield f"transformers will decode the weights as it loads them, and quantise no activations, as {early}"
    elif not early and choice.dtype != torch.bfloat16:
        yield "transformers will run the output only if it is loaded with dtype=torch.bfloat16"


def vllm_warnings(choice: Choice) -> Iterator[str]:
    for layer, other in itertools.islice(choice.split(choice.fused), 1):
        yield f"vLLM and vllm-ascend will refuse the output, as they fuse {layer} with {other}{choice.remedy}"
    groups = {(recipe.weights, recipe.activations): layers for recipe, layers in choice.by_recipe().items()}
    for warning in filter(None, map(_ACTIVATIONS.get, groups)):
        yield f"{warning}: the figures of `uncann eval` do not hold there"
    in_fp8 = (layer for formats, layers in groups.items() if "e4m3" in formats for layer in layers)
    widths = (choice.quantised[layer] for layer in in_fp8 if experts_of(layer))
    if width := next((width for width in widths if width % (2 * BLOCK)), None):
        yield f"vllm-ascend will refuse experts of width {width}: with FP8 it needs a multiple of {2 * BLOCK}"
