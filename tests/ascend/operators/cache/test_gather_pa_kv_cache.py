"""Reading sequences from paged caches. It only moves bits."""

import pytest
import torch

npu = torch.ops.npu
TABLE = torch.tensor([[4, 0, 2], [-1, -1, -1], [99, 3, 1]])


@pytest.mark.parametrize(("is_nz", "is_cumsum"), [(False, False), (False, True), (True, False)])
def test_sequences_are_packed_and_an_offset_skips_whole_blocks(is_nz, is_cumsum):
    pool, found = torch.randn(5, 2, 2, 2, 16).half(), torch.ones(2, 10, 2, 16).half()
    expected = found.clone()
    for token, (block, row) in enumerate([(4, 0), (4, 1), (0, 0), (0, 1), (2, 0), (3, 0), (3, 1), (1, 0)]):
        expected[:, token] = pool[block, :, row]
    caches = pool.unbind(1)
    if is_nz:  # the shape fits both layouts, so only the format tells
        caches = [npu.npu_format_cast(cache.transpose(1, 2).contiguous(), 29) for cache in caches]
    lengths, offsets = torch.tensor([0, 5, 5, 8] if is_cumsum else [5, 0, 3]), torch.tensor([1, 0, 3])
    npu.npu_gather_pa_kv_cache(*caches, TABLE, lengths, *found, seq_offset=offsets, is_seq_lens_cumsum=is_cumsum)
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("lengths", "offsets", "message"),
    [
        ([1, 1, 0], [0, 0, 0], "block_tables must be from 0 to 4, got -1"),
        ([1, 0, 1], [0, 0, 0], "block_tables must be from 0 to 4, got 99"),
        ([5, 0, 0], [2, 0, 0], "seq_lens must be at most the 4 tokens"),
        ([6, 0, 3], [0, 0, 2], "seq_lens must add up to at most the 8 tokens"),
        ([2, -1, 0], [0, 0, 0], "seq_lens must give no sequence a negative length"),
        ([1, 0, 1], [0, 0, -2], "seq_offset must be from 0 to 5"),
    ],
)
def test_what_is_out_of_range_writes_nothing(lengths, offsets, message):
    cache, found = torch.ones(5, 2, 1, 4), torch.zeros(2, 8, 1, 4)
    with pytest.raises(RuntimeError, match=message):
        npu.npu_gather_pa_kv_cache(cache, cache, TABLE, torch.tensor(lengths), *found, seq_offset=torch.tensor(offsets))
    assert not found.any()
