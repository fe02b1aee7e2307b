"""`matrix[:] = matrix[:, permutation]`, in place."""

from collections.abc import Callable

import numpy as np

from uncann.obfuscation.derivation import Permutation


class Gather:
    def __init__(self, permutation: Permutation) -> None:
        self._permutation = permutation

    def prepare(self, matrix: np.ndarray, threads: int) -> Callable[[], None]:
        def run() -> None:
            matrix[...] = matrix.take(self._permutation, 1, mode="wrap")

        return run
