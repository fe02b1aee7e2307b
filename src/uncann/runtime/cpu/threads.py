"""Runs machine code on several threads: PyTorch's own where it uses OpenMP, so that no second pool competes with it."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch  # noqa: F401  (loads the OpenMP runtime, with its symbols global)

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
"""A kernel's entry point. It takes parts of a job until none is left, so any number of threads may call it."""


@functools.cache
def _openmp() -> Callable[..., None] | None:
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None
    if parallel is not None:
        parallel.argtypes, parallel.restype = (Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


@functools.cache
def _openmp_barrier() -> Any:
    return _openmp() and getattr(ctypes.CDLL(None), "GOMP_barrier", None)


def barrier() -> Any:
    """A C function at which the threads of `run_parallel` wait for each other, or None where they cannot."""
    return None if _forked else _openmp_barrier()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="uncann")


def run_parallel(entry: Any, job: Any, threads: int) -> None:
    """Call `entry(job)` on up to `threads` threads, this one among them, and wait for all of them."""
    if not _forked and (parallel := _openmp()):
        parallel(entry, job, threads, 0)
        return
    helpers = [_pool().submit(entry, job) for _ in range(threads - 1)]
    try:
        entry(job)
    finally:
        for helper in helpers:  # they write to tensors that the caller may free
            if not helper.cancel():
                helper.result()


def _after_fork() -> None:
    """Stop using OpenMP in a child, which inherits no threads, and would wait for its parent's for ever."""
    global _forked
    _forked = True
    _pool.cache_clear()


def _began_as_a_fork() -> bool:
    """Whether this module is being imported after a fork. Linux tells, by PF_FORKNOEXEC among the process's flags."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()  # those after the program's name
    except OSError:
        return False
    return bool(int(fields[6]) & 0x40)


_forked = _began_as_a_fork()
if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)
