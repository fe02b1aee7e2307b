"""Matrix products in registers. Products are exact and sums are float32, whichever instruction forms them.

A 32-bit *word* of a factor is one float32, a *pair* of bfloat16, or a *quad* of bytes. An instruction multiplies the
words of two registers and adds each result to its lane of a third. There are two ways to arrange that:

| | Along the lanes lie | Suits |
|---|---|---|
| `accumulate_products`, `dot_step` | The terms of one sum | Few tokens: nothing is repacked |
| `multiply_panel`, `multiply_quads` | The tokens of a *panel*. The other factor's word is repeated | Many tokens |

`target.BFLOAT16_DOTS` says where pairs are to be used. They take subnormal factors and sums for zero.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from uncann.runtime.cpu import target
from uncann.runtime.cpu.arrays import Vecs, vectors
from uncann.runtime.cpu.blocks import by_element, register, widen
from uncann.runtime.cpu.inlining import inline, keep_order, keep_out_of_line, unrolled
from uncann.runtime.cpu.lanes import cast, view
from uncann.runtime.cpu.pointer import Ptr, cached, load, retype, seek, store
from uncann.runtime.cpu.target import REGISTER_LANES, REGISTERS
from uncann.runtime.cpu.vector import Vec, VectorType, call_llvm, coerce, muladd, shuffle, splat, suffix

PANEL = 2 * REGISTER_LANES
"""The tokens in a panel, which is `[words, PANEL]`."""
TILE = 3 * REGISTERS // 8
"""The rows in a tile of the other factor, which is `[TILE, CHUNK]`. Their sums take three quarters of the registers."""
CHUNK = 256
"""The length of a chunk, in words."""

QUADS = 8
"""The groups of four bytes in a block of 32 bytes."""
QUAD_TILE = 6 if REGISTERS == 32 else 2
"""The rows in a tile of bytes. Each has a float and an integer sum, so of 16 registers three would leave too few."""
QUAD_BLOCK = QUADS + 2
"""A panel's words for a block: its quads, what its integer sums start from, and its scale."""


