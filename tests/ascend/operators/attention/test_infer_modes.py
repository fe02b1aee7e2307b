"""Inference's quantised, padded and shared operands, against each sequence's whole score matrix in float64."""

import re

import pytest
import torch

from tests.ascend.codes_oracle import codes_of, hifloat8_value
from tests.ascend.operators.attention.oracle import CAUSAL, LAYOUTS, expected, largest_allocation
from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.status import Refusal
from uncann.bench.compare import assert_close, assert_same_bits

npu = torch.ops.npu
infer, infer_v2 = npu.npu_fused_infer_attention_score, npu.npu_fused_infer_attention_score_v2
HEADS = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", "scale": 0.2}
HEADS_V2 = {"num_query_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", "softmax_scale": 0.2}
TABLE, FP8 = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32), torch.float8_e4m3fn
SIDES = ("key", "value")


def normal(*shape):
    return torch.randn(shape).bfloat16()


def integers(*shape, most=128):
    return torch.randint(-most, most, shape, dtype=torch.int8)


def paged(tensor):
    """`[2, N, S, ...]` as four blocks, in the order of `TABLE`."""
    halves = [half for sequence in tensor for half in sequence.chunk(2, 1)]
    return torch.stack([halves[TABLE.flatten().tolist().index(block)] for block in range(4)])


def in_strips(cache, width):
    return torch.stack(cache.split(width, 3), 2)


def nibbles(codes):
    return (codes[..., ::2] & 15 | codes[..., 1::2] << 4).view(torch.uint8)


def assert_attends(out, query, key, value, lengths, **options):
    for index, keys in enumerate(lengths):
        own = query[index, None], key[index, None, :, :keys], value[index, None, :, :keys]
        assert_close(out[index], expected(*(t.double() for t in own), scale=0.2, **options)[0][0].to(out.dtype))


@pytest.mark.parametrize(
    ("mode", "shape", "arrange"),
    [
        (0, (1,), torch.clone),
        (0, (2, 1, 16), torch.flatten),
        (1, (2, 1, 8, 1), lambda t: t.view(1, 2, 8)),
        (2, (2, 1, 1), torch.flatten),
        (3, (2, 2, 8, 1), torch.squeeze),
        (4, (2, 1, 8, 1), lambda t: paged(t).squeeze()),
        (5, (2, 2, 8, 1), lambda t: paged(t).squeeze()),
    ],
)
@pytest.mark.parametrize("storage", ["flat", "strips", "int4"])
def test_integer_caches(mode, shape, arrange, storage):
    query, codes = normal(2, 4, 1, 16), integers(2, 2, 2, 8, 16, most=8)
    scales, offsets = torch.rand(2, *shape), torch.randn(2, *shape)
    store = {
        "flat": LAYOUTS["BSH"],
        "strips": lambda t: in_strips(t, 8),
        "int4": lambda t: nibbles(t).view(torch.int32),
    }
    given = {"block_table": TABLE, "block_size": 4, "actual_seq_lengths_kv": [7, 3], **HEADS}
    for side, scale, offset in zip(SIDES, scales, offsets, strict=True):
        given |= {
            f"{side}_antiquant_{k}": v
            for k, v in (("scale", arrange(scale)), ("offset", arrange(offset)), ("mode", mode))
        }
    out, _ = infer(query, *(store[storage](paged(own)) for own in codes), **given)
    values = ((own + offset.double()) * scale for own, offset, scale in zip(codes, offsets, scales, strict=True))
    assert_attends(out, query, *values, [7, 3])


def test_results_are_allocated_ahead():
    query, cache = normal(2, 4, 1, 16), torch.zeros(4, 2, 2, 4, 1, dtype=torch.int32)
    given = {"input_layout": "BNSD_NBSD", "num_heads": 4, "num_key_value_heads": 2, "softmax_lse_flag": True}
    given |= {"block_table": TABLE, "quant_scale2": torch.ones(1)}
    ahead = npu._npu_fused_infer_attention_score_infer_output(query, cache, **given)
    found = infer(query, cache, cache, block_size=4, actual_seq_lengths_kv=[3], antiquant_scale=normal(2), **given)
    for results in (ahead, found):
        assert [(t.shape, t.dtype) for t in results] == [((4, 2, 1, 16), torch.int8), ((2, 4, 1, 1), torch.float32)]


