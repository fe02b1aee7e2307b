"""FlatQuant's transform of each token, fused with a 4-bit quantiser."""

import reprlib
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    HALVES,
    C,
    DType,
    Operands,
    Outputs,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    normal,
    vendor,
)
from uncann.ascend.operators.quant import codes
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.operators.quant.mx_quantizer import MXQuantizer, check_dst_type_max
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID

_FP4, _LARGEST_INT4 = "float4_e2m1fn_x2", 7
_MAX_TOKENS, _MAX_SIDE, _MAX_GROUPS = 262144, 256, 1024
_C_INPUTS, _C_OUTPUTS = "x, kroneckerP1, kroneckerP2", "aclTensor* out, aclTensor* quantScale"


@vendor(
    Torch(
        "npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, float? clip_ratio=None, "
        "int? dst_dtype=None, float? dst_type_max=None) -> (Tensor out, Tensor quant_scale)"
    ),
    C(f"FlatQuant({_C_INPUTS}, double clipRatio, {_C_OUTPUTS})"),
    C(f"FlatQuantV2({_C_INPUTS}, double clipRatio, double dstTypeMax, {_C_OUTPUTS})"),
    C(
        f"FlatQuantV3({_C_INPUTS}, groupListOptional, double clipRatio, double dstTypeMax, int64_t groupListType, "
        f"{_C_OUTPUTS})"
    ),
)
class KroneckerQuant(VendorOperator):
    """Transforms each token's matrix, `t = kronecker_p1 @ (x @ kronecker_p2)`, and quantises it to 4 bits.

    `x` is `[K, M, N]`, with `K` from 1 to 262144, and `M` and `N` from 1 to 256. `kronecker_p1` is `[M, M]` and
    `kronecker_p2` is `[N, N]`. All three share float16 or bfloat16, to which the inner product is rounded.

    | `dst_dtype` | `out` | `quant_scale` |
    |---|---|---|
    | int32, the default | `t / quant_scale` as int4, in `[K, M, N / 8]` | `max(abs(t)) * clip_ratio / 7`, in `[K]` |
    | `float4_e2m1fn_x2`, on the 950 | `[K, M * N / 2]` | `[K, ceil(M * N / 64), 2]` |

    int4 is rounded with ties to even, and saturates. `clip_ratio` is above 0 and at most 1, its default. uncann
    keeps `t` in float32. For some shapes the chip rounds it to float16, which can move a code by one.

    FP4 is `npu_dynamic_mx_quant` of each token's `t` as one row of bfloat16. It ignores `clip_ratio`, and a
    `kronecker_p2` of `[0, 0]` leaves out the inner product. A `dst_type_max` from 6 to 12, and not 0, chooses rule 2.

    In C, the dtype of `out` chooses the result, and `ACL_INT4` needs only an even `N`. On the 910B, an int64
    `groupListOptional` of up to 1024 groups limits the work to their tokens, unless they have none, and uncann gives
    zeros for the rest. It holds running totals, counts, or rows of an index and a count, for a `groupListType` of 0, 1
    or 2.

    ```python
    x, p1, p2 = torch.randn(5, 4, 16).half().npu(), torch.eye(4).half().npu(), torch.eye(16).half().npu()
    out, quant_scale = torch_npu.npu_kronecker_quant(x, p1, p2)
    assert out.shape == (5, 4, 2) and quant_scale.shape == (5,)
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/KroneckerQuantKernelNpuOpApi.cpp", "ops-nn: quant/flat_quant")

    x: Tensor
    kronecker_p1: Tensor
    kronecker_p2: Tensor
    group_list: Tensor | None = None
    clip_ratio: float | None
    dst_dtype: int | None = None
    dst_type_max: float | None = 0.0
    group_list_type: int = 0

    def _choose_kind(self, given: Operands) -> str:
        choices = ["int32", *(["int4"] if given.in_c else []), *([_FP4] if self.chip == ASCEND_950 else [])]
        if not given.in_c:
            return "int32" if self.dst_dtype is None else given.choose_dtype("dst_dtype", {c: c for c in choices})
        if (kind := given.element_type("out")) not in choices:
            raise given.refusal("out", f"must have one of the dtypes {', '.join(choices)} on the {self.chip}", kind)
        return kind

    def _check_groups(self, given: Operands, groups: Tensor) -> None:
        if self.chip == ASCEND_950:
            raise given.refusal("group_list", f"must be null on the {self.chip}", "a tensor")
        given.check_option("group_list_type", (0, 1, 2))
        given.check_dtype((torch.int64,), "group_list")
        given.check_rank((2 if self.group_list_type == 2 else 1,), "group_list")
        given.check_shape("group_list", (len(groups), 2)[: groups.ndim])
        if not 1 <= len(groups) <= _MAX_GROUPS:
            raise given.refusal("group_list", f"must have from 1 to {_MAX_GROUPS} groups", len(groups))

    def plan(self, given: Operands) -> Outputs:
        self.kind = self._choose_kind(given)
        given.check_dtype(HALVES, "x")
        given.check_dtype((self.x.dtype,), "kronecker_p1", "kronecker_p2")
        given.check_rank((3,), "x")
        tokens, rows, width = self.x.shape
        if not (1 <= tokens <= _MAX_TOKENS and 1 <= rows <= _MAX_SIDE and 1 <= width <= _MAX_SIDE):
            expected = f"must have from 1 to {_MAX_TOKENS} matrices, with sides from 1 to {_MAX_SIDE}"
            raise given.refusal("x", expected, f"shape {list(self.x.shape)}")
        given.check_shape("kronecker_p1", (rows, rows))
        given.check_shape("kronecker_p2", (width, width), *([(0, 0)] if self.kind == _FP4 else []))
        if self.clip_ratio is not None and not 0 < self.clip_ratio <= 1:
            raise given.refusal("clip_ratio", "must be above 0 and at most 1", self.clip_ratio)
        check_dst_type_max(given)
        if self.group_list is not None:
            self._check_groups(given, self.group_list)
        if self.kind != _FP4:
            out = codes.described(given, self.x.shape, "int4", in_words=self.kind == "int32")
            return {"out": out, "quant_scale": Spec((tokens,), torch.float32)}
        mx.check_packs(given, "x", width, "e2m1")
        return dict(zip(("out", "quant_scale"), mx.quantized((tokens, rows * width), "e2m1"), strict=True))

    def _live_tokens(self) -> int:
        if self.group_list is None:
            return len(self.x)
        counts = self.group_list[:, 1] if self.group_list_type == 2 else self.group_list
        sizes = counts.tolist()
        if self.group_list_type == 0:
            sizes = [stop - start for start, stop in zip([0, *sizes], sizes, strict=False)]
        if min(sizes) < 0 or sum(sizes) > len(self.x):
            expected = f"must describe groups that fit the {len(self.x)} tokens of x"
            raise self.given.refusal("group_list", expected, reprlib.repr(counts.tolist()))
        return sum(sizes) or len(self.x)

    def _transformed(self, x: Tensor) -> Tensor:
        inner = (x.float() @ self.kronecker_p2.float()).to(x.dtype) if self.kronecker_p2.numel() else x
        return torch.bmm(self.kronecker_p1.float().expand(len(x), -1, -1), inner.float()).flatten(1)

    def compute(self, out: Tensor, quant_scale: Tensor) -> None:
        live = self._live_tokens()
        values = self._transformed(self.x[:live])
        if self.kind == _FP4:
            quantizer = MXQuantizer.of("e2m1", "rint", 2 if self.dst_type_max else 0, self.dst_type_max)
            quantizer.fill_paired(values.bfloat16(), 1, out, quant_scale)
            return
        amax, ratio = codes.largest_magnitudes(values), self.clip_ratio or 1.0
        quant_scale[:live] = codes.divided(amax[:, 0] * ratio, _LARGEST_INT4)
        codes.round_into(out[:live], values.mul_(codes.over(1, amax).mul_(_LARGEST_INT4 / ratio)), "int4")
        out[live:], quant_scale[live:] = 0, 0

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(3, 5, 8), "kronecker_p1": normal(5, 5), "kronecker_p2": normal(8, 8), "clip_ratio": 0.9}
        yield Sample(common, chip=ASCEND_910B)
        yield Sample(common, dst_dtype=DType(_FP4), dst_type_max=7.0, in_c={"dst_dtype": ...})
        yield Sample(common, kronecker_p2=normal(0, 0), refused=(INVALID, "kronecker_p2"))
        yield Sample(common, chip=ASCEND_910B, group_list=torch.tensor([2, 4]), refused=(INVALID, "group_list"))
