"""`make_graphed_callables`: a function's forward and backward passes as two graphs, behind one autograd function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from uncann.ascend.device import graphs

__all__ = ["make_graphed_callables"]


def _check(function: Any, args: Any) -> None:
    if isinstance(function, torch.nn.Module):
        if function._forward_hooks or function._forward_pre_hooks or function._backward_hooks:
            raise RuntimeError("a module must have no hooks when it is graphed. They may be registered afterwards")
        if any(buffer.requires_grad for buffer in function.buffers()):
            raise RuntimeError("a graphed module's buffers must have requires_grad=False")
    if others := [leaf for leaf in _pytree.tree_leaves(args) if not isinstance(leaf, Tensor)]:
        raise RuntimeError(f"sample_args must hold only tensors, got {type(others[0]).__name__}")


class _Graphed:
    def __init__(self, function: Any, args: Sequence[Any], allow_unused: bool) -> None:
        self._function, self._args, self._allow_unused = function, args, allow_unused
        self._inputs = _pytree.tree_leaves(tuple(args))
        self._parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
        self._forward, self._backward = graphs.NPUGraph(), graphs.NPUGraph()

    def _gradients(self, outputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradient of each input and parameter, or None."""
        leaves = self._inputs + self._parameters
        sources = [output for output in outputs if output.requires_grad]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(sources, wanted, upstream, allow_unused=self._allow_unused) if sources else ())
        return [next(found, None) if leaf.requires_grad else None for leaf in leaves]

    def warm_up(self) -> None:
        outputs = _pytree.tree_leaves(self._function(*self._args))
        self._gradients(outputs, [torch.zeros_like(output) for output in outputs if output.requires_grad])

    def capture(self, pool: Any) -> None:
        with graphs.graph(self._forward, pool):
            outputs, self._structure = _pytree.tree_flatten(self._function(*self._args))
        self._upstream = {place: torch.zeros_like(each) for place, each in enumerate(outputs) if each.requires_grad}
        with graphs.graph(self._backward, pool):
            self._found = self._gradients(outputs, list(self._upstream.values()))
        self._outputs = [output.detach() for output in outputs]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for kept, given in zip(self._inputs, inputs, strict=False):
            if not kept.is_set_to(given):
                kept.copy_(given)
        self._forward.replay()
        return tuple(output.detach() for output in self._outputs)

    def backward(self, upstream: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        for place, kept in self._upstream.items():
            kept.copy_(upstream[place])
        self._backward.replay()
        # Autograd may keep one as a `.grad`, which the next replay must not overwrite.
        return tuple(None if found is None else found.clone() for found in self._found)

    def __call__(self, *args: Any) -> Any:
        given = _pytree.tree_leaves(args)
        expected, got = ([getattr(each, "shape", each) for each in tensors] for tensors in (self._inputs, given))
        if expected != got:
            raise RuntimeError(
                f"a graphed callable's arguments must have the shapes of sample_args, {expected}, got {got}"
            )
        return _pytree.tree_unflatten(_Replay.apply(self, *given, *self._parameters), self._structure)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.graphed, outputs = graphed, graphed.forward(inputs)
        ctx.mark_non_differentiable(*(each for place, each in enumerate(outputs) if place not in graphed._upstream))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.graphed.backward(upstream)


def _as_given(function: Any, graphed: _Graphed) -> Callable[..., Any]:
    """The graphed callable. A module stays the same object, and runs eagerly in the other of its two modes."""
    if not isinstance(function, torch.nn.Module):
        return graphed
    training, eager = function.training, function.forward
    function.forward = lambda *args: (graphed if function.training == training else eager)(*args)
    return function


def make_graphed_callables(
    callables: Any, sample_args: Any, num_warmup_iters: int = 3, allow_unused_input: bool = False, pool: Any = None
) -> Any:
    """Capture one function or module with its sample arguments, or a tuple of them with a tuple of arguments."""
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables needs autocast to have cache_enabled=False")
    if not isinstance(callables, tuple):
        return make_graphed_callables((callables,), (sample_args,), num_warmup_iters, allow_unused_input, pool)[0]
    if len(callables) != len(sample_args):
        raise ValueError(f"sample_args must hold a tuple for each callable, {len(callables)}, got {len(sample_args)}")
    parts = []
    for function, args in zip(callables, sample_args, strict=True):
        _check(function, args)
        parts.append(_Graphed(function, args, allow_unused_input))
    for part in parts:
        for _ in range(num_warmup_iters):
            part.warm_up()
    for part in parts:
        part.capture(pool)
    return tuple(map(_as_given, callables, parts))
