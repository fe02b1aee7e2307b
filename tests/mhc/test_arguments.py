"""Every refusal names its argument."""

import inspect

import numpy as np
import pytest
import torch

import uncann
from tests.mhc import oracle
from tests.mhc.forms import FORMS, TRACE
from uncann.bench.compare import assert_same_bits

SPOILERS = {
    "a list": lambda t: t.tolist(),
    "float64": lambda t: t.double(),
    "a scalar": lambda t: t.flatten()[0],
    "sparse": lambda t: t.to_sparse(),
}
SPOILERS_AFTER_THE_FIRST = {
    "short": lambda t: t[1:],
    "narrow": lambda t: t[..., 1:],
    "elsewhere": lambda t: t.to("meta"),
}


@pytest.mark.parametrize("form", [*FORMS, TRACE], ids=str)
@pytest.mark.parametrize("recording", [False, True])
def test_each_bad_tensor_is_named(form, recording):
    tensors = form.operands((3,), 4, 32, torch.bfloat16)
    tensors = oracle.leaves_of(*tensors) if recording else tensors
    for index, name in enumerate(list(inspect.signature(form.function).parameters)[: len(tensors)]):
        for spoil in (SPOILERS | (SPOILERS_AFTER_THE_FIRST if index else {})).values():
            if tensors[index] is not None:
                with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
                    form(*tensors[:index], spoil(tensors[index]), *tensors[index + 1 :])


@pytest.mark.parametrize("form", [*FORMS, TRACE], ids=str)
def test_each_bad_option_is_named(form):
    tensors, names = form.operands((3,), 4, 32, torch.bfloat16), inspect.signature(form.function).parameters
    bad = {"iters": [0, -1, 10001, 2.0, True, None], "hc_eps": ["1", None], "norm_eps": [[1.0]], "eps": [None]}
    bad |= {"fmt": ["fp8"], "scale_rule": ["up"], "rounding": ["floor"], "out": [(), "x"]}
    for name in bad.keys() & names.keys():
        for value in bad[name]:
            with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
                form(*tensors, **{name: value})


@pytest.mark.parametrize("n", [0, 9])
def test_the_number_of_streams_is_limited(n):
    for form in FORMS:
        with pytest.raises(ValueError, match=r"^(x|logits) must have shape .* 1 to 8"):
            form(*form.operands((2,), n, 32, torch.float32))


def test_numpy_numbers_pass():
    tensors = oracle.pre_operands((3,), 4, 32)
    expected = uncann.mhc_pre_sinkhorn(*tensors, iters=3, hc_eps=0.5)
    for given in (tensors, oracle.leaves_of(*tensors)):
        assert_same_bits(uncann.mhc_pre_sinkhorn(*given, iters=np.int64(3), hc_eps=np.float32(0.5)), expected)


def test_out_may_not_overlap_or_lose_a_gradient():
    x, h_res, h_out, h_post, *parameters, _ = oracle.step_operands((4,), 4, 32)
    with pytest.raises(ValueError, match="out must be exactly x or not overlap it"):
        uncann.mhc_post(x, h_res, h_out, h_post, out=x.transpose(0, 1))
    with pytest.raises(ValueError, match=r"out\.h_in must not overlap x"):
        uncann.mhc_pre_sinkhorn(x, *parameters, out=(x[:, 0], h_post, h_res))
    with pytest.raises(ValueError, match="out= cannot record a gradient, but phi requires one"):
        uncann.mhc_pre_sinkhorn(x, *oracle.leaves_of(*parameters), out=(h_out, h_post, h_res))


def test_the_backward_operators_check_everything():
    x, h_res, h_out, h_post, phi, alpha, bias, _ = oracle.step_operands((3,), 4, 32)
    m, r, ops = torch.ones(3, 24), torch.ones(3, 1), torch.ops.uncann
    for operator, tensors, options in [
        (ops.mhc_pre_backward, (x, phi, alpha, bias, h_post, m, r, h_out, h_post, h_res, h_post, x), (20, 1e-6, True)),
        (ops.mhc_post_backward, (x, h_res, h_out, h_post, x), ()),
        (ops.sinkhorn_backward, (h_res, h_res), (20, 1e-6)),
    ]:
        for index in range(1, len(tensors)):
            with pytest.raises(ValueError, match=f"^{operator.default._schema.arguments[index].name} must have shape"):
                operator(*tensors[:index], tensors[index][1:], *tensors[index + 1 :], *options)
