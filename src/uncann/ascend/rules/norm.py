"""The rules of the norms, plain and fused with the MX quantiser.

The vendor checks a fused norm in this order: null pointers; nothing more if there are no rows; `check_fused_inputs`;
the outputs' dtypes; `check_fused_options`; the outputs' shapes.
"""

from collections.abc import Sequence

import torch

from uncann.ascend.rules import (
    FLOATS,
    HALVES,
    MAX_RANK,
    Operand,
    check_dtype,
    check_given,
    check_rank,
    check_shape,
    like,
)
from uncann.ascend.rules.mx import MAX_MX_RANK, Quantizer, check_packs, check_quantizer
from uncann.ascend.status import TILING, Refusal
from uncann.runtime.definition import Spec


def rstd_spec(shape: Sequence[int], normalised: int = 1) -> Spec:
    """For an input of this shape, whose last `normalised` dimensions are normalised together."""
    return Spec((*shape[:-normalised], *[1] * normalised), torch.float32)


def has_no_rows(x: Operand) -> bool:
    return 0 in x.shape[:-1]


def _check_spans(gamma: Operand, x: Operand) -> None:
    check_rank("gamma", gamma, 1, len(x.shape), status=TILING)
    check_shape("gamma", gamma, x.shape[-len(gamma.shape) :], status=TILING)


def plan_rms_norm(x: Operand, gamma: Operand) -> list[Spec]:
    """y and rstd."""
    check_given(self=x, gamma=gamma)
    check_rank("self", x, 1, MAX_RANK, status=TILING)
    _check_spans(gamma, x)
    check_dtype("self", x, FLOATS)
    check_dtype("gamma", gamma, (x.dtype, torch.float32))
    return [like(x), rstd_spec(x.shape, len(gamma.shape))]


def plan_add_rms_norm(x1: Operand, x2: Operand, gamma: Operand) -> list[Spec]:
    """y, rstd and the sum."""
    check_given(x1=x1, x2=x2, gamma=gamma)
    check_rank("x1", x1, 1, MAX_RANK, status=TILING)
    check_shape("x2", x2, x1.shape, status=TILING)
    _check_spans(gamma, x1)
    check_dtype("x1", x1, FLOATS)
    check_dtype("x2", x2, (x1.dtype,))
    check_dtype("gamma", gamma, (x1.dtype,))
    return [like(x1), rstd_spec(x1.shape, len(gamma.shape)), like(x1)]


def check_fused_inputs(name: str, x: Operand, x2: Operand | None, gamma: Operand, beta: Operand | None) -> None:
    """`name` is that of `x`. An empty `beta` counts as absent."""
    if beta is not None and 0 in beta.shape:
        beta = None
    check_rank(name, x, 1, MAX_MX_RANK, status=TILING)
    if x2 is not None:
        check_shape("x2", x2, x.shape, status=TILING)
    check_shape("gamma", gamma, x.shape[-1:], status=TILING)
    if beta is not None:
        check_shape("beta", beta, gamma.shape, status=TILING)
    check_dtype(name, x, HALVES)
    if x2 is not None:
        check_dtype("x2", x2, (x.dtype,))
    check_dtype("gamma", gamma, (x.dtype, torch.float32))
    if beta is not None and beta.dtype != gamma.dtype:
        raise Refusal(TILING, f"beta must have the dtype of gamma, {gamma.dtype}, got {beta.dtype}")


def check_fused_options(name: str, x: Operand, quantizer: Quantizer) -> None:
    check_quantizer(quantizer, status=TILING)
    check_packs(name, x.shape[-1], quantizer.fmt, status=TILING)
