"""What the chip, and the software around it, say about themselves."""

import dataclasses
import os
import re
import uuid
import warnings
from typing import Any

import torch

from uncann.ascend import settings
from uncann.ascend.device import state

_SOC_VERSIONS = {settings.ASCEND_950: 260, settings.ASCEND_910B: 223}
CORES_AND_CACHE = {settings.ASCEND_950: (32, 64, 128 << 20), settings.ASCEND_910B: (20, 40, 192 << 20)}
_PACKAGES = """
    CANN RUNTIME COMPILER HCCL TOOLKIT OPP OPP_KERNEL
    hccl opbase ops_math ops_nn ops_transformer pyACL runtime
"""


def vector_cores(chip: str) -> int:
    return CORES_AND_CACHE[chip][1]


@dataclasses.dataclass
class Uuid:
    bytes: list[int]

    def __str__(self) -> str:
        return str(uuid.UUID(bytes=bytes(self.bytes)))

    __repr__ = __str__


@dataclasses.dataclass
class _NPUDeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int
    uuid: Uuid
    multi_processor_count: int
    # The vendor has these for programs that were written for CUDA.
    major = minor = is_multi_gpu_board = is_integrated = gcnArchName = None
    max_threads_per_multi_processor = warp_size = regs_per_multiprocessor = None


def get_device_name(device_name: Any = None, *, device: Any = None) -> str:
    """The chip's name. The vendor's keyword is `device_name`, and CUDA's is `device`."""
    if device is None and device_name is None:  # the vendor then asks for the current one
        state.start()
    state.index_of(device if device_name is None else device_name)
    return settings.DEVICE_NAMES[settings.chip()]


def get_device_properties(device_name: Any = None, *, device: Any = None) -> _NPUDeviceProperties:
    device = device if device_name is None else device_name
    index = state.index_of(device)
    total = torch.npu.mem_get_info(None if device is None else index)[1]  # type: ignore[attr-defined]
    cubes, vectors, cache = CORES_AND_CACHE[settings.chip()]
    # Processes that number a device differently find each other by this.
    identity = uuid.uuid5(uuid.NAMESPACE_DNS, f"npu{state.ids[index]}.{os.uname().nodename}")
    return _NPUDeviceProperties(get_device_name(), total, cubes, vectors, cache, Uuid(list(identity.bytes)), vectors)


def get_device_capability(device: Any = None) -> tuple[int, int] | None:
    text = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "")
    if pair := re.fullmatch(r"([0-9]+)\.([0-9]+)", text):
        return int(pair[1]), int(pair[2])
    wanted = f"TORCH_NPU_DEVICE_CAPABILITY must be a pair such as 8.0 for it to give one, got {text!r}"
    warnings.warn(f"an NPU has no compute capability, so get_device_capability gives None. {wanted}", stacklevel=2)
    return None


def get_soc_version() -> int:
    return _SOC_VERSIONS[settings.chip()]


def can_device_access_peer(device_id: Any, peer_device_id: Any) -> bool:
    return state.index_of(device_id) != state.index_of(peer_device_id)


def get_cann_version(module: str = "CANN") -> str:
    """The version of one of CANN's packages.

    It is empty for one that uncann does not stand in for, such as "DRIVER".
    """
    if not isinstance(module, str):
        raise TypeError(f"module must be a str, got {type(module).__name__}")
    return settings.CANN_VERSION if module in _PACKAGES.split() else ""


def _release(version: str) -> tuple[int, ...] | None:
    """A version as numbers.

    A candidate or a test build, such as 8.1.RC1, comes before every numbered release of its series.
    """
    parts = re.match(r"([0-9]+)\.([0-9]+)(?:\.([0-9]+))?", version)
    return tuple(map(int, parts.groups("-1"))) if parts else None


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    wanted, actual = _release(version), _release(get_cann_version(module))
    if module == "DRIVER":
        raise RuntimeError("module must be one of CANN's packages, got 'DRIVER'")
    if wanted is not None and wanted < (8, 1):
        raise RuntimeError(f"version must be 8.1.RC1 or later, got {version!r}")
    return wanted is not None and actual is not None and actual >= wanted


__all__ = [
    "can_device_access_peer",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_soc_version",
]
