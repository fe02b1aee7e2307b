"""`torch.npu`, `torch_npu`, and what they say about the names that they lack."""

import importlib.metadata
import importlib.util
import unittest

import numpy as np
import pytest
import torch
import torch_npu
from torch_npu.testing import decorator, testcase
from torch_npu.testing.common_utils import (
    SkipIfNotGteCANNVersion,
    SupportedDevices,
    create_common_tensor,
    create_dtype_tensor,
    get_npu_device,
)


def test_the_package_and_the_chip(monkeypatch):
    from torch_npu.npu.amp import GradScaler

    assert torch_npu.npu is torch.npu and GradScaler is torch.npu.amp.GradScaler
    assert torch_npu.__version__ == importlib.metadata.version("torch_npu")
    assert (torch_npu.float8_e8m0fnu, torch_npu.float4_e2m1fn_x2, torch_npu.hifloat8) == (293, 296, 290)
    assert torch.npu.is_available() and torch.npu.device_count() == torch.accelerator.device_count() == 2
    assert importlib.util.find_spec("torch.npu") and torch.npu.is_bf16_supported(including_emulation=False)
    assert torch.npu.get_device_name(0).startswith("Ascend950")
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert torch.npu.get_device_properties("npu:1").name.startswith("Ascend910B")


@pytest.mark.parametrize("path", ["torch_npu", "torch.npu", "torch.npu.amp", "torch.ops.npu", "torch_npu.testing"])
def test_a_missing_name_is_explained(path):
    owner = eval(path)
    assert not hasattr(owner, "npu_absent")
    with pytest.raises(AttributeError, match=f"does not implement {path}.npu_absent. `uncann supported`"):
        owner.npu_absent  # noqa: B018


@pytest.mark.parametrize(
    "statement",
    [
        "import torch_npu.absent",
        "from torch_npu import absent",
        "from torch_npu.npu import absent",
        "from torch.npu.amp.grad_scaler import absent",
        "from torch_npu.testing.common_utils import absent",
    ],
)
def test_so_is_a_missing_import(statement):
    assert importlib.util.find_spec("torch_npu.absent") is None
    with pytest.raises(ImportError, match=r"does not implement torch.npu[.\w]*\.absent"):
        exec(statement)


def test_supported_devices_skips_and_keeps_attributes():
    def test():
        return "ran"

    test.parametrize_fn = print
    chosen, other = (SupportedDevices([name])(test) for name in ("Ascend950", "Ascend9"))
    assert chosen() == "ran" and chosen.parametrize_fn is print
    with pytest.raises(unittest.SkipTest):
        other()


def test_create_common_tensor():
    host, x = create_common_tensor([np.float16, 29, (3, 4)], 2, 5)
    assert str(x.device) == get_npu_device() and x.dtype == torch.float16 and torch.equal(x.cpu(), host)
    assert torch_npu.get_npu_format(x) == 29
    assert host.shape == (3, 4) and host.min() >= 2 and host.max() <= 5


def spoilt(count, by, value=1.0, dtype=torch.float32):
    x = torch.full((20000,), value, dtype=dtype)
    return x.npu(), torch.cat([x[:count] + by, x[count:]])


@pytest.mark.parametrize(
    ("pair", "passes"),
    [
        (spoilt(2, 1), True),
        (spoilt(3, 1), False),
        (spoilt(20000, 0.05, 1000), True),
        (spoilt(20000, 5e-5, 0), True),
        (spoilt(20, 1, dtype=torch.float16), True),
        (spoilt(21, 1, dtype=torch.float16), False),
        (spoilt(1, 0.01, dtype=torch.bfloat16), False),
        (spoilt(1, torch.nan), False),
        (spoilt(3, torch.inf), False),
        ((torch.ones(2), np.ones(2, np.float32)), True),
        ((torch.ones(2), np.ones(2)), False),
        ((torch.ones(2), torch.ones(1, 2)), False),
        (([torch.ones(2), torch.tensor(torch.nan)], (torch.ones(2), torch.tensor(torch.nan))), True),
    ],
)
def test_assert_rtol_equal(pair, passes):
    if passes:
        testcase.TestCase().assertRtolEqual(*pair)
    else:
        with pytest.raises(AssertionError):
            testcase.TestCase().assertRtolEqual(*pair)


def test_assert_equal():
    equal, x = testcase.TestCase().assertEqual, torch.arange(3).npu()
    for same in ((x, x.cpu().float()), (x[1], 1), ({"a": [x]}, {"a": [x.cpu()]}), (x.shape, (3,)), ("a", "a")):
        equal(*same)
    for different in ((x, x + 1), (x, x[:2]), ([x], [x, x]), (x + 0.0, x + 1e-3), (1, 2), (0.1, 0.2)):
        with pytest.raises(AssertionError):
            equal(*different)


def test_the_other_assertions():
    case, x = testcase.TestCase(), torch.arange(3.0).npu()
    case.assertNotEqual(x, x + 1), case.assertAlmostEqual(x, x + 1e-3, places=2), case.assertEqual(x / 0, x / 0)
    for wrong in (
        lambda: case.assertNotEqual(x, x + 1e-7),
        lambda: case.assertAlmostEqual(x, x + 0.1, delta=0.01),
        lambda: case.assertAlmostEqual(1.0, 1.1),
        lambda: case.assertEqual([x], [x.half()], exact_dtype=True),
        lambda: case.assertEqual(x / 0, x / 0, allow_inf=False),
        lambda: case.assertWarns(list),
    ):
        with pytest.raises(AssertionError):
            wrong()


def test_a_test_for_each_dtype_and_format():
    @decorator.instantiate_tests
    class Cases:
        @decorator.Dtypes(torch.half, torch.int64)
        @decorator.Formats(2)
        def test_it(self, device, dtype, npu_format):
            return create_dtype_tensor((99,), dtype, npu_format, no_zero=True, device=device)[1]

    made = {name: test(None) for name, test in vars(Cases).items() if name.startswith("test")}
    assert {name: x.dtype for name, x in made.items()} == {
        "test_it_float16_2": torch.half,
        "test_it_int64_2": torch.int,
    }
    assert all(x.is_npu and x.all() for x in made.values())


@pytest.mark.parametrize(
    ("version", "runs"), [("8.1.RC1", True), ("9.1.0", True), ("9.1.1", False), ("10.0.T3", False)]
)
def test_skipping_by_version(version, runs):
    assert (SkipIfNotGteCANNVersion(version).obstacle() is None) == runs
    assert torch_npu.utils.get_cann_version() == "9.1.0" and torch_npu.utils.get_cann_version("DRIVER") == ""
    assert torch.version.cann == "9.1.0"
