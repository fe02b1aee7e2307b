"""`uncann run` and `install`. The device cannot be removed from a process, so each test starts one.

The third way in, `pytest --ascend`, is how the tests in on_npu/ run.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import run_python
from uncann.ascend import settings

ROOT = Path(__file__).parents[2]
UNCANN = [sys.executable, "-m", "uncann"]


def finish(*command, **environment):
    options = {"capture_output": True, "text": True, "timeout": 1800, "cwd": ROOT}
    return subprocess.run(list(map(str, command)), env=os.environ | environment, **options)


def output_of(*command, **environment):
    done = finish(*command, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_without_opting_in_there_is_no_torch_npu():
    with pytest.raises(ModuleNotFoundError):
        import torch_npu  # noqa: F401


def test_run_reaches_children_and_runs_a_vendors_test_file(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customised = True")
    (tmp_path / "vendor.py").write_text("""
import uncann.ops  # so torch is first imported from inside uncann
import importlib.metadata, torch
assert customised and importlib.metadata.version("torch_npu") and torch.ones(1).npu().is_npu
from torch.testing._internal.common_utils import instantiate_parametrized_tests, parametrize
from torch_npu.testing.common_utils import SupportedDevices
from torch_npu.testing.testcase import TestCase, run_tests

class Test(TestCase):
    @SupportedDevices(["Ascend910B"])
    @parametrize("index", [0, 2])
    def test_it(self, index):
        torch.npu.set_device(index)
        (x := torch.ones(2).npu().requires_grad_()).square().sum().backward()
        self.assertEqual(x.grad.device.index, index)

    @SupportedDevices(["Ascend950"])
    def test_another_chip(self):
        self.fail()

instantiate_parametrized_tests(Test)
run_tests()
""")
    parent = "import subprocess, sys; assert 'torch' not in sys.modules; "
    parent += f"sys.exit(subprocess.call(['python', {str(tmp_path / 'vendor.py')!r}]))"
    done = finish(
        *UNCANN, "run", "--chip", "Ascend910B", "python", "-c", parent, PYTHONPATH=str(tmp_path), LOCAL_WORLD_SIZE="3"
    )
    assert done.returncode == 0 and "Ran 3 tests" in done.stderr and "skipped=1" in done.stderr, done.stderr


def test_run_passes_on_arguments_status_and_signals():
    done = finish(*UNCANN, "run", "sh", "-c", 'echo "$0 $1"; exit 7', "--chip", "a b")
    assert (done.returncode, done.stdout) == (7, "--chip a b\n")
    assert finish(*UNCANN, "run", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    with subprocess.Popen([*UNCANN, "run", "sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(10) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["--chip", "950", "true"], {}, "--chip must be 'Ascend950' or 'Ascend910B', got '950'"),
        (["--device", "tpu", "true"], {}, "--device must be"),
        (["--devices", "0", "true"], {}, "--devices must be"),
        (["true"], {"UNCANN_CHIP": "x"}, "UNCANN_CHIP must be"),
        (["true"], {"TORCH_TRANSFER_TO_NPU": "yes"}, "TORCH_TRANSFER_TO_NPU must be"),
        (["absent.py"], {}, "put `python` before it"),
    ],
)
def test_run_names_a_mistake(arguments, environment, message):
    done = finish(*UNCANN, "run", *arguments, **environment)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_run_gives_canns_folder_and_npu_smi():
    script = 'cat "$ASCEND_HOME_PATH"/ascend_*_install.info; npu-smi info && npu-smi info -t board -i 1 -c 0'
    options = ["--chip", "Ascend910B", "--devices", "2", "--memory", "1GiB"]
    done = finish(*UNCANN, "run", *options, "sh", "-c", f"{script} && npu-smi info -t board -i 2", ASCEND_HOME_PATH="")
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert {f"version={settings.CANN_VERSION}", "Chip Name : 910B3", "| 1 910B3 | OK | - - 0 / 0 |"} <= set(rows)
    assert done.stdout.count("/ 1024") == 2 and "emulated" in done.stdout
    assert done.returncode == 2 and "-i must be from 0 to 1, got 2" in done.stderr


@pytest.mark.parametrize(
    ("text", "devices", "ids"),
    [
        ("1,3", "4", [1, 3]),
        ("", "4", []),
        ("2,1", "4", []),
        ("1,1", "4", []),
        ("0,9,1", "4", [0]),
        ("0,1x,2", "4", [0, 1]),
        ("0,,2", "4", [0]),
        ("-1", "4", []),
        ("4,5,6,7,8", "", [4, 5, 6, 7]),
    ],
)
def test_the_list_of_visible_devices(monkeypatch, text, devices, ids):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", text)
    monkeypatch.setenv("UNCANN_DEVICES", devices)
    assert settings.visible_devices(4) == ids


@pytest.mark.slow
@pytest.mark.ci
def test_visible_devices_are_read_until_first_use():
    code = """
