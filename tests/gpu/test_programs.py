"""Whole programs on a GPU: Ascend code under `uncann run --device cuda`, and the torch.compile backend."""

import subprocess
import sys

import pytest
import torch

import uncann
from uncann.bench import inputs
from uncann.bench.compare import assert_close, assert_same_bits, leaves
from uncann.compiler.backend import backend

pytestmark = pytest.mark.triton

ASCEND_PROGRAM = """
import sys, torch, torch_npu, uncann
from uncann.bench.compare import assert_same_bits
from uncann.mx import reference

torch.manual_seed(0)
x, residual, gamma = torch.randn(8, 256).half(), torch.randn(8, 256).half(), torch.rand(256).half()
on_npu = [tensor.npu() for tensor in (x, residual, gamma)]
assert on_npu[0].is_npu and on_npu[0].device.type == sys.argv[1]
y, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_mx_quant(*on_npu, dst_type=torch.float8_e4m3fn)
expected = reference.add_rms_norm_mx_quant(x, residual, gamma, None, 1e-6, "e4m3", "floor", "rint")
assert_same_bits([y.cpu(), scales.cpu().flatten(1), total.cpu()], expected[:3])

weight = torch.nn.Parameter(gamma.float().to("npu:0"))
torch_npu.npu_rms_norm(x.float().npu(), weight)[0].sum().backward()
torch.npu.synchronize()
torch.testing.assert_close(weight.grad.cpu(), torch.nn.functional.rms_norm(x.float(), [256], eps=1e-6).sum(0))
assert "uncann.mx.gpu.norm" in sys.modules and "uncann.mx.cpu.norm" not in sys.modules
"""


def test_ascend_code_runs_on_the_triton_kernels(device):
    command = [sys.executable, "-m", "uncann", "run", "--device", device.type, sys.executable, "-c", ASCEND_PROGRAM]
    done = subprocess.run([*command, "cuda" if device.type == "cuda" else "npu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def block(x, residual, gamma):
    y, residual, _ = uncann.add_rms_norm(-x, residual, gamma)
    return uncann.mx_quantize(y, "e2m1"), residual


@pytest.fixture
def operands(device):
    torch.compiler.reset()
    with device:
        x, residual = (inputs.normal(33, 512, dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
        return x, residual, inputs.norm_weight(512, x.dtype)


def test_the_compile_backend_fuses_and_changes_no_byte(operands):
    assert [fired.rule for fired in uncann.compiler.explain(block, *operands).fired] == ["norm + quantise"]
    torch.compiler.reset()
    compiled = torch.compile(block, backend=backend, fullgraph=True)  # its name is known only once uncann is installed
    assert_same_bits(compiled(*operands), block(*operands))


def test_inductors_cuda_graphs_replay_on_new_values(operands):
    compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):  # to warm up, to record and to replay
        operands[0].mul_(-1.5)
        assert_same_bits(compiled(*operands), block(*operands))


def test_a_compiled_training_step_has_eagers_gradients(operands):
    def step(*tensors):
        return uncann.add_rms_norm(*tensors)[:2]

    tensors = [tensor.requires_grad_() for tensor in operands]
    upstream = [tensor.detach() for tensor in tensors[:2]]
    ours, eager = (torch.autograd.grad(leaves(f(*tensors)), tensors, upstream) for f in (torch.compile(step), step))
    assert_close(ours, eager)
