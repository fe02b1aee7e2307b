"""Rows cut into *tiles*: the items of a job that treats all columns alike."""

from uncann.runtime.cpu.blocks import LANES
from uncann.runtime.cpu.inlining import inline

TILE = LANES * LANES
"""The elements in a tile: 32 blocks, so that one value for each of them fills a vector."""


def count_tiles(rows: int, width: int) -> int:
    """How many items `locate_tile` spreads over these rows."""
    return rows * -(-width // TILE)


@inline
def locate_tile(item: int, width: int) -> tuple[int, int, int]:
    """The row, the first column and the size of a tile."""
    row, tile = divmod(item, (width + TILE - 1) // TILE)
    return row, tile * TILE, min(TILE, width - tile * TILE)
