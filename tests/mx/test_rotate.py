"""`mx_rotate` and `rotate=True`. The self-check compares each rotating kernel with the reference."""

import pytest
import torch

import uncann
from tests.support import DTYPES, OPS, Guarded, map_tensors, raw_outputs
from uncann import mx_linear, mx_quantize, mx_rotate
from uncann.bench import inputs
from uncann.bench.compare import assert_close, assert_same_bits, assert_sums_close
from uncann.mx import reference
from uncann.runtime.cpu import slabs

QUANTISERS = [op for op in OPS if op.quantises]
X = inputs.normal(5, 352, dtype=torch.bfloat16)  # on any CPU, blocks side by side and then a lone one
WEIGHT = mx_quantize(inputs.normal(7, 352, dtype=torch.bfloat16, seed=1), "e2m1")


def test_the_reference_is_compressed_tensors_transform():
    from compressed_tensors.transform import TransformArgs, TransformFactory, TransformScheme

    factory = TransformFactory.from_scheme(TransformScheme(type="hadamard", head_dim=32), name="")
    theirs = factory.create_transform(torch.nn.Linear(352, 7), TransformArgs(targets="Linear", location="input"))
    assert_close(reference.mx_rotate(X.float()), [theirs(X.float())], 1e-6)  # float32 sums of 32, in another order
    assert_same_bits(reference.mx_rotate(eye := torch.eye(352).bfloat16())[0] + 0, theirs(eye) + 0)


