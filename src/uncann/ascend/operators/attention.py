"""`npu_fusion_attention`: cuts a call, in any layout and sparse mode, into the problems of `attention_tiles`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.operators import attention_tiles as tiles
from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.rules import attention as rules
from uncann.ascend.rules.mhc_operands import Operands
from uncann.runtime.definition import Spec

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    'bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0'
)


class _Sequences(NamedTuple):
    """Sequences of one length: a whole batch, or one of TND's."""

    problem: tiles.Problem
    queries: slice
    keys: slice


def _check_implemented(a: Arguments) -> None:
    missing = {name: getattr(a, name) is not None for name in ("pse", "sink", "dropout_mask")}
    missing |= {
        "prefix": bool(a.prefix),
        "keep_prob below 1": a.keep_prob < 1,
        "sparse_mode above 4": a.sparse_mode > 4,
    }
    for what, asked in missing.items():
        if asked:
            raise NotImplementedError(f"uncann's npu_fusion_attention does not support {what}")


def _plan(a: Arguments) -> list[Spec | int]:
    out, statistic = rules.fusion_attention(Operands(vars(a)))
    _check_implemented(a)
    return [out, statistic, statistic, Spec((0,), out.dtype), 0, 0, 0]


def _as_bnsd(a: Arguments, tensor: Tensor, heads: int) -> Tensor:
    """A view. TND is one batch."""
    layout = a.input_layout.upper()
    if layout == "TND":
        tensor, layout = tensor[None], "BSND"
    elif "H" in layout:
        tensor, layout = tensor.unflatten(-1, (heads, tensor.shape[-1] // heads)), layout.replace("H", "ND")
    return tensor.permute(*map(layout.index, "BNSD"))


def _statistic(a: Arguments, tensor: Tensor, queries: slice) -> Tensor:
    """The `[B, N, S, 8]` view of a statistic for these queries. By default TND stores one for each sequence."""
    if a.input_layout.upper() != "TND":
        return tensor
    part = tensor[None, queries]
    return part.transpose(1, 2) if a.softmax_layout else part.view(1, a.head_num, part.shape[1], rules.REPEATS)


def _band(a: Arguments, queries: int, keys: int) -> tuple[int, int]:
    """The least and the greatest `j - i` at which query `i` sees key `j`."""
    if a.atten_mask is None or a.sparse_mode == 1:
        return -queries, keys
    shift = keys - queries if a.sparse_mode in (3, 4) else 0
    return (-queries, shift) if a.sparse_mode in (2, 3) else (shift - a.pre_tockens, shift + a.next_tockens)


def _sequences(a: Arguments) -> Iterator[_Sequences]:
    given = Operands(vars(a))
    query, key, value = (
        _as_bnsd(a, tensor, size.heads)
        for tensor, size in zip((a.query, a.key, a.value), rules.sizes(given), strict=True)
    )
    packed = a.input_layout.upper() == "TND"
    query_ends, key_ends = rules.boundaries(given) if packed else ([0, query.shape[2]], [0, key.shape[2]])
    for index, spans in enumerate(zip(pairwise(query_ends), pairwise(key_ends), strict=True)):
        queries, keys = (slice(*span) for span in spans)
        lengths = [stop - start for start, stop in spans]
        hidden = a.atten_mask if a.sparse_mode in (0, 1) else None
        if hidden is not None:
            hidden = hidden[None, None] if hidden.ndim == 2 else hidden
            hidden = hidden[index, None] if packed and len(hidden) > 1 else hidden
            hidden = hidden[..., : lengths[0], : lengths[1]]
        tensors = query[:, :, queries], key[:, :, keys], value[:, :, keys]
        yield _Sequences(tiles.Problem(*tensors, a.scale, *_band(a, *lengths), hidden), queries, keys)


def _check_triangle(a: Arguments) -> None:
    """The mode says what is hidden. A corner of the mask is enough to catch an inverted or a shifted one."""
    if a.atten_mask is not None and a.sparse_mode in (2, 3, 4):
        corner = a.atten_mask[:2, :2].bool().tolist()
        if corner != [[False, True], [False, False]]:
            expected = f"must be true just above its diagonal, not on or below it, for sparse_mode {a.sparse_mode}"
            raise Operands(vars(a)).refusal("atten_mask", expected, f"one that starts {corner}")


def _forward(a: Arguments) -> list[Any]:
    _check_triangle(a)
    out_spec, (shape, dtype) = rules.fusion_attention(Operands(vars(a)))
    out = a.query.new_zeros(out_spec.shape)
    statistics = [a.query.new_full(shape, start, dtype=dtype) for start in (tiles.LOWEST, 0)]
    for problem, queries, _ in _sequences(a):
        views = [_statistic(a, tensor, queries) for tensor in statistics]
        largest, total = (view[..., :1].clone() for view in views)
        tiles.forward(problem, _as_bnsd(a, out, a.head_num)[:, :, queries], largest, total)
        for view, found in zip(views, (largest, total), strict=True):
            view.copy_(found)
    return [out, *statistics, out.new_empty(0), 0, 0, 0]


def _gradient(a: Arguments, kept: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    found = torch.ops.npu._npu_fusion_attention_backward(*grads, *kept, **vars(a))
    return dict(zip(("query", "key", "value"), found, strict=True))


def _plan_backward(a: Arguments) -> list[Spec]:
    out, statistic = rules.fusion_attention(given := Operands(vars(a)))
    _check_implemented(a)
    given.check_shapes(dy=out.shape, attention_in=out.shape, softmax_max=statistic.shape, softmax_sum=statistic.shape)
    return [Spec(tensor.shape, tensor.dtype) for tensor in (a.query, a.key, a.value)]


def _backward(a: Arguments) -> list[Tensor]:
    gradients = [tensor.new_zeros(tensor.shape) for tensor in (a.query, a.key, a.value)]
    statistics = a.softmax_max.contiguous(), a.softmax_sum.contiguous()
    for problem, queries, keys in _sequences(a):
        out, grad = (_as_bnsd(a, tensor, a.head_num)[:, :, queries] for tensor in (a.attention_in, a.dy))
        largest, total = (_statistic(a, tensor, queries)[..., :1] for tensor in statistics)
        found = tiles.backward(problem, out, largest, total, grad)
        for gradient, span, part in zip(gradients, (queries, keys, keys), found, strict=True):
            _as_bnsd(a, gradient, part.shape[1])[:, :, span] = part
    return gradients


define(
    f"npu_fusion_attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    _plan,
    _forward,
    Gradient(lambda a: 1, range(3), _gradient),
    note="Missing: `pse`, `sink`, `prefix`, `dropout_mask`, `keep_prob` below 1, and `sparse_mode` above 4",
)
define(
    "_npu_fusion_attention_backward(Tensor dy, Tensor attention_in, Tensor softmax_max, Tensor softmax_sum, "
    f"{_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _plan_backward,
    _backward,
)
