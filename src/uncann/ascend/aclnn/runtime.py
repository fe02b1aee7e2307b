"""The runtime's start and end, and its calls on memory. A copy is done at once, whatever its stream."""

import ctypes
import os
import threading

from uncann.ascend import settings
from uncann.ascend.aclnn import contexts, memory, races, streams
from uncann.ascend.aclnn.enums import ENUMS
from uncann.ascend.device import capture, ledger
from uncann.ascend.findings import log
from uncann.ascend.status import Refusal, Status

_INVALID = Status.ACL_ERROR_INVALID_PARAM

# By aclrtMemcpyKind, whether the source and the target are on the host. None is either. No copy takes the later kinds.
_SIDES = ((True, True), (True, False), (False, True), (False, False), (None, None), (True, False))

_lock = threading.Lock()
_last_call: list[str | None] = [None]
"""Which of `aclInit` and `aclFinalize` succeeded last."""


def soc_name() -> str:
    return settings.DEVICE_NAMES[settings.chip()]


def run_mode() -> int:
    return ENUMS["aclrtRunMode"]["ACL_HOST"]


def _alternate(call: str, other: str, status: Status) -> None:
    with _lock:
        if _last_call[0] == call:
            raise Refusal(status, f"it must be called once, until {other}, but came again")
        _last_call[0] = call


def check_config(config: str | None) -> None:
    """Check the file that `aclInit` is given. It turns on the vendor's dumps and profiling, which uncann lacks."""
    soc_name()
    if config and not os.path.isfile(config):
        raise Refusal(_INVALID, f"configPath must be null, empty or a file, got {config!r}")


def init(config: str | None = None) -> None:
    check_config(config)
    _alternate("aclInit", "aclFinalize", Status.ACL_ERROR_REPEAT_INITIALIZE)


def finalize() -> None:
    """`aclFinalize`. Memory and handles outlive it, because the vendor's samples free them afterwards."""
    _alternate("aclFinalize", "aclInit", Status.ACL_ERROR_REPEAT_FINALIZE)
    contexts.leave_all()
    log.show()  # a C program never finalises its Python


def malloc(size: int, policy: int) -> int:
    """`aclrtMalloc`. The policy only chooses among kinds of pages, and the vendor's runtime takes any value."""
    contexts.require()
    return memory.allocate(size, on_host=False)


def malloc_host(size: int) -> int:
    contexts.require()
    return memory.allocate(size, on_host=True)


def free(pointer: int) -> None:
    memory.free("devPtr", pointer, on_host=False)
    races.forget(pointer)


def free_host(pointer: int) -> None:
    memory.free("hostPtr", pointer, on_host=True)


def memory_info(attribute: int) -> tuple[int, int]:
    """The free and the total bytes. Every kind is the host's memory, less `aclrtMalloc`'s and the device's tensors."""
    if attribute not in (kinds := ENUMS["aclrtMemAttr"].values()):
        message = f"attr must be an aclrtMemAttr, from 0 to {max(kinds)}, got {attribute}"
        raise Refusal(Status.ACL_ERROR_RT_INVALID_MEMORY_TYPE, message)
    used = ledger.tally(contexts.current_device()).current
    used += sum(allocation.size for allocation in list(memory.live.values()) if not allocation.on_host)
    return max(ledger.capacity() - used, 0), ledger.capacity()


def _check_count(count: int, name: str, most: int) -> None:
    if not 0 <= count <= most < 2**63:
        raise Refusal(_INVALID, f"count must be from 0 to {name}, which is {most} and must be below 2^63, got {count}")


def _check_runs_now(name: str) -> None:
    """Refuse a call that a graph would capture: the graph could not keep the program's own memory alive."""
    if capture.current():
        raise Refusal(Status.ACL_ERROR_RT_FEATURE_NOT_SUPPORT, f"uncann's NPUGraph captures operators, but not {name}")
    if recorder := capture.recorder():
        recorder.wait(name)


def memcpy(dst: int, most: int, src: int, count: int, kind: int, stream: int | None = None) -> None:
    if not count:
        return
    if kind not in range(len(_SIDES)):
        raise Refusal(_INVALID, f"kind must be an aclrtMemcpyKind from 0 to {len(_SIDES) - 1}, got {kind}")
    _check_count(count, "destMax", most)
    streams.check(stream or 0)
    _check_runs_now("aclrtMemcpy")
    source, target = _SIDES[kind]
    held = (
        memory.find(_INVALID, "dst", dst, count, on_host=target),
        memory.find(_INVALID, "src", src, count, on_host=source),
    )
    races.copying(*held, src, count, stream)
    ctypes.memmove(dst, src, count)
    del held


def memset(pointer: int, most: int, value: int, count: int, stream: int = 0) -> None:
    if not count:
        return
    _check_count(count, "maxCount", most)
    streams.check(stream)
    _check_runs_now("aclrtMemset")
    held = memory.find(_INVALID, "devPtr", pointer, count, on_host=None)
    if held is None:
        raise Refusal(_INVALID, f"devPtr must point to memory from aclrtMalloc or aclrtMallocHost, got {pointer:#x}")
    ctypes.memset(pointer, value & 0xFF, count)
