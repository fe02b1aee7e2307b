"""The quantisers that are given their scales: one divides by them, and one multiplies."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    MAX_RANK,
    C,
    DType,
    Holding,
    Operands,
    Outputs,
    Sample,
    Torch,
    VendorOperator,
    limit,
    normal,
    vendor,
)
from uncann.ascend.contract.checks import has_shape
from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.operators.quant import codes, hifloat8
from uncann.ascend.settings import ASCEND_910B, ASCEND_950, ONLY_910B
from uncann.ascend.status import INVALID

_INTEGERS = (torch.int8, torch.uint8, torch.int32)
_ADAPTER = "op-plugin: op_plugin/ops/opapi/QuantizeKernelNpuOpApi.cpp"
_DIVIDING = "ops-nn: quant/quantize/op_api/aclnn_quantize.cpp"
_MULTIPLYING = "ops-nn: quant/ascend_quant_v2/op_host/op_api/aclnn_ascend_quant_v3.cpp"


def _shapes_along(x: Tensor, axis: int) -> list[Sequence[int]]:
    """The shapes that the multiplying quantiser takes for its scales."""
    spread = [1] * x.ndim
    spread[axis] = x.shape[axis]
    return [(x.shape[axis],), (1,), spread, [1] * x.ndim]


def _check_multiplying_dtypes(given: Operands) -> None:
    x = given["x"]
    given.check_dtype(FLOATS, "x")
    given.check_dtype(FLOATS if x.dtype == torch.float32 else (x.dtype,), "scales")
    given.check_dtype((given["scales"].dtype,), "zero_points")


def _check_multiplying_shapes(given: Operands, axis: int) -> None:
    given.check_rank((1, MAX_RANK), "x")
    rank = given["x"].ndim
    if not -min(rank, 2) <= (axis - rank if 0 <= axis < rank else axis) < 0:
        raise given.refusal("axis", f"must be one of the last two dimensions of an input of rank {rank}", axis)
    given.check_shape("scales", *_shapes_along(given["x"], axis))
    given.check_same_shape("scales", "zero_points")


class _WithScales(VendorOperator):
    """What the two quantisers share."""

    x: Tensor
    scales: Tensor
    zero_points: Tensor | None
    dtype: int

    def _spread(self, values: Tensor, dim: int) -> Tensor:
        shape = [1] * self.x.ndim
        if values.numel() != 1:
            shape[dim] = values.numel()
        return values.float().reshape(shape)

    def _shifted(self, values: Tensor, dim: int) -> Tensor:
        return values if self.zero_points is None else values.add_(self._spread(self.zero_points, dim))


@vendor(
    Torch(
        "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, bool div_mode=True) "
        "-> Tensor",
        x="self",
    ),
    C("Quantize(x, scales, zeroPoints?, aclDataType dtype, int32_t axis, out)", y="out"),
)
class Quantize(_WithScales):
    """`x / scales + zero_points`, or with `div_mode=False`, `x * scales + zero_points`.

    `x` and `scales` are float16, bfloat16 or float32. `zero_points` may also be int8, uint8, int32 or None. Each holds
    one value, or one for each index of `axis`. The arithmetic is float32, and the result is rounded with ties to even
    and saturates. NaN becomes 0.

    | `dtype` | The result with `div_mode=True` | With `div_mode=False` |
    |---|---|---|
    | `qint8`, `int8` | int8 | int8 |
    | `quint8`, `uint8` | uint8 | See the limits |
    | `int32` | int32 | Packed int4 |
    | `qint32` | int32 | See the limits |
    | `quint4x2` | Refused | Packed int4 |
    | `float8_e4m3fn`, `float8_e5m2`, on the 950 | That dtype | That dtype |
    | `torch_npu.hifloat8`, on the 950 | See the limits | uint8 codes, with ties rounded away from zero |

    Packed int4 is signed, eight to an int32 with the first in the lowest nibble, so the last dimension is an eighth of
    that of `x`.

    **With `div_mode=False`, any `axis` from -1 up, and so the default, means the last dimension.** Scales that fit only
    the dimension that `axis` names break a limit, and uncann applies them along that one.

    ```python
    x, scales = torch.full((2, 4), 10.0).npu(), torch.tensor([1.0, 2, 3, 4]).npu()
    assert torch_npu.npu_quantize(x, scales, None, torch.qint8)[0].tolist() == [10, 5, 3, 2]
    assert torch_npu.npu_quantize(x, scales, None, torch.qint8, div_mode=False)[0].tolist() == [10, 20, 30, 40]
    ```
    """

    sources = (_ADAPTER, "ops-nn: quant/quantize", "ops-nn: quant/ascend_quant_v2")

    axis: int
    div_mode: bool = True

    def _choose_kind(self, given: Operands) -> str:
        kind = codes.choose_kind(given, "dtype", ("int8", "uint8", "int32", *([] if self.div_mode else ["int4"])))
        packs = kind == "int32" and not self.div_mode and self.dtype != codes.QINT32
        return "int4" if packs and self.x.ndim and self.x.shape[-1] % codes.INT4_PER_WORD == 0 else kind

    def _choose_dim(self) -> int:
        if self.div_mode or not 0 <= self.axis < self.x.ndim:
            return self.axis if self.div_mode else min(self.axis, -1)
        vectors = [t for t in (self.scales, self.zero_points) if t is not None and t.numel() != 1]
        fit_the_last = all(any(has_shape(t, shape) for shape in _shapes_along(self.x, -1)) for t in vectors)
        return self.axis if not fit_the_last and all(t.numel() == self.x.shape[self.axis] for t in vectors) else -1

    def _check_along(self, given: Operands, role: str) -> None:
        if given[role] is None or (count := math.prod(shape := given[role].shape)) == 1:
            return
        if not -self.x.ndim <= self.dim < self.x.ndim:
            given.check_axis("axis", "x")
        if count != (length := self.x.shape[self.dim]) or not any(size == count for size in shape):
            expected = f"must hold one value, or {length} along one dimension for dimension {self.dim} of the input"
            raise given.refusal(role, expected, f"shape {list(shape)}")

    def plan(self, given: Operands) -> Outputs:
        self.kind, self.dim = self._choose_kind(given), self._choose_dim()
        given.check_dtype(FLOATS, "x", "scales")
        given.check_dtype((*FLOATS, *_INTEGERS), "zero_points")
        self._check_along(given, "scales")
        self._check_along(given, "zero_points")
        return {"y": codes.described(given, self.x.shape, self.kind)}

    @limit(_DIVIDING)
    def shapes_when_dividing(self, given: Operands) -> None:
        """With `div_mode=True`, `x` has at most 8 dimensions, and `scales` and `zero_points` are vectors of one
        length."""
        if self.div_mode:
            given.check_rank((0, MAX_RANK), "x")
            given.check_rank((1,), "scales")
            given.check_same_shape("scales", "zero_points")

    @limit(_DIVIDING)
    def dtypes_when_dividing(self, given: Operands) -> None:
        """With `div_mode=True`, `zero_points` is not float16, nor float32 on the 910B. If it or `scales` is bfloat16,
        so are all the tensors."""
        if self.div_mode:
            floats = (torch.bfloat16, torch.float32) if self.chip == ASCEND_950 else (torch.bfloat16,)
            given.check_dtype((*_INTEGERS, *floats), "zero_points")
            if any(tensor.dtype == torch.bfloat16 for _, tensor in given.tensors(("scales", "zero_points"))):
                given.check_dtype((torch.bfloat16,), "x", "scales", "zero_points")

    @limit(_ADAPTER)
    def pytorchs_dtype_when_dividing(self, given: Operands) -> None:
        """With `div_mode=True`, `dtype` is one of PyTorch's, and not a constant of `torch_npu`."""
        if self.div_mode and not given.in_c and self.dtype in CONSTANTS.values():
            raise given.refusal("dtype", "must be a torch.dtype with div_mode=True", self.dtype)

    @limit(_MULTIPLYING)
    def shapes_when_multiplying(self, given: Operands) -> None:
        """With `div_mode=False`, `x` has rank 1 to 8, and `axis` is -2 or more. `scales` is a vector, or has the rank
        of `x`, and lies along the last dimension unless `axis` is -2. `zero_points` has its shape."""
        if not self.div_mode:
            _check_multiplying_shapes(given, min(self.axis, -1))

    @limit(_MULTIPLYING)
    def dtypes_when_multiplying(self, given: Operands) -> None:
        """With `div_mode=False`, `scales` has the dtype of `x` unless that is float32, and `zero_points` has the dtype
        of `scales`."""
        if not self.div_mode:
            _check_multiplying_dtypes(given)

    @limit(_ADAPTER)
    def result_when_multiplying(self, given: Operands) -> None:
        """With `div_mode=False`, `dtype` is not uint8, `quint8` or `qint32`, and int32 needs a last dimension that is a
        multiple of 8. uncann gives plain integers for those calls."""
        if not self.div_mode and self.kind in ("uint8", "int32"):
            expected = "must be int8, FP8, or int4 that fills whole words, with div_mode=False"
            raise given.refusal("dtype", expected, f"{self.kind} for shape {list(self.x.shape)}")

    def compute(self, y: Tensor) -> None:
        values, scales = codes.widened(self.x), self._spread(self.scales, self.dim)
        values = values.div_(scales) if self.div_mode else values.mul_(scales)
        codes.round_into(y, self._shifted(values, self.dim), self.kind)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": 30 * normal(2, 3, 8), "zero_points": None, "dtype": torch.int8, "axis": 1}
        dividing, multiplying = common | {"scales": normal(3)}, common | {"scales": normal(8), "div_mode": False}
        yield Sample(dividing, zero_points=normal(3))
        yield Sample(dividing, scales=torch.rand(1), dtype=torch.float8_e4m3fn)
        yield Sample(multiplying, zero_points=normal(8), dtype=torch.int32)
        yield Sample(multiplying, scales=normal(1, 3, 1), axis=-2, chip=ASCEND_910B)
        yield Sample(dividing, scales=normal(3, 1), exceeds="shapes_when_dividing")
        yield Sample(dividing, zero_points=torch.ones(3, dtype=torch.int8), exceeds="dtypes_when_dividing")
        yield Sample(dividing, dtype=DType("int8"), div_mode=True, exceeds="pytorchs_dtype_when_dividing")
        yield Sample(multiplying, scales=normal(3), exceeds="shapes_when_multiplying")
        yield Sample(multiplying, scales=torch.rand(8), exceeds="dtypes_when_multiplying")
        yield Sample(multiplying, dtype=torch.uint8, exceeds="result_when_multiplying")
        yield Sample(dividing, scales=normal(8), refused=(INVALID, "scales"))
        yield Sample(dividing, dtype=torch.float8_e5m2, chip=ASCEND_910B, refused=(INVALID, "dtype"))


