"""Forward results against float64 and transformers: within 1e-5 of the largest entry, plus the output's rounding."""

import pytest
import torch

import uncann
from tests.mhc import oracle
from tests.mhc.forms import FORMS
from tests.support import DTYPES
from uncann.bench import inputs
from uncann.bench.compare import assert_close, assert_same_bits
from uncann.mhc import reference

pytestmark = pytest.mark.usefixtures("backend")

SHAPES = [
    *(((2, 3), 4, 100, dtype) for dtype in DTYPES),
    *(((5,), n, 37, torch.float32) for n in (1, 2, 3, 5, 6, 7, 8)),
    ((), 4, 1, torch.bfloat16),
    ((21,), 4, 1100, torch.bfloat16),
]


@pytest.mark.parametrize(("leading", "n", "width", "dtype"), SHAPES, ids=str)
@pytest.mark.slow_if_interpreted(but=r"100-torch.float16|-3-37|1100")
def test_every_form_of_pre(leading, n, width, dtype):
    tensors = oracle.pre_operands(leading, n, width, dtype)
    traced = uncann.mhc_pre_sinkhorn_trace(*tensors)
    assert_close(traced, oracle.trace(*oracle.wide(*tensors)))
    assert [t.dtype for t in traced] == [dtype, *[torch.float32] * 7]
    assert_same_bits(uncann.mhc_pre_sinkhorn(*tensors), traced[:3])
    assert_same_bits(uncann.mhc_pre_sinkhorn_mixed(*tensors, None), traced[:4])

    x, phi, alpha, bias = tensors
    assert_close(uncann.mhc_head(x, phi[:n], alpha[:1], bias[:n]), oracle.trace(*oracle.wide(*tensors))[:1])
    pre_mix = torch.randn(*leading, n)
    mixed = uncann.mhc_pre_sinkhorn_mixed(*tensors, pre_mix)
    assert_same_bits(mixed, [reference.collapse(x, pre_mix), *traced[1:4]])
    assert_close(mixed, oracle.trace(*oracle.wide(*tensors, pre_mix))[:4])


@pytest.mark.parametrize(("leading", "n", "width", "dtype"), SHAPES, ids=str)
def test_post(leading, n, width, dtype):
    x, h_res, h_out, h_post = inputs.post_operands(leading, n, width, dtype)
    for tensors in ((x, h_res, h_out, h_post), (x, None, h_out, h_post)):
        assert_close(uncann.mhc_post(*tensors), oracle.post(*oracle.wide(*tensors)))
        assert_same_bits(uncann.mhc_post(*tensors), reference.post(*tensors))


def test_post_keeps_special_values():
    _, h_res, h_out, h_post = inputs.post_operands((6,), 4, 70, torch.bfloat16)
    x = inputs.hard_rows(24, 70, torch.bfloat16).view(4, 6, 70).transpose(0, 1)
    assert_same_bits(uncann.mhc_post(x, h_res, h_out, h_post), reference.post(x, h_res, h_out, h_post))


@pytest.mark.parametrize(
    "options", [{"iters": 1}, {"iters": 7, "hc_eps": 0.01, "norm_eps": 0.5}, {"hc_eps": 0}], ids=str
)
def test_options(options):
    tensors = oracle.pre_operands((3,), 4, 48)
    assert_close(uncann.mhc_pre_sinkhorn_trace(*tensors, **options), oracle.trace(*oracle.wide(*tensors), **options))


@pytest.mark.parametrize("spread", [1, 5, 20, 1000])
@pytest.mark.parametrize(("n", "dtype"), [(1, torch.float32), (4, torch.float32), (7, torch.float32), (4, torch.half)])
def test_sinkhorn(spread, n, dtype):
    logits = (spread * torch.randn(2, 19, n, n)).to(dtype)
    result = uncann.sinkhorn(logits, iters=11, eps=1e-5)
    assert result.dtype == torch.float32
    assert_close(result, oracle.sinkhorn(logits.double(), 11, 1e-5))


def test_h_res_goes_from_its_row_to_its_column():
    x = torch.arange(1.0, 5.0).bfloat16()[:, None].expand(4, 8)
    mixed = uncann.mhc_post(x, torch.eye(4).roll(1, 1), torch.ones(8).bfloat16(), torch.zeros(4))
    assert mixed[:, 0].tolist() == [4, 1, 2, 3]


def test_transformers_agrees():
    theirs = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = theirs.DeepseekV4Config(hidden_size=96)
    connection, head = theirs.DeepseekV4HyperConnection(config), theirs.DeepseekV4HyperHead(config)
    x, *parameters = oracle.pre_operands((2, 5), 4, 96, torch.float32)
    connection.load_state_dict(dict(zip(("fn", "scale", "base"), parameters, strict=True)))
    h_post, h_res, h_in = connection(x)
    assert_close(uncann.mhc_pre_sinkhorn(x, *parameters), [h_in, h_post, h_res])
    parameters = inputs.mhc_parameters(4, 96, head=True)
    head.load_state_dict(dict(zip(("hc_fn", "hc_scale", "hc_base"), parameters, strict=True)))
    assert_close(uncann.mhc_head(x, *parameters), head(x))


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.slow_if_interpreted
def test_a_token_depends_on_nothing_else(form, set_threads):
    tensors = form.operands((37,), 4, 1056, torch.bfloat16)
    expected = form(*tensors)
    for threads in (1, 3):
        set_threads(threads)
        assert_same_bits(form(*tensors), expected)
    for tokens in (slice(5, 6), slice(3, 6), slice(16, 37)):
        part = [t[tokens] if index in form.per_token else t for index, t in enumerate(tensors)]
        assert_same_bits(form(*part), [t[tokens] for t in expected])


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.slow_if_interpreted
def test_a_nan_stays_in_its_token(form, poison):
    tensors = form.operands((6,), 4, 64, torch.bfloat16)
    count = len(form(*tensors))
    own = [*range(count), *([count] if form.differentiable else [])]  # the results, and the gradient of x
    clean = form.with_gradients(tensors)
    tensors[0][2, 1, 3] = poison
    poisoned, others = form.with_gradients(tensors), [0, 1, 3, 4, 5]
    assert not poisoned[0][2].isfinite().all()
    assert_same_bits(
        [poisoned[index].float()[others] for index in own], [clean[index].float()[others] for index in own]
    )


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("leading", [(0,), (3, 0)])
def test_no_tokens(form, leading):
    tensors = form.operands(leading, 4, 64, torch.bfloat16)
    assert all(t.shape[: len(leading)] == leading for t in form(*tensors))
    if form.differentiable:
        given = [t for t in tensors if t is not None]
        for tensor, gradient in zip(given, form.with_gradients(tensors)[-len(given) :], strict=True):
            assert_same_bits(gradient, torch.zeros_like(tensor))


def test_no_width_leaves_the_bias_to_decide():
    x, phi, alpha, bias = oracle.pre_operands((2,), 4, 0)
    h_in, h_post, _ = uncann.mhc_pre_sinkhorn(x, phi, alpha, bias)
    assert h_in.shape == (2, 0)
    assert_close(h_post, 2 * bias[4:8].sigmoid().expand(2, 4))
