"""Experts that a checkpoint holds in a few tensors for each layer. The layouts store them as linear layers."""

import collections
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.models.experts import PARTS, Order
from uncann.models.fusion import EXPERT
from uncann.models.naming import Naming
from uncann.models.reading import blaming
from uncann.models.rehearsal import Destination, Reader, converted
from uncann.models.shards import FLOAT_DTYPES, Shards


class Stack(NamedTuple):
    """A stored tensor that holds a weight or two of every expert, or their biases."""

    module: str
    """What its parts' names start with."""
    orders: Sequence[Order]
    """Of each parameter that it becomes. Inkling's gates and ups become two."""
    arrange: Callable[[Tensor], list[Tensor]] | None = None
    """How transformers makes those parameters of it, if it changes the tensor."""

    def names(self) -> list[str]:
        return [f"{self.module}.{name}" for order in self.orders for name in order.names()]

    def split(self, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Views, by their `names`."""
        for order, parameter in zip(self.orders, self.arrange(stack) if self.arrange else [stack], strict=True):
            yield from ((f"{self.module}.{name}", view) for name, view in order.cut(order.upright(parameter)).items())


def usual(shards: Shards, hidden: Any, naming: Naming | None) -> dict[str, Stack]:
    """The stacks whose parts other readers know, as `experts.7.gate_proj` and so on.

    They are [experts, 2 * inner, hidden] with the gates first, and [experts, hidden, inner].

    Models that store the transposes differ in how they interleave gate and up, which no shape tells. Only those whose
    class is known to have the gates first, like Llama 4, are taken.
    """
    stacks = {}
    for name, entry in shards.entries.items():
        if name.endswith(".experts.down_proj") and len(entry.shape) == 3 and f"{name}_bias" not in shards.entries:
            module = name.removesuffix(".down_proj")
            place = naming and naming.place(name)
            order = (
                naming.stacks[place.parameters[0]][1]
                if naming and place and place.parameters[0] in naming.stacks
                else None
            )
            if place and (not order or order.interleaved or place.converter):
                continue
            transposed = bool(order and order.transposed)
            experts, rows, inner = entry.shape
            rows, inner = (inner, rows) if transposed else (rows, inner)
            wanted = (experts, hidden, 2 * inner) if transposed else (experts, 2 * inner, hidden)
            if rows == hidden and getattr(shards.entries.get(f"{module}.gate_up_proj"), "shape", None) == wanted:
                for stack in ("down_proj", "gate_up_proj"):
                    parts = tuple(f"{part}.weight" for part in PARTS[stack])
                    stacks[f"{module}.{stack}"] = Stack(module, [Order(experts, parts, transposed)])
    return stacks


def can_be_restacked(name: str, stack: Stack, readers: Sequence[Reader]) -> bool:
    """Whether every class that uses this tensor would also find it in its parts."""
    return all(reader.place(stack.names()[0]) for reader in readers if reader.place(name))


def _loaded(naming: Naming, sources: Sequence[tuple[str, Destination, Tensor]]) -> dict[str, Tensor]:
    """The parameters that transformers makes of these stored tensors."""
    _, place, tensor = sources[0]
    return converted(naming.model, sources) if place.converter else {place.parameters[0]: tensor}


def _arrange(naming: Naming, name: str, place: Destination, tensor: Tensor) -> list[Tensor]:
    made = _loaded(naming, [(name, place, tensor)])
    return [made[parameter] for parameter in place.parameters]


def _fits(shards: Shards, places: dict[str, Destination], naming: Naming) -> bool:
    sources = [(name, place, torch.empty(shards.entries[name].shape, device="meta")) for name, place in places.items()]
    with blaming(f"{min(places)} of {shards.folder}"):
        return all(made.shape == naming.tensor(name).shape for name, made in _loaded(naming, sources).items())


def every(shards: Shards, naming: Naming) -> dict[str, Stack]:
    """All the stacks that fit a model, in any order. Their parts get the names that they have in uncann's model."""
    sources: dict[tuple[str, ...], dict[str, Destination]] = collections.defaultdict(dict)
    for name, entry in shards.entries.items():
        place = None if EXPERT.fullmatch(name) or entry.dtype not in FLOAT_DTYPES else naming.place(name)
        if place and all(parameter in naming.stacks for parameter in place.parameters):
            sources[place.parameters][name] = place
    stacks = {}
    for parameters, places in sources.items():
        modules, orders = zip(*(naming.stacks[parameter] for parameter in parameters), strict=True)
        if len(set(modules)) > 1 or not _fits(shards, places, naming):
            continue
        for name, place in places.items():
            if len(places) == 1:
                stacks[name] = Stack(modules[0], orders, partial(_arrange, naming, name, place))
            elif len(orders) == 1:  # gate and up, which transformers joins
                part = orders[0].parts[place.converter.source_patterns.index(place.pattern)]
                stacks[name] = Stack(modules[0], [orders[0]._replace(parts=(part,))])
    return stacks
