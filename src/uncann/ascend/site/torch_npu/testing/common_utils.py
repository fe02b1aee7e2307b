"""Choosing tests by chip, and making their inputs."""

import contextlib
import functools
import itertools
import os
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

import torch_npu
from uncann.ascend import settings
from uncann.ascend.missing import attribute_hook

__all__ = [
    "SkipIfNoLapack",
    "SkipIfNotGteCANNVersion",
    "SupportedDevices",
    "check_operators_in_prof",
    "create_common_tensor",
    "create_dtype_tensor",
    "freeze_rng_state",
    "get_npu_device",
    "is_iterable",
    "iter_indices",
    "set_npu_device",
    "test_2args_broadcast",
]
__getattr__ = attribute_hook(__name__)


class _Skipping:
    """Decorates a test, which is skipped if there is an obstacle when it starts."""

    def obstacle(self) -> str | None:
        raise NotImplementedError

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn)  # with the attributes that `parametrize` left on it
        def unless_skipped(*args: Any, **kwargs: Any) -> Any:
            if reason := self.obstacle():
                raise unittest.SkipTest(reason)
            return fn(*args, **kwargs)

        return unless_skipped


class SupportedDevices(_Skipping):
    """Decorates a test that runs only on these chips. The names are whole ones: "Ascend910" is not the 910B."""

    def __init__(self, supported_devices: Sequence[str]) -> None:
        self.supported_devices = supported_devices

    def obstacle(self) -> str | None:
        names, chip = self.supported_devices, settings.chip()
        return None if chip in names else f"needs one of {names}, but the chip is {chip}"


class SkipIfNotGteCANNVersion(_Skipping):
    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version, self.module = base_version, module

    def obstacle(self) -> str | None:
        is_recent = torch_npu.npu.utils._is_gte_cann_version(self.base_version, self.module)
        return None if is_recent else f"needs {self.module} {self.base_version} or later"


class SkipIfNoLapack(_Skipping):
    def obstacle(self) -> str | None:
        return None if torch._C.has_lapack else "needs a PyTorch that has LAPACK"


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    """A context that restores the CPU's generator, and no device's."""
    before = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(before)


def iter_indices(tensor: torch.Tensor) -> Iterable[Any]:
    return itertools.product(*map(range, tensor.shape)) if tensor.ndim > 1 else range(sum(tensor.shape))


def is_iterable(obj: Any) -> bool:
    with contextlib.suppress(TypeError):
        return iter(obj) is not None
    return False


def check_operators_in_prof(expected_operators: Iterable[str], prof: Any, unexpected_operators: Any = None) -> bool:
    called = {event.key.replace("cached_", "") for event in prof.key_averages()}
    return called.issuperset(expected_operators) and called.isdisjoint(unexpected_operators or ())


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    torch_npu.npu.set_device(device := get_npu_device())
    return device


def _pair(values: Any, npu_format: int = -1, device: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
    host = torch.from_numpy(np.asarray(values))
    moved = host.to(get_npu_device() if device is None else device, copy=True)
    return host, moved if npu_format == -1 else torch_npu.npu_format_cast(moved, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Uniform values on the CPU, and on the npu. `item` is a NumPy dtype, a storage format or -1, and a shape."""
    dtype, npu_format, shape = item[:3]
    values = np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype)
    try:
        return _pair(values, npu_format, device)
    except RuntimeError:  # a format that this chip, dtype or rank cannot have changes no value
        return _pair(values, -1, device)


def create_dtype_tensor(
    shape: Any,
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Random values on the CPU, and on the npu. As on an NPU, any dtype but bool, float16 and float32 gives int32."""
    floats = {torch.float16: np.float16, torch.float32: np.float32}
    if dtype in floats:
        values = np.random.uniform(min_value, max_value, shape).astype(floats[dtype])
    elif dtype == torch.bool:
        values = np.random.randint(0, 2, shape).astype(bool)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _pair(values, npu_format if dtype in floats else -1, device)


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[Any]]:
    """The CPU's and the npu's results, for two ways of broadcasting."""
    found = []
    for other in ((1, 1, 1), (4, 5)):
        pairs = [_pair(np.random.rand(*shape).astype(np.float32)) for shape in ((2, 3, 4, 5), other)]
        found.append([fn(x, y).cpu().numpy() for x, y in zip(*pairs, strict=True)])
    return found


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]
