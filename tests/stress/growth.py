"""Measures time and memory, in a fresh process: in pytest's, a leak could hide in memory that other tests freed."""

import contextlib
import ctypes
import gc
import io
import re
import time
from pathlib import Path

import torch

from tests.stress.subjects import SUBJECTS, Size, gradients
from uncann import mx_quantize, rms_norm


def _status(field):
    return int(re.search(rf"{field}:(.*)kB", Path("/proc/self/status").read_text())[1]) << 10


def cost(call):
    """The least CPU time of three calls, which a busy machine hardly changes, and the peak of memory that one adds."""
    seconds = []
    for _ in range(3):
        ctypes.CDLL(None).malloc_trim(0)  # or a small call could reuse resident pages, and seem to need none
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh
        before, start = _status("VmRSS"), time.process_time()
        call()
        seconds.append(time.process_time() - start)
    return min(seconds), _status("VmHWM") - before


def operator_costs():
    """For each operator and each way to grow: the cost at the usual size, and at ten times it."""

    def at(subject, tokens, width):
        function, tensors = subject.at(Size((tokens,), width))
        return cost(lambda: (function(*tensors), gradients(function, tensors)))

    costs = {}
    for subject in SUBJECTS:
        usual = at(subject, 256, 2048)
        costs[f"{subject}, tokens"] = usual, at(subject, 2560, 2048)
        costs[f"{subject}, width"] = usual, at(subject, 256, 20480)
    return costs


def command_cost(*args):
    from uncann.cli import main

    def call():
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(list(args)) == 0

    return cost(call)


def _every_operator():
    calls = [subject.at(Size((2,), 64)) for subject in SUBJECTS]
    return [lambda f=function, t=tensors: f(*t) for function, tensors in calls]


def _training():
    """Forward and backward in turn."""
    x, results = torch.ones(2, 64, dtype=torch.bfloat16, requires_grad=True), []
    gamma, upstream = x.detach()[0], x.detach()
    return [lambda: results.append(rms_norm(x, gamma).y), lambda: results.pop().backward(upstream)]


def _new_layouts():
    """Each call is prepared anew, and some are refused."""
    x, strides = torch.ones(1 << 18, dtype=torch.bfloat16), iter(range(64, 1 << 18))

    def refused():
        with contextlib.suppress(ValueError):
            rms_norm(x[:64], x[:32])

    return [lambda: mx_quantize(x.as_strided((2, 64), (next(strides), 1))), refused]


def _obfuscation():
    from uncann.obfuscation import Obfuscator

    shuffle, x = Obfuscator(64), torch.ones(2, 64)
    return [lambda: shuffle(x)]


def _on_npu():
    import torch_npu

    x = torch.ones(2, 64, dtype=torch.bfloat16).npu()
    return [lambda: torch_npu.npu_rms_norm(x, x[0]), lambda: torch_npu.npu_dynamic_mx_quant(x), lambda: (x + x).cpu()]


LOOPS = {make.__name__[1:]: make for make in (_every_operator, _training, _new_layouts, _obfuscation, _on_npu)}


def leak(loop):
    """The bytes that a hundred thousand calls add, after ten thousand have filled the caches."""
    calls, resident = LOOPS[loop](), []
    for count in (10_000, 100_000):
        for index in range(count):
            calls[index % len(calls)]()
        gc.collect()
        resident.append(_status("VmRSS"))
    return resident[1] - resident[0]