_C_INPUTS = "x, scale, offset?, bool sqrtMode, const char* roundMode, int32_t dstType"


@vendor(
    C(f"AscendQuant({_C_INPUTS}, y)", chips=ONLY_910B, scales="scale", zero_points="offset", dtype="dstType"),
    C(f"AscendQuantV3({_C_INPUTS}, int32_t axis, y)", scales="scale", zero_points="offset", dtype="dstType"),
)
class AscendQuant(_WithScales):
    """`x * scale + offset`, or with `sqrtMode`, `x * scale * scale + offset`. PyTorch has it as `div_mode=False`.

    `x` is float16, bfloat16 or float32, of rank 1 to 8. `scale` has the same dtype, or any of the three if `x` is
    float32. It holds one value, or one for each index of `axis`, as a vector or with the rank of `x`. `offset` is like
    `scale`, or null. `axis` is one of the last two dimensions, and the last in `aclnnAscendQuant`.

    `dstType` is `ACL_INT8`, `ACL_INT4`, `ACL_INT32` for eight int4 to a word, or on the 950 FP8 or `ACL_HIFLOAT8`.
    `roundMode` is `"round"`, with ties to even, or for hifloat8 away from zero. Integers also take `"floor"`, `"ceil"`
    and `"trunc"`, and hifloat8 takes `"hybrid"`. The result saturates, and NaN becomes 0.

    uncann refuses `ACL_FORMAT_FRACTAL_NZ`, which the 910B takes for int4.

    ```python
    x, scale = torch.ones(2, 16).npu(), torch.ones(16).npu()
    assert torch_npu.npu_quantize(x, scale, None, torch.quint4x2, div_mode=False).tolist() == [[0x11111111] * 2] * 2
    ```
    """

    sources = ("ops-nn: quant/ascend_quant_v2",)

    sqrt_mode: bool
    round_mode: str | None = None
    axis: int = -1

    def plan(self, given: Operands) -> Outputs:
        _check_multiplying_dtypes(given)
        name = codes.choose_kind(given, "dtype", ("int8", "int4", "int32"))
        self.kind = "int4" if name == "int32" else name
        _check_multiplying_shapes(given, self.axis)
        floats = hifloat8.ROUND_MODES if name == "hifloat8" else ("round",)
        given.check_option("round_mode", floats if name in codes.EIGHT_BIT_FLOATS else codes.ROUNDINGS, f"for {name}")
        return {"y": codes.described(given, self.x.shape, self.kind, in_words=name == "int32")}

    def compute(self, y: Tensor) -> None:
        values, scales = codes.widened(self.x), self._spread(self.scales, self.axis)
        values.mul_(scales * scales if self.sqrt_mode else scales)
        codes.round_into(y, self._shifted(values, self.axis), self.kind, str(self.round_mode))

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(3, 6), "scales": normal(6), "sqrt_mode": False, "round_mode": "round"}
        common |= {"dtype": DType("int8")}
        nibbles = {"y": Holding(torch.zeros(3, 3, dtype=torch.uint8), "int4")}
        yield Sample(common, chip=ASCEND_910B, in_c={"y": torch.zeros(3, 6, dtype=torch.int8)})
        yield Sample(common, scales=normal(3, 1), axis=0, dtype=DType("int4"), round_mode="floor", in_c=nibbles)
        tapered = {"y": Holding(torch.zeros(3, 6, dtype=torch.uint8), "hifloat8")}
        yield Sample(common, dtype=DType("hifloat8"), round_mode="hybrid", chip=ASCEND_950, in_c=tapered)
        yield Sample(common, round_mode="rint", refused=(INVALID, "round_mode"))
        yield Sample(common, zero_points=torch.ones(6), refused=(INVALID, "zero_points"))
        yield Sample(common, x=normal(2, 3, 6), axis=0, refused=(INVALID, "axis"))