def test_a_quantised_cache_is_not_copied_whole():
    given = {
        "block_table": TABLE,
        "block_size": 4,
        "actual_seq_lengths_kv": [7, 3],
        "antiquant_scale": normal(2),
        **HEADS,
    }
    small, large = (torch.zeros(2 * blocks, 2, 2, 4, 8, dtype=torch.int8)[::2] for blocks in (4, 2**15))
    found = [largest_allocation(lambda c=c: infer(normal(2, 4, 1, 16), c, c, **given)) for c in (small, large)]
    assert found[1] <= found[0]


def test_joint_scales_for_each_token_cover_the_shared_prefix(attention_route):
    query, own, shared = normal(2, 4, 3, 8), integers(2, 2, 2, 5, 8), integers(2, 1, 2, 4, 8)
    scales = torch.rand(2, 2, 9) / 50
    given = {"key_shared_prefix": shared[0], "value_shared_prefix": shared[1], "actual_shared_prefix_len": [3]}
    given |= {"antiquant_scale": scales, "antiquant_mode": 1, "actual_seq_lengths_kv": [5, 2], **CAUSAL, **HEADS}
    whole = torch.cat([shared[..., :3, :].expand(-1, 2, -1, -1, -1), own], 3) * scales[:, :, None, :8, None].double()
    assert_attends(infer(query, *own, **given)[0], query, *whole, [8, 5], **CAUSAL)


def test_packed_fp8_keys_with_a_scale_for_each_token():
    query, codes, scales = normal(2, 4, 1, 8), torch.randn(2, 2, 2, 4, 8).to(FP8), torch.rand(2, 2, 4)
    given = {
        "actual_seq_lengths": [1, 2],
        "actual_seq_lengths_kv": [4, 8],
        "antiquant_scale": scales,
        "antiquant_mode": 1,
    }
    out, _ = infer(query[:, :, 0], *codes.transpose(2, 3).flatten(1, 2), **given, **HEADS | {"input_layout": "TND"})
    assert_attends(out[:, :, None], query, *(codes.double() * scales[:, :, None, :, None]), [4, 4])


