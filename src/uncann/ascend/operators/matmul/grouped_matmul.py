"""`npu_grouped_matmul`: a matrix product for each expert, on floats or on any quantised operands."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, HALVES, Operands, Outputs, Sample, VendorOperator, limit, normal, vendor
from uncann.ascend.dtypes import torch_name
from uncann.ascend.operators.matmul.factors import PACKED, is_transposed
from uncann.ascend.operators.matmul.grouped_forms import ACTIVATION, FORMS, FURTHER_OUTPUTS, OPERAND_DTYPES
from uncann.ascend.operators.matmul.grouped_products import ACTIVATIONS, multiply_depth, multiply_rows
from uncann.ascend.operators.matmul.grouping import (
    DEPTH,
    ROWS,
    UNCUT,
    beyond,
    lengths,
    list_role,
    of_expert,
    plan_grouping,
)
from uncann.ascend.operators.matmul.sample_operands import e4m3, e8m0, int4, int8, int32, scales
from uncann.ascend.operators.matmul.trans_quant_param import pack
from uncann.ascend.operators.quant.mx_options import E8M0
from uncann.ascend.settings import ASCEND_910B, ONLY_910B
from uncann.ascend.status import INVALID

_ADAPTER = "op-plugin: op_plugin/ops/opapi/GroupedMatmulKernelNpuOpApi.cpp"
_CHECKS = "ops-transformer: gmm/grouped_matmul/op_host/op_api/aclnn_grouped_matmul.cpp"
_DIFFERENTIABLE = ("x", "weight", "bias")
_MAX_TENSORS, _MAX_GROUPS = 128, 1024
_SWAPPED_WEIGHT = "a second entry of 1 in `tuning_config`, which swaps K and N in the tiles of an int4 weight"


@vendor(*FORMS)
class GroupedMatmul(VendorOperator):
    """`y = x @ weight + bias`, for each group. The tensor arguments and the result are lists.

    `weight` holds one `[E, K, N]`, or E of `[K, N]`, and `bias` and `scale` follow it. `x` holds one `[M, K]`, which
    `group_list` cuts, or one tensor for each group, and `per_token_scale` follows it.

    - `group_type`: 0 cuts the rows. 2 cuts K, for a weight's gradient: `[M, K]` and `[K, N]` give `[E, M, N]`, or a
      list of `[K_i, N]` floats gives a list. -1 cuts nothing. None is refused. Where `group_list` is a list of ints,
      though, None and -1 both let it cut the rows.
    - `group_list` is an int64 tensor, or a list of ints. There is at least one group, and any may be empty. Rows past
      the last group are zeros here. Values that do not fit the rows get the status 161002, which is our choice. On a
      GPU, reading them waits for the device.
    - `group_list_type`: 0 for running totals, 1 for counts, and 2 for `[group, count]` pairs in the order of the rows.
    - `split_item`: 0 or 1 gives a tensor for each group, and several `x` may then have rank 2 to 6 and differ in K and
      N. 2 or 3 gives one tensor.
    - `output_dtype` is by default the dtype of `x`. `tuning_config` and `quantGroupSize` have no effect.

    Float operands share one dtype, and `bias` has that or float32. Quantised operands are those of `npu_quant_matmul`,
    with the expert in front of whatever comes with the weight. int4 comes eight to an int32. Only integers run on the
    910B. `s` is `scale`, `a` is `antiquant_scale`, and `t` is `per_token_scale`. Counts of blocks round up.

    | `x` and `weight` | `y` | The weight's scales | `t` |
    |---|---|---|---|
    | int8, FP8 or hifloat8 | `(x @ weight) * s * t` | `[E, N]`, or on the 950 `[E]` or `[E, 1]` | `[M]` |
    | FP8 or hifloat8 in blocks | `(x * t) @ (weight * s)` | Float32 `[E, K / 128, N / 128]` | `[M, K / 128]` |
    | MX | The same | E8M0 `[E, K / 64, N, 2]` | `[M, K / 64, 2]` |
    | E4M3 and E2M1, MX | `(x * t) @ (weight * a)` | The same | The same |
    | 16 bits and any codes | `x @ ((weight + antiquant_offset) * a)` | `[E, N]`, or for int4 `[E, G, N]` | |
    | 16 bits and E2M1 | `x @ (weight * a)` | E8M0 `[E, K / 32, N]` | |
    | int4 | `(x @ (weight * s)) * t` | Packed `[E, N]` or `[E, G, N]` | `[M]` |
    | int8 and int4 | `((x - 8) @ (weight * s) + bias + x.sum(1) * offset) * t` | The same | `[M]` |
    | int8 and int4, on the 950 | `(x @ round(weight * a)) * s * t` | Float16 `[E, G, N]`, float32 `[E, N]` | `[M]` |

    - For FP8 and hifloat8, `t` may also be `[E]` or `[E, 1]`, a scale for each group.
    - With MX scales on both sides, E1M2 may stand wherever E2M1 may. The chip needs such a weight in FRACTAL_NZ.
    - The `bias` that goes with `x - 8` is required, and is `8 * (weight * s).sum(K)`. `offset` is `[E, 1, N]`.
    - G scales serve equal runs of K. With a packed scale and an int4 weight, the runs are added in float16.
    - A float32 scale keeps all its bits, unless both sides have one for a whole group: their product is then packed.
    - For int8, an int32 `bias` is added before the scales and a float one after them. An int32 result needs no scale.
      With a result of 16 bits, `act_type` then applies ReLU (1), GELU with tanh (2), `y * sigmoid(1.702 * y)` (4) or
      SiLU (5).
    - FP8, hifloat8 and MX operands may cut K, without a `bias`. Blocks then start afresh in each group, as
      `npu_grouped_dynamic_mx_quant` makes them: group `g`, which starts at `k`, has its scales from the row
      `k // 64 + g` of `[K // 64 + E, N, 2]`, or from `k // 128 + g` of `[K // 128 + E, N / 128]`. Those of `x` are the
      same with M for N, and transposed as `x` is. Without blocks, `t` is `[E, M]`, `[E]` or `[E, 1]`.

    Floats have first derivatives here, for `x`, `weight` and `bias`. **Ascend projects write that backward pass
    themselves**, in an `autograd.Function`. Do the same in code that must also train on an NPU.

    ```python
    x, weight, totals = torch.randn(6, 8).npu(), torch.randn(3, 8, 4).npu(), torch.tensor([2, 2, 6]).npu()
    (y,) = torch_npu.npu_grouped_matmul([x], [weight], group_list=totals, group_type=0, split_item=2)
    torch.testing.assert_close(y[2:], x[2:] @ weight[2])
    ```
    """

    sources = (
        _ADAPTER,
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_grouped_matmul.md",
        "ops-transformer: gmm/grouped_matmul/op_host/op_api, of November 2025",
        "ops-transformer e033f883: gmm/grouped_matmul/docs/aclnnGroupedMatmulV5.md",
        "ops-transformer fa4a3f87: gmm/grouped_matmul/docs/aclnnGroupedMatmulWeightNz.md",
        "ops-transformer 0b227943: gmm/grouped_matmul/tests/assets/gmm_reference.py",
    )
    missing = (*ACTIVATION, *FURTHER_OUTPUTS, _SWAPPED_WEIGHT)
    unread = ("scale", "per_token_scale", "offset", "antiquant_scale", "antiquant_offset")
    antiquant_scale_dtype: ClassVar = E8M0
    """What the bytes of `antiquant_scale` hold, for which there is no argument."""

    x: list[Tensor]
    weight: list[Tensor]
    bias: list[Tensor] | None
    scale: list[Tensor] | None
    offset: list[Tensor] | None
    antiquant_scale: list[Tensor] | None
    antiquant_offset: list[Tensor] | None
    per_token_scale: list[Tensor] | None = None
    group_list: Tensor | None = None
    group_ints: list[int] | None = None
    split_item: int | None
    group_type: int | None = None
    group_list_type: int | None = 0
    act_type: int | None = 0
    tuning_config: list[int] | None = None
    quant_group_size: int = 0
    output_dtype: int | None = None
    x_dtype: int | None = None
    weight_dtype: int | None = None
    scale_dtype: int | None = None
    per_token_scale_dtype: int | None = None
    had_flat_scales: bool = False

    def plan(self, given: Operands) -> Outputs:
        self.grouping = grouping = plan_grouping(given)
        kinds = grouping.lefts[0].kind, grouping.rights[0].kind
        if self.act_type and kinds == ("int8", "int8") and grouping.dtype in HALVES:
            given.check_option("act_type", (0, *ACTIVATIONS))
        elif self.act_type:
            given.check_option("act_type", (0,), "unless int8 operands give a float of 16 bits")
        if kinds == ("int8", "int4") and list(self.tuning_config or ())[1:2] == [1]:
            raise given.lacks(_SWAPPED_WEIGHT)
        counts: Sequence[int] = ()
        is_sized_by_list = grouping.cut == ROWS and not grouping.joined
        if self.group_list is not None and is_sized_by_list and given.values("group_list") is None:
            counts = [given.unknown_size() for _ in range(grouping.groups)]
        elif is_sized_by_list or (self.group_ints and given.in_c):
            counts = lengths(grouping.spans(given))
        return {"y": grouping.results(self.x, counts)}

    def compute(self, y: list[Tensor]) -> None:
        grouping, given = self.grouping, self.given
        spans = grouping.spans(given)
        if grouping.cut == DEPTH:
            for group, span in enumerate(spans):
                multiply_depth(given, grouping, group, span, of_expert(y, group, 2))
            return
        if grouping.cut == ROWS and grouping.joined and (unused := beyond(spans)).start < len(y[0]):
            y[0][unused] = 0
        multiply_rows(given, grouping, spans, y)

    def has_gradient(self, output: str) -> bool:
        return self.x[0].dtype in FLOATS and self.weight[0].dtype == self.x[0].dtype

    def gradient(self, grad_y: list[Tensor]) -> dict[str, list[Tensor]]:
        """The gradients. A transposed weight gets a transposed one, which autograd need not copy for the parameter."""
        wanted, flipped = [role in self.needed for role in _DIFFERENTIABLE], is_transposed(self.weight[0]) is True
        options = (self.split_item, ROWS if self.group_type is None else self.group_type, self.group_list_type)
        dx, dweight, dbias = torch.ops.npu._npu_grouped_matmul_backward(
            grad_y, wanted, flipped, self.x, self.weight, self.bias or [], self.group_list, self.group_ints, *options
        )
        return {"x": dx, "weight": [grad.mT for grad in dweight] if flipped else dweight, "bias": dbias}

    @limit("op-plugin: op_plugin/config/derivatives.yaml", in_backward=True, drops=_DIFFERENTIABLE)
    def no_gradient(self, given: Operands) -> None:
        """It has no gradient: `x`, `weight` and `bias` get none from it."""
        for role in (role for role in _DIFFERENTIABLE if role in self.needed):
            raise given.refusal(role, "must not need a gradient, as the chip computes none", "one that does")

    @limit(_ADAPTER)
    def options_beside_ints(self, given: Operands) -> None:
        """With a list of ints for `group_list`, there is no `tuning_config`, nor any of the four dtypes of the
        operands. `per_token_scale`, `group_list_type` and a `group_type` of 2 are ignored."""
        if self.group_ints is None or given.in_c:
            return
        for role in ("tuning_config", *OPERAND_DTYPES):
            if given[role] is not None:
                raise given.refusal(role, "must be left out where group_list is a list of ints", given[role])
        ignored = {"per_token_scale": self.per_token_scale, "group_list_type": self.group_list_type}
        for role in (role for role, used in (ignored | {"group_type": self.group_type == DEPTH}).items() if used):
            raise given.refusal(role, "has no effect unless group_list is a tensor", "a list of ints")

    @limit("vllm-ascend: vllm_ascend/device/device_op.py")
    def flat_scales(self, given: Operands) -> None:
        """MX scales of `x` are paired, as `[M, blocks / 2, 2]`. Those from MXFP8 routing must be viewed so first."""
        if self.had_flat_scales:
            raise given.refusal("per_token_scale", "must have rank 3 for MX, with its blocks in pairs", "rank 2")

    @limit(_ADAPTER)
    def separate_results(self, given: Operands) -> None:
        """In PyTorch, a `group_list` with a `split_item` of 0 or 1 needs a single `x`, and a weight for each entry."""
        entries = given[list_role(given)]
        if given.in_c or self.grouping.joined or entries is None or not len(entries):
            return
        weights = len(self.weight[0]) if self.weight[0].ndim == 3 and self.group_ints is None else len(self.weight)
        if len(self.x) != 1 or weights != len(entries):
            got = f"{len(self.x)} in x, {weights} weights and {len(entries)} entries"
            raise given.refusal("split_item", "of 0 or 1 needs one x, and a weight for each entry of group_list", got)

    @limit(_CHECKS, chips=ONLY_910B)
    def arrangement(self, given: Operands) -> None:
        """A `group_type` of -1 needs a `split_item` of 0 or 1. Rows that a tensor `group_list` cuts give one result."""
        grouping = self.grouping
        if self.group_type == UNCUT and grouping.joined and (given.in_c or self.group_ints is None):
            raise given.refusal("split_item", f"must be 0 or 1 for {given.name('group_type')}=-1", self.split_item)
        if grouping.cut == ROWS and self.group_list is not None and not grouping.joined and grouping.groups > 1:
            raise given.refusal(
                "split_item", f"must be 2 or 3 for a tensor {given.name('group_list')}", self.split_item
            )

    @limit(_CHECKS, chips=ONLY_910B)
    def transposed_x(self, given: Operands) -> None:
        """`x` is a transposed view if `group_type` is 2, and otherwise is not."""
        x = self.x[0]
        if self.grouping.cut == DEPTH:
            if is_transposed(x) is False:
                raise given.refusal("x", "must be a transposed view where K is cut", f"strides {x.stride()}")
        elif is_transposed(x) and x.mT.is_contiguous():
            raise given.refusal("x", "must not be a transposed view unless K is cut", f"strides {x.stride()}")

    @limit(_CHECKS, chips=ONLY_910B)
    def dtypes(self, given: Operands) -> None:
        """Floats give their own dtype, and bfloat16 takes a float32 bias, and float16 a float16 one. With int8, a
        result of int8 needs packed scales and no `per_token_scale`, one of bfloat16 needs bfloat16 scales, one of
        float16 needs float32 scales, and there is none of float32."""
        own, dtype, result = self.x[0].dtype, self.grouping.dtype, "y" if given.in_c else "output_dtype"
        needed = {torch.bfloat16: (torch.bfloat16,), torch.float16: (torch.float32,), torch.int8: PACKED}
        if own in FLOATS:
            given.check_dtype((torch.float16 if own == torch.float16 else torch.float32,), "bias")
            if dtype != own:
                raise given.refusal(result, f"must have the dtype of x, {torch_name(own)}", torch_name(dtype))
        elif self.grouping.rights[0].kind == "int4":
            return
        elif dtype == torch.float32 or (dtype == torch.int8 and self.per_token_scale):
            raise given.refusal(result, "must be a float of 16 bits for these int8 operands", torch_name(dtype))
        elif dtype in needed:
            given.check_dtype(needed[dtype], "scale")

    @limit(_CHECKS, chips=ONLY_910B)
    def group_count(self, given: Operands) -> None:
        """A list holds at most 128 tensors, and `group_list` at most 1024 groups."""
        for role in ("x", "weight"):
            if len(given[role]) > _MAX_TENSORS:
                raise given.refusal(role, f"must hold at most {_MAX_TENSORS} tensors", len(given[role]))
        if self.group_list is not None and len(self.group_list) > _MAX_GROUPS:
            raise given.refusal("group_list", f"must have at most {_MAX_GROUPS} entries", len(self.group_list))

    @staticmethod
    def samples() -> Iterator[Sample]:
        cut: dict[str, Any] = {"group_list": torch.tensor([2, 2, 5]), "group_type": 0, "split_item": 2}
        stacked = cut | {"x": [normal(6, 8)], "weight": [normal(3, 4, 8).mT]}
        listed = {"x": [normal(6, 8)], "weight": [normal(8, 4), normal(8, 4)], "group_ints": [2, 6], "split_item": 0}
        in_c = {"output_dtype": ...}
        yield Sample(stacked, bias=[normal(3, 4, dtype=torch.float32)])
        yield Sample(stacked, split_item=0)
        yield Sample(listed)
        yield Sample(
            x=[normal(2, 3, 8), normal(1, 1, 5)], weight=[normal(8, 4), normal(5, 2)], group_type=-1, split_item=0
        )
        yield Sample(cut, x=[normal(6, 3).T], weight=[normal(6, 4)], group_type=2)
        quantized = cut | {"x": [int8(6, 40)], "weight": [int8(3, 40, 4)], "output_dtype": torch.bfloat16}
        yield Sample(quantized, scale=[scales(3, 4)], per_token_scale=[scales(6)], bias=[int32(3, 4)], in_c=in_c)
        yield Sample(quantized, output_dtype=torch.int32, in_c=in_c)
        mx = {"x": [e4m3(6, 64)], "weight": [e4m3(3, 4, 64).mT], "per_token_scale": [e8m0(6, 1, 2)]}
        yield Sample(quantized | mx, scale=[e8m0(3, 4, 1, 2).transpose(1, 2)], in_c=in_c)

        depth = {"x": [e4m3(70, 4).T], "weight": [e4m3(70, 5)], "scale": [e8m0(4, 5, 2)], "group_type": 2}
        yield Sample(quantized | depth, per_token_scale=[e8m0(4, 4, 2).transpose(0, 1)], in_c=in_c)
        yield Sample(stacked, weight=[int8(3, 8, 4)], antiquant_scale=[normal(3, 4)], differentiable=False)
        narrow = {"weight": [int4(3, 40, 2)], "scale": [pack(scales(3, 2, 16))], "bias": [scales(3, 16)]}
        yield Sample(quantized | narrow, per_token_scale=[scales(6)], in_c=in_c)

        flat = {"scale": [e8m0(3, 4, 1, 2).transpose(1, 2)], "per_token_scale": [e8m0(6, 2)]}
        yield Sample(quantized | mx | flat, exceeds="flat_scales")
        yield Sample(stacked, exceeds="no_gradient")
        yield Sample(listed, tuning_config=[4], exceeds="options_beside_ints")
        several = {"x": [normal(2, 8), normal(4, 8)], "tuning_config": None}
        yield Sample(listed | several, exceeds="separate_results")
        yield Sample(stacked, split_item=0, chip=ASCEND_910B, exceeds="arrangement")
        yield Sample(stacked, x=[normal(8, 6).T], chip=ASCEND_910B, exceeds="transposed_x")
        yield Sample(stacked, bias=[normal(3, 4)], chip=ASCEND_910B, exceeds="dtypes")
        many = {"weight": [normal(1025, 8, 1)], "group_list": torch.zeros(1025, dtype=torch.int64)}
        yield Sample(stacked | many, chip=ASCEND_910B, exceeds="group_count")
        yield Sample(stacked, x=[normal(6, 7)], refused=(INVALID, "x"))
        yield Sample(stacked, group_list=torch.tensor([2, 1, 5]), refused=(INVALID, "group_list"))
        yield Sample(listed, group_ints=[2, 7], refused=(INVALID, "group_ints"))
        yield Sample(stacked, act_type=1, refused=(INVALID, "act_type"))
