"""What vLLM's plugin is given, with stand-ins for it and for torchvision. `make test-vllm` has the real ones."""

import subprocess
import sys

import pytest

PROGRAM = """
import importlib.util, os, resource, pytest, torch, torch_npu

assert not torch.npu.is_initialized()  # vLLM asks this before it forks
assert importlib.util.find_spec("fla_npu") is None  # or other projects would call it
torch.npu.config.allow_internal_format = True
assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable"

import torchvision.extension, vllm_ascend._build_info
from fla_npu.ops.ascendc import recurrent_kda

assert torch.ops.torchvision.nms and vllm_ascend._build_info.__device_type__ == "A2"
pytest.raises(NotImplementedError, recurrent_kda).match("fla_npu.ops.ascendc.recurrent_kda")
assert torch.npu.mem_get_info()[1] <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4
assert torch.npu.is_initialized()

before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
cache = torch.zeros(400_000_003, dtype=torch.int8, device="npu")
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000  # KiB
assert not cache[:9000].any() and not cache[-9000:].any()
for _ in range(3):  # which reuses memory that has been written
    block = torch.zeros(1 << 24, dtype=torch.int8, device="npu")
    assert not block.any()
    block.fill_(1)
    del block
"""


@pytest.mark.slow
@pytest.mark.ci
def test_the_plugin_finds_its_chip_its_packages_and_memory_that_it_need_not_touch(tmp_path):
    files = {"vllm_ascend/_build_info.py": "__device_type__ = 'A5'", "vllm_ascend/__init__.py": ""}
    files |= {"torchvision/extension.py": "def _has_ops(): return False", "torchvision/__init__.py": ""}
    for name, text in (files | {"program.py": PROGRAM}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    options = ["--chip", "Ascend910B", "--devices", "2"]
    subprocess.run(
        [sys.executable, "-m", "uncann", "run", *options, sys.executable, tmp_path / "program.py"], check=True
    )
