"""`torch_npu.profiler`"""

import json

import pytest
import torch
import torch_npu
from torch_npu import profiler


def test_a_schedule_writes_the_traces_of_its_active_steps(tmp_path):
    x = torch.ones(4, 8).npu()
    with pytest.warns(UserWarning, match="ignores profiler_level, aic_metrics, export_type:"):
        config = profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1,
            aic_metrics=profiler.AiCMetrics.PipeUtilization,
            export_type=profiler.ExportType.Text,
            l2_cache=False,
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


@pytest.mark.slow
def test_stacks_memory_and_the_trace_have_each_call_once(tmp_path):
    x = torch.ones(4, 4).npu()
    with profiler.profile(with_stack=True, profile_memory=True, record_shapes=True) as profile:
        kept = x @ x
    assert [(e.count, e.cpu_memory_usage) for e in profile.key_averages() if e.key == "aten::mm"] == [(1, kept.nbytes)]
    profile.export_stacks(str(tmp_path / "stacks"))
    assert "test_stacks_memory" in (tmp_path / "stacks").read_text()
    profile.export_chrome_trace(str(tmp_path / "trace"))
    assert [e.get("name") for e in json.loads((tmp_path / "trace").read_text())["traceEvents"]].count("aten::mm") == 1


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (profiler.profile, {"activities": ["npu"]}),
        (profiler.profile, {"experimental_config": {}}),
        (profiler.schedule, {"active": 0, "wait": 0}),
        (profiler._ExperimentalConfig, {"profiler_level": 1}),
        (profiler._ExperimentalConfig, {"export_type": ["csv"]}),
        (profiler.tensorboard_trace_handler, {"dir_name": 3}),
    ],
)
def test_a_bad_argument_is_named(function, arguments):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(arguments))} must"):
        function(**arguments)
