"""Phase one: each documented check, and their order."""

import inspect

import pytest
import torch

from tests.ascend.aclnn import calls
from tests.ascend.aclnn.calls import NZ, OnDevice, on_device, plan
from uncann.ascend import aclnn
from uncann.ascend.aclnn import sources
from uncann.ascend.contract.forms import snake_case

NULL, INVALID, TILING = 161001, 161002, 561002
FUSED, PRE, PRE_BACK = "AddRmsNormDynamicMxQuant", "MhcPreSinkhorn", "MhcPreSinkhornBackward"
POST, POST_BACK = "MhcPost", "MhcPostBackward"
VALID = {FUSED: calls.fused, PRE: calls.pre, PRE_BACK: calls.pre, POST: calls.post, POST_BACK: calls.post}
VALID |= {f"{PRE}V2": calls.pre, f"{PRE_BACK}V2": calls.pre}
FULLY_CHECKED = list(VALID)
"""Those with a check of every kind for each tensor. The others have optional tensors that go together."""

UNFUSED, UNFUSED_BACK, SINKHORN = "MhcPre", "MhcPreBackward", "MhcSinkhorn"
VALID |= {UNFUSED: calls.unfused_pre, UNFUSED_BACK: calls.unfused_pre, SINKHORN: calls.sinkhorn}

SPOILERS = {
    "null": lambda t: None,
    "int": lambda t: torch.zeros(t.shape, dtype=torch.int32),
    "short": lambda t: t[1:],
    "deep": lambda t: t[None, None],
    "private": lambda t: OnDevice(t, layout=NZ),
    "half": lambda t: torch.zeros(t.shape).half(),
    "float": lambda t: t.float(),
    "empty": lambda t: t[:0],
    "square": lambda t: t.unflatten(-1, (4, 4)),
    "flat": lambda t: t.flatten(-2),
}


def tensors_of(name):
    given = VALID[name]()
    parameters = inspect.signature(getattr(aclnn, f"aclnn{name}GetWorkspaceSize")).parameters
    return [parameter for parameter in parameters if isinstance(given[parameter], torch.Tensor)]


def assert_refused(name, status, culprit, changes, arguments=None):
    arguments = arguments or VALID[name]()
    changed = {
        key: SPOILERS[value](arguments[key]) if isinstance(value, str) and value in SPOILERS else value
        for key, value in changes.items()
    }
    _, actual, message = plan(name, on_device(arguments | changed))
    assert (actual, message.split()[:1]) == (status, [f"aclnn{name}GetWorkspaceSize:"]), message
    assert f": {culprit} " in message and "must" in message and "got" in message, message
    return message


@pytest.mark.parametrize("name", FULLY_CHECKED)
def test_every_tensor(name):
    for tensor in tensors_of(name):
        if tensor != "beta" and (tensor != "hRes" or not name.startswith(POST)):
            assert_refused(name, NULL, tensor, {tensor: "null"})
        assert_refused(name, TILING if tensor == "beta" else INVALID, tensor, {tensor: "int"})
        assert_refused(name, INVALID, tensor, {tensor: "private"})
        if tensor not in ("x", "x1"):  # which the others are compared with
            assert_refused(name, TILING if name == FUSED else INVALID, tensor, {tensor: "deep"})
        if tensor not in ("x", "x1", "sumOut"):
            assert_refused(name, TILING if name == FUSED else INVALID, tensor, {tensor: "short"})


@pytest.mark.parametrize("need_backward", [False, True])
@pytest.mark.parametrize("tensor", ["hPre", "hcBeforeNorm", "invRms", "sumOut", "normOut"])
def test_a_null_backward_only_output(tensor, need_backward):
    message = assert_refused(PRE, NULL, tensor, {tensor: None, "needBackward": need_backward, "x": "float"})
    assert "valid tensors even when unused" in message and "empty ones will do" in message


