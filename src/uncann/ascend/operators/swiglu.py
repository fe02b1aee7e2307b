"""`npu_swiglu_mx_quant`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.operators.mx import MX_CHIPS, allocate, allocate_fake, check_devices
from uncann.ascend.operators.registry import register
from uncann.ascend.rules import check_given, choose_dtype
from uncann.ascend.rules.mx import MX_FORMATS, Activation, Quantizer, check_group_counts, plan_swiglu_mx_quant
from uncann.mx import paired, reference, vendor_modes
from uncann.mx.formats import Rounding
from uncann.runtime.definition import Spec


class _Plan(NamedTuple):
    group_index: Tensor | None
    activation: Activation
    quantizer: Quantizer
    axis: int
    specs: list[Spec]


def _plan(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    activate_dim: int = -1,
    activate_left: bool = False,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
    group_mode: int = 0,
    axis: int = -1,
    dst_type: int = 296,
    round_mode: Rounding = "rint",
    scale_alg: int = 0,
    max_dtype_value: float = 0,
) -> _Plan:
    """The vendor's kernel reads neither `group_mode` nor `max_dtype_value`."""
    check_given(x=x)
    check_devices(x=x, group_index=group_index)
    activation = Activation(activate_dim, activate_left, swiglu_mode, clamp_limit, glu_alpha, glu_bias)
    quantizer = Quantizer(choose_dtype("dst_type", dst_type, MX_FORMATS), round_mode, scale_alg)
    specs = plan_swiglu_mx_quant(x, group_index, activation, quantizer, axis)
    return _Plan(group_index, activation, quantizer, axis % x.ndim - x.ndim, specs)


def _split(x: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """The gate, which is activated, and its factor."""
    if activation.swiglu_mode == 1:
        return x[..., 0::2], x[..., 1::2]
    left, right = x.chunk(2, activation.activate_dim)
    return (left, right) if activation.activate_left else (right, left)


def _fill(y: Tensor, mxscale: Tensor, gate: Tensor, up: Tensor, plan: _Plan) -> None:
    activation, fmt, modes = plan.activation, plan.quantizer.fmt, (plan.quantizer.scale_rule, plan.quantizer.round_mode)
    if activation.swiglu_mode == 1:
        values = vendor_modes.clamped_swiglu(
            gate, up, activation.clamp_limit, activation.glu_alpha, activation.glu_bias
        )
    elif plan.axis == -2:
        values = reference.swiglu(gate, up).to(gate.dtype)
    else:
        vendor_modes.swiglu_into(paired.as_output(y, mxscale, fmt), gate, up, *modes)
        return
    codes, scales = vendor_modes.quantize_activation(values, fmt, *modes, plan.axis)
    y.view(torch.uint8).copy_(codes)
    paired.pair_into(mxscale, scales, plan.axis)


def _fill_groups(y: Tensor, mxscale: Tensor, gate: Tensor, up: Tensor, plan: _Plan, counts: list[int]) -> None:
    y, mxscale, gate, up = y.flatten(0, -2), mxscale.flatten(0, -3), gate.flatten(0, -2), up.flatten(0, -2)
    check_group_counts(counts, len(y))
    row = scale_row = 0
    # Only blocks that run down the rows can tell one group from the next.
    for count in filter(None, counts if plan.axis == -2 else [sum(counts)]):
        rows = slice(row, row + count)
        scale_rows = slice(scale_row, scale_row + paired.paired_shape(gate[rows].shape, plan.axis)[0])
        _fill(y[rows], mxscale[scale_rows], gate[rows], up[rows], plan)
        row, scale_row = rows.stop, scale_rows.stop
    y.view(torch.uint8)[row:] = 0
    mxscale[scale_row:] = 0


def _swiglu(x: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    plan = _plan(x, **given)
    y, mxscale = allocate(x, plan.specs)
    gate, up = _split(x, plan.activation)
    if plan.group_index is None:
        _fill(y, mxscale, gate, up, plan)
    else:
        _fill_groups(y, mxscale, gate, up, plan, plan.group_index.tolist())
    return y, mxscale


register(
    "npu_swiglu_mx_quant(Tensor x, *, Tensor? group_index=None, int activate_dim=-1, bool activate_left=False, "
    "int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0, int group_mode=0, "
    'int axis=-1, int dst_type=296, str round_mode="rint", int scale_alg=0, float max_dtype_value=0) '
    "-> (Tensor, Tensor)",
    _swiglu,
    lambda x, **given: allocate_fake(x, _plan(x, **given).specs),
    chips=MX_CHIPS,
    note="With `swiglu_mode=1` or `axis=-2`, the activation runs in plain PyTorch",
)
