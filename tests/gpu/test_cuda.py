"""What only CUDA tensors can show. The conformance suite covers the values."""

from functools import partial

import pytest
import torch

import uncann
from tests.mhc import oracle
from tests.mhc.forms import FORMS
from tests.support import OPS, map_tensors
from uncann.bench import inputs
from uncann.bench.compare import assert_same_bits, leaves
from uncann.mx import reference
from uncann.mx.formats import FORMATS
from uncann.runtime.gpu.settings import forced

pytestmark = pytest.mark.triton
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LINEAR = [(1, "e2m1"), (33, "e4m3")]


def linear(fmt, x, codes, scales):
    return uncann.mx_linear(x, uncann.MXTensor(codes.view(FORMATS[fmt].dtype), scales, fmt))


def linear_operands(tokens, fmt):
    x, weight = (inputs.normal(rows, 2048, dtype=torch.bfloat16, seed=rows) for rows in (tokens, 96))
    codes, scales = reference.mx_quantize(weight, fmt, "floor", "rint", -1)
    return [x, codes.view(torch.uint8), scales]


CALLS = [
    *(pytest.param(op, op.arguments((33, 512)), id=str(op)) for op in OPS),
    *(pytest.param(form, form.operands((33,), 4, 512, torch.bfloat16), id=str(form)) for form in FORMS),
    *(
        pytest.param(partial(linear, fmt), linear_operands(tokens, fmt), id=f"mx_linear-{fmt}")
        for tokens, fmt in LINEAR
    ),
]


def moved(tensors, device="cuda"):
    return [None if t is None else t.to(device) for t in tensors]


def with_gradients(call, tensors):
    tensors = [t.detach().requires_grad_() if t is not None and t.is_floating_point() else t for t in tensors]
    results = leaves(call(*tensors))
    trained = [t for t in results if t.requires_grad]
    sources = [t for t in tensors if t is not None and t.requires_grad]
    gradients = (
        torch.autograd.grad(trained, sources, [t.detach() for t in trained], allow_unused=True) if trained else []
    )
    return [t.detach() for t in (*results, *gradients) if t is not None]


@needs_cuda
@pytest.mark.parametrize(("call", "tensors"), CALLS)
def test_nothing_waits_for_the_gpu(call, tensors):
    tensors = moved(tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = with_gradients(call, tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(t.is_cuda for t in results)


@needs_cuda
@pytest.mark.parametrize(("call", "tensors"), CALLS)
def test_a_cuda_graph_replays_on_new_values(call, tensors):
    """Only work on the current stream is captured."""
    tensors, graph = moved(tensors), torch.cuda.CUDAGraph()
    with_gradients(call, tensors)
    with torch.cuda.graph(graph):
        results = with_gradients(call, tensors)
    tensors[0].neg_()
    graph.replay()
    assert_same_bits(results, with_gradients(call, tensors))


@pytest.mark.parametrize(("call", "tensors"), CALLS)
def test_torch_compile_changes_no_byte(call, tensors, device):
    torch.compiler.reset()
    tensors = moved(tensors, device)
    assert_same_bits(torch.compile(lambda *args: call(*args), fullgraph=True)(*tensors), call(*tensors))


def misaligned(x):
    return None if x is None else x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@pytest.mark.parametrize(("call", "tensors"), CALLS)
def test_direct_launches_agree_with_tritons_own(call, tensors, device):
    """A layout's first call goes through Triton's launcher, and so does any whose pointers are not aligned."""
    tensors = moved(tensors, device)
    with forced():
        first = with_gradients(call, tensors)
        assert_same_bits(with_gradients(call, [t if t is None else t.clone() for t in tensors]), first)
        assert_same_bits(call(*map(misaligned, tensors)), call(*tensors))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("call", "tensors"), CALLS)
def test_a_device_that_is_not_current(call, tensors):
    results = with_gradients(call, moved(tensors, "cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_same_bits(moved(results, "cuda:0"), with_gradients(call, moved(tensors, "cuda:0")))


@needs_cuda
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    x = torch.zeros(2**31 // 16384 + 3, 4, 4096, dtype=torch.bfloat16, device="cuda")
    few, h_res, h_out, h_post, *parameters, gamma = moved(oracle.step_operands((1,), 4, 4096))
    x[-1:] = few

    def post(x):
        return uncann.mhc_post(x, *(t.expand(len(x), *t.shape[1:]) for t in (h_res, h_out, h_post)))

    for call in (
        lambda x: uncann.add_rms_norm_mx_quant(x, x, gamma),
        lambda x: uncann.mx_quantize(x, "e2m1").dequantize(x.dtype),
        lambda x: uncann.mhc_pre_sinkhorn(x, *parameters),
        post,
    ):
        assert_same_bits(map_tensors(lambda t: t[-1:], leaves(call(x))), call(few))

    # Three rows, 2^30 elements apart: the stride fits 32 bits, but the last offset does not.
    rows = x.flatten().as_strided((3, 4096), (2**30, 1)).copy_(few[0, :3])
    for op in OPS:
        rest = [gamma] * op.normalises
        assert_same_bits(op(*[rows] * op.activations, *rest), op(*[few[0, :3]] * op.activations, *rest))
