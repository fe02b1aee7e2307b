"""Experts that a checkpoint holds in two tensors for each layer. Both layouts store them as linear layers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from uncann.models.naming import Naming
from uncann.models.rehearsal import Reader
from uncann.models.shards import Shards

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Stack(NamedTuple):
    layers: list[str]
    shape: tuple[int, int]
    """The shape of each layer's weight."""
    transposed: bool

    def split(self, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
        matrices = (stack.mT.contiguous() if self.transposed else stack).view(len(self.layers), *self.shape)
        return zip((f"{layer}.weight" for layer in self.layers), matrices, strict=True)


def _stack(name: str, shape: Sequence[int], *, transposed: bool) -> Stack:
    (parent, _, last), (experts, rows, columns) = name.rpartition("."), shape
    rows, columns = (columns, rows) if transposed else (rows, columns)
    layers = [f"{parent}.{expert}.{part}" for expert in range(experts) for part in _PARTS[last]]
    return Stack(layers, (rows // len(_PARTS[last]), columns), transposed)


def find(shards: Shards, hidden: Any, naming: Naming | None) -> dict[str, Stack]:
    """The stacks of experts, as transformers 5 holds them.

    They are [experts, 2 * inner, hidden] with the gates first, and [experts, hidden, inner].

    Models that store the transposes differ in how they interleave gate and up, which no shape tells. Only those whose
    class is known to have the gates first, like Llama 4, are taken.
    """
    stacks = {}
    for name, entry in shards.entries.items():
        if name.endswith(".experts.down_proj") and len(entry.shape) == 3 and f"{name}_bias" not in shards.entries:
            parent = name.removesuffix("down_proj")
            place = naming and naming.place(name)
            order = (
                naming.stacks[place.parameters[0]][1]
                if naming and place and place.parameters[0] in naming.stacks
                else None
            )
            if place and (not order or order.interleaved or place.converter):
                continue
            transposed = bool(order and order.transposed)
            (experts, rows, inner), partner = entry.shape, parent + "gate_up_proj"
            rows, inner = (inner, rows) if transposed else (rows, inner)
            wanted = (experts, hidden, 2 * inner) if transposed else (experts, 2 * inner, hidden)
            if rows == hidden and getattr(shards.entries.get(partner), "shape", None) == wanted:
                stacks[name] = _stack(name, entry.shape, transposed=transposed)
                stacks[partner] = _stack(partner, wanted, transposed=transposed)
    return stacks


def can_be_restacked(name: str, stack: Stack, readers: Sequence[Reader]) -> bool:
    """Whether every class that uses this tensor would also find it in its parts."""
    return all(reader.place(f"{stack.layers[0]}.weight") for reader in readers if reader.place(name))
