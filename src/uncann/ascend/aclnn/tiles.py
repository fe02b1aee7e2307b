"""The FRACTAL_NZ formats. A matrix `[R, C]` is padded, and stored as `[ceil(C / C0), ceil(R / 16), 16, C0]`."""

from collections.abc import Sequence

from torch import Tensor

FRACTAL_NZ = 29
TILE_WIDTHS = {FRACTAL_NZ: None, 50: 16, 51: 32, 52: 2, 53: 4, 54: 8}
"""C0, by `aclFormat`. In plain FRACTAL_NZ it is the storage's last size, or else `TILE_BITS` of elements."""

TILE_ROWS, TILE_BITS = 16, 256


def tiled_shape(shape: Sequence[int], width: int) -> tuple[int, ...]:
    *batches, rows, columns = shape
    return (*batches, -(-columns // width), -(-rows // TILE_ROWS), TILE_ROWS, width)


def from_tiles(tiles: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous copy of the matrices, without their padding."""
    padded = tiles.flatten(-3, -2).transpose(-3, -2).flatten(-2)
    return padded[..., : shape[-2], : shape[-1]].contiguous()


def to_tiles(matrices: Tensor, tiles: Tensor) -> None:
    """Fill `tiles` from the matrices. The padding becomes zeros."""
    *batches, across, down, _, width = tiles.shape
    padded = matrices.new_zeros(*batches, down * TILE_ROWS, across * width)
    padded[..., : matrices.shape[-2], : matrices.shape[-1]] = matrices
    tiles.flatten(-3, -2).copy_(padded.unflatten(-1, (across, width)).transpose(-3, -2))
