"""The frozen format, against its vectors and against its definition in plain Python."""

import hashlib
import math
from fractions import Fraction

import numpy as np
import pytest

from tests.obfuscation.stores import MODEL_KEY as KEY
from uncann.obfuscation import derivation


def test_the_vectors():
    assert derivation.check(KEY) == "11c8a4fcf48404fadf5d127a654763b3"
    assert derivation.shuffle(KEY, "outer", 8, 1).tolist() == [2, 7, 0, 4, 1, 5, 6, 3]
    assert derivation.swap(KEY, 8, 0, 1, 1.0).tolist() == [3, 4, 5, 0, 1, 2, 7, 6]
    assert derivation.swap(KEY, 8, 1, 1, 0.5).tolist() == [0, 4, 5, 3, 1, 2, 6, 7]
    assert derivation.swap(KEY, 256, 0, 2, 1.0)[:4].tolist() == [160, 161, 170, 162]
    assert derivation.tokens(KEY, 8, {0, 1}).tolist() == [0, 1, 6, 3, 5, 4, 7, 2]


def plain_swap(n, rank, cmd, c):
    levels = [g for g in ([128, 32, 1] if cmd == 2 else [1]) if n % g == 0]
    streams = {g: hashlib.shake_256(b"obf-v1\0" + KEY + f"swap/{rank}/{n}/{cmd}/{g}".encode()) for g in levels}
    words = {g: stream.digest(8 * n // g) for g, stream in streams.items()}

    def criteria(i):
        return [(int.from_bytes(words[g][i // g * 8 : i // g * 8 + 8], "little"), i // g) for g in levels]

    order, g = sorted(range(n), key=criteria), levels[0]
    k = min(n, max(2, g * math.ceil(Fraction(max(1, round(c * 10000)) * n, 10000 * g))))
    partners = dict(zip(order[:k], reversed(order[:k]), strict=True))
    return [partners.get(i, i) for i in range(n)]


@pytest.mark.parametrize("n", [1, 2, 7, 96, 384, 576])
@pytest.mark.parametrize("cmd", [1, 2])
def test_swap_is_its_definition_and_its_own_inverse(n, cmd):
    for rank, c in enumerate([1e-9, 0.1, 0.3333, 0.5, 1.0]):
        p = derivation.swap(KEY, n, rank, cmd, c)
        assert p.dtype == np.int64 and p.tolist() == plain_swap(n, rank, cmd, c)
        assert p[p].tolist() == list(range(n))


@pytest.mark.parametrize("block", [32, 128])
def test_cmd_2_keeps_blocks_whole(block):
    for p in (derivation.shuffle(KEY, "outer", 1024, 2), derivation.swap(KEY, 1024, 3, 2, 0.4)):
        homes = p.reshape(-1, block) // block
        assert (homes == homes[:, :1]).all() and (homes[:, 0] != np.arange(len(homes))).any()


def test_kept_tokens_stay_and_those_outside_the_vocabulary_do_not_count():
    table = derivation.tokens(KEY, 100, [3, 99, 3, -1, 100])
    assert table[[3, 99]].tolist() == [3, 99] and sorted(table) == list(range(100))
    assert table.tolist() == derivation.tokens(KEY, 100, {3, 99}).tolist()
    assert derivation.tokens(KEY, 2, [0, 1]).tolist() == [0, 1]
