"""`npu_attention_update` against attention over all the keys at once."""

import pytest
import torch

from uncann.ascend.status import Refusal
from uncann.bench.compare import assert_close

update = torch.ops.npu.npu_attention_update


@pytest.mark.parametrize("mark", [torch.inf, -torch.inf])
def test_parts_merge_into_the_whole(mark):
    scores, value = 3 * torch.randn(4, 9, dtype=torch.float64) + 100, torch.randn(9, 8, dtype=torch.float64)
    scores[1, :3] = scores[2] = -torch.inf
    lse = [part.logsumexp(1).nan_to_num(neginf=mark).float() for part in scores.split(3, 1)]
    parts = [(s.softmax(1).nan_to_num() @ v).float() for s, v in zip(scores.split(3, 1), value.split(3), strict=True)]
    out, merged = update(lse, parts, 1)
    # An lse near 100 is rounded to 4e-6, and that is each weight's relative error.
    torch.testing.assert_close(out, (scores.softmax(1).nan_to_num() @ value).float(), rtol=0, atol=3e-5)
    torch.testing.assert_close(merged, scores.logsumexp(1).float())
    assert update(lse, parts, 0)[1] is None


def test_halves_are_rounded_once():
    lse, parts = torch.randn(16, 5), torch.randn(16, 5, 8).bfloat16()
    out, _ = update(list(lse), list(parts), 0)
    assert_close(out, (lse.double().softmax(0)[..., None] * parts).sum(0).bfloat16())


@pytest.mark.parametrize(
    ("parts", "rows", "width", "message"),
    [(17, 2, 8, "lse must hold from 1 to 16"), (2, 3, 8, r"lse\[0\] shape must be \[3\]"), (2, 2, 12, "multiple of 8")],
)
def test_refusals(parts, rows, width, message, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend950")
    with pytest.raises(Refusal, match=message):
        update([torch.zeros(2)] * parts, [torch.zeros(rows, width)] * parts, 0)


def test_no_parts_are_refused():
    with pytest.raises(Refusal, match="lse must hold from 1 to"):
        update([], [torch.zeros(2, 8)], 0)
