"""What Inductor's `compile_fx` is told, so that it takes a graph of npu tensors."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from uncann.ascend.compiling import bridge, relabelling, running, shims
from uncann.ascend.device import generators

_JOINT_HOOK = "joint_custom_post_pass"


def keep_draws(graph: Graph) -> None:
    """Save the random numbers that a checkpoint drew.

    To draw it again, PyTorch would restore the CPU's generator, and not the npu's.
    """
    for node in graph.nodes:
        if "recompute" in node.meta and (op := relabelling.operator_of(node)) and generators.is_random(op):
            for kept in (node, *(user for user in node.users if user.target is operator.getitem)):
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE


class _JointPass(CustomGraphPass):
    """`keep_draws`, after the user's own passes."""

    def __init__(self, setting: Any) -> None:
        self._earlier = list(setting) if isinstance(setting, list | tuple) else [setting] if setting else []

    def __call__(self, graph: Graph) -> None:
        for one in (*self._earlier, keep_draws):
            one(graph)

    def uuid(self) -> str:
        """The key for Inductor's caches. The only one in use is keyed on the graph after this pass."""
        return "keep_draws"


def _compile(module: GraphModule, inputs: Any, **options: Any) -> Any:
    """Compile one of AOTAutograd's graphs: for inference, or a forward or a backward pass."""
    options.pop("get_decomp_fn", None)  # ours has been applied, and would keep the result out of the cache
    if not bridge.holds_npu(module):
        return compile_fx_inner(module, inputs, **options)
    if not relabelling.can_move(module) or not any(node.op == "call_function" for node in module.graph.nodes):
        return running.NodeByNode(module)
    examples = [shims.on_host(value) if isinstance(value, Tensor) else value for value in inputs]
    context = torch._guards.TracingContext.try_get()
    if any(map(relabelling.needs_the_npu, module.graph.nodes)):
        options["cpp_wrapper"] = False  # which cannot call a shim
    with config.patch(cpp_wrapper=options.get("cpp_wrapper", False)):
        compiled = compile_fx_inner(relabelling.on_host(module), examples, **options)
    if context and context.output_strides:  # Inductor's report to AOTAutograd, which knows of no further output
        del context.output_strides[len(module.graph.output_node().args[0]) :]  # type: ignore[arg-type]
    return running.OnHost(module, compiled)


def _is_kept_whole(op: Any) -> bool:
    """Whether an operator is left undecomposed.

    A random operator draws as it does in eager. Inductor's `masked_scatter` needs a device that it knows.
    """
    is_overload = isinstance(op, torch._ops.OpOverload)
    return is_overload and (generators.is_random(op) or op.overloadpacket is torch.ops.aten.masked_scatter)


def adapted(arguments: dict[str, Any]) -> dict[str, Any]:
    settings = arguments["config_patches"] | {"fallback_random": True}
    settings[_JOINT_HOOK] = _JointPass(settings.get(_JOINT_HOOK, getattr(config, _JOINT_HOOK)))
    with config.patch(fallback_random=True):
        table = arguments.get("decompositions") or select_decomp_table()
    table = {op: function for op, function in table.items() if not _is_kept_whole(op)}
    return {"config_patches": settings, "decompositions": table, "inner_compile": _compile}
