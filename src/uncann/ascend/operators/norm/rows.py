"""What the norms share: `gamma` spans the last dimensions of `x`, which are normalised together as one row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend.contract import MAX_RANK, Operands, Spec
from uncann.ascend.contract.checks import has_shape
from uncann.ascend.status import TILING
from uncann.mx.norm import rms_norm_raw


def rstd_spec(shape: Sequence[int], normalised: int = 1) -> Spec:
    """The spec of rstd for an input of this shape, whose last `normalised` dimensions are one row."""
    return Spec((*shape[:-normalised], *[1] * normalised), torch.float32)


def _without_last_ones(shape: Sequence[int]) -> list[int]:
    sizes = list(shape)
    while sizes and sizes[-1] == 1:
        sizes.pop()
    return sizes


def fits_but_for_ones(rstd: Tensor, spec: Spec) -> bool:
    """Whether `rstd` has the spec's shape, with more or fewer dimensions of 1 at the end."""
    return has_shape(rstd, spec.shape) or _without_last_ones(rstd.shape) == _without_last_ones(spec.shape)


def check_epsilon(given: Operands) -> None:
    if given["epsilon"] < 0:
        raise given.refusal("epsilon", "must be 0 or more", given["epsilon"], TILING)


def check_spans(given: Operands, role: str) -> None:
    x, gamma = given[role], given["gamma"]
    given.check_rank((1, MAX_RANK), role, status=TILING)
    given.check_rank((1, x.ndim), "gamma", status=TILING)
    given.check_shape("gamma", x.shape[-gamma.ndim :], status=TILING)


def as_rows(gamma: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """`gamma` and the others, with the dimensions that it spans joined into one. Contiguous tensors give views."""
    return (gamma, *tensors) if gamma.ndim == 1 else tuple(t.flatten(-gamma.ndim) for t in (gamma, *tensors))


def normalized(rows: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    """RMSNorm of float32 rows, for a quantiser that takes it unrounded."""
    y, rstd = rows.new_empty(rows.shape), rows.new_empty(rstd_spec(rows.shape).shape)
    rms_norm_raw.fill((rows, gamma.float()), (epsilon,), (y, rstd))
    return y
