"""Opting in is a folder on Python's path, with the vendor's packages and the metadata that makes torch load one.

So a process that never imports torch pays nothing. This module does not import it either.
"""

import importlib
import importlib.machinery
import os
import sys
from collections.abc import Callable
from pathlib import Path

from uncann.ascend import settings

SITE = Path(__file__).parent / "site"
HOME = Path(__file__).parent / "home"
"""The folder that stands in for CANN's. It has only the version and `bin/npu-smi`."""


on_change: list[Callable[[], None]] = []
"""Functions to call when the device is made, and when a further `install` may have changed the chip or strictness."""


def announce_change() -> None:
    for callback in on_change:
        callback()


def is_ours(file: str | None) -> bool:
    return file is not None and Path(file).parents[1].parts[-3:] == SITE.parts[-3:]


def variables(chip: object, device: object, devices: object, prefix: str = "", memory: object = None) -> dict[str, str]:
    """What to add to the environment. An option that is None is left to it. `prefix` starts their names in messages."""
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", str(SITE))]
    found = {"PYTHONPATH": os.pathsep.join([str(SITE), *others])}
    settings.strict()
    if not os.environ.get("ASCEND_HOME_PATH"):
        found["ASCEND_HOME_PATH"] = str(HOME)
    settings.transfers_to_npu()
    for name, value, check, current in (
        ("chip", chip, settings.check_chip_name, settings.chip),
        ("device", device, settings.check_backing, settings.backing),
        ("devices", devices, settings.check_devices, settings.devices),
        ("memory", memory, settings.check_memory, settings.memory),
    ):
        if value is None:
            current()  # a bad value is reported now, and not from inside `import torch`
        else:
            found[f"UNCANN_{name.upper()}"] = str(check(prefix + name, value))
    return found


def shadowing() -> str | None:
    """What to tell a user who has the vendor's own torch_npu."""
    real = importlib.machinery.PathFinder.find_spec("torch_npu", [entry for entry in sys.path if entry != str(SITE)])
    if real is None or real.origin is None or is_ours(real.origin):
        return None
    return f"a real torch_npu is installed in {Path(real.origin).parent}; uncann's emulation takes its place here"


def autoload() -> None:
    """Load `torch_npu`. torch calls this at the end of its own import."""
    importlib.import_module("torch_npu")
