"""The checks of the two sides of a quantised product, which the dense, grouped and collective operators share.

| Operands | Plan | Then |
|---|---|---|
| With E8M0 scales in pairs (`is_mx`) | `plan_mx` | |
| int8, int4, FP8 or hifloat8, with float or packed scales | `plan_scaled` | Check the scales' shapes, or `in_blocks` |
| A 16-bit float `x`, and a weight of codes | `plan_antiquant` | Check the scales' shapes, or `in_blocks` |

`products.activations` and `products.multiply` take the two `Matrix` of any of them.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, HALVES, Operands
from uncann.ascend.contract.checks import check_dtype, check_rank, check_shape
from uncann.ascend.dtypes import CONSTANTS, torch_name
from uncann.ascend.operators.quant.mx_options import E8M0, MX_FORMATS, SCALE_DTYPES
from uncann.ascend.settings import ASCEND_950
from uncann.ascend.status import INVALID, NO_KERNEL, NULL, Refusal
from uncann.mx.formats import FORMATS, FormatName
from uncann.mx.paired import paired_shape
from uncann.runtime.checks import either

MAX_MATMUL_RANK = 6
PACKED = (torch.int64, torch.uint64)
"""The dtypes of scales from `npu_trans_quant_param`."""

FP8 = ("float8_e4m3fn", "float8_e5m2")
E4M3, E2M1, HIFLOAT8 = "float8_e4m3fn", "float4_e2m1fn_x2", "hifloat8"
INTEGERS = ("int8", "int4")
KINDS = (*INTEGERS, *FP8, HIFLOAT8, E2M1)
"""The codes that an operand may hold, by the vendor's names."""

_IN_WORDS = {torch.int32: "int4", torch.float32: E2M1}
"""What a word of each dtype holds, eight to an element, as `npu_convert_weight_to_int4pack` gives them."""
_SCALED_WEIGHTS = {"int8": INTEGERS, "int4": ("int4",), E4M3: (*FP8, E2M1), FP8[1]: FP8, HIFLOAT8: (HIFLOAT8,)}
"""The kinds of weight that go with each kind of `x`."""
_MX_OPERANDS = {name: fmt for name, fmt in MX_FORMATS.items() if fmt != "e1m2"}


class Side(NamedTuple):
    """One side of a product, with its scales, as a plan sees it."""

    name: str
    values: Tensor
    scale_name: str
    scale: Tensor | None
    dtype_roles: tuple[str, str]
    """The arguments that say what the bytes of `values` and of `scale` hold."""
    k_dim: int
    """The dimension of K: -1 for `[..., M, K]`, and -2 for `[..., K, N]`."""

    @classmethod
    def of(cls, given: Operands, role: str, scale_role: str, *, k_dim: int) -> "Side":
        """The side in these two roles, whose dtype arguments are named after them."""
        dtype_roles = f"{role}_dtype", f"{scale_role}_dtype"
        return cls(given.name(role), given[role], given.name(scale_role), given[scale_role], dtype_roles, k_dim)


class Matrix(NamedTuple):
    """What a side holds."""

    size: int
    """The size M or N."""
    depth: int
    """The size K, which the product sums over."""
    fmt: FormatName | None = None
    """The format of codes that have MX scales."""
    along_k: bool = True
    """Whether neighbours in memory, and so the two 4-bit codes of a byte, are neighbours along K."""
    kind: str | None = None
    """One of `KINDS`, for codes with other scales."""
    block: tuple[int, int] | None = None
    """Where scales change along K, how many values share one: along M or N, and along K."""


class Product(NamedTuple):
    left: Matrix
    right: Matrix
    dtype: torch.dtype

    @property
    def is_mixed(self) -> bool:
        """Whether this is a product of E4M3 with E2M1."""
        return (self.left.fmt == "e2m1") != (self.right.fmt == "e2m1")


def _declared(given: Operands, tensor: Tensor, role: str) -> str:
    return torch_name(tensor.dtype) if given[role] is None else given.dtype_name(role) or str(given[role])


