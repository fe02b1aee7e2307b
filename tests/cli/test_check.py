import json

import torch

from uncann.bench import check
from uncann.mx import reference


def test_check_reports_a_kernel_that_differs(run, monkeypatch):
    few = [item for item in check.checks() if item.dtype == torch.float32][4:6]
    monkeypatch.setattr(check, "checks", lambda: few)
    status, output, _ = run("check")
    assert status == 0 and "2 passed, 0 failed" in output

    right = reference.rms_norm
    monkeypatch.setattr(reference, "rms_norm", lambda x, gamma, eps: right(x, gamma, 2 * eps))
    status, output, _ = run("check", "--json")
    report = json.loads(output)
    assert status == 1 and not report["passed"]
    assert [bool(item["failure"]) for item in report["checks"]] == [False, True]
