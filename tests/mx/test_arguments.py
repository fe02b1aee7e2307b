"""Bad arguments are refused by name, before any write, however the operator is called."""

import pytest
import torch

import uncann
from tests.support import OPS, map_tensors, raw_outputs
from uncann.bench.compare import assert_same_bits

X, GAMMA = torch.randn(4, 64).bfloat16(), torch.ones(64)
FUSED = {"x": X, "residual": X, "gamma": GAMMA, "beta": None, "eps": 1e-6}
FUSED |= {"fmt": "e4m3", "scale_rule": "floor", "rounding": "rint"}

BAD_VALUES = [
    ({"x": None}, TypeError, "x must be a tensor, got NoneType"),
    ({"x": X.double()}, TypeError, "x must have dtype .*, got torch.float64"),
    ({"x": X.int()}, TypeError, "x must have dtype"),
    ({"x": X[0, 0]}, ValueError, "x must have at least one dimension"),
    ({"x": X.to_sparse()}, TypeError, "x must be a dense tensor"),
    ({"residual": X[:2]}, ValueError, r"residual must have shape \(4, 64\), got \(2, 64\)"),
    ({"residual": X.half()}, TypeError, "residual must have dtype torch.bfloat16, got torch.float16"),
    ({"residual": X.to("meta")}, ValueError, "residual must be on cpu"),
    ({"gamma": None}, TypeError, "gamma must be a tensor"),
    ({"gamma": GAMMA[:63]}, ValueError, r"gamma must have shape \(64,\), got \(63,\)"),
    ({"gamma": GAMMA[None]}, ValueError, "gamma must have shape"),
    ({"beta": GAMMA[:1]}, ValueError, "beta must have shape"),
    ({"beta": GAMMA.long()}, TypeError, "beta must have dtype"),
    ({"fmt": "fp8"}, ValueError, "fmt must be 'e4m3', 'e5m2', 'e2m1' or 'e1m2', got 'fp8'"),
    ({"scale_rule": "ceil"}, ValueError, "scale_rule must be"),
    ({"rounding": "up"}, ValueError, "rounding must be"),
    ({"rounding": "round"}, ValueError, "rounding must be 'rint' for the FP8 format"),
    ({"x": X[:, :63], "residual": X[:, :63], "gamma": GAMMA[:63], "fmt": "e2m1"}, ValueError, "x must have an even"),
]
# In `torch.ops`, PyTorch's own parser refuses these first.
BAD_TYPES = [
    ({"x": [1.0]}, TypeError, "x must be a tensor, got list"),
    ({"beta": 0.0}, TypeError, "beta must be a tensor"),
    ({"eps": "1e-6"}, TypeError, "eps must be a float, got str"),
    ({"eps": None}, TypeError, "eps must be a float"),
    ({"eps": 10**400}, ValueError, "eps must fit a float"),
    ({"fmt": ["e4m3"]}, TypeError, "fmt must be"),
    ({"fmt": torch.float8_e4m3fn}, TypeError, "fmt must be"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_VALUES + BAD_TYPES)
def test_public_function(changes, error, message):
    with pytest.raises(error, match=message):
        uncann.add_rms_norm_mx_quant(**FUSED | changes)


@pytest.mark.parametrize(("changes", "error", "message"), BAD_VALUES)
def test_torch_ops(changes, error, message):
    out = raw_outputs(uncann.add_rms_norm_mx_quant(**FUSED))
    before = [tensor.clone() for tensor in out]
    with pytest.raises(error, match=message):
        torch.ops.uncann.add_rms_norm_mx_quant(**FUSED | changes)
    with pytest.raises(error, match=message):
        torch.ops.uncann.add_rms_norm_mx_quant_out(*(FUSED | changes).values(), *out)
    assert_same_bits(out, before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: uncann.mx_quantize(X, axis=2), ValueError, "axis must be from -2 to 1"),
        (lambda: uncann.mx_quantize(X, axis=1) and uncann.mx_quantize(X, axis=True), TypeError, "axis must be an int"),
        (lambda: uncann.mx_quantize(X[:, :3], "e1m2", axis=0), ValueError, "x must have an even last dimension"),
        (lambda: uncann.mx_quantize(torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)), TypeError, "nested"),
        (lambda: uncann.swiglu_mx_quant(X, X[:, :32]), ValueError, "up must have shape"),
        (lambda: uncann.swiglu_mx_quant(X[:, :3], X[:, :3], fmt="e2m1"), ValueError, "gate must have an even"),
        (lambda: uncann.rms_norm(X, None), TypeError, "gamma must be a tensor"),
        (lambda: uncann.add_rms_norm(X, None, GAMMA), TypeError, "residual must be a tensor"),
        (lambda: uncann.mx_quantize(X).dequantize(torch.float64), ValueError, "dtype must be"),
        (lambda: uncann.mx_quantize(X).dequantize(out=X), TypeError, "out must have dtype torch.float32"),
        (lambda: uncann.mx_quantize(X, out=X), TypeError, "out must be an MXTensor"),
        (lambda: uncann.mx_quantize(X, "e1m2", out=uncann.mx_quantize(X, "e2m1")), ValueError, "out must have the fo"),
        (lambda: uncann.mx_quantize(X, out=uncann.mx_quantize(X, axis=0)), ValueError, "out must be quantised along"),
        (lambda: uncann.rms_norm(X, GAMMA, out=X), TypeError, r"out must be an earlier result, a tuple \(y, rstd\)"),
        (lambda: uncann.rms_norm(X, GAMMA, out=(X.clone(), None)), TypeError, "out.rstd must be a tensor"),
        (
            lambda: torch.ops.uncann.rms_norm_backward(X, None, GAMMA, GAMMA, X, None),
            ValueError,
            "rstd must have shape",
        ),
        (lambda: torch.ops.uncann.mx_dequantize(X, X, "e2m1", -1, torch.float32), TypeError, "codes must have dtype"),
    ],
)
def test_the_other_operators(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("op", OPS, ids=str)
def test_an_out_of_another_shape_is_refused_unwritten(op):
    out = op(*op.arguments((4, 64)))
    before = map_tensors(torch.clone, out)
    with pytest.raises(ValueError, match=r"out.* must have shape"):
        op(*op.arguments((5, 64)), out=out)
    assert_same_bits(out, before)


@pytest.mark.parametrize("size", [0, 64])
@pytest.mark.parametrize("victim", ["x", "gamma", "out.y"])
def test_a_tensor_whose_storage_was_freed_or_shrunk_reaches_no_kernel(victim, size):
    tensors = {"x": X.clone(), "gamma": GAMMA.clone(), "out.y": X.clone()}
    out = (tensors["out.y"], torch.empty(4, 1))
    uncann.rms_norm(tensors["x"], tensors["gamma"], out=out)  # so that the call is already prepared
    tensors[victim].untyped_storage().resize_(size)
    with pytest.raises(ValueError, match=f"{victim} must lie within its storage"):
        uncann.rms_norm(tensors["x"], tensors["gamma"], out=out)
