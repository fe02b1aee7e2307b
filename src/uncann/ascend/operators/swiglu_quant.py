"""`npu_swiglu_mx_quant`. The vendor's kernel reads neither `group_mode` nor `max_dtype_value`."""

import torch
from torch import Tensor

from uncann.ascend.operators.adapter import Arguments, allocate, define
from uncann.ascend.rules.mx import Activation, Quantizer, check_group_counts, plan_swiglu_mx_quant
from uncann.ascend.settings import ONLY_950
from uncann.mx import paired, reference, vendor_modes
from uncann.runtime.definition import Spec


def _plan(a: Arguments) -> list[Spec]:
    activation = Activation(a.activate_dim, a.swiglu_mode, a.clamp_limit, a.glu_alpha, a.glu_bias)
    quantizer = Quantizer.of(a.dst_type, a.round_mode, a.scale_alg)
    return plan_swiglu_mx_quant(a.x, a.group_index, activation, quantizer, a.axis)


def _split(a: Arguments) -> tuple[Tensor, Tensor]:
    """The gate, which is activated, and its factor."""
    if a.swiglu_mode == 1:
        return a.x[..., 0::2], a.x[..., 1::2]
    left, right = a.x.chunk(2, a.activate_dim)
    return (left, right) if a.activate_left else (right, left)


def _fill(y: Tensor, mxscale: Tensor, gate: Tensor, up: Tensor, axis: int, a: Arguments) -> None:
    quantizer = Quantizer.of(a.dst_type, a.round_mode, a.scale_alg)
    fmt, modes = quantizer.fmt, (quantizer.scale_rule, quantizer.round_mode)
    if a.swiglu_mode == 1:
        values = vendor_modes.clamped_swiglu(gate, up, a.clamp_limit, a.glu_alpha, a.glu_bias)
    elif axis == -2:
        values = reference.swiglu(gate, up).to(gate.dtype)
    else:
        vendor_modes.swiglu_into(paired.as_output(y, mxscale, fmt), gate, up, *modes)
        return
    codes, scales = vendor_modes.quantize_activation(values, fmt, *modes, axis)
    y.view(torch.uint8).copy_(codes)
    paired.pair_into(mxscale, scales, axis)


def _fill_groups(y: Tensor, mxscale: Tensor, gate: Tensor, up: Tensor, axis: int, a: Arguments) -> None:
    y, mxscale, gate, up = y.flatten(0, -2), mxscale.flatten(0, -3), gate.flatten(0, -2), up.flatten(0, -2)
    check_group_counts(counts := a.group_index.tolist(), len(y))
    row = scale_row = 0
    # Only blocks that run down the rows can tell one group from the next.
    for count in filter(None, counts if axis == -2 else [sum(counts)]):
        rows = slice(row, row + count)
        scale_rows = slice(scale_row, scale_row + paired.paired_shape(gate[rows].shape, axis)[0])
        _fill(y[rows], mxscale[scale_rows], gate[rows], up[rows], axis, a)
        row, scale_row = rows.stop, scale_rows.stop
    y.view(torch.uint8)[row:] = 0
    mxscale[scale_row:] = 0


def _run(a: Arguments) -> list[Tensor]:
    y, mxscale = allocate(a.x, a.specs)
    fill = _fill if a.group_index is None else _fill_groups
    fill(y, mxscale, *_split(a), a.axis % a.x.ndim - a.x.ndim, a)
    return [y, mxscale]


define(
    "npu_swiglu_mx_quant(Tensor x, *, Tensor? group_index=None, int activate_dim=-1, bool activate_left=False, "
    "int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0, int group_mode=0, "
    'int axis=-1, int dst_type=296, str round_mode="rint", int scale_alg=0, float max_dtype_value=0) '
    "-> (Tensor, Tensor)",
    _plan,
    _run,
    chips=ONLY_950,
    note="With `swiglu_mode=1` or `axis=-2`, the activation runs in plain PyTorch",
)
