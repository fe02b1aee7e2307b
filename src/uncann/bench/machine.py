"""What a figure was measured on."""

import os
import platform
from importlib import metadata
from typing import Any

import torch

from uncann.runtime.cpu import target

_SETTINGS = ("UNCANN_BACKEND", "NUMBA_CPU_NAME", "THP_MEM_ALLOC_ENABLE")


def describe() -> dict[str, Any]:
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "target": target.CPU,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in ("uncann", "torch", "numba")},
        "settings": {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)},
    }


def summary(machine: dict[str, Any]) -> str:
    versions = [f"{name} {version}" for name, version in machine["versions"].items()]
    settings = [f"{name}={value}" for name, value in machine["settings"].items()]
    return ", ".join([f"{machine['cpu']} ({machine['target']})", f"{machine['threads']} threads", *versions, *settings])
