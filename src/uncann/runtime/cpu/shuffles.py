"""Shuffles that take several instructions, and other ones on each CPU: look-ups, transposition and maxima."""

from typing import Any

import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from uncann.runtime.cpu import target
from uncann.runtime.cpu.vector import VectorType, call_llvm, coerce, shuffle, suffix

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_BYTES = VectorType(types.uint8, 16).llvm


def as_tables(values: torch.Tensor) -> torch.Tensor:
    """Rows of 16 float32 values, which bfloat16 must hold exactly, as the rows of bytes that `look_up` takes."""
    raw = values.contiguous().view(torch.uint8)
    return raw if target.REGISTER_LANES == 16 else torch.cat([raw[:, 2::4], raw[:, 3::4]], 1)


def _load(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, vector: ir.VectorType) -> ir.Value:
    address = builder.gep(builder.extract_value(pointer, 0), [offset])
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)


def _permute_floats(builder: ir.IRBuilder, table: ir.Value, packed: ir.Value) -> ir.Value:
    """`look_up` with AVX-512, which indexes a register of 16 floats by the low four bits of each lane."""
    floats, lanes = VectorType(types.float32, 16).llvm, VectorType(types.uint32, 16).llvm
    values, low = _load(builder, table, _I64(0), floats), builder.zext(packed, lanes)
    indices = (low, builder.lshr(low, lanes([4] * 16)))
    halves = [call_llvm(builder, "x86.avx512.permvar.sf.512", floats, values, index) for index in indices]
    return shuffle(builder, range(32), *halves)


