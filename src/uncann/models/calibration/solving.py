"""One layer's codes and scales, from the statistics of its inputs.

Q is to minimise the sum of |W x - Q x|^2 over the tokens, which with H = sum x x^T is trace((W - Q) H (W - Q)^T).

This is GPTQ (Frantar et al., 2022), in the form that needs no inverse. With H = M^T P M, for a unit lower triangular M
and a diagonal P, the error of a row is sum_j P_j (w_j - q_j + sum_{k<j} M_jk (w_k - q_k))^2, and each q_j in turn makes
its own term least.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.models.recipe import Recipe, rotated
from uncann.mx.formats import BLOCK, FORMATS, Format

_DAMPING, _DAMPING_PER_WIDTH = 0.01, 0.1
"""Shares of H's mean diagonal that are added to it. The second is times width / tokens, as H's own noise is."""
_RETRY = 10
ROWS = 2048  # tokens at a time
_HEADROOM = 1.6
"""Two scales are tried: the floor rule's for this times a block's largest value, and half of that.

In e2m1 the largest value is then from 2.5 to 5 under the first, and from 5 to 10, clipped to 6, under the second.
"""
_HEAVIEST = 3
"""A token counts as if its input were at most this many medians long. A text's first may be a thousand."""
_EXPONENT_BITS = 0x7F800000  # of a float32


def token_shares(x: Tensor) -> Tensor:
    """The weight of each row of x, [tokens, width], in a layer's statistics, as float32 [tokens, 1]."""
    lengths = torch.cat([rows.float().norm(dim=1, keepdim=True) for rows in x.split(ROWS)])
    limit = _HEAVIEST * lengths.masked_fill(lengths == 0, torch.nan).nanmedian()
    return torch.where(lengths > limit, limit / lengths, 1)


class Hessian:
    """The sum of x x^T over runs of tokens, in float32, at the speed of the operands' dtype.

    A product in bfloat16 is summed in float32 and then rounded, which is enough to give H negative eigenvalues. So the
    first run's product is subtracted before that rounding, and added after it. What is rounded is then only the
    difference between two runs.
    """

    def __init__(self, like: Tensor) -> None:
        self.total = like.new_zeros(like.shape[1], like.shape[1], dtype=torch.float32)
        self._first: tuple[Tensor, int] | None = None

    def add(self, x: Tensor) -> None:
        if x.dtype == torch.float32:
            self.total.addmm_(x.T, x)
            return
        guess, tokens = self._first = self._first or (x.T @ x, len(x))
        guess = guess if len(x) == tokens else guess * (len(x) / tokens)
        self.total += torch.addmm(guess, x.T, x, beta=-1)
        self.total += guess


class Factors(NamedTuple):
    """What the layers that read one input have in common. All but `order` are in that order."""

    order: Tensor
    """The columns, as they are rounded: by falling diagonal, with each block together."""
    feedback: Tensor
    """M"""
    pivots: Tensor
    """P"""


def _prepared(matrix: Tensor, recipe: Recipe) -> Tensor:
    """With whole blocks in each row, rotated if the recipe says so."""
    return rotated(matrix) if recipe.rotate else F.pad(matrix.float(), (0, -matrix.shape[1] % BLOCK))


def factorise(hessian: Tensor, tokens: int, recipe: Recipe) -> Factors | None:
    """None if the Hessian is singular even when it is damped, and then damped more."""
    hessian = _prepared(_prepared(hessian, recipe).T, recipe)
    diagonal = hessian.diagonal().reshape(-1, BLOCK)
    blocks = diagonal.sum(1).argsort(descending=True, stable=True)
    order = (BLOCK * blocks[:, None] + diagonal.argsort(dim=1, descending=True, stable=True)[blocks]).flatten()
    damping = (_DAMPING + _DAMPING_PER_WIDTH * len(hessian) / tokens) * diagonal.mean()
    backwards = order.flip(0)  # Cholesky's L L^T of the reversed matrix is M^T P M of this one
    hessian = hessian.index_select(0, backwards).index_select(1, backwards)
    hessian.diagonal().add_(damping)
    lower, failure = torch.linalg.cholesky_ex(hessian)
    if failure:
        hessian.diagonal().add_((_RETRY - 1) * damping)
        lower, failure = torch.linalg.cholesky_ex(hessian)
    if failure or not lower.diagonal().isfinite().all():
        return None
    feedback = (lower / lower.diagonal()).flip(0, 1).T.contiguous()
    return Factors(order, feedback, lower.diagonal().flip(0).square())