@pytest.mark.parametrize(
    ("name", "status", "culprit", "changes"),
    [
        (FUSED, TILING, "x1", {"x1": torch.zeros([1] * 8).half()}),
        (FUSED, INVALID, "x1", {"x1": "float"}),
        (FUSED, INVALID, "x2", {"x2": "half"}),
        (FUSED, INVALID, "gamma", {"gamma": "half"}),
        (FUSED, TILING, "beta", {"beta": "float"}),
        (FUSED, INVALID, "xOut", {"xOut": "half"}),
        (FUSED, INVALID, "mxscaleOut", {"mxscaleOut": torch.zeros(3, 2, 2, dtype=torch.uint8)}),
        (FUSED, TILING, "roundMode", {"roundMode": "ceil"}),
        (FUSED, TILING, "roundMode", {"roundMode": "floor"}),
        (FUSED, TILING, "scaleAlg", {"scaleAlg": 2}),
        (FUSED, TILING, "dstType", {"dstType": 35}),
        (FUSED, TILING, "mxscaleOut", {"mxscaleOut": "flat"}),
        (PRE, INVALID, "x", {"x": "deep"}),
        (PRE, INVALID, "hcMult", {"hcMult": 3}),
        (PRE, INVALID, "numIters", {"numIters": 19}),
        (PRE, INVALID, "hRes", {"hRes": "square"}),
        (f"{PRE}V2", INVALID, "premix", {"premix": torch.ones(2, 3, 1)}),
        (f"{PRE_BACK}V2", INVALID, "preMix", dict.fromkeys(("preMix", "gradPre", "gradPreMix"), torch.ones(2, 3, 4))),
        (f"{PRE_BACK}V2", NULL, "gradPre", {"preMix": torch.ones(2, 3, 4)}),
        (f"{PRE_BACK}V2", NULL, "gradPreMix", dict.fromkeys(("preMix", "gradPre"), torch.ones(2, 3, 4))),
        (PRE_BACK, 561103, "sumOut", {"sumOut": torch.ones(4, 2, 3, 4), "normOut": torch.ones(4, 2, 3, 4, 4)}),
        (POST, INVALID, "hRes", {"hRes": "flat"}),
        (POST, INVALID, "hOut", {"hOut": "half"}),
        (POST_BACK, INVALID, "hOut", {"hOut": "empty"}),
        (UNFUSED, NULL, "hRes", {"hRes": None}),
        (UNFUSED, INVALID, "hMixOptional", {"hMixOptional": None}),
        (UNFUSED_BACK, NULL, "gradGamma", {"gradGamma": None}),
        (SINKHORN, INVALID, "normOut", {"sumOut": torch.ones(1)}),
        (SINKHORN, INVALID, "sumOut", {"sumOut": "short"}),
        # Of two mistakes, the one that is checked first.
        (FUSED, NULL, "xOut", {"xOut": "null", "x2": "short"}),
        (FUSED, TILING, "gamma", {"gamma": "short", "x1": "float"}),
        (FUSED, TILING, "beta", {"beta": "float", "yOut": "int"}),
        (FUSED, INVALID, "rstdOut", {"rstdOut": "int", "roundMode": "ceil"}),
        (FUSED, TILING, "scaleAlg", {"scaleAlg": 2, "yOut": "short"}),
        (PRE, INVALID, "hPost", {"hPost": "half", "hcMult": 3}),
        (PRE, INVALID, "numIters", {"numIters": 1, "phi": "short"}),
        (PRE, INVALID, "phi", {"phi": "short", "x": "private"}),
        (PRE_BACK, INVALID, "gradBias", {"gradBias": "short", "phi": "half"}),
        (POST, INVALID, "out", {"out": "private", "x": "float"}),
        (POST_BACK, INVALID, "hPost", {"hPost": "empty", "x": "private"}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_a_row_of_the_tables(name, status, culprit, changes):
    assert_refused(name, status, culprit, changes)


def test_fp4_needs_rule_0_and_an_even_width():
    for width, changes, culprit in ((96, {"scaleAlg": 1}, "scaleAlg"), (95, {}, "x1")):
        y = OnDevice(torch.zeros(200, dtype=torch.uint8), dtype="float4_e2m1fn_x2", shape=(3, width), strides=(96, 1))
        assert_refused(FUSED, TILING, culprit, changes | {"yOut": y, "dstType": 40}, calls.fused(3, width))


@pytest.mark.parametrize(
    ("name", "sizes", "on_950", "on_910b"),
    [
        (PRE, {"width": 100}, 0, INVALID),
        (PRE, {"n": 6}, INVALID, INVALID),
        (PRE_BACK, {"n": 6}, 0, INVALID),
        (PRE_BACK, {"width": 100}, INVALID, INVALID),
        (POST, {"n": 6}, 0, INVALID),
        (POST_BACK, {"n": 6, "width": 100}, 0, INVALID),
        (POST_BACK, {"n": 5}, INVALID, INVALID),
        (UNFUSED, {}, 0, 0),
        (UNFUSED, {"n": 6, "width": 16}, 0, INVALID),
        (UNFUSED_BACK, {"width": 64}, 0, INVALID),
        (UNFUSED_BACK, {"width": 16}, 561103, INVALID),
        (SINKHORN, {}, 0, 561003),
        (FUSED, {}, 0, 561003),
    ],
    ids=str,
)
def test_the_chips_limits(name, sizes, on_950, on_910b, monkeypatch):
    assert plan(name, VALID[name](**sizes))[1] == on_950
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert plan(name, VALID[name](**sizes))[1] == on_910b


@pytest.mark.parametrize("name", [POST, POST_BACK])
def test_the_910b_needs_h_res(name, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert_refused(name, NULL, "hRes", {"hRes": None})


@pytest.mark.parametrize("name", [PRE, PRE_BACK, UNFUSED, UNFUSED_BACK])
def test_a_v2_is_in_both_headers(name):
    for header in (f"{snake_case(name)}.h", f"{snake_case(name)}_v2.h"):
        assert f"aclnn{name}V2GetWorkspaceSize(" in sources.headers()[f"aclnnop/aclnn_{header}"]
