"""The npu device in a process of its own: under Ctrl-C, past the host's memory, and with ten times the tensors."""

import ast
import sys

import pytest

from tests.support import run_python
from uncann.ascend import environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

START = "import gc, os, random, resource, signal, time, torch, torch_npu\n"
PATHS = pytest.mark.parametrize("native", ["1", "0"], ids=["fast", "python"])


def result_of(code, native):
    """On the fast path, races are looked for too."""
    variables = environment.variables(None, "cpu", 64) | {"UNCANN_NATIVE": native, "UNCANN_STRICT": native}
    return ast.literal_eval(run_python(START + code, **variables))


INTERRUPTED = """
x, w, rows = torch.ones(8, 64).npu(), torch.ones(64, 64).npu().requires_grad_(), torch.arange(4).npu()
def step():
    (y := (x @ w).relu()).sum().backward()
    x.mul_(1), torch_npu.npu_rms_norm(x, x[0]), x.cpu().npu(), torch.rand(3, device="npu"), x.nonzero()
    x[rows] = 1.0
    return y.sum().item()
step(), gc.collect()
before, start, interrupts = torch.npu.memory_allocated(), time.process_time(), 0
step()
seconds = time.process_time() - start
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + random.random() * seconds)
        step()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        interrupts += 1
    assert x.is_npu and w.is_npu and w.grad.is_npu and torch.is_grad_enabled() and step() == 8 * 64 * 64
gc.collect()
print((interrupts, torch.npu.memory_allocated() - before))
"""


def test_the_fast_path_goes_on_after_an_interrupt_at_any_moment():
    interrupts, leaked = result_of(INTERRUPTED, "1")
    assert interrupts > 30 and leaked == 0


TOO_LARGE = """
x = torch.ones(1 << 15, device="npu:63")
square = x.expand(len(x), -1)  # 4 GiB, once it is written out
torch_npu.npu_rms_norm(x[None], x), x + x  # so that the fast path knows them
calls = [lambda: x.new_ones(1 << 30), lambda: x[:, None] + x, square.contiguous, square.cpu, lambda: x.resize_(1 << 30)]
calls += [lambda: torch.cat([x] * len(x)), lambda: torch_npu.npu_rms_norm(square, x)]
calls += [lambda: x.untyped_storage().resize_(1 << 32)]
used, before, errors = int(open("/proc/self/statm").read().split()[0]), torch.npu.memory_allocated(63), []
resource.setrlimit(resource.RLIMIT_AS, (used * resource.getpagesize() + (1 << 30), -1))
for call in calls:
    try:
        call()
    except torch.OutOfMemoryError as error:
        errors.append(str(error)[:17])
gc.collect()
print((errors, torch.npu.memory_allocated(63) - before, x.sum().item()))
"""


@PATHS
def test_what_the_host_cannot_hold_is_the_vendors_error_and_leaves_no_trace(native):
    assert result_of(TOO_LARGE, native) == (["NPU out of memory"] * 8, 0, 1 << 15)


MANY = """
def seconds(count):
    start, x = time.process_time(), torch.zeros(4, device="npu")
    alive = [x + 1 for _ in range(count)]
    for stream in [torch.npu.Stream() for _ in range(count // 10)]:
        stream.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(stream):
            x += 1
        torch.npu.current_stream().wait_event(stream.record_event())
    assert (torch.stack(alive).sum().item(), x[0].item()) == (4 * count, count // 10)
    del alive
    return time.process_time() - start
print([seconds(count) for count in (100, 2000, 20_000)][1:])
"""


@PATHS
def test_ten_times_the_tensors_streams_and_events(native):
    """A square law would give 100 times."""
    usual, tenfold = result_of(MANY, native)
    assert tenfold < 30 * usual