def is_mx(given: Operands, *sides: Side) -> bool:
    """Whether a call is in the MX mode, which E8M0 scales select.

    Bytes that were not declared so count too, so that the refusal can say it.
    """
    return any(
        (side.scale is not None and side.scale.dtype in SCALE_DTYPES) or given.dtype_name(side.dtype_roles[1]) == E8M0
        for side in sides
    )


def choose_output(given: Operands, default: torch.dtype, choices: Collection[torch.dtype], case: str) -> torch.dtype:
    """The result's dtype, from `output_dtype`, or in C from the output `y`."""
    if given.in_c:
        given.check_dtype(choices, "y")
        return next((tensor.dtype for _, tensor in given.tensors(["y"])), next(iter(choices)))
    name = torch_name(default) if given["output_dtype"] is None else given.dtype_name("output_dtype")
    if name is None or name not in map(torch_name, choices):
        got = f"None, which means {name}" if given["output_dtype"] is None else name or given["output_dtype"]
        raise given.refusal("output_dtype", f"must be {either(map(torch_name, choices))} {case}", got)
    return getattr(torch, name)


def _require_scale(side: Side) -> Tensor:
    if side.scale is None:
        raise Refusal(NULL, f"{side.scale_name} must be a tensor, got None")
    return side.scale


def _mx_format(given: Operands, side: Side) -> FormatName:
    role, own = side.dtype_roles[0], torch_name(side.values.dtype)
    if side.k_dim == -2 and side.values.dtype == torch.float32 and given[role] is None:
        return "e2m1"
    if given[role] is not None:
        fmt = given.choose_dtype(role, _MX_OPERANDS)
        check_dtype(side.name, side.values, (getattr(torch, _declared(given, side.values, role)), torch.uint8))
        return fmt
    if own not in _MX_OPERANDS:
        fp4 = "E2M1" if given.in_c else f"uint8 with {role}={CONSTANTS['float4_e2m1fn_x2']} for FP4"
        raise Refusal(INVALID, f"{side.name} must be FP8, or {fp4}, beside MX scales, got {own}")
    return _MX_OPERANDS[own]


def is_transposed(tensor: Tensor, dim: int = -2) -> bool | None:
    """Whether `dim` and the next one are swapped in memory. None if both readings fit."""
    steps = tensor.stride(dim), tensor.stride(dim + 1)
    if tensor.shape[dim] <= 1 or tensor.shape[dim + 1] <= 1 or 0 in steps:
        return None
    return bool(steps[0] < steps[1])


def check_same_order(side: Side, dim: int = -2) -> None:
    """Check that scales lie in memory as their matrix does. `dim` is the first of their two dimensions for it."""
    values, scale = side.values, _require_scale(side)
    if {is_transposed(values), is_transposed(scale, dim)} == {True, False}:
        names, got = f"{side.name} and {side.scale_name}", f"strides {values.stride()} and {scale.stride()}"
        raise Refusal(INVALID, f"{names} must be both transposed views or both not, got {got}")


def _mx_matrix(given: Operands, side: Side) -> Matrix:
    _, values, scale_name, _, (_, scale_role), k_dim = side
    fmt, size_dim, scale = _mx_format(given, side), -3 - k_dim, _require_scale(side)
    check_dtype(scale_name, scale, (torch.float8_e8m0fnu,) if given.in_c else SCALE_DTYPES)
    if _declared(given, scale, scale_role) != E8M0:
        raise given.refusal(scale_role, f"must be {E8M0} ({CONSTANTS[E8M0]}) for MX scales", given[scale_role])
    check_rank(scale_name, scale, values.ndim + 1)

    size, depth, transposed = values.shape[size_dim], values.shape[k_dim], is_transposed(values)
    # Strides say nothing of a single row or column. Then the scales tell whether FP4 halved K or the other size.
    along_k = bool(scale.shape[size_dim - 1] == size) if transposed is None else transposed == (k_dim == -2)
    count = 8 * values.itemsize // FORMATS[fmt].bits
    size, depth = (size, depth * count) if along_k else (size * count, depth)
    matrix = (size, depth) if k_dim == -1 else (depth, size)
    check_shape(scale_name, scale, (*values.shape[:-2], *paired_shape(matrix, k_dim)))
    check_same_order(side, -3)
    return Matrix(size, depth, fmt, along_k)


