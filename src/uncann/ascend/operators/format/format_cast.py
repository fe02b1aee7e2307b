"""`npu_format_cast`, and the same in place."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend import dtypes, settings
from uncann.ascend.aclnn import tensors, tiles
from uncann.ascend.contract import (
    C,
    DType,
    Operands,
    Outputs,
    Packed,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.format.images import PLAIN_FORMATS, ChannelGroups
from uncann.ascend.operators.format.labels import Format, define_on_labels, format_of, label
from uncann.ascend.settings import ASCEND_950, ONLY_950
from uncann.ascend.status import INVALID, WRONG_CHIP, Refusal
from uncann.runtime.checks import either
from uncann.runtime.transfer import move_bits

_SOURCES = (
    "pytorch: torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp",
    "pytorch: torch_npu/csrc/aten/npu_native_functions.yaml",
)
_CANN = "ops-math: conversion/npu_format_cast"
_TARGETS = [member for member in Format if member not in (Format.UNDEFINED, Format.NC1HWC0_C04)]
_C_TYPES = {"int8", "uint8", "int32", "uint32", "float32", "float16", "bfloat16"}
_C_TYPES_OF_950 = {"float8_e4m3fn", "float4_e2m1fn_x2", "float4_e1m2fn_x2", "hifloat8"}
_FROM_TILES_ON_910B = (Format.NCL, Format.NCHW, Format.NCDHW)
_DTYPES = "*, int? customize_dtype=None, int? input_dtype=None"


def _tiled_format(chip: str, element: str, sizing: str) -> Format:
    """Which of the FRACTAL_NZ formats these elements get, where a row of a tile is sized for those of `sizing`."""
    if chip != ASCEND_950 or element == sizing:
        return Format.FRACTAL_NZ
    if tensors.bits(sizing) == 16:
        return Format.FRACTAL_NZ_C0_16
    return Format.FRACTAL_NZ_C0_32 if sizing in ("int8", "float8_e4m3fn") else Format.FRACTAL_NZ


def _dtype_argument(name: str, number: int | None) -> str | None:
    if number is not None and dtypes.dtype_name(number) is None:
        raise Refusal(INVALID, f"{name} must be a torch.dtype or one of torch_npu's dtypes, got {number}")
    return None if number is None else dtypes.dtype_name(number)


def _resulting_format(
    chip: str, x: Tensor, acl_format: int, customize_dtype: int | None = None, input_dtype: int | None = None
) -> Format:
    if acl_format not in _TARGETS:
        known = either(f"{member.value} ({member})" for member in _TARGETS)
        raise Refusal(INVALID, f"acl_format must be {known}, got {acl_format}")
    sizing, declared = _dtype_argument("customize_dtype", customize_dtype), _dtype_argument("input_dtype", input_dtype)
    if acl_format not in tiles.TILE_WIDTHS:
        return Format(acl_format)
    if chip != ASCEND_950:
        return Format(acl_format) if x.ndim >= 2 else Format.ND
    element = declared or dtypes.torch_name(x.dtype)
    found = _tiled_format(chip, element, sizing or element)
    if found == Format.FRACTAL_NZ:
        return Format(acl_format)
    # PyTorch counts 4-bit elements in pairs.
    return Format.FRACTAL_NZ_C0_16 if found == Format.FRACTAL_NZ_C0_32 and tensors.bits(element) == 4 else found


def _from_own_format(x: Tensor, asked: int | None, result: Format) -> Format:
    """`result`, unless the format that `x` has changes it."""
    own = format_of(x)
    if asked == Format.ND and own in (Format.NC1HWC0, Format.FRACTAL_Z) and x.ndim == 4:
        return Format.NCHW
    return own if asked == own else result


def _check_c_type(name: str, type_name: str | None, chip: str) -> None:
    if type_name not in (allowed := _C_TYPES | _C_TYPES_OF_950 if chip == ASCEND_950 else _C_TYPES):
        raise Refusal(INVALID, f"{name} must be {either(sorted(allowed))}, got {type_name}")


def _image_formats(chip: str, source: int | None, target: int | None) -> tuple[Format, Format]:
    """The private and the plain one of the two, for a cast that has no FRACTAL_NZ."""
    for private, plains in PLAIN_FORMATS.items() if chip != ASCEND_950 else ():
        for plain in plains:
            if {source, target} == {private, plain}:
                return private, plain
    expected = f"a pair that the {chip} casts between"
    raise Refusal(WRONG_CHIP, f"the formats of srcTensor and the result must be {expected}, got {source} and {target}")


def _size_and_format(handle: int, target: int, additional: int) -> tuple[list[int], int]:
    source, chip = tensors.tensors.get("srcTensor", handle), settings.chip()
    _check_c_type("srcTensor's dtype", source.type_name, chip)
    if not 2 <= len(source.shape) <= 6 or source.empty:
        raise Refusal(INVALID, f"srcTensor must have rank 2 to 6 and not be empty, got shape {list(source.shape)}")
    numbered = {number: name for name, number in dtypes.GE_NUMBERS.items()}
    sizing = source.type_name if additional == -1 else numbered.get(additional, str(additional))
    _check_c_type("additionalDtype", sizing, chip)
    if target == Format.FRACTAL_NZ and not source.private_format:
        target = _tiled_format(chip, source.type_name, sizing)
        is_sized = chip != ASCEND_950 or sizing == source.type_name
        width = tiles.TILE_WIDTHS[target] or (tiles.TILE_BITS // tensors.bits(sizing) if is_sized else 16)
        shape = tiles.tiled_shape(source.shape, width)
    elif source.tiled and (target == Format.ND or (chip != ASCEND_950 and target in _FROM_TILES_ON_910B)):
        shape = source.shape
    else:
        private, plain = _image_formats(chip, source.format, target)
        if len(source.shape) != len(plain.name):
            raise Refusal(INVALID, f"srcTensor must have the dimensions {plain}, got shape {list(source.shape)}")
        grouping = ChannelGroups(private, plain, tiles.TILE_BITS // tensors.bits(sizing))
        shape = grouping.stored_shape(source.shape) if target == private else source.shape
    return list(shape), int(target)


_SIZE_AND_FORMAT = (
    "aclnnStatus aclnnNpuFormatCastCalculateSizeAndFormat(const aclTensor* srcTensor, int dstFormat, "
    "int additionalDtype, int64_t** dstShape, uint64_t* dstShapeSize, int* actualFormat)"
)


def _from_page(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Rewrite a call as the vendor's page has it: with the tensor named `input`, or `customize_dtype` positional."""
    if "input" in kwargs and "self" not in kwargs:
        kwargs["self"] = kwargs.pop("input")
    if len(args) == 3 and "customize_dtype" not in kwargs:
        return args[:2], kwargs | {"customize_dtype": args[2]}
    return args, kwargs


