"""Running one of AOTAutograd's graphs on npu tensors. It gives the arguments as a list, which the callee empties."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from uncann.ascend.compiling import private, relabelling, shims
from uncann.ascend.device import dispatch, queues
from uncann.ascend.device.races import clocks
from uncann.ascend.device.signatures import Signature

_READ_ON_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NodeByNode:
    """A graph whose operators are called on the npu, as eager calls them."""

    def __init__(self, module: GraphModule) -> None:
        self._boxed_call = True  # on the instance, which is where a wrapper copies it from
        self._module = relabelling.copy_of(module)
        private.write_in_place(self._module)

    def __call__(self, args: list[Any]) -> Any:
        given = args.copy()
        args.clear()
        return self._module.forward(*given)


def _waits(node: Node) -> bool:
    """Whether the host must see the device's numbers. Indexing by integers has the tag, and no such need."""
    op = relabelling.operator_of(node)
    by_index = op is torch.ops.aten.index.Tensor and not node.meta.get("unbacked_bindings")
    return op is not None and not by_index and not _READ_ON_THE_HOST.isdisjoint(op.tags)


class _HostFunction:
    """What `call_on_host` calls, and an `NPUGraph` calls again."""

    def __init__(self, compiled: Callable[[list[Any]], Sequence[Any]], count: int) -> None:
        self._compiled, self._count = compiled, count

    def __call__(self, *views: Any, device: Any = None) -> list[Any]:
        return list(self._compiled(list(views))[: self._count])


class OnHost:
    """A compiled graph that runs on host views.

    `module` is the graph on the npu, and `compiled` is Inductor's code for it on the host.
    """

    def __init__(self, module: GraphModule, compiled: Callable[[list[Any]], Sequence[Any]]) -> None:
        self._boxed_call = True
        nodes, outputs = list(relabelling.nodes_of(module)), module.graph.output_node().args[0]
        assert isinstance(outputs, Sequence)
        self._function = _HostFunction(compiled, len(outputs))
        self._placed = [next(iter(relabelling.devices_in(output)), None) for output in outputs]
        names = tuple(f"input {place}" for place in range(len(module.graph.find_nodes(op="placeholder"))))
        written = frozenset(names[place] for place in relabelling.written_inputs(module))
        self._signature = Signature("a compiled graph", names, written, frozenset(names))
        devices = set(relabelling.devices_in(nodes))
        self._device = next(device for device in devices if device.type == "npu")
        self._is_one_call = len(devices) == 1 and not any(
            relabelling.needs_the_npu(node) or _waits(node) or node.meta.get("unbacked_bindings") for node in nodes
        )
        self._host_waits = any(device.type == "cpu" for device in devices) or any(map(_waits, nodes))
        # A capture must see each draw, each call of another's kernel, and each value that passes through the host.
        self._captured = None if self._is_one_call else NodeByNode(module)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self._captured and torch.npu.is_current_stream_capturing():  # type: ignore[attr-defined]
            return self._captured(args)
        given = args.copy()
        args.clear()
        if self._is_one_call:
            return dispatch.call_on_host(self._signature, self._function, given, {"device": self._device})
        results: list[Any] = []

        def keep(*views: Any, device: Any) -> None:
            results.extend(self._function(*views))

        with shims.knowing(given) as labels:
            dispatch.call_on_host(self._signature, keep, given, {"device": self._device})
            if clocks.on and self._host_waits:
                clocks.synchronize(queues.current(self._device.index))
            return [
                shims.on_device(result, device, labels) if device and isinstance(result, Tensor) else result
                for result, device in zip(results, self._placed, strict=True)
            ]
