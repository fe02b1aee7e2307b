"""What a figure was measured on."""

import os
import platform
from importlib import metadata
from typing import Any

import torch

import uncann

_SETTINGS = (
    "UNCANN_BACKEND",
    "UNCANN_NATIVE_CONVERSIONS",
    "TRITON_INTERPRET",
    "NUMBA_CPU_NAME",
    "THP_MEM_ALLOC_ENABLE",
)


def devices() -> list[torch.device]:
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]


def find_device(name: str) -> torch.device:
    known = {str(device): device for device in devices()}
    if (device := known.get("cuda:0" if name == "cuda" else name)) is None:
        raise ValueError(f"--device must be one that PyTorch sees here ({', '.join(known)}), got {name!r}")
    return device


def describe(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name, target = torch.cuda.get_device_name(device), "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    else:
        from uncann.runtime.cpu.target import CPU as target

        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    compiler = "triton" if device.type == "cuda" else "numba"
    versions = {"python": platform.python_version(), "uncann": uncann.__version__, "torch": str(torch.__version__)}
    return {
        "device": str(device),
        "name": name,
        "target": target,
        "threads": torch.get_num_threads(),
        "versions": versions | {found.name: found.version for found in metadata.distributions(name=compiler)},
        "settings": {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)},
    }


def summary(machine: dict[str, Any]) -> str:
    threads = [f"{machine['threads']} threads"] * (machine["device"] == "cpu")
    versions = [f"{name} {version}" for name, version in machine["versions"].items()]
    settings = [f"{name}={value}" for name, value in machine["settings"].items()]
    return ", ".join([f"{machine['name']} ({machine['target']})", *threads, *versions, *settings])
