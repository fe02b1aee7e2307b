"""Which of a checkpoint's tensors to quantise, from their names and shapes, and why the others stay."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from uncann.models.experts import as_stored
from uncann.models.layouts.layout import Layout
from uncann.models.patching import ARCHITECTURES
from uncann.models.reading import CONFIG, blaming, read_json
from uncann.models.recipe import Recipe, check_skip, skips
from uncann.models.shards import FLOAT_DTYPES, Entry, Shards
from uncann.models.skeleton import make_skeleton, stored_shapes
from uncann.mx.formats import BLOCK

HEAD = "lm_head"
_ROLES = {  # the first that is found in a layer's name
    r"(^|\.)(lm_head|embed_out|shared_head\.head)$|^(output|head)$": "the head",
    r"embed|(^|\.)(wte|wpe)$": "embeddings",
    r"\.(router(\.\w+)?|gate(\.wg)?|shared_expert_gate)$": "a router",
    r"vision|visual|audio|projector|^(?!.*\.\d+\.)": "outside the decoder's layers",
}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.+)")
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Selection(NamedTuple):
    recipe: Recipe
    """Its `skip` also names the layers that the layout cannot hold."""
    quantised: frozenset[str]
    """Layers, not tensors."""
    left: dict[str, str]
    """The other matrices, each with the reason."""
    stacks: frozenset[str]
    """The tensors that `unstack` takes apart."""


def _stacked_layers(name: str, experts: int) -> list[str]:
    parent, _, last = name.rpartition(".")
    return [f"{parent}.{expert}.{part}" for expert in range(experts) for part in _STACKS[last]]


def unstack(name: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Both layouts store each expert's projections as linear layers."""
    layers = _stacked_layers(name, len(stack))
    return zip((f"{layer}.weight" for layer in layers), stack.view(len(layers), -1, stack.shape[-1]), strict=True)


def _find_stacks(shards: Shards, hidden: Any) -> Iterator[str]:
    """As transformers 5 holds experts: [experts, 2 * inner, hidden] with the gates first, and [experts, hidden, inner].

    Models that store the transposes differ in how they interleave gate and up, which no shape tells.
    """
    for name, entry in shards.entries.items():
        if name.endswith(".experts.down_proj") and len(entry.shape) == 3 and f"{name}_bias" not in shards.entries:
            (experts, rows, inner), partner = entry.shape, name.removesuffix("down_proj") + "gate_up_proj"
            if rows == hidden and getattr(shards.entries.get(partner), "shape", None) == (experts, 2 * inner, hidden):
                yield from (name, partner)


def _check_experts(shards: Shards) -> None:
    """Each of a layer's experts must have what the others have."""
    parts, counts = collections.defaultdict(set), collections.Counter[str]()
    for found in filter(None, map(_EXPERT.fullmatch, shards.entries)):
        parts[found[1]].add(found[3])
        counts[found[1]] = max(counts[found[1]], min(int(found[2]), len(shards.entries)) + 1)
    names = [f"{layer}.{index}.{part}" for layer in parts for index in range(counts[layer]) for part in parts[layer]]
    shards.require_names(names)


def _check_against_model(shards: Shards, settings: dict[str, Any]) -> dict[str, nn.Module]:
    """Where transformers knows the architecture, it tells of missing tensors. Returns its modules by name."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        return {}
    with blaming(shards.folder / CONFIG):
        config = transformers.AutoConfig.for_model(**settings)
    if config.is_encoder_decoder:
        raise ValueError(f"model must be decoder-only, but {shards.folder / CONFIG} is an encoder-decoder's")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return {}
    model = as_stored(make_skeleton(shards.folder, config), shards.entries)
    shapes = stored_shapes(model, shards.entries)
    if model_type in ARCHITECTURES:
        shards.require(shapes)
    else:  # transformers renames and reshapes some as it loads them, so ask only for names of a kind that is there
        kinds = {re.sub(r"\d+", "", name) for name in shards.entries}
        shards.require_names(name for name in shapes if re.sub(r"\d+", "", name) in kinds)
    return dict(model.base_model.named_modules()) | dict(model.named_modules())


def _role(layer: str, module: nn.Module | None) -> str | None:
    if role := next((role for pattern, role in _ROLES.items() if re.search(pattern, layer)), None):
        return role
    return None if module is None or isinstance(module, nn.Linear) else "not a linear layer"


def _misfit(width: int, dtype: str, recipe: Recipe, layout: Layout) -> str | None:
    if width % BLOCK and not layout.ragged:
        return f"a width of {width}, and {layout.name} needs a multiple of {BLOCK}"
    if width % 2 and recipe.weights == "e2m1":
        return f"a width of {width}, and FP4 needs an even one"
    return "float64" if dtype == "F64" else None


def select(shards: Shards, recipe: Recipe, layout: Layout) -> Selection:
    shards.check_unquantised()
    settings = read_json(shards.folder / CONFIG)
    modules = _check_against_model(shards, settings)
    _check_experts(shards)
    decoder = text if isinstance(text := settings.get("text_config"), dict) else settings
    stacks = frozenset(_find_stacks(shards, decoder.get("hidden_size")))

    matrices: dict[str, Entry] = {}
    left = {}
    for name, entry in shards.entries.items():
        if name in stacks:
            matrices |= dict.fromkeys(_stacked_layers(name, entry.shape[0]), entry)
        elif len(entry.shape) == 2 and name.endswith(".weight"):
            matrices[name.removesuffix(".weight")] = entry
        elif len(entry.shape) > 1 and entry.dtype in FLOAT_DTYPES and not name.endswith("bias"):
            stacked = "expert" in name and len(entry.shape) == 3
            left[name.removesuffix(".weight")] = (
                "experts stacked in an unknown order" if stacked else "not a linear layer"
            )
    check_skip(recipe, [*matrices, *left, HEAD])

    misfits = []
    for layer, entry in matrices.items():
        if reason := _role(layer, modules.get(layer)) or ("--skip" if skips(recipe, layer) else None):
            left[layer] = reason
        elif reason := _misfit(entry.shape[-1], entry.dtype, recipe, layout):
            left[layer] = reason
            misfits.append(layer)
    if "the head" not in left.values():
        left[HEAD] = "the head, tied to the embeddings"
    if not (quantised := frozenset(matrices) - set(left)):
        reasons = "; ".join(dict.fromkeys(left.values()))
        raise ValueError(f"{shards.folder} has no layer to quantise, as all are left alone: {reasons}")
    layout.check_layers(sorted(quantised), left)
    return Selection(dataclasses.replace(recipe, skip=(*recipe.skip, *sorted(misfits))), quantised, left, stacks)
