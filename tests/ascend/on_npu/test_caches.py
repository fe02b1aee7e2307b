"""Paged caches on npu tensors, and in graphs. The operators' values are tested on CPU tensors."""

import pytest
import torch
import torch_npu


def test_a_graph_writes_to_new_slots_and_keeps_the_lengths_that_were_on_the_host():
    def step(caches, lengths, out):
        torch_npu.npu_scatter_pa_kv_cache(key, key, caches[:, 0], caches[:, 1], slots, cache_mode="Norm")
        torch_npu._npu_paged_attention(key, caches[:, 0], caches[:, 1], 2, 2, 0.5, table, lengths, out)

    key, pool = torch.randn(1, 2, 8).bfloat16().npu(), torch.randn(3, 2, 4, 2, 8).bfloat16().npu()
    slots, table, lengths = torch.tensor([9]).npu(), torch.tensor([[2, 0]]).int().npu(), torch.tensor([3]).int()
    eager, out, expected = pool.clone(), torch.zeros_like(key), torch.zeros_like(key)
    with torch.npu.graph(graph := torch.npu.NPUGraph(), auto_dispatch_capture=True):
        step(pool, lengths, out)
    lengths.fill_(1)
    for slot, length in ((10, 3), (1, 6)):
        slots.fill_(slot)
        graph.replay()
        graph.update([{"context_lens": torch.tensor([length]).int()} if length > 3 else {}])
        step(eager, torch.tensor([length]).int().npu(), expected)
        assert torch.equal(pool, eager) and torch.equal(out, expected)


def test_only_the_lengths_may_be_on_the_host():
    query, cache = torch.ones(1, 2, 8).half().npu(), torch.ones(3, 4, 2, 8).half().npu()
    table, lengths = torch.tensor([[2]]).int(), torch.tensor([3]).int()
    with pytest.raises(RuntimeError, match="block_table on cpu"):
        torch_npu._npu_paged_attention(query, cache, cache, 2, 2, 0.5, table, lengths, query.clone())
