"""The format `obf-v1`: every permutation, from a key of 32 bytes.

Stored checkpoints depend on each bit of this, so it is frozen, and uses no library's random generator.
"""

import hashlib
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

FORMAT = "obf-v1"
KEY_BYTES = 32

Permutation: TypeAlias = NDArray[np.int64]


def _stream(key: bytes, label: str, count: int) -> bytes:
    if len(key) != KEY_BYTES:
        raise ValueError(f"key must have {KEY_BYTES} bytes, got {len(key)}")
    return hashlib.shake_256(f"{FORMAT}\0".encode("ascii") + key + label.encode("ascii")).digest(count)


def _levels(n: int, cmd: int) -> list[int]:
    """The sizes of the runs of channels that stay together, largest first. Under cmd 2 they are quantisers' blocks."""
    if cmd not in (1, 2):
        raise ValueError(f"cmd must be 1 or 2, got {cmd!r}")
    return [level for level in ((128, 32, 1) if cmd == 2 else (1,)) if n % level == 0]


def check(key: bytes) -> str:
    """A fingerprint that tells keys apart and gives none away."""
    return _stream(key, "check", 16).hex()


def shuffle(key: bytes, name: str, n: int, cmd: int) -> Permutation:
    """`0..n-1`, sorted by a keyed word for each run that holds it. Ties go to the earlier run."""
    criteria = []
    for level in _levels(n, cmd):
        words = np.frombuffer(_stream(key, f"{name}/{n}/{cmd}/{level}", 8 * (n // level)), "<u8")
        run = np.arange(n) // level
        criteria += [words[run], run]
    return np.lexsort(criteria[::-1]).astype(np.int64, copy=False)  # whose last criterion counts most


def swap(key: bytes, n: int, rank: int, cmd: int, c: float) -> Permutation:
    """The operator's permutation, which is its own inverse. It pairs up the share `c` of the channels."""
    level, parts = _levels(n, cmd)[0], max(1, round(c * 10000))
    count = min(n, max(2, level * -(-parts * n // (10000 * level))))
    chosen = shuffle(key, f"swap/{rank}", n, cmd)[:count]
    permutation = np.arange(n, dtype=np.int64)
    permutation[chosen] = chosen[::-1]
    return permutation


def tokens(key: bytes, size: int, keep: Iterable[int]) -> Permutation:
    """What each id of a vocabulary is encoded as. Those in `keep` stay themselves."""
    table = np.arange(size, dtype=np.int64)
    free = np.delete(table, [token for token in keep if 0 <= token < size])
    table[free] = free[shuffle(key, "token", len(free), 1)]
    return table
