"""The functions of `torch.npu` that depend on the backing, for the CPU. For CUDA they are those of `torch.cuda`."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.device import graphs, memory, state
from uncann.ascend.device.distributed import work
from uncann.ascend.device.graphs import NPUGraph, graph
from uncann.ascend.device.streams import Event, Stream, current_stream, default_stream, set_stream, stream

__all__ = [
    "Event",
    "NPUGraph",
    "Stream",
    "_is_in_bad_fork",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "empty_cache",
    "get_rng_state",
    "get_rng_state_all",
    "graph",
    "graph_pool_handle",
    "initial_seed",
    "is_current_stream_capturing",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]


def current_device() -> int:
    return state.current()


def set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):
        state.select(state.index_of(device))


class device:
    """A context in which this device is current. None and a negative index change nothing."""

    def __init__(self, device: Any) -> None:
        self._device, self._before = device, list[int]()

    def __enter__(self) -> None:
        before = state.current()
        set_device(self._device)
        self._before.append(before)

    def __exit__(self, *error: Any) -> None:
        state.select(self._before.pop())


def synchronize(device: Any = None) -> None:
    """All work is done by the time a call returns, but for that between processes."""
    state.index_of(device)
    if graphs.capturing:
        graphs.refuse_to_wait("synchronize")
    work.wait_for_writes()


def _is_in_bad_fork() -> bool:
    return False


def graph_pool_handle() -> tuple[int, int]:
    return NPUGraph().pool()


def is_current_stream_capturing() -> bool:
    return bool(graphs.capturing)


def empty_cache() -> None:
    """Nothing is cached."""


def memory_allocated(device: Any = None) -> int:
    return memory.allocated[state.index_of(device)]


def max_memory_allocated(device: Any = None) -> int:
    return memory.peak[state.index_of(device)]


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device: Any = None) -> None:
    memory.peak[state.index_of(device)] = memory_allocated(device)


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Any = None) -> None:
    """`memory_stats` has no running totals."""
    state.index_of(device)


def memory_stats(device: Any = None) -> dict[str, int]:
    figures = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    kinds = ("allocated_bytes", "reserved_bytes", "active_bytes")
    return {f"{kind}.all.{moment}": figure for kind in kinds for moment, figure in figures.items()}


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """Each device has the host's memory, less its own tensors."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(total - memory_allocated(device), 0), total


# Every device draws from the CPU's generator, so a seeded program draws what it would on the CPU.


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def seed() -> None:
    torch.default_generator.seed()


manual_seed_all, seed_all, initial_seed = manual_seed, seed, torch.initial_seed


def get_rng_state(device: Any = None) -> Tensor:
    state.index_of(device)
    return torch.get_rng_state()


def set_rng_state(new_state: Tensor, device: Any = None) -> None:
    state.index_of(device)
    torch.set_rng_state(new_state.cpu())


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(state.count)]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, new_state in enumerate(new_states):
        set_rng_state(new_state, index)
