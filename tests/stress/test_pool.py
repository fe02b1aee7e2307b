"""The buffer pool under Ctrl-C, which a notebook or a prompt survives."""

import itertools
import sys

import pytest
import torch

from uncann.runtime import pool
from uncann.runtime.cpu import pages


def interrupted(function, step):
    """Whether Ctrl-C came, as the pool's code was about to run its line of this number."""
    steps = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(steps) == step:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename == pool.__file__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setenv("UNCANN_POOL_MIB", "1")
    yield
    pool.empty_pool()


def test_an_interrupt_at_any_line_leaves_a_pool_that_works():
    makers = [pages.allocator((kibibytes << 10,), torch.uint8) for kibibytes in (300, 400, 500)]  # two fit

    def churn():
        return [make().numel() for make in (*makers, makers[2], *makers)]

    for step in itertools.count():
        pool.empty_pool()
        if not interrupted(churn, step):
            break
        churn()
        kept = [buffer for alike in pool._pool.by_kind.values() for buffer in alike]
        assert set(kept) == set(pool._pool.by_age)
        assert pool._pool.nbytes == sum(buffer.tensor.nbytes for buffer in kept) == 900 << 10
    assert step > 100
