"""The training operator, `npu_fusion_attention`, and its backward pass."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor

from uncann.ascend.contract import Operands, Outputs, Placeholder, Sample, Torch, like, limit, normal, vendor
from uncann.ascend.contract.outputs import Output
from uncann.ascend.device import capture, generators
from uncann.ascend.operators.attention import fusion_forms, tiles
from uncann.ascend.operators.attention.base import attend
from uncann.ascend.operators.attention.layouts import as_bnsd
from uncann.ascend.operators.attention.problem import Softmax
from uncann.ascend.operators.attention.training import ADAPTER, MISSING, TrainingAttention, forward_samples
from uncann.ascend.status import INVALID

_GRAD_PAGE = "ops-transformer: attention/flash_attention_score_grad/docs/aclnnFlashAttentionScoreGradV2.md"


@vendor(*fusion_forms.FORWARD)
class FlashAttentionScore(TrainingAttention):
    """`out = dropout(softmax(mask(scale * (query @ key.T + pse)))) @ value`, for each head.

    Query, key and value are all float16, bfloat16 or float32, in the layout BSH, SBH, BSND, BNSD or TND. TND takes the
    running totals `actual_seq_qlen` and `actual_seq_kvlen`. `inner_precise`, `gen_mask_parallel` and `sync` change no
    result here. The second version adds the rope parts, `pse_type` and the two start indices.

    | Argument | What it is |
    |---|---|
    | `atten_mask` | bool or uint8. A whole one is `[Sq, Skv]`, `[B or 1, 1, Sq, Skv]` or `[B, N, Sq, Skv]` |
    | `prefix` | In sparse modes 5 and 6, how many of each sequence's first keys all its queries see |
    | `pse` | A bias, as below |
    | `query_rope`, `key_rope` | Further columns of query and key. On the 910B they need TND |
    | `sink` | float32 `[N]`: one more logit in each row's softmax, which is not scaled and has no value |
    | `keep_prob` | The share of the probabilities that dropout keeps |
    | `dropout_mask` | uint8, with a bit for each score, as from `_npu_dropout_gen_mask` |

    | `pse_type` | The score of query `i` and key `j` | `pse` |
    |---|---|---|
    | 0 | `scale * product + pse` | In the query's dtype, `[B or 1, N, Sq or 1, Skv]` |
    | 1 | `scale * (product + pse)` | The same |
    | 2 | `scale * product - pse * distance` | ALiBi's slopes, float32 `[N]` or `[B, N]` |
    | 3 | `scale * product - pse * sqrt(distance)` | The same |

    The distance is `abs(j + kv_start_idx[0] - i - q_start_idx[0])`. In sparse mode 8 the two indices apply to the first
    sequence alone. In types 0 and 1, TND takes a flat `pse`, which holds each sequence's `[N, Sq, Skv]` or each one's
    `[N, 1, Skv]` in turn. With TND or more than 1024 queries, a causal bias that depends only on the distance may be
    compressed to its last 1024 rows. Of those, uncann reads the last.

    | Result | What it holds |
    |---|---|
    | 0 | The output, in the query's layout. A query that sees no key gives zeros |
    | 1 | `softmax_max`: each row's largest scaled score or sink, or float32's lowest value if it has neither |
    | 2 | `softmax_sum`: each row's sum of `exp(score - softmax_max)`, including the sink's term |
    | 3 | An empty tensor |
    | 4 and 5 | Dropout's `seed` and `offset` |
    | 6 | `numels`, the number of scores |

    The two statistics are float32 `[B, N, Sq, 8]`, with each value 8 times. For TND their shape is `[T, N, 8]`, but the
    memory holds one `[N, S, 8]` for each sequence, unless `softmax_layout` is `"TND"` (in C, `"same_as_input"`).

    **Dropout's mask is uncann's own**, and is not the chip's. It is what `_npu_dropout_gen_mask` gives for the returned
    `seed` and `offset`, over each sequence's `[N, Sq, Skv]` in turn. Unless it is given a `seed`, an `offset` or a
    `dropout_mask`, each call takes the first two from the device's generator, which `manual_seed` and activation
    checkpointing control. A graph cannot hold such a call: `torch.compile` breaks its graph there, and an `NPUGraph`
    refuses it. In C no seed is drawn, and the forms without one need the mask. Autograd uses the mask that was given.
    The vendor's makes it again from `seed` and `offset`, so pass those with it.

    ```python
    query, key, value = torch.randn(3, 2, 16, 4, 64, dtype=torch.bfloat16).npu()
    causal = {"atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu(), "sparse_mode": 3}
    out = torch_npu.npu_fusion_attention(query, key, value, 4, "BSND", scale=0.125, **causal)[0]
    ```
    """

    sources: ClassVar[Sequence[str]] = (
        ADAPTER,
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_fusion_attention.md",
        "op-plugin: op_plugin/ops/opapi/FlashAttentionV2KernelNpuOpApi.cpp",
        "op-plugin: op_plugin/config/derivatives.yaml",
        "ops-transformer: common/include/kernel/pse.h",
        "ops-transformer: attention/flash_attention_score/tests/pytest/test_utils.py at 6105ab50f4",
        "ops-transformer: attention/flash_attention_score",
        "ops-transformer: attention/flash_attention_score/op_api/aclnn_flash_attention_score.h at e4fd38a8e1",
        "ops-transformer: attention/flash_attention_score/docs/aclnnFlashAttentionScoreV4.md at 06331e7b3f",
    )
    missing: ClassVar[Sequence[str]] = MISSING

    def plan(self, given: Operands) -> Outputs:
        tensors = self.plan_tensors(given)
        self.draws_a_seed = (
            self.keep_prob < 1 and self.seed == self.offset == 0 and not given.in_c and self.dropout_mask is None
        )
        self._refuse_capture()
        if self.draws_a_seed and isinstance(self.query, FakeTensor) and self.query.fake_mode.shape_env is not None:
            # A graph would hold the seed as a constant. This makes `torch.compile` leave the call outside its graphs.
            raise DataDependentOutputException(torch.ops.npu.npu_fusion_attention.default)
        return tensors | {"used_seed": self.seed, "used_offset": self.offset, "numels": self._numels()}

    def plan_tensors(self, given: Operands) -> dict[str, Output]:
        out, statistic = self.plan_forward(given)
        unused = Placeholder((0,), out.dtype)
        return {"attention_out": out, "softmax_max": statistic, "softmax_sum": statistic, "softmax_out": unused}

    def _refuse_capture(self) -> None:
        """Refuse dropout in a graph's capture: the seed is returned as an int, which a replay could not change."""
        if self.draws_a_seed and capture.is_planning():
            capture.refuse_to_wait("npu_fusion_attention, to draw a seed for keep_prob below 1,")

    def _numels(self) -> int:
        """The result `numels`.

        For TND, the vendor multiplies the steps between the totals, including a step down to an unused slot.
        """
        if self.layout != "TND":
            query = self.geometry.query
            return query.batch * query.heads * query.tokens * self.geometry.key.tokens
        totals = [(0, 0), *zip(self.query_lengths or (), self.key_lengths or (), strict=True)]
        return self.heads * sum((stop[0] - start[0]) * (stop[1] - start[1]) for start, stop in pairwise(totals))

    def compute(
        self, attention_out: Tensor, softmax_max: Tensor, softmax_sum: Tensor, softmax_out: None
    ) -> dict[str, int]:
        seed, offset = self.seed, self.offset
        if self.draws_a_seed:
            self._refuse_capture()
            seed, offset = generators.state_for_kernel(self.query.device)
        self.fill(attention_out, softmax_max, softmax_sum, seed, offset)
        return {"used_seed": seed, "used_offset": offset}

    def fill(self, attention_out: Tensor, softmax_max: Tensor, softmax_sum: Tensor, seed: int, offset: int) -> None:
        softmax = attend(self.problem(seed, offset), attention_out, self.layout, self.sink)
        for statistic, found in zip((softmax_max, softmax_sum), softmax, strict=True):
            for block, queries in self.blocks(statistic):
                block.copy_(found[:, :, queries])

    def gradient(
        self,
        grad_attention_out: Tensor,
        attention_out: Tensor,
        softmax_max: Tensor,
        softmax_sum: Tensor,
        used_seed: int,
        used_offset: int,
    ) -> dict[str, Tensor]:
        first, second, masked = fusion_forms.BACKWARD[:3]
        form = masked if self.dropout_mask is not None else second if self.given.has("pse_type") else first
        saved = {"attention_in": attention_out, "softmax_max": softmax_max, "softmax_sum": softmax_sum}
        return self.backward(form, dy=grad_attention_out, seed=used_seed, offset=used_offset, **saved)

    def backward(self, form: Torch, **results: Any) -> dict[str, Tensor]:
        """Call this form of the backward pass, with the call's own arguments and these."""
        if "pse" in self.needed and self.pse_kind() != "whole":
            raise self.given.refusal("pse", "must not require a gradient unless it is whole", "a tensor that does")
        known = {role: getattr(self, role) for role in self.form.names} | results
        found = getattr(torch.ops.npu, form.name)(
            **{name: known[role] for role, name in form.names.items() if role in known}
        )
        return {fusion_forms.GRADIENTS[role]: grad for role, grad in zip(form.returns, found, strict=True)}

    @limit(_GRAD_PAGE, in_backward=True)
    def pse_gradient(self, given: Operands) -> None:
        """The backward pass reserves a tensor for the gradient of `pse`, and does not compute it."""
        if "pse" in self.needed:
            raise given.refusal("pse", "must not require a gradient", "a tensor that does")

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield from forward_samples()
        operands = {role: normal(1, 3, 8) for role in ("query", "key", "value")}
        yield Sample(operands, heads=1, input_layout="BSH", pse=normal(1, 1, 3, 3), seed=0, exceeds="pse_gradient")


