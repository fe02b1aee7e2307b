"""Slicing, joining and copying an `MXTensor`, against the same on its values."""

import io

import numpy as np
import pytest
import torch

import uncann
from uncann import MXTensor

X = torch.randn(3, 70, 100, generator=torch.Generator().manual_seed(0)).cumprod(0)


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
@pytest.mark.parametrize("axis", [-1, 1, -2, 2])
@pytest.mark.parametrize(
    "index", [1, np.s_[::2], np.s_[..., 32:], np.s_[-1, 64:, :50], np.s_[1:, 32:40, ..., 96:], np.s_[:, 5:5]], ids=str
)
def test_a_slice_is_a_view_with_the_sliced_values(fmt, axis, index):
    q = uncann.mx_quantize(X, fmt, axis=axis)
    part = q[index]
    assert torch.equal(part.dequantize(), q.dequantize()[index])
    assert part.codes.untyped_storage().data_ptr() == q.codes.untyped_storage().data_ptr()
    torch.save(part, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())).dequantize(), part.dequantize())


@pytest.mark.parametrize(
    ("axis", "index"),
    [
        *((-1, index) for index in (np.s_[..., 16:], np.s_[..., ::2], np.s_[..., 0], np.s_[..., :33], (0, 0, 0, 0))),
        *((1, index) for index in (np.s_[..., 1:], np.s_[:, 0], 3, None, [0], True)),
    ],
    ids=str,
)
def test_a_slice_that_would_split_a_block_or_a_byte_is_refused(axis, index):
    with pytest.raises((IndexError, TypeError), match="index"):
        uncann.mx_quantize(X, "e2m1", axis=axis)[index]


@pytest.mark.parametrize("fmt", ["e5m2", "e1m2"])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_cat(fmt, axis, dim):
    parts = [uncann.mx_quantize(part, fmt, axis=axis) for part in X.split(64 if dim else 2, dim)]
    assert torch.equal(MXTensor.cat(parts, dim).dequantize(), uncann.mx_quantize(X, fmt, axis=axis).dequantize())


def test_parts_that_do_not_fit_are_named():
    q = uncann.mx_quantize(X)
    for parts, dim, message in [
        ([q, q], -1, r"parts\[0\] must end with a whole block"),
        ([q, uncann.mx_quantize(X, "e5m2")], 0, r"parts\[1\] must be 'e4m3' along axis 2"),
        ([q, q[:, :5]], 0, r"parts\[1\] must have shape"),
        ([q, q.to("meta")], 0, "parts must be on one device"),
        ([q], 3, "dim must be"),
        ([], 0, "parts must be a list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            MXTensor.cat(parts, dim)


def test_copy_moves_codes_and_scales_together():
    q = uncann.mx_quantize(X, "e2m1")
    values = q.dequantize()
    uncann.copy(q[1:, :, 32:96], q[:2, :, :64])
    values[1:, :, 32:96] = values[:2, :, :64].clone()
    assert torch.equal(q.dequantize(), values)
    for other in (uncann.mx_quantize(X, "e1m2"), uncann.mx_quantize(X, "e2m1", axis=0), q[1:], q.codes):
        with pytest.raises((TypeError, ValueError), match="src must"):
            uncann.copy(q, other)
