"""`npu_fusion_attention` and its explicit gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor

from uncann.ascend.attention_problem import Problem, Softmax
from uncann.ascend.device import graphs
from uncann.ascend.operators import attention_tiles
from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.operators.attention_calls import as_bnsd, attend, masking
from uncann.ascend.rules import attention as rules
from uncann.ascend.rules import check_unused, like, refuse_missing
from uncann.ascend.rules.operands import Operands
from uncann.runtime.definition import Spec

_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_WINDOW = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
_MODES = (
    "int[]? prefix=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None, int sparse_mode=0, "
    'bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None'
)
_TRAINED = ("query", "key", "value", "pse", "sink")

_OFFSET_STEP = 0x9E3779B97F4A7C15
"""2^64 over the golden ratio. It is odd, so each offset changes the low 32 bits: all that the CPU's seed uses."""


def _check(operator: str, a: Arguments, *missing: str) -> tuple[Spec, Spec]:
    specs = rules.plan_fusion_attention(given := Operands(vars(a)))
    check_unused(operator, a, "prefix", *missing)
    rules.check_mode(operator, given)
    return specs


def _problem(a: Arguments, scale: float, seed: int, offset: int) -> Problem:
    given = Operands(vars(a))
    sizes = rules.sizes(given)
    spans, hidden = masking(given, rules.extents(given, *sizes[:2]))
    query, key, value = (
        as_bnsd(tensor, a.input_layout, size.heads, len(spans))
        for tensor, size in zip((a.query, a.key, a.value), sizes, strict=True)
    )
    seed = (seed + offset * _OFFSET_STEP) % 2**64
    return Problem(query, key, value, scale, spans, hidden, a.pse, keep=a.keep_prob, seed=seed)


def _blocks(a: Arguments, p: Problem, statistic: Tensor) -> list[tuple[Tensor, slice]]:
    """A statistic as `[B, N, S, 8]` views, each with its queries. By default TND stores one for each sequence."""
    if a.input_layout.upper() != "TND":
        return [(statistic, slice(None))]
    if a.softmax_layout:
        return [(statistic[None].transpose(1, 2), slice(None))]
    ends = [span.first_query + span.queries for span in p.spans]
    return [
        (statistic[start:stop].view(1, a.head_num, stop - start, rules.REPEATS), slice(start, stop))
        for start, stop in zip([0, *ends], [*ends, len(statistic)], strict=True)
    ]


def _draws_a_seed(a: Arguments) -> bool:
    return a.keep_prob < 1 and a.seed == a.offset == 0


def _dropout(a: Arguments, seed: int) -> list[int]:
    """The seed, the offset, and the number of scores."""
    if a.keep_prob == 1:
        return [0, 0, 0]
    given = Operands(vars(a))
    extents = rules.extents(given, *rules.sizes(given)[:2])
    return [seed, a.offset, a.head_num * sum(int(extent.queries * extent.keys) for extent in extents)]


def _plan(a: Arguments) -> list[Spec | int]:
    out, statistic = _check("npu_fusion_attention", a, "dropout_mask")
    if _draws_a_seed(a) and isinstance(a.query, FakeTensor) and a.query.fake_mode.shape_env is not None:
        # A graph would hold the seed as a constant. This makes `torch.compile` leave the call outside its graphs.
        raise DataDependentOutputException(torch.ops.npu.npu_fusion_attention.default)
    return [out, statistic, statistic, Spec((0,), out.dtype), *_dropout(a, a.seed)]


def _forward(a: Arguments) -> list[Any]:
    out_spec, statistic, *_ = a.specs
    seed = a.seed
    if _draws_a_seed(a):
        if graphs.capturing:
            graphs.refuse_to_wait("npu_fusion_attention, to draw a seed for keep_prob below 1,")
        seed = int(torch.randint(1, 2**62, (), device=a.query.device))
    p, out = _problem(a, a.scale, seed, a.offset), a.query.new_zeros(out_spec.shape)
    statistics = []
    for found in attend(p, out, a.input_layout, a.sink):
        statistics.append(found.new_empty(statistic.shape))
        for block, queries in _blocks(a, p, statistics[-1]):
            block.copy_(found[:, :, queries])
    return [out, *statistics, out.new_empty(0), *_dropout(a, seed)]


def _gradient(a: Arguments, kept: Sequence[Any], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    arguments = {name: value for name, value in vars(a).items() if name not in ("scale", "dropout_mask")}
    arguments.update(zip(("attention_in", "softmax_max", "softmax_sum", "seed"), kept, strict=True))
    found = torch.ops.npu.npu_fusion_attention_grad(dy=grads[0], scale_value=a.scale, **arguments)
    return dict(zip(_TRAINED, found, strict=True))


def _plan_backward(a: Arguments) -> list[Spec]:
    if a.softmax_in is not None and a.softmax_in.numel():
        refuse_missing("npu_fusion_attention_grad", "softmax_in")
    rules.check_fusion_attention_grad(Operands(vars(a)), *_check("npu_fusion_attention_grad", a))
    tensors = (getattr(a, name) for name in _TRAINED)
    return [Spec((0,), a.query.dtype) if t is None else like(t) for t in tensors]


def _backward(a: Arguments) -> list[Tensor]:
    p = _problem(a, a.scale_value, a.seed, a.offset)
    sequences, nothing = len(p.spans), a.query.new_empty(0)
    largest, total = (
        torch.cat([block[..., :1] for block, _ in _blocks(a, p, statistic.contiguous())], 2)
        for statistic in (a.softmax_max, a.softmax_sum)
    )
    out, grad = (as_bnsd(tensor, a.input_layout, a.head_num, sequences) for tensor in (a.attention_in, a.dy))
    gradients = [tensor.new_zeros(tensor.shape) for tensor in (a.query, a.key, a.value)]
    query, key, value = (
        as_bnsd(gradient, a.input_layout, source.shape[1], sequences)
        for gradient, source in zip(gradients, p[:3], strict=True)
    )
    pse = None if a.pse is None else a.pse.new_zeros(a.pse.shape, dtype=torch.float32)
    softmax = Softmax(*(tensor.expand(sequences, -1, -1, -1) for tensor in (largest, total)))
    attention_tiles.backward(p, out, softmax, grad, attention_tiles.Gradients(query, key, value, pse))
    gradients.append(nothing if pse is None else pse.to(a.pse.dtype))
    if a.sink is None:
        return [*gradients, nothing.clone()]
    # The sink is a key whose value is 0: grad_sink = -sum over rows of weight * sum(grad * out)
    weights = torch.where(total > 0, (a.sink[:, None, None] - largest).exp() / total, 0)
    through_sum = (grad[: len(total)].float() * out[: len(total)]).sum(-1, keepdim=True)
    return [*gradients, -(weights * through_sum).sum((0, 2, 3))]


define(
    f"npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {_MASKS}, "
    f"float scale=1., {_WINDOW}, {_MODES}, Tensor? dropout_mask=None, int seed=0, int offset=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    _plan,
    _forward,
    Gradient(lambda a: 1, (0, 1, 2, 4), _gradient),
    note="[Dropout's random stream is our own](ascend-attention.md#dropout). "
    "Missing: `prefix`, `dropout_mask`, and a mask with `sparse_mode` above 4",
)
define(
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, "
    f"{_MASKS}, Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
    f"Tensor? attention_in=None, float scale_value=1., {_WINDOW}, int seed=0, int offset=0, int numels=0, {_MODES}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _plan_backward,
    _backward,
    note="Missing: `prefix`, a `softmax_in` that is not empty, and a mask with `sparse_mode` above 4",
)
