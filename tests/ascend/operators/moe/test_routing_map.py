"""Permuting and unpermuting by a routing map, against lists of (token, expert) pairs that autograd differentiates."""

import pytest
import torch

from tests.ascend.layer_oracle import assert_follows, plain_950  # noqa: F401

npu = torch.ops.npu
CHOSEN = torch.tensor([[0, 1, 1], [1, 0, 0], [1, 0, 1], [0, 0, 1]], dtype=torch.int8)
PAIRS = {
    False: [(1, 0), (2, 0), (0, 1), (0, 2), (2, 2), (3, 2)],
    True: [(1, 0), (2, 0), (0, 1), (1, 1), (0, 2), (2, 2)],
}
INDEX = {False: [2, 3, 0, -1, 1, 4, 5, -1], True: [1, 2, 0, 1, 0, 2]}
both_modes = pytest.mark.parametrize("padded", [False, True])


@both_modes
def test_permute(padded):
    def ours(tokens, probs):
        rows, row_probs, index = npu.npu_moe_token_permute_with_routing_map(
            tokens, CHOSEN, probs=probs, num_out_tokens=8, drop_and_pad=padded
        )
        assert index.tolist() == INDEX[padded]
        return torch.cat([rows, row_probs[:, None]], 1)

    def formula(tokens, probs):
        rows = [torch.cat([tokens[t], probs[t, e, None]]) for t, e in PAIRS[padded]]
        return torch.stack(rows + [tokens.new_zeros(6)] * (0 if padded else 2))

    assert_follows(ours, formula, torch.randn(4, 5).bfloat16(), torch.rand(4, 3).bfloat16())


@both_modes
def test_unpermute(padded):
    index, options = torch.tensor(INDEX[padded]).int(), {"routing_map": CHOSEN, "drop_and_pad": padded}

    def ours(rows, probs=None):
        return npu.npu_moe_token_unpermute_with_routing_map(rows, index, [4, 5], probs=probs, **options)

    def formula(rows, probs=None):
        y = [rows.new_zeros(5)] * 4
        for row, (t, e) in zip(rows, PAIRS[padded], strict=False):
            y[t] = y[t] + row * (1 if probs is None else probs[t, e])
        return torch.stack(y)

    rows, probs = torch.randn(len(index), 5).bfloat16(), torch.rand(4, 3)
    assert_follows(ours, formula, rows, probs)
    assert_follows(ours, formula, rows)
    _, order, ids, picked = npu._npu_moe_token_unpermute_with_routing_map(rows, index, [4, 5], probs=probs, **options)
    pairs = PAIRS[padded] if padded else [PAIRS[padded][row] if row >= 0 else None for row in INDEX[padded]]
    assert picked.tolist() == [probs[pair].item() if pair else 0 for pair in pairs]
    assert not padded or (order.tolist(), ids.tolist()) == ([2, 4, 0, 3, 1, 5], [0, 0, 1, 1, 2, 2])


@both_modes
def test_an_index_out_of_range_is_an_error(padded):
    rows, index = torch.ones(12, 5), torch.full((12,), 12).int()
    for call in (
        lambda: npu.npu_moe_token_unpermute_with_routing_map(rows, index, [4, 5], drop_and_pad=padded),
        lambda: npu.npu_moe_token_permute_with_routing_map_grad(rows, None, index, CHOSEN, 3, 4, padded),
        lambda: npu.npu_moe_token_unpermute_with_routing_map_grad(rows[:4], index, index, None, None, None, padded, []),
    ):
        with pytest.raises(RuntimeError, match=r"must be from -?\d to \d+, got 12"):
            call()


def test_a_token_may_not_choose_more_experts_than_it_has_rows():
    with pytest.raises(RuntimeError, match="routing_map must choose at most 1 experts for a token, got 2"):
        npu.npu_moe_token_permute_with_routing_map(torch.ones(4, 5), CHOSEN)


@both_modes
def test_no_tokens(padded):
    tokens, probs = torch.ones(0, 5, requires_grad=True), torch.ones(0, 3, requires_grad=True)
    options = {"probs": probs, "drop_and_pad": padded}
    rows, _, index = npu.npu_moe_token_permute_with_routing_map(tokens, CHOSEN[:0], **options)
    npu.npu_moe_token_unpermute_with_routing_map(
        rows, index, [0, 5], routing_map=CHOSEN[:0], **options
    ).sum().backward()
    assert tokens.grad.shape == (0, 5) and probs.grad.shape == (0, 3)
