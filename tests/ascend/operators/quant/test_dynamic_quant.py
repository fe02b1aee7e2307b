import math

import numpy as np
import pytest
import torch

from tests.ascend import forms
from tests.ascend.codes_oracle import codes_of
from tests.ascend.mx_oracle import assert_refused, dirty_950, randn  # noqa: F401
from uncann.ascend.contract import Holding
from uncann.ascend.operators.quant.dynamic_quant import DynamicQuant
from uncann.ascend.status import INVALID
from uncann.bench.compare import assert_close, assert_same_bits

dynamic, asymmetric = torch.ops.npu.npu_dynamic_quant, torch.ops.npu.npu_dynamic_quant_asymmetric

DYNAMIC = {"input": randn(2, 4)}
GROUPS = torch.tensor([1, 2], dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dst_type", [None, torch.int8, torch.qint8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_dynamic(dtype, dst_type):
    x, smooth = randn(3, 2, 50, dtype=dtype).transpose(0, 1), randn(3, 50, dtype=dtype)
    groups = {"smooth_scales": smooth, "group_index": torch.tensor([4, 4, 6], dtype=torch.int32)}
    by_row = smooth[[0, 0, 0, 0, 2, 2]].view(2, 3, 50)
    is_fp8 = dst_type is not None and dst_type.is_floating_point
    for options, factor in (({}, 1), ({"smooth_scales": smooth[1]}, smooth[1]), (groups, by_row)):
        values = x.float() * factor
        scale = values.abs().amax(-1) * (1 / (torch.finfo(dst_type).max if is_fp8 else 127))
        y = values / scale[..., None]
        expected = y.to(dst_type) if is_fp8 else y.round().to(torch.int8)
        assert_same_bits(dynamic(x, dst_type=dst_type, **options), [expected, scale])


def test_dynamic_ties_and_special_rows():
    x = torch.tensor([[127, 0.5, 1.5, -2.5], [0, -0.0, 0, 0], [1, math.nan, 2, 3], [1, -math.inf, 2, 3]]).half()
    y, scale = dynamic(x)
    assert y.tolist() == [[127, 0, 2, -2], *[[0] * 4] * 3]
    assert_same_bits(scale, torch.tensor([1, 0, math.nan, math.inf]))
    assert dynamic(randn(0, 8))[1].shape == (0,) and dynamic(randn(2, 0))[1].tolist() == [0, 0]


@pytest.mark.parametrize("dst_type", [torch.quint4x2, 285], ids=str)
def test_int4_is_packed_from_the_lowest_nibble(dst_type):
    x = torch.tensor([[2, -2, 4, 14, 0, 5, 7, -14] + [2] * 8]).bfloat16()
    y, scale = dynamic(x, dst_type=dst_type)
    assert y.tolist() == [[0x942072F1 - 2**32, 0x11111111]] and scale.tolist() == [2]


@pytest.mark.parametrize("chip", ["Ascend950", "Ascend910B"])
def test_each_chip_rounds_in_its_own_way(chip, monkeypatch):
    """Half of a row's largest value is a tie, which the last bit of the quotient decides."""
    monkeypatch.setenv("UNCANN_CHIP", chip)
    amax = np.arange(128, 256, dtype=np.float32)
    scale = amax * (np.float32(1) / np.float32(127))
    halves = {"Ascend950": np.rint(amax / 2 / scale), "Ascend910B": np.rint(amax / 2 * (np.float32(127) / amax))}
    assert (scale != amax / 127).any() and (halves["Ascend950"] != halves["Ascend910B"]).any()
    y, found = dynamic(torch.tensor(np.stack([amax, amax / 2], -1)).bfloat16())
    assert (y[:, 1].tolist(), found.tolist()) == (halves[chip].tolist(), scale.tolist())


@pytest.mark.parametrize(("mode", "dims"), [("pertoken", (2,)), ("perchannel", (1,)), ("pertensor", (0, 1, 2))])
def test_modes(mode, dims):
    x, smooth = randn(2, 5, 8), randn(5 if mode == "perchannel" else 8)
    values = x.float() * (smooth[:, None] if mode == "perchannel" else smooth)
    high, low = values.amax(dims, keepdim=True), values.amin(dims, keepdim=True)
    shape = {"pertoken": (2, 5), "perchannel": (2, 8), "pertensor": (1,)}[mode]

    scale = values.abs().amax(dims, keepdim=True) * (1 / 127)
    expected = (values / scale).round().to(torch.int8), scale.view(shape)
    assert_same_bits(dynamic(x, smooth_scales=smooth, quant_mode=mode, dst_type_max=15.0), expected)

    scale = (high - low) * (1 / 255)
    offset = 127 - high / scale
    expected = (values / scale + offset).round().to(torch.int8), scale.view(shape), offset.view(shape)
    assert_same_bits(asymmetric(x, smooth_scales=smooth, quant_mode=mode), expected)


def test_the_910bs_asymmetric_scale_has_a_floor(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    y, scale, offset = asymmetric(torch.tensor([[-10, 4, 500], [0, 0, 0]]).bfloat16())
    assert y.tolist() == [[-128, -121, 127], [127] * 3]
    assert_same_bits((scale, offset), (torch.tensor([2, 1e-12]), torch.tensor([-123.0, 127])))


@pytest.mark.usefixtures("c_memory")
def test_in_c_the_outputs_choose_the_mode():
    forms_by_name, x = {form.name: form for form in DynamicQuant.forms}, torch.tensor([[-3, 27, 5, 9]]).bfloat16()
    arguments = {"x": x, "dst_type": 2, "y": Holding(torch.zeros(1, 2, dtype=torch.uint8), "int4")}
    arguments |= {"smooth_scales": None, "group_index": None, "scale": torch.zeros(1), "offset": torch.zeros(1)}
    status, message, buffers = forms.in_c(forms_by_name["aclnnDynamicQuantV2"], arguments)
    assert status == 0, message
    assert buffers["y"].read().tolist() == [[0x78, 0xEC]]  # -8, 7, -4, -2
    assert_close([buffers[role].read() for role in ("scale", "offset")], [torch.tensor([2.0]), torch.tensor([-6.5])])

    for changes in ({"is_symmetrical": True}, {"is_symmetrical": False, "offset": None}):
        changes["quant_mode"] = "pertoken"
        status, message, _ = forms.in_c(forms_by_name["aclnnDynamicQuantV3"], arguments | changes)
        assert status == INVALID and "offsetOut must be" in message


def test_totals_after_the_last_row_are_not_read():
    x, smooth = randn(4, 8), randn(4, 8)
    expected = dynamic(x, smooth_scales=smooth[:2], group_index=2 * GROUPS)
    assert_same_bits(dynamic(x, smooth_scales=smooth, group_index=torch.tensor([2, 4, -7, 99]).int()), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.ones(2, 4)}, "input dtype must be"),
        ({"input": randn(4)}, "input dim must be from 2 to 8"),
        ({"smooth_scales": randn(1, 4)}, "smooth_scales shape must be [4]"),
        ({"smooth_scales": randn(4), "group_index": GROUPS}, "smooth_scales shape must be [2, 4]"),
        ({"smooth_scales": randn(2, 4), "group_index": GROUPS.long()}, "group_index dtype must be"),
        ({"group_index": GROUPS}, "group_index must come with smooth_scales"),
        ({"smooth_scales": randn(2, 2), "group_index": GROUPS, "quant_mode": "perchannel"}, "must be left out"),
        ({"quant_mode": "perblock"}, "quant_mode must be 'pertoken', 'perchannel' or 'pertensor'"),
        ({"dst_type_max": -1.0}, "dst_type_max must be from 0 to 32768"),
        ({"dst_type": torch.quint4x2}, "multiple of 8"),
        ({"dst_type": torch.float16}, "dst_type must be int8"),
    ],
)
def test_dynamic_refusals(changes, message):
    assert_refused(dynamic, DYNAMIC | changes, INVALID, message)


