"""Streams, events and `torch.accelerator`."""

import copy
import pickle
import threading
import time

import pytest
import torch


def test_streams_and_events():
    side, (start, end) = torch.npu.Stream(), (torch.npu.Event(enable_timing=True) for _ in range(2))
    with torch.npu.stream(side):
        assert torch.npu.current_stream() is side
        start.record()
        time.sleep(0.01)
        torch.ones(1).npu().record_stream(side)
        side.record_event(end).synchronize()
    assert torch.npu.current_stream() is torch.npu.default_stream() is not torch.npu.default_stream(1)
    assert start.elapsed_time(end) >= 10 and end.recorded_time() - start.recorded_time() >= 10_000
    with pytest.raises(RuntimeError, match="enable_timing"):
        side.record_event().elapsed_time(end)


def test_contexts_can_be_entered_again():
    side = torch.npu.Stream(1)
    for context in (torch.npu.device(1), torch.npu.stream(side), side, torch.accelerator.device_index(1)) * 2:
        with context, context:
            assert torch.npu.current_device() == 1
        assert torch.npu.current_device() == 0
    torch.npu.set_stream(None)
    assert torch.npu.current_stream(1) is torch.npu.default_stream(1)


def test_they_are_pytorchs_own():
    stream, event = torch.Stream("npu:1"), torch.Event("npu")
    assert isinstance(stream, torch._C.Stream) and isinstance(event, torch._C.Event)
    assert issubclass(torch.npu.Stream, torch.Stream) and issubclass(torch.npu.Event, torch.Event)
    assert stream.device == torch.device("npu:1") and event.device is None
    stream.wait_stream(torch.npu.current_stream())
    assert stream.record_event(event).query() and event.device == stream.device
    fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    again = [torch.Stream(**fields), torch.npu.Stream(**fields), torch.npu.ExternalStream(stream.npu_stream, 1)]
    assert {*again, copy.deepcopy(stream)} == {stream} and stream != torch.Stream("npu:1")
    assert torch.Stream("cpu").device.type == torch.Event("cpu").device.type == "cpu"
    assert pickle.loads(pickle.dumps(event)).device == stream.device


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch.npu.Stream(stream_id=1 << 40, device_type=20), "stream_id must be"),
        (lambda: torch.npu.Stream(device_type=1), "device_type must be"),
        (lambda: torch.Stream("npu:2"), "Invalid device"),
        (lambda: torch.npu.set_stream(torch.Stream("cpu")), "stream must be"),
        (lambda: torch.npu.ExternalStream(1 << 40).synchronize(), "ExternalStream"),
        (lambda: torch.npu.Event().ipc_handle(), "interprocess=True"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        call()


def test_every_function_of_the_accelerator_works():
    given = {name: (0,) for name in ("set_device_index", "set_device_idx", "device_index")}
    given["set_stream"] = (torch.npu.default_stream(),)
    for name in torch.accelerator.__all__:
        getattr(torch.accelerator, name)(*given.get(name, ()))
        assert getattr(torch.accelerator, name) is not getattr(torch.npu, name, None)
    x = torch.ones(1000, device="npu:1")
    assert torch.accelerator.memory.memory_allocated(1) == torch.npu.memory_allocated(1) >= x.nbytes


def test_an_external_event_holds_up_its_stream_and_those_behind_it():
    event, first, second, x = torch.npu.ExternalEvent(), torch.npu.Stream(), torch.npu.Stream(), torch.ones(2).npu()
    with first:
        event.wait()
        x.add_(1)
    done = first.record_event()
    with second:
        second.wait_event(done)
        y = x * 10
    assert x.tolist() == [1, 1] and not (done.query() or first.query() or second.query())
    threading.Timer(0.01, event.record).start()
    with second:
        assert y.tolist() == [20, 20]
    assert done.query() and first.query()


def test_a_wait_that_would_never_end_is_an_error(monkeypatch):
    monkeypatch.setattr("uncann.ascend.device.ordering._WAIT_SECONDS", 0)
    event, x = torch.npu.ExternalEvent(), torch.ones(1).npu()
    event.record()
    event.wait()
    assert x.item() == 1
    event.wait()
    try:
        for wait in (x.item, x.cpu, torch.npu.synchronize, torch.npu.current_stream().synchronize, event.synchronize):
            with pytest.raises(RuntimeError, match="would never return"):
                wait()
    finally:
        event.record(torch.npu.Stream())
    assert x.item() == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_dynamo_traces_streams():
    side = torch.npu.Stream()

    def function(x):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = x + 1
        torch.accelerator.current_stream().wait_event(side.record_event())
        with torch.Stream("npu"):
            return y * 2

    assert torch.compile(function, backend="eager")(torch.ones(2).npu()).tolist() == [4, 4]
    assert torch.npu.current_stream() == torch.npu.default_stream()
