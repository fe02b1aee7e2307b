"""`npu_moe_init_routing_v2`. Each token is quantised once, before it is copied to its experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.operators.adapter import Arguments, define
from uncann.ascend.operators.permute import gather_rows, inverse
from uncann.ascend.operators.quantize import quantize_rows, saturate
from uncann.ascend.rules import (
    FLOATS,
    HALVES,
    check_chip,
    check_dtype,
    check_matches,
    check_operand,
    check_option,
    check_unused,
    refuse_missing,
)
from uncann.ascend.rules import moe as rules
from uncann.ascend.rules.mx import MX_FORMATS, check_packs, quantized_specs
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime.definition import Spec
from uncann.runtime.transfer import as_bits

_NAME = "npu_moe_init_routing_v2"
_NONE, _STATIC, _DYNAMIC = -1, 0, 1
_MX_TYPES = {2: "float8_e5m2", 3: "float8_e4m3fn", 9: "float4_e2m1fn_x2"}


def _refuse_missing(a: Arguments, copies: int) -> None:
    check_unused(_NAME, a, "drop_pad_mode")
    if a.expert_capacity not in (-1, 0):
        refuse_missing(_NAME, f"expert_capacity={a.expert_capacity}")
    if a.active_num not in (-1, 0) and a.active_num < copies:
        refuse_missing(_NAME, f"active_num={a.active_num}, which drops some of {copies} rows")
    if a.x_dtype is not None:
        refuse_missing(_NAME, f"x_dtype={a.x_dtype}")
    if a.quant_mode not in (_NONE, _STATIC, _DYNAMIC, *_MX_TYPES):
        refuse_missing(_NAME, f"quant_mode={a.quant_mode}")
    for name in ("scale", "offset"):
        if a.quant_mode != _STATIC and getattr(a, name) is not None:
            refuse_missing(_NAME, f"{name} with quant_mode={a.quant_mode}")


def _plan_rows(a: Arguments, copies: int) -> Sequence[Spec]:
    """The rows and their scales."""
    shape = (copies, a.x.shape[1])
    if a.quant_mode == _STATIC:
        for name in ("scale", "offset"):
            check_matches(name, getattr(a, name), Spec((1,), torch.float32))
    if a.quant_mode not in _MX_TYPES:
        return Spec(shape, a.x.dtype if a.quant_mode == _NONE else torch.int8), Spec((copies,), torch.float32)
    check_chip(f"quant_mode={a.quant_mode}", ONLY_950)
    fmt = MX_FORMATS[_MX_TYPES[a.quant_mode]]
    check_dtype("x", a.x, HALVES)
    check_packs("x", shape[1], fmt)
    return quantized_specs(shape, fmt)


def _plan(a: Arguments) -> list[Spec]:
    check_operand("x", a.x, FLOATS, 2)
    if a.x.shape[1] == 0:
        raise Refusal(INVALID, f"x must have at least one column, got shape {tuple(a.x.shape)}")
    check_operand("expert_idx", a.expert_idx, rules.ID_DTYPES, 2)
    copies = rules.count_copies("expert_idx", a.expert_idx, a.x)
    _refuse_missing(a, copies)
    check_option("row_idx_type", a.row_idx_type, (0, 1))
    experts = rules.active_experts(a.expert_num, a.active_expert_range)
    counts = rules.plan_counts(experts, a.expert_num, a.expert_tokens_num_type, a.expert_tokens_num_flag)
    rows, scales = _plan_rows(a, copies)
    return [rows, Spec((copies,), torch.int32), counts, scales]


def _quantized(a: Arguments) -> Sequence[Tensor]:
    """Each token's row, and its scales if the mode has any."""
    if a.quant_mode in _MX_TYPES:
        return torch.ops.npu.npu_dynamic_mx_quant(a.x, dst_type=CONSTANTS[_MX_TYPES[a.quant_mode]])
    if a.quant_mode == _NONE:
        return [a.x]
    if a.quant_mode == _STATIC:
        return [saturate(torch.mul(a.x, a.scale).add_(a.offset), "int8")]
    return quantize_rows(a.x.to(torch.float32, copy=True), "int8")


def _copies(values: Tensor, tokens: Tensor, dropped: Tensor | None) -> Tensor:
    """The rows of these tokens. Those that are dropped, which come last, hold zeros."""
    rows = gather_rows(as_bits(values), tokens)
    if dropped is not None and rows.is_cpu:
        rows[len(rows) - int(dropped.sum()) :] = 0
    elif dropped is not None:  # without waiting for the count
        rows.movedim(0, -1).masked_fill_(dropped, 0)
    return rows.view(values.dtype)


def _counts(totals: Tensor, first: int, a: Arguments) -> Tensor:
    """From the running totals of the experts from `first` on."""
    if a.expert_tokens_num_type == 0:
        return totals
    counts = totals.diff(prepend=totals.new_zeros(1))
    if a.expert_tokens_num_type == 1:
        return counts
    idle, order = (counts == 0).to(torch.uint8).sort(stable=True)
    pairs = totals.new_zeros(max(a.expert_num, len(counts)), 2)
    pairs[: len(counts)] = torch.stack([order + first, counts[order]], 1).masked_fill_(idle.bool()[:, None], 0)
    return pairs


def _route(a: Arguments) -> list[Tensor]:
    experts = rules.active_experts(a.expert_num, a.active_expert_range)
    first, end = (experts.start, experts.stop) if experts else (0, 2**31 - 1)
    ids = a.expert_idx.flatten()
    ids, order = ids.masked_fill(ids < first, end).clamp_max_(end).sort(stable=True)
    index, dropped = order.int() if a.row_idx_type else inverse(order), None
    if len(ids) and (not ids.is_cpu or int(ids[-1]) == end):
        dropped = ids == end
        index.masked_fill_(dropped if a.row_idx_type else dropped[index], -1)
    listed = torch.arange(first, end if experts else first, dtype=ids.dtype, device=ids.device)
    counts = _counts(torch.searchsorted(ids, listed, right=True), first, a)
    tokens = order // a.expert_idx.shape[1]
    rows, *scales = (_copies(values, tokens, dropped) for values in _quantized(a))
    return [rows, index, counts, scales[0] if scales else rows.new_zeros(len(rows), dtype=torch.float32)]


define(
    f"{_NAME}(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, SymInt active_num=-1, "
    "int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, int expert_tokens_num_type=0, "
    "bool expert_tokens_num_flag=False, int quant_mode=-1, int[] active_expert_range=[], int row_idx_type=0, "
    "int? x_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
    _plan,
    _route,
    note="MX needs the 950. Missing: `drop_pad_mode`, `expert_capacity`, `x_dtype`, an `active_num` that drops rows, "
    "`scale` and `offset` unless `quant_mode` is 0, and any `quant_mode` but -1 to 3 and 9",
)
