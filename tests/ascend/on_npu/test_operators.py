"""Our operators and the vendor's, on npu tensors. Their values are tested on CPU tensors."""

import pytest
import torch
import torch_npu
from cann_ops_transformer import ops as transformer
from torch.utils._pytree import tree_map_only

import uncann
from tests.mhc import oracle
from tests.mhc.forms import FORMS
from tests.runtime.test_transfer import LAYOUTS, assert_copies
from tests.support import OPS, map_tensors
from uncann.bench.compare import assert_same_bits, leaves

X, RESIDUAL, GAMMA = OPS[3].arguments((4, 64))
STEP = oracle.step_operands((3,), 4, 128)
PRE = (STEP[0], *STEP[4:7])
QKV = [torch.randn(2, 5, 2, 8) for _ in range(3)]

CALLS = {
    **{str(op): (op, op.arguments((4, 64))) for op in OPS},
    **{str(form): (form, form.operands((3,), 4, 64, torch.bfloat16)) for form in FORMS},
    "npu_fused": (torch_npu.npu_add_rms_norm_dynamic_mx_quant, (X, RESIDUAL, GAMMA)),
    "npu_quant": (lambda x: torch_npu.npu_dynamic_mx_quant(x, axis=0, dst_type=torch.float8_e4m3fn), (X,)),
    "npu_swiglu": (torch_npu.npu_swiglu_mx_quant, (X,)),
    "npu_rms_norm": (torch.ops.npu.npu_rms_norm, (X, GAMMA)),
    "npu_mhc_pre": (lambda *tensors: torch_npu.npu_mhc_pre(*tensors, out_flag=1), PRE),
    "npu_mhc_sinkhorn": (lambda logits: torch_npu.npu_mhc_sinkhorn(logits, out_flag=1), STEP[1:2]),
    "npu_mhc_post": (torch_npu.npu_mhc_post, STEP[:4]),
    "transformer": (lambda *tensors: transformer.mhc_pre_sinkhorn(*tensors, 4, 20), PRE),
    "attention": (lambda *qkv: torch_npu.npu_fusion_attention(*qkv, 2, "BSND")[:3], QKV),
}


def on(device, value):
    return tree_map_only(torch.Tensor, lambda t: t.to(device), value)


def outcome(call, tensors, training):
    tensors = oracle.leaves_of(*tensors) if training else tensors
    results = [t for t in leaves(call(*tensors)) if t is not None]
    if trained := [t for t in results if t.requires_grad]:
        torch.autograd.backward(trained, [t.detach() for t in trained])
    return results + [t.grad for t in tensors if t is not None and t.grad is not None]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("training", [False, True])
def test_the_bytes_and_gradients_are_the_cpus(name, training):
    call, tensors = CALLS[name]
    actual = outcome(call, on("npu:1", tensors), training)
    assert {str(t.device) for t in actual} == {"npu:1"}
    assert_same_bits(on("cpu", actual), outcome(call, tensors, training))


@pytest.mark.parametrize("name", ["add_rms_norm", "pre", "npu_fused", "npu_mhc_post", "attention"])
def test_a_forgotten_npu_raises(name):
    call, tensors = CALLS[name]
    for moved in ([tensors[0].npu(), *tensors[1:]], [tensors[0], *on("npu", tensors[1:])]):
        with pytest.raises((ValueError, RuntimeError), match=r"must be on|same device"):
            call(*moved)


def test_out_is_refilled_in_place():
    x, residual, gamma = on("npu", (X, RESIDUAL, GAMMA))
    out = map_tensors(torch.zeros_like, uncann.add_rms_norm_mx_quant(x, residual, gamma))._replace(residual=residual)
    assert uncann.add_rms_norm_mx_quant(x, residual, gamma, out=out) is out and residual._version > 0
    assert_same_bits(on("cpu", out), uncann.add_rms_norm_mx_quant(X, RESIDUAL, GAMMA))


def test_the_chip_decides(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    with pytest.raises(RuntimeError, match=r"the chip is Ascend910B.*561003"):
        torch_npu.npu_dynamic_mx_quant(X.npu())


@pytest.mark.parametrize("devices", [("cpu", "npu"), ("npu", "cpu"), ("npu", "npu"), ("npu:1", "npu:0")], ids=str)
@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.bfloat16], ids=str)
def test_copy(devices, dtype):
    for target in LAYOUTS:
        assert_copies(dtype, target, "transposed", *devices)


def test_copy_within_a_tensor_and_mx_tensors():
    x = torch.arange(8.0).view(2, 4).npu()
    uncann.copy(x[:, 1:], x[:, :-1])
    assert x.tolist() == [[0, 0, 1, 2], [4, 4, 5, 6]]
    q = uncann.mx_quantize(X, "e2m1")
    moved = q.to("npu:1")
    joined = uncann.MXTensor.cat([moved[:, :32], moved[:, 32:]], 1)
    assert joined.device == moved.device and torch.equal(joined.dequantize().cpu(), q.dequantize())
