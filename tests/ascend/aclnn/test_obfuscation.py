import re

import pytest
import torch

from tests.ascend.aclnn import calls
from tests.ascend.aclnn.test_sdk import home, output_of  # noqa: F401
from tests.obfuscation.stores import MODEL_ID, random_bits, same_bits, store, swapped  # noqa: F401
from uncann.ascend import aclnn

SETUP, CALCULATE = "ObfuscationSetupV2", "ObfuscationCalculateV2"


def setup_arguments(**changes):
    given = {"fdToClose": 0, "dataType": 27, "hiddenSize": 64, "tpRank": 3, "modelObfSeedId": MODEL_ID}
    given |= {"dataObfSeedId": 0, "cmd": 2, "threadNum": 4, "obfCoefficient": 1.0, "fd": torch.zeros(1).int()}
    return calls.on_device(given | changes)


def calculate_arguments(number, **changes):
    given = {"fd": number, "x": random_bits(64, 5).T, "param": 64, "cmd": 1, "obfCoefficient": 0.6}
    return calls.on_device(given | {"y": calls.unset(5, 64, dtype=torch.bfloat16)} | changes)


@pytest.fixture
def fd():
    calls.run(SETUP, given := setup_arguments())
    yield (number := int(given["fd"].read()))
    calls.run(SETUP, given := setup_arguments(cmd=16, fdToClose=number, hiddenSize=0))
    assert int(given["fd"].read()) == number
    assert "fd must be an open connection" in calls.plan(CALCULATE, calculate_arguments(number))[2]


def test_values_and_in_place(fd):
    calls.run(CALCULATE, given := calculate_arguments(fd))
    assert same_bits(given["y"].read(), expected := swapped(given["x"].read(), 3, 2, 0.6))
    calls.run(CALCULATE, given | {"y": given["x"]})
    assert same_bits(given["x"].read(), expected)


def test_refusals(fd):
    setups = {"dataType": 3, "hiddenSize": 0, "tpRank": 1025, "modelObfSeedId": -1, "dataObfSeedId": -1, "cmd": 4}
    setups |= {"threadNum": 7, "obfCoefficient": 0.0, "fd": torch.zeros(2).int()}
    calculations = {"x": random_bits(5, 63), "y": torch.zeros(5, 64), "param": 1, "cmd": 2, "obfCoefficient": 1.5}
    cases = [(SETUP, name, setup_arguments(**{name: value})) for name, value in setups.items()]
    cases += [(CALCULATE, name, calculate_arguments(fd, **{name: value})) for name, value in calculations.items()]
    for operator, name, given in [*cases, (SETUP, "fdToClose", setup_arguments(cmd=3))]:
        _, status, message = calls.plan(operator, given)
        assert status == 161002 and re.search(f": {name} (shape |dtype )?must", message)
    assert calls.plan(CALCULATE, calculate_arguments(fd, y=None))[1] == 161001


@pytest.mark.parametrize(("down", "status"), [(False, 161002), (True, 361001)])
def test_the_launch_finds_a_missing_key_or_service(down, status, monkeypatch, tmp_path):
    if down:
        monkeypatch.setenv("UNCANN_KEY_SOCKET", str(tmp_path / "absent"))
    executor, _, _ = calls.plan(SETUP, setup_arguments(modelObfSeedId=8))
    assert aclnn.aclnnObfuscationSetupV2(None, 0, executor, None) == status
    assert "uncann key" in aclnn.aclGetRecentErrMsg()


@pytest.mark.slow
def test_a_c_program(home, store, tmp_path):  # noqa: F811
    source = __file__.replace("test_obfuscation.py", "obfuscation.c")
    assert output_of(home, "gcc -std=c99", source, tmp_path, UNCANN_KEY_DIR=str(store)) == "0 4 5 3 1 2 6 7 "
