"""Triton kernels inside `torch.compile`."""

import pytest
import torch
import triton
import triton.language as tl


def _accumulate(total, x, n, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    for _ in range(2):
        tl.store(total + lanes, tl.load(total + lanes, lanes < n) + tl.load(x), lanes < n)
        total += n


accumulate = triton.JITFunction(_accumulate)  # what `triton.jit` gives without TRITON_INTERPRET
tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (3, 4)], key=[])(accumulate)


@torch.library.triton_op("uncann_tests::accumulated", mutates_args=())
def accumulated(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    torch.library.wrap_triton(tuned)[(1,)](total := total.clone(), x, len(total) // 2)
    return total


def test_a_launch_is_a_node_that_writes_only_what_the_kernel_does():
    def function(total, x):
        accumulate[(1,)](total, x, len(total) // 2, BLOCK=3)
        return accumulated(total, x)

    total, x = torch.arange(6.0, device="npu"), torch.ones(1, device="npu").expand(2)  # which cannot be written
    result = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)(total, x)
    assert (total.tolist(), result.tolist(), x._version) == ([1, 2, 3, 4, 5, 6], [2, 3, 4, 5, 6, 7], 0)


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="Dynamo knows compiled functions")
def test_an_interpreted_function_breaks_the_graph():
    interpreted, graphs = triton.jit(_accumulate), []

    def function(total, x):
        interpreted[(1,)](total, x + 1, 2, BLOCK=3)
        return total * 2

    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.zeros(4, device="npu"), torch.ones(1, device="npu")).tolist() == [4] * 4
    assert len(graphs) == 2
