"""Casts, which also reach the types that PyTorch lacks."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    MAX_RANK,
    C,
    Operands,
    Outputs,
    Packed,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    normal,
    vendor,
)
from uncann.ascend.operators.quant import codes, fp4, hifloat8
from uncann.ascend.operators.quant.codes import EIGHT_BIT_FLOATS
from uncann.ascend.settings import ASCEND_950
from uncann.ascend.status import INVALID, TILING
from uncann.runtime.checks import either

_FLOATS, _FP4 = ("float32", "float16", "bfloat16"), tuple(fp4.MAGNITUDES)
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
_PLAIN = (*_FLOATS, "float64", *_INTEGERS, "bool", "complex64", "complex128")
_NARROW = {
    **dict.fromkeys(EIGHT_BIT_FLOATS, (*_FLOATS, *_FP4)),
    **dict.fromkeys(_FP4, (*_FLOATS, *EIGHT_BIT_FLOATS)),
    "int4": ("int32",),
}
"""The narrow types, each with the types that it is cast from and, but for int4, to."""

_IN_BYTES = ("hifloat8", *_FP4, "int4")
_E4M3_OVERFLOW = 464
_SOURCES = ("op-plugin: op_plugin/ops/opapi/CastKernelNpuOpApi.cpp", "ops-math: math/cast")


def _check_types(given: Operands, source: str | None, target: str | None, roles: tuple[str, str]) -> tuple[str, str]:
    known = (*_PLAIN, "complex32", *_NARROW) if given.chip == ASCEND_950 else _PLAIN
    if source not in known or source == "int4":
        raise given.refusal(roles[0], f"must have a type that the {given.chip} casts from", source or given[roles[0]])
    if target not in known:
        raise given.refusal(roles[1], f"must have a type that the {given.chip} casts to", target or given[roles[1]])
    for one, other in ((source, target), (target, source)):
        if one in _NARROW and other not in (one, *_NARROW[one]):
            expected = f"must pair {one} with {either(_NARROW[one])}"
            raise given.refusal(roles[1], expected, f"a cast from {source} to {target}")
    return source, target


def _cast_into(y: Tensor, x: Tensor, source: str, target: str) -> None:
    if source == target:
        y.copy_(x.view(y.dtype))
        return
    values = codes.decode(x, source) if source in _IN_BYTES else x.view(getattr(torch, source))
    if target == "int4":
        codes.pack_into(y, values)
        return
    if values.is_complex() and not (y.is_complex() or target == "bool"):
        values = values.real
    if target in _FP4:
        values = fp4.encode(values.float(), target)
    elif target == "hifloat8":
        values = hifloat8.encode(values)
    elif target == "float8_e4m3fn":  # which some releases of PyTorch saturate
        values = torch.where(values.abs() > _E4M3_OVERFLOW, values * math.inf * 0, values)
    elif target in _INTEGERS and values.is_floating_point():
        values = values.masked_fill(values.isnan(), 0)
    y.copy_(values)


@vendor(
    Torch("npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor", x="self"),
    Torch("_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor", x="self"),
    Torch(
        "npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None, int? input_dtype=None) -> Tensor",
        x="grad",
        input_dtype="grad_dtype",
        overriding_dtype="input_dtype",
    ),
    Torch("_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor", x="grad"),
    C("Cast(self, aclDataType dtype, aclTensor* out)", x="self", y="out"),
)
class DtypeCast(VendorOperator):
    """A copy of the input, of rank 0 to 8, in another dtype. A float becomes an integer by truncation, and NaN gives 0.

    Both chips cast among PyTorch's usual dtypes. The 950 also has complex32, and these:

    | Type | Cast to and from | Held as | Rounding | Beyond its range |
    |---|---|---|---|---|
    | `float8_e4m3fn` | float32, float16, bfloat16, FP4 | That dtype | Ties to even | NaN |
    | `float8_e5m2` | The same | That dtype | Ties to even | Infinity |
    | `hifloat8` | The same | uint8 | Ties away from zero | Infinity |
    | The two FP4 formats | Those floats, FP8, hifloat8 | uint8, two to a byte | Ties to even | Saturates |
    | `int4` | Only from int32 | uint8, two to a byte | | Keeps the low 4 bits |

    `input_dtype` says what a uint8 input holds. The 4-bit types need an even last dimension. A backward operator casts
    `grad`, which holds `grad_dtype`, to `input_dtype` or else to `dtype`.

    The gradient is cast back to the input's dtype. Only a real floating-point tensor carries one here, so a result in
    hifloat8, FP4 or a complex dtype has none.

    ```python
    codes = torch_npu.npu_dtype_cast(torch.tensor([1.0625, 300]).npu(), torch_npu.hifloat8)
    assert torch_npu.npu_dtype_cast(codes, torch.float32, torch_npu.hifloat8).tolist() == [1.125, 256]
    ```
    """

    sources = _SOURCES
    twice_differentiable = True
    unread = ("x",)

    x: Tensor
    dtype: int | torch.dtype
    input_dtype: int | None = None
    overriding_dtype: int | None = None

    def _check_holds(self, given: Operands) -> None:
        size = 1 if self.source in _IN_BYTES else getattr(torch, self.source).itemsize
        if self.x.itemsize != size:
            expected = f"must name a type that fits the elements of {given.name('x')}, which are {self.x.dtype}"
            raise given.refusal("input_dtype", expected, self.source)

    def plan(self, given: Operands) -> Outputs:
        named = self.input_dtype is not None
        roles = ("input_dtype" if named else "x", "dtype" if self.overriding_dtype is None else "overriding_dtype")
        source = given.dtype_name("input_dtype") if named else given.element_type("x")
        self.source, self.target = _check_types(given, source, given.dtype_name(roles[1]), roles)
        self._check_holds(given)
        given.check_rank((1 if self.source in _FP4 else 0, MAX_RANK), "x")
        shape = list(self.x.shape)
        if self.source in _FP4:
            shape[-1] *= 2
        if self.target in (*_FP4, "int4"):
            if not shape or shape[-1] % 2:
                status = TILING if given.in_c else INVALID
                raise given.refusal("x", f"must have an even last dimension for {self.target}", shape, status)
            shape[-1] //= 2
        if self.target in _IN_BYTES:
            return {"y": Packed(shape, torch.uint8, self.target)}
        return {"y": Spec(shape, getattr(torch, self.target))}

    def compute(self, y: Tensor) -> None:
        _cast_into(y, self.x, self.source, self.target)

    def gradient(self, grad_y: Tensor) -> dict[str, Tensor]:
        return {"x": grad_y}  # which autograd casts to the input's dtype

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(3, 4), dtype=torch.float32)
        yield Sample(x=torch.arange(6).int(), dtype=torch.float8_e5m2, refused=(INVALID, "dtype"))


@vendor(Torch("npu_dtype_cast_(Tensor(a!) self, Tensor src) -> Tensor(a!)", old="self", y="self"))
class DtypeCastInPlace(VendorOperator):
    """Writes `src`, cast as by `npu_dtype_cast`, over a tensor of its shape.

    As at the vendor's, **it writes nothing if the two have the same dtype.**

    ```python
    target = torch.zeros(2, dtype=torch.int32).npu()
    assert torch_npu.npu_dtype_cast_(target, torch.tensor([1.5, -2.5]).npu()).tolist() == [1, -2]
    ```
    """

    sources = ("op-plugin: op_plugin/ops/aclops/CastKernelNpu.cpp",)

    old: Tensor
    src: Tensor

    def plan(self, given: Operands) -> Outputs:
        types = given.element_type("src"), given.element_type("old")
        self.source, self.target = _check_types(given, *types, ("src", "old"))
        for role, name in zip(("src", "old"), types, strict=True):
            if name in _FP4:
                raise given.refusal(role, "must not be packed", name)
        given.check_same_shape("old", "src")
        return {"y": like(self.old)}

    def compute(self, y: Tensor) -> None:
        _cast_into(y, self.old if self.source == self.target else self.src, self.source, self.target)

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(old=torch.zeros(3, 4), src=normal(3, 4))
        yield Sample(old=torch.zeros(3, 4), src=normal(4), refused=(INVALID, "src"))