@pytest.mark.parametrize(
    ("name", "sizes"), [("float4_e2m1fn_x2", [0, 0.5, 1, 1.5, 2, 3, 4, 6]), ("float4_e1m2fn_x2", torch.arange(8) / 4)]
)
def test_caches_of_4_bit_floats(name, sizes):
    query, codes = normal(2, 4, 1, 64), torch.randint(16, (2, 2, 2, 3, 64), dtype=torch.uint8)
    scales = torch.randint(123, 128, (2, 1, 2, 2, 3, 2), dtype=torch.uint8)
    given = {
        "dequant_scale_key": scales[0],
        "dequant_scale_value": scales[1],
        "key_quant_mode": 6,
        "value_quant_mode": 6,
    }
    out, _ = infer_v2(
        query, *nibbles(codes), key_dtype=CONSTANTS[name], value_dtype=CONSTANTS[name], **given, **HEADS_V2
    )
    values = torch.as_tensor(sizes)[codes.long() % 8] * (1 - 2 * (codes.long() // 8))
    assert_attends(out, query, *(values * 2.0 ** (scales[:, 0].double() - 127).repeat_interleave(32, -1)), [3, 3])


@pytest.mark.parametrize("in_words", [False, True])
def test_an_int8_query_with_one_scale(in_words):
    query, (key, value) = integers(2, 4, 3, 8), integers(2, 2, 2, 5, 8)
    first, second = (torch.tensor([x]) for x in (2.0**-11, 2.0**-12))
    first, second = (t.view(torch.int32).long() if in_words else t for t in (first, second))
    out, _ = infer(
        query, key, value, dequant_scale1=first, quant_scale1=torch.tensor([127.0]), dequant_scale2=second, **HEADS
    )
    assert out.dtype == torch.float16
    assert_attends(out, query * 2.0**-11, key, value * (127 * 2.0**-12), [5, 5])


def test_a_quantised_latent_query_scales_its_rope_part():
    """As vLLM decodes on the 910B."""
    query, cache, ropes = (
        integers(2, 4, 1, 512),
        integers(2, 1, 32, 512),
        (64 * normal(2, 4, 1, 64), 64 * normal(2, 1, 32, 64)),
    )
    of_query, of_cache, stored = torch.rand(2, 4, 1) / 200, torch.tensor([0.01]), in_strips(paged(cache), 32)
    given = {"query_rope": ropes[0].transpose(1, 2), "key_rope": in_strips(paged(ropes[1]), 16), "query_quant_mode": 3}
    given |= {"dequant_scale_query": of_query.mT, "dequant_scale_key": of_cache, "dequant_scale_value": of_cache}
    given |= HEADS_V2 | {"block_table": TABLE, "block_size": 16, "num_key_value_heads": 1, "input_layout": "BSND_NBSD"}
    out, _ = infer_v2(query.transpose(1, 2), stored, stored, actual_seq_kvlen=[20, 5], **given)
    query, key = (torch.cat([own.double(), rope], 3) for own, rope in zip((query, cache), ropes, strict=True))
    assert out.dtype == torch.bfloat16
    assert_attends(out.transpose(0, 1), query * of_query[..., None], key * of_cache, cache * of_cache, [20, 5])


def test_an_fp8_query_over_scales_for_each_slot_and_head():
    query, (key, value) = torch.randn(2, 4, 1, 8).to(FP8), torch.randn(2, 2, 2, 8, 8).to(FP8)
    scales = torch.rand(2, 4, 1, 1), torch.rand(2, 2, 8, 1), torch.rand(2, 1, 1)
    given = {"dequant_scale_query": scales[0].view(2, 4).T, "dequant_scale_key": paged(scales[1]).squeeze()}
    given |= {
        "dequant_scale_value": scales[2].flatten(),
        "query_quant_mode": 3,
        "key_quant_mode": 3,
        "value_quant_mode": 2,
    }
    given |= {"block_table": TABLE, "block_size": 4, "actual_seq_qlen": [1, 2], "actual_seq_kvlen": [7, 3]}
    given |= HEADS_V2 | {"input_layout": "NTD_TND", "quant_scale_p": torch.tensor([256.0])}
    out, _ = infer_v2(query[:, :, 0].transpose(0, 1), paged(key), paged(value), **given)
    assert_attends(out[:, :, None], *(t.double() * s for t, s in zip((query, key, value), scales, strict=True)), [7, 3])


@pytest.mark.parametrize("storage", ["packed", "paged", "strips"])
def test_mxfp8(storage):
    lengths, query, (key, value) = [70, 128], torch.randn(2, 4, 2, 128).to(FP8), torch.randn(2, 2, 2, 128, 128).to(FP8)
    shapes = (2, 4, 2, 4), (2, 2, 128, 4), (2, 2, 4, 128)
    scales = [torch.randint(124, 128, shape, dtype=torch.uint8) for shape in shapes]
    of_query, of_key = (scale.unflatten(3, (2, 2)) for scale in scales[:2])
    of_value = torch.stack([scales[2][:, :, ::2], scales[2][:, :, 1::2]], 4)

    def packed(tensor, counts):
        return torch.cat([own[:, :count].transpose(0, 1) for own, count in zip(tensor, counts, strict=True)])

    given = HEADS_V2 | CAUSAL | {"input_layout": "TND", "actual_seq_qlen": [2, 4], "out_dtype": torch.bfloat16}
    of_query = packed(of_query, [2, 2])
    if storage == "packed":
        stored = [*(packed(t, lengths) for t in (key, value, of_key)), packed(of_value, [2, 2])]
        given |= {"actual_seq_kvlen": [70, 198]}
    else:
        stored = [paged(t) for t in (key, value, of_key, of_value)]
        given |= {"actual_seq_kvlen": lengths, "block_table": TABLE, "block_size": 64}
        of_query = torch.stack(of_query.split(2, 1))
    if storage == "strips":
        tiles = torch.stack(stored[2].split(16, 2), 2).transpose(3, 4)
        stored = [in_strips(stored[0], 32), in_strips(stored[1], 32), tiles, in_strips(stored[3], 16)]
    given |= {"dequant_scale_query": of_query, "dequant_scale_key": stored[2], "dequant_scale_value": stored[3]}
    out, _ = infer_v2(
        packed(query, [2, 2]), *stored[:2], query_quant_mode=6, key_quant_mode=6, value_quant_mode=8, **given
    )
    operands = zip((query, key, value), scales, (3, 3, 2), strict=True)
    wide = (t.double() * 2.0 ** (scale.double() - 127).repeat_interleave(32, dim) for t, scale, dim in operands)
    assert_attends(out.view(2, 2, 4, 128).transpose(1, 2), *wide, lengths, **CAUSAL)


@pytest.mark.parametrize(("dtype", "most"), [(torch.int8, 127), (FP8, 448)])
def test_a_quantised_result(dtype, most):
    """With one key the output is its value, exactly. The second sequence has no key."""
    query, (key, value) = normal(2, 4, 1, 8), normal(2, 2, 2, 1, 8)
    scale, offset = 2.0 ** torch.randint(3, 10, (4, 8)), torch.randint(-9, 9, (4, 8)) / 2
    given = {"quant_scale_out": scale, "quant_offset_out": offset, "actual_seq_kvlen": [1, 0], "out_dtype": dtype}
    out, _ = infer_v2(query, key, value, **given, **HEADS_V2 | {"input_layout": "BNSD_NBSD"})
    wide = (value[0, [0, 0, 1, 1], 0] * scale + offset).clamp(-most - (dtype == torch.int8), most)
    assert_same_bits(out[:, 0, 0], (wide.round() if dtype == torch.int8 else wide).to(dtype))
    assert not out[:, 1].float().any()


@pytest.mark.parametrize("quantised_query", [False, True])
def test_hifloat8_operands(quantised_query):
    codes = [codes_of(torch.randn(shape), "hifloat8") for shape in ((2, 4, 1, 8), (2, 2, 8, 8), (2, 2, 8, 8))]
    query, key, value = (torch.tensor([hifloat8_value(code) for code in range(256)])[own.long()] for own in codes)
    of_query, of_key, of_value = torch.rand(2, 4, 1), torch.rand(2, 2, 8), torch.rand(2)
    given = dict.fromkeys(("key_dtype", "value_dtype"), CONSTANTS["hifloat8"]) | HEADS_V2
    given |= {"block_table": TABLE, "block_size": 4, "actual_seq_kvlen": [7, 3]}
    given |= {"dequant_scale_key": paged(of_key), "dequant_scale_value": of_value, "value_quant_mode": 2}
    if quantised_query:
        given |= {"query_dtype": CONSTANTS["hifloat8"], "dequant_scale_query": of_query, "query_quant_mode": 3}
        first, query = codes[0], query * of_query[..., None]
    else:
        first = query.bfloat16()
    out, _ = infer_v2(first, paged(codes[1]), paged(codes[2]), key_quant_mode=5, **given)
    assert out.dtype == (torch.float16 if quantised_query else torch.bfloat16)
    assert_attends(out, query, key * of_key[..., None], value * of_value[:, None, None], [7, 3])


def test_a_hifloat8_result():
    """With one key the output is its value, exactly. The scales reach both ends of the range."""
    query, (key, value), scale = normal(1, 4, 1, 8), normal(2, 1, 2, 1, 8), 2.0 ** torch.linspace(-24, 20, 32).round()
    out, _ = infer_v2(query, key, value, quant_scale_out=scale, out_dtype=CONSTANTS["hifloat8"], **HEADS_V2)
    assert_same_bits(out.flatten(), codes_of(value[0, [0, 0, 1, 1]].flatten() * scale, "hifloat8"))


def test_a_bias_is_added_after_scaling(attention_route):
    query, (key, value), pse = normal(2, 4, 3, 8), normal(2, 2, 2, 5, 8), normal(1, 4, 4, 7)
    out, _ = infer(query, key, value, pse_shift=pse, **HEADS)
    assert_attends(out, query, key, value, [5, 5], pse=pse[..., :3, :5].double() / 0.2)


def test_padding_on_the_left(attention_route):
    query, (key, value), pse, mask = (
        normal(2, 4, 5, 8),
        normal(2, 2, 2, 8, 8),
        normal(2, 4, 5, 8),
        torch.rand(2, 1, 5, 8) < 0.3,
    )
    given = {"actual_seq_lengths": [4, 2], "actual_seq_lengths_kv": [3, 6], "pse_shift": pse, "atten_mask": mask}
    given |= {"query_padding_size": torch.tensor([1]), "kv_padding_size": torch.tensor([2]), "next_tokens": 0}
    (out, _), wanted = infer(query, key, value, **given, **HEADS), torch.zeros_like(query)
    for index, (rows, columns) in enumerate([(slice(0, 4), slice(3, 6)), (slice(2, 4), slice(0, 6))]):
        own = query[index, None, :, rows], key[index, None, :, columns], value[index, None, :, columns]
        terms = {"pse": pse[index, :, rows, columns].double() / 0.2, "atten_mask": mask[index, :, rows, columns]}
        wanted[index, :, rows] = expected(*(t.double() for t in own), scale=0.2, **terms)[0][0]
    assert_close(out, wanted)


def test_a_tree_of_drafts(attention_route):
    query, key, tree = normal(2, 4, 3, 192), normal(2, 2, 5, 192), torch.rand(2, 3, 3) < 0.5
    operands = {"query": query[..., :128], "key": key[..., :128], "value": key[..., :128]}
    operands |= {"query_rope": query[..., 128:], "key_rope": key[..., 128:]}
    out, _ = infer_v2(**operands, atten_mask=tree, sparse_mode=9, **HEADS_V2)
    mask = torch.cat([torch.zeros(2, 3, 2).bool(), tree], 2)[:, None]
    assert_close(
        out, expected(query.double(), key.double(), key[..., :128].double(), scale=0.2, atten_mask=mask)[0].bfloat16()
    )
    given = {name: tensor.transpose(1, 2).flatten(0, 1) for name, tensor in operands.items()} | HEADS_V2
    given |= {"input_layout": "TND", "actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]}
    assert_same_bits(infer_v2(**given, atten_mask=tree.flatten(), sparse_mode=9)[0], out.transpose(1, 2).flatten(0, 1))


def test_the_older_operators(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    query, (key, value), mask = normal(2, 4, 3, 16), normal(2, 2, 2, 5, 16), torch.rand(3, 5) < 0.3
    given = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", "scale_value": 0.2}
    out = npu.npu_prompt_flash_attention(query, key, value, atten_mask=mask, **given)
    assert_attends(out, query, key, value, [5, 5], atten_mask=mask, next_tockens=0)
    out = npu.npu_prompt_flash_attention(
        query, key, value, actual_seq_lengths_kv=[4], **CAUSAL | {"sparse_mode": 13}, **given
    )
    assert_attends(out, query, key, value, [4, 4], **CAUSAL)
    # The second sequence's keys would start before the first, which gives zeros.
    given |= {"actual_seq_lengths": [2, 5], "kv_padding_size": torch.tensor([1])}
    out = npu.npu_incre_flash_attention(query[:, :, :1], key, value, **given)
    assert_attends(out, query[:, :, :1], key[:, :, 2:], value[:, :, 2:], [2, 0])
    monkeypatch.setenv("UNCANN_CHIP", "Ascend950")
    with pytest.raises(Refusal, match="needs Ascend910B"):
        npu.npu_incre_flash_attention(query[:, :, :1], key, value, **given)


CODES = dict.fromkeys(SIDES, torch.ones(2, 2, 5, 8, dtype=torch.int8))
PREFIXES = {f"{side}_shared_prefix": torch.ones(1, 2, 3, 8).bfloat16() for side in SIDES}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (CODES, "key_antiquant_scale must be a tensor for int8 in key"),
        (
            CODES | {"antiquant_scale": torch.ones(2, 2, 4), "antiquant_mode": 1},
            "antiquant_scale shape must be [2, 2, 5]",
        ),
        (
            CODES | {"antiquant_scale": torch.ones(2, 8)},
            "antiquant_scale must hold one number for a tensor, or else 16",
        ),
        (
            CODES | {"key_antiquant_scale": torch.ones(1), "key_antiquant_mode": 4},
            "key_antiquant_mode must be from 0 to 3",
        ),
        ({"antiquant_scale": torch.ones(2)}, "antiquant_scale must be None for bfloat16 over bfloat16"),
        ({"quant_scale2": torch.ones(8)}, "quant_scale2 must hold 1 or 32 numbers, got 8"),
        ({"pse_shift": torch.ones(1, 4, 3, 4).bfloat16()}, "pse_shift shape must be [2 or 1, 4, 3 or more, 5 or more]"),
        (PREFIXES | {"actual_shared_prefix_len": [4]}, "actual_shared_prefix_len must list one length from 0 to 3"),
        (PREFIXES | {"atten_mask": torch.ones(1, 3, 5).bool()}, "3 or more, 8 or more"),
        ({"kv_padding_size": torch.tensor([2]), "actual_seq_lengths_kv": [4]}, "kv_padding_size must be at most 1"),
        ({"query_padding_size": torch.tensor([2]), "actual_seq_lengths": [2]}, "query_padding_size must be at most 1"),
        ({"sparse_mode": 9, "atten_mask": torch.ones(2, 3, 3).bool()}, "may be 9 only with rope parts"),
    ],
)
def test_refusals(changes, message):
    operands, out = (
        {"query": normal(2, 4, 3, 8), **dict.fromkeys(SIDES, normal(2, 2, 5, 8))},
        torch.ones(2, 4, 3, 8).bfloat16(),
    )
    with pytest.raises(Refusal, match=re.escape(message)):
        infer.out(**operands | changes, **HEADS, out=[out, torch.empty(0)])
    assert (out == 1).all()
