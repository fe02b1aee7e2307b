"""Devices, contexts, streams, events, copies and the helpers for element types, without the npu device."""

import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.ascend.aclnn.calls import OnDevice
from tests.ascend.aclnn.refusals import refused
from uncann.ascend import aclnn
from uncann.ascend.aclnn import enums
from uncann.ascend.aclnn.entries import call_from_c
from uncann.ascend.status import Status

TIME_LINE = 8


@pytest.fixture
def no_device(monkeypatch):
    monkeypatch.delenv("UNCANN_DEVICES", raising=False)
    assert aclnn.aclInit() == aclnn.aclFinalize() == 0
    yield
    assert aclnn.aclInit() == aclnn.aclFinalize() == 0


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_there_are_eight_devices_unless_a_count_is_set(no_device, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert aclnn.aclrtGetDeviceCount() == (8, 0) and aclnn.aclrtSetDevice(7) == 0 and aclnn.aclrtGetDevice() == (7, 0)
    monkeypatch.setenv("UNCANN_DEVICES", "3")
    assert aclnn.aclrtGetDeviceCount() == (3, 0)
    refused(aclnn.aclrtSetDevice(3), 107001, "deviceId must be from 0 to 2")
    refused(aclnn.aclrtSetDevice(-1), 107001, "deviceId must be from 0 to 2")
    refused(aclnn.aclrtCreateContext(3)[1], 107001, "deviceId must be from 0 to 2")
    monkeypatch.setenv("UNCANN_DEVICES", "many")
    refused(aclnn.aclrtGetDeviceCount()[1], 100000, "UNCANN_DEVICES must be a whole number")


def test_each_thread_has_its_own_context(no_device):
    refused(aclnn.aclrtGetCurrentContext()[1], 107002, "aclrtSetDevice must come first")
    (first, _), (second, _) = aclnn.aclrtCreateContext(1), aclnn.aclrtCreateContext(2)
    assert aclnn.aclrtGetCurrentContext() == (second, 0) and aclnn.aclrtMalloc(8, 0)[1] == 0
    assert in_a_thread(aclnn.aclrtGetDevice)[1] == in_a_thread(aclnn.aclrtCreateStream)[1] == 107002
    assert in_a_thread(lambda: (aclnn.aclrtSetCurrentContext(first), aclnn.aclrtGetDevice())) == (0, (1, 0))
    assert aclnn.aclrtDestroyContext(first) == 0 and aclnn.aclrtGetDevice() == (2, 0)
    assert in_a_thread(aclnn.aclrtDestroyContext, second) == 0
    refused(aclnn.aclrtGetDevice()[1], 107002, "it has no context")
    refused(aclnn.aclrtDestroyContext(second), 107002, "context must be a context")
    refused(aclnn.aclrtSetCurrentContext(second), 107000, "has been destroyed")
    refused(aclnn.aclrtSetCurrentContext(None), 100000, "context must be a context, got a null pointer")


def test_a_device_that_one_thread_sets_serves_the_others(no_device):
    assert in_a_thread(aclnn.aclrtSetDevice, 5) == 0
    assert aclnn.aclrtMalloc(8, 0)[1] == aclnn.aclrtCreateStream()[1] == aclnn.aclrtSynchronizeDevice() == 0


def test_a_default_context_ends_with_its_last_user(no_device):
    assert aclnn.aclrtSetDevice(4) == 0
    context, _ = aclnn.aclrtGetCurrentContext()
    assert in_a_thread(lambda: (aclnn.aclrtSetDevice(4), aclnn.aclrtGetCurrentContext())) == (0, (context, 0))
    refused(aclnn.aclrtDestroyContext(context), 107002, "context must come from aclrtCreateContext")
    assert aclnn.aclrtResetDevice(4) == 0 and aclnn.aclrtGetDevice() == (4, 0)
    assert aclnn.aclrtSetDevice(4) == aclnn.aclrtResetDeviceForce(4) == 0
    refused(aclnn.aclrtMalloc(8, 0)[1], 107002, "aclrtSetDevice must come first")
    assert aclnn.aclrtSetDevice(4) == aclnn.aclrtResetDevice(4) == aclnn.aclrtResetDevice(4) == 0
    refused(aclnn.aclrtCreateEvent()[1], 107002, "aclrtSetDevice must come first")


def test_a_context_can_be_destroyed_after_the_end(no_device):
    assert aclnn.aclInit() == 0
    context, _ = aclnn.aclrtCreateContext(0)
    assert aclnn.aclFinalize() == 0 and aclnn.aclrtGetDevice()[1] == 107002 and aclnn.aclrtDestroyContext(context) == 0


@pytest.mark.slow
def test_the_runtime_does_not_create_the_npu_device():
    program = "import torch; from uncann.ascend import aclnn; print(aclnn.aclrtSetDevice(0), hasattr(torch, 'npu'))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0 False\n"


def test_streams():
    (stream, _), (event, _) = aclnn.aclrtCreateStreamWithConfig(99, 3), aclnn.aclrtCreateEvent()
    assert aclnn.aclrtSynchronizeStreamWithTimeout(stream, -1) == aclnn.aclrtSynchronizeDeviceWithTimeout(5) == 0
    assert aclnn.aclrtStreamQuery(stream) == aclnn.aclrtStreamQuery(None) == (0, 0)
    assert aclnn.aclrtStreamWaitEvent(stream, event) == aclnn.aclrtStreamWaitEventWithTimeout(None, event, 0) == 0
    refused(aclnn.aclrtSynchronizeStreamWithTimeout(stream, -2), 107000, "timeout must be -1 or more")
    refused(aclnn.aclrtStreamWaitEventWithTimeout(stream, event, -1), 107000, "timeout must be 0 or more")
    refused(aclnn.aclrtStreamWaitEvent(stream, None), 100000, "event must be an event, got a null pointer")
    refused(aclnn.aclrtStreamWaitEvent(event, event), 107000, "stream must be a stream")
    assert aclnn.aclrtDestroyStreamForce(stream) == 0
    refused(aclnn.aclrtStreamQuery(stream)[1], 107000, "has been destroyed")
    refused(aclnn.aclrtRecordEvent(event, stream), 107000, "has been destroyed")
    assert aclnn.aclrtQueryEventStatus(event) == (0, 0)


def test_events_keep_the_time_of_their_recording():
    (start, _), (end, _) = aclnn.aclrtCreateEvent(), aclnn.aclrtCreateEventExWithFlag(TIME_LINE)
    assert [aclnn.aclrtQueryEventStatus(event)[0] for event in (start, end)] == [0, 1]
    before = time.perf_counter()
    assert aclnn.aclrtRecordEvent(start, None) == 0 and aclnn.aclrtQueryEventStatus(start) == (1, 0)
    refused(aclnn.aclrtEventElapsedTime(start, end)[1], 507000, "endEvent must have been recorded")
    time.sleep(0.002)
    assert aclnn.aclrtRecordEvent(end, None) == aclnn.aclrtSynchronizeEvent(end) == 0
    assert 2 <= aclnn.aclrtEventElapsedTime(start, end)[0] <= 1e3 * (time.perf_counter() - before)
    assert aclnn.aclrtResetEvent(start, None) == 0 and aclnn.aclrtQueryEventStatus(start) == (0, 0)
    assert aclnn.aclrtQueryEventWaitStatus(start) == (0, 0) and aclnn.aclrtDestroyEvent(start) == 0
    refused(aclnn.aclrtSynchronizeEventWithTimeout(start, 1), 107000, "event must be an event")


def test_an_events_flags():
    untimed, _ = aclnn.aclrtCreateEventWithFlag(32)
    assert aclnn.aclrtRecordEvent(untimed, None) == 0
    refused(aclnn.aclrtEventElapsedTime(untimed, untimed)[1], 107006, "startEvent must have been created with")
    for flag in (0, 32 | TIME_LINE, 64):
        refused(aclnn.aclrtCreateEventWithFlag(flag)[1], 107000, "flag must be from 1 to 15")
    refused(aclnn.aclrtCreateEventExWithFlag(32)[1], 107000, "flag must be from 1 to 15")
    refused(aclnn.aclrtCreateEventExWithFlag(64)[1], 207000, "flag must not be ACL_EVENT_IPC")


def test_asynchronous_copies():
    device, host, (stream, _) = OnDevice(torch.zeros(2)), torch.ones(2), aclnn.aclrtCreateStream()
    assert aclnn.aclrtMemcpyAsync(device.address, 8, host.data_ptr(), 8, 5, stream) == 0
    assert aclnn.aclrtMemsetAsync(device.address, 8, 0, 4, stream) == aclnn.aclrtDestroyStream(stream) == 0
    refused(aclnn.aclrtMemcpyAsync(device.address, 8, host.data_ptr(), 8, 1, stream), 107000, "stream must be")
    refused(aclnn.aclrtMemsetAsync(device.address, 8, 1, 8, stream), 107000, "stream must be")
    assert device.read().tolist() == [0, 1] and aclnn.aclrtMemcpyAsync(None, 0, None, 0, 1, None) == 0


@pytest.mark.parametrize("policy", [3, 7, 0x1000 | 2])
def test_allocations_count_against_the_free_memory(policy):
    free, total, _ = aclnn.aclrtGetMemInfo(1)
    assert aclnn.aclrtMalloc(1000, policy)[1] == aclnn.aclrtMallocAlign32(24, policy)[1] == 0
    assert aclnn.aclrtMallocHost(8)[1] == 0 and aclnn.aclrtGetMemInfo(0) == (free - 1024, total, 0)
    refused(aclnn.aclrtGetMemInfo(18)[2], 107016, "attr must be an aclrtMemAttr")


def test_float16_is_ieees_but_for_infinities_and_nan():
    finite = np.arange(0, 0x7C00, 7, dtype=np.uint16)
    values = finite.view(np.float16).astype(np.float32)
    assert list(map(aclnn.aclFloat16ToFloat, finite)) == values.tolist()
    ties = (values + (finite + 1).view(np.float16)) / 2
    for near in (ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf)):
        assert list(map(aclnn.aclFloatToFloat16, near[:-1])) == near[:-1].astype(np.float16).view(np.uint16).tolist()
    assert [aclnn.aclFloatToFloat16(value) for value in (65520, math.nan, 1e300, -math.inf)] == [0x7BFF] * 3 + [0xFBFF]
    assert aclnn.aclFloat16ToFloat(0xFC00) == -65536 and aclnn.aclFloatToFloat16(-0.0) == 0x8000
    assert aclnn.aclFloatToFloat16(1 + 2**-11 + 2**-40) == 0x3C00  # as a float32, it is a tie
    refused(aclnn.aclFloat16ToFloat(1 << 16), 0, "value must be 16 bits")


def test_the_sizes_of_types():
    sizes = {"FLOAT": 4, "BF16": 2, "INT4": 1, "HIFLOAT8": 1, "COMPLEX32": 4, "COMPLEX128": 16, "STRING": 0}
    sizes |= {"FLOAT4_E2M1": 8, "FLOAT6_E3M2": 8, "DT_UNDEFINED": 0}
    assert {name: aclnn.aclDataTypeSize(enums.ENUMS["aclDataType"][f"ACL_{name}"]) for name in sizes} == sizes


def test_the_headers_define_every_status():
    assert {status.name: status.value for status in Status}.items() <= enums.ERROR_CODES.items()


def test_the_library_of_an_earlier_sdk_still_gets_text():
    assert call_from_c("aclGetRecentErrMsg") == b""
