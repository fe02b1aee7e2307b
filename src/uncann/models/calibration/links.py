"""Where a model's channels can be rescaled: divided in the module that makes them, multiplied in those that read them.

No architecture is named here. Scaling by a power of two is exact in floating point, so a guess can be tried: a short
text is run with the channels rescaled, and every other module must give the same bits as before. A residual that also
reads the channels, a clamp between the two, or a norm that adds 1 to its weight all fail that test.
"""

import collections
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from uncann.models.calibration.twin import routed, run_probe

_PROBE_EXPONENTS = (12, -3, 5)  # large enough to reach any clamp, and far from bfloat16's limits
_LOOK_BACK = 4
"""A source is among this many modules before its first reader. Attention has two norms after `v_proj`."""


class Link(NamedTuple):
    source: str
    """A norm, or a linear layer without a bias."""
    readers: tuple[str, ...]
    """The linear layers that share one input."""
    channels: Tensor
    """For each column of the readers, the source's channel. Grouped-query attention repeats them."""


class _Call(NamedTuple):
    name: str
    input: Any
    outputs: list[Tensor]


def _trace(twin: Any) -> list[_Call]:
    """The calls of all modules that have parameters of their own, as they finish, on a short text."""
    calls: list[_Call] = []

    def record(name: str, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        tensors = [leaf.clone() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        calls.append(_Call(name, inputs[0] if inputs else None, tensors))

    with ExitStack() as hooks:
        for name, module in twin.named_modules():
            if any(parameter is not None for parameter in module._parameters.values()):
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        last = run_probe(twin)
    return [*calls, _Call("", None, [last])]


def is_norm(module: nn.Module) -> bool:
    """Whether it has a weight for each channel. Only the test tells whether that scales its output."""
    return getattr(getattr(module, "weight", None), "ndim", 0) == 1


def _channels(twin: Any, source: str, reader: str) -> Tensor | None:
    made, read = len(twin.get_submodule(source).weight), twin.get_submodule(reader).weight.shape[1]
    channels = torch.arange(made, device=twin.device)
    if made == read:
        return channels
    head = getattr(twin.get_submodule(reader.rpartition(".")[0]), "head_dim", None)
    if not isinstance(head, int) or made % head or read % made or is_norm(twin.get_submodule(source)):
        return None
    return channels.view(-1, head).repeat_interleave(read // made, 0).flatten()


def _guesses(twin: Any, layers: Collection[str], calls: Sequence[_Call]) -> Iterator[Link]:
    """For each group of layers with one input, the modules just before it whose width fits, the nearest first."""
    counts, experts = collections.Counter(call.name for call in calls), routed(twin)
    usable = {name for name, count in counts.items() if count == 1 and name not in experts}
    groups = collections.defaultdict(list)
    for index, call in enumerate(calls):
        if call.name in layers and call.name in usable:
            groups[id(call.input)].append(index)
    for group in groups.values():
        readers = tuple(calls[index].name for index in group)
        for source, _, _ in reversed(calls[max(group[0] - _LOOK_BACK, 0) : group[0]]):
            module = twin.get_submodule(source)
            can_scale = source in usable and (module.bias is None if source in layers else is_norm(module))
            if can_scale and (channels := _channels(twin, source, readers[0])) is not None:
                yield Link(source, readers, channels)


def norm_parameters(norm: nn.Module) -> dict[str, Tensor]:
    """Those that are divided to divide its output."""
    return {key: found for key in ("weight", "bias") if (found := norm._parameters.get(key)) is not None}


def _holds(twin: Any, links: Sequence[Link], expected: Sequence[_Call]) -> bool:
    """Whether nothing but the sources' own outputs changes when all these links are rescaled."""
    with ExitStack() as undo:
        for link in links:
            source = twin.get_submodule(link.source)
            exponents = torch.tensor(_PROBE_EXPONENTS, device=twin.device)
            gains = 2.0 ** exponents[torch.arange(len(source.weight), device=twin.device) % len(exponents)]
            if is_norm(source):
                undo.callback(source._parameters.update, before := norm_parameters(source))
                source._parameters.update({key: (old * gains).to(old.dtype) for key, old in before.items()})
            else:
                undo.enter_context(source.register_forward_hook(partial(_scale_output, gains)))
            for reader in map(twin.get_submodule, link.readers):
                undo.enter_context(reader.register_forward_pre_hook(partial(_scale_input, 1 / gains[link.channels])))
        found = _trace(twin)
    sources = {link.source for link in links}
    return len(found) == len(expected) and all(
        new.name == old.name and (new.name in sources or all(map(torch.equal, new.outputs, old.outputs)))
        for new, old in zip(found, expected, strict=True)
    )


def _scale_output(gains: Tensor, _: nn.Module, inputs: Any, y: Tensor) -> Tensor:
    return (y * gains).to(y.dtype)


def _scale_input(gains: Tensor, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return (inputs[0] * gains).to(inputs[0].dtype)


def find_links(twin: Any, layers: Collection[str]) -> list[Link]:
    """The links whose readers are all among these layers, in the order of their readers. Experts have none.

    Links whose names differ only in their numbers are tested together, so the count of runs does not grow with depth.
    """
    calls = _trace(twin)
    guesses, kinds = list(_guesses(twin, layers, calls)), collections.defaultdict(list)
    for link in guesses:
        kinds[re.sub(r"\.\d+\.", ".", " ".join([link.source, *link.readers]))].append(link)
    sources: dict[tuple[str, ...], str] = {}
    for links in kinds.values():
        links = [link for link in links if link.readers not in sources and link.source not in sources.values()]
        if links and _holds(twin, links, calls):
            sources |= {link.readers: link.source for link in links}
    return [link for link in guesses if sources.get(link.readers) == link.source]
