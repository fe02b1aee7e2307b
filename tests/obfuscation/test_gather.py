import numpy as np
import pytest

from uncann.obfuscation.service import gather


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_tiles_match_indexing_and_write_nothing_else(dtype, monkeypatch):
    monkeypatch.setattr(gather, "_LEAST_ELEMENTS_FOR_TILES", 0)
    monkeypatch.setattr(gather, "_LEAST_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(gather, "_CORES", 6)
    random = np.random.default_rng(0)
    for width in (1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 577, 10000):
        permutation = random.permutation(width)
        permuting = gather.Gather(permutation)
        for rows, threads in ((1, 1), (4, 6), (16, 1), (17, 2), (47, 3), (100, 6)):
            memory = random.integers(np.iinfo(dtype).max, size=(rows + 2, width), dtype=dtype)
            expected = memory.copy()
            expected[1:-1] = expected[1:-1, permutation]
            permuting.prepare(memory[1:-1], threads)()
            assert np.array_equal(memory, expected), (width, rows)
