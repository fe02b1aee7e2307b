"""`npu_fused_infer_attention_score`, and the two forms of it that graph capture calls."""

from typing import Any

import torch
from torch import Tensor

from uncann.ascend.attention_problem import Problem
from uncann.ascend.operators.adapter import Arguments, define
from uncann.ascend.operators.attention_calls import as_bnsd, attend, masking
from uncann.ascend.rules import attention_infer as rules
from uncann.ascend.rules import check_matches, check_unused, may_read, refuse_missing
from uncann.ascend.rules.attention import Extent, check_mode
from uncann.ascend.rules.operands import Operands
from uncann.runtime.definition import Spec

_NAME = "npu_fused_infer_attention_score"
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None, "
    "Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, "
    "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None, "
    "Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None, "
    "Tensor? block_table=None, Tensor? query_padding_size=None, Tensor? kv_padding_size=None, "
    "Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, SymInt[]? actual_shared_prefix_len=None, "
    "Tensor? query_rope=None, Tensor? key_rope=None, Tensor? key_rope_antiquant_scale=None, int num_heads=1, "
    'float scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0, "
    "int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False"
)
_MISSING = """
    pse_shift dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 antiquant_scale antiquant_offset
    key_antiquant_scale key_antiquant_offset value_antiquant_scale value_antiquant_offset query_padding_size
    kv_padding_size key_shared_prefix value_shared_prefix actual_shared_prefix_len query_rope key_rope
    key_rope_antiquant_scale antiquant_mode key_antiquant_mode value_antiquant_mode
"""


def _given(a: Arguments) -> Operands:
    return Operands(vars(a), **rules.NAMES)


def _plan(a: Arguments) -> list[Spec]:
    check_unused(_NAME, a, *_MISSING.split())
    if a.input_layout.upper() not in rules.LAYOUTS:
        refuse_missing(_NAME, f"input_layout={a.input_layout!r}")
    check_mode(_NAME, given := _given(a))
    return rules.plan_infer_attention(given)


def _check_pages(a: Arguments, extents: list[Extent]) -> None:
    """Entries past a sequence's last block may hold anything."""
    table = a.block_table
    starts = a.block_size * torch.arange(table.shape[1], device=table.device)
    used = starts < starts.new_tensor([extent.keys for extent in extents])[:, None]
    if (wrong := used & ((table < 0) | (table >= len(a.key)))).any():
        first = wrong.nonzero()[0].tolist()
        expected = f"must hold numbers of the cache's {len(a.key)} blocks"
        raise _given(a).refusal("block_table", expected, f"{int(table[tuple(first)])} at {first}")


def _run(a: Arguments) -> list[Tensor]:
    given = _given(a)
    sizes = rules.sizes(given)
    extents, cache_layout = rules.extents(given, *sizes[:2]), rules.cache_layout(given)
    if a.block_table is not None and may_read(a.block_table):
        _check_pages(a, extents)
    query = as_bnsd(a.query, a.input_layout, a.num_heads, len(extents))
    key, value = (as_bnsd(tensor, cache_layout, sizes[1].heads, len(extents)) for tensor in (a.key, a.value))
    spans, hidden = masking(given, extents)
    out = a.query.new_zeros(a.specs[0].shape)
    largest, total = attend(
        Problem(query, key, value, a.scale, spans, hidden, pages=a.block_table), out, a.input_layout
    )
    if not a.softmax_lse_flag:
        return [out, total.new_zeros(1)]
    log_total = total.log_().add_(largest)
    return [out, log_total[0].transpose(0, 1) if a.input_layout.upper() == "TND" else log_total]


def _plan_out(a: Arguments) -> list[Spec]:
    specs = _plan(a)
    if len(a.out) != 2:
        raise _given(a).refusal("out", "must hold two tensors, for the output and the log-sum-exp", len(a.out))
    for index in range(1 + a.softmax_lse_flag):
        check_matches(f"out[{index}]", a.out[index], specs[index])
    return specs


def _run_out(a: Arguments) -> list[Any]:
    results = _run(a)
    for tensor, result in zip(a.out, results[: 1 + a.softmax_lse_flag], strict=False):
        tensor.copy_(result)
    return results


def _plan_workspace(a: Arguments) -> list[Spec]:
    """None is needed."""
    _plan(a)
    return [Spec((0,), torch.uint8)]


define(
    f"{_NAME}({_ARGUMENTS}) -> (Tensor, Tensor)",
    _plan,
    _run,
    note=f"Also `.out` and `_{_NAME}_get_max_workspace`. Missing: {', '.join(f'`{name}`' for name in _MISSING.split())}"
    ", layouts other than BSH, BSND, BNSD and TND, and a mask with `sparse_mode` above 4",
)
define(f"{_NAME}.out({_ARGUMENTS}, Tensor? workspace=None, Tensor(a!)[] out) -> (Tensor, Tensor)", _plan_out, _run_out)
define(
    f"_{_NAME}_get_max_workspace({_ARGUMENTS}) -> Tensor",
    _plan_workspace,
    lambda a: [a.query.new_empty(0, dtype=torch.uint8)],
)
