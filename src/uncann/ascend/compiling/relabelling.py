"""Moves a graph of ATen operators from the npu to the host."""

import copy
import functools
import itertools
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils import _pytree

from uncann.ascend.compiling import private, shims
from uncann.ascend.compiling.shims import HOST
from uncann.ascend.device import generators
from uncann.ascend.device.private import is_lasting
from uncann.compiler.graph import arguments, aten

_DEVICE_PUT = torch.ops.prims.device_put.default
_COPIES = (aten._to_copy.default, aten.copy.default, _DEVICE_PUT)
_WRAPPERS = {"auto_functionalized": 0, "auto_functionalized_v2": 0, "with_effects": 1}
"""The higher-order operators that call one operator, and its place among their arguments."""
_CONTROL_FLOW = {"cond", "while_loop", "while_loop_stack_output", "invoke_subgraph", "scan", "map_impl"}
_BASE = re.compile(r"_(.+?)(?:_\d+)?_base_index")


def devices_in(value: Any) -> list[torch.device]:
    """The devices of the tensors that these nodes stand for."""
    traced = [node.meta.get("val") for node in _pytree.tree_leaves(value) if isinstance(node, Node)]
    return [tensor.device for tensor in _pytree.tree_leaves(traced) if isinstance(tensor, Tensor)]


def nodes_of(module: GraphModule) -> Iterator[Node]:
    """A graph's nodes, with those of its branches and loops."""
    return (node for inner in module.modules() if isinstance(inner, GraphModule) for node in inner.graph.nodes)


def _higher_order(node: Node) -> str | None:
    return node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def operator_of(node: Node) -> Any:
    """The operator that a node calls, itself or through a wrapper, or else None."""
    place = _WRAPPERS.get(_higher_order(node) or "")
    op = node.target if place is None else node.args[place]
    return op if isinstance(op, torch._ops.OpOverload) else None


def _is_host_scalar(node: Node) -> bool:
    return isinstance(traced := node.meta.get("val"), Tensor) and traced.device == HOST and not traced.ndim


def needs_the_npu(node: Node) -> bool:
    """Whether the call would do something else on host tensors."""
    if (op := operator_of(node)) is None:
        return False
    if generators.is_random(op):
        return True
    given, made = set(devices_in(node.all_input_nodes)), set(devices_in(node))
    if op in _COPIES:  # between devices, which Inductor would take for needless
        return len(given | made) > 1
    if len(set(devices_in([source for source in node.all_input_nodes if not _is_host_scalar(source)]))) > 1:
        return True  # some fake kernels allow a mixture that the device refuses
    if op.namespace in ("aten", "prims", "inductor") or all(device.type != "npu" for device in given | made):
        return False
    is_ours = op.namespace == "uncann" or (is_lasting(op.namespace) and private.has_kernel(op, "CPU"))
    return not (is_ours and given) or private.has_kernel(op, "PrivateUse1")


def _may_be_read_late(writer: Node) -> bool:
    """Whether a custom operator writes an input, and a value that was computed from the old one is used afterwards.

    Inductor may compute such a value again where it is used, and so from what the operator wrote.
    """
    derived = {base for base in _pytree.tree_leaves(writer.kwargs.get("_all_bases", ())) if base.op == "placeholder"}
    inputs = set(derived)
    for node in itertools.takewhile(lambda node: node is not writer, writer.graph.nodes if inputs else ()):
        if _higher_order(node) is None and node.target is not aten.sym_size.int and derived & {*node.all_input_nodes}:
            derived.add(node)
    return any(user > writer for node in derived - inputs for user in node.users)


def can_move(module: GraphModule) -> bool:
    """Whether every node has a counterpart on the host, which Inductor can be trusted with."""
    for node in nodes_of(module):
        wrapper, op = _higher_order(node), operator_of(node)
        if wrapper and op is None and wrapper not in _CONTROL_FLOW:
            return False
        if wrapper and _may_be_read_late(node):
            return False
        if op is not None and op._opname in ("set_", "resize_", "resize_storage_bytes_"):
            return False
        if needs_the_npu(node):
            aliases = not wrapper and any(argument.alias_info for argument in op._schema.arguments)
            if aliases or wrapper == "with_effects" or node.graph is not module.graph:
                return False
    return True