@vendor(*fusion_forms.BACKWARD)
class FlashAttentionScoreGrad(TrainingAttention):
    """The gradients of `npu_fusion_attention` for query, key, value, `pse` and `sink`, from that of its output, `dy`.

    It takes the forward call's arguments, with **`scale_value` for `scale`**, and that call's results as
    `attention_in`, `softmax_max`, `softmax_sum`, `seed` and `offset`. It draws dropout's mask again, and ignores
    `numels` and `softmax_in`, which the vendor reserves. The statistics may cover more keys than the call does, as in
    ring attention.

    The second version returns the gradients of `query_rope` and `key_rope` too, before that of `sink`. Without `pse` or
    the rope parts, their gradients are None. Without `sink`, its gradient is an empty float32 tensor. In C, each is
    left out if its output is null or empty. A `pse` that is flat, compressed or ALiBi's slopes gets zeros.

    ```python
    query, key, value, dy = torch.randn(4, 2, 16, 4, 64, dtype=torch.bfloat16).npu()
    out, largest, total, *_ = torch_npu.npu_fusion_attention(query, key, value, 4, "BSND", scale=0.125)
    saved = {"attention_in": out, "softmax_max": largest, "softmax_sum": total}
    dq, dk, dv, *_ = torch_npu.npu_fusion_attention_grad(query, key, value, dy, 4, "BSND", scale_value=0.125, **saved)
    ```
    """

    sources: ClassVar[Sequence[str]] = (
        ADAPTER,
        "ops-transformer: attention/flash_attention_score_grad",
        "ops-transformer: attention/flash_attention_score_grad/op_api/aclnn_flash_attention_score_grad.h at 98f82c34ec",
    )
    missing: ClassVar[Sequence[str]] = ("d_scale_dy", "d_scale_o", *MISSING)

    dy: Tensor
    attention_in: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor
    softmax_in: Tensor | None = None
    numels: int = 0

    def plan(self, given: Operands) -> Outputs:
        out, statistic = self.plan_forward(given)
        given.require("softmax_max", "softmax_sum", "attention_in", why=", from the forward pass")
        given.check_matches(out, "dy", "attention_in")
        given.check_matches(statistic, "softmax_max", "softmax_sum")
        if self.keep_prob < 1:
            self.check_seed(given)
        outputs = {"dq": like(self.query), "dk": like(self.key), "dv": like(self.value)}
        for role in ("dpse", "dsink", *(("dq_rope", "dk_rope") if self.rope_width else ())):
            source = given[fusion_forms.GRADIENTS[role]]
            if source is not None and (not given.in_c or (given[role] is not None and given[role].numel())):
                outputs[role] = like(source)
        return {"dsink": Placeholder((0,), torch.float32), **outputs}

    def check_seed(self, given: Operands) -> None:
        if self.seed == self.offset == 0 and not given.in_c and self.dropout_mask is None:
            raise given.refusal("seed", "must be the one that the forward pass returned, with keep_prob below 1", 0)

    def dropout_state(self) -> tuple[int, int]:
        return self.seed, self.offset

    def compute(
        self,
        dq: Tensor,
        dk: Tensor,
        dv: Tensor,
        dpse: Tensor | None,
        dq_rope: Tensor | None,
        dk_rope: Tensor | None,
        dsink: Tensor | None,
    ) -> None:
        p, sequences = self.problem(*self.dropout_state()), len(self.geometry.extents)
        largest, total = (
            torch.cat([block[..., :1] for block, _ in self.blocks(statistic.contiguous())], 2)
            for statistic in (self.softmax_max, self.softmax_sum)
        )
        out, grad = (as_bnsd(tensor, self.layout, self.heads, sequences) for tensor in (self.attention_in, self.dy))
        query, key, value = self.views(dq.zero_(), dk.zero_(), dv.zero_())
        if self.rope_width:
            query, key = (self.joined(t, t.new_zeros(()).expand(*t.shape[:3], self.rope_width)) for t in (query, key))
        wide_dpse = None
        if dpse is not None and p.bias is None:
            dpse.zero_()
        elif dpse is not None:
            wide_dpse = dpse.zero_() if dpse.dtype == torch.float32 else torch.zeros_like(dpse, dtype=torch.float32)
        softmax = Softmax(*(tensor.expand(sequences, -1, -1, -1) for tensor in (largest, total)))
        tiles.backward(p, out, softmax, grad, tiles.InputGradients(query, key, value, wide_dpse))
        if dpse is not None and wide_dpse is not None:
            dpse.copy_(wide_dpse)
        if self.rope_width:
            self._split(query, dq, dq_rope)
            self._split(key, dk, dk_rope)
        if dsink is not None and self.sink is not None:
            # The sink is a key whose value is 0: dsink = -sum over rows of weight * sum(grad * out)
            weights = torch.where(total > 0, (self.sink[:, None, None] - largest).exp() / total, 0)
            through_sum = (grad[: len(total)].float() * out[: len(total)]).sum(-1, keepdim=True)
            torch.neg((weights * through_sum).sum((0, 2, 3)), out=dsink)

    def _split(self, joined: Tensor, *outputs: Tensor | None) -> None:
        """Split a joined gradient into that of an operand and that of its rope part."""
        whole = joined[:1] if self.layout == "TND" else joined
        for out, part in zip(outputs, whole.split([whole.shape[3] - self.rope_width, self.rope_width], 3), strict=True):
            if out is not None:
                as_bnsd(out, self.layout, whole.shape[1], len(whole)).copy_(part)

    @staticmethod
    def samples() -> Iterator[Sample]:
        for sample in forward_samples():
            query, value, layout = (sample.arguments[role] for role in ("query", "value", "input_layout"))
            out = (*query.shape[:-1], value.shape[-1])
            rows = (1, 2, query.shape[1]) if layout == "BSH" else query.shape[:-1]
            sample.arguments |= {"dy": normal(*out), "attention_in": normal(*out)}
            sample.arguments |= {"softmax_max": torch.full((*rows, 8), 2.0), "softmax_sum": torch.full((*rows, 8), 1.5)}
            yield sample
        yield Sample(sample.arguments, keep_prob=1.0, dy=normal(2, 2, 3, 8), refused=(INVALID, "dy"))
