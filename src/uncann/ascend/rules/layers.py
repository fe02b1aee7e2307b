"""The rules of the gated activations, the rotary embeddings and cross entropy."""

import torch

from uncann.ascend.rules import (
    FLOATS,
    MAX_RANK,
    Operand,
    check_axis,
    check_between,
    check_dtype,
    check_matches,
    check_operand,
    check_option,
    check_shape,
    like,
)
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime.definition import Spec

_LAYOUTS = ("BSND", "TND", "BNSD", "SBND")


def plan_gated(x: Operand, dim: int) -> Spec:
    """Either half of `x`."""
    check_operand("self", x, FLOATS, 1, MAX_RANK)
    check_axis("dim", dim, x)
    shape = list(x.shape)
    if shape[dim] % 2:
        raise Refusal(INVALID, f"self must have an even size along dim {dim}, got shape {tuple(shape)}")
    shape[dim] //= 2
    return Spec(shape, x.dtype)


def check_rotation(name: str, x: Operand, parts: int, **tables: Operand) -> None:
    """The last dimension of `x` is cut into `parts`. `tables` are the cosines and the sines."""
    shape = tuple(x.shape)
    if shape[-1] % parts:
        raise Refusal(INVALID, f"{name}'s last dimension must be a multiple of {parts}, got shape {shape}")
    for key, table in tables.items():
        check_operand(key, table, FLOATS, 1, len(shape))
        if any(size != full and size != 1 for size, full in zip(table.shape[::-1], shape[::-1], strict=False)):
            raise Refusal(INVALID, f"{key} must broadcast to {name}'s shape, {shape}, got {tuple(table.shape)}")


def plan_rotary_mul(x: Operand, r1: Operand, r2: Operand, mode: str, rotate: Operand | None = None) -> Spec:
    check_operand("self", x, FLOATS, 1, MAX_RANK)
    check_option("rotary_mode", mode, ("half", "interleave"))
    check_rotation("self", x, 2 if rotate is None else 1, r1=r1, r2=r2)
    if rotate is not None:
        check_matches("rotate", rotate, Spec((x.shape[-1],) * 2, x.dtype))
    return like(x)


def plan_rotary_pair(
    query: Operand, key: Operand, cos: Operand, sin: Operand, layout: str, mode: str, chip: str
) -> list[Spec]:
    modes = ("half", "interleave", "quarter")
    layouts, modes_here = (_LAYOUTS[:2], modes[:1]) if chip == ASCEND_910B else (_LAYOUTS, modes)
    check_option("layout", layout, layouts, f"on the {chip}")
    check_option("rotary_mode", mode, modes_here, f"on the {chip}")
    for name, operand in {"query": query, "key": key, "cos": cos, "sin": sin}.items():
        check_operand(name, operand, FLOATS, len(layout))
    heads = layout.index("N")
    shape = [*query.shape[:heads], key.shape[heads], *query.shape[heads + 1 :]]
    check_matches("key", key, Spec(shape, query.dtype))
    for name, x in (("query", query), ("key", key)):
        check_rotation(name, x, 4 if mode == "quarter" else 2, cos=cos, sin=sin)
    return [like(query), like(key)]


def plan_cross_entropy(
    logits: Operand, target: Operand, weight: Operand | None, reduction: str, smoothing: float
) -> list[Spec]:
    """The loss and the log-softmax."""
    check_operand("input", logits, FLOATS, 2)
    rows, classes = logits.shape
    if classes == 0:
        raise Refusal(INVALID, f"input must have at least one class, got shape {tuple(logits.shape)}")
    check_matches("target", target, Spec((rows,), torch.int64))
    if weight is not None:
        check_dtype("weight", weight, FLOATS)
        check_shape("weight", weight, (classes,))
    check_option("reduction", reduction, ("mean", "sum", "none"))
    check_between("label_smoothing", smoothing, 0, 1)
    return [Spec((rows if reduction == "none" else 1,), logits.dtype), like(logits)]
