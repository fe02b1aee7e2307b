"""Run Triton's real launchers, which are C, over a driver that only notes each launch. It needs a C compiler.

    python -m tests.gpu.launchers [WORD]

Each launch of the calls in `calls` is made twice, through Triton and directly, and the driver must get the same bytes.
It needs a process of its own, without TRITON_INTERPRET and without NVIDIA's driver.
"""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from tests.gpu.calls import CALLS
from uncann.runtime import call
from uncann.runtime.gpu import schedule

_STREAM = 0x5151
_DRIVER = """
void (*on_launch)(void *config, void *function, void **parameters);
int cuCtxGetCurrent(void **context) { *context = context; return 0; }
int cuPointerGetAttribute(void **found, int attribute, void *address) { *found = address; return 0; }
int cuLaunchKernelEx(void *config, void *function, void **parameters) {
    on_launch(config, function, parameters);
    return 0;
}
"""


class _Config(ctypes.Structure):
    """The start of CUlaunchConfig."""

    _fields_ = (("grid_block_and_shared", ctypes.c_uint * 7), ("stream", ctypes.c_void_p))


_launches, _sizes = [], {}


@ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
def _note(config, function, parameters):
    values = [ctypes.string_at(parameters[index], size) for index, size in enumerate(_sizes[function])]
    _launches.append((config[0].stream, list(config[0].grid_block_and_shared), function, values))


def _measure(*, metadata_group, **_):
    """The sizes of a kernel's parameters, as its own code declares them."""
    files = {name.rpartition(".")[2]: path for name, path in metadata_group.items()}
    with open(files["cubin"], "rb") as cubin, open(files["ptx"], encoding="utf-8") as ptx:
        header = re.search(r"\.entry \w+\((.*?)\)", ptx.read(), re.DOTALL)[1]
        _sizes[abs(hash(cubin.read()))] = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", header)]


def _install(folder):
    library = os.path.join(folder, "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=_DRIVER, text=True, check=True)
    os.symlink(library, os.path.join(folder, "libcuda.so"))
    ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch").value = ctypes.cast(_note, ctypes.c_void_p).value
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    sys.setdlopenflags(os.RTLD_LAZY)  # the driver has only the functions that a launch calls
    utils = driver.CudaUtils()
    utils.load_binary = lambda name, cubin, *_: (name, abs(hash(cubin)), 32, 0, 1024)
    utils.unload_module = lambda module: None
    utils.get_device_properties = lambda device: {"max_shared_mem": 227 << 10}
    gpu = SimpleNamespace(utils=utils, launcher_cls=driver.CudaLauncher, get_current_device=int)
    gpu.get_current_stream, gpu.get_current_target = lambda device: _STREAM, lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(gpu)
    triton.knobs.compilation.listener = _measure
    call.choose_backend = lambda forced, device: "triton"


def main(word=""):
    launch = schedule._Launch.__call__

    def both_ways(self, tensors, addresses):
        launch(self, tensors, None)
        launch(self, tensors, addresses)  # which keeps the compiled kernel
        assert self._compiled
        launch(self, (), addresses)
        tritons, _, direct = _launches
        assert direct == tritons and direct[0] == _STREAM and tuple(direct[1][:3]) == self._grid, (direct, tritons)
        assert {int.from_bytes(v, "little") for v in direct[3]} & set(addresses)
        _launches.clear()
        print(f"{self._kernel.__module__}.{self._kernel.__name__}: {len(direct[3])} parameters agree", flush=True)

    schedule._Launch.__call__ = both_ways
    with tempfile.TemporaryDirectory() as folder:
        _install(folder)
        for each in CALLS:
            if word in each.name:
                each(torch.device("cpu"))


if __name__ == "__main__":
    main(*sys.argv[1:])
