"""The top-k and top-p filters."""

import math

import pytest
import torch

from tests.ascend.layer_oracle import plain_950  # noqa: F401


def filtered(row, p, k):
    if k is not None and 0 < k < len(row):
        least = sorted(row)[-k]
        row = [value if value >= least else -math.inf for value in row]
    if p is not None:
        total, running, row = sum(map(math.exp, row)), 0.0, list(row)
        for place in sorted(range(len(row)), key=row.__getitem__)[:-1]:
            running += math.exp(row[place]) / total
            if running <= 1 - p:
                row[place] = -math.inf
    return row


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("p", "k"),
    [
        ([0.9, 0.5, 0.0, 1.0], [7, 3, 5, 1]),
        ([0.9, 0.5, 0.0, 1.0], [0, -1, 64, 900]),
        ([0.9, 0.5, 0.0, 1.0], None),
        (None, [7, 0, 63, 64]),
    ],
)
def test_it_keeps_what_the_formula_keeps_also_among_ties(p, k, dtype):
    logits = (torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) * 3).round().to(dtype) / 2
    p, k = p and torch.tensor(p, dtype=dtype), k and torch.tensor(k, dtype=torch.int32)
    each = [[None] * 4 if values is None else values.tolist() for values in (logits, p, k)]
    assert torch.ops.npu.npu_top_k_top_p(logits, p, k).tolist() == list(map(filtered, *each))


def test_rows_without_a_finite_logit_and_empty_batches_pass_through():
    for logits in (torch.full((2, 8), -math.inf), torch.empty(0, 8), torch.empty(2, 0)):
        p, k = torch.full((len(logits),), 0.5), torch.ones(len(logits), dtype=torch.int32)
        assert torch.equal(torch.ops.npu.npu_top_k_top_p(logits, p, k), logits)
