"""The vendor's layout of scales. Private.

Block `j` along `axis` is at `j // 2` there, and at `j % 2` in a last dimension of 2. A spare entry holds 0.
"""

from collections.abc import Sequence

from torch import Tensor

from uncann.mx.formats import BLOCK


def paired_shape(shape: Sequence[int], axis: int, size: int = BLOCK) -> list[int]:
    """The shape of the scales, for values of this shape in blocks of `size`."""
    sizes = list(shape)
    sizes[axis] = (sizes[axis] + 2 * size - 1) // (2 * size)
    return [*sizes, 2]


def pair_into(paired: Tensor, scales: Tensor, axis: int) -> None:
    """Fill `paired`, spare entries included, from scales in the layout of `MXTensor`."""
    target, source = paired.movedim(axis % scales.ndim, 0), scales.movedim(axis, 0)
    whole = len(source) // 2
    target[..., 0] = source[0::2]
    target[:whole, ..., 1] = source[1::2]
    target[whole:, ..., 1] = 0


def for_input(paired: Tensor, width: int) -> Tensor:
    """The scales of rows of this `width`, as a kernel reads them. Contiguous ones are not copied."""
    scales, blocks = paired.flatten(-2), (width + BLOCK - 1) // BLOCK
    return scales[..., :blocks] if blocks % 2 else scales


def for_output(paired: Tensor, width: int) -> Tensor:
    """The view through which a kernel fills the contiguous scales of rows of this `width`.

    This writes the spare entries.
    """
    blocks = (width + BLOCK - 1) // BLOCK
    if blocks % 2 == 0:
        return paired.flatten(-2)
    paired[..., -1, 1] = 0
    return paired.flatten(-2)[..., :blocks]
