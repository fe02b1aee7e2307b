"""Where a tensor in an MX format may be sharded: anywhere but inside a block or a byte."""

from collections.abc import Sequence

from torch import Tensor

from uncann.mx.formats import BLOCK, FORMATS, logical_shape
from uncann.runtime.splits import Split


def between_blocks(shape: Sequence[int], fmt: str, axis: int = -1) -> list[Split]:
    """The splits of an operator whose tensors are all values of this shape, or their codes or scales.

    Codes and scales are each cut into equal parts, and those only line up if every part is whole blocks.
    """
    splits = []
    for dim, size in enumerate(shape):
        unit = BLOCK if dim == axis % len(shape) else 8 // FORMATS[fmt].bits if dim == len(shape) - 1 else 1
        if size % unit == 0:
            splits.append(Split(dim, {}, None if unit == 1 else size // unit))
    return splits


def of_linear(x: Tensor, codes: Tensor, fmt: str) -> list[Split]:
    """The splits of `mx_linear`: the weight's rows, its columns, and the tokens.

    The weight's come first, so that it is x that moves if the two are sharded in ways that disagree.
    """
    last, width = x.ndim - 1, logical_shape(codes.shape, fmt)[-1]
    rows = Split(0, {"x": None, "x_scales": None, "out": last})
    columns = Split(1, {"x": last, "x_scales": last, "bias": None, "out": None}, width // BLOCK)
    tokens = [Split(dim, {"codes": None, "scales": None, "bias": None}) for dim in range(last)]
    return [rows, *([] if width % BLOCK else [columns]), *tokens]