import os, sys, pytest, torch
assert not {"torch_npu.optim", "torch_npu.testing", "torch_npu.utils", "torch_npu.profiler"} & set(sys.modules)
assert torch.npu.device_count() == 0 and not torch.npu.is_available()
torch.manual_seed(0), torch.ones(1, requires_grad=True).sum().backward()
pytest.raises(RuntimeError, torch.ones(1).npu).match("ASCEND_RT_VISIBLE_DEVICES, now ''")
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,3"
assert torch.accelerator.device_count() == 2 and torch.ones(1, device="npu:1").item() == 1
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0,1,2"
assert torch.npu.device_count() == 2
pytest.raises(RuntimeError, torch.ones, 1, device="npu:2").match("there are 2")
"""
    output_of(*UNCANN, "run", "--devices", "4", "python", "-c", code, ASCEND_RT_VISIBLE_DEVICES="")


@pytest.mark.slow
def test_a_variable_transfers_to_the_npu():
    code = "import uncann.ops, torch; print(torch.ones(1).cuda().device)"
    assert output_of(*UNCANN, "run", "python", "-c", code, TORCH_TRANSFER_TO_NPU="1") == "npu:0\n"


@pytest.mark.slow
def test_without_autoload_only_the_import_gives_the_device():
    code = "import atexit; atexit.register(lambda: print(torch.ones(1).npu().device))\n"  # it lasts to the very end
    code += "import torch; assert not hasattr(torch, 'npu'); import torch_npu"
    assert output_of(*UNCANN, "run", "python", "-c", code, TORCH_DEVICE_BACKEND_AUTOLOAD="0") == "npu:0\n"


@pytest.mark.slow
def test_a_real_torch_npu_is_never_shadowed_in_silence(tmp_path):
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu" / "__init__.py").touch()
    assert (
        f"a real torch_npu is installed in {tmp_path}"
        in finish(*UNCANN, "run", "true", PYTHONPATH=str(tmp_path)).stderr
    )
    code = """
import sys, pytest, torch_npu, uncann.ascend
pytest.raises(RuntimeError, uncann.ascend.install).match("another torch_npu is already imported")
del sys.modules["torch_npu"]
from transformers.utils import is_torch_npu_available
sys.path.remove(sys.argv[1]), is_torch_npu_available(), sys.path.append(sys.argv[1])
with pytest.warns() as caught:
    uncann.ascend.install()
assert ["a real torch_npu", "transformers has"] == [str(warning.message)[:16] for warning in caught]
"""
    run_python(code, tmp_path, PYTHONPATH=str(tmp_path))


def test_install_checks_its_arguments_and_can_change_the_chip():
    run_python("""
import pytest, torch, uncann
pytest.raises(ValueError, uncann.ascend.install, chip="H100").match("chip must be")
pytest.raises(ValueError, uncann.ascend.install, device="cuda", devices=64).match("needs a GPU for each npu device")
assert not hasattr(torch, "npu")
uncann.ascend.install(devices=2)
uncann.ascend.install("Ascend910B")
assert torch.npu.get_device_name(1).startswith("Ascend910B")
pytest.raises(ValueError, uncann.ascend.install, devices=3).match("devices must stay 2")
""")


ALIAS = """
import io, threading, torch_npu
from torch import nn
tensors = [torch.ones(2).npu(), torch.ones(2).to("npu:0"), torch.ones(2, device="npu"), nn.Linear(2, 2).to("npu").bias]
tensors += [nn.Linear(2, 2).npu().bias, torch.rand(2, generator=torch.Generator("npu"), device=torch.device("npu", 0))]
torch.save(torch.ones(2), file := io.BytesIO())
tensors.append(torch.load(io.BytesIO(file.getvalue()), map_location="npu:0"))
thread = threading.Thread(target=lambda: tensors.append(torch.ones(2, device="npu")))
thread.start(), thread.join()
assert len(tensors) == 8 and all(t.device.type == backing and t.is_npu for t in tensors)
with torch.autocast("npu", torch.bfloat16):
    assert (tensors[0][None] @ tensors[1][:, None]).dtype == torch.bfloat16
tensors[3].register_hook(lambda grad: grad.to("npu"))
torch_npu.npu_rms_norm(tensors[0], tensors[3])[0].sum().backward()
torch.npu.synchronize(), torch.npu.set_device("npu:0"), torch.npu.current_stream().synchronize()
assert tensors[3].grad is not None and torch._C._get_privateuse1_backend_name() == "privateuseone"
"""


@pytest.mark.slow
def test_with_an_unknown_storage_layout_npu_is_a_name_for_the_cpu():
    start = """
import pytest, torch, uncann
from uncann.ascend.device import private
private._storage_fields = lambda: None
with pytest.warns(UserWarning, match="only another name"):
    uncann.ascend.install()
backing = "cpu"
"""
    group = """
torch.distributed.init_process_group("hccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
assert torch.distributed.get_backend() == "gloo" and torch.distributed.Backend("cpu:gloo,npu:hccl") == "cpu:gloo"
name, x = torch.distributed.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(0), torch.ones(2, 2).half()
assert torch.ops.npu.npu_mm_all_reduce_base(x, x, name).tolist() == [[2, 2]] * 2
"""
    run_python(start + ALIAS + group, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.triton
def test_with_cuda_as_the_backing():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    run_python("import torch, uncann; uncann.ascend.install(device=(backing := 'cuda'))" + ALIAS)


@pytest.mark.slow
@pytest.mark.ci
def test_the_list_in_the_docs_is_current():
    """If not, run `uncann supported > docs/ascend-support.md`."""
    assert output_of(*UNCANN, "supported") == (ROOT / "docs" / "ascend-support.md").read_text(encoding="utf-8")
