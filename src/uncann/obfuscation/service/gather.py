"""`matrix[:] = matrix[:, permutation]`, in place: by NumPy for a few rows, and by the tile kernel for many."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from uncann.obfuscation.derivation import Permutation

# NumPy takes about 0.1 ms for this many, the cost of a round trip. A service that sees no more never loads LLVM.
_LEAST_ELEMENTS_FOR_TILES = 1 << 16
_LEAST_BYTES_PER_THREAD = 1 << 20  # 0.2 ms of work, against some 0.05 ms to wake a thread

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_pool = ThreadPoolExecutor(_CORES)


def _take(matrix: np.ndarray, permutation: Permutation) -> None:
    matrix[...] = matrix.take(permutation, 1, None, "clip")  # the mode that checks least


class Gather:
    def __init__(self, permutation: Permutation) -> None:
        self._permutation = permutation
        self._offsets: dict[int, np.ndarray] = {}

    def prepare(self, matrix: np.ndarray, threads: int) -> Callable[[], None]:
        """A function that shuffles `matrix`, which is contiguous, and of unsigned integers of 1, 2 or 4 bytes."""
        plain = partial(_take, matrix, self._permutation)
        if matrix.size < _LEAST_ELEMENTS_FOR_TILES:
            return plain
        from uncann.obfuscation.service import tiles

        height = tiles.COLUMN_BYTES // matrix.itemsize
        if not (count := len(matrix) // height) or matrix[0].nbytes < tiles.VECTOR_BYTES:
            return plain
        if (table := self._offsets.get(matrix.itemsize)) is None:
            table = self._offsets[matrix.itemsize] = tiles.offsets(self._permutation, matrix.itemsize)
        threads = max(1, min(threads, _CORES, count, matrix.nbytes // _LEAST_BYTES_PER_THREAD))
        cuts = [count * part // threads * height for part in range(1, threads + 1)]
        *parts, rest = np.split(matrix, cuts)
        first, *others = (tiles.prepare(part, table) for part in parts)

        def run() -> None:
            helpers = [_pool.submit(other) for other in others]
            first()
            _take(rest, self._permutation)
            for helper, other in zip(helpers, others, strict=True):
                if helper.cancel():  # no thread has taken it yet
                    other()
                else:
                    helper.result()

        return run
