"""The chunked gated delta rule, against the recurrence in float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.ascend.layer_oracle import plain_950  # noqa: F401
from uncann.bench.compare import assert_close


def call(q, k, v, beta, g, states, lengths):
    options = {"beta": beta, "g": g, "initial_state": states, "actual_seq_lengths": torch.tensor(lengths).int()}
    return torch.ops.npu.npu_chunk_gated_delta_rule(q, k, v, scale=0.5, **options)


def recurrence(q, k, v, beta, g, states, lengths):
    q, k = (x.double().repeat_interleave(2, 1)[..., None] for x in (q, k))
    out, states = torch.zeros(v.shape).double(), states.double()
    for t, sequence in enumerate(sequence for sequence, length in enumerate(lengths) for _ in range(length)):
        state = states[sequence] * (1 if g is None else g[t].double().exp()[:, None, None])
        states[sequence] = state + beta[t, :, None, None] * (v[t, ..., None] - state @ k[t]) @ k[t].mT
        out[t] = (states[sequence] @ q[t])[..., 0] * 0.5
    return out, states


def tensors(tokens):
    q, k = F.normalize(torch.randn(2, tokens, 2, 6), dim=-1).bfloat16()
    return q, k, torch.randn(tokens, 4, 5).bfloat16(), torch.rand(tokens, 4).bfloat16()


@pytest.mark.parametrize(("strength", "dtype"), [(None, torch.bfloat16), (0.1, torch.float32), (30, torch.float32)])
def test_sequences_of_any_length_follow_the_recurrence(strength, dtype):
    g = strength and -strength * torch.rand(140, 4) ** 4
    if strength:
        g[100, 0] = -torch.inf
    arguments = *tensors(140), g, torch.randn(4, 4, 5, 6).to(dtype), [1, 0, 131, 5]
    assert_close(call(*arguments), recurrence(*arguments))


@pytest.mark.parametrize("lengths", [[2, 2], [-1, 2]])
def test_lengths_out_of_range_are_an_error(lengths):
    with pytest.raises(RuntimeError, match=r"actual_seq_lengths must .* at most the 3 tokens"):
        call(*tensors(3), None, torch.zeros(2, 4, 5, 6), lengths)
