"""The gather for many rows, as machine code for this host.

Every row takes the same permutation, so a tile of rows is transposed until each column is 16 adjacent bytes. One load
then moves a whole column, 8 bfloat16 values, where a plain gather moves one value; and transposing back gives the rows.

This uses LLVM directly: uncann's other kernels stand on torch, and Numba would triple the service's start-up time.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np
from llvmlite import binding, ir

from uncann.obfuscation.derivation import Permutation

COLUMN_BYTES = 16  # the span within which x86's unpack and Arm's zip instructions work
VECTOR_BYTES = 64
_LANES = VECTOR_BYTES // COLUMN_BYTES

_BYTE, _OFFSET, _SIZE = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_compiling = threading.Lock()


def offsets(permutation: Permutation, itemsize: int) -> np.ndarray:
    """For each column that the kernel writes, in its order, where the source column lies in the transposed tile."""
    width, height, block = len(permutation), COLUMN_BYTES // itemsize, VECTOR_BYTES // itemsize
    starts = np.minimum(np.arange(0, width, block), width - block)  # the last block overlaps the one before
    # Lane l of a block's vector i holds its column l * height + i.
    order = (starts[:, None, None] + np.arange(height)[:, None] + np.arange(_LANES) * height).ravel()
    place = np.empty(width, np.uint32)
    place[order] = np.arange(len(order)) * COLUMN_BYTES
    return place[permutation[order]]


@contextlib.contextmanager
def _loop(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """Emit a loop of `count` rounds, at least 1, and give its counter."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(_SIZE)
    yield index
    following = builder.add(index, _SIZE(1))
    index.add_incoming(_SIZE(0), before)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    builder.position_at_end(after)


def _module(itemsize: int) -> ir.Module:
    height, block = COLUMN_BYTES // itemsize, VECTOR_BYTES // itemsize
    vector, column = (ir.VectorType(ir.IntType(8 * itemsize), count) for count in (block, height))
    module, pointer = ir.Module(), ir.PointerType()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, _SIZE, _SIZE, pointer, pointer]), "gather")
    matrix, tiles, row_bytes, table, scratch = function.args
    builder = ir.IRBuilder(function.append_basic_block())

    def at(base: ir.Value, index: ir.Value | int, stride: ir.Value | int = 1) -> ir.Value:
        factors = (_SIZE(factor) if isinstance(factor, int) else factor for factor in (index, stride))
        return builder.gep(base, [builder.mul(*factors)], source_etype=_BYTE)

    def shuffle(a: ir.Value, b: ir.Value, picks: list[int]) -> ir.Value:
        return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_OFFSET, len(picks)), picks))

    def joined(parts: list[ir.Value]) -> ir.Value:
        if len(parts) == 1:
            return parts[0]
        low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
        return shuffle(low, high, list(range(len(parts) * height)))

    def transposed(vectors: list[ir.Value]) -> list[ir.Value]:
        """Transpose the vectors within each lane.

        A round of interleaving rotates the bits of (vector, element) by one place.
        """
        half = height // 2
        low = [lane + i // 2 + i % 2 * block for lane in range(0, block, height) for i in range(height)]
        for _ in range(height.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [shuffle(a, b, [pick + skip for pick in low]) for a, b in pairs for skip in (0, half)]
        return vectors

    def rows_of(tile: ir.Value, index: ir.Value) -> list[ir.Value]:
        start, last = builder.mul(index, _SIZE(VECTOR_BYTES)), builder.sub(row_bytes, _SIZE(VECTOR_BYTES))
        first = at(tile, builder.select(builder.icmp_signed("<", start, last), start, last))
        return [at(first, row, row_bytes) for row in range(height)]

    blocks = builder.udiv(builder.add(row_bytes, _SIZE(VECTOR_BYTES - 1)), _SIZE(VECTOR_BYTES))
    prefetch = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, *[_OFFSET] * 3]), "llvm.prefetch.p0")
    with _loop(builder, tiles) as number:
        tile = at(matrix, number, builder.mul(row_bytes, _SIZE(height)))
        with _loop(builder, blocks) as index:
            rows = [builder.load(row, typ=vector, align=1) for row in rows_of(tile, index)]
            for i, columns in enumerate(transposed(rows)):
                builder.store(columns, at(at(scratch, index, height * VECTOR_BYTES), i, VECTOR_BYTES), align=1)
        with _loop(builder, blocks) as index:
            sources = []
            for i in range(block):
                offset = builder.load(at(at(table, index, 4 * block), i, 4), typ=_OFFSET, align=4)
                sources.append(builder.load(at(scratch, builder.zext(offset, _SIZE)), typ=column, align=1))
            gathered = [joined(sources[i : i + _LANES]) for i in range(0, block, _LANES)]
            for row, values in zip(rows_of(tile, index), transposed(gathered), strict=True):
                builder.store(values, row, align=1)
                # This pass reads only the cache, so the next tile arrives meanwhile: (to read, into L2, as data).
                builder.call(prefetch, [at(row, height, row_bytes), _OFFSET(0), _OFFSET(2), _OFFSET(1)])
    builder.ret_void()
    return module


@functools.cache
def _compiled(itemsize: int) -> tuple[binding.ExecutionEngine, Callable[..., None]]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    host = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(**host, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_module(itemsize))), machine)
    engine.finalize_object()
    return engine, ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(engine.get_function_address("gather"))


def prepare(matrix: np.ndarray, table: np.ndarray) -> Callable[[], None]:
    """A function that shuffles a contiguous matrix of one or more whole tiles, at least a vector wide.

    It releases the GIL.
    """
    with _compiling:
        _, kernel = _compiled(matrix.itemsize)
    tiles, row_bytes = len(matrix) * matrix.itemsize // COLUMN_BYTES, matrix[0].nbytes

    def run() -> None:
        scratch = np.empty(len(table) * COLUMN_BYTES + VECTOR_BYTES, np.uint8)
        address = scratch.ctypes.data
        kernel(matrix.ctypes.data, tiles, row_bytes, table.ctypes.data, address + -address % VECTOR_BYTES)

    return run
