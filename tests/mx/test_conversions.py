"""The check that a GPU's own conversions get on first use, and what follows from its verdict."""

import contextlib

import numpy as np
import pytest
import torch

from uncann.runtime.gpu import conversions
from uncann.runtime.gpu.launch import INTERPRETED
from uncann.runtime.gpu.settings import gpu_of

CUDA = torch.device("cuda", 0)


@pytest.mark.triton
def test_the_check_finds_the_wrong_casts_and_no_others():
    """A GPU should have none. The interpreter's casts are wrong, and it runs the integer twins of the pairs' PTX."""
    if INTERPRETED:
        with np.errstate(all="ignore"):
            found = list(conversions.mismatches(torch.device("cpu"), 90))
        assert found == ["cast to bfloat16", "cast to float8_e4m3fn", "cast to float8_e5m2"]
    else:
        device = CUDA if torch.cuda.is_available() else torch.device("cpu")  # whose PTX is then emulated
        assert not list(conversions.mismatches(device, gpu_of(device).architecture))


@pytest.fixture
def gpu(monkeypatch):
    """A GPU that has not been checked. Each check takes its findings from the returned list."""
    findings = []
    monkeypatch.delenv("UNCANN_NATIVE_CONVERSIONS", raising=False)
    monkeypatch.setattr(conversions, "INTERPRETED", False)
    monkeypatch.setattr(conversions, "_verdicts", {})
    monkeypatch.setattr(conversions, "mismatches", lambda *_: iter(findings.pop()))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    return findings


def test_each_device_is_checked_once_and_one_that_fails_warns(gpu):
    gpu += [["product of pairs"], []]
    assert conversions.is_trusted(CUDA, 90) and conversions.is_trusted(CUDA, 90)
    with pytest.warns(RuntimeWarning, match="product of pairs gives wrong bits on cuda:1"):
        assert not conversions.is_trusted(torch.device("cuda", 1), 90)
    assert not conversions.is_trusted(torch.device("cuda", 1), 90)


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("0", False), ("no", False)])
def test_the_variable_decides_without_a_check(value, expected, gpu, monkeypatch):
    monkeypatch.setenv("UNCANN_NATIVE_CONVERSIONS", value)
    assert conversions.is_trusted(CUDA, 90) == expected


def test_a_capture_puts_the_check_off(gpu, monkeypatch):
    gpu.append([])
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert not conversions.is_trusted(CUDA, 90)
    assert conversions.is_trusted(CUDA, 90)


def test_the_checks_wait_is_hidden_from_the_sync_debug_mode(gpu, monkeypatch):
    gpu.append([])
    modes = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: modes.append((mode, len(gpu))))
    assert conversions.is_trusted(CUDA, 90)
    assert modes == [(0, 1), (2, 0)]
