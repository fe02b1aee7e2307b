"""What is emulated. The environment holds it, so that child processes agree. This module does not load torch."""

import fnmatch
import os
import re
from itertools import takewhile

ASCEND_950, ASCEND_910B = "Ascend950", "Ascend910B"

DEVICE_NAMES = {ASCEND_950: "Ascend950PR_9589", ASCEND_910B: "Ascend910B3"}
"""What each chip calls itself."""

BOTH_CHIPS, ONLY_950, ONLY_910B = tuple(DEVICE_NAMES), (ASCEND_950,), (ASCEND_910B,)

CANN_VERSION = "9.1.0"
"""The version of the sources that uncann follows. `home/ascend_toolkit_install.info` has it too."""

BACKINGS = ("cpu", "cuda")
MAX_DEVICES = 64


def _choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")
    return value


def check_chip_name(name: str, value: object) -> str:
    return _choice(name, value, BOTH_CHIPS)


def check_backing(name: str, value: object) -> str:
    return _choice(name, value, BACKINGS)


def check_devices(name: str, value: object) -> int:
    if str(value) not in map(str, range(1, MAX_DEVICES + 1)):
        raise ValueError(f"{name} must be a whole number from 1 to {MAX_DEVICES}, got {value!r}")
    return int(str(value))


def check_memory(name: str, value: object) -> int:
    """A size in bytes, from a number of them or from text such as "2GiB".

    "2G" is that too, and "2GB" is two billion.
    """
    size = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,19})?) ?(?:([KMGT])(iB|B)?|B)?", str(value).strip(), re.IGNORECASE)
    base = 1000 if size and (size[3] or "").upper() == "B" else 1024
    nbytes = int(float(size[1]) * base ** " KMGT".index((size[2] or " ").upper())) if size else 0
    if not 0 < nbytes < 2**60:
        raise ValueError(f"{name} must be a size above 0 and below 2^60 bytes, such as 2GiB or 512MiB, got {value!r}")
    return nbytes


def memory() -> int | None:
    """Each device's size, if the user has given one."""
    return check_memory("UNCANN_MEMORY", size) if (size := os.environ.get("UNCANN_MEMORY")) else None


def strict() -> bool:
    return _choice("UNCANN_STRICT", os.environ.get("UNCANN_STRICT") or "0", ("0", "1")) == "1"


def allowed() -> list[str]:
    """The names, or patterns, of the rules that are turned off."""
    return os.environ.get("UNCANN_ALLOW", "").replace(",", " ").split()


def is_allowed(rule: str) -> bool:
    return any(fnmatch.fnmatchcase(rule, pattern) for pattern in allowed())


def triton_reaches_storages() -> bool:
    """Whether a Triton kernel may leave a view for the rest of its storage."""
    name = "UNCANN_TRITON_BOUNDS"
    return _choice(name, os.environ.get(name) or "tensor", ("tensor", "storage")) == "storage"


def chip() -> str:
    return check_chip_name("UNCANN_CHIP", os.environ.get("UNCANN_CHIP") or ASCEND_950)


def backing() -> str:
    """The kind of device whose memory the npu's is."""
    return check_backing("UNCANN_DEVICE", os.environ.get("UNCANN_DEVICE") or "cpu")


def devices() -> int:
    name = "UNCANN_DEVICES" if os.environ.get("UNCANN_DEVICES") else "LOCAL_WORLD_SIZE"
    return check_devices(name, os.environ.get(name) or 1)


def transfers_to_npu() -> bool:
    return _choice("TORCH_TRANSFER_TO_NPU", os.environ.get("TORCH_TRANSFER_TO_NPU") or "0", ("0", "1")) == "1"


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def visible_devices(count: int) -> list[int]:
    """The ids that `ASCEND_RT_VISIBLE_DEVICES` leaves of `count` devices, read as the vendor reads it.

    Unless the user has said how many devices there are, any id is taken to exist: launch scripts name a real machine's.
    """
    if (text := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is None:
        return list(range(count))
    limit = count if os.environ.get("UNCANN_DEVICES") else MAX_DEVICES
    found: list[int] = []
    for number in map(int, takewhile(bool, re.split("[^0-9,]", text)[0].split(","))):
        if found and number <= found[-1]:
            return []
        if number >= limit:
            break
        found.append(number)
    return found[:count]
