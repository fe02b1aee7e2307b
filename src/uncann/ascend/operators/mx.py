"""`npu_dynamic_mx_quant` and `npu_anti_mx_quant`, and what the adapters of the norms and of SwiGLU share with them."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.operators.registry import register
from uncann.ascend.rules import check_given, choose_dtype
from uncann.ascend.rules.mx import MX_FORMATS, Quantizer, plan_anti_mx_quant, plan_dynamic_mx_quant
from uncann.ascend.settings import ASCEND_950
from uncann.mx import paired, reference, vendor_modes
from uncann.mx.formats import BLOCK, FormatName, Rounding
from uncann.mx.quantize import mx_quantize
from uncann.mx.tensor import unwrap
from uncann.runtime import staging
from uncann.runtime.definition import Spec

MX_CHIPS = (ASCEND_950,)

_VALUE_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

_allocator = functools.lru_cache(1024)(staging.allocator)


def check_devices(**tensors: Tensor | None) -> None:
    (first, device), *others = [(name, tensor.device) for name, tensor in tensors.items() if tensor is not None]
    for name, other in others:
        if other != device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {first} is on {device} and {name} is on {other}"
            )


def allocate(like: Tensor, specs: Iterable[Spec]) -> tuple[Tensor, ...]:
    return tuple(_allocator(tuple(shape), dtype, like.device)() for shape, dtype in specs)


def allocate_fake(like: Tensor, specs: Iterable[Spec]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(shape, dtype=dtype) for shape, dtype in specs)


class _Options(NamedTuple):
    axis: int = -1
    round_mode: Rounding = "rint"
    dst_type: int = 296
    block_size: int = BLOCK
    scale_alg: int | None = 0
    dst_type_max: float = 0.0
    max_low_bound: float = 0.0


def _plan_quant(x: Tensor, options: _Options) -> tuple[Quantizer, list[Spec]]:
    check_given(input=x)
    axis, round_mode, dst_type, block_size, scale_alg, dst_type_max, max_low_bound = options
    quantizer = Quantizer(choose_dtype("dst_type", dst_type, MX_FORMATS), round_mode, scale_alg or 0)
    return quantizer, plan_dynamic_mx_quant(x, quantizer, axis, block_size, dst_type_max, max_low_bound)


def _quant(x: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    options = _Options(**given)
    quantizer, specs = _plan_quant(x, options)
    fmt, rule, rounding = quantizer.fmt, quantizer.scale_rule, quantizer.round_mode
    axis, size = options.axis % x.ndim, options.block_size

    if quantizer.scale_alg == 2:
        codes, scales = vendor_modes.quantize_up_to(x, rounding, axis, options.dst_type_max or 6)
    elif options.max_low_bound:
        codes, scales = vendor_modes.quantize_with_least_amax(x, fmt, axis, size, options.max_low_bound)
    elif size != BLOCK:
        codes, scales = reference.mx_quantize(x, fmt, rule, rounding, axis, size)
    elif axis != x.ndim - 1:
        codes, scales = unwrap("y", mx_quantize(x, fmt, scale_rule=rule, rounding=rounding, axis=axis), fmt, axis)
    else:
        y, mxscale = allocate(x, specs)
        mx_quantize(x, fmt, scale_rule=rule, rounding=rounding, out=paired.as_output(y, mxscale, fmt))
        return y, mxscale

    (mxscale,) = allocate(x, specs[1:])
    paired.pair_into(mxscale, scales, axis)
    return codes.contiguous().view(specs[0].dtype), mxscale


register(
    'npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, int block_size=32, '
    "int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0) -> (Tensor, Tensor)",
    _quant,
    lambda x, **given: allocate_fake(x, _plan_quant(x, _Options(**given))[1]),
    chips=MX_CHIPS,
    note="`max_low_bound`, blocks longer than 32, and `scale_alg=2` but for bfloat16 with `dst_type_max` 0 or 6, "
    "run in plain PyTorch",
)


def _plan_anti(
    x: Tensor, mxscale: Tensor, *, axis: int = -1, dst_type: int | None = 15, src_type: int | None = 292
) -> tuple[FormatName, Spec]:
    check_given(x=x, mxscale=mxscale)
    check_devices(x=x, mxscale=mxscale)
    fmt = "e2m1" if src_type is None else choose_dtype("src_type", src_type, MX_FORMATS)
    dtype = torch.bfloat16 if dst_type is None else choose_dtype("dst_type", dst_type, _VALUE_DTYPES)
    return fmt, plan_anti_mx_quant(x, mxscale, axis, fmt, dtype)


def _anti(x: Tensor, mxscale: Tensor, **given: Any) -> Tensor:
    fmt, y = _plan_anti(x, mxscale, **given)
    return paired.as_input(x, mxscale.view(torch.uint8), fmt).dequantize(y.dtype)


def _anti_fake(x: Tensor, mxscale: Tensor, **given: Any) -> Tensor:
    _, y = _plan_anti(x, mxscale, **given)
    return x.new_empty(y.shape, dtype=y.dtype)


register(
    "npu_anti_mx_quant(Tensor x, Tensor mxscale, *, int axis=-1, int? dst_type=15, int? src_type=292) -> Tensor",
    _anti,
    _anti_fake,
    chips=MX_CHIPS,
)