def _check_depths(x: Side, weight: Side, left: Matrix, right: Matrix) -> None:
    if left.depth != right.depth:
        shapes = f"shapes {tuple(x.values.shape)} and {tuple(weight.values.shape)}"
        is_packed = any(matrix.fmt == "e2m1" or matrix.kind in ("int4", E2M1) for matrix in (left, right))
        packing = "; 4-bit codes are packed along the dimension of stride 1" if is_packed else ""
        got = f"{left.depth} and {right.depth}, from {shapes}{packing}"
        raise Refusal(INVALID, f"{x.name} and {weight.name} must have the same K, got {got}")


def plain_matrices(x: Side, weight: Side) -> tuple[Matrix, Matrix]:
    left, right = Matrix(*x.values.shape[-2:]), Matrix(weight.values.shape[-1], weight.values.shape[-2])
    _check_depths(x, weight, left, right)
    return left, right


def plan_mx(given: Operands, x: Side, weight: Side) -> Product:
    names = f"{x.name} and {weight.name}"
    if given.chip != ASCEND_950:
        raise Refusal(NO_KERNEL, f"{names} with MX scales need {ASCEND_950}, but the chip is {given.chip}")
    left, right = _mx_matrix(given, x), _mx_matrix(given, weight)
    mixed = (left.fmt == "e2m1") != (right.fmt == "e2m1")
    if mixed and left.fmt != "e4m3":
        got = " and ".join(str(side.fmt).upper() for side in (left, right))
        raise Refusal(INVALID, f"{names} must be both FP8, both E2M1, or E4M3 and E2M1, got {got}")
    if mixed and not right.along_k:
        got = f"strides {weight.values.stride()}"
        raise Refusal(INVALID, f"{weight.name} must be a transposed view for E4M3 with E2M1, got {got}")
    _check_depths(x, weight, left, right)
    if mixed and left.depth % 8:
        raise Refusal(INVALID, f"{names} must have a K that is a multiple of 8 for E4M3 with E2M1, got {left.depth}")
    if left.fmt == "e2m1" and left.depth <= 2:
        raise Refusal(INVALID, f"{names} must have a K above 2 for E2M1, got {left.depth}")
    choices, case = (HALVES, "for E4M3 with E2M1") if mixed else (FLOATS, "for MX operands")
    return Product(left, right, choose_output(given, torch.int8, choices, case))


def kind_of(given: Operands, side: Side) -> str:
    """What a side's tensor holds: one of `KINDS`, or else the name of its dtype."""
    role, values = side.dtype_roles[0], side.values
    if given.in_c and values.dtype in (torch.bits4x2, torch.bits8):
        owner = role.removesuffix("_dtype")
        return (
            HIFLOAT8 if values.dtype == torch.bits8 else "int4" if given[owner] is None else given.element_type(owner)
        )
    declared, own = _declared(given, values, role), torch_name(values.dtype)
    in_words = _IN_WORDS.get(values.dtype) if side.k_dim == -2 or values.dtype == torch.int32 else None
    if declared in (own, in_words):
        return in_words or own
    if declared not in KINDS or values.itemsize != 1:
        raise given.refusal(
            role, f"must be None, or name the codes in a tensor of bytes, for {side.name} of {own}", declared
        )
    return declared


def describe(given: Operands, side: Side, kinds: Collection[str], case: str = "", depth: int | None = None) -> Matrix:
    """Describe a side of codes without MX scales.

    A weight is given the K of `x`, which tells how a single row or column is packed.
    """
    if (kind := kind_of(given, side)) not in kinds:
        expected = either(choice.upper() for choice in kinds)
        raise Refusal(INVALID, f"{side.name} dtype must be {expected}{case and ' '}{case}, got {kind.upper()}")
    if kind not in INTEGERS and given.chip != ASCEND_950:
        raise Refusal(INVALID, f"{side.name} of {kind} needs {ASCEND_950}, but the chip is {given.chip}")
    values, k_dim = side.values, side.k_dim
    size, own_depth, transposed = values.shape[-3 - k_dim], values.shape[k_dim], is_transposed(values)
    if kind not in ("int4", E2M1):
        return Matrix(size, own_depth, kind=kind)
    count = 2 * values.itemsize
    along_k = (depth is None or bool(own_depth != depth)) if transposed is None else transposed == (k_dim == -2)
    return Matrix(*((size, own_depth * count) if along_k else (size * count, own_depth)), None, along_k, kind)