def _by_register(builder: ir.IRBuilder, emit: Callable[..., ir.Value], lanes: int, *words: ir.Value) -> ir.Value:
    """Apply `emit` to so many lanes of each at a time."""
    parts = [
        emit(*(shuffle(builder, range(first, first + lanes), v) for v in words))
        for first in range(0, words[0].type.count, lanes)
    ]
    while len(parts) > 1:
        parts = [shuffle(builder, range(2 * a.type.count), a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _add_pairs(builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    def emit(*registers: ir.Value) -> ir.Value:
        return call_llvm(builder, "x86.avx512bf16.dpbf16ps.512", registers[0].type, *registers)

    words = ir.VectorType(ir.IntType(32), sums.type.count)
    return _by_register(builder, emit, 16, sums, builder.bitcast(a, words), builder.bitcast(b, words))


@intrinsic
def add_pairs(typing: Any, sums: Any, a: Any, b: Any) -> Any:
    """`sums + a0 * b0 + a1 * b1`, where the uint32 lanes of `a` and `b` are pairs."""
    return sums(sums, a, b), lambda context, builder, _, args: _add_pairs(builder, *args)


@intrinsic
def accumulate_products(typing: Any, sums: Any, a: Any, b: Any) -> Any:
    """`sums`, with the products `a * b` spread over its fewer lanes: a step of a dot product that needs no shuffle.

    The factors are float32, or uint16 for bfloat16.
    """
    common = max(a, b, key=lambda vector: vector.order)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        total, *given = args
        factors = [coerce(context, builder, kind, common, v) for kind, v in zip((a, b), given, strict=True)]
        if common.lane == types.uint16:
            return _add_pairs(builder, total, *factors)
        for first in range(0, common.lanes, sums.lanes):
            pieces = [shuffle(builder, range(first, first + sums.lanes), factor) for factor in factors]
            total = call_llvm(builder, f"fmuladd.{suffix(sums.llvm)}", sums.llvm, *pieces, total)
        return total

    return sums(sums, a, b), emit


def dot_step(tokens: int, rows: int, stride: int) -> Callable[..., None]:
    """A function that adds a register's worth of terms to `sums[row * tokens + token]`.

    The tokens are float32 and lie `stride` apart. The weights are any floats, and rows past the `last` repeat it.
    """

    @inline
    def step(sums: Vecs, values: Ptr, weights: Ptr, last: int, start: int, size: int) -> None:
        held = vectors(register(), rows)
        for row in range(rows):
            held[row] = widen(weights, load(seek(weights, min(row, last), 0), start, size, REGISTER_LANES))
        for token in range(tokens):
            v = load(values, token * stride + start, REGISTER_LANES, REGISTER_LANES)
            for row in range(rows):
                sums[row * tokens + token] = muladd(v, held[row], sums[row * tokens + token])
        keep_order()

    return step


def _adding(lanes: int, rows: int) -> Callable[..., None]:
    @unrolled(rows)
    def add(row: int, totals: Ptr, sums: Vecs) -> None:
        store(totals, row * PANEL, lanes, load(totals, row * PANEL, lanes, lanes) + sums[row])

    return add


def _panel_product(lanes: int) -> Callable[..., None]:
    add = _adding(lanes, TILE)
    add_words = by_element(
        float32=lambda words, at, v, sums: muladd(v, words[at], sums),
        uint32=lambda words, at, v, sums: add_pairs(sums, v, splat(words[at], np.uint32, lanes)),
    )

    @unrolled(TILE)
    def step(row: int, sums: Vecs, v: Vec, words: Ptr) -> None:
        sums[row] = add_words(words, row * CHUNK, v, sums[row])
        keep_order()

    @inline
    def multiply(totals: Ptr, panel: Ptr, words: Ptr, size: int) -> None:
        keep_out_of_line()
        sums, k = vectors(splat(0.0, np.float32, lanes), TILE), 0
        for row in range(TILE):
            sums[row] = splat(0.0, np.float32, lanes)
        while k < size:
            step(sums, load(panel, k * PANEL, lanes, lanes), seek(words, 0, k))
            step(sums, load(panel, (k + 1) * PANEL, lanes, lanes), seek(words, 0, k + 1))
            k += 2
        add(cached(totals), sums)

    return multiply


_whole_panel, _half_panel = _panel_product(PANEL), _panel_product(REGISTER_LANES)


@inline
def multiply_panel(totals: Ptr, panel: Ptr, words: Ptr, size: int, tokens: int) -> None:
    """Add the products of a tile and a panel, over an even `size` of words, to `totals`, which are `[TILE, PANEL]`.

    The words are float32, or uint32 for pairs. If the panel has few `tokens`, its second half is left out.
    """
    if tokens > REGISTER_LANES:
        _whole_panel(totals, retype(panel, words), words, size)
    else:
        _half_panel(totals, retype(panel, words), words, size)


@intrinsic
def _add_quads_x86(typing: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    words = VectorType(types.int16, 2 * REGISTER_LANES).llvm
    octets = VectorType(types.int8, 4 * REGISTER_LANES).llvm

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        def add(total: ir.Value, *factors: ir.Value) -> ir.Value:
            if target.INT8_DOTS:
                return call_llvm(builder, f"x86.avx512.vpdpbusd.{32 * REGISTER_LANES}", total.type, total, *factors)
            name = "x86.avx512.pmaddubs.w.512" if REGISTER_LANES == 16 else "x86.avx2.pmadd.ub.sw"
            halves = call_llvm(builder, name, words, *(builder.bitcast(factor, octets) for factor in factors))
            # It never saturates. LLVM would reorder plain additions into a tree, which spills.
            added = call_llvm(builder, f"sadd.sat.{suffix(words)}", words, builder.bitcast(total, words), halves)
            return builder.bitcast(added, total.type)

        return _by_register(builder, add, REGISTER_LANES, *args)

    return sums(sums, unsigned, signed), emit


@intrinsic
def _add_halves_x86(typing: Any, sums: Any) -> Any:
    words = VectorType(types.int16, 2 * REGISTER_LANES).llvm
    name = "x86.avx512.pmaddw.d.512" if REGISTER_LANES == 16 else "x86.avx2.pmadd.wd"

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        def add(total: ir.Value) -> ir.Value:
            return call_llvm(builder, name, total.type, builder.bitcast(total, words), words([1] * words.count))

        return args[0] if target.INT8_DOTS else _by_register(builder, add, REGISTER_LANES, args[0])

    return sums(sums), emit


@inline
def _add_quads_anywhere(sums: Vec, unsigned: Vec, signed: Vec) -> Vec:
    a, b = view(unsigned, np.int16), view(signed, np.int16)
    return view(view(sums, np.int16) + (a & 0xFF) * ((b << 8) >> 8) + (a >> 8) * (b >> 8), np.int32)


# Without int8 dot products, each word keeps two sums of 16 bits until its block ends.
_add_quads = _add_quads_x86 if target.BYTE_PRODUCTS else _add_quads_anywhere
_total = _add_halves_x86 if target.BYTE_PRODUCTS else inline(lambda sums: ((sums << 16) >> 16) + (sums >> 16))
START_MASK = -1 if target.INT8_DOTS else 0xFFFF
"""The bits of an integer that a panel holds, for its sums to start from."""


@unrolled(QUAD_TILE)
def _quad_step(row: int, integers: Vecs, v: Vec, quads: Ptr) -> None:
    integers[row] = _add_quads(integers[row], splat(quads[row * CHUNK], np.int32, PANEL), v)
    keep_order()


@unrolled(QUADS)
def _quad_steps(k: int, integers: Vecs, panel: Ptr, quads: Ptr) -> None:
    _quad_step(integers, load(panel, k * PANEL, PANEL, PANEL), seek(quads, 0, k))


@unrolled(QUAD_TILE)
def _scale_step(row: int, sums: Vecs, integers: Vecs, v: Vec, scales: Ptr) -> None:
    sums[row] = muladd(cast(_total(integers[row]), np.float32), v * scales[row * (CHUNK // QUADS)], sums[row])


_add_quad_sums = _adding(PANEL, QUAD_TILE)


@inline
def multiply_quads(totals: Ptr, panel: Ptr, quads: Ptr, scales: Ptr, blocks: int) -> None:
    """Add `sum(scale * the panel's scale * (start + sum(quads * the panel's quads)))`, over blocks, to `totals`.

    The tile's `quads` are `[QUAD_TILE, CHUNK]`, of bytes from 0 to 127, and it has a float32 scale for each block. The
    panel's bytes are signed. The sum of a block's 32 products' sizes, with the start's, must be below 2^15.
    """
    keep_out_of_line()
    sums, integers = vectors(splat(0.0, np.float32, PANEL), QUAD_TILE), vectors(splat(0, np.int32, PANEL), QUAD_TILE)
    for row in range(QUAD_TILE):
        sums[row] = splat(0.0, np.float32, PANEL)
    block = 0
    while block < blocks:
        words = seek(retype(panel, "int32"), 0, block * QUAD_BLOCK * PANEL)
        for row in range(QUAD_TILE):
            integers[row] = load(words, QUADS * PANEL, PANEL, PANEL)
        _quad_steps(integers, words, seek(retype(quads, "int32"), 0, block * QUADS))
        v = view(load(words, (QUADS + 1) * PANEL, PANEL, PANEL), np.float32)
        _scale_step(sums, integers, v, seek(scales, 0, block))
        block += 1
    _add_quad_sums(cached(totals), sums)
