import copy
import io
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree

import uncann
from uncann import MXTensor
from uncann.bench.compare import assert_same_bits

CODES, SCALES = torch.zeros(3, 20, dtype=torch.uint8), torch.zeros(3, 2, dtype=torch.uint8)


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_shape_is_that_of_the_values():
    q = MXTensor(CODES, SCALES, "e2m1")
    assert (q.shape, q.fmt, q.axis) == ((3, 40), "e2m1", -1)
    assert repr(q) == "MXTensor(shape=(3, 40), fmt='e2m1', axis=-1, device='cpu')"


@pytest.mark.parametrize(
    ("args", "axis", "error", "message"),
    [
        ((CODES, SCALES, "e4m3"), -1, TypeError, "codes must have dtype torch.float8_e4m3fn"),
        ((CODES, SCALES.int(), "e2m1"), -1, TypeError, "scales must have dtype torch.uint8"),
        ((CODES, SCALES[:, :1], "e2m1"), -1, ValueError, r"scales must have shape \(3, 2\)"),
        ((CODES, SCALES, "e2m1"), 0, ValueError, r"scales must have shape \(1, 40\)"),
        ((CODES, SCALES.to("meta"), "e2m1"), -1, ValueError, "scales must be on cpu"),
        ((CODES, SCALES, "int4"), -1, ValueError, "fmt must be"),
        ((CODES, SCALES, "e2m1"), 2, ValueError, "axis must be"),
    ],
)
def test_parts_that_do_not_fit_are_refused(args, axis, error, message):
    with pytest.raises(error, match=message):
        MXTensor(*args, axis=axis)


def test_parts_that_were_swapped_later_reach_no_kernel_and_do_not_load():
    q = MXTensor(CODES, SCALES, "e2m1")
    q.scales = SCALES[:1]
    with pytest.raises(ValueError, match="scales must have shape"):
        q.dequantize()
    with pytest.raises(ValueError, match="scales must have shape"):
        reloaded(q)


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", "e2m1", "e1m2"])
@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy, lambda q: _pytree.tree_map(torch.clone, q)])
def test_copies_keep_everything(fmt, duplicate):
    q = uncann.mx_quantize(torch.randn(40, 6), fmt, axis=0)
    other = duplicate(q)
    assert (type(other), other.fmt, other.axis) == (MXTensor, fmt, 0)
    assert_same_bits(other, q)


def test_a_file_of_the_first_format_still_opens():
    saved = torch.load(Path(__file__).parents[1] / "data" / "mxtensor-v1.pt", weights_only=True)
    assert sorted(saved) == ["e1m2", "e2m1", "e4m3", "e5m2"]
    for fmt, q in saved.items():
        assert q.fmt == fmt and q.dequantize().tolist() == [[1.0, -0.5], [1.5, 0.0]]


def test_to_moves_both_parts_and_refuses_a_dtype():
    q = MXTensor(CODES, SCALES, "e2m1").to("meta")
    assert q.codes.is_meta and q.scales.is_meta and q.dequantize().shape == (3, 40)
    with pytest.raises(TypeError, match="device must be"):
        q.to(torch.float16)