def _binade(x: Tensor) -> Tensor:
    """The power of two at or below each magnitude."""
    return (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _round_block(
    values: Tensor, wanted: Tensor, feedback: Tensor, pivots: Tensor, form: Format
) -> tuple[Tensor, Tensor]:
    """The rounded values and the scales of one block, [32, rows]. `wanted` makes up for the blocks before it.

    Each row is rounded under both scales, side by side, and keeps the one that leaves it less error.
    """
    wide = (_binade(wanted.abs().amax(0) * _HEADROOM) * 2.0**-form.emax).clamp(min=2.0**-100)
    scales, values, wanted = torch.cat([wide, wide / 2]), values.repeat(1, 2), wanted.repeat(1, 2)
    top, bottom, least_normal = scales * form.largest, scales * -form.largest, scales * 2.0 ** (1 - form.bias)
    # Beside 1.5 * 2^23 steps, float32 has no bit for less than a step, so the sum rounds to nearest, ties to even.
    shift = 1.5 * 2.0 ** (23 - form.mantissa_bits)
    rounded, errors = torch.empty_like(values), torch.zeros_like(values)
    across = errors.T
    for value, goal, weights, result, error in zip(values, wanted, feedback, rounded, errors, strict=True):
        target = torch.addmv(goal, across, weights).clamp_(bottom, top)
        binade = torch.maximum(_binade(target), least_normal)
        torch.sub(target.add_(binade, alpha=shift), binade, alpha=shift, out=result)
        torch.sub(value, result, out=error)
    under_wide, under_narrow = (pivots @ (wanted - values + feedback @ errors).square()).chunk(2)
    keeps_wide = under_wide <= under_narrow
    with_wide, with_narrow = rounded.chunk(2, 1)
    return torch.where(keeps_wide, with_wide, with_narrow), torch.where(keeps_wide, wide, wide / 2)


def _encode(values: Tensor, form: Format) -> Tensor:
    """The codes of values that the format has."""
    magnitudes = values.new_tensor([form.magnitude(code) for code in range(form.largest_code + 1)])
    codes = torch.searchsorted(magnitudes, values.abs().contiguous(), out_int32=True).to(torch.uint8)
    codes |= (values < 0).to(torch.uint8) << (form.bits - 1)
    return codes[:, 0::2] | codes[:, 1::2] << 4 if form.bits == 4 else codes


def solve(weight: Tensor, factors: Factors, recipe: Recipe) -> tuple[Tensor, Tensor] | None:
    """Q's codes and scales for these rows of W, which do not depend on the others. None if the arithmetic overflows."""
    form, (order, feedback, pivots) = FORMATS[recipe.weights], factors
    values = _prepared(weight, recipe).T[order]  # a column of W is a row here, so that it is contiguous
    errors, elements = torch.empty_like(values), torch.empty_like(values)
    scales = values.new_empty(len(order) // BLOCK, len(weight))
    for index, block in enumerate((order[::BLOCK] // BLOCK).tolist()):
        done, own = slice(index * BLOCK), slice(index * BLOCK, (index + 1) * BLOCK)
        wanted = torch.addmm(values[own], feedback[own, done], errors[done])
        rounded, scales[block] = _round_block(values[own], wanted, feedback[own, own], pivots[own], form)
        errors[own], elements[order[own]] = values[own] - rounded, rounded / scales[block]
    if not errors.isfinite().all():
        return None
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)  # E8M0 is float32's exponent field
    return _encode(elements[: weight.shape[1]].T, form).contiguous(), exponents.T.contiguous()
