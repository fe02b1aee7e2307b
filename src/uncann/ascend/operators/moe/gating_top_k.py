"""The choice of each token's experts, and its backward pass."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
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
    limit,
    normal,
    vendor,
)
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.contract.kernels import cpu_kernel_in
from uncann.ascend.operators.moe.copies import ID_DTYPES
from uncann.ascend.settings import ONLY_910B, ONLY_950
from uncann.ascend.status import INVALID, NULL, TILING

_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = 0, 1, 2
_MAX_EXPERTS, _GROUP_ALIGNMENT, _MAX_HASHED = 2048, 32, 64

_TILING = "ops-transformer: moe/moe_gating_top_k/op_host/moe_gating_top_k_tiling.cpp of November 2025"
_BACKWARD = "ops-transformer: moe/moe_gating_top_k_backward at a57da515"
_C_OPTIONS = (
    "int64_t k, int64_t kGroup, int64_t groupCount, int64_t groupSelectMode, int64_t renorm, int64_t normType, "
    "bool outFlag, double routedScalingFactor, double eps, yOut, expertIdxOut, outOut"
)


@cpu_kernel_in("experts")
def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` of float32 rows, with the lower index first on ties."""
    values, places = scores.sort(descending=True, stable=True)
    return values[..., :k], places[..., :k]


def _check_expert_count(given: Operands, role: str) -> None:
    if (experts := given[role].shape[1]) > _MAX_EXPERTS:
        raise given.refusal(role, f"must have at most {_MAX_EXPERTS} experts", experts, TILING)


def _gradient_of_x(
    call: "MoeGatingTopK | MoeGatingTopKBackward", scores: Tensor, grad_y: Tensor, ids: Tensor
) -> Tensor:
    """The float32 gradient of `x`, for a softmax or a sigmoid."""
    ids = ids.long()
    grad, chosen = grad_y.float() * call.routed_scaling_factor, scores.gather(1, ids)
    if call.norm_type or call.renorm:
        total = chosen.sum(1, keepdim=True) + call.eps
        grad = (grad - (chosen / total * grad).sum(1, keepdim=True)) / total
    if call.norm_type == _SIGMOID:
        return torch.zeros_like(scores).scatter_add(1, ids, chosen * (1 - chosen) * grad)
    grad = grad * chosen
    return (scores * -grad.sum(1, keepdim=True)).scatter_add(1, ids, grad)


