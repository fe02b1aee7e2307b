"""Strides, `out=`, and what a call may touch and allocate."""

import pytest
import torch

import uncann
from tests.mhc import oracle
from tests.mhc.forms import FORMS, TRACE
from tests.support import Guarded, map_tensors
from uncann.bench import inputs
from uncann.bench.compare import assert_same_bits

pytestmark = pytest.mark.usefixtures("backend")


def padded(t):
    """Amid NaNs, off alignment."""
    room = t.new_full([size + 3 for size in t.shape], torch.nan)
    return room[tuple(slice(1, size + 1) for size in t.shape)].copy_(t)


def padded_rows(t):
    return t.new_full((*t.shape[:-1], t.shape[-1] + 3), torch.nan)[..., 1:-2].copy_(t)


def reversed_dimensions(t):
    order = list(range(t.ndim))[::-1]
    return t.permute(order).contiguous().permute(order)


def streams_first(t):
    return t.movedim(-2, 0).contiguous().movedim(0, -2) if t.ndim > 1 else t


@pytest.mark.parametrize("form", [*FORMS, TRACE], ids=str)
@pytest.mark.parametrize("lay_out", [padded, padded_rows, reversed_dimensions, streams_first])
@pytest.mark.slow_if_interpreted(but=r"padded_rows-(mixed|post)")
def test_strides_change_no_bit(form, lay_out):
    tensors = form.operands((2, 5), 4, 70, torch.bfloat16)
    strided = [None if t is None else lay_out(t) for t in tensors]
    actual = form.with_gradients(strided, lambda results: [lay_out(g) for g in oracle.upstream_for(results)])
    assert_same_bits(actual, form.with_gradients(tensors))


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("dim", [0, -2])
@pytest.mark.slow_if_interpreted(but=r"-2-post")
def test_expanded_inputs_and_gradients(form, dim):
    tensors = [
        t.narrow(dim, 0, 1).expand(t.shape) if index in form.per_token else t
        for index, t in enumerate(form.operands((5,), 4, 70, torch.bfloat16))
    ]
    actual = form.with_gradients(tensors, lambda results: [t.new_ones(()).expand(t.shape) for t in results])
    dense = [None if t is None else t.contiguous() for t in tensors]
    assert_same_bits(actual, form.with_gradients(dense, lambda results: [torch.ones_like(t) for t in results]))


@pytest.mark.parametrize("form", [*(form for form in FORMS if form.name != "sinkhorn"), TRACE], ids=str)
@pytest.mark.parametrize("layout", [{}, {"gap": 5}, {"step": 2}], ids=str)
@pytest.mark.slow_if_interpreted(but=r"gap")
def test_out_is_filled_and_nothing_else(form, layout):
    tensors = form.operands((19,), 4, 70, torch.bfloat16)
    expected, guarded = form.function(*tensors), Guarded(0xA5, **layout)
    out = map_tensors(guarded.like, expected)
    assert form.function(*tensors, out=out) is out
    assert_same_bits(out, expected)
    guarded.assert_untouched()


@pytest.mark.parametrize(("tokens", "n", "width"), [(1, 4, 1), (31, 4, 545), (101, 3, 33)])
@pytest.mark.slow_if_interpreted(but=r"-1-4-1")
def test_backward_writes_nothing_else(tokens, n, width):
    x, h_res, h_out, h_post, phi, alpha, bias, _ = oracle.step_operands((tokens,), n, width, torch.float32)
    m, r = uncann.mhc_pre_sinkhorn_trace(x, phi, alpha, bias)[4:6]
    for name, args in {
        "mhc_pre_backward": (x, phi, alpha, bias, None, m, r, h_out, h_post, h_res, None, x, 20, 1e-6, True),
        "mhc_post_backward": (x, h_res, h_out, h_post, x),
        "sinkhorn_backward": (h_res, h_res, 20, 1e-6),
    }.items():
        expected, guarded = getattr(torch.ops.uncann, name)(*args), Guarded(0xA5)
        out = [guarded.like(t) for t in ([expected] if isinstance(expected, torch.Tensor) else expected)]
        getattr(torch.ops.uncann, f"{name}_out")(*args, *out)
        assert_same_bits(out, expected)
        guarded.assert_untouched()


def test_post_in_place():
    x, *rest = inputs.post_operands((9,), 4, 70, torch.bfloat16)
    for h_res in (rest[0], None):
        expected, version = uncann.mhc_post(x, h_res, *rest[1:]), x._version
        assert_same_bits(uncann.mhc_post(x, h_res, *rest[1:], out=x), expected)
        assert x._version > version


def test_a_write_through_data_is_seen():
    x, phi, alpha, bias = oracle.pre_operands((9,), 4, 64)
    before = uncann.mhc_pre_sinkhorn(x, phi, alpha, bias)
    phi.data.neg_()
    assert_same_bits(uncann.mhc_pre_sinkhorn(x, phi, -alpha, bias), before)


def test_inference_allocates_its_three_outputs_alone(backend):
    if backend != "cpu":
        pytest.skip("counts the allocations of a kernel on the CPU")
    tensors = oracle.pre_operands((50,), 4, 64)
    uncann.mhc_pre_sinkhorn(*tensors)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = uncann.mhc_pre_sinkhorn(*tensors)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == sum(t.nbytes for t in result)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(backend):
    if backend != "cpu":
        pytest.skip("the reference's float64 copy would not fit, and the GPU has a test of its own")
    tokens = 2**31 // (4 * 4096) + 3
    few = oracle.step_operands((1,), 4, 4096)
    x, h_res, h_out, h_post = (t.repeat(tokens, *[1] * (t.ndim - 1)) for t in few[:4])
    x[:-1] = 0
    for form in FORMS:
        if form.name in ("pre", "post", "step"):
            pick = {"pre": (0, 4, 5, 6), "post": range(4), "step": range(8)}[form.name]
            large, small = (
                [tensors[index] for index in pick] for tensors in ((x, h_res, h_out, h_post, *few[4:]), few)
            )
            assert_same_bits([t[-1:] for t in form(*large)], form(*small))
    grad_x = torch.ops.uncann.mhc_post_backward(x, h_res, h_out, h_post, x)[0][-1:].clone()
    assert_same_bits(grad_x, torch.ops.uncann.mhc_post_backward(*few[:4], few[0])[0])
    last = []
    for streams, upstream in ((x, h_out), (few[0], few[2])):
        h_in = uncann.mhc_pre_sinkhorn(streams.requires_grad_(), *few[4:7]).h_in
        last.append(torch.autograd.grad(h_in, streams, upstream)[0][-1:].clone())
    assert_same_bits(*last)