@vendor(
    Torch(f"npu_format_cast.Tensor(Tensor self, Tensor dst, {_DTYPES}) -> Tensor", x="self"),
    Torch(f"npu_format_cast(Tensor self, int acl_format, {_DTYPES}) -> Tensor", respell=_from_page, x="self"),
    Torch("npu_format_cast.input(Tensor input, int acl_format, int? customize_dtype=None) -> Tensor", x="input"),
    *(
        Torch(f"_npu_format_cast{overload}(Tensor self, int acl_format{further}) -> Tensor", private=True, x="self")
        for overload, further in (
            ("", ""),
            (".aclnn", ", int customize_dtype"),
            (".input_dtype", ", int customize_dtype, int input_dtype"),
        )
    ),
    C(
        "NpuFormatCast(srcTensor, aclTensor* dstTensor)",
        private_formats=("x", "y"),
        stored=("x", "y"),
        companions={_SIZE_AND_FORMAT: _size_and_format},
        x="srcTensor",
        y="dstTensor",
    ),
)
class NpuFormatCast(VendorOperator):
    """A copy with the same values and shape, in the format `acl_format`, or in that of the tensor `dst`.

    The format is any member of `torch_npu.Format` but `UNDEFINED` and `NC1HWC0_C04`. The result is always a copy here.
    The vendor returns its argument if that has the format already, or if neither format is a private one.

    `input_dtype` says what the bytes hold, as for FP4 in uint8. `customize_dtype` is the dtype for which a row of a
    FRACTAL_NZ tile is sized. On the 950, where it differs from the elements' dtype, FRACTAL_NZ becomes
    `FRACTAL_NZ_C0_16` for a 16-bit dtype, and `FRACTAL_NZ_C0_32` for int8 or E4M3. 4-bit elements count in pairs, so
    theirs is named `FRACTAL_NZ_C0_16` too. Without `customize_dtype` it stays FRACTAL_NZ, as the vendor's tests expect,
    though its code gives `FRACTAL_NZ_C0_16` for elements of 4 bytes.

    On the 910B, a tensor of rank below 2 stays ND. One of rank 4 that goes from NC1HWC0 or FRACTAL_Z to ND is NCHW.

    The overload `input` is uncann's. It takes the arguments as the vendor's page spells them, and so does
    `npu_format_cast.default` when Python calls it.

    In C, both tensors are contiguous, and have the same `viewDims`, of rank 2 to 6.
    `aclnnNpuFormatCastCalculateSizeAndFormat` gives the `storageDims` and the format for `dstTensor`, and the caller
    frees the former. An `additionalDtype` of -1 means the tensor's own. Both chips cast to and from FRACTAL_NZ. The
    910B also casts between these, where `C1 = ceil(C / C0)`, `N1 = ceil(N / 16)`, and the padding is zeros:

    | Plain | Private | Its `storageDims` |
    |---|---|---|
    | NCHW, NHWC | NC1HWC0 | `[N, C1, H, W, C0]` |
    | NCDHW, NDHWC | NDC1HWC0 | `[N, D, C1, H, W, C0]` |
    | NCHW, HWCN | FRACTAL_Z | `[C1 * H * W, N1, 16, C0]` |
    | NCDHW | FRACTAL_Z_3D | `[D * C1 * H * W, N1, 16, C0]` |

    ```python
    weight = torch_npu.npu_format_cast(torch.ones(32, 64, dtype=torch.int8).npu(), torch_npu.Format.FRACTAL_NZ)
    assert torch_npu.get_npu_format(weight.T) == 29
    ```
    """

    sources = (*_SOURCES, _CANN)
    unread = ("x", "dst")
    twice_differentiable = True

    x: Tensor
    acl_format: int | None = None
    dst: Tensor | None = None
    customize_dtype: int | None = None
    input_dtype: int | None = None

    def plan(self, given: Operands) -> Outputs:
        self.grouping: ChannelGroups | None = None
        if not given.in_c:
            self.result = self._format(Format.ND if self.acl_format is None else self.acl_format)
            return {"y": like(self.x)}
        _check_c_type(f"{given.name('x')}'s dtype", given.element_type("x"), self.chip)
        given.check_rank((2, 6), "x")
        for role in ("x", "y"):
            if not given[role].is_contiguous():
                raise given.refusal(role, "must be contiguous", f"strides {given[role].stride()}")
        formats = {given.format_of("x"), given.format_of("y")}
        if len(formats) > 1 and not formats & tiles.TILE_WIDTHS.keys():
            return {"y": self._plan_image(given)}
        return {"y": Packed(self.x.shape, self.x.dtype, given.element_type("x"))}

    def _plan_image(self, given: Operands) -> Spec:
        private, plain = _image_formats(self.chip, given.format_of("x"), given.format_of("y"))
        self.stores = given.format_of("y") == private
        plain_role, private_role = ("x", "y") if self.stores else ("y", "x")
        given.check_rank((len(plain.name),), plain_role)
        stored = given[private_role].shape
        if not stored or not stored[-1]:
            raise given.refusal(private_role, f"must have the storageDims of {private}", list(stored))
        self.grouping = ChannelGroups(private, plain, stored[-1])
        given.check_shape(private_role, self.grouping.stored_shape(given[plain_role].shape))
        return Spec(given["y"].shape, self.x.dtype)

    def _format(self, acl_format: int) -> Format:
        return _resulting_format(self.chip, self.x, acl_format, self.customize_dtype, self.input_dtype)

    def compute(self, y: Tensor) -> None:
        if self.grouping:
            (self.grouping.store if self.stores else self.grouping.load)(self.x, y)
            return
        move_bits(y, self.x, non_blocking=False)
        if self.dst is not None:
            label(y, _from_own_format(self.x, asked := format_of(self.dst), self._format(asked)))
        elif not self.form.in_c:
            label(y, _from_own_format(self.x, self.acl_format, self.result))

    def gradient(self, grad_y: Tensor) -> dict[str, Tensor]:
        return {"x": grad_y}

    @limit(_CANN, chips=ONLY_950)
    def rank_of_tiles(self, given: Operands) -> None:
        """FRACTAL_NZ needs a rank from 2 to 6."""
        if self.acl_format in tiles.TILE_WIDTHS:
            given.check_rank((2, 6), "x")

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(3, 5), acl_format=29, in_c={"acl_format": ...})
        yield Sample(x=normal(3, 5).T, dst=normal(1, 2, 3, 4))
        yield Sample(x=normal(3, 5), acl_format=29, customize_dtype=DType("bfloat16"))
        fp4 = {"customize_dtype": DType("float8_e4m3fn"), "input_dtype": DType("float4_e2m1fn_x2")}
        yield Sample(fp4, x=torch.randint(256, (3, 4), dtype=torch.uint8), acl_format=29)
        yield Sample(x=normal(5), acl_format=29, exceeds="rank_of_tiles")
        yield Sample(x=normal(3, 5), acl_format=5, refused=(INVALID, "acl_format"))
        yield Sample(x=normal(3, 5), acl_format=29, customize_dtype=999, refused=(INVALID, "customize_dtype"))


