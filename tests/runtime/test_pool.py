"""The pool reuses an output's memory only when nothing can see it, and keeps within its bound."""

import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import uncann
from tests.support import run_python
from uncann.runtime import pool

X, GAMMA = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0)), torch.ones(1024)


@pytest.fixture(autouse=True)
def empty(monkeypatch):
    monkeypatch.delenv("UNCANN_POOL_MIB", raising=False)
    uncann.empty_pool()


def norm(x=X):
    return uncann.rms_norm(x, GAMMA).y


def test_a_dropped_output_is_used_again_as_a_new_tensor():
    y = norm().requires_grad_()
    y.note, storage = "mine", weakref.ref(y.untyped_storage())
    del y
    again = norm(-X.view(8, 8, 1024))
    assert again.untyped_storage() is storage() and again.shape == (8, 8, 1024)
    assert not (again.requires_grad or hasattr(again, "note") or again._is_view() or again._version)


def saved_for_backward(y):
    weight = torch.ones_like(y, requires_grad=True)
    loss = (weight * y).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def holding(hold, read):
    return lambda y: (lambda held: lambda: read(held))(hold(y))


HOLDERS = {
    "view": holding(lambda y: y.T, lambda view: view.T),
    "detached": holding(torch.Tensor.detach, lambda y: y),
    "array": holding(torch.Tensor.numpy, torch.from_numpy),
    "capsule": holding(torch.to_dlpack, torch.from_dlpack),
    "storage": holding(torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage).view(X.shape)),
    "lazy clone": holding(torch._lazy_clone, lambda y: y),
    "autograd": saved_for_backward,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_that_anything_can_see_is_not_reused(hold):
    expected = norm().clone()
    read = hold(norm())
    for _ in range(3):
        norm(-X)
    assert torch.equal(read(), expected)


@pytest.mark.parametrize(
    "spoil",
    [
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
        lambda y: y.untyped_storage().resize_(0),
        lambda y: y.resize_(1 << 17),
    ],
)
def test_a_storage_that_was_shared_pinned_or_resized_is_not_reused(spoil):
    spoil(norm())
    storage = (y := norm()).untyped_storage()
    assert storage.nbytes() == X.nbytes and storage.resizable() and not storage.is_shared()
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(X, (1024,), eps=1e-6))


def test_inference_mode_is_that_of_the_call():
    with torch.inference_mode():
        assert norm().is_inference()
    assert not norm().is_inference()
    with torch.inference_mode():
        assert norm().is_inference()


def test_the_bound_holds_and_the_pool_can_be_emptied(monkeypatch):
    monkeypatch.setenv("UNCANN_POOL_MIB", "1")
    rows = random.Random(0).choices(range(32, 400), k=100)
    storages = [weakref.ref(norm(torch.ones(count, 1024)).untyped_storage()) for count in rows]
    alive = {id(storage): storage.nbytes() for storage in (ref() for ref in storages) if storage is not None}
    assert 0 < sum(alive.values()) <= 1 << 20
    kept = norm()
    uncann.empty_pool()
    assert all(ref() is None or ref() is kept.untyped_storage() for ref in storages) and torch.equal(kept, norm())


def test_the_setting(monkeypatch):
    monkeypatch.setenv("UNCANN_POOL_MIB", "0")
    storage = weakref.ref(norm().untyped_storage())
    assert storage() is None
    monkeypatch.setenv("UNCANN_POOL_MIB", "1GB")
    with pytest.raises(ValueError, match=r"UNCANN_POOL_MIB must be a whole number of mebibytes.*'1GB'"):
        norm()


def test_threads_never_share_an_output():
    def work(seed):
        x = X.roll(seed, 0)
        expected = norm(x).clone()
        return all(torch.equal(norm(x), expected) for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_child_starts_with_an_empty_pool_even_if_another_thread_held_it():
    norm()
    with pool._pool.lock:
        if not (child := os.fork()):
            os._exit(int(pool._pool.nbytes > 0 or pool._pool.lock.locked()))
    assert os.waitpid(child, 0)[1] == 0


LOOP = """
import pathlib, random, re, torch, uncann
resident = lambda: int(re.search(r"VmRSS:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) >> 10
x, gamma, sizes = torch.ones(600, 1024, dtype=torch.bfloat16), torch.ones(1024), []
for call, rows in enumerate(random.Random(0).choices(range(1, 600), k=10_000), 1):
    uncann.add_rms_norm_mx_quant(x[:rows], x[:rows], gamma)
    if call % 2000 == 0:
        sizes.append(resident())
print("MiB after each 2000 calls:", sizes)
assert max(sizes) < sizes[0] + 64, sizes  # the heap's holes come and go; the outputs come to 9 GiB
"""


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads /proc")
def test_ten_thousand_calls_of_changing_shapes_do_not_grow():
    print(run_python(LOOP))