def _index_bytes(builder: ir.IRBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    """`table[indices]`, for 16 bytes and 32 indices."""
    if "+avx2" in target.FEATURES.split(","):
        return call_llvm(builder, "x86.avx2.pshuf.b", indices.type, shuffle(builder, [*range(16)] * 2, table), indices)
    if target.ARM:
        halves = [shuffle(builder, range(first, first + 16), indices) for first in (0, 16)]
        found = [call_llvm(builder, "aarch64.neon.tbl1.v16i8", _BYTES, table, half) for half in halves]
        return shuffle(builder, range(32), *found)
    result = ir.Constant(indices.type, None)
    for lane in map(_I32, range(32)):
        entry = builder.extract_element(table, builder.extract_element(indices, lane))
        result = builder.insert_element(result, entry, lane)
    return result


@intrinsic
def index_bytes(typing: Any, table: Any, indices: Any) -> Any:
    """`table[indices]`, for a vector of 16 bytes and one of 32 indices."""
    return indices(table, indices), lambda context, builder, _, args: _index_bytes(builder, *args)


# Bytes are zipped within each 128-bit half, the first eights and then the second, which is one instruction for each.
_ZIPPED = [[*range(first, first + 8), *range(16 + first, 24 + first)] for first in (0, 8)]
# Byte j holds nibble 2j, and byte 16 + j nibble 2j + 1. Each register of words gives its even ones, then its odd ones.
_BYTE_ORDER = [2 * (byte % 16) + byte // 16 for words in _ZIPPED for byte in (*words[::2], *words[1::2])]


def _shuffle_bytes(builder: ir.IRBuilder, table: ir.Value, packed: ir.Value) -> ir.Value:
    """`look_up` where only bytes can be indexed: look up both bytes of each bfloat16, zip them, and widen."""
    lanes, both = VectorType(types.uint32, 8).llvm, VectorType(types.uint8, 32).llvm
    twice = builder.bitcast(shuffle(builder, [*range(16)] * 2, packed), lanes)
    indices = builder.and_(builder.bitcast(builder.lshr(twice, lanes([0] * 4 + [4] * 4)), both), both([15] * 32))
    low, high = (_index_bytes(builder, _load(builder, table, _I64(first), _BYTES), indices) for first in (0, 16))
    halves = []
    for words in _ZIPPED:
        pairs = builder.bitcast(shuffle(builder, [i for byte in words for i in (byte, 32 + byte)], low, high), lanes)
        evens, odds = builder.shl(pairs, lanes([16] * 8)), builder.and_(pairs, lanes([0xFFFF0000] * 8))
        halves.append(shuffle(builder, range(16), evens, odds))
    return builder.bitcast(shuffle(builder, range(32), *halves), VectorType(types.float32, 32).llvm)


TABLE_BYTES = 64 if target.REGISTER_LANES == 16 else 32


@intrinsic
def look_up(typing: Any, table: Any, packed: Any) -> Any:
    """The values of the 32 nibbles of 16 bytes, low ones first, from a row of `as_tables`."""
    floats = VectorType(types.float32, 32)
    if target.REGISTER_LANES == 16:
        return floats.paired(table, packed), lambda context, builder, _, args: _permute_floats(builder, *args)
    result = VectorType(types.float32, 32, _BYTE_ORDER)
    return result(table, packed), lambda context, builder, _, args: _shuffle_bytes(builder, *args)


_WORDS = VectorType(types.uint16, 32)


def _index_words(builder: ir.IRBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    return call_llvm(builder, "x86.avx512.permvar.hi.512", _WORDS.llvm, table, indices)


@intrinsic
def index_words(typing: Any, table: Any, indices: Any) -> Any:
    """`table[indices & 31]`, for vectors of 32 words. It needs AVX-512."""
    return indices(table, indices), lambda context, builder, _, args: _index_words(builder, *args)


@intrinsic
def look_up_nibble_words(typing: Any, table: Any, packed: Any) -> Any:
    """The 16-bit values of the 32 nibbles of 16 bytes, from a table that has its 16 entries twice. It needs AVX-512.

    The bytes are loaded into each quarter of a register, and quarter j is shifted to show nibble j of each word.
    """
    result = VectorType(types.uint16, 32, [4 * word + quarter for quarter in range(4) for word in range(8)])

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        words = shuffle(builder, [*range(8)] * 4, builder.bitcast(args[1], VectorType(types.uint16, 8).llvm))
        indices = builder.lshr(words, _WORDS.llvm([4 * (lane // 8) for lane in range(32)]))
        return _index_words(builder, _load(builder, args[0], _I64(0), _WORDS.llvm), indices)

    return result(table, packed), emit


@intrinsic
def look_up_words(typing: Any, table: Any, indices: Any) -> Any:
    """`table[indices & 127]`, for 32 indices and entries of 16 bits. It needs AVX-512, which indexes 64 at once."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        parts = [_load(builder, args[0], _I64(first), _WORDS.llvm) for first in range(0, 256, 64)]
        low, high = (
            call_llvm(builder, "x86.avx512.vpermi2var.hi.512", _WORDS.llvm, parts[first], args[1], parts[first + 1])
            for first in (0, 2)
        )
        is_high = builder.icmp_unsigned("!=", builder.and_(args[1], _WORDS.llvm([64] * 32)), _WORDS.llvm(None))
        return builder.select(is_high, high, low)

    return indices(table, indices), emit


def _exchange(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, bit: int) -> list[ir.Value]:
    """Swap the lanes of `a` whose index has this bit with those of `b` that lack it: a round of a transposition."""
    side = a.type.count
    masks = ([side * bool(lane & bit) + (lane & ~bit | own) for lane in range(side)] for own in (0, bit))
    return [shuffle(builder, mask, a, b) for mask in masks]


@intrinsic
def transpose(typing: Any, to: Any, to_stride: Any, source: Any, stride: Any) -> Any:
    """Copy a square of float32, a register wide, with its rows as columns."""
    side = target.REGISTER_LANES
    row = VectorType(types.float32, side).llvm

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        rows = [_load(builder, args[2], builder.mul(args[3], _I64(4 * index)), row) for index in range(side)]
        for bit in (1 << level for level in range(side.bit_length() - 1)):
            for upper in (index for index in range(side) if not index & bit):
                rows[upper], rows[upper | bit] = _exchange(builder, rows[upper], rows[upper | bit], bit)
        for index, value in enumerate(rows):
            address = builder.gep(builder.extract_value(args[0], 0), [builder.mul(args[1], _I64(4 * index))])
            builder.store(value, builder.bitcast(address, row.as_pointer()), align=1)

    return types.none(to, types.int64, source, types.int64), emit


@intrinsic
def sum_rows(typing: Any, rows: Any) -> Any:
    """The sum of each vector of a square array of float32. Like `row_maxima`, it halves the rows in each round."""
    vector = rows.vector

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        def reduce(first: int, bit: int) -> ir.Value:
            if bit == vector.lanes:
                return builder.load(builder.gep(args[0], [_I64(first)]))
            return builder.fadd(*_exchange(builder, reduce(first, 2 * bit), reduce(first + bit, 2 * bit), bit))

        return reduce(0, 1)

    return vector(rows), emit


@intrinsic
def largest_lane(typing: Any, v: Any) -> Any:
    """The maximum of a vector of floats. It may pass over a NaN."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        rest = args[0]
        while (count := rest.type.count) > 1:
            a, b = (shuffle(builder, range(first, first + count // 2), rest) for first in (0, count // 2))
            rest = builder.select(builder.fcmp_ordered(">", b, a), b, a)
        return builder.extract_element(rest, _I32(0))

    return v.lane(v), emit


@intrinsic
def row_maxima(typing: Any, p: Any, mask: Any) -> Any:
    """The largest of `row & mask`, for each row of a contiguous square of 32 by 32 unsigned integers.

    It is a transposition that keeps only the larger half in each round: 31 steps, where 32 reductions would take 160.
    """
    vector = VectorType(p.lane, 32)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        bits = coerce(context, builder, mask, vector, args[1])

        def reduce(first: int, bit: int) -> ir.Value:
            """The reduction of every `bit`th row from `first` on."""
            if bit == 32:
                return builder.and_(_load(builder, args[0], _I64(32 * p.itemsize * first), vector.llvm), bits)
            halves = _exchange(builder, reduce(first, 2 * bit), reduce(first + bit, 2 * bit), bit)
            return call_llvm(builder, f"umax.{suffix(vector.llvm)}", vector.llvm, *halves)

        return reduce(0, 1)

    return vector(p, mask), emit
