"""Which of a checkpoint's tensors to quantise, and why the others stay."""

import dataclasses
import inspect
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from uncann.models import architecture, fusion, stacks
from uncann.models import matrices as kinds
from uncann.models.layouts.layout import Choice, Layout
from uncann.models.naming import Naming
from uncann.models.reading import CONFIG, read_json
from uncann.models.recipe import Recipe, check_skip, skips
from uncann.models.rehearsal import CANNOT_LOAD, Reader, moves_rows
from uncann.models.shards import FLOAT_DTYPES, HeaderEntry, Shards
from uncann.models.stacks import Stack

HEAD, _SKIP = "lm_head", "--skip"
_UNSPLIT = "stacked experts, which need --split-experts"
_STACKED = re.compile(r".*\.experts(?=\.\D)")


class Selection(NamedTuple):
    choice: Choice
    """Its recipe's `skip` also names the layers that `patch` would quantise and that had to be left."""
    stacks: dict[str, Stack]
    """The tensors to take apart."""
    warnings: list[str]
    names: dict[str, list[str]]
    """What each stored layer is called in the model that `load` gives. Several layers share out its rows, in order."""
    transposed: set[str]
    """The layers whose floats are stored as [in, out]. Their codes are [out, in], like all others'."""


def _role_in(reader: Reader, layer: str) -> str | None:
    """A layer's role, from what it turns out to be, whatever its name.

    Experts become parameters of a module of their own.
    """
    if not (place := reader.place(f"{layer}.weight")):
        return None
    if (module := reader.owner(place.parameters[0])) is reader.model.get_output_embeddings():
        return kinds.HEAD
    if not place.parameters[0].startswith(reader.decoders):
        return kinds.OUTSIDE
    is_expert = place.converter and fusion.experts_of(layer)
    return None if kinds.is_linear(module) or is_expert else kinds.NOT_LINEAR


def _hindrance(reader: Reader, layer: str) -> str | None:
    """Why transformers could not run this linear layer quantised."""
    place = reader.place(f"{layer}.weight")
    if not place or not isinstance(module := reader.owner(parameter := place.parameters[0]), nn.Linear):
        return None
    if len(inspect.signature(module.forward).parameters) > 1:
        return kinds.NOT_PLAIN
    if parameter in reader.tied or parameter in reader.tied.values():
        return kinds.TIED
    return None if moves_rows(place.converter) else "reshaped by transformers as it loads"


def _matrices(shards: Shards, unstacked: dict[str, Stack]) -> tuple[dict[str, HeaderEntry], dict[str, str]]:
    """The weights that could be a linear layer's, by layer, and the other weights, each with the reason."""
    matrices: dict[str, HeaderEntry] = {}
    left = {}
    for name, entry in shards.entries.items():
        if name in unstacked:
            for part, view in unstacked[name].split(torch.empty(entry.shape, device="meta")):
                if part.endswith(".weight"):
                    matrices[part.removesuffix(".weight")] = entry._replace(shape=tuple(view.shape))
        elif len(entry.shape) == 2 and name.endswith(".weight"):
            matrices[name.removesuffix(".weight")] = entry
        elif len(entry.shape) > 1 and entry.dtype in FLOAT_DTYPES and not name.endswith("bias"):
            stacked = "expert" in name and len(entry.shape) == 3
            left[name.removesuffix(".weight")] = (
                "experts stacked in an unknown order" if stacked else "not a linear layer"
            )
    return matrices, left


def _merged(layers: Sequence[str], readers: Sequence[Reader]) -> list[list[str]]:
    """The layers that transformers makes one parameter of."""
    sources: dict[tuple[int, str], list[str]] = {}
    for index, reader in enumerate(readers):
        for layer in layers:
            if (place := reader.place(f"{layer}.weight")) and place.converter:
                sources.setdefault((index, place.parameters[0]), []).append(layer)
    return list(sources.values())


