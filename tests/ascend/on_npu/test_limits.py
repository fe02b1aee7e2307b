"""The chip's limits on PyTorch's own operators. Each call is made twice, since the fast path makes the second."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from uncann.ascend import catalogue
from uncann.ascend.device.limits import calls, manual, rules, table
from uncann.ascend.findings import log

OLD, NEW = "Ascend910B", "Ascend950"
f64, c64 = torch.float64, torch.complex64


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    for name in ("UNCANN_STRICT", "UNCANN_ALLOW", "UNCANN_REPORT", "TORCH_NPU_FALLBACK_CPU_DISABLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UNCANN_CHIP", OLD)
    monkeypatch.setattr(log, "_entries", {})
    monkeypatch.setattr(log, "_warned", set())


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def rules_of(call):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        call(), call()
    return {entry["rule"]: entry["count"] for entry in log.take()}


def permuted(rank):
    return ones(*[2] * rank).permute(*reversed(range(rank)))


def loss_under_autocast():
    with torch.autocast("npu", torch.bfloat16):
        return nn.BCELoss()(ones(3) / 2, ones(3))


def encoder_layer():
    with torch.no_grad():
        return nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).npu().eval()(ones(1, 3, 8))


def scaled_step():
    weight, scaler = ones(2).requires_grad_(), torch.amp.GradScaler("npu")
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight])), scaler.update()


REFUSED = [
    ("repeat_interleave.dtype", lambda: ones(2, 3, dtype=f64).repeat_interleave(2, dim=1)),
    ("repeat_interleave.dtype", lambda: ones(2, dtype=f64).repeat_interleave(ones(2, dtype=torch.int64))),
    ("index.dtype", lambda: ones(4, 3, dtype=c64)[torch.tensor([0, 2])]),
    ("matmul.dtype", lambda: ones(2, 2, dtype=f64) @ ones(2, 2, dtype=f64)),
    ("matmul.dtype", lambda: ones(2, 2, 2, dtype=torch.int64) @ ones(2, dtype=torch.int64)),
    ("mm.dtype", lambda: torch.mm(x := ones(2, 2, dtype=f64), x, out=torch.empty_like(x))),
    ("convolution.dtype", lambda: F.conv2d(ones(1, 1, 3, 3, dtype=f64), ones(1, 1, 2, 2, dtype=f64))),
    ("native_layer_norm.dtype", lambda: F.layer_norm(ones(2, 3, dtype=f64), [3])),
    ("exp.dtype", lambda: ones(3, dtype=torch.int32).exp()),
    ("cat.dtype", lambda: torch.cat([ones(2, dtype=torch.float8_e4m3fn)] * 2)),
    ("normal.dtype", lambda: torch.randn(4, dtype=c64, device="npu")),
    ("normal.dtype", lambda: torch.randn_like(ones(4, dtype=c64))),
    ("float8_cast", lambda: ones(2, dtype=torch.float8_e4m3fn).bfloat16()),
    ("uniform.dtype", lambda: torch.rand(4, dtype=c64, device="npu")),
    ("random.dtype", lambda: torch.randint(9, (4,), dtype=torch.uint64, device="npu")),
    ("float8_cast", lambda: ones(2).to(torch.float8_e5m2)),
    ("float8_cast", lambda: ones(2).copy_(ones(2, dtype=torch.float8_e4m3fn))),
    ("rank", lambda: permuted(10).reshape(-1)),
    ("rank", lambda: permuted(9).contiguous()),
    ("rank", lambda: permuted(9).cpu()),
    ("rank", lambda: ones(*[1] * 9).copy_(ones(1))),
    ("rank", lambda: ones(*[1] * 9) + 1),
    ("memory_format", lambda: ones(2, 3, 4, 5).to(memory_format=torch.channels_last)),
    ("memory_format", lambda: torch.ones(2, 3, 4, 5).to("npu", memory_format=torch.channels_last)),
    ("memory_format", lambda: ones(2, 3, 4, 5, 6).contiguous(memory_format=torch.channels_last_3d)),
    ("memory_format", lambda: torch.empty(2, 3, 4, 5, device="npu", memory_format=torch.channels_last)),
    ("memory_format", lambda: nn.Conv2d(2, 2, 2).npu().to(memory_format=torch.channels_last)),
    ("binary_cross_entropy.autocast", loss_under_autocast),
]

TAKEN = {
    "a promoted operand": lambda: F.mse_loss(ones(3), ones(3, dtype=torch.int64)),
    "a number that promotes": lambda: ones(3, dtype=torch.uint8) % 0.5,
    "a number that promotes only in aclnn": lambda: ones(3, dtype=torch.uint8) % 2,
    "integers that need no rounding": lambda: ones(2, dtype=torch.int8).ceil().round_().trunc(),
    "a derivative of the vendor's own": lambda: ones(2, 3).requires_grad_().renorm(3, 0, 1).sum().backward(),
    "scaling gradients": scaled_step,
    "a CPU scalar": lambda: ones(3).masked_fill(ones(3, dtype=torch.bool), torch.tensor(1.0, dtype=f64)),
    "an empty tensor": lambda: ones(0, 2, dtype=f64) @ ones(2, 2, dtype=f64),
    "a fractional correction": lambda: ones(3, dtype=f64).var(correction=0.5),
    "float64 that is made or copied over": lambda: ones(2, dtype=f64).double() + torch.ones(2).double().npu(),
    "a cast that names the device": lambda: ones(2).to("npu", f64),
    "float8 that is only moved": lambda: torch.ones(2).to("npu", torch.float8_e5m2).clone().to("cpu", torch.float32),
    "complex normals on the CPU": lambda: torch.randn_like(ones(2, dtype=c64), device="cpu"),
    "eight dimensions": lambda: permuted(8).reshape(-1),
    "a view of ten dimensions": lambda: ones(1024).view([2] * 10).flatten(),
    "ten contiguous dimensions to and from the host": lambda: torch.ones([2] * 10).npu().cpu(),
    "the parts of what the vendor has whole": lambda: torch.slogdet(torch.eye(2, device="npu").inverse()),
    "attention": lambda: F.scaled_dot_product_attention(*[ones(1, 2, 3, 8)] * 3, is_causal=True),
    "printing": lambda: repr(torch.arange(5.0, device="npu") / 3) + repr(ones(2, dtype=c64)),
    "the CPU's own tensors": lambda: torch.ones(2, 2).double() @ torch.ones(2, 2).double().lgamma(),
}


@pytest.mark.parametrize(("rule", "call"), REFUSED)
def test_a_refusal_is_recorded_and_raised_under_strict(rule, call, monkeypatch):
    assert rules_of(call) == {f"aten.{rule}": 2}
    monkeypatch.setenv("UNCANN_STRICT", "1")
    with pytest.raises(RuntimeError, match=f"test_limits.py:.* rule aten.{rule},") as error:
        call()
    assert ("161002" in str(error.value)) == rule.endswith(("dtype", "rank"))
    monkeypatch.setenv("UNCANN_ALLOW", f"aten.{rule}")
    call()


@pytest.mark.parametrize("chip", [OLD, NEW])
@pytest.mark.parametrize("case", TAKEN)
def test_what_the_chip_takes_gives_no_finding(case, chip, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", chip)
    assert rules_of(TAKEN[case]) == {}


def test_the_chips_differ_and_a_message_says_what_to_do(monkeypatch):
    def index():
        return ones(4, dtype=c64)[torch.tensor([0])]

    index()
    (entry,) = log.take()
    assert entry["message"] == "index got self of dtype complex64"
    assert entry["on_the_chip"].endswith("float32 or float64. The Ascend950 takes complex64.")
    assert "view_as_real" in entry["cure"] and entry["source"] == "ops-nn: index/index/op_api/aclnn_index.cpp"
    monkeypatch.setenv("UNCANN_CHIP", NEW)
    assert rules_of(index) == {}
    assert rules_of(ones(2, dtype=torch.float8_e4m3fn).float) == {}
    ones(2, dtype=f64).repeat_interleave(2)
    assert [entry["cure"] for entry in log.take()] == [
        "Cast self with .to(torch.float32), or make this call on the CPU."
    ]


def test_double_gives_float32_only_under_strict(monkeypatch):
    x = ones(2).requires_grad_()
    assert rules_of(x.double) == {"aten.float64_cast": 2} and x.double().dtype == f64
    monkeypatch.setenv("UNCANN_STRICT", "1")
    with pytest.warns(UserWarning, match="Device do not support double dtype now") as caught:
        results = [x.double(), x.to(f64)]
    assert len(caught) == 1 and [y.dtype for y in results] == [torch.float32] * 2
    assert torch.autograd.grad(results[0].sum(), x)[0].tolist() == [1, 1]


def test_a_fallback_warns_under_strict_and_can_be_forbidden(monkeypatch):
    assert rules_of(encoder_layer) == {"aten._transformer_encoder_layer_fwd.fallback": 2}
    monkeypatch.setenv("UNCANN_STRICT", "1")
    with pytest.warns(UserWarning, match="CAUTION: The operator 'aten::lgamma.out' is not currently supported"):
        assert ones(2).lgamma().tolist() == [0, 0]
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    with pytest.raises(RuntimeError, match="set_fastpath_enabled"):
        encoder_layer()


def test_a_refused_call_writes_nothing_and_a_wrong_one_keeps_its_error(monkeypatch):
    monkeypatch.setenv("UNCANN_STRICT", "1")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ones(2, 3, dtype=f64) @ ones(2, 3, dtype=f64)
    assert log.take() == []
    x = ones(2, dtype=f64)
    with pytest.raises(RuntimeError, match=r"aten\.masked_fill\.dtype"):
        x.masked_fill_(ones(2, dtype=torch.bool), 5)
    assert x.tolist() == [1, 1]


def test_the_backward_pass_has_limits_of_its_own():
    y = ones(2, 2, dtype=f64).requires_grad_().softmax(0)
    assert rules_of(lambda: y.backward(y, retain_graph=True)) == {"aten._softmax_backward_data.dtype": 2}


def test_autograd_and_fake_tensors_see_the_parts_of_a_whole_operator():
    x = ones(2, 2).requires_grad_()
    for _ in range(2):
        assert (x @ x).grad_fn.name() == "MmBackward0" and x.t().contiguous().grad_fn.name() == "CloneBackward0"
        with FakeTensorMode():
            assert (ones(4, 2, 3) @ ones(3)).repeat_interleave(2, 0).shape == (8, 2)


@pytest.mark.slow
@pytest.mark.parametrize("inference", [False, True])
def test_the_compiler_sees_the_parts_too_with_symbolic_sizes(inference):
    from torch._dynamo.backends.common import aot_autograd

    def function(a, b):
        return (a @ b).transpose(0, 1).contiguous().repeat_interleave(2, 0)

    def record(graph, _):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return graph

    graphs = []
    torch._dynamo.reset()
    compiled = torch.compile(function, backend=aot_autograd(fw_compiler=record), dynamic=True, fullgraph=True)
    with torch.inference_mode(inference):
        for a, b in ((ones(rows, 4, 6), ones(6, 7)) for rows in (3, 5)):
            assert torch.equal(compiled(a, b), function(a, b))
    assert len(graphs) == 1 and "aten.mm.default" in graphs[0] and log.take() == []


def test_the_data_fits_pytorchs_schemas():
    names = [rule.name for group in catalogue.groups().values() for rule in group if rule.name.startswith("aten.")]
    assert len(names) == len(set(names)) > 400
    missing = []
    for overload in [*table.overloads(), *table.fallbacks()]:
        name, _, variant = overload.partition(".")
        if (op := getattr(getattr(torch.ops.aten, name, None), variant or "default", None)) is None:
            missing.append(overload)  # from an older torch
            continue
        tensors = {argument.name for argument in op._schema.arguments if "Tensor" in str(argument.type)}
        assert all(tensors.issuperset(limit.arguments) for limit in calls.checks_of(op).limits), overload
    assert len(missing) < 20


def test_the_manual_has_a_row_for_each_operator():
    lines = list(manual.lines())
    rows = [line.split("`")[1] for line in lines if line.startswith("| `")]
    assert sorted(rows) == sorted(set(map(table.operator_of, table.overloads())))
    assert [line.split("`")[1] for line in lines if line.startswith("- **")] == [rule.name for rule in rules.GENERAL]
    assert "| `matmul` | f16 bf16 f32 | The same |  | ops-nn: matmul/mat_mul_v3 |" in lines
    assert "`_transformer_encoder_layer_fwd`" in lines[-1]
