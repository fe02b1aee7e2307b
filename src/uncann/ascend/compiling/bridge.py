"""Makes `torch.compile` work on npu tensors, without importing the compiler.

Dynamo and AOTAutograd trace npu tensors, as they would any device's. Inductor has no generator for them, so each ATen
graph is relabelled for the host on its way there: see `lowering`.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils import _pytree

from uncann.ascend.compiling import private
from uncann.ascend.device import generators, state
from uncann.compiler import hooks
from uncann.compiler.inductor import compile_graph


def holds_npu(module: GraphModule) -> bool:
    """Whether a graph from Dynamo or from AOTAutograd has an npu tensor in it."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    traced = [node.meta.get("example_value", node.meta.get("val")) for graph in graphs for node in graph.nodes]
    return any(isinstance(value, Tensor) and value.device.type == "npu" for value in _pytree.tree_leaves(traced))


def guard_current_device() -> None:
    """Guard a compiled frame on the current device: in a trace, "npu" without an index has become that device."""
    if state.count > 1:
        index = state.current()
        private.add_guard(lambda: state.current() == index, f"torch.npu.current_device() == {index}")


def _adapt(module: GraphModule, arguments: dict[str, Any]) -> dict[str, Any]:
    if not holds_npu(module):
        return arguments
    from uncann.ascend.compiling import lowering  # which imports Inductor, slowly

    guard_current_device()
    return lowering.adapted(arguments)


def _exchange_device(device: Any) -> int:
    before = state.current()
    torch.npu.set_device(device)  # type: ignore[attr-defined]
    return before


def install() -> None:
    """Patch plain `torch.compile` for the npu, and fill in our own backend's hook."""
    hooks.adapt_to_npu, wrapper = _adapt, torch._TorchCompileInductorWrapper
    original = wrapper.__call__

    @functools.wraps(original)
    def call(self: Any, module: GraphModule, inputs: Any, **kwargs: Any) -> Any:
        if not holds_npu(module):
            return original(self, module, inputs, **kwargs)
        return compile_graph(module, inputs, self.config | (kwargs.get("config_patches") or {}))

    wrapper.__call__ = call  # type: ignore[assignment]
    for function in (state.select, *(getattr(generators, name) for name in generators.__all__)):
        private.break_graphs_at(function)  # Dynamo would put off its effect until the graph had run
    if state.count > 1:
        private.add_to_fake_cache_keys(state.current)
        private.exchange_devices_with(_exchange_device)
        state.on_leaving_the_first.append(private.forget_kernels_of_to)
    private.infer_shapes_as_on_the_cpu()
