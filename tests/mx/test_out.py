"""`out=`: refilling, in place, and overlap."""

import pytest
import torch

import uncann
from tests.support import OPS, map_tensors
from uncann.bench.compare import assert_same_bits, leaves

pytestmark = pytest.mark.usefixtures("backend")

ADDING = [op for op in OPS if op.name.startswith("add_")]


@pytest.mark.parametrize("op", OPS, ids=str)
def test_out_is_refilled_and_returned_with_new_versions(op):
    tensors = op.arguments((5, 96))
    out = op(*[tensor.flip(0) for tensor in tensors])
    versions = [tensor._version for tensor in leaves(out)]
    assert op(*tensors, out=out) is out
    op.assert_right(out, tensors)
    assert all(tensor._version > before for tensor, before in zip(leaves(out), versions, strict=True))


@pytest.mark.parametrize("op", ADDING, ids=str)
@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("layout", [torch.clone, lambda t: t.T.contiguous().T])
def test_the_residual_may_be_updated_in_place(op, target, layout):
    *rows, gamma = op.arguments((50, 4304))
    rows = [layout(tensor) for tensor in rows]
    expected = op(*rows, gamma)
    out = map_tensors(torch.empty_like, expected)._replace(residual=rows[target])
    assert_same_bits(op(*rows, gamma, out=out), expected)


@pytest.mark.parametrize("op", ADDING, ids=str)
def test_x_and_residual_and_out_may_be_one_tensor(op):
    x, _, gamma = op.arguments((3, 70))
    expected = op(x, x, gamma)
    assert_same_bits(op(x, x, gamma, out=map_tensors(torch.empty_like, expected)._replace(residual=x)), expected)


def test_column_ranges_of_one_buffer_do_not_overlap():
    x, residual, y, total = torch.randn(6, 4 * 40).chunk(4, -1)
    gamma = torch.randn(40)
    expected = uncann.add_rms_norm(x, residual, gamma)
    assert_same_bits(uncann.add_rms_norm(x, residual, gamma, out=(y, total, torch.empty(6, 1))), expected)


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda buffer, out: {"y": buffer[:8]}, "out.y must not overlap x"),
        (lambda buffer, out: {"residual": buffer[1:9]}, "out.residual must be exactly x or not overlap it"),
        (lambda buffer, out: {"residual": buffer[:8].T}, "out.residual must be exactly x or not overlap it"),
        (lambda buffer, out: {"residual": out.y}, "out.residual must not overlap out.y"),
        (lambda buffer, out: {"rstd": buffer[9, :, None]}, "out.rstd must not overlap gamma"),
        (lambda buffer, out: {"y": out.y[:1].expand(8, 8)}, "out.y must not overlap itself"),
        (lambda buffer, out: {"y": torch._neg_view(out.y)}, "out.y must be a plain tensor"),
    ],
)
def test_any_other_overlap_is_refused_unwritten(replace, message):
    buffer, residual = torch.randn(10, 8), torch.randn(8, 8)
    before, args = buffer.clone(), (buffer[:8], residual, buffer[9])
    out = uncann.add_rms_norm(*args)
    out = out._replace(**replace(buffer, out))
    with pytest.raises(ValueError, match=message):
        uncann.add_rms_norm(*args, out=out)
    with pytest.raises(ValueError, match=message):
        torch.ops.uncann.add_rms_norm_out(*args, 1e-6, *out)
    assert torch.equal(buffer, before)


def test_out_is_refused_only_where_a_gradient_is_required():
    x, gamma = torch.randn(2, 32), torch.nn.Parameter(torch.ones(32))
    with torch.no_grad():
        plain = uncann.rms_norm(x, gamma, out=uncann.rms_norm(x, gamma))
        fused = uncann.add_rms_norm_mx_quant(x, x, gamma)
    uncann.add_rms_norm_mx_quant(x, x, gamma, out=fused)  # no gradient reaches gamma through codes
    with pytest.raises(ValueError, match="gamma requires one"):
        uncann.rms_norm(x, gamma, out=plain)
    with pytest.raises(ValueError, match="gamma requires one"):
        torch.ops.uncann.rms_norm_out(x, gamma, 1e-6, *plain)
    with pytest.raises(ValueError, match="residual requires one"):
        uncann.add_rms_norm_mx_quant(x, x.clone().requires_grad_(), gamma, out=fused)
    with pytest.raises(ValueError, match=r"out\.y requires one"):
        uncann.rms_norm(x, gamma.detach(), out=plain._replace(y=plain.y.requires_grad_()))


def test_autograd_notices_that_a_saved_tensor_was_refilled():
    x, weight = torch.randn(2, 32), torch.ones(32, requires_grad=True)
    out = uncann.rms_norm(x, weight.detach())
    loss = (out.y * weight).sum()
    uncann.rms_norm(2 * x, weight.detach(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
