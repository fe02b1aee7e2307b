"""The choice of experts by a softmax alone, which came before `npu_moe_gating_top_k`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    C,
    Operands,
    Outputs,
    Placeholder,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    normal,
    vendor,
)
from uncann.ascend.operators.moe.gating_top_k import top_k
from uncann.ascend.status import INVALID, TILING

_MAX_CHOICES = 1024


class _SoftmaxGating(VendorOperator):
    """What the two versions share."""

    x: Tensor
    finished: Tensor | None = None
    k: int = 1

    def _plan_choices(self, given: Operands) -> dict[str, Spec]:
        given.check_dtype(FLOATS, "x")
        given.check_dtype((torch.bool,), "finished")
        given.check_rank((2, 3), "x", status=TILING)
        *tokens, experts = self.x.shape
        given.check_shape("finished", tokens, status=TILING)
        given.check_between("k", int(given.in_c), experts, status=TILING)
        given.check_between("k", 0, _MAX_CHOICES, status=TILING)
        return {"y": Spec((*tokens, self.k), self.x.dtype), "expert_idx": Spec((*tokens, self.k), torch.int32)}

    def _choose(self, scores: Tensor, expert_idx: Tensor) -> Tensor:
        """Fills `expert_idx`, and returns the chosen scores."""
        if not self.k:
            return scores[..., :0]
        best, places = top_k(scores, self.k)
        expert_idx.copy_(places)
        if self.finished is not None:
            expert_idx.masked_fill_(self.finished[..., None], scores.shape[-1])
        return best


@vendor(
    Torch("npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)"),
    C("MoeGatingTopKSoftmax(x, finishedOptional, int64_t k, yOut, expertIdxOut, rowIdxOut)", shape_status=TILING),
)
class MoeGatingTopKSoftmax(_SoftmaxGating):
    """The `k` largest entries of the softmax of `x`, which is `[T, E]` or `[B, S, E]` of any float dtype.

    It returns them in the dtype of `x`, then their int32 experts, and then the int32 `row_idx`, which is `j * T + t`
    for choice `j` of token `t`. The softmax is in float32, the lower index wins a tie, and `k` is at most 1024. The
    tokens that the bool `finished` marks get the expert E, which sorts after all others.

    ```python
    weights, experts, row_idx = torch_npu.npu_moe_gating_top_k_softmax(torch.randn(3, 8).npu(), k=2)
    assert row_idx.tolist() == [[0, 3], [1, 4], [2, 5]]
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeGatingTopKSoftmaxKernelNpuOpApi.cpp",
        "op-plugin: test/test_custom_ops/test_npu_moe_gating_top_k_softmax.py",
        "ops-transformer: moe/moe_gating_top_k_softmax of November 2025",
    )

    def plan(self, given: Operands) -> Outputs:
        outputs = self._plan_choices(given)
        return outputs | {"row_idx": outputs["expert_idx"]}

    def compute(self, y: Tensor, expert_idx: Tensor, row_idx: Tensor) -> None:
        y.copy_(self._choose(self.x.softmax(-1, dtype=torch.float32), expert_idx))
        by_choice = row_idx.movedim(-1, 0)
        by_choice.copy_(torch.arange(y.numel(), device=y.device).view(by_choice.shape))

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(3, 8), finished=torch.tensor([False, True, False]), k=2)
        yield Sample(x=normal(3, 8), k=9, refused=(TILING, "k"))
        yield Sample(x=normal(3, 8), finished=torch.zeros(3), refused=(INVALID, "finished"))


@vendor(
    Torch(
        "npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, int? renorm=0, "
        "bool? output_softmax=False) -> (Tensor, Tensor, Tensor)"
    ),
    C(
        "MoeGatingTopKSoftmaxV2(x, finishedOptional, int64_t k, int64_t renorm, bool outputSoftmaxResultFlag, yOut, "
        "expertIdxOut, softmaxResultOutOptional)",
        shape_status=TILING,
        output_softmax="outputSoftmaxResultFlag",
    ),
)
class MoeGatingTopKSoftmaxV2(_SoftmaxGating):
    """`npu_moe_gating_top_k_softmax`, with the whole float32 softmax in place of `row_idx`.

    With `renorm=1`, the `k` largest logits are chosen first, and the weights are the softmax of those alone. The third
    result is empty then, and also without `output_softmax`.

    ```python
    weights, experts, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(torch.zeros(1, 8).npu(), k=2, renorm=1)
    assert weights.tolist() == [[0.5, 0.5]]
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeGatingTopKSoftmaxV2KernelNpuOpApi.cpp",
        "ops-transformer: moe/moe_gating_top_k_softmax_v2/tests/assets/golden.py at 088e270a",
    )

    renorm: int | None = 0
    output_softmax: bool | None = False

    def plan(self, given: Operands) -> Outputs:
        if self.renorm is not None:
            given.check_option("renorm", (0, 1), status=TILING)
        is_returned = self.output_softmax and not self.renorm
        softmax = Spec(self.x.shape, torch.float32) if is_returned else Placeholder((0,), torch.float32)
        return {**self._plan_choices(given), "softmax_result": softmax}

    def compute(self, y: Tensor, expert_idx: Tensor, softmax_result: Tensor | None) -> None:
        x = self.x.contiguous().float()
        if self.renorm:
            y.copy_(self._choose(x, expert_idx).softmax(-1))
        else:
            y.copy_(self._choose(torch.softmax(x, -1, out=softmax_result), expert_idx))

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(2, 2, 8), k=2, output_softmax=True)
        yield Sample(x=normal(3, 8), k=2, renorm=1)
        yield Sample(x=normal(3, 8), renorm=2, refused=(TILING, "renorm"))