def written_inputs(module: GraphModule) -> set[int]:
    """The places of the inputs that a graph writes."""
    places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    written: list[Any] = []
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and (schema := node.target._schema).is_mutable:
            given = arguments(node)
            written += [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    storages = {node.meta["val"].untyped_storage()._cdata for node in _pytree.tree_leaves(written) if devices_in(node)}
    return {
        place
        for node, place in places.items()
        if devices_in(node) and node.meta["val"].untyped_storage()._cdata in storages
    }


def _argument_devices(node: Node) -> shims.Devices:
    given = dict(node.kwargs) if _higher_order(node) else arguments(node)
    bases: Any = given.pop("_all_bases", ())
    for key, index in list(given.items()):  # how `auto_functionalized_v2` passes a written argument
        if (found := _BASE.fullmatch(key)) and index is not None:
            given.setdefault(found[1], []).append(bases[index])  # type: ignore[union-attr]
    return tuple((name, tuple(devices_in(value))) for name, value in given.items() if devices_in(value))


def _call_in_order(node: Node, token: Node) -> Node:
    """Replace a node by its ordered shim, and return the token that the next one takes."""
    graph, op, traced = node.graph, operator_of(node), node.meta.get("val")
    shim, count = shims.shim_of(op, _argument_devices(node), ordered=True), len(op._schema.returns)
    following = token.meta["val"].fake_mode.from_tensor(_real_token(), static_shapes=True)
    node.target, node.args = shim, (token, *node.args)
    if eager := node.meta.get("eager_input_vals"):
        node.meta["eager_input_vals"] = (token.meta["val"], *eager[0]), eager[1]
    if not count:
        node.meta["val"] = following
        return node
    with graph.inserting_after(node):
        if count == 1:
            result = graph.call_function(operator.getitem, (node, 0))
            node.replace_all_uses_with(result, lambda user: user is not result)
            result.meta["val"], traced = traced, (traced,)
            if bound := node.meta.get("unbacked_bindings"):
                node.meta["unbacked_bindings"] = {s: (_pytree.SequenceKey(0), *path) for s, path in bound.items()}
        token = graph.call_function(operator.getitem, (node, count))
    node.meta["val"], token.meta["val"] = (*traced, following), following  # type: ignore[misc]
    return token


def _real_token() -> Tensor:
    with private.without_modes():
        return torch.empty(1, dtype=torch.float32, device=HOST)


def _use_shims(module: GraphModule, nodes: list[Node]) -> None:
    """Call the shims of these nodes' operators.

    A chain of tokens through them, which ends as one more output, keeps Inductor from reordering random draws.
    """
    graph, output = module.graph, module.graph.output_node()
    mode: Any = torch._guards.detect_fake_mode([node.meta.get("val") for node in graph.nodes])
    with graph.inserting_before(nodes[0]):
        token = graph.call_function(aten.empty.memory_format, ([1],), {"dtype": torch.float32, "device": HOST})
    token.meta["val"] = mode.from_tensor(_real_token(), static_shapes=True)
    for node in nodes:
        if node.target is _DEVICE_PUT:  # whose fake kernel keeps strides that the real one does not
            node.target, node.args, node.kwargs = aten._to_copy.default, node.args[:1], {"device": devices_in(node)[0]}
            node.meta.pop("eager_input_vals", None)
        if _higher_order(node):
            node.update_arg(0, shims.shim_of(operator_of(node), _argument_devices(node), ordered=False))
        else:
            token = _call_in_order(node, token)
    output.args = ((*output.args[0], token),)  # type: ignore[misc]
    if (strides := output.meta.get("original_output_strides")) is not None:
        output.meta["original_output_strides"] = [*strides, None]


def _renamed(argument: Any) -> Any:
    return HOST if isinstance(argument, torch.device) and argument.type == "npu" else argument


def _with_index(device: torch.device, argument: Any) -> Any:
    return device if isinstance(argument, torch.device) and argument == torch.device("npu") else argument


def copy_of(module: GraphModule) -> GraphModule:
    """A copy of a graph that shares its constants and its subgraphs.

    "npu" gets the index that it had when it was traced.
    """
    copied = GraphModule(module, copy.deepcopy(module.graph))
    copied.meta.update(module.meta)
    for node in copied.graph.nodes:
        if made := [device for device in devices_in(node) if device.type == "npu"]:
            pin = functools.partial(_with_index, made[0])
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), pin)
    return copied


def on_host(module: GraphModule) -> GraphModule:
    """A copy of a graph that `can_move`, in which every npu tensor is the CPU's. It may have a further output."""
    moved = copy_of(module)
    if staying := [node for node in moved.graph.nodes if needs_the_npu(node)]:
        _use_shims(moved, staying)
    for name, child in moved.named_children():
        if isinstance(child, GraphModule):
            setattr(moved, name, on_host(child))
    for node in moved.graph.nodes:
        if node not in staying:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _renamed)
        for key in node.meta.keys() & {"val", "example_value", "eager_input_vals"}:
            node.meta[key] = _pytree.tree_map_only(Tensor, shims.on_host, node.meta[key])
        if node.op == "get_attr" and isinstance(constant := getattr(moved, str(node.target), None), Tensor):
            with private.without_modes():
                setattr(moved, str(node.target), shims.on_host(constant))
    moved.recompile()
    return moved
