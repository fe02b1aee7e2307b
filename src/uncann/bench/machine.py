"""What a figure was measured on, and what a bug report needs besides."""

import os
import platform
from importlib import metadata
from typing import Any

import torch

import uncann

_SETTINGS = (
    "UNCANN_BACKEND",
    "UNCANN_POOL_MIB",
    "UNCANN_NATIVE_CONVERSIONS",
    "UNCANN_GPU_WINNERS",
    "TRITON_INTERPRET",
    "NUMBA_CPU_NAME",
    "NUMBA_CPU_FEATURES",
    "OMP_NUM_THREADS",
    "THP_MEM_ALLOC_ENABLE",
)
_PACKAGES = ("numpy", "llvmlite", "triton", "transformers", "safetensors", "huggingface_hub", "torch_npu")

HAS_BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
"""Whether the CPU has instructions for bfloat16 products, which raises some targets."""


def devices() -> list[torch.device]:
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]


def is_gpu(device: torch.device) -> bool:
    """Whether it gets a GPU's cases, peers and clock."""
    return device.type == "cuda"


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
    threads = [f"{machine['threads']} threads"] if machine["device"] == "cpu" else []
    versions = [f"{name} {version}" for name, version in machine["versions"].items()]
    settings = [f"{name}={value}" for name, value in machine["settings"].items()]
    return ", ".join([f"{machine['name']} ({machine['target']})", *threads, *versions, *settings])


def system() -> dict[str, Any]:
    """What is common to the devices. A package that is not installed has the version None."""
    from uncann.runtime.cpu import cache, target

    return {
        "platform": platform.platform(),
        "vector_bits": 32 * target.REGISTER_LANES,
        "cuda": torch.version.cuda,
        "packages": {name: next((p.version for p in metadata.distributions(name=name)), None) for name in _PACKAGES},
        "installation": os.path.dirname(uncann.__file__),
        "kernel_cache": str(cache.directory()),
    }


def system_summary(system: dict[str, Any]) -> str:
    versions = {"CUDA": system["cuda"], **system["packages"]}
    lines = [
        f"{system['platform']}, {system['vector_bits']}-bit vectors",
        ", ".join(f"{name} {version}" if version else f"no {name}" for name, version in versions.items()),
        f"Installed in {system['installation']}, with CPU kernels in {system['kernel_cache']}",
    ]
    return "\n".join(lines)
