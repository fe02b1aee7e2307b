"""The self-check, and that the default run thereby checks the values of every shipped kernel."""

import pytest
import torch

from tests.bench import shipped
from tests.bench.mutants import COVERED
from uncann.bench.check import checks

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def covered_by(check, backend):
    """The kernels that the table counts on this case for."""
    case = (check.operator, backend, check.dtype)
    return {covered.kernel for covered in COVERED if (covered.check, covered.backend, torch.bfloat16) == case}


def marks_of(check, backend):
    """Whatever the table counts on is in the default run. Of the rest, what is long to compile or interpret is not."""
    if backend == "triton":
        slow = [pytest.mark.slow_if_interpreted, *[pytest.mark.ci] * (check.dtype == torch.float16)]
        return [pytest.mark.triton, *([] if covered_by(check, backend) else slow)]
    if check.operator.startswith("mx_rotate") and not covered_by(check, backend):
        return [pytest.mark.slow]  # test_rotate.py has the rotation itself in every dtype
    is_long = check.operator.startswith(("npu_", "decoding")) or check.dtype == torch.float16
    return [pytest.mark.slow, pytest.mark.ci] if is_long and not covered_by(check, backend) else []


CASES = [
    pytest.param(backend, check, id=f"{backend}-{check.operator}-{check.dtype}", marks=marks_of(check, backend))
    for backend, device in (("cpu", CPU), ("triton", GPU))
    for check in checks()
    if check.applies_to(device)
]


@pytest.mark.parametrize(("kernels", "check"), CASES, indirect=["kernels"])
def test_self_check(kernels, check, monkeypatch):
    reached = shipped.record(kernels, monkeypatch)
    check.run(CPU)
    assert not hasattr(torch, "npu")
    assert covered_by(check, kernels) <= reached


def test_every_shipped_kernel_has_a_check_in_the_default_run():
    """A new kernel needs a check in src/uncann/bench, and a row in mutants.py."""
    by_default = [case.values for case in CASES if {mark.name for mark in case.marks} <= {"triton"}]
    checked = {kernel for backend, check in by_default for kernel in covered_by(check, backend)}
    assert checked == shipped.cpu_kernels() | shipped.triton_kernels() | {shipped.GATHER}


def test_every_bug_can_still_be_planted():
    """If a kernel's line has changed, give mutants.py its new text, and run `make test-mutants`."""
    for covered in COVERED:
        source = (shipped.PACKAGE / covered.file).read_text(encoding="utf-8")
        assert {source.count(right) for right in covered.bugs} == {1}, covered
