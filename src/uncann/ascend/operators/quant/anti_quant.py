"""The dequantiser that is given its scales."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from uncann.ascend.contract import (
    MAX_RANK,
    C,
    DType,
    Holding,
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
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID

_RESULTS = {"float16": torch.float16, "bfloat16": torch.bfloat16}


@vendor(
    Torch(
        "npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, int? src_dtype=None) "
        "-> Tensor"
    ),
    C("AscendAntiQuant(x, scale, offset?, int64_t dstType, bool sqrtMode, y)", dst_dtype="dstType"),
)
class AntiQuant(VendorOperator):
    """`(x + offset) * scale`, in float32, rounded once to `dst_dtype`: float16, which is the default, or bfloat16.

    `x` has at most 8 dimensions. It is int8, or int32 that holds eight signed int4 with the first in the lowest nibble,
    which makes the result's last dimension 8 times as long. The 950 also takes FP8, and hifloat8 as uint8.
    `src_dtype`, if given, must name what `x` holds: `torch.quint4x2` or `torch_npu.int4` for int32.

    `scale` is float32 or, for integers, bfloat16. It is a vector of one value, or of one for each column of the result.
    On the 950, it may instead lie along the last dimension but one, and may have the rank of `x`. A vector that fits
    both dimensions lies along the last. `offset` is like `scale`, or None.

    C also takes a contiguous `x` of `ACL_INT4`. With `sqrtMode`, which is for integers, it squares the scale.

    ```python
    x, two = torch.tensor([1, 2, 3], dtype=torch.int8).npu(), torch.tensor([2.0]).npu()
    assert torch_npu.npu_anti_quant(x, two, offset=two).tolist() == [6, 8, 10]
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/AntiQuantKernelNpuOpApi.cpp", "ops-nn: quant/ascend_anti_quant_v2")

    x: Tensor
    scale: Tensor
    offset: Tensor | None
    dst_dtype: int | None
    src_dtype: int | None = None
    sqrt_mode: bool = False

    def _choose_kind(self, given: Operands) -> str:
        name = given.element_type("x")
        name = "hifloat8" if name == "uint8" and not given.in_c else name
        codes.check_kind(given, "x", name, ("int8", "int32", *(["int4"] if given.in_c else [])))
        kind = "int4" if name == "int32" else name
        if self.src_dtype is not None and (named := codes.choose_kind(given, "src_dtype", ("int8", "int4"))) != kind:
            raise given.refusal("src_dtype", f"must be {kind}, which x holds", named)
        return kind

    def _result_shape(self, given: Operands) -> Sequence[int]:
        in_words = self.x.dtype == torch.int32
        takes_scalar = given.in_c if in_words else self.kind == "int8" and self.chip != ASCEND_950
        given.check_rank((0 if takes_scalar else 1, MAX_RANK), "x")
        if self.kind != "int4":
            return self.x.shape
        if not in_words and not self.x.is_contiguous():
            raise given.refusal("x", "must be contiguous for int4", f"strides {self.x.stride()}")
        *rows, width = self.x.shape or (1,)
        return (*rows, width * 2 * self.x.dtype.itemsize)

    def _check_scale(self, given: Operands, shape: Sequence[int]) -> None:
        shapes: list[Sequence[int]] = [(1,), shape[-1:] or (1,)]
        if self.chip == ASCEND_950:
            given.check_not_empty("scale")
            if len(shape) > 1:
                ones = (1,) * (len(shape) - 2)
                shapes += [(shape[-2],), (*ones, 1, 1), (*ones, 1, shape[-1]), (*ones, shape[-2], 1)]
        given.check_shape("scale", *shapes)
        given.check_same_shape("scale", "offset")

    def plan(self, given: Operands) -> Outputs:
        self.kind = self._choose_kind(given)
        dtype = torch.float16 if self.dst_dtype is None else given.choose_dtype("dst_dtype", _RESULTS)
        is_float = self.kind in codes.EIGHT_BIT_FLOATS
        given.check_dtype((torch.float32,) if is_float else (torch.float32, torch.bfloat16), "scale")
        given.check_dtype((self.scale.dtype,), "offset")
        if is_float:
            given.check_option("sqrt_mode", (False,), f"for {self.kind}")
        self._check_scale(given, shape := self._result_shape(given))
        return {"y": Spec(shape, dtype)}

    def compute(self, y: Tensor) -> None:
        def spread(values: Tensor) -> Tensor:
            down_the_rows = values.ndim == 1 and y.ndim > 1 and len(values) != y.shape[-1]
            return (values[:, None] if down_the_rows else values).float()

        if not y.numel():
            return
        values, scale = codes.decode(torch.atleast_1d(self.x), self.kind), spread(self.scale)
        if self.offset is not None:
            values.add_(spread(self.offset))
        y.copy_(values.mul_(scale * scale if self.sqrt_mode else scale).view(y.shape))

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": (30 * normal(3, 8)).char(), "scale": normal(8), "dst_dtype": DType("bfloat16")}
        in_c = {"sqrt_mode": False}
        pairs = torch.randint(64, (3, 4)).byte()
        yield Sample(common, offset=normal(8), chip=ASCEND_910B, in_c=in_c)
        yield Sample(common, x=torch.randint(2**31, (3, 1)).int(), scale=torch.rand(3), in_c=in_c)
        yield Sample(common, x=pairs, scale=torch.rand(1, 4), in_c=in_c | {"x": Holding(pairs, "hifloat8")})
        yield Sample(common, scale=normal(3), chip=ASCEND_910B, in_c=in_c, refused=(INVALID, "scale"))
        yield Sample(common, offset=torch.rand(8), in_c=in_c, refused=(INVALID, "offset"))
        yield Sample(common, x=normal(3, 8), in_c=in_c, refused=(INVALID, "x"))
