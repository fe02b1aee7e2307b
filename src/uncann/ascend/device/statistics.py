"""`torch.npu.memory`. Nothing is cached, so memory is reserved, active and allocated all at once."""

from collections import OrderedDict
from typing import Any

from uncann.ascend.device import ledger, state
from uncann.ascend.device.races import clocks

__all__ = [
    "empty_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "ipc_collect",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]

_KINDS = dict.fromkeys(("allocation", "segment", "active"), ledger.COUNT)
_KINDS |= dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes"), ledger.ROUNDED)
_KINDS |= {"requested_bytes": ledger.REQUESTED}
_MOMENTS = ("current", "peak", "allocated", "freed")

_since: dict[tuple[int, int, int], ledger.Tally] = {}
"""The tallies when the running totals were last reset."""


def empty_cache() -> None:
    """Free nothing, since nothing is cached. The vendor synchronises the device first, which can end a race."""
    if clocks.on:
        clocks.synchronize_device()


def ipc_collect() -> None:
    """Do nothing: memory that is shared with another process is freed when neither has it."""


def get_allocator_backend() -> str:
    return "native"


def memory_allocated(device: Any = None) -> int:
    return ledger.tally(state.index_of(device)).current


def max_memory_allocated(device: Any = None) -> int:
    return ledger.tally(state.index_of(device)).peak


def reset_peak_memory_stats(device: Any = None) -> None:
    ledger.reset_peaks(state.index_of(device))


memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Any = None) -> None:
    index = state.index_of(device)
    _since.update({(index, pool, kind): ledger.tally(index, pool, kind) for pool in range(3) for kind in range(3)})
    del ledger.refusals[index]


def _moments(index: int, pool: int, kind: int) -> dict[str, int]:
    now, then = ledger.tally(index, pool, kind), _since.get((index, pool, kind), ledger.Tally(0, 0, 0))
    return dict(
        zip(_MOMENTS, (now.current, now.peak, now.allocated - then.allocated, now.freed - then.freed), strict=True)
    )


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    index = state.index_of(device)
    stats: dict[str, Any] = {
        name: {pool: _moments(index, place, kind) for place, pool in enumerate(ledger.POOLS)}
        for name, kind in _KINDS.items()
    }
    for name in ("inactive_split", "inactive_split_bytes"):
        stats[name] = {pool: dict.fromkeys(_MOMENTS, 0) for pool in ledger.POOLS}
    stats |= {name: dict.fromkeys(_MOMENTS, 0) for name in ("oversize_allocations", "oversize_segments")}
    stats |= dict.fromkeys(("num_alloc_retries", "num_sync_all_streams", "num_oom_rejections"), 0)
    segments = stats["segment"]["all"]
    stats |= {"num_device_alloc": segments["allocated"], "num_device_free": segments["freed"]}
    return stats | {"num_ooms": ledger.refusals[index], "max_split_size": -1}


def _flattened(stats: dict[str, Any], prefix: str = "") -> dict[str, int]:
    found: dict[str, int] = {}
    for name, value in stats.items():
        found |= _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return found


def memory_stats(device: Any = None) -> OrderedDict[str, int]:
    return OrderedDict(sorted(_flattened(memory_stats_as_nested_dict(device)).items()))


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    stats = memory_stats_as_nested_dict(device)
    rows = [["", *_MOMENTS]]
    for title, name, show in (
        ("Allocated memory", "allocated_bytes", ledger.in_words),
        ("Allocations", "allocation", str),
    ):
        for pool in ledger.POOLS[: 1 if abbreviated else None]:
            label = title if pool == "all" else f"  {pool.replace('_', ' ')}"
            rows.append([label, *map(show, stats[name][pool].values())])
    heading = f"Memory of npu:{state.index_of(device)}. Allocations refused: {stats['num_ooms']}"
    return "\n".join([heading, *(f"{row[0]:<18}" + "".join(f"{cell:>14}" for cell in row[1:]) for row in rows), ""])


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The free and the total bytes. Other processes' tensors are not counted."""
    state.start()
    return max(ledger.capacity() - memory_allocated(device), 0), ledger.capacity()


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"fraction must be a float, got {type(fraction).__name__}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction must be from 0 to 1, got {fraction}")
    ledger.set_fraction(state.index_of(device), fraction)


def get_per_process_memory_fraction(device: Any = None) -> float:
    return ledger.fractions.get(state.index_of(device), 1.0)
