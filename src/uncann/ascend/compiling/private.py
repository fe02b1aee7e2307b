"""What compiling needs of the private interfaces of Dynamo, the fake tensors and Inductor. Imports wait for a call."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from uncann.ascend.device.private import hide_code_from_dynamo


def add_guard(holds: Callable[[], bool], text: str) -> None:
    """Make the frame that Dynamo is compiling, if there is one, compile again when `holds()` is false."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def current_npu(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [text], None)

    if torch._guards.TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(current_npu))


def break_graphs_at(function: Any) -> None:
    """Mark a function as `torch.compiler.disable` does, without importing Dynamo."""
    function._torchdynamo_disable, function._torchdynamo_disable_msg = True, None
    hide_code_from_dynamo(function.__code__)


def infer_shapes_as_on_the_cpu() -> None:
    """Make fake npu tensors infer shapes as the CPU's do, whose kernels the npu runs.

    The shapes of some results, as of `embedding_bag`, depend on the device.
    """
    registrations: Any = torch._meta_registrations
    hint = registrations.device_hint
    registrations.device_hint = lambda tensor: "cpu" if (kind := hint(tensor)) == "npu" else kind


def add_to_fake_cache_keys(setting: Callable[[], Any]) -> None:
    """Add a setting to the key of the fake tensors' cache, which serves the whole process and goes by arguments."""
    mode: Any = torch._subclasses.FakeTensorMode
    add_arguments = mode._prep_args_for_hash

    def add(self: Any, key: list[Any], *args: Any, **kwargs: Any) -> None:
        add_arguments(self, key, *args, **kwargs)
        key.append(setting())

    mode._prep_args_for_hash = add


def exchange_devices_with(exchange: Callable[[Any], int]) -> None:
    """Replace the two calls into which Dynamo turns `with torch.npu.device(index)`, whose effect would stay in C++."""
    for name in ("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"):
        setattr(torch._C, name, exchange)
    if known := getattr(sys.modules.get("torch._dynamo.variables.ctx_manager"), "AcceleratorDeviceIndexVariable", None):
        known._exchange_fn = known._maybe_exchange_fn = staticmethod(exchange)


def forget_kernels_of_to() -> None:
    """Make tracing look up the kernels of `to` again: its dispatcher remembers them, and the device may change them."""
    for name in torch.ops.aten.to.overloads():
        getattr(torch.ops.aten.to, name)._dispatch_cache.clear()


def without_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def fake_on(tensor: Any, device: torch.device) -> Tensor:
    """A fake tensor with the same storage and symbols, on another device."""
    from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

    with without_modes(), in_kernel_invocation_manager(tensor.fake_mode), torch.no_grad():
        meta = torch.ops.aten.alias.default(tensor)
    return FakeTensor(tensor.fake_mode, meta, device)


def has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def write_in_place(module: GraphModule) -> None:
    """Undo the copies that made a graph functional, where nothing can tell: one may be of a whole cache."""
    from torch._inductor.fx_passes import post_grad, reinplace
    from torch._inductor.virtualized import V

    post_grad.view_to_reshape(module)  # a kernel's strides may not be its fake kernel's
    higher = torch.ops.higher_order
    wrappers = (higher.auto_functionalized, higher.auto_functionalized_v2, higher.triton_kernel_wrapper_functional)
    if any(node.target in wrappers for node in module.graph.nodes):
        mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
        with V.set_fake_mode(mode):
            reinplace.reinplace_inplaceable_ops_core(module.graph)
            post_grad.decompose_auto_functionalized(module.graph)
    module.recompile()
