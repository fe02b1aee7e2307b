"""`mhc_step` against the calls that it stands for."""

import pytest
import torch

import uncann
from tests.mhc import oracle
from tests.support import map_tensors
from uncann.bench.compare import assert_close, assert_close_overall, assert_same_bits

pytestmark = pytest.mark.usefixtures("backend")


def separate(x, h_res, h_out, h_post, phi, alpha, bias, gamma, *, eps=1e-6, mode=None, **options):
    streams = uncann.mhc_post(x, h_res, h_out, h_post)
    h_in, h_post, h_res = uncann.mhc_pre_sinkhorn(streams, phi, alpha, bias, **options)
    norm = uncann.rms_norm_mx_quant if mode else uncann.rms_norm
    return streams, norm(h_in, gamma, eps=eps, **mode or {}).y, h_post, h_res


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(4, torch.bfloat16), (4, torch.float32), (3, torch.float32), pytest.param(4, torch.half, marks=pytest.mark.slow)],
    ids=str,
)
@pytest.mark.slow_if_interpreted(but=r"bfloat16")
def test_the_bytes_are_those_of_the_separate_calls(n, dtype):
    x, h_res, *rest = oracle.step_operands((3, 7), n, 1090, dtype)
    options = {"iters": 5, "hc_eps": 1e-3, "norm_eps": 0.1, "eps": 0.2}
    assert_same_bits(uncann.mhc_step(x, h_res, *rest), separate(x, h_res, *rest))
    assert_same_bits(uncann.mhc_step(x, None, *rest, **options), separate(x, None, *rest, **options))


@pytest.mark.parametrize(
    "mode",
    [{"fmt": "e4m3"}, {"fmt": "e5m2", "scale_rule": "rceil"}, {"fmt": "e2m1", "rounding": "round"}, {"fmt": "e1m2"}],
    ids=str,
)
@pytest.mark.slow_if_interpreted(but=r"e2m1")
def test_so_are_the_quantised_ones(mode):
    tensors = oracle.step_operands((19,), 4, 200)
    result = uncann.mhc_step(*oracle.leaves_of(*tensors), **mode)
    assert result.y.fmt == mode["fmt"] and not result.streams.requires_grad
    assert_same_bits(result, separate(*tensors, mode=mode))


@pytest.mark.parametrize("mode", [{}, {"fmt": "e4m3"}], ids=str)
def test_one_result_can_serve_every_layer(mode):
    _, _, h_out, _, *parameters = tensors = oracle.step_operands((19,), 4, 200)
    state = uncann.mhc_step(*tensors, **mode)
    before = map_tensors(torch.clone, state)
    assert uncann.mhc_step(state.streams, state.h_res, h_out, state.h_post, *parameters, **mode, out=state) is state
    assert_same_bits(state, uncann.mhc_step(before.streams, before.h_res, h_out, before.h_post, *parameters, **mode))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("used", [(0, 1, 2, 3), (1,), (0, 3)], ids=str)
@pytest.mark.slow_if_interpreted
def test_gradients_are_those_of_the_separate_calls(dtype, used):
    """In 16 bits, the separate calls round the two gradients of the streams before they add them."""
    tensors = oracle.leaves_of(*oracle.step_operands((19,), 4, 200, dtype))
    trained = tensors if 1 in used else tensors[:-1]
    raw = lambda *tensors: torch.ops.uncann.mhc_step(*tensors, 20, 1e-6, 1e-6, 1e-6)  # noqa: E731
    expected, *found = (
        oracle.gradients([call(*tensors)[index] for index in used], trained)
        for call in (separate, uncann.mhc_step, raw)
    )
    for actual in found:
        (assert_close if dtype == torch.float32 else assert_close_overall)(actual, expected)


@pytest.mark.slow_if_interpreted
def test_second_derivatives():
    tensors = oracle.leaves_of(*oracle.step_operands((3,), 4, 24, torch.float32))
    found = []
    for call in (uncann.mhc_step, separate):
        (slope,) = torch.autograd.grad(sum(t.sin().sum() for t in call(*tensors)), tensors[0], create_graph=True)
        found.append(oracle.gradients([slope], tensors))
    assert_close(*found, 1e-4)
