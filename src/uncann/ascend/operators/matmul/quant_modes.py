"""Which mode a call of `npu_quant_matmul` is in, and what that mode asks of its scales, offsets and bias."""

from collections.abc import Sequence

import torch

from uncann.ascend.contract import HALVES, Operands, VendorOperator
from uncann.ascend.dtypes import torch_name
from uncann.ascend.operators.matmul import factors
from uncann.ascend.operators.matmul.factors import E2M1, INTEGERS, PACKED, Product, Side
from uncann.ascend.settings import ASCEND_950
from uncann.ascend.status import INVALID, Refusal
from uncann.mx.formats import BLOCK

_TILE, _INT4_GROUP = 128, 256


def unpack_group_size(packed: int) -> list[int]:
    """C's `groupSize` as the sizes along M, N and K."""
    return [packed >> 32 & 0xFFFF, packed >> 16 & 0xFFFF, packed & 0xFFFF]


def transpose_in_c(call: VendorOperator, given: Operands, *scale_roles: str) -> None:
    """Adapt a C form, which gives a transposed operand in the order of its memory, and its scales too unless int4."""
    for role, scale_role in zip(("x1", "x2"), scale_roles, strict=True):
        values, scale = given[role], given[scale_role]
        if given[f"transpose_{role}"] and values.ndim >= 2:
            setattr(call, role, values.mT)
            if scale is not None and scale.itemsize == 1 and scale.ndim >= 3:
                setattr(call, scale_role, scale.transpose(-3, -2))
            elif scale is not None and scale.ndim >= 2 and given.element_type(role) not in ("int4", "int32"):
                setattr(call, scale_role, scale.mT)


def check_groups(given: Operands, sizes: Sequence[int], case: str) -> None:
    """The role `group_sizes` must give these, where 0 stands for any."""
    role, got = "group_size" if given.in_c else "group_sizes", given["group_sizes"]
    if got and any(got) and len(got) != 3:
        raise given.refusal(role, "must hold three sizes", got)
    if any(size not in (0, only) for size, only in zip(got or (), sizes, strict=False)):
        expected = f"give {list(sizes)} {case}, where any may be 0" if any(sizes) else f"give only zeros {case}"
        raise given.refusal(role, f"must {expected}", got)


def refuse_tensors(given: Operands, case: str, *roles: str) -> None:
    """Refuse these tensors if they are given. An empty one is as good as none, as the vendor's adapter passes such."""
    for role in roles:
        if given[role] is not None and 0 not in given[role].shape:
            raise given.refusal(role, f"must be None {case}", "a tensor")


def _check_multiple(given: Operands, role: str, letter: str, size: int, step: int, case: str) -> None:
    if size % step:
        raise given.refusal(role, f"must have {letter} that is a multiple of {step} {case}", size)


def _mx(given: Operands, x1: Side, x2: Side) -> Product:
    product, case = factors.plan_mx(given, x1, x2), "for MX operands"
    check_groups(given, (1, 1, BLOCK), case)
    refuse_tensors(given, case, "offset", "y_offset", "y_scale")
    given.check_dtype((product.dtype if product.is_mixed else torch.float32,), "bias")
    if product.is_mixed:
        given.check_rank((2,), "x1", "x2")
        given.check_shape("bias", (1, product.right.size))
    return product


def _int8_by_int4(given: Operands, x2: Side, product: Product) -> Product:
    (left, right, _), case = product, "for int8 with int4"
    correction = "y_offset" if given.in_c else "offset"
    if given.chip == ASCEND_950:
        raise Refusal(INVALID, f"x2 dtype must be INT8 beside x1 of int8 on the {ASCEND_950}, got INT4")
    given.check_rank((2,), "x1", "x2")
    if right.along_k and not given.in_c:
        raise given.refusal("x2", f"must be [K, N/8] {case}", f"a transposed view of shape {list(x2.values.shape)}")
    refuse_tensors(given, case, "bias", "y_scale", *(["offset"] if given.in_c else []))
    given.require("pertoken_scale", correction, why=f" {case}")
    given.check_dtype(PACKED, "scale")
    given.check_dtype((torch.float32,), correction)
    given.check_shape(correction, (right.size,))
    given.check_shape("pertoken_scale", (left.size, 1), (left.size,))
    if given["scale"].ndim == 1:
        given.check_shape("scale", (right.size,))
        return product
    check_groups(given, (1, 1, _INT4_GROUP), case)
    _check_multiple(given, "x1", "a K", left.depth, _INT4_GROUP, case)
    return product._replace(right=factors.in_blocks(x2, right, (1, _INT4_GROUP)))


def _int4_in_groups(given: Operands, x2: Side, product: Product) -> Product:
    (left, right, _), case = product, "for int4 in groups"
    given.check_rank((2,), "x1")
    if not right.along_k:
        raise given.refusal("x2", f"must be transposed {case}", f"strides {x2.values.stride()}")
    refuse_tensors(given, case, "bias", "y_offset", "y_scale")
    given.require("pertoken_scale", "offset", why=f" {case}")
    given.check_dtype((torch.float32,), "scale")
    given.check_dtype((torch.float16,), "offset")
    given.check_same_shape("scale", "offset")
    given.check_shape("pertoken_scale", (left.size, 1))
    check_groups(given, (1, 1, _INT4_GROUP), case)
    _check_multiple(given, "x1", "a K", left.depth, 4 * _INT4_GROUP, case)
    _check_multiple(given, "x2", "an N", right.size, _INT4_GROUP, case)
    return product._replace(right=factors.in_blocks(x2, right, (1, _INT4_GROUP)))


