"""The driver. Triton imports this while it loads, so it imports torch only when it is asked something."""

import contextvars
import sys
from collections.abc import Callable, Sequence
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase

from uncann.ascend import settings
from uncann.ascend.triton import DialectFinder
from uncann.ascend.triton.compiler import TARGET

is_tuning = contextvars.ContextVar("is_tuning", default=False)
"""Whether a launch is the autotuner's trial, which reads the kernel and does not run it."""


def _npu() -> Any:
    import torch

    return torch.npu  # type: ignore[attr-defined]


def _try_once(launch: Callable[[], Any], quantiles: Sequence[float] = (), **_: Any) -> Any:
    """Stand in for the autotuner's timing, which here would say nothing of the chip's.

    All times are equal, so the first configuration that is valid wins.
    """
    token = is_tuning.set(True)
    try:
        launch()
    finally:
        is_tuning.reset(token)
    return [1.0] * len(quantiles) if quantiles else 1.0


class _Utils:
    @staticmethod
    def get_device_properties(device: Any = None) -> dict[str, int]:
        """A device's properties.

        Triton-Ascend gives 1 for the shared memory. It does not start torch_npu, so a process may still fork.
        """
        from uncann.ascend.device.properties import CORES_AND_CACHE

        cubes, vectors, _ = CORES_AND_CACHE[settings.chip()]
        return {"max_shared_mem": 1, "num_aicore": cubes, "num_vectorcore": vectors}

    def get_aicore_num(self) -> int:
        return self.get_device_properties()["num_aicore"]

    def get_aivector_core_num(self) -> int:
        return self.get_device_properties()["num_vectorcore"]

    @staticmethod
    def get_arch() -> str:
        return settings.DEVICE_NAMES[settings.chip()]


class Driver(DriverBase):
    utils = _Utils()

    @staticmethod
    def is_active() -> bool:
        """Whether this is Triton's active driver.

        Triton wants one active driver. Beside a GPU's, this one serves only the launches on npu tensors.
        """
        import torch

        return torch.device("npu").type == "npu" and not any(
            backend.driver is not Driver and backend.driver.is_active()
            for backend in sys.modules["triton.backends"].backends.values()
        )

    def get_current_target(self) -> Any:
        return GPUTarget(TARGET, self.utils.get_arch(), 0)

    def get_current_device(self) -> int:
        return int(_npu().current_device())

    def set_current_device(self, device: Any) -> None:
        _npu().set_device(device)

    def get_current_stream(self, device: Any = None) -> int:
        """A placeholder: a launch finds the current stream itself."""
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("npu", self.get_current_device())

    def get_benchmarker(self) -> Any:
        return _try_once

    def get_device_interface(self) -> Any:
        return _npu()

    def get_empty_cache_for_benchmark(self) -> Any:
        import torch

        return torch.empty(1, dtype=torch.int32, device="npu")

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError("uncann runs Triton kernels without compiling them, so it writes no C launcher")


if "torch_npu" not in sys.modules:
    sys.meta_path.insert(0, DialectFinder)
