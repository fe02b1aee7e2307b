"""The Triton sweep's programs hand sums to each other, in any order of scheduling and with the fences that takes."""

import inspect
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import uncann
from tests.mhc import oracle
from tests.support import run_python
from uncann.bench.compare import assert_close, assert_same_bits
from uncann.mhc import reference
from uncann.mhc.gpu.sweep import Sweep
from uncann.runtime.gpu.launch import INTERPRETED
from uncann.runtime.gpu.settings import forced

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("kernels", ["triton"], indirect=True)]


def sweeping(sweep):
    return forced(lambda settings, _: sweep if isinstance(settings.candidates[0], Sweep) else settings.candidates[0])


class Scheduler:
    """Stands in for a kernel of one program, and interprets all the real ones, so many at a time and the last first.

    One runs until its next store or atomic. The next is drawn at random, and the first slot is drawn least often.
    """

    def __init__(self, builder, kernel, programs, slots):
        self.__signature__, self.__globals__, self.__name__ = inspect.signature(kernel), kernel.__globals__, "scheduler"
        self.builder, self.kernel, self.waiting = builder, kernel, list(range(programs))
        self.turns = [threading.Semaphore(0) for _ in range(slots)]
        self.weights, self.random, self.switches = [1] + [20] * (slots - 1), random.Random(slots), 0
        self.own = threading.local()

    def hand_over(self):
        if any(self.weights):
            self.random.choices(self.turns, self.weights)[0].release()

    def switch(self):
        self.switches += 1
        assert self.switches < 20_000, "the programs wait for each other"
        self.hand_over()
        self.turns[self.own.slot].acquire()
        self.builder.grid_idx = (self.own.program, 0, 0)

    def fill(self, slot, arguments):
        self.own.slot = slot
        self.turns[slot].acquire()
        try:
            while self.waiting:
                self.own.program = self.waiting.pop()
                self.switch()
                self.kernel(**arguments)
        finally:
            self.weights[slot] = 0
            self.hand_over()

    def __call__(self, **arguments):
        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(self.turns)) as pool:
            for name in ("create_masked_store", "create_atomic_rmw"):
                access = getattr(self.builder, name)
                patch.setattr(self.builder, name, lambda *args, access=access: (self.switch(), access(*args))[1])
            slots = [pool.submit(self.fill, slot, arguments) for slot in range(len(self.turns))]
            self.turns[0].release()
            for slot in slots:
                slot.result()


@pytest.mark.skipif(not INTERPRETED, reason="a GPU has a scheduler of its own")
@pytest.mark.slow
@pytest.mark.parametrize("slots", [pytest.param(2, marks=pytest.mark.ci), 1, 6])
def test_the_order_of_the_programs_changes_no_bit(kernels, slots, monkeypatch):
    from triton.runtime import interpreter

    launch, schedulers = interpreter.GridExecutor.__call__, []

    def interleaved(self, *args, **kwargs):
        if self.fn.__name__ == "_sweep":
            schedulers.append(Scheduler(interpreter.interpreter_builder, self.fn, self.grid[0], slots))
            self.fn, self.grid = schedulers[-1], (1,)
        return launch(self, *args, **kwargs)

    _, *rest = oracle.step_operands((70,), 2, 130)
    x = torch.randn(70, 2, 130).bfloat16()  # new to this process, so that no leftover scratch has the right sums
    with sweeping(Sweep(band=64, resident=1, stages=1, lag=1)):
        with monkeypatch.context() as patch:
            patch.setattr(interpreter.GridExecutor, "__call__", interleaved)
            found = uncann.mhc_step(x, *rest, iters=1)
        assert_same_bits(found, uncann.mhc_step(x, *rest, iters=1))
    assert [scheduler.switches > 50 for scheduler in schedulers] == [True]


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("lag", [0, 1, 4, 100])
def test_a_collapse_may_lag_by_any_number_of_bands(kernels, lag):
    tensors = oracle.pre_operands((200,), 2, 300)
    with sweeping(Sweep(band=64, resident=1, stages=2, lag=lag)):
        h_in, _, _, h_pre = found = uncann.mhc_pre_sinkhorn_mixed(*tensors, None, iters=1)
    assert_close(found, oracle.trace(*oracle.wide(*tensors), iters=1)[:4])
    assert_same_bits(h_in, reference.collapse(tensors[0], h_pre))


@pytest.mark.slow_if_interpreted
@pytest.mark.ci
def test_a_row_too_long_for_the_registers_is_normalised_afterwards(kernels):
    x, h_res, h_out, h_post, *parameters, gamma = tensors = oracle.step_operands((2,), 1, 4100)
    with sweeping(Sweep(band=64, resident=1, stages=2, lag=1)):
        found = uncann.mhc_step(*tensors, iters=1)
        h_in, *coefficients = uncann.mhc_pre_sinkhorn(found.streams, *parameters, iters=1)
    (streams,) = reference.post(x, h_res, h_out, h_post)
    assert_same_bits(found, [streams, uncann.rms_norm(h_in, gamma).y, *coefficients])


# A letter for each kind of instruction that orders memory, or that needs it ordered. The first match counts.
EVENTS = {
    "n": r"LDG\S*\.CONSTANT",  # not coherent
    "A": r"LDG\S*\.STRONG\.GPU",
    "I": r"CCTL\.IVALL",
    "F": r"MEMBAR\.\w+\.GPU",
    "+": r"(ATOMG?|REDG?)\.",
    "|": r"BAR\.SYNC",
    "r": r"LDG(STS)?\.",
    "w": r"STG\.",
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_the_machine_code_has_its_fences(kernels, architecture, tmp_path):
    """No interpreter shows a missing one."""
    code = "import sys; from tests.gpu import offline; offline.main(*sys.argv[1:])"
    run_python(code, architecture, "benchmark", tmp_path, "--only", "mhc_step 8192x4x4096", TRITON_INTERPRET="0")
    (path,) = tmp_path.glob("*._sweep.*.sass")
    words = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([\w.]+)", path.read_text(encoding="utf-8"))
    events = "".join(next((letter for letter, kind in EVENTS.items() if re.match(kind, word)), "") for word in words)
    ticket, post, project, release, acquire = r"\|*\+\|+", r"[rw]+\|+", r"r[r|]*w[w|]*\|", r"FI?\+", r"\|*F?AI\|+"
    gate, collapse = r"r[r|]*w[rw]*\|+", r"r[rw|]*"
    assert re.fullmatch(ticket + post + project + release + acquire + gate + collapse, events), events