@vendor(
    Torch(
        "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, Tensor? tid2eid=None, "
        "int k_group=1, int group_count=1, int group_select_mode=0, int renorm=0, int norm_type=0, "
        "bool out_flag=False, float routed_scaling_factor=1.0, float eps=1e-20) -> (Tensor, Tensor, Tensor)"
    ),
    C(f"MoeGatingTopK(x, biasOptional, {_C_OPTIONS})", shape_status=TILING, scores="outOut"),
    C(
        f"MoeGatingTopKV2(x, biasOptional, inputIdsOptional, tid2eidOptional, {_C_OPTIONS})",
        shape_status=TILING,
        scores="outOut",
    ),
)
class MoeGatingTopK(VendorOperator):
    """Chooses `k` experts for each token from the logits `x`, which are `[T, E]` of any float dtype.

    It returns their weights, `[T, k]` in the dtype of `x`, their int32 ids, and the float32 scores of all experts.

    1. The scores are a softmax (`norm_type=0`), a sigmoid (1) or, on the 950, `sqrt(softplus(x))` (2). `bias`, which is
       `[E]`, is added for the choice alone.
    2. Of `group_count` groups, `k_group` are kept, ranked by their best score (`group_select_mode=0`) or by the sum of
       their best two (1).
    3. The best `k` experts in those are chosen. On a tie, the lower index wins.
    4. The weights are the chosen scores, divided by their sum plus `eps`. A softmax is divided only with `renorm=1`.
       All are multiplied by `routed_scaling_factor`.

    With `input_ids` `[T]` and the table `tid2eid` `[N, k]`, the ids are `tid2eid[input_ids]`, in place of steps 2 and
    3. Then `k` is at most 64, and `group_count` must be `k_group` or E.

    The chip writes the scores only with `out_flag`, and so does uncann in C. In PyTorch, uncann always returns them.
    The weights have a gradient for `x`, except with `norm_type=2`, where the backward pass raises.

    ```python
    x = torch.randn(16, 8).npu().requires_grad_()
    weights, experts, scores = torch_npu.npu_moe_gating_top_k(x, 2, norm_type=1, out_flag=True)
    weights[:, 0].sum().backward()
    assert experts.shape == (16, 2) and x.grad.any()
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeGatingTopKKernelNpuOpApi.cpp",
        "op-plugin: op_plugin/config/derivatives.yaml",
        "ops-transformer: moe/moe_gating_top_k/docs at 307cfaf2",
        "ops-transformer: moe/moe_gating_top_k/tests/assets/golden.py at 088e270a",
        _TILING,
    )
    unread = ("x", "bias", "input_ids", "tid2eid")

    x: Tensor
    k: int
    bias: Tensor | None = None
    input_ids: Tensor | None = None
    tid2eid: Tensor | None = None
    k_group: int = 1
    group_count: int = 1
    group_select_mode: int = 0
    renorm: int = 0
    norm_type: int = _SOFTMAX
    out_flag: bool = False
    routed_scaling_factor: float = 1.0
    eps: float = 1e-20

    def _check_groups(self, given: Operands, experts: int) -> None:
        if self.group_count < 1 or experts % self.group_count:
            raise given.refusal("group_count", f"must divide the {experts} experts", self.group_count, TILING)
        given.check_between("k_group", 1, self.group_count, status=TILING)
        given.check_between("k", 1, self.k_group * (experts // self.group_count), status=TILING)
        given.check_option("group_select_mode", (0, 1), status=TILING)
        if experts == self.group_count:
            given.check_option("group_select_mode", (0,), "for groups of one expert", status=TILING)

    def _check_table(self, given: Operands, tokens: int, experts: int) -> None:
        if self.input_ids is None or self.tid2eid is None:
            if not given.in_c and (self.input_ids is not None or self.tid2eid is not None):  # C ignores one alone
                given.require("input_ids", "tid2eid", why=", as the two go together")
            return
        given.check_dtype(ID_DTYPES, "input_ids", "tid2eid")
        given.check_shape("input_ids", (tokens,), status=TILING)
        given.check_rank((2,), "tid2eid", status=TILING)
        given.check_shape("tid2eid", (self.tid2eid.shape[0], self.k), status=TILING)
        given.check_between("k", 1, _MAX_HASHED, status=TILING)
        given.check_option("group_count", (self.k_group, experts), f"with {given.name('tid2eid')}", status=TILING)

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "x", "bias")
        given.check_rank((2,), "x", status=TILING)
        tokens, experts = self.x.shape
        given.check_shape("bias", (experts,), status=TILING)
        self._check_groups(given, experts)
        given.check_option("renorm", (0, 1), status=TILING)
        norm_types = (_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS) if self.chip in ONLY_950 else (_SOFTMAX, _SIGMOID)
        given.check_option("norm_type", norm_types, f"on the {self.chip}", status=TILING)
        self._check_table(given, tokens, experts)
        scores = Placeholder if given.in_c and not self.out_flag else Spec
        return {
            "y": Spec((tokens, self.k), self.x.dtype),
            "expert_idx": Spec((tokens, self.k), torch.int32),
            "scores": scores(self.x.shape, torch.float32),
        }

    def _looked_up(self) -> Tensor | None:
        if self.input_ids is None or self.tid2eid is None:
            return None
        check_indices(self.given.name("input_ids"), self.input_ids, len(self.tid2eid))
        ids = self.tid2eid[self.input_ids].long()
        check_indices(self.given.name("tid2eid"), ids, self.x.shape[1])
        return ids

    def _best(self, scores: Tensor) -> Tensor:
        if self.k_group == self.group_count:
            return top_k(scores, self.k)[1]
        size = scores.shape[1] // self.group_count
        groups = scores.unflatten(1, (self.group_count, size))
        merits = top_k(groups, 2)[0].sum(2) if self.group_select_mode else groups.amax(2)
        kept = top_k(merits, self.k_group)[1].sort().values
        _, places = top_k(groups.gather(1, kept[..., None].expand(-1, -1, size)).flatten(1), self.k)
        return kept.gather(1, places // size) * size + places % size

    def compute(self, y: Tensor, expert_idx: Tensor, scores: Tensor | None) -> None:
        ids, x = self._looked_up(), self.x.contiguous().float()
        if self.norm_type == _SOFTMAX:
            scores = torch.softmax(x, 1, out=scores)
        elif self.norm_type == _SIGMOID:
            scores = torch.sigmoid(x, out=scores)
        else:
            scores = torch.sqrt(F.softplus(x), out=scores)
        if ids is None:
            ids = self._best(scores if self.bias is None else scores + self.bias.float())
        weights = scores.gather(1, ids)
        if self.norm_type or self.renorm:
            weights /= weights.sum(1, keepdim=True) + self.eps
        y.copy_(weights.mul_(self.routed_scaling_factor))
        expert_idx.copy_(ids)

    def gradient(self, grad_y: Tensor, expert_idx: Tensor, scores: Tensor) -> dict[str, Tensor]:
        if self.norm_type == _SOFTMAX or (self.norm_type == _SIGMOID and scores.shape[1] > _MAX_EXPERTS):
            return {"x": _gradient_of_x(self, scores, grad_y, expert_idx).to(grad_y.dtype)}  # the vendor's refuses
        options = {name: getattr(self, name) for name in ("renorm", "norm_type", "routed_scaling_factor", "eps")}
        return {"x": torch.ops.npu.npu_moe_gating_top_k_backward(scores, grad_y, expert_idx, **options)}

    @limit("op-plugin: op_plugin/ops/opapi/MoeGatingTopKKernelNpuOpApi.cpp")
    def bias_dtype(self, given: Operands) -> None:
        """`bias` must have the dtype of `x`."""
        given.check_dtype((self.x.dtype,), "bias")

    @limit(_TILING)
    def expert_count(self, given: Operands) -> None:
        """There are at most 2048 experts."""
        _check_expert_count(given, "x")

    @limit(_TILING, chips=ONLY_910B)
    def padded_groups(self, given: Operands) -> None:
        """Where groups are left out, each is padded to a multiple of 32 experts, and that must make at most 2048."""
        experts = self.x.shape[1]
        padded = -(experts // self.group_count // -_GROUP_ALIGNMENT) * _GROUP_ALIGNMENT * self.group_count
        if self.group_count not in (self.k_group, experts) and padded > _MAX_EXPERTS:
            expected = f"must make at most {_MAX_EXPERTS} experts in groups that are padded to {_GROUP_ALIGNMENT}"
            raise given.refusal("group_count", expected, f"{self.group_count}, which makes {padded}", TILING)

    @limit(_BACKWARD, in_backward=True)
    def softmax_gradient(self, given: Operands) -> None:
        """Only the sigmoid has a gradient. With a softmax, the backward pass raises."""
        given.check_option("norm_type", (_SIGMOID,), "for a gradient", status=TILING)

    @limit("op-plugin: op_plugin/config/derivatives.yaml", in_backward=True)
    def gradient_without_scores(self, given: Operands) -> None:
        """A gradient needs `out_flag=True`. Otherwise the backward pass reads scores that were never written."""
        given.check_option("out_flag", (True,), "for a gradient")

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(5, 12), "k": 3, "out_flag": True}
        grouped = {"k_group": 2, "group_count": 3, "group_select_mode": 1, "routed_scaling_factor": 2.5}
        table = {"input_ids": torch.arange(5) % 2, "tid2eid": torch.tensor([[7, 0, 3], [11, 2, 2]]).int()}
        yield Sample(common | grouped, norm_type=_SIGMOID, bias=normal(12))
        yield Sample(common | table, renorm=1)
        yield Sample(common, exceeds="softmax_gradient")
        unwritten = {"scores": torch.zeros(1, 1)}
        yield Sample(common, norm_type=_SIGMOID, out_flag=False, in_c=unwritten, exceeds="gradient_without_scores")
        yield Sample(common, bias=torch.zeros(12), exceeds="bias_dtype")
        yield Sample(common, x=normal(1, 2049), exceeds="expert_count")
        yield Sample(common, x=normal(1, 130), k=1, group_count=65, chip="Ascend910B", exceeds="padded_groups")
        yield Sample(common, k=5, group_count=3, refused=(TILING, "k"))
        yield Sample(common, group_count=5, refused=(TILING, "group_count"))
        yield Sample(common, k_group=2, refused=(TILING, "k_group"))
        yield Sample(common, k=1, group_count=12, group_select_mode=1, refused=(TILING, "group_select_mode"))
        yield Sample(common, bias=normal(5), refused=(TILING, "bias"))
        yield Sample(common, norm_type=_SQRT_SOFTPLUS, chip="Ascend910B", refused=(TILING, "norm_type"))
        yield Sample(common | table, k=2, refused=(TILING, "tid2eid"))
        yield Sample(common, input_ids=table["input_ids"], in_c={"k": ...}, refused=(NULL, "tid2eid"))


@vendor(
    Torch(
        "npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, int renorm=0, "
        "int norm_type=0, float routed_scaling_factor=1.0, float eps=1e-20) -> Tensor"
    ),
    C(
        "MoeGatingTopKBackward(xNorm, gradY, expertIdx, int64_t renorm, int64_t normType, double routedScalingFactor, "
        "double eps, out)",
        grad_x="out",
    ),
)
class MoeGatingTopKBackward(VendorOperator):
    """The gradient of `npu_moe_gating_top_k` for `x`, from its float32 scores, the weights' gradient and the int32 ids.

    The result has the shape of `x_norm` and the dtype of `grad_y`. `norm_type` must be 1, which is not its default, and
    `renorm` has no effect. There are at most 2048 experts.

    ```python
    weights, experts, scores = torch_npu.npu_moe_gating_top_k(torch.randn(16, 8).npu(), 2, norm_type=1, out_flag=True)
    grad_x = torch_npu.npu_moe_gating_top_k_backward(scores, torch.randn(16, 2).npu(), experts, norm_type=1)
    ```
    """

    sources = ("op-plugin: op_plugin/config/op_plugin_functions.yaml", _BACKWARD)

    x_norm: Tensor
    grad_y: Tensor
    expert_idx: Tensor
    renorm: int = 0
    norm_type: int
    routed_scaling_factor: float = 1.0
    eps: float = 1e-20

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype((torch.float32,), "x_norm")
        given.check_dtype(FLOATS, "grad_y")
        given.check_dtype((torch.int32,), "expert_idx")
        given.check_rank((2,), "x_norm", "grad_y")
        (tokens, experts), k = self.x_norm.shape, self.grad_y.shape[1]
        given.check_shapes(grad_y=(tokens, k), expert_idx=(tokens, k))
        _check_expert_count(given, "x_norm")
        if not 1 <= k <= experts:
            raise given.refusal("grad_y", f"must have from 1 to {experts} columns", k, TILING)
        given.check_option("norm_type", (_SIGMOID,), status=TILING)
        return {"grad_x": Spec(self.x_norm.shape, self.grad_y.dtype)}

    def compute(self, grad_x: Tensor) -> None:
        check_indices(self.given.name("expert_idx"), self.expert_idx, self.x_norm.shape[1])
        grad_x.copy_(_gradient_of_x(self, self.x_norm, self.grad_y, self.expert_idx))

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x_norm": torch.rand(3, 8), "grad_y": normal(3, 2), "expert_idx": torch.arange(6).view(3, 2).int()}
        yield Sample(common, norm_type=_SIGMOID, routed_scaling_factor=2.5)
        yield Sample(common, norm_type=_SOFTMAX, refused=(TILING, "norm_type"))
        yield Sample(common, norm_type=_SIGMOID, grad_y=normal(3, 3), refused=(INVALID, "expert_idx"))
