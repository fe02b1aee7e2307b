import pytest
import torch

from uncann import ops
from uncann.bench import measure, peers, rivals
from uncann.bench.cases import CASES, Case
from uncann.bench.measure import Benchmark
from uncann.bench.measurement import Measurement

SMALL = sorted({Case(case.operator, case.fmt, 8, 256) for case in CASES}, key=str)


@pytest.fixture
def benchmark():
    benchmark = Benchmark(1, torch.device("cpu"))
    benchmark.rivals.compiles = False
    return benchmark


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_every_case_and_peer_passes_its_check(case, benchmark):
    assert list(benchmark.measure(case).peers) == ["eager", "torchao"][: 2 if case.fmt else 1]


def test_a_wrong_result_is_never_timed(benchmark, monkeypatch):
    monkeypatch.setattr(measure, "race", None)
    monkeypatch.setattr(peers, "rms_norm", lambda x, gamma: (x, torch.ones(8, 1)))
    with pytest.raises(AssertionError, match="eager agrees with uncann on only"):
        benchmark.measure(Case("rms_norm", None, 8, 256))
    monkeypatch.setattr("uncann.ops.rms_norm", lambda x, gamma: (x, torch.ones(8, 1)))
    with pytest.raises(AssertionError, match="output 0 differs"):
        benchmark.measure(Case("rms_norm", None, 8, 256))


def test_on_a_gpu_a_peer_that_disagrees_costs_no_other_figure(monkeypatch):
    monkeypatch.setattr(rivals, "_compiled", lambda *_: lambda x, gamma: (x, torch.ones(8, 1)))
    monkeypatch.setattr(rivals.liger, "rival", lambda *_: None)
    case, found = Case("rms_norm", None, 8, 256), rivals.Rivals(torch.device("cuda"))
    workload = case.workload(torch.bfloat16, torch.device("cpu"))
    assert list(found.checked(case, workload, workload.ours(*workload.tensors))) == ["eager"]
    assert found.notes[-1].startswith("torch.compile is left out of rms_norm 8x256: torch.compile agrees")


def test_missed_targets_are_named():
    times = {"allocating": 2.0, "with_out": 1.0, "float16_with_out": 1.2, "copy": 0.9, "peers": {"a": 50.0, "b": 11.0}}
    assert Measurement(CASES[0], 1, **times).missed_targets == []
    times |= {"with_out": 1.2, "float16_with_out": 1.6, "allocating": 3.0}
    assert Measurement(CASES[0], 1, **times).missed_targets == [
        "5x the fastest peer",
        "0.9 of copy_",
        "float16 within 1.3x",
    ]
    step, training = (
        Case("mhc_step", None, 1, 1, separate_target=1.2),
        Case("mhc_training", None, 1, 1, saved_target=0.5),
    )
    assert Measurement(step, 1, 1.0, {"a": 2.0}, separate=1.1).missed_targets == ["1.2x the separate calls"]
    saved = {"uncann": 6, "a": 10, "b": 20}
    assert Measurement(training, 1, 1.0, {"a": 2.0, "b": 3.0}, saved_bytes=saved).missed_targets == [
        "0.5 of the fastest peer's saved bytes"
    ]


def test_wrong_gradients_are_never_timed(benchmark, monkeypatch):
    right = ops.mhc_post
    monkeypatch.setattr(ops, "mhc_post", lambda x, *rest: right(x.detach(), *rest))
    with pytest.raises(AssertionError, match="output 1 is off by"):
        benchmark.measure(Case("mhc_training", None, 8, 256))
