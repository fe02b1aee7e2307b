"""`mx_linear` in Triton, on the bfloat16 matrix units.

A code times its scale is a bfloat16 value, so the decoded weights lose nothing. They are the left operand, which the
matrix units take from registers, and the tokens the right one. float16 and float32 go in as `pieces`.

A sum may take its terms in any order. So the weights are multiplied in the order in which they are cheapest to decode,
by the thread that loaded them, and x is put in that order instead.

For a few tokens, the warps of a program split the sum between them. So 4096 rows of weights are work enough for every
multiprocessor, with no second launch and no atomic addition.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from uncann.mx.gpu.codec import BLOCK, make_codec
from uncann.mx.gpu.rotate import mx_rotate
from uncann.mx.linear_slabs import on_decoded_activations
from uncann.mx.rotate import on_rotated
from uncann.runtime import staging
from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.definition import Run
from uncann.runtime.gpu.floats import Tile
from uncann.runtime.gpu.launch import Tiling, matrix, power_of_two
from uncann.runtime.gpu.pairs import BOTH, SIGNS, both, multiply, unpair
from uncann.runtime.gpu.products import pieces_of, product
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.gpu.tiles import (
    Matrix,
    Ptr,
    Scalar,
    add_neighbours,
    columns_from,
    load_flat,
    load_raw,
    locate,
    rows_from,
    store,
)

_LINE = tl.constexpr(64)
"""The bytes of a row of codes that four threads load together. In a product, too, four threads share a row."""


class _Band(NamedTuple):
    """A candidate: the rows of weights that a program takes. Neither they nor the stages change the order of a sum."""

    rows: int
    stages: int


_ONE = Settings("mx_linear, one token", _Band(16, 3), _Band(16, 4), _Band(16, 2), _Band(32, 3))
_FEW = Settings("mx_linear, few tokens", _Band(32, 3), _Band(16, 3), _Band(32, 2))
_MANY = Settings("mx_linear, many tokens", _Band(128, 3), _Band(64, 3), _Band(64, 2))


@triton.jit
def _load_words(
    codes: Matrix,
    first: Scalar,
    rows: Scalar,
    start: Scalar,
    LENGTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
) -> Tile:
    """ROWS x BYTES of codes as int32, from row `first` and byte `start` on. A row has LENGTH bytes.

    Triton deals a load's lines to a warp's threads, then to the warps, then to registers. They are listed so that each
    reaches the thread that will multiply it. Otherwise the decoded weights would go through shared memory.
    """
    BANDS: tl.constexpr = ROWS // 16 if SPLITS == 1 else 1  # warps take either 16 rows each, or a split
    EIGHTS: tl.constexpr = ROWS // BANDS // 8
    LINES: tl.constexpr = BYTES // SPLITS // _LINE
    line = rows_from(0, ROWS * BYTES // _LINE)
    warp, register = line // 8 % (BANDS * SPLITS), line // (8 * BANDS * SPLITS)
    row = first + ((warp // SPLITS * EIGHTS + register // LINES) * 8 + line % 8)
    byte = columns_from(start + (warp % SPLITS * LINES + register % LINES) * _LINE, _LINE)
    v = load_raw(codes, row, byte, (row < rows) & (byte < LENGTH)).to(tl.int32)
    v = tl.reshape(v, EIGHTS, LINES, BANDS, SPLITS, 8, _LINE // 4, 4)
    words = tl.sum(v << (8 * tl.arange(0, 4)), 6)
    return tl.reshape(tl.permute(words, 2, 0, 4, 3, 1, 5), ROWS, BYTES // 4)


@triton.jit
def _pair_of_codes(words: Tile, INDEX: tl.constexpr, CODEC: tl.constexpr) -> Tile:
    """Code INDEX of each half of a word, with its fields where bfloat16 has them."""
    SHIFT: tl.constexpr = 7 - CODEC.mantissa_bits
    if CODEC.bits == 4:
        # One product makes two copies of a code: one with its size in place, and one with its sign.
        AT: tl.constexpr = 4 * (INDEX % 2)
        codes = (words >> (8 * (INDEX // 2))) & ((15 << AT) * BOTH)
        placed = (codes * (((1 << SHIFT) + (1 << 12)) >> AT)) & (SIGNS + (7 << SHIFT) * BOTH)
    else:
        size = (words << SHIFT if INDEX == 0 else words >> (8 - SHIFT)) & ((0x7F << SHIFT) * BOTH)
        # Past the largest code the sum carries, and the carry fills the exponent. The mantissa tells NaN from Inf.
        carry = (size + ((0x7F - CODEC.largest_code) << SHIFT) * BOTH) & ((0x80 << SHIFT) * BOTH)
        placed = (carry * ((0x100 >> SHIFT) - 1) + size) | ((words << (8 - 8 * INDEX)) & SIGNS)
    return placed


@triton.jit
def _decode(words: Tile, b: Tile, CODEC: tl.constexpr) -> Tile:
    """The weights in bfloat16, under the scale bytes `b`. The codes of a word's two halves come out interleaved."""
    words = tl.reshape(words, b.shape[0], b.shape[1], words.shape[1] // b.shape[1])
    b = b.to(tl.int32)[:, :, None]
    scale = tl.where(b == 255, 0x7FC0, tl.maximum(b << 7, 0x40)) * BOTH  # NaN; and 2^-127 is subnormal
    pairs = ()
    for index in tl.static_range(16 // CODEC.bits):
        # Only the exponent's bias is wrong, for subnormals too. As one factor with the scale, it could overflow.
        value = multiply(_pair_of_codes(words, index, CODEC), both(2.0 ** (127 - CODEC.bias)))
        pairs += (multiply(value, scale),)  # type: ignore[assignment]
    if CODEC.bits == 4:
        pairs = (tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))  # type: ignore[assignment, misc]
    return tl.reshape(unpair(tl.join(pairs[0], pairs[1])), b.shape[0], b.shape[1] * BLOCK)  # type: ignore[misc]


@triton.jit
def _deal(v: Tile, SPLITS: tl.constexpr, CODEC: tl.constexpr) -> Tile:
    """Reorder the columns of each line as the matrix units deal them to its four threads: in turns, a RUN at a time."""
    RUN: tl.constexpr = 2 if SPLITS == 1 else 8  # Triton's choices, for a warpgroup's product and for a warp's
    OWN: tl.constexpr = _LINE // 4 * 8 // CODEC.bits
    lines = tl.reshape(v, v.shape[0], v.shape[1] // (4 * OWN), 4, OWN // RUN, RUN)
    return tl.reshape(tl.permute(lines, 0, 1, 3, 2, 4), v.shape[0], v.shape[1])


@triton.jit
def _like_weights(v: Tile, SPLITS: tl.constexpr, CODEC: tl.constexpr) -> Tile:
    """Reorder the columns of x as `_decode` and `_deal` do those of the weights."""
    words = tl.reshape(v, v.shape[0], v.shape[1] * CODEC.bits // 32, 2, 16 // CODEC.bits)
    return _deal(tl.reshape(tl.permute(words, 0, 1, 3, 2), v.shape[0], v.shape[1]), SPLITS, CODEC)


@triton.jit
def _split(v: Tile, SPLITS: tl.constexpr) -> Tile:
    """`[SPLITS, rows, columns]`. Triton gives each matrix of a batched product to a warp."""
    return tl.permute(tl.reshape(v, v.shape[0], SPLITS, v.shape[1] // SPLITS), 1, 0, 2)


@triton.jit
def _reorder(
    x: Matrix,
    reordered: Matrix,
    tokens: Scalar,
    width: Scalar,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`_like_weights`, into rows that are filled up to whole tiles."""
    band, start = locate(width, COLUMNS)
    token, column = rows_from(band * ROWS, ROWS), columns_from(start, COLUMNS)
    v = load_raw(x, token, column, (token < tokens) & (column < width))
    tl.store(reordered[0] + token * reordered[1] + column, _like_weights(v, 1, CODEC), token < tokens)


@triton.jit
def _linear(
    x: Ptr,
    codes: Ptr,
    scales: Ptr,
    bias: Ptr,
    y: Matrix,
    tokens: Scalar,
    rows: Scalar,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    CODES_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    CODEC: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Without splits, x comes from `_reorder`. Programs that read the same weights are neighbours.

    Of an argument, Triton knows only whether 16 divides it. The strides are constants so that, say, the 344 scales of a
    row of 11008 are still loaded several at a time, and ahead.
    """
    x, codes, scales = (x, X_STRIDE), (codes, CODES_STRIDE), (scales, SCALES_STRIDE)
    PER_BYTE: tl.constexpr = 8 // CODEC.bits
    band, first = locate(tokens, TOKENS)
    row, token = rows_from(band * ROWS, ROWS), rows_from(first, TOKENS)
    total = tl.zeros((ROWS, TOKENS) if SPLITS == 1 else (SPLITS, ROWS, TOKENS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        words = _load_words(
            codes, band * ROWS, rows, start // PER_BYTE, WIDTH // PER_BYTE, SPLITS, ROWS, COLUMNS // PER_BYTE
        )
        block, column = columns_from(start // BLOCK, COLUMNS // BLOCK), columns_from(start, COLUMNS)
        b = load_raw(scales, row, block, (row < rows) & (block < (WIDTH + BLOCK - 1) // BLOCK))
        w = _deal(_decode(words, b, CODEC), SPLITS, CODEC)
        if SPLITS == 1:
            v = load_raw(x, token, column, token < tokens)
        else:
            v = _like_weights(load_raw(x, token, column, (token < tokens) & (column < WIDTH)), SPLITS, CODEC)
            w, v = _split(w, SPLITS), _split(v, SPLITS)
        total += product((w,), pieces_of(tl.trans(v)))
    if SPLITS > 1:
        terms = tl.reshape(tl.permute(total, 1, 2, 0), ROWS * TOKENS, SPLITS)
        total = tl.reshape(add_neighbours(terms, 1), ROWS, TOKENS)
    if bias is not None:
        total += load_flat(bias, row, row < rows)
    token = columns_from(first, TOKENS)
    store(y, token, row, (token < tokens) & (row < rows), total)


def _tiling(schedule: Schedule, x: Tensor, codes: Tensor, fmt: str) -> tuple[int, int, Tiling]:
    """A program's tokens, its splits, and the tile of weights that it takes in each step."""
    gpu, tokens, rows, dtype = schedule.gpu, x.shape[:-1].numel(), len(codes), x.dtype
    # A warp takes 16 rows. About 2048 warps are four for each of an H100's schedulers.
    splits = 8 if rows <= 4096 else 4 if rows <= 8192 else 2
    if tokens == 1:
        settings, at_once, columns = _ONE, 1, 256 * splits
    elif tokens <= 16:
        settings, at_once, columns = _FEW, max(power_of_two(tokens), 8), 128 * splits
    else:
        # Before compute capability 9.0 the matrix units take x from registers too, which then hold fewer tokens.
        most = (64 if dtype == torch.bfloat16 else 16) if 0 < gpu.architecture < 90 else 256 // dtype.itemsize
        settings, at_once, splits, columns = _MANY, min(power_of_two(tokens), most), 1, 128
    if not gpu.architecture:
        return at_once, splits, Tiling(128, max(columns, 512), 4)
    band = schedule.choose(settings, tokens, x.shape[-1], dtype, fmt, f"{power_of_two(rows)} rows")

    # Misaligned codes take more registers, and go through shared memory once they are decoded. If their strides are to
    # blame, they may still be loaded ahead. If their address is, which shows only in the call, they are not.
    ragged = bool(codes.shape[-1] % 16 or codes.stride(0) % 16)
    height = 16 if splits > 1 and (ragged or 2 * band.rows * columns > gpu.shared_bytes) else band.rows
    decoded, x_bytes = 2 * height * columns, at_once * columns * dtype.itemsize
    weight_bytes = height * columns * (make_codec(fmt)[1].bits + 1) // 8  # a bit for the scales
    stages = gpu.stages(band.stages, x_bytes + weight_bytes, taken=decoded if ragged else 0)
    stages = gpu.stages(stages, x_bytes, taken=decoded)
    return at_once, splits, Tiling(height, columns, splits if splits > 1 else height // 16, stages)


@partial(on_decoded_activations, torch.bfloat16)
def _prepare(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor, fmt: str) -> Run:
    schedule = Schedule(x)
    x, codes, scales, bias = schedule.reads(*map(staging.rows, (x, codes, scales, bias)))
    (y,) = schedule.writes(staging.rows(y))
    tokens, rows, width, codec = x.shape[:-1].numel(), len(codes), x.shape[-1], make_codec(fmt)[1]
    at_once, splits, tiling = _tiling(schedule, x, codes, fmt)
    if splits == 1:
        reordered = schedule.scratch(tokens, width + -width % tiling.columns, dtype=x.dtype)
        tiles = Tiling(32 if schedule.gpu.architecture else 512, tiling.columns, 4)
        operands = {"x": matrix(x), "reordered": matrix(reordered), "tokens": tokens, "width": width}
        schedule.launch(_reorder, tiles.tiles(tokens, width), tiles, **operands, CODEC=codec)
        x = reordered
    schedule.launch(
        _linear,
        tiling.tiles(rows, 1) * -(-tokens // at_once),
        tiling,
        x=x,
        codes=codes,
        scales=scales,
        bias=bias,
        y=matrix(y),
        tokens=tokens,
        rows=rows,
        WIDTH=width,
        X_STRIDE=row_stride(x),
        CODES_STRIDE=row_stride(codes),
        SCALES_STRIDE=row_stride(scales),
        CODEC=codec,
        TOKENS=at_once,
        SPLITS=splits,
    )
    return schedule.finish()


def mx_linear(x: Tensor, *operands: Any) -> Run:
    """x is rotated once, in a launch of its own. Within `_linear`, every band of the weight would do that again."""
    *others, rotate = operands
    return on_rotated(mx_rotate, lambda x: _prepare(x, *others), x) if rotate else _prepare(x, *others)
