"""Which backend serves a device."""

import importlib.util

import torch

from uncann.runtime.checks import check_choice

BACKENDS = ("reference", "cpu", "triton")

_OLDEST_GPU = (8, 0)  # Ampere: Triton's own limit, and the first with bfloat16 matrix units


def _runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= _OLDEST_GPU


def _check_triton(device: torch.device) -> None:
    if importlib.util.find_spec("triton") is None:
        raise ModuleNotFoundError(
            "uncann's GPU kernels need Triton. Install it with `pip install triton`, which is uncann's gpu extra, "
            "or set UNCANN_BACKEND=reference to run in plain PyTorch",
            name="triton",
        )
    from uncann.runtime.gpu.launch import INTERPRETED

    if not (_runs_triton(device) or (INTERPRETED and device.type == "cpu")):
        expected = "tensors on an NVIDIA GPU of compute capability 8.0 or more, or CPU tensors and TRITON_INTERPRET=1"
        raise ValueError(f"UNCANN_BACKEND=triton needs {expected}, got tensors on {device}")


def choose_backend(forced: str | None, device: torch.device) -> str:
    """The backend for tensors on this device. `forced` is the value of `UNCANN_BACKEND`."""
    backend = forced or ("cpu" if device.type == "cpu" else "triton" if _runs_triton(device) else "reference")
    check_choice("UNCANN_BACKEND", backend, BACKENDS)
    if backend == "cpu" and device.type != "cpu":
        raise ValueError(f"UNCANN_BACKEND=cpu needs CPU tensors, got tensors on {device}")
    if backend == "triton":
        _check_triton(device)
    return backend