@pytest.mark.parametrize("totals", [[3, 2], [1, 1], [1, 3], [-1, 2]])
def test_totals_that_do_not_fit(totals):
    with pytest.raises(RuntimeError, match="group_index must hold running totals"):
        dynamic(**DYNAMIC, smooth_scales=randn(2, 4), group_index=torch.tensor(totals, dtype=torch.int32))


@pytest.mark.parametrize("dst_type_max", [0.0, 15.0, 224.0])
def test_hifloat8_for_the_whole_tensor(dst_type_max):
    x, largest = randn(3, 20), dst_type_max or 32768
    y, scale = dynamic(x, dst_type=290, quant_mode="pertensor", dst_type_max=dst_type_max)
    assert torch.equal(scale, x.float().abs().max()[None] * (1 / largest))
    assert torch.equal(y, codes_of(x.float() / scale, "hifloat8"))
    y, scale, offset = torch.ops.npu.npu_dynamic_quant_asymmetric(x, dst_type=290, dst_type_max=dst_type_max)
    assert torch.equal(scale, (x.float().amax(1) - x.amin(1)) * (0.5 / largest))
    assert torch.equal(y, codes_of(x.float() / scale[:, None] + offset[:, None], "hifloat8"))


def test_what_the_910b_lacks(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert_refused(dynamic, DYNAMIC | {"dst_type": 292}, INVALID, "on the Ascend910B, got float8_e4m3fn (292)")
    assert_refused(dynamic, DYNAMIC | {"quant_mode": "pertensor"}, INVALID, "must be 'pertoken' on the Ascend910B")