def in_blocks(side: Side, matrix: Matrix, block: tuple[int, int]) -> Matrix:
    """`matrix`, with a scale for each block of this size along M or N and along K. The last blocks may be short."""
    counts = [(length + step - 1) // step for length, step in zip(matrix[:2], block, strict=True)]
    shape = (*side.values.shape[:-2], *(counts if side.k_dim == -1 else reversed(counts)))
    check_shape(side.scale_name, _require_scale(side), shape)
    return matrix._replace(block=block)


def plan_scaled(
    given: Operands, x: Side, weight: Side, bias: tuple[str, Any], outputs: Collection[torch.dtype] | None = None
) -> Product:
    """Check a scaled product, but for the shapes of the scales and of the bias, which comes with its name.

    `outputs` replaces the dtypes that `npu_quant_matmul` gives for such operands.
    """
    left = describe(given, x, _SCALED_WEIGHTS)
    case = f"beside {x.name} of {left.kind}"
    right = describe(given, weight, _SCALED_WEIGHTS[str(left.kind)], case, left.depth)
    _check_depths(x, weight, left, right)
    for side in (x, weight):
        role = side.dtype_roles[1]
        if side.scale is not None and _declared(given, side.scale, role) != torch_name(side.scale.dtype):
            expected = f"must be None or the dtype of {side.scale_name}, {torch_name(side.scale.dtype)}"
            raise given.refusal(role, expected, _declared(given, side.scale, role))

    is_integer = left.kind in INTEGERS
    own = {"int8": (torch.int8, torch.int32, *FLOATS), "int4": HALVES, E2M1: HALVES}.get(str(right.kind), FLOATS)
    operands = f"{left.kind} operands" if left.kind == right.kind else f"{left.kind} with {right.kind}"
    dtype = choose_output(given, torch.int8, outputs or own, f"for {operands}")
    if dtype != torch.int32 or weight.scale is not None:
        floats = (torch.float32, torch.bfloat16) if is_integer else (torch.float32,)
        check_dtype(weight.scale_name, _require_scale(weight), (dtype,) if right.kind == E2M1 else (*floats, *PACKED))
    if x.scale is not None:
        check_dtype(x.scale_name, x.scale, (torch.float32,))
    if bias[1] is not None:
        beside_integers = (torch.int32,) if dtype == torch.int32 else (torch.int32, *FLOATS)
        check_dtype(*bias, beside_integers if is_integer else (torch.float32,))
    return Product(left, right, dtype)


def plan_antiquant(given: Operands, x: Side, weight: Side, offset: tuple[str, Any]) -> Product:
    """Check a product of floats and codes, but for the shape of the weight's scales.

    The offset, which comes with its name, has that shape too.
    """
    check_dtype(x.name, x.values, HALVES)
    left, dtype, scale = Matrix(*x.values.shape[-2:]), x.values.dtype, _require_scale(weight)
    right = describe(given, weight, KINDS, f"beside {x.name} of {torch_name(dtype)}", left.depth)
    _check_depths(x, weight, left, right)
    others = SCALE_DTYPES if right.kind == E2M1 else PACKED if (right.kind, dtype) == ("int8", torch.float16) else ()
    check_dtype(weight.scale_name, scale, (dtype, *others))
    if offset[1] is not None:
        if right.kind not in INTEGERS:
            raise Refusal(INVALID, f"{offset[0]} must be None for {weight.name} of {right.kind}, got a tensor")
        check_dtype(*offset, (torch.int32 if scale.dtype in PACKED else dtype,))
        check_shape(*offset, scale.shape)
    return Product(left, right, dtype)