def _e4m3_by_e2m1(given: Operands, x2: Side, product: Product) -> Product:
    case = "for E4M3 with E2M1 and 16-bit scales"
    given.check_rank((2,), "x1", "x2")
    refuse_tensors(given, case, "pertoken_scale", "bias", "offset", "y_offset")
    given.require("y_scale", why=f" {case}")
    given.check_dtype(PACKED, "y_scale")
    given.check_shape("y_scale", (1, product.right.size))
    check_groups(given, (1, 1, BLOCK), case)
    _check_multiple(given, "x1", "a K", product.left.depth, BLOCK, case)
    return product._replace(right=factors.in_blocks(x2, product.right, (1, BLOCK)))


def _in_tiles(given: Operands, x1: Side, x2: Side, product: Product) -> Product:
    (left, right, dtype), case = product, f"for {product.left.kind} with scales in blocks"
    is_int8 = left.kind == "int8"
    refuse_tensors(given, case, "offset", "y_offset", "y_scale", *([] if is_int8 else ["bias"]))
    given.check_dtype((torch.float32,), "scale", "bias")
    if is_int8 and dtype not in HALVES:
        raise given.refusal("y" if given.in_c else "output_dtype", f"must have 16 bits {case}", torch_name(dtype))
    stated = (given["group_sizes"] or [0])[0]
    by_row = is_int8 or stated == 1 or (stated != _TILE and bool(given["pertoken_scale"].shape[-2] == left.size))
    check_groups(given, (rows := 1 if by_row else _TILE, _TILE, _TILE), case)
    left, right = factors.in_blocks(x1, left, (rows, _TILE)), factors.in_blocks(x2, right, (_TILE, _TILE))
    for side in (x1, x2):
        factors.check_same_order(side)
    return Product(left, right, dtype)


def _by_channel(given: Operands, product: Product) -> Product:
    """Check scales that are by channel or by tensor, and on the left by token."""
    (left, right, dtype), per_token = product, given["pertoken_scale"] is not None
    given.check_shape("pertoken_scale", (left.size,), *([] if left.kind in INTEGERS else [(1,)]))
    given.check_shape("scale", (right.size,), (1,))
    check_groups(given, (0, 0, 0), "for scales of rank 1")
    refuse_tensors(given, f"for {left.kind} operands", "y_offset", "y_scale")
    if dtype != torch.int8:
        refuse_tensors(given, "unless the result is int8", "offset")
    if dtype == torch.int32:
        refuse_tensors(given, "for an int32 result", "pertoken_scale")
    given.check_dtype((torch.float32,), "offset")
    given.check_shape("offset", (right.size,), (1,))
    if left.kind == "int8":
        return product
    if per_token:
        given.check_dtype((torch.float32, dtype) if dtype == torch.bfloat16 else (torch.float32,), "scale")
        given.check_dtype((torch.int32, torch.float32, dtype), "bias")
        return product
    given.check_dtype(PACKED if given.in_c else (torch.float32, *PACKED), "scale")
    if left.kind == "int4":
        given.check_dtype((torch.int32,), "bias")
        if dtype != torch.float16:
            expected = f"must be float16 for int4 without {given.name('pertoken_scale')}"
            raise given.refusal("y" if given.in_c else "output_dtype", expected, torch_name(dtype))
    return product


def plan_mode(given: Operands, x1: Side, x2: Side) -> Product:
    """Check a call's mode: all but the batches, and the shape of a bias that may have them."""
    refuse_tensors(given, "as it is reserved", "x1_offset")
    has_groups = given.has("group_size" if given.in_c else "group_sizes")
    if has_groups and factors.is_mx(given, x1, x2):
        return _mx(given, x1, x2)
    if not has_groups and given.chip != ASCEND_950 and given["x1"].dtype == torch.int8:
        given.check_dtype((torch.int8,), "x2")
    product = factors.plan_scaled(given, x1, x2, (given.name("bias"), given["bias"]))
    kinds, ranks = (
        (product.left.kind, product.right.kind),
        [side.scale is not None and side.scale.ndim for side in (x1, x2)],
    )
    if kinds == ("int8", "int4"):
        return _int8_by_int4(given, x2, product)
    if kinds[1] == E2M1:
        return _e4m3_by_e2m1(given, x2, product)
    if kinds[0] == "int4":
        given.check_rank((2,), "x2")
        if not product.left.along_k:
            raise given.refusal("x1", "must not be transposed for int4", f"strides {x1.values.stride()}")
        return _int4_in_groups(given, x2, product) if has_groups and ranks[1] == 2 else _by_channel(given, product)
    return _in_tiles(given, x1, x2, product) if has_groups and min(ranks) >= 2 else _by_channel(given, product)