def _relabel(x: Tensor, acl_format: int, customize_dtype: int | None = None, input_dtype: int | None = None) -> Tensor:
    result = _resulting_format(settings.chip(), x, acl_format, customize_dtype, input_dtype)
    return label(x, _from_own_format(x, acl_format, result))


def _copy(x: Tensor, src: Tensor, customize_dtype: int | None = None, input_dtype: int | None = None) -> Tensor:
    _dtype_argument("customize_dtype", customize_dtype)
    _dtype_argument("input_dtype", input_dtype)
    return x.copy_(src)


def _relabelling(schema: str) -> Torch:
    register = functools.partial(define_on_labels, schema=schema, kernel=_relabel)
    return Torch(schema, register=register, differentiable=True, x="self", y="self")


@vendor(
    Torch(
        f"npu_format_cast_.src(Tensor(a!) self, Tensor src, {_DTYPES}) -> Tensor(a!)",
        composite=_copy,
        differentiable=True,
        x="self",
        y="self",
    ),
    _relabelling(f"npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, {_DTYPES}) -> Tensor(a!)"),
    _relabelling("npu_format_cast_(Tensor(a!) self, int acl_format, int? customize_dtype=None) -> Tensor(a!)"),
)
class NpuFormatCastInPlace(VendorOperator):
    """With `acl_format`, gives the tensor's storage that format, as `npu_format_cast` would give its copy.

    With `src`, copies those values into the tensor, which keeps its own format. The vendor's default overload is named
    `src` here, and uncann's default takes `acl_format` and a positional `customize_dtype`.

    ```python
    weight = torch.ones(2, 16, 3, 3).npu()
    torch_npu.npu_format_cast_(weight, 3)
    assert torch_npu.get_npu_format(weight) is torch_npu.Format.NC1HWC0
    ```
    """

    sources = _SOURCES

    x: Tensor
    src: Tensor | None = None
    acl_format: int | None = None
    customize_dtype: int | None = None
    input_dtype: int | None = None

    def compute(self, y: Tensor) -> None:
        """Never called: each form has a kernel of its own."""

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(3, 5), acl_format=29)
