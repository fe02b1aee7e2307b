"""Planned launches, and the table of winners that they read."""

import json
import re

import pytest
import torch

import uncann
from tests.support import run_python
from uncann.runtime import staging
from uncann.runtime.gpu import settings
from uncann.runtime.gpu.launch import Streaming, Tiling
from uncann.runtime.gpu.schedule import Schedule

H100 = settings.Gpu("H100", 90, 132)
EXAMPLE = settings.Settings("example", Streaming(1024), Streaming(2048, warps=8))

# Triton's own launcher and compiler, over a driver that only notes what it is handed.
DIRECT = """
import torch, triton, uncann
from types import SimpleNamespace
from triton.backends.compiler import GPUTarget
from uncann.bench.compare import leaves
from uncann.runtime import call

launches, stream, through_triton = [], [7], []
utils = SimpleNamespace(
    load_binary=lambda name, code, *_: (None, hash(code), 32, 0, 1024),
    get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
)
triton.runtime.driver.set_active(SimpleNamespace(
    utils=utils,
    get_current_device=int,
    get_current_stream=lambda device: stream[0],
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    launcher_cls=lambda *_: lambda *args: launches.append(args[:6] + args[9:]),  # without the profiler's three
))
call.choose_backend = lambda *_: "triton"
run = triton.JITFunction.run
triton.JITFunction.run = lambda *args, **kwargs: (through_triton.append(len(launches)), run(*args, **kwargs))[1]

def addresses(launch):
    return [leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(launch)]

memory = torch.empty(3 * 4096, dtype=torch.bfloat16)
at = lambda start: memory[start : start + 1024].view(2, 512)
out = uncann.MXTensor(torch.empty(2, 512, dtype=torch.float8_e4m3fn), torch.empty(2, 16, dtype=torch.uint8), "e4m3")
for start in (1, 0, 0, 4096, 1):
    uncann.swiglu_mx_quant(at(start), at(8192), out=out)
odd, first, again, moved, odd_again = map(addresses, launches)
assert through_triton == [0, 1, 4] and again == first and odd_again == odd
assert moved == [at(4096).data_ptr() if value == memory.data_ptr() else value for value in first] != first
assert odd[4] != first[4], "pointers that are not aligned get other code"
stream[0] = 8
uncann.swiglu_mx_quant(at(0), at(8192), out=out)
assert launches[-1][3] == 8
"""


@pytest.mark.slow
@pytest.mark.ci
def test_a_direct_launch_hands_the_driver_what_tritons_launcher_does():
    run_python(DIRECT, TRITON_INTERPRET="0")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py has the real driver")
def test_tritons_c_launchers_take_every_kernels_arguments_either_way():
    assert "parameters agree" in run_python("from tests.gpu import launchers; launchers.main()", TRITON_INTERPRET="0")


@pytest.mark.triton
@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_a_layout_is_planned_once(kernels):
    asked, x = [], torch.ones(2, 32)
    with settings.forced(lambda found, shape_class: asked.append(shape_class) or found.candidates[0]):
        for tensor in (x, -x, x[:1]):
            uncann.swiglu_mx_quant(tensor, tensor)
    assert len(asked) == 2


def test_operands_are_checked_by_name_while_planning():
    def kernel():
        pass

    kernel.arg_names = ["x", "rows", "ROWS"]
    schedule = Schedule(real := torch.ones(2, 32, device="cuda" if torch.cuda.is_available() else "cpu"))
    (x,) = schedule.reads(staging.rows(real))
    with pytest.raises(TypeError, match="kernel lacks or does not take rows, width"):
        schedule.launch(kernel, 1, Tiling(1, 32, 1), x=x, width=32)
    with pytest.raises(TypeError, match="must come from the schedule"):
        schedule.launch(kernel, 1, Tiling(1, 32, 1), x=(x[1:], 32), rows=1)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("UNCANN_GPU_WINNERS", str(path := tmp_path / "winners.json"))
    return path


def test_a_winner_holds_for_its_gpu_and_class_while_it_is_a_candidate(table):
    many, few = settings.shape_class(2048, 7168, torch.bfloat16), settings.shape_class(1, 7168, torch.bfloat16)
    assert many == "bfloat16 many x 8192"
    winners = {many: {"elements": 2048, "warps": 8}, few: {"elements": 3, "warps": 8}}
    table.write_text(json.dumps({"H100": {"example": winners}}), encoding="utf-8")
    assert EXAMPLE.choose(H100, many) == Streaming(2048, 8)
    for gpu, shape_class in ((H100, few), (H100, "other"), (H100._replace(name="A100"), many)):
        assert EXAMPLE.choose(gpu, shape_class) == Streaming(1024)


@pytest.mark.parametrize("content", [None, b"", b'{"H100": {', b"\xff", b"[]", b'{"a": {"b": {"c": {"warps": "4"}}}}'])
def test_a_damaged_table_is_named(table, content):
    if content is not None:
        table.write_bytes(content)
    with pytest.raises(ValueError, match=f"^{re.escape(str(table))} must be a table of launch settings[^\n]*$"):
        EXAMPLE.choose(H100, "few x 32")


def test_the_packaged_table_is_sound():
    assert "interpreter" not in settings.read_winners(settings.PACKAGED_WINNERS)
