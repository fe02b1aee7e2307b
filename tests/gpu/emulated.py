"""A pytest plugin, with which the tests of the Triton kernels run the PTX that a GPU would get. See `ptx`.

    pytest -p tests.gpu.emulated --architecture 90 tests/mx -m triton

Each variant of a kernel takes about a second to compile, so select few tests.
"""

import os
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.gpu.ptx import Machine


def pytest_addoption(parser):
    parser.addoption(
        "--architecture", type=int, choices=(80, 86, 89, 90), default=90, help="the compute capability to compile for"
    )


def _flattened(kind, value):
    if isinstance(kind, tuple):
        return [leaf for pair in zip(kind, value, strict=True) for leaf in _flattened(*pair)]
    return [] if kind == "constexpr" else [(kind, value)]


def emulate(kernel, programs, arguments):
    """Runs a compiled kernel on CPU tensors."""
    assert kernel.metadata.shared <= (227 if kernel.metadata.target.arch == 90 else 99) << 10, "too much shared memory"
    parameters, storages = [], {}
    for kind, value in _flattened(tuple(kernel.src.signature.values()), arguments):
        if kind.startswith("*"):
            memory = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage())
            storages[memory.data_ptr()] = np.from_dlpack(memory)
            parameters.append(value.data_ptr())
        else:
            parameters.append(struct.unpack("I", struct.pack("f", value))[0] if kind == "fp32" else int(value))
    machine = Machine(programs, 32 * kernel.metadata.num_warps, kernel.metadata.shared, parameters, storages)
    with np.errstate(all="ignore"):
        machine.run(kernel.asm["ptx"])


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    os.environ["TRITON_INTERPRET"] = "0"  # conftest.py has set it, but Triton has not been loaded yet
    import triton

    from uncann.runtime import call

    target = triton.backends.compiler.GPUTarget("cuda", config.getoption("architecture"), 32)
    absent = SimpleNamespace(get_current_device=int, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    triton.runtime.driver.set_active(absent)
    choose, compile_kernel = call.choose_backend, triton.JITFunction.run

    def run(self, *args, grid, warmup, **kwargs):
        kernel = compile_kernel(self, *args, grid=grid, warmup=True, **kwargs)
        emulate(kernel, grid[0], [*args, *(kwargs[name] for name in self.arg_names[len(args) :])])

    call.choose_backend = lambda forced, device: forced if forced == "triton" else choose(forced, device)
    triton.JITFunction.run = run
