"""The functions of `torch.npu` that depend on what backs the device, for the CPU.

For CUDA they are those of `torch.cuda`.
"""

from typing import Any

from uncann.ascend.device import generators, graph_updates, graphed, graphs, ordering, state, statistics, streams

__all__ = ["_is_in_bad_fork", "current_device", "device", "set_device", "synchronize"]


def current_device() -> int:
    state.start()
    return state.current()


def set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):
        state.select(state.index_of(device))
        state.start()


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
    state.start()
    ordering.synchronize_device(state.index_of(device))


def host_empty_cache() -> None:
    """Do nothing: no pinned memory is cached."""


def _is_in_bad_fork() -> bool:
    return False


MEMBERS: dict[str, Any] = {name: globals()[name] for name in __all__}
MEMBERS |= {
    name: getattr(part, name) for part in (generators, graphed, graphs, statistics, streams) for name in part.__all__
}
"""All that `torch.npu` takes from here, and that `torch.cuda` has too."""

ONLY_EMULATED: dict[str, Any] = {name: getattr(graph_updates, name) for name in graph_updates.__all__}
ONLY_EMULATED |= {name: getattr(graphs, name) for name in ("super_kernel_scope_begin", "super_kernel_scope_end")}
ONLY_EMULATED |= {
    name: getattr(streams, name)
    for name in ("ExternalEvent", "SyncLaunchStream", "_launch_host_func", "_subscribe_report")
}
ONLY_EMULATED |= {"_unsubscribe_report": streams._subscribe_report, "host_empty_cache": host_empty_cache}
"""What `torch.npu` has only on uncann's own device."""