def _spread(groups: Sequence[Sequence[str]], left: dict[str, str]) -> None:
    """A layer that must be left takes its group with it. What a user skips is the user's to decide."""
    while split := [
        (group, first)
        for group in groups
        if (first := next((layer for layer in group if left.get(layer, _SKIP) != _SKIP), None))
        if not all(layer in left for layer in group)
    ]:
        for group, first in split:
            reason = f"fused with a layer that is left: {left[first].rpartition(': ')[2]}"
            left |= {layer: reason for layer in group if layer not in left}


def _unpacked(survey: kinds.Survey, packed: Collection[str], recipe: Recipe, stored: Collection[str]) -> list[str]:
    """What `patch` would quantise beyond `packed`. Experts that are not `stored` one by one go by their module."""
    rest = [name for name in survey.layers if name not in packed and not skips(recipe, name)]
    one_by_one = set(map(survey.experts_of, stored))
    return list(
        dict.fromkeys(
            owner if (owner := survey.experts_of(name)) and owner not in one_by_one else name for name in rest
        )
    )


def _transposed_warnings(layout: Layout, recipe: Recipe) -> Iterator[str]:
    if layout.read_by_transformers:
        yield f"{CANNOT_LOAD}, as it has no quantised form of GPT-2's Conv1D layers"
    if layout.codes[recipe.weights] == "weight":
        yield "vLLM will refuse the output, as it transposes the codes of GPT-2's Conv1D layers"


def _stacked(others: Collection[str]) -> list[str]:
    """The experts' modules that these tensors, which are no matrices, are the stacks of."""
    return sorted({found[0] for found in map(_STACKED.match, others) if found})


def as_given(
    outline: Shards, given: Mapping[str, Recipe], layout: Layout, found: architecture.Architecture
) -> tuple[Choice, list[str]]:
    """The choice that another checkpoint has made, and the warnings for writing it in this layout."""
    matrices, left = _matrices(outline, {})
    left |= {layer: kinds.role(layer) or "not quantised in the input" for layer in matrices if layer not in given}
    if kinds.HEAD not in map(kinds.role, matrices):
        left[HEAD] = "the head, tied to the embeddings"
    loaders = found.readers if layout.read_by_transformers else []
    fused = fusion.groups(matrices, str(read_json(outline.folder / CONFIG).get("model_type")))
    widths, recipe = {layer: matrices[layer].shape[-1] for layer in given}, next(iter(given.values()))
    merged, stacked = _merged(list(matrices), loaders), _stacked(left.keys() - matrices.keys())
    choice = Choice(recipe, widths, left, fused, merged, stacked, found.readers, found.dtype, given)
    warnings = layout.check_choice(choice)
    hindered = ((layer, why) for reader in loaders for layer in given if (why := _hindrance(reader, layer)))
    warnings += [f"{CANNOT_LOAD}, as {layer} is quantised, and {why}" for layer, why in itertools.islice(hindered, 1)]
    if transposed := next(filter(found.naming.is_transposed, given), None) if found.naming else None:
        warnings += _transposed_warnings(layout, given[transposed])
    return choice, warnings


def _unusual(shards: Shards, naming: Naming, recipe: Recipe, taken: Collection[str]) -> dict[str, Stack]:
    """The stacks, other than those `taken`, of the experts' modules that the recipe would quantise."""
    found = {name: stack for name, stack in stacks.every(shards, naming).items() if name not in taken}
    wanted = {naming.survey.experts_of(layer) for layer in naming.survey.layers if not skips(recipe, layer)}
    wanted -= {stack.module for name, stack in found.items() if skips(recipe, name)}
    return {name: stack for name, stack in found.items() if stack.module in wanted}


def apart_warning(layout: Layout) -> str:
    """For experts that are written one by one, where the layout's readers know only their stacks."""
    loader = CANNOT_LOAD if layout.read_by_transformers else "vllm-ascend may not load the output"
    return f"{loader}, as it looks for this model's experts only in their stacks: run the output with uncann"


