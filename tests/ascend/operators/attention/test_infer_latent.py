"""Rope parts, sinks and the second version's names, against each sequence's whole score matrix in float64."""

import pytest
import torch

from tests.ascend.operators.attention.oracle import CAUSAL, expected, largest_allocation
from uncann.bench.compare import assert_close, assert_same_bits

npu = torch.ops.npu
infer, infer_v2 = npu.npu_fused_infer_attention_score, npu.npu_fused_infer_attention_score_v2
TABLE, KEYS = torch.tensor([[5, 0, 3], [2, -1, -1]], dtype=torch.int32), [40, 7]


def normal(*shape):
    return torch.randn(shape).bfloat16()


def latent_call(layout, tokens, blocks=6):
    """As vLLM decodes. Both caches are strided views of one buffer."""
    query, buffer = normal(2, 4, tokens, 576), torch.empty(blocks, 16 * 600, dtype=torch.bfloat16)
    buffer[:6] = normal(6, 16 * 600)
    cache, rope = buffer[:, : 16 * 512].view(-1, 1, 16, 512), buffer[:, -16 * 64 :].view(-1, 1, 16, 64)
    arranged = {"BNSD": query, "BSND": query.transpose(1, 2), "TND": query.transpose(1, 2).flatten(0, 1)}
    nope, query_rope = arranged[layout.partition("_")[0]].split(512, -1)
    given = {"query": nope, "key": cache, "value": cache, "query_rope": query_rope, "key_rope": rope}
    given |= {"num_query_heads": 4, "num_key_value_heads": 1, "input_layout": layout, "softmax_scale": 0.05}
    given |= {"block_table": TABLE, "block_size": 16, "actual_seq_kvlen": KEYS}
    return query, given | (CAUSAL | {"actual_seq_qlen": [tokens, 2 * tokens]} if "T" in layout else {})


@pytest.mark.parametrize(("layout", "tokens"), [("BNSD_NBSD", 1), ("BSND_NBSD", 1), ("TND_NTD", 5)])
def test_latent_decoding(layout, tokens, attention_route):
    query, given = latent_call(layout, tokens)
    out, _ = infer_v2(**given)
    for sequence, keys in enumerate(KEYS):
        key = (
            torch.cat([given["key"], given["key_rope"]], -1)[TABLE[sequence]].view(1, 1, -1, 576)[:, :, :keys].double()
        )
        wanted = expected(query[sequence, None].double(), key, key[..., :512], scale=0.05, **CAUSAL)[0]
        assert_close(out.view(4, 2, tokens, 512)[:, sequence], wanted[0].bfloat16())
    filled, workspace = torch.empty_like(out), npu._npu_fused_infer_attention_score_v2_get_max_workspace(**given)
    assert infer_v2.out(**given, workspace=workspace, out=[filled, normal(2)])[0] is filled
    assert_same_bits(filled, out)


def test_decoding_does_not_copy_the_cache(attention_route):
    small, large = (latent_call("BNSD_NBSD", 1, blocks)[1] for blocks in (6, 1000))
    assert largest_allocation(lambda: infer_v2(**small)) >= largest_allocation(lambda: infer_v2(**large))


def test_packed_rope_parts_and_the_log_sum_exp(attention_route):
    query, key, value = normal(20, 2, 192), normal(20, 2, 192), normal(20, 2, 128)
    given = {"actual_seq_lengths": [3, 20], "actual_seq_lengths_kv": [3, 20], "softmax_lse_flag": True, **CAUSAL}
    given |= {"query_rope": query[..., 128:], "key_rope": key[..., 128:], "input_layout": "TND", "scale": 0.1}
    out, lse = infer(query[..., :128], key[..., :128], value, num_heads=2, **given)
    for own in (slice(3), slice(3, 20)):
        wanted, top, total = expected(
            *(t[own].transpose(0, 1)[None].double() for t in (query, key, value)), scale=0.1, **CAUSAL
        )
        assert_close(out[own], wanted[0].transpose(0, 1).bfloat16())
        torch.testing.assert_close(lse[own], (top + total.log())[0, ..., :1].transpose(0, 1).float())


def test_a_sink_takes_its_share(attention_route):
    (query, key, value), sink = normal(3, 5, 2, 16), normal(2)
    given = {"actual_seq_qlen": [5], "actual_seq_kvlen": [5], "input_layout": "TND", "softmax_scale": 0.25, **CAUSAL}
    out, _ = infer_v2(query, key, value, num_query_heads=2, learnable_sink=sink, **given)
    operands = (t.transpose(0, 1)[None].double() for t in (query, key, value))
    assert_close(out, expected(*operands, sink=sink.double(), scale=0.25, **CAUSAL)[0][0].transpose(0, 1).bfloat16())
