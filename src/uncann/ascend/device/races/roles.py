"""What an operator does with each of its tensors, as far as that can be told without their values."""

import functools
import re
from typing import Any, NamedTuple

import torch

_WITHOUT_WORK = re.compile(
    r"(new_)?empty(_like|_strided|_permuted)?|resize_|resize_as_|_resize_output_|is_set_to|empty_with_format"
    r"|empty_with_swapped_memory|npu_prefetch"
)
_TAKES_AFTER = re.compile(r"(zeros|ones|full|rand|randn|randint)_like|new_(zeros|ones|full)|_new_zeros_with_.*")
_PICKS = re.compile(r"index|scatter|gather|masked|embedding|take|put|diag|trace|tri[lu]|pad|(?<!_to)(?<!foreach)_copy$")
_CHOOSES = re.compile(r"ind(ex|ices)|idx|block_table|slot|cache|seq_?len|group_list")
_WAITS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "multinomial", "histc", "_ctc_loss"}
WAIT_FOR_A_MASK = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Roles(NamedTuple):
    written: frozenset[str]
    untouched: frozenset[str] = frozenset()
    """The arguments of which only the layout counts."""
    in_part: frozenset[str] = frozenset()
    """The arguments of which the operator may touch only some elements, as an index or a block table chooses."""
    fills_results: bool = True
    waits: bool = False
    """Whether the host may wait for the stream, to learn a value or a shape."""


@functools.cache
def of(op: Any) -> Roles:
    arguments, base = op._schema.arguments, op._opname
    names = [argument.name for argument in arguments]
    written = frozenset(each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    if _WITHOUT_WORK.fullmatch(base) or op.is_view or torch.Tag.inplace_view in op.tags:
        return Roles(written, frozenset(names), fills_results=False)
    if op.namespace != "aten":
        in_part = frozenset(names) if any(map(_CHOOSES.search, names)) else written
    else:
        in_part = frozenset(names[:1] if _PICKS.search(base) else ())
    untouched = frozenset(("self", "other") if _TAKES_AFTER.fullmatch(base) else ())
    waits = base in _WAITS or base in WAIT_FOR_A_MASK or bool(_WAITING_TAGS.intersection(op.tags))
    return Roles(written, untouched, in_part, waits=waits)
