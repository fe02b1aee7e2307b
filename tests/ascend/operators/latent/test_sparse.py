"""The lightning indexer and sparse attention, against loops over the queries in float64."""

import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from uncann.ascend import aclnn
from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.operators.latent import sequences
from uncann.ascend.operators.latent.indexer import LightningIndexer
from uncann.ascend.operators.latent.sparse_attention import SparseFlashAttention
from uncann.ascend.operators.quant import hifloat8
from uncann.bench.compare import assert_close

npu = torch.ops.npu
QUERIES, KEYS = [3, 0, 4, 1], [20, 5, 2, 0]  # the third sequence has queries that see no key
TABLE = [[4, 1], [0, -1], [3, -1], [-1, -1]]
LAYOUTS = [("BSND", "BSND"), ("TND", "TND"), ("TND", "PA_BSND"), ("BSND", "PA_BSND")]
SCALE = 0.04


@pytest.fixture(autouse=True)
def on_the_950_in_several_tiles(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend950")
    monkeypatch.setattr(sequences, "TILE", 400)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def of_queries(*shape):
    return torch.randn(4, 4, *shape).half()


def of_keys(*shape):
    return torch.randn(4, 32, 1, *shape).half()


def laid_out(tensor, layout, lengths):
    """From BSND. A paged cache has gaps between its blocks."""
    if layout == "TND":
        return torch.cat([rows[:length] for rows, length in zip(tensor, lengths, strict=True)])
    if layout == "BSND":
        return tensor
    pages = tensor.new_zeros(5, 2, 16, *tensor.shape[2:])[:, 0]
    for rows, blocks in zip(tensor, TABLE, strict=True):
        for part, block in zip(rows.split(16), blocks, strict=True):
            if block >= 0:
                pages[block] = part
    return pages


def options(layouts, key="key"):
    ends = [
        list(itertools.accumulate(n)) if layout == "TND" else n
        for n, layout in zip((QUERIES, KEYS), layouts, strict=True)
    ]
    found = {"actual_seq_lengths_query": ints(ends[0]), f"actual_seq_lengths_{key}": ints(ends[1])}
    found |= {"layout_query": layouts[0], f"layout_{key}": layouts[1]}
    return found | {"block_table": ints(TABLE) if layouts[1] == "PA_BSND" else None}


def every_query(mode=3):
    """Its sequence, its place, and how many keys it sees."""
    for b, (queries, keys) in enumerate(zip(QUERIES, KEYS, strict=True)):
        for i in range(queries):
            yield b, i, max(0, keys - queries + i + 1) if mode else keys


def exact(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def index_scores(query, key, weights):
    return torch.einsum("bsn,bsnk->bsk", weights, torch.einsum("bsnd,bkd->bsnk", query, key[:, :, 0]).relu())


def best(scores, count, mode=3):
    indices, values = torch.full((4, 4, 1, count), -1), torch.full((4, 4, 1, count), -math.inf).double()
    for b, i, seen in every_query(mode):
        row = scores[b, i].tolist()
        order = sorted(range(seen), key=lambda j: -row[j])[:count]
        indices[b, i, 0, : len(order)], values[b, i, 0, : len(order)] = ints(order), scores[b, i, order]
    return indices.int(), values


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize("layouts", LAYOUTS)
def test_the_indexer(layouts, mode, monkeypatch):
    monkeypatch.setattr(sequences, "TILE", 80)
    tensors = [tensor.requires_grad_() for tensor in (of_queries(2, 128), of_keys(128), of_queries(2))]  # many ties
    twins, sides = exact(*tensors), [(layouts[0], QUERIES), (layouts[1], KEYS), (layouts[0], QUERIES)]
    given = [laid_out(tensor, *side) for tensor, side in zip(tensors, sides, strict=True)]
    indices, values = npu.npu_lightning_indexer(
        *given, **options(layouts), sparse_count=12, sparse_mode=mode, return_value=True
    )
    expected = [laid_out(found, *sides[0]) for found in best(index_scores(*twins), 12, mode)]
    assert torch.equal(indices, expected[0]) and values[indices < 0].eq(-math.inf).all()
    assert_close(values[indices >= 0], [expected[1][indices >= 0]])
    grad = torch.randn_like(values)
    if layouts[1] == "PA_BSND":
        with pytest.raises(RuntimeError, match=r"layout_key must be .* for a backward pass"):
            values.backward(grad)
        return
    assert_close(torch.autograd.grad(values, tensors, grad), torch.autograd.grad(expected[1], twins, grad.double()))


def quantised(tensor, kind):
    """The elements, their values, and the dtype argument."""
    if kind == "hifloat8":
        return (codes := hifloat8.encode(tensor * 9)), hifloat8.decode(codes).double(), CONSTANTS[kind]
    return (codes := (tensor * 9).to(getattr(torch, kind))), codes.double(), None


KINDS = list(zip(["int8", "float8_e4m3fn", "hifloat8"], LAYOUTS[1:], strict=True))


@pytest.mark.parametrize(("kind", "layouts"), KINDS)
def test_the_quantised_indexer(kind, layouts):
    (query, query_values, dtype), (key, key_values, _) = (
        quantised(of_queries(8, 128), kind),
        quantised(of_keys(128), kind),
    )
    weights, query_scale, key_scale = of_queries(8), of_queries(8).abs(), of_keys().abs()
    scores = index_scores(query_values * query_scale[..., None], key_values * key_scale[..., None], weights.double())
    of_query = [laid_out(tensor, layouts[0], QUERIES) for tensor in (query, weights, query_scale)]
    key, key_scale = (laid_out(tensor, layouts[1], KEYS) for tensor in (key, key_scale))
    indices = npu.npu_quant_lightning_indexer(
        of_query[0],
        key,
        *of_query[1:],
        key_scale,
        0,
        0,
        **options(layouts),
        sparse_count=6,
        query_dtype=dtype,
        key_dtype=dtype,
    )
    expected, values = (laid_out(found, layouts[0], QUERIES) for found in best(scores, 6))
    assert torch.equal(indices < 0, expected < 0)
    found = laid_out(scores, layouts[0], QUERIES)[..., None, :].gather(-1, indices.clamp(min=0).long())
    # Keys may change places where their scores are within a rounding to bfloat16.
    assert ((found - values).abs() <= 2**-7 * values.abs() + 2**-10 * scores.abs().max())[indices >= 0].all()


def choices(block=1):
    """With repeats, keys that the query does not see, and rubbish where nothing is read."""
    indices = torch.full((4, 4, 1, 5), 99, dtype=torch.int32)
    for b, i, _ in every_query():
        blocks = -(-KEYS[b] // block)
        indices[b, i, 0, : min(blocks, 5)] = torch.randint(max(blocks, 1), (min(blocks, 5),))
    indices[0, 0, 0, :2], indices[0, 1, 0, 2:4] = 19 // block, ints([-1, 99])
    return indices


def chosen_keys(indices, mode=3, block=1):
    for b, i, seen in every_query(mode):
        listed = itertools.takewhile(lambda index: index != -1, indices[b, i, 0, : -(-seen // block)].tolist())
        if keys := [j for index in listed for j in range(index * block, (index + 1) * block) if j < seen]:
            yield b, i, keys


def attention(query, key, value, query_rope, key_rope, chosen, sinks=None):
    """The output, the two statistics, and each query's probabilities."""
    out, each = torch.zeros_like(query), []
    most, total = (torch.zeros(query.shape[:-1]).double() for _ in range(2))
    if sinks is not None:
        most[:], total[:] = sinks, 1
    for b, i, keys in chosen:
        scores = SCALE * (query[b, i] @ key[b, keys, 0].T + query_rope[b, i] @ key_rope[b, keys, 0].T)
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
        most[b, i], total[b, i] = scores.amax(1), (scores - scores.amax(1, True)).exp().sum(1)
        each.append(scores.softmax(1)[:, : len(keys)])
        out[b, i] = each[-1] @ value[b, keys, 0]
    return out, most, total, each


def operands():
    return of_queries(3, 512), of_keys(512), of_keys(512), of_queries(3, 64), of_keys(64)


def attend(tensors, indices, layouts, **further):
    query, query_rope, indices = (laid_out(t, layouts[0], QUERIES) for t in (tensors[0], tensors[3], indices))
    key, value, key_rope = (laid_out(t, layouts[1], KEYS) for t in (tensors[1], tensors[2], tensors[4]))
    further = {"query_rope": query_rope, "key_rope": key_rope, "return_softmax_lse": True} | further
    return npu.npu_sparse_flash_attention(
        query, key, value, indices, SCALE, attention_mode=2, **options(layouts, "kv") | further
    )


@pytest.mark.parametrize(("mode", "block", "has_sinks"), [(3, 1, False), (0, 1, True), (3, 1, True), (3, 8, False)])
@pytest.mark.parametrize("layouts", LAYOUTS)
def test_sparse_attention(layouts, mode, block, has_sinks, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend950" if block == 1 else "Ascend910B")
    monkeypatch.setattr(sequences, "TILE", 400 if mode else 6000)  # two queries, in the forward or the backward pass
    tensors, indices, sinks = (
        [t.requires_grad_() for t in operands()],
        choices(block),
        torch.randn(3) if has_sinks else None,
    )
    out, most, total = attend(tensors, indices, layouts, sparse_mode=mode, sparse_block_size=block, sinks=sinks)
    twins = exact(*tensors)
    expected = [
        laid_out(t, layouts[0], QUERIES) for t in attention(*twins, chosen_keys(indices, mode, block), sinks)[:3]
    ]
    assert_close([out, most.squeeze(-3), total.squeeze(-3)], expected)
    if layouts[1] != "PA_BSND":
        grads = torch.autograd.grad(out, tensors, grad := torch.randn_like(out))
        # The backward pass reads the rounded output, whose error of 2^-11 goes into a difference.
        assert_close(grads, torch.autograd.grad(expected[0], twins, grad.double()), 2**-8)


def test_a_backward_pass_needs_the_statistics():
    out, most, _ = attend([t.requires_grad_() for t in operands()], choices(), LAYOUTS[0], return_softmax_lse=False)
    assert most.shape == (0,)
    with pytest.raises(RuntimeError, match="return_softmax_lse must be True for a backward pass"):
        out.sum().backward()


def test_keys_that_are_not_chosen_may_hold_anything():
    tensors, indices = operands(), choices()
    expected, used = attend(tensors, indices, LAYOUTS[0]), torch.zeros(4, 32, dtype=torch.bool)
    for b, _, keys in chosen_keys(indices):
        used[b, keys] = True
    for tensor in (tensors[1], tensors[2], tensors[4]):
        tensor[~used] = math.nan
    assert all(map(torch.equal, attend(tensors, indices, LAYOUTS[0]), expected))


@pytest.mark.usefixtures("c_memory")
def test_c_merges_the_gradients_of_key_and_value_and_gives_that_of_sinks():
    (query, key, _, query_rope, key_rope), indices, sinks = operands(), choices(), torch.randn(3)
    results = attend((query, key, key, query_rope, key_rope), indices, LAYOUTS[0], sinks=sinks)
    tensors, grad = (query, key, query_rope, key_rope, sinks), torch.randn_like(query)
    grads, twins = [torch.empty_like(tensor) for tensor in tensors], exact(*tensors)
    size, executor, status = aclnn.aclnnSparseFlashAttentionGradV2GetWorkspaceSize(
        *(query, key, None, indices, grad, *results, sinks, ints(QUERIES), ints(KEYS), query_rope, key_rope),
        *(SCALE, 1, "BSND", 3, 0, 0, False, *grads[:2], None, *grads[2:]),
    )
    assert (status, aclnn.aclnnSparseFlashAttentionGradV2(None, size, executor, None)) == (0, 0)
    out = attention(*twins[:2], *twins[1:4], chosen_keys(indices), twins[4])[0]
    assert_close(grads, torch.autograd.grad(out, twins, grad.double()), 2**-8)  # from the rounded output, as above


@pytest.mark.parametrize("rope", [64, 0])
@pytest.mark.parametrize(("kind", "layouts"), KINDS)
def test_attention_over_a_quantised_cache(kind, layouts, rope):
    query, (codes, values, dtype) = of_queries(3, 512 + rope), quantised(of_keys(512), kind)
    key_rope, scales, indices, sinks = of_keys(64), torch.rand(4, 32, 1, 4) / 9, choices(), torch.randn(3)
    parts = [part.view(torch.uint8) for part in (codes, key_rope, scales)]
    cache = laid_out(torch.cat([parts[0], parts[1][..., : 2 * rope], parts[2]], -1), layouts[1], KEYS).view(codes.dtype)
    out = npu.npu_kv_quant_sparse_flash_attention(
        *(laid_out(query, layouts[0], QUERIES), cache, cache, laid_out(indices, layouts[0], QUERIES), SCALE, 2, 2),
        **options(layouts, "kv") | {"key_dtype": dtype, "value_dtype": dtype, "rope_head_dim": rope},
        attention_mode=2,
        sinks=sinks,
    )
    key, query = (values.float() * scales.repeat_interleave(128, -1)).half().double(), query.double()
    rotary = query[..., 512:], key_rope[..., :rope].double()
    expected = attention(query[..., :512], key, key, *rotary, chosen_keys(indices), sinks)[0]
    assert_close(out, [laid_out(expected, layouts[0], QUERIES)])


@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_indexers_loss_and_its_gradients(has_sinks, monkeypatch):
    tensors, indices, sinks = operands(), choices(), torch.randn(3) if has_sinks else None
    monkeypatch.setattr(sequences, "TILE", 6000)
    index = of_queries(8, 128) / 8, of_keys(128), of_queries(8).float() / 2
    _, most, total = attend(tensors, indices, LAYOUTS[1], sinks=sinks)
    query, query_rope, query_index, weights, listed = (
        laid_out(t, "TND", QUERIES) for t in (tensors[0], tensors[3], index[0], index[2], indices)
    )
    key, key_rope, key_index = (laid_out(t, "TND", KEYS) for t in (tensors[1], tensors[4], index[1]))
    results = npu.npu_sparse_lightning_indexer_grad_kl_loss(
        *(query, key, query_index, key_index, weights, listed, most, total, SCALE),
        **{"query_rope": query_rope, "key_rope": key_rope, "layout": "TND", "sinks": sinks},
        actual_seq_qlen=list(itertools.accumulate(QUERIES)),
        actual_seq_klen=list(itertools.accumulate(KEYS)),
    )
    twins, chosen, loss = exact(*index), list(chosen_keys(indices)), 0
    scores = index_scores(*twins)
    for (b, i, keys), each in zip(chosen, attention(*(t.double() for t in tensors), chosen, sinks)[3], strict=True):
        target = each.sum(0) / each.sum()
        loss = loss + (target * (target.log() - scores[b, i, keys].log_softmax(0))).sum()
    grads = zip(torch.autograd.grad(loss, twins), (QUERIES, KEYS, QUERIES), strict=True)
    assert_close(results, [*(laid_out(grad, "TND", lengths) for grad, lengths in grads), loss[None]])


@pytest.mark.usefixtures("c_memory")
@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("indices", (4, 0, 0), 0, None),
        ("indices", (6, 0, 0), 2, "sparseIndices must be from 0 to 1, got 2"),
        ("indices", (6, 0, 0), -2, "sparseIndices must be from 0 to 1, got -2"),
        ("block_table", (2, 0), 5, "blockTableOptional must be from 0 to 4, got 5"),
        ("actual_seq_lengths_kv", 0, 33, "actualSeqLengthsKvOptional must be from 0 to 32, got 33"),
        ("actual_seq_lengths_kv", 2, 17, "blockTableOptional must be from 0 to 4, got -1"),
        ("actual_seq_lengths_query", 1, 2, "actualSeqLengthsQueryOptional must rise"),
        ("actual_seq_lengths_query", 3, 9, "actualSeqLengthsQueryOptional must rise"),
    ],
)
def test_a_value_out_of_range_writes_nothing(name, place, value, message):
    a = options(LAYOUTS[2], "kv") | {"indices": laid_out(choices(), "TND", QUERIES)}
    a[name][place] = value
    query, kv = laid_out(of_queries(3, 512), "TND", QUERIES), laid_out(of_keys(512), "PA_BSND", KEYS)
    size, executor, status = aclnn.aclnnSparseFlashAttentionGetWorkspaceSize(
        *(query, kv, kv, a["indices"], a["block_table"], a["actual_seq_lengths_query"], a["actual_seq_lengths_kv"]),
        *(
            None,
            None,
            SCALE,
            1,
            *LAYOUTS[2],
            3,
            2**63 - 1,
            2**63 - 1,
            2,
            False,
            out := torch.ones_like(query),
            None,
            None,
        ),
    )
    assert (status, aclnn.aclnnSparseFlashAttention(None, size, executor, None)) == (0, 161002 if message else 0)
    assert not message or (message in aclnn.aclGetRecentErrMsg() and out.eq(1).all())


class Largest(TorchDispatchMode):
    """The most bytes of any tensor that is made."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.is_tensor(result := func(*args, **kwargs or {})):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.slow
@pytest.mark.ci
def test_no_temporary_is_as_large_as_all_scores(monkeypatch):
    monkeypatch.setattr(sequences, "TILE", 1 << 17)
    length, indexer, attender = 256, LightningIndexer(), SparseFlashAttention()
    query, key = torch.ones(1, length, 16, 128).half(), torch.ones(1, length, 1, 512).half()
    indices = torch.empty(1, length, 1, 32, dtype=torch.int32)
    vars(indexer).update(form=indexer.forms[0], query=query, key=key[..., :128], weights=query[..., 0], sparse_count=32)
    vars(attender).update(form=attender.forms[0], query=key, key=key, value=key, sparse_indices=indices, scale_value=1)
    indexer.chip = attender.chip = "Ascend950"
    with Largest() as largest:
        indexer.compute(indices, None)
        attender.compute(torch.empty_like(key), None, None)
    assert largest.size <= query.nbytes  # all scores take 4 times that, and all chosen keys 16 times
