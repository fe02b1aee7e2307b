"""Calls that the NPU computes in float32, and that the CPU refuses for their dtypes.

The operators keep the fast path for all their other calls, so these kernels are called with the host's tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS

aten: Any = torch.ops.aten


_PRODUCTS = {
    overload: packet.default
    for packet in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addbmm, aten.addmv)
    for overload in (packet.default, packet.out)
}
_PRODUCTS |= {getattr(aten, f"{op._opname}_").default: op for op in set(_PRODUCTS.values()) if "add" in op._opname}
_WITH_ANY_OUT = (aten.addmm.out, aten.addmv.out)
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)

TAKE_MIXED_FLOATS = {*_PRODUCTS, *_CONVOLUTIONS, aten.matmul.default}


def are_mixed(args: Sequence[Any]) -> bool:
    dtypes = {value.dtype for value in args if isinstance(value, Tensor)}
    return len(dtypes) > 1 and dtypes.issubset(FLOATS)


def _written(op: Any, result: Tensor, first: Any, out: Tensor | None) -> Tensor:
    if out is not None:
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    if first.shape != result.shape:
        raise RuntimeError(f"{op}: self must have the result's shape, {list(result.shape)}, got {list(first.shape)}")
    return first.copy_(result)


def _product(op: Any, *tensors: Tensor, out: Tensor | None = None, **scalars: Any) -> Tensor:
    """A matrix product of mixed floats. The result has the first argument's dtype, except that `addmv` promotes."""
    dtype = torch.float32 if op is aten.addmv.default else tensors[0].dtype
    if out is not None and out.dtype not in (FLOATS if op in _WITH_ANY_OUT else (dtype,)):
        raise RuntimeError(f"{op}: out must be {dtype}, as self is, got {out.dtype}")
    result = _PRODUCTS[op](*(tensor.float() for tensor in tensors), **scalars)
    return _written(op, result, tensors[0], out) if op._schema.is_mutable else result.to(dtype)


def _convolution(op: Any, *args: Any) -> Any:
    """A convolution of mixed floats. Every result has the input's dtype, except the weight's gradient."""
    found = op(*(value.float() if isinstance(value, Tensor) else value for value in args))
    if isinstance(found, Tensor):
        return found.to(args[0].dtype)
    dtypes = args[1].dtype, args[2].dtype, args[1].dtype
    return tuple(grad if grad is None else grad.to(dtype) for grad, dtype in zip(found, dtypes, strict=True))


def _floor_divide(op: Any, first: Any, second: Any, out: Tensor | None = None) -> Tensor:
    result = torch.floor_divide(torch.as_tensor(first, device="cpu").float(), second)
    return _written(op, result, first, out) if op._schema.is_mutable else result.bool()


_QUOTIENTS = (aten.floor_divide.default, aten.floor_divide.out, aten.floor_divide.Scalar)
_QUOTIENTS_IN_PLACE = (aten.floor_divide_.Tensor, aten.floor_divide_.Scalar)

_KERNELS: dict[Any, tuple[Callable[[Any], bool], Callable[..., Tensor]]] = {
    **dict.fromkeys(_PRODUCTS, (are_mixed, _product)),
    **dict.fromkeys(_CONVOLUTIONS, (are_mixed, _convolution)),
    **dict.fromkeys(
        _QUOTIENTS + _QUOTIENTS_IN_PLACE, (lambda args: torch.result_type(*args) == torch.bool, _floor_divide)
    ),
}


def kernel_for(op: Any, args: Any) -> Callable[..., Tensor] | None:
    """The kernel that makes a call in float32, or None for a call that is left to the CPU's own kernel."""
    found = _KERNELS.get(op)
    return functools.partial(found[1], op) if found and found[0](args) else None
