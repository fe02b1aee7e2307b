"""The runtime calls. Work is done at once, so a stream is a token. The state is the process's, not each thread's."""

import ctypes
import os
import sys
import threading

from uncann.ascend import settings
from uncann.ascend.aclnn import enums, memory
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.status import Refusal, Status

DEVICES = 8

_INVALID, _RT_INVALID = Status.ACL_ERROR_INVALID_PARAM, Status.ACL_ERROR_RT_PARAM_INVALID

_initialised = threading.Lock()  # held from aclInit to aclFinalize
_devices: set[int] = set()
streams: Handles[None] = Handles("a stream", "destroyed", _INVALID, _RT_INVALID)


def soc_name() -> str:
    return settings.DEVICE_NAMES[settings.chip()]


def init(config: str | None = None) -> None:
    """The file turns on the vendor's dumps and profiling, which there are none of here."""
    soc_name()
    if config and not os.path.isfile(config):
        raise Refusal(_INVALID, f"configPath must be null, empty or a file, got {config!r}")
    if not _initialised.acquire(blocking=False):
        raise Refusal(Status.ACL_ERROR_REPEAT_INITIALIZE, "it must be called once, until aclFinalize, but came again")


def finalize() -> None:
    """Memory and handles outlive it: the vendor's samples free them afterwards."""
    try:
        _initialised.release()
    except RuntimeError:
        raise Refusal(Status.ACL_ERROR_UNINITIALIZE, "aclInit must come first") from None
    _devices.clear()


def _check_id(device: int) -> int:
    if not 0 <= device < DEVICES:
        raise Refusal(Status.ACL_ERROR_RT_INVALID_DEVICEID, f"deviceId must be from 0 to {DEVICES - 1}, got {device}")
    return device


def set_device(device: int) -> None:
    _devices.add(_check_id(device))


def reset_device(device: int) -> None:
    _devices.discard(_check_id(device))


def require_device() -> None:
    if not _devices and "torch_npu" not in sys.modules:  # which sets one
        raise Refusal(Status.ACL_ERROR_RT_CONTEXT_NULL, "aclrtSetDevice must come first")


def create_stream() -> int:
    require_device()
    return streams.add(None)


def destroy_stream(stream: int) -> None:
    streams.get("stream", stream, remove=True)


def check_stream(stream: int | None) -> None:
    """Null is the default stream."""
    npu = sys.modules.get("uncann.ascend.device.streams")
    if stream and not (npu and isinstance(stream, int) and npu.was_made(stream)):
        streams.get("stream", stream)


def malloc(size: int, policy: int) -> int:
    require_device()
    if policy not in range(len(enums.MALLOC_POLICIES)):
        raise Refusal(_INVALID, f"policy must be an aclrtMemMallocPolicy, from 0 to 2, got {policy}")
    return memory.allocate(size, on_host=False)


def malloc_host(size: int) -> int:
    require_device()
    return memory.allocate(size, on_host=True)


def free(pointer: int) -> None:
    memory.free("devPtr", pointer, on_host=False)


def free_host(pointer: int) -> None:
    memory.free("hostPtr", pointer, on_host=True)


def _check_count(count: int, name: str, most: int) -> None:
    if not 0 <= count <= most < 2**63:
        raise Refusal(_INVALID, f"count must be from 0 to {name}, which is {most} and must be below 2^63, got {count}")


def memcpy(dst: int, most: int, src: int, count: int, kind: int) -> None:
    if kind not in range(len(enums.COPY_KINDS)):
        raise Refusal(_INVALID, f"kind must be an aclrtMemcpyKind, from 0 to 4, got {kind}")
    _check_count(count, "destMax", most)
    if count:
        source, _, target = (
            {"HOST": True, "DEVICE": False}.get(side) for side in enums.COPY_KINDS[kind].partition("_TO_")
        )
        held = (
            memory.find(_INVALID, "dst", dst, count, on_host=target),
            memory.find(_INVALID, "src", src, count, on_host=source),
        )
        ctypes.memmove(dst, src, count)
        del held


def memset(pointer: int, most: int, value: int, count: int) -> None:
    _check_count(count, "maxCount", most)
    if count:
        held = memory.find(_INVALID, "devPtr", pointer, count, on_host=None)
        if held is None:
            raise Refusal(
                _INVALID, f"devPtr must point to memory from aclrtMalloc or aclrtMallocHost, got {pointer:#x}"
            )
        ctypes.memset(pointer, value & 0xFF, count)
