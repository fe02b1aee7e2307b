"""The streaming kernel's loop for one token and FP4 weights in pairs, which takes a whole register of codes at a time.

Block by block, each 16 bytes of codes need a load of their own, a scale and that scale's table. Here four blocks are
looked up unscaled in one table. Each fills a quarter of the sums, which are scaled afterwards: half the instructions.

Word w of the codes holds the values 4w to 4w + 3. So step j takes nibble j of every word, and meets x[4w + j].
"""

from collections.abc import Callable

import numpy as np

from uncann.mx.cpu.linear_operands import Fp4, Fp4Pairs, Fp8, Fp8Pairs, PackedWeight, Plain, PlainPairs, by_decoder
from uncann.runtime.cpu.arrays import Vecs
from uncann.runtime.cpu.blocks import LANES, register
from uncann.runtime.cpu.inlining import unrolled
from uncann.runtime.cpu.lanes import cast, repeat_lanes, view
from uncann.runtime.cpu.pointer import Ptr, load, prefetch, prefetch_once, retype, seek, store
from uncann.runtime.cpu.products import accumulate_products
from uncann.runtime.cpu.shuffles import index_words
from uncann.runtime.cpu.vector import Vec, muladd

ROWS = 4  # enough chains to hide a multiply-add's latency behind the decoding
GROUP = 4
"""The scratch has a register of x for each block and each token of a group. One token leaves the second free."""
_WIDE, _BYTES, _QUARTER, _FETCHED = 4 * LANES, 2 * LANES, LANES // 4, ROWS * 2 * LANES
_HEADROOM = 6  # the values are looked up 2^6 too small, so that 8 products of up to 6 * x cannot overflow
_GAIN = 2.0**_HEADROOM


def _for_fp4_pairs(function: Callable[..., int]) -> Callable[..., int]:
    others = dict.fromkeys((Fp4, Fp8, Fp8Pairs, Plain, PlainPairs), lambda decoder, *args: 0)
    return by_decoder({**others, Fp4Pairs: function})


@_for_fp4_pairs
def arrange(decoder: Fp4Pairs, scratch: Ptr, width: int) -> int:
    """Rearrange x in the scratch for `multiply`.

    Quarter j of a block's register has its x[4w + j]. Those of four blocks go to block j's free register.
    """
    x = retype(scratch, "uint16")
    for first in range(0, (width & -_WIDE) >> 5, 4):
        for block in range(4):
            for j in range(4):
                quarter = load(x, (first + block) * GROUP * LANES + j * _QUARTER, _QUARTER, _QUARTER)
                store(x, ((first + j) * GROUP + 1) * LANES + block * _QUARTER, _QUARTER, quarter)
    return 0


@unrolled(ROWS)
def _step(row: int, sums: Vecs, x: Ptr, table: Vec, weight: PackedWeight, last: int, start: int) -> None:
    codes, partial = (
        view(load(seek(weight.codes, min(row, last), 0), start >> 1, _BYTES, _BYTES), np.uint16),
        register(),
    )
    for j in range(4):
        values = load(x, (j * GROUP + 1) * LANES, LANES, LANES)
        partial = accumulate_products(partial, index_words(table, codes >> 4 * j), values)
    # A scale byte is a float's exponent field. That makes 255 an Inf, which Inf * 0 turns into the NaN that it means.
    scales = view(cast(load(seek(weight.scales, min(row, last), 0), start >> 5, 4, 4), np.uint32) << 23, np.float32)
    sums[row] = muladd(partial, repeat_lanes(muladd(scales, 0.0, scales), 4), sums[row])


@_for_fp4_pairs
def multiply(
    decoder: Fp4Pairs, sums: Vecs, scratch: Ptr, tile: PackedWeight, upcoming: PackedWeight, last: int, width: int
) -> int:
    """Fill the sums of a tile's rows, which are zero, as far as whole registers of codes go. Returns how far."""
    start, table = 0, load(decoder.tables, (127 - _HEADROOM) * LANES, LANES, LANES)
    while start < width & -_WIDE:
        prefetch_once(upcoming.codes, (start >> 1) * ROWS, _FETCHED)
        prefetch(upcoming.scales, (start >> 5) * ROWS, 1)
        _step(sums, seek(retype(scratch, "uint16"), 0, start * GROUP), table, tile, last, start)
        start += _WIDE
    for row in range(ROWS):
        sums[row] *= _GAIN
    return start