def _stacked_warning(shards: Shards, unusual: Collection[str]) -> str:
    sizes = {name: math.prod(entry.shape) for name, entry in shards.entries.items()}
    share = sum(sizes[name] for name in unusual) / sum(sizes.values())
    return (
        f"{share:.0%} of the weights stay unquantised, as other readers take these experts only in their stacks, "
        f"such as {min(unusual)}: --split-experts quantises them, for uncann to run"
    )


def select(shards: Shards, recipe: Recipe, layout: Layout, *, split_experts: bool = False) -> Selection:
    shards.check_unquantised()
    settings = read_json(shards.folder / CONFIG)
    readers, dtype, warnings, naming = architecture.examine(shards, settings)
    architecture.check_experts(shards)
    decoder = text if isinstance(text := settings.get("text_config"), dict) else settings
    found = stacks.usual(shards, decoder.get("hidden_size"), naming)
    loaders = readers if layout.read_by_transformers else []
    unstacked = {name: stack for name, stack in found.items() if stacks.can_be_restacked(name, stack, loaders)}
    names = [name for name in shards.entries if name not in unstacked or not layout.read_by_transformers]
    names += [name for stack in unstacked.values() for name in stack.names()]
    warnings += architecture.find_flaws(shards, readers[0], names) if readers else []
    if unusual := _unusual(shards, naming, recipe, unstacked) if naming else {}:
        warnings.append(apart_warning(layout) if split_experts else _stacked_warning(shards, unusual))
        unstacked |= unusual if split_experts else {}

    matrices, left = _matrices(shards, unstacked)
    for whole, why in ((found, "experts that transformers loads only stacked"), (unusual, _UNSPLIT)):
        left |= dict.fromkeys({name.removesuffix(".weight") for name in whole} & left.keys(), why)
    own = {layer: naming.layers(layer) if naming else [] for layer in matrices}
    transposed = {layer for layer in matrices if naming and naming.is_transposed(layer)}
    matrices |= {layer: matrices[layer]._replace(shape=matrices[layer].shape[::-1]) for layer in transposed}
    survey = naming.survey if naming else kinds.Survey({}, {}, {}, {})
    check_skip(recipe, [*matrices, *left, *survey.layers, *survey.left, HEAD])
    for layer in matrices:
        reasons = [kinds.role(layer), *(_role_in(reader, layer) for reader in readers)]
        reasons += [*(_hindrance(reader, layer) for reader in loaders), *map(survey.left.get, own[layer])]
        is_skipped = any(skips(recipe, name) for name in (layer, *own[layer]))
        if reason := next(filter(None, reasons), _SKIP if is_skipped else None):
            left[layer] = reason
    chosen = [layer for layer in matrices if layer not in left]
    for layer in chosen:
        entry = matrices[layer]
        if reason := "float64" if entry.dtype == "F64" else layout.misfit(layer, entry.shape[-1], recipe):
            left[layer] = reason
    fused, merged = fusion.groups(matrices, str(settings.get("model_type"))), _merged(list(matrices), loaders)
    _spread([*fused, *merged], left)
    if kinds.HEAD not in left.values():
        left[HEAD] = "the head, tied to the embeddings"
    if not (quantised := {layer: matrices[layer].shape[-1] for layer in chosen if layer not in left}):
        causes = "; ".join(dict.fromkeys(left.values()))
        raise ValueError(f"{shards.folder} has no layer to quantise, as all are left alone: {causes}")
    unfit = [layer for layer in chosen if layer in left and not own[layer]]
    packed = {name for layer in quantised for name in own[layer]}
    unfit += _unpacked(survey, packed, recipe, {name for layer in own for name in own[layer]})
    recipe = dataclasses.replace(recipe, skip=(*recipe.skip, *sorted(unfit)))
    stacked = _stacked(left.keys() - matrices.keys())
    choice = Choice(recipe, quantised, left, fused, merged, stacked, readers, dtype)
    warnings += _transposed_warnings(layout, recipe) if transposed & quantised.keys() else ()
    return Selection(choice, unstacked, warnings + layout.check_choice(choice), own, transposed)
