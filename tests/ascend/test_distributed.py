"""Programs of several processes, which meet on the loopback interface or in network namespaces of their own."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
EMULATED = [sys.executable, "-m", "uncann", "run"]


def python(processes):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, *([*torchrun, f"--nproc-per-node={processes}"] if processes > 1 else [])]


def output_of(*command):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([*map(str, command)], env=environment, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


AS_A_RANK = ["-xq", "-p", "no:cacheprovider", "-p", "tests.ascend.programs.world"]
EACH_RANK = [*AS_A_RANK, *(PROGRAMS / f"{name}.py" for name in ("ranks", "additions", "sharding")), "-m"]

FORKING = """
import gc, os, sys, pytest, torch, {modules}
def rank(index):
    os.environ.update(LOCAL_RANK=str(index), WORLD_SIZE="{ranks}", INIT_METHOD=sys.argv[1])
    sys.exit(int(pytest.main(sys.argv[2:])))
gc.freeze()
torch.multiprocessing.start_processes(rank, nprocs={ranks}, start_method="fork")
"""


def passes_on(ranks, modules, folder, *arguments):
    """Forked, so that PyTorch and these modules are imported once."""
    program = FORKING.format(ranks=ranks, modules=modules)
    launch = [*EMULATED, "--devices", ranks, "python", "-c", program, (folder / "store").as_uri()]
    return output_of(*launch, *arguments).count(" passed") == ranks


def passes_on_two_ranks(folder, *arguments):
    modules = "torch._dynamo, torch.distributed.fsdp, torch.distributed.checkpoint.state_dict"
    return passes_on(2, modules, folder, *arguments)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("ranks", [2, 4])
def test_fused_operators_equal_the_unfused_calls(ranks, tmp_path):
    assert passes_on(ranks, "torch_npu, torch._dynamo, numba", tmp_path, *AS_A_RANK, PROGRAMS / "fused.py")


@pytest.mark.slow
@pytest.mark.ci
def test_hccl_and_fsdp_on_two_ranks(tmp_path):
    assert passes_on_two_ranks(tmp_path, *EACH_RANK, "not slow")


@pytest.mark.slow
@pytest.mark.ci
def test_the_other_modes_of_fsdp(tmp_path):
    assert passes_on_two_ranks(tmp_path, *AS_A_RANK, PROGRAMS / "sharding.py", "-m", "slow")


@pytest.mark.slow
def test_hccl_across_two_machines():
    if absent := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {' and '.join(absent)}")
    apart = ["unshare", "--map-root-user", "--net"]
    pair = ["ip", "link", "add", "name", "wire0", "type", "veth", "peer", "name", "wire1"]
    if (tried := subprocess.run([*apart, *pair], capture_output=True, text=True)).returncode:
        pytest.skip(f"this machine permits no network namespace with a veth pair: {tried.stderr.strip()}")
    torchrun = ["python", "-m", "torch.distributed.run", "--nnodes=2", "--node-rank={node}", "--nproc-per-node=2"]
    node = [*EMULATED, *torchrun, "--master-addr=192.0.2.1", PROGRAMS / "across_machines.py"]
    unset = [f"--unset={name}" for name in ("GLOO_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "HCCL_IF_IP", "UNCANN_DEVICES")]
    assert output_of("env", *unset, *apart, sys.executable, PROGRAMS / "two_machines.py", *node).count("is done") == 4


@pytest.mark.slow
def test_hccl_on_three_ranks_under_torchrun():
    """On the reference backend, so that the ranks do not each compile every kernel."""
    assert (
        output_of("env", "UNCANN_BACKEND=reference", *EMULATED, *python(3), "-m", "pytest", *EACH_RANK, "").count(
            " passed"
        )
        == 3
    )


@pytest.mark.slow
def test_transfer_to_npu():
    assert "transferred" in output_of(*EMULATED, "--devices", 2, "python", PROGRAMS / "written_for_cuda.py")


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", ["cuda", "npu"])
def test_code_that_calls_its_device_by_another_name_compiles_whole(name):
    assert "compiled" in output_of(sys.executable, PROGRAMS / "compiled_under_a_name.py", name)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_transformers_trainer_picks_the_npu_saves_and_resumes(processes, tmp_path):
    for name, prefix in (("npu", EMULATED), ("cpu", [])):
        output_of(*prefix, *python(processes), PROGRAMS / "fine_tuning.py", tmp_path / name)
    for rank in range(processes):
        (whole, resumed), (plain, _) = (
            json.loads((tmp_path / name / f"rank{rank}.json").read_text()) for name in ("npu", "cpu")
        )
        assert (whole["device"], plain["device"]) == (f"npu:{rank}", "cpu")
        assert (whole["backend"], plain["backend"]) == (("hccl", "gloo") if processes > 1 else (None, None))
        assert len(whole["losses"]) == 20 and whole["losses"][-1] < 0.95 * whole["losses"][0]
        # The kernels are the same, but PyTorch may pick other forms of them for an accelerator.
        assert whole["losses"] == pytest.approx(plain["losses"], abs=1e-5)
        assert resumed["losses"] == whole["losses"][10:]


@pytest.mark.slow
def test_the_mixture_of_experts_learns_as_its_plain_twin_does():
    output = output_of(*EMULATED, *python(2), ROOT / "examples" / "train_moe.py")
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +(\S+) +\S+$", output, re.MULTILINE)]
    assert losses[-1] < losses[0] - 2
    # Only the order of float32 sums differs, and a loss near 4 has steps of 5e-7.
    assert float(output.rpartition("Largest difference in loss:")[2]) < 1e-5
