"""Comparing results, by their bits."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import _pytree

On: TypeAlias = Callable[..., Any]
"""`on(operator, *args)` calls it on the device that is being checked, from and to tensors on the CPU."""

SWIGLU_TOLERANCE = 1e-4
"""The share of SwiGLU's bytes that may differ from the reference's.

The contract leaves exp open. Ours is within 1.5 ulp, which moves a product across a boundary between codes a few
times in a million.
"""

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def leaves(result: Any) -> list[Tensor]:
    """The tensors of a result, in order."""
    return _pytree.tree_leaves(result)


def differing(actual: Tensor, expected: Tensor) -> Tensor:
    """A mask of where the bits differ.

    Codes are compared as bytes. In 16 and 32 bits, any NaN is as good as another.
    """
    actual, expected = (t.view(torch.uint8) if t.itemsize == 1 else t for t in (actual, expected))
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise AssertionError(
            f"expected {expected.dtype} {tuple(expected.shape)}, got {actual.dtype} {tuple(actual.shape)}"
        )
    differs = actual.view(_BITS[actual.itemsize]) != expected.view(_BITS[actual.itemsize])
    return differs if actual.itemsize == 1 else differs & ~(actual.isnan() & expected.isnan())


def assert_same_bits(actual: Any, expected: Sequence[Tensor] | Any, tolerance: float = 0.0) -> None:
    """Assert that the bits agree. At most the share `tolerance` of each output's elements may differ."""
    for index, (ours, theirs) in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        differs = differing(ours, theirs)
        if differs.sum() > tolerance * differs.numel():
            first = tuple(differs.nonzero()[0].tolist())
            raise AssertionError(
                f"output {index} differs in {int(differs.sum())} of {differs.numel()} elements; "
                f"at {first}, expected {theirs[first].item()!r}, got {ours[first].item()!r}"
            )


def assert_close(actual: Any, expected: Sequence[Tensor], tolerance: float = 1e-5) -> None:
    """Assert that results agree within float32 summation error, `tolerance` of the largest entry, and one rounding."""
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        largest = float(theirs.detach().abs().max()) if theirs.numel() else 0.0
        torch.testing.assert_close(
            ours.double(), theirs.double(), rtol=torch.finfo(ours.dtype).eps, atol=tolerance * largest
        )


def assert_sums_close(actual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """Assert that `actual` is `x @ weight.T + bias`, summed in float32 in some order and rounded once.

    It must have the same NaNs.

    Each addition errs by up to 2^-24 of a partial sum, or twice that on a GPU's matrix units, which truncate. A partial
    sum is at most the sum of the terms' sizes, and with random signs the errors of n additions grow as sqrt(n).
    """
    x, weight, bias = x.double(), weight.double(), x.new_zeros(()).double() if bias is None else bias.double()
    exact, sizes = x @ weight.T + bias, x.abs() @ weight.abs().T + bias.abs()
    limits = torch.finfo(actual.dtype)
    bound = 2**-23 * (1 + x.shape[-1] ** 0.5) * sizes + limits.eps / 2 * exact.abs().clamp(limits.smallest_normal)
    if (wrong := ~(((actual - exact).abs() <= bound) | (actual.isnan() & exact.isnan()))).any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"{wrong.sum()} sums are off; at {first}, expected {exact[first]}, got {actual[first]}")


def assert_close_overall(actual: Any, expected: Sequence[Tensor]) -> None:
    """Compare a chain with roundings inside it, where one that falls the other way moves a small result by many ulps.

    The error's norm must be within one rounding to the chain's narrowest dtype, on top of float32 summation error.
    """
    tolerance = 1e-5 + max(torch.finfo(tensor.dtype).eps for tensor in leaves(actual)) / 2
    for index, (ours, theirs) in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        error, size = (
            torch.linalg.vector_norm(t.detach(), dtype=torch.float64) for t in (ours.float() - theirs, theirs)
        )
        if ours.shape != theirs.shape or not error <= tolerance * size:
            raise AssertionError(f"output {index} is off by {error / size:.1e} of its norm, more than {tolerance:.1e}")
