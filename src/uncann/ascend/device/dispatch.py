"""An operator on npu tensors: relabel them as host tensors, call it, and relabel its results. Nothing is copied."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from uncann.ascend.device import (
    capture,
    generators,
    ledger,
    memory,
    native,
    private,
    promotion,
    queues,
    rules,
    state,
    steps,
    storages,
)
from uncann.ascend.device.limits import kernels as limits
from uncann.ascend.device.races import calls as races
from uncann.ascend.device.races import clocks
from uncann.ascend.device.signatures import Signature, hand_to_fast_path, host_data, signature_of

_HOST = torch.device("cpu")


class _HostCall:
    """One call's tensors, on the way to the host and back."""

    __slots__ = ("device", "misplaced", "originals", "signature", "storages", "written")

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.device: Any = None
        self.misplaced: tuple[str, Tensor] | None = None
        self.originals: dict[int, Tensor] = {}
        self.storages: dict[int, Any] = {}
        self.written: list[tuple[Tensor, Tensor]] = []

    def to_host(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)([self.to_host(name, item) for item in value]) if _has_tensors(value) else value
        if not isinstance(value, Tensor):
            return value
        signature, device = self.signature, value.device
        if device.type != "npu":
            if name not in signature.anywhere and (value.ndim or name in signature.written or not value.is_cpu):
                self.misplaced = name, value
            elif capture.under_way and name in host_data.get(signature.op, ()):
                with private.unobserved():
                    value = value.clone()
            self.originals[id(value)] = value
            return value
        if self.device is None:
            self.device = device
        elif device != self.device and name not in signature.anywhere:
            self.misplaced = name, value
        storage = value.untyped_storage()
        if not memory.lies_within(value, storage) and not self._may_be_freed(name, value, storage):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_HOST)
        host = memory.host_storage(storage)
        view = private.tensor_on(host, None, value)
        if signature.sees_requires_grad and value.requires_grad:
            view.requires_grad_()
        self.originals[id(view)], self.storages[host._cdata] = value, storage
        if name in signature.written:
            self.written.append((value, view))
        return view

    def _may_be_freed(self, name: str, tensor: Tensor, storage: Any) -> bool:
        """Whether the call gives a freed tensor its memory back. If it reads or writes the tensor, this raises."""
        if name != self.signature.unread:
            memory.check_within(f"{self.signature.name}'s {name}", tensor, storage)
        return name in self.signature.written

    def recorder(self) -> capture.Recorder | None:
        """The recorder that keeps this call for later, on the current stream of any of its devices."""
        devices = filter(None, [self.device, *(storage.device for storage in self.storages.values())])
        return next(filter(None, (capture.recorder(queues.current(device.index)) for device in devices)), None)

    def writes(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """The host tensors that this call writes, with those that were on the CPU to begin with."""
        named = (*zip(self.signature.arguments, args, strict=False), *kwargs.items())
        found = _pytree.tree_leaves([value for name, value in named if name in self.signature.written])
        return [value for value in found if isinstance(value, Tensor)]

    def to_device(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)([self.to_device(item) for item in value])
        if not isinstance(value, Tensor):
            return value
        if (original := self.originals.get(id(value))) is not None:
            return original
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            raise NotImplementedError(f"{self.signature.name}: uncann's npu device has only dense, unquantized tensors")
        if value._is_zerotensor():  # which has no memory
            value = torch.zeros(value.shape, dtype=value.dtype, device=_HOST)
        host = value.untyped_storage()
        if (storage := self.storages.get(host._cdata)) is None:
            storage = self.storages[host._cdata] = memory.label(host, self.device)
        return private.tensor_on(storage, storage.device.index, value)


def _has_tensors(values: Any) -> bool:
    return bool(values) and not isinstance(values[0], int | float)


def _as_tensor(number: Any, args: Any) -> Tensor:
    """A tensor that promotes as the number would have."""
    other = next(value for value in args if isinstance(value, Tensor))
    dtype = torch.result_type(other, number)
    exact = torch.tensor(number, dtype=torch.float64 if type(number) is float else None, device=_HOST)
    return exact if torch.result_type(other, exact) == dtype else exact.to(dtype)


def _bytes_wanted(signature: Signature, args: Any, kwargs: dict[str, Any]) -> int:
    """The size of a factory's result in bytes. Without a dtype, it takes at least a byte for each element."""
    count = math.prod(args[signature.arguments.index("size")])
    return max(count, 0) * (dtype.itemsize if (dtype := kwargs.get("dtype")) else 1)


def call_on_host(signature: Signature, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.is_autocast_enabled("cpu"):  # which must not reach the host views
        with torch.autocast("cpu", enabled=False):
            return call_on_host(signature, function, args, kwargs)
    rules.check_process(signature.name)
    call, given = _HostCall(signature), (args, kwargs)
    args = [call.to_host(name, value) for name, value in zip(signature.arguments, args, strict=False)]
    for place, value in enumerate(args):
        if type(value) in (int, float, bool, complex) and signature.arguments[place] in signature.strict_tensors:
            args[place] = _as_tensor(value, args)
    target, waits = None, not kwargs.get("non_blocking")
    if kwargs:
        kwargs = {name: call.to_host(name, value) for name, value in kwargs.items()}
        if (target := kwargs.get("device")) is not None and target.type == "npu":
            call.device, kwargs["device"] = state.device_of(target), _HOST
            if kwargs.get("pin_memory"):
                raise RuntimeError(f"pin_memory must be False on {target}: only CPU tensors can be pinned")
        if not waits:  # which would ask for pinned memory
            kwargs["non_blocking"] = False
    if call.misplaced and target is None:  # with a device of its own, it only takes after its arguments
        name, tensor = call.misplaced
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {signature.name} got {name} on {tensor.device} "
            f"beside tensors on {call.device}"
        )

    if signature.is_factory and (target is None or target.type == "npu"):
        ledger.check_room(call.device.index, _bytes_wanted(signature, args, kwargs))  # before it is filled
    if signature.is_random and call.device is not None:
        function = generators.drawing(function, call.device.index)

    followed = races.FollowedCall(signature, *given) if clocks.on else None
    try:
        if capture.under_way and (recorder := call.recorder()):
            later = steps.DeferredCall(
                signature.name, signature.op, args, kwargs, call.writes(args, kwargs), call.storages
            )
            with state.on_host:
                result = later.defer(recorder, function, waits=waits, to_host=target == _HOST)
            if target is not None and target.type != "npu":
                recorder.for_the_host.add(result.untyped_storage()._cdata)
        else:
            with state.on_host:
                result = function(*args, **kwargs)
    except RuntimeError as error:
        ledger.check_host(call.device.index, error)
        raise
    finally:
        for tensor, view in call.written:
            memory.follow(tensor, view)
    if signature.counts_its_writes:
        torch.autograd.graph.increment_version([tensor for tensor, _ in call.written])
    if target is None or target.type == "npu":
        result = call.to_device(result)
    elif target.type == "cpu" and not waits:
        result = storages.pinned(result)
    if followed:
        followed.finish(result)
    return result


def run(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The kernel of nearly every operator. Where there is a fast path, it gets the calls that are not common."""
    if limits.may_exceed(op, args, kwargs):
        return limits.call_checked(run, op, args, kwargs)
    signature = signature_of(op)
    function = promotion.kernel_for(op, args) or (op if signature.is_random else op._op)
    if not torch.autograd.profiler._is_profiler_enabled:
        result = call_on_host(signature, function, args, kwargs)
    else:
        torch.autograd._enable_record_function(False)  # or a profile would count the call again, on the host
        try:
            result = call_on_host(signature, function, args, kwargs)
        finally:
            torch.autograd._enable_record_function(True)
    if native.library:
        hand_to_fast_path(op)
    return result
