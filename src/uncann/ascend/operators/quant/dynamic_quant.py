"""The quantiser that finds a float scale for each row, each column or the whole tensor."""

import reprlib
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    HALVES,
    MAX_RANK,
    C,
    DType,
    Operands,
    Outputs,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.quant import codes
from uncann.ascend.settings import ASCEND_910B, ONLY_950
from uncann.ascend.status import INVALID, Status

_MAX_GROUPS, _MAX_HIFLOAT8, _LEAST_910B_SCALE = 1024, 32768, 1e-12
_PARAMETERS = (
    "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, "
    'str quant_mode="pertoken", float dst_type_max=0.0)'
)
_C_INPUTS = "x, smoothScalesOptional, groupIndexOptional, int64_t dstType"
_C_MODES, _C_OUTPUTS = "bool isSymmetrical, const char* quantMode", "yOut, scaleOut, offsetOut?"


def _asymmetric(call: "DynamicQuant", given: Operands) -> None:
    call.is_symmetrical = False


def _asymmetric_with_an_offset(call: "DynamicQuant", given: Operands) -> None:
    call.is_symmetrical = given["offset"] is None


@vendor(
    Torch(f"npu_dynamic_quant{_PARAMETERS} -> (Tensor, Tensor)", returns=("y", "scale"), x="input"),
    Torch(f"npu_dynamic_quant_asymmetric{_PARAMETERS} -> (Tensor, Tensor, Tensor)", adapt=_asymmetric, x="input"),
    C("DynamicQuant(x, smoothScalesOptional, yOut, scaleOut)"),
    C(f"DynamicQuantV2({_C_INPUTS}, {_C_OUTPUTS})", adapt=_asymmetric_with_an_offset),
    C(f"DynamicQuantV3({_C_INPUTS}, {_C_MODES}, {_C_OUTPUTS})", chips=ONLY_950, chip_status=Status.ACLNN_ERR_INNER),
    C(
        f"DynamicQuantV4({_C_INPUTS}, {_C_MODES}, float dstTypeMax, {_C_OUTPUTS})",
        chips=ONLY_950,
        chip_status=Status.ACLNN_ERR_INNER,
    ),
)
class DynamicQuant(VendorOperator):
    """Quantises each row of the input with a float32 scale of its own, which it returns.

    The input is float16 or bfloat16, of rank 2 to 8. With `least` and `largest` as the range of the result's type:

    | | `scale` | `offset` | `y` |
    |---|---|---|---|
    | Symmetric | `max(abs(x)) * (1 / largest)` | None | `x / scale` |
    | Asymmetric | `(max(x) - min(x)) * (1 / (largest - least))` | `largest - max(x) / scale` | `x / scale + offset` |

    The arithmetic is float32. `y` is rounded with ties to even, and saturates. NaN becomes 0, so a row of
    zeros gives zeros, except in the 910B's asymmetric mode. The 910B multiplies where the 950 divides, which moves some
    ties: by `largest / max(abs(x))`, or by `1 / scale`. Its asymmetric scale is a true quotient, and at least 1e-12.

    `dst_type` is int8 by default. `torch.quint4x2` is signed int4, eight to an int32 with the first in the lowest
    nibble, and needs a width that is a multiple of 8. The 950 also gives the two FP8 formats, and hifloat8, which
    rounds ties away from zero. `dst_type_max`, from 0 to 32768, affects only hifloat8: unless it is 0, the range in the
    table is from `-dst_type_max` to `dst_type_max`.

    | `quant_mode` | Chips | One scale for | Shape of `scale` and `offset` |
    |---|---|---|---|
    | `"pertoken"` | Both | Each row | That of the input, less its last dimension |
    | `"perchannel"` | 950 | Each column of each matrix | That of the input, less its last dimension but one |
    | `"pertensor"` | 950 | Everything | `[1]` |

    `smooth_scales` multiplies the input first. It has one value for each column, or in `"perchannel"` for each row of a
    matrix. In the other two modes, an int32 `group_index` of `[G]` gives each group of rows its own row of a
    `smooth_scales` of `[G, N]`. It holds running totals, and those after the first that reaches the number of rows are
    not read. uncann refuses totals that fall or miss that number, which the vendor does not check.

    In C, the dtype of `yOut` decides the result's type, and `dstType` is not read. `ACL_INT32` is packed int4, and
    `ACL_INT4` needs only an even width. `aclnnDynamicQuantV2` is asymmetric if `offsetOut` is not null.

    ```python
    x = torch.randn(4, 64).bfloat16().npu()
    y, scale = torch_npu.npu_dynamic_quant(x)
    assert (y * scale[:, None] - x).abs().max() <= scale.max()
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/DynamicQuantKernelNpuOpApi.cpp",
        "ops-nn: quant/dynamic_quant",
        "ops-nn: quant/dynamic_quant_v2",
    )

    x: Tensor
    smooth_scales: Tensor | None
    group_index: Tensor | None = None
    dst_type: int | None = None
    is_symmetrical: bool = True
    quant_mode: str = "pertoken"
    dst_type_max: float = 0.0

    def _check_options(self, given: Operands) -> None:
        if self.chip == ASCEND_910B:
            given.check_option("quant_mode", ("pertoken",), f"on the {self.chip}")
        given.check_option("quant_mode", ("pertoken", "perchannel", "pertensor"))
        given.check_between("dst_type_max", 0, _MAX_HIFLOAT8)
        if given.in_c and self.is_symmetrical != (given["offset"] is None):
            expected, got = ("null", "a tensor") if self.is_symmetrical else ("a tensor", "a null pointer")
            case = f"{given.name('is_symmetrical')} is {str(self.is_symmetrical).lower()}"
            raise given.refusal("offset", f"must be {expected} where {case}", got)

    def _check_smoothing(self, given: Operands) -> None:
        groups: tuple[int, ...] = ()
        if self.group_index is not None:
            given.check_dtype((torch.int32,), "group_index")
            given.check_rank((1,), "group_index")
            if self.smooth_scales is None:
                raise given.refusal("group_index", f"must come with {given.name('smooth_scales')}", "it alone")
            if self.quant_mode == "perchannel":
                raise given.refusal("group_index", "must be left out in the mode 'perchannel'", "a tensor")
            groups = self.group_index.shape
        given.check_dtype(FLOATS, "smooth_scales")
        given.check_shape("smooth_scales", (*groups, self.x.shape[-2 if self.quant_mode == "perchannel" else -1]))

    def plan(self, given: Operands) -> Outputs:
        self._check_options(given)
        if given.in_c:
            name = codes.check_kind(given, "y", given.element_type("y"), ("int8", "int4", "int32"))
        else:
            name = "int8" if self.dst_type is None else codes.choose_kind(given, "dst_type", ("int8", "int4"))
        self.kind = "int4" if name == "int32" else name
        self.least, self.largest = map(float, codes.RANGES[self.kind])
        if self.kind == "hifloat8" and self.dst_type_max >= torch.finfo(torch.float32).eps:
            self.least, self.largest = -self.dst_type_max, self.dst_type_max
        given.check_dtype(HALVES, "x")
        given.check_rank((2, MAX_RANK), "x")
        self._check_smoothing(given)
        *matrices, rows, width = self.x.shape
        shapes = {"pertoken": (*matrices, rows), "perchannel": (*matrices, width), "pertensor": (1,)}
        scale = Spec(shapes[self.quant_mode], torch.float32)
        y = codes.described(given, self.x.shape, self.kind, in_words=name == "int32" or not given.in_c)
        return {"y": y, "scale": scale, "offset": None if self.is_symmetrical else scale}

    @limit("ops-nn: quant/dynamic_quant/op_host/op_api/aclnn_dynamic_quant.cpp")
    def smooth_scales_have_the_inputs_dtype(self, given: Operands) -> None:
        """`smooth_scales` has the dtype of the input."""
        given.check_dtype((self.x.dtype,), "smooth_scales")

    @limit("ops-nn: quant/dynamic_quant/op_host/dynamic_quant_tiling.cpp")
    def at_most_1024_groups(self, given: Operands) -> None:
        """`group_index` has at most 1024 entries."""
        if self.group_index is not None and self.x.numel() and len(self.group_index) > _MAX_GROUPS:
            raise given.refusal("group_index", f"must have at most {_MAX_GROUPS} entries", len(self.group_index))

    def _counts(self, totals: list[int], rows: int) -> list[int]:
        """The rows in each group, up to the last group that has any."""
        counts, start = [], 0
        for total in totals:
            if not start <= total <= rows:
                break
            counts.append(total - start)
            if (start := total) == rows:
                return counts
        expected = f"must hold running totals that never fall and reach the {rows} rows of {self.given.name('x')}"
        raise self.given.refusal("group_index", expected, reprlib.repr(totals))

    def _smoothed(self) -> Tensor:
        x = codes.widened(self.x)
        if self.smooth_scales is None:
            return x
        factors = self.smooth_scales.float()
        if self.group_index is None:
            return x.mul_(factors[:, None] if self.quant_mode == "perchannel" else factors)
        rows = x.flatten(0, -2)
        for group, factor in zip(rows.split(self._counts(self.group_index.tolist(), len(rows))), factors, strict=False):
            group.mul_(factor)
        return x

    def _scale_symmetric(self, x: Tensor, amax: Tensor, scale: Tensor) -> None:
        largest = self.largest
        torch.mul(amax, 1 / largest, out=scale)
        if self.chip == ASCEND_910B:
            x.mul_(codes.over(largest, amax))
        else:
            x.div_(scale)

    def _scale_asymmetric(self, x: Tensor, high: Tensor, low: Tensor, scale: Tensor, offset: Tensor) -> None:
        least, largest = self.least, self.largest
        if self.chip == ASCEND_910B:
            torch.div(high - low, high.new_full((), largest - least), out=scale).clamp_(min=_LEAST_910B_SCALE)
            x.mul_(codes.over(1, scale))
        else:
            x.div_(torch.mul(high - low, 1 / (largest - least), out=scale))
        x.add_(torch.div(high, scale, out=offset).neg_().add_(largest))

    def compute(self, y: Tensor, scale: Tensor, offset: Tensor | None) -> None:
        if not self.x.numel():
            scale.zero_()
            if offset is not None:
                offset.zero_()
            return
        x, dim = self._smoothed(), -2 if self.quant_mode == "perchannel" else -1
        runs = x.view(1, -1) if self.quant_mode == "pertensor" else x
        high, low = runs.amax(dim, keepdim=True), runs.amin(dim, keepdim=True)
        if offset is None:
            self._scale_symmetric(runs, torch.maximum(high, low.neg_()).abs_(), scale.unsqueeze(dim))
        else:
            self._scale_asymmetric(runs, high, low, scale.unsqueeze(dim), offset.unsqueeze(dim))
        codes.round_into(y, x, self.kind)

    @staticmethod
    def samples() -> Iterator[Sample]:
        def totals(*values: int) -> Tensor:
            return torch.tensor(values, dtype=torch.int32)

        plain = {"x": normal(2, 3, 16), "dst_type": DType("int8")}
        yield Sample(plain, smooth_scales=normal(16), in_c={"dst_type": ...})
        yield Sample(plain, smooth_scales=normal(2, 16), group_index=totals(2, 6), chip=ASCEND_910B)
        yield Sample(plain, dst_type=DType("int4"), quant_mode="pertensor")
        yield Sample(plain, dst_type=DType("float8_e4m3fn"), smooth_scales=normal(3), quant_mode="perchannel")
        yield Sample(plain, dst_type=DType("hifloat8"), quant_mode="pertensor", dst_type_max=15.0)
        yield Sample(plain, smooth_scales=torch.randn(16), exceeds="smooth_scales_have_the_inputs_dtype")
        many = {"smooth_scales": normal(1025, 16), "group_index": totals(*[6] * 1025)}
        yield Sample(plain | many, exceeds="at_most_1024_groups")
        yield Sample(plain, smooth_scales=normal(8), refused=(INVALID, "smooth_scales"))
        yield Sample(plain, smooth_scales=normal(2, 16), group_index=totals(2, 5), refused=(INVALID, "group_index"))
