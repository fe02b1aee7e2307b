"""Choosing tests by chip, and making their inputs."""

import functools
import os
import unittest
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import torch_npu
from uncann.ascend.missing import attribute_hook

__all__ = ["SupportedDevices", "create_common_tensor", "get_npu_device"]
__getattr__ = attribute_hook(__name__)


class SupportedDevices:
    """Decorates a test, which is skipped unless the chip's name starts with one of these."""

    def __init__(self, supported_devices: Sequence[str]) -> None:
        self.supported_devices = supported_devices

    def __call__(self, test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)  # with the attributes that `parametrize` left on it
        def on_its_chips(*args: Any, **kwargs: Any) -> Any:
            names, actual = self.supported_devices, torch_npu.npu.get_device_name(0)
            if not actual.startswith(names if isinstance(names, str) else tuple(names)):
                raise unittest.SkipTest(f"needs one of {names}, but the chip is {actual}")
            return test(*args, **kwargs)

        return on_its_chips


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Uniform values on the CPU, and on the npu. `item` is a NumPy dtype, a storage format or -1, and a shape.

    A format changes no value or shape, and every tensor here is stored plainly.
    """
    dtype, _, shape = item
    host = torch.from_numpy(np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype))
    return host, host.to(get_npu_device() if device is None else device, copy=True)
