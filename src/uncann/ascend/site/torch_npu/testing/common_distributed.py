"""Tests that need several devices."""

import functools
import unittest
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

import torch_npu
from uncann.ascend.missing import attribute_hook

__all__ = ["init_pg", "skipIfUnsupportMultiNPU", "with_comms"]
__getattr__ = attribute_hook(__name__)

_Test = Callable[..., Any]


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[_Test], _Test]:
    def decorate(test: _Test) -> _Test:
        @functools.wraps(test)
        def with_enough(*args: Any, **kwargs: Any) -> Any:
            if torch_npu.npu.device_count() < npu_number_needed:
                raise unittest.SkipTest(f"needs {npu_number_needed} devices, which `uncann run --devices` gives")
            return test(*args, **kwargs)

        return with_enough

    return decorate


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://") -> None:
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"backend must be 'hccl' or 'gloo', got {backend!r}")
    if backend == "hccl" and (count := torch_npu.npu.device_count()) < world_size:
        raise RuntimeError(f"world_size must be at most the number of devices, {count}, got {world_size}")
    dist.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)
    if backend == "hccl":
        torch_npu.npu.set_device(rank)


def with_comms(func: _Test) -> _Test:
    """Decorates a test of a class with `world_size`, `rank`, `file_name` and `destroy_pg`.

    Too few devices mean gloo.
    """

    @functools.wraps(func)
    def in_a_group(self: Any, *args: Any, **kwargs: Any) -> None:
        backend = "hccl" if torch_npu.npu.device_count() >= self.world_size else "gloo"
        init_pg(backend, self.world_size, self.rank, self.file_name)
        torch_npu.npu.manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()

    return in_a_group
