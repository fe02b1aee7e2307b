"""Dtypes and overloads that the NPU has and the CPU lacks. They are computed in a wider dtype, and rounded once."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.device import dispatch

aten: Any = torch.ops.aten

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_HALF, _BOTH = (torch.float16,), (torch.float16, torch.bfloat16)

# Each operator with the dtypes that the vendor's tables list for it.
_LACKING = {
    aten.histc: _INTEGERS,
    **dict.fromkeys((aten._cdist_forward, aten._cdist_backward, aten.avg_pool3d, aten.avg_pool3d_backward), _BOTH),
    **dict.fromkeys((aten._upsample_bilinear2d_aa, aten._upsample_bilinear2d_aa_backward), _BOTH),
    **dict.fromkeys((aten._upsample_bicubic2d_aa, aten._upsample_bicubic2d_aa_backward), _BOTH),
    aten.multilabel_margin_loss_forward: _BOTH,
    **dict.fromkeys((aten._pdist_forward, aten.linalg_qr, aten.rrelu_with_noise, aten.rrelu_with_noise_), _HALF),
}
# PyTorch takes these apart, and autograd sees the casts.
_LACKING_IN_PARTS = {
    aten.ctc_loss.IntList: _BOTH,
    aten.ctc_loss.Tensor: _BOTH,
    aten.linalg_cholesky.default: _BOTH,
    aten.inverse.default: _HALF,
}


def _deliver(op: Any, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(f"{op}: out must be {result.dtype} on {result.device}, got {out.dtype} on {out.device}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _widened(op: Any, dtypes: tuple[torch.dtype, ...], *args: Any, **kwargs: Any) -> Any:
    if (narrow := args[0].dtype) not in dtypes:
        return dispatch.run(op, *args, **kwargs)
    wide, arguments = torch.float32 if narrow.is_floating_point else torch.float64, op._schema.arguments
    outs = [kwargs.pop(argument.name) for argument in arguments if argument.is_out]
    if any(isinstance(x, Tensor) and x.dtype == wide for x in args):  # a mix, which the cast would hide
        raise RuntimeError(f"{op}: the tensors must have one dtype, got {narrow} and {wide}")
    cast = [x.to(wide) if isinstance(x, Tensor) and x.dtype == narrow else x for x in args]
    found = op.overloadpacket.default(*cast, **kwargs)
    for argument, original, copy in zip(arguments, args, cast, strict=False):
        if argument.alias_info and argument.alias_info.is_write:
            original.copy_(copy)
    if found is cast[0]:
        return args[0]
    # A count that does not fit wraps around, as an integer's would.
    parts = found if isinstance(found, tuple) else [found if narrow.is_floating_point else found.long()]
    results = tuple(_deliver(op, part.to(narrow), out) for part, out in itertools.zip_longest(parts, outs))
    return results if isinstance(found, tuple) else results[0]


def _widened_in_parts(op: Any, dtypes: tuple[torch.dtype, ...], first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if first.dtype not in dtypes:
        return op.decompose(first, *args, **kwargs)
    return op.decompose(first.float(), *args, **kwargs).to(first.dtype)


def _product(op: Any, *args: Any, out: Tensor | None = None, **scalars: Any) -> Tensor:
    """`mm` and its kin with `out_dtype`."""
    *addend, left, right, dtype = args
    if not {left.dtype, right.dtype}.issubset((*_BOTH, torch.float32)):
        wanted = "be float16, bfloat16 or float32"
        raise RuntimeError(f"{op}: the matrices must {wanted}, got {left.dtype} and {right.dtype}")
    if dtype not in (left.dtype, torch.float32):
        raise RuntimeError(f"{op}: out_dtype must be {left.dtype}, as the first matrix is, or float32, got {dtype}")
    if addend and addend[0].dtype not in (left.dtype, dtype):
        raise RuntimeError(f"{op}: input must be {left.dtype} or {dtype}, got {addend[0].dtype}")
    wide = dtype if left.dtype == right.dtype else torch.float32
    with torch.autocast("npu", enabled=False):
        result = op.overloadpacket.default(*(x.to(wide) for x in (*addend, left, right)), **scalars)
    return _deliver(op, result.to(dtype), out)


def _uniform(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if tensor.dtype not in _INTEGERS:
        return dispatch.run(aten.uniform_.default, tensor, *args, **kwargs)
    return tensor.copy_(tensor.new_empty(tensor.shape, dtype=torch.float32).uniform_(*args, **kwargs))


KERNELS: dict[Any, Callable[..., Any]] = {
    op: functools.partial(_product, op)
    for packet in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
    for op in (packet.dtype, packet.dtype_out)
}
KERNELS |= {
    op: functools.partial(_widened, op, dtypes)
    for packet, dtypes in _LACKING.items()
    for op in (getattr(packet, name) for name in packet.overloads() if name != "vec")
}
KERNELS[aten.uniform_.default] = _uniform
IN_OTHER_OPERATORS = {op: functools.partial(_widened_in_parts, op, dtypes) for op, dtypes in _LACKING_IN_PARTS.items()}
