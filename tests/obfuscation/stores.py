"""A key store with known keys, and the permutations that follow from them."""

import shutil
from pathlib import Path

import pytest
import torch

from uncann.obfuscation import derivation

MODEL_ID, MODEL_KEY = 7, bytes(range(32))
DATA_ID, DATA_KEY = 2**31 - 1, bytes(range(255, 223, -1))


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """The files that the first release wrote. Git does not keep their modes."""
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / "keys-v1", tmp_path / "keys")
    for path in (folder, *folder.iterdir()):
        path.chmod(0o700 if path.is_dir() else 0o600)
    monkeypatch.setenv("UNCANN_KEY_DIR", str(folder))
    monkeypatch.delenv("UNCANN_KEY_SOCKET", raising=False)
    return folder


def swapped(x, rank=0, cmd=1, c=1.0):
    return x[..., torch.from_numpy(derivation.swap(MODEL_KEY, x.shape[-1], rank, cmd, c))]


def random_bits(*shape, dtype=torch.bfloat16):
    """With every kind of NaN among them."""
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def same_bits(a, b):
    pair = (t.detach().cpu().contiguous().view(torch.uint8) for t in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*pair)