def test_neighbours_meet_first_and_the_gain_comes_last():
    x = torch.zeros(2, 32)
    x[0, :3], x[1, :2] = torch.tensor([2.0**24, -(2.0**24), 0.25]), 2.0**127
    (y,) = reference.mx_rotate(x)
    assert y[0, 0] == torch.tensor(0.25) * 32**-0.5 and y[1, :2].tolist() == [torch.inf, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_layout_and_in_place(kernels, dtype, monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_ELEMENTS", 300)
    x = inputs.hard_rows(6, 352, dtype)
    expected = reference.mx_rotate(x)
    for source, guard in ((x, Guarded(0xAB, gap=3)), (x.T.contiguous().T, Guarded(0xAB, step=2))):
        assert_same_bits(mx_rotate(source, out=guard.like(x)), expected)
        guard.assert_untouched()
    assert mx_rotate(x, out=x) is x
    assert_same_bits(x, expected)


def test_a_nan_or_an_inf_spoils_its_own_block(backend):
    x = X[:1].clone()
    x[0, 3], x[0, 70], x[0, 128:160] = torch.nan, torch.inf, 2.0**126  # the last overflows as it is summed
    assert mx_rotate(x).view(-1, 32).isfinite().sum(1)[:4].tolist() == [0, 32, 0, 32]
    assert (mx_quantize(x, rotate=True).scales[0] == 255).nonzero().flatten().tolist() == [0, 2, 4]


def test_it_is_its_own_inverse_and_keeps_products():
    x, weight = X.float(), WEIGHT.dequantize()
    assert_close(mx_rotate(mx_rotate(x)), [x], 1e-6)  # a dozen roundings to float32
    assert_close(mx_rotate(x).double() @ mx_rotate(weight).double().T, [x.double() @ weight.double().T], 1e-6)


def test_empty_tensors(backend):
    for shape in ((0, 32), (3, 0)):
        assert mx_rotate(x := torch.ones(shape)).shape == mx_quantize(x, rotate=True).shape == shape


def test_fused_calls_give_the_bytes_of_separate_ones():
    x, residual, gamma = OPS[5].arguments((3, 352))
    y, *others = uncann.add_rms_norm(x, residual, gamma)
    fused = uncann.add_rms_norm_mx_quant(x, residual, gamma, fmt="e2m1", rotate=True)
    assert_same_bits(fused, [mx_quantize(mx_rotate(y), "e2m1"), *others])
    stacked = X.reshape(5, 32, 11)
    assert_same_bits(mx_quantize(stacked, axis=1, rotate=True), mx_quantize(mx_rotate(stacked.mT).mT, axis=1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 6, 20])  # alone, in groups, and too many to stream
def test_linear_rotates_as_the_separate_operator_does(dtype, tokens):
    x = inputs.normal(tokens, 384, dtype=dtype)[:, 32:]
    assert_same_bits(mx_linear(x, WEIGHT, rotate=True), mx_linear(*reference.mx_rotate(x), WEIGHT))


def test_linear_and_its_gradients(backend):
    x, bias, grad = X.clone().requires_grad_(), torch.randn(7, requires_grad=True), torch.randn(5, 7).bfloat16()
    results = [mx_linear(x, WEIGHT, bias, rotate=True), mx_linear(mx_rotate(x), WEIGHT, bias)]
    assert_sums_close(results[0].detach(), *reference.mx_rotate(X), WEIGHT.dequantize(), bias.detach())
    assert_same_bits(*([y.detach(), *torch.autograd.grad(y, (x, bias), grad)] for y in results))


def test_gradients_of_any_order():
    x, grad = torch.randn(2, 3, 64, requires_grad=True)
    assert_close(torch.autograd.grad(mx_rotate(x), x, grad), torch.autograd.grad(reference.mx_rotate(x), x, grad))
    (first,) = torch.autograd.grad(mx_rotate(x).square().sum() / 2, x, create_graph=True)
    assert_close([first, *torch.autograd.grad(first, x, grad)], [x, grad])  # the length does not change


def test_the_residual_keeps_its_gradient():
    x, residual, gamma = OPS[5].arguments((3, 64))
    total = uncann.add_rms_norm_mx_quant(x.requires_grad_(), residual, gamma, rotate=True).residual
    assert torch.equal(*torch.autograd.grad(total, x, residual), residual)


@pytest.mark.parametrize("op", QUANTISERS, ids=str)
def test_out_and_torch_ops(op):
    tensors = op.arguments((3, 64))
    expected, arguments = op(*tensors, rotate=True), op.raw_arguments(tensors)
    assert_same_bits(op(*tensors, rotate=True, out=map_tensors(torch.zeros_like, expected)), expected)
    assert_same_bits(getattr(torch.ops.uncann, op.name)(*arguments, rotate=True), raw_outputs(expected))
    out = raw_outputs(op(*tensors))
    getattr(torch.ops.uncann, f"{op.name}_out")(*arguments, *out, True)
    assert_same_bits(out, raw_outputs(expected))


@pytest.mark.slow
@pytest.mark.ci
def test_opcheck():
    ops, x = torch.ops.uncann, X.clone().requires_grad_()
    torch.library.opcheck(ops.mx_rotate, (x,))
    torch.library.opcheck(ops.mx_linear, (x, None, WEIGHT.codes, WEIGHT.scales, None, None, "e2m1", X.dtype, True))
    torch.library.opcheck(ops.mx_quantize_out, (X, "e4m3", "floor", "rint", -1, *raw_outputs(mx_quantize(X)), True))


@pytest.mark.slow
@pytest.mark.ci
def test_one_graph_serves_any_number_of_tokens():
    def layer(x, gamma, out):
        uncann.swiglu_mx_quant(x, mx_rotate(x), rotate=True, out=out)
        return uncann.rms_norm_mx_quant(x, gamma, rotate=True).y, mx_linear(x, WEIGHT, rotate=True), out

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (3, "fail_on_recompile")):
        x, gamma = X[:tokens].clone(), X[0].clone()
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(x, gamma, mx_quantize(x)), layer(x, gamma, mx_quantize(x)))


@pytest.mark.parametrize("op", QUANTISERS, ids=str)
def test_quantisers_refuse_a_short_block_and_what_is_no_bool(op):
    with pytest.raises(ValueError, match=r"must have a multiple of 32 values along axis -1 .* got shape \(2, 40\)"):
        op(*op.arguments((2, 40)), rotate=True)
    with pytest.raises(TypeError, match="rotate must be True or False, got 1"):
        op(*op.arguments((2, 32)), rotate=1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx_rotate(X[:, :40]), ValueError, "x must have a multiple of 32"),
        (lambda: mx_rotate(X.double()), TypeError, "x must have dtype"),
        (lambda: mx_rotate(X[:, :64], out=X[:, 32:96]), ValueError, "out must be exactly x or not overlap it"),
        (lambda: mx_quantize(X, axis=0, rotate=True), ValueError, "multiple of 32 values along axis 0"),
        (lambda: mx_linear(X[:, :40], WEIGHT[:, :40], rotate=True), ValueError, "x must have a multiple of 32"),
        (lambda: mx_linear(mx_quantize(X), WEIGHT, rotate=True), ValueError, "rotate=True needs a float x"),
        (lambda: mx_linear(X, WEIGHT, rotate="yes"), TypeError, "rotate must be True or False"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
