"""`Chain`: kernels' launches, recorded once and then run in one call, as a CUDA graph is on a GPU.

A replay reads and writes the same addresses. The chain keeps the tensors alive that were made while it was recorded;
its owner must see to it that all others are still there. Only launches are recorded, so whatever is called meanwhile
may allocate and take views, but must compute nothing in PyTorch.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock
from torch import Tensor

from uncann.runtime.cpu import entry, target, threads
from uncann.runtime.interrupts import deferring_interrupts

# Each thread calls `function(argument)` for the pairs of a list, up to a null function.
_RUNNER = f"""
target triple = "{target.TRIPLE}"
define void @{entry.SYMBOL}(ptr %first) {{
  start: br label %test
  test: %pair = phi ptr [%first, %start], [%next, %call]
    %function = load ptr, ptr %pair
    %done = icmp eq ptr %function, null
    br i1 %done, label %end, label %call
  call: %second = getelementptr ptr, ptr %pair, i64 1
    %argument = load ptr, ptr %second
    call void %function(ptr %argument)
    %next = getelementptr ptr, ptr %pair, i64 2
    br label %test
  end: ret void
}}
"""


@functools.cache
def _runner() -> Any:
    with global_compiler_lock, deferring_interrupts():
        return entry.link(entry.object_file(llvm.parse_assembly(_RUNNER)))


class Launch(NamedTuple):
    function: Any
    job: bytes
    threads: int
    tensors: tuple[Tensor, ...]


_Stages = list[list[Launch]]
"""The launches of a stage do not depend on each other, so no thread waits between them."""

recordings: dict[int, _Stages] = {}
"""Each thread's open recording. That thread's kernels add their launches to it, and do not run."""


@contextlib.contextmanager
def recording() -> Iterator[_Stages]:
    thread = threading.get_ident()
    outer = recordings.pop(thread, None)
    try:
        yield recordings.setdefault(thread, [])
    finally:
        recordings.pop(thread, None)
        if outer is not None:
            recordings[thread] = outer


def side_by_side(*calls: Callable[[], Any]) -> list[Any]:
    """Record calls of which none reads what another writes. Returns their results."""
    results, branches = [], []
    for call in calls:
        with recording() as stages:
            results.append(call())
        branches.append(stages)
    together = itertools.zip_longest(*branches, fillvalue=[])
    recordings[threading.get_ident()] += [list(itertools.chain(*stages)) for stages in together]
    return results


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


class Chain:
    def __init__(self, stages: _Stages, borrowed: Collection[Tensor]) -> None:
        """Join recorded stages. The `borrowed` tensors, such as weights, are not kept alive."""
        launches, others = [launch for stage in stages for launch in stage], {t.data_ptr() for t in borrowed}
        self._held = [t for launch in launches for t in launch.tensors if t.data_ptr() not in others]
        self._threads = max(launch.threads for launch in launches)
        # A job counts off its parts as it runs, so all start anew from a copy. Each has cache lines of its own.
        jobs = [launch.job.ljust(-(-len(launch.job) // 64) * 64 + 64, b"\0") for launch in launches]
        self._template = b"".join(jobs)
        self._jobs = ctypes.create_string_buffer(len(self._template))
        addresses = itertools.accumulate(map(len, jobs), initial=ctypes.addressof(self._jobs))
        self._steps = [(launch.function, job, launch.threads) for launch, job in zip(launches, addresses, strict=False)]
        pairs, steps = list[int | None](), iter(self._steps)
        for stage in stages if (barrier := threads.barrier()) else ():
            pairs += [_address(barrier), None] if pairs else []
            pairs += [
                word for function, job, _ in itertools.islice(steps, len(stage)) for word in (_address(function), job)
            ]
        self._pairs, self._runner = (ctypes.c_void_p * (len(pairs) + 1))(*pairs), _runner()

    def __call__(self) -> None:
        ctypes.memmove(self._jobs, self._template, len(self._template))
        if self._pairs[0] and threads.barrier():
            threads.run_parallel(self._runner, self._pairs, self._threads)
        else:
            for function, job, count in self._steps:
                threads.run_parallel(function, job, count)
