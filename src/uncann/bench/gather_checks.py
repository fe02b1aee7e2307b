"""The key service's gather against indexing. It runs in this process, on a permutation that is no secret."""

import numpy as np
import torch

from uncann.bench.compare import On
from uncann.obfuscation.service.gather import Gather

# Both are too large to be left to NumPy, and end in part of a tile. The second is enough for two threads.
_SHAPES = [(1101, 64), (531, 4101)]


def _gather(dtype: torch.dtype, on: On) -> None:
    """Check the gather. It moves bits, so only the size of the dtype counts."""
    random, unsigned = np.random.default_rng(0), np.dtype(f"uint{8 * dtype.itemsize}")
    for rows, width in _SHAPES:
        permutation = random.permutation(width)
        matrix = np.frombuffer(random.bytes(rows * width * dtype.itemsize), unsigned).reshape(rows, width).copy()
        expected = matrix[:, permutation]
        Gather(permutation).prepare(matrix, threads=2)()
        if wrong := np.count_nonzero(matrix != expected):
            raise AssertionError(f"{wrong} of {matrix.size} elements are not where the permutation puts them")


CHECKS = {"obfuscation_calculate": _gather}
DTYPES = (torch.int8, torch.bfloat16, torch.float32)
