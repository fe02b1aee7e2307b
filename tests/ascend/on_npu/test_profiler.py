"""`torch_npu.profiler`"""

import json

import pytest
import torch
import torch_npu
from torch_npu import profiler


def test_a_schedule_writes_the_traces_of_its_active_steps(tmp_path):
    x = torch.ones(4, 8).npu()
    config = profiler._ExperimentalConfig(
        profiler_level=profiler.ProfilerLevel.Level1,
        aic_metrics=profiler.AiCMetrics.PipeUtilization,
        export_type=profiler.ExportType.Text,
        data_simplification=False,
    )
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=2, repeat=1, skip_first=1),
        on_trace_ready=profiler.tensorboard_trace_handler(tmp_path / "traces", "rank0", analyse_flag=True),
        record_shapes=True,
        experimental_config=config,
    ) as profile:
        for _ in range(6):
            torch_npu.npu_rms_norm(x, x[0])
            profile.step()
    (trace,) = (tmp_path / "traces").glob("rank0.*.json")
    events = {event.get("name", ""): event for event in json.loads(trace.read_text())["traceEvents"]}
    assert {name for name in events if name.startswith("ProfilerStep")} == {"ProfilerStep#2", "ProfilerStep#3"}
    assert events["npu::npu_rms_norm"]["args"]["Input Dims"][:2] == [[4, 8], [8]]


def test_the_npu_alone_and_each_call_counts_once():
    x, profile = torch.ones(4, 4).npu(), profiler.profile(activities=[profiler.ProfilerActivity.NPU], with_flops=True)
    profile.start()
    x @ x
    profile.stop()
    assert [(event.count, event.flops) for event in profile.key_averages() if event.key == "aten::mm"] == [(1, 128)]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (profiler.profile, {"activities": ["npu"]}),
        (profiler.profile, {"experimental_config": {}}),
        (profiler.schedule, {"active": 0, "wait": 0}),
        (profiler._ExperimentalConfig, {"profiler_level": 1}),
    ],
)
def test_a_bad_argument_is_named(function, arguments):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(arguments))} must"):
        function(**arguments)
