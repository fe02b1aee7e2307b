"""The smaller parts of `torch_npu`."""

import importlib
import pickle

import pytest
import torch
import torch_npu


def test_typed_tensors():
    with torch.npu.device(1):
        x, sized = torch.npu.IntTensor([[1, 2]]), torch.npu.BFloat16Tensor(2, 3)
    assert (x.tolist(), x.dtype, str(x.device)) == ([[1, 2]], torch.int32, "npu:1")
    assert (sized.shape, sized.dtype, sized.device) == ((2, 3), torch.bfloat16, x.device)
    assert [isinstance(t, torch.npu.IntTensor) for t in (x, x.cpu(), sized, 1)] == [True, False, False, False]
    assert torch.ones(1).type(torch.npu.HalfTensor).type() == "torch.npu.HalfTensor"
    assert pickle.loads(pickle.dumps(torch.npu.FloatTensor)) is torch.npu.FloatTensor
    with pytest.raises(RuntimeError, match="device must be an npu"):
        torch.npu.FloatTensor(2, device="cpu")


@pytest.mark.parametrize(("chip", "facts"), [("Ascend950", (260, 32, 64)), ("Ascend910B", (223, 20, 40))])
def test_what_the_chip_says_of_itself(monkeypatch, chip, facts):
    monkeypatch.setenv("UNCANN_CHIP", chip)
    first, second = torch.npu.get_device_properties(device_name=0), torch.npu.get_device_properties(device="npu:1")
    assert (torch.npu.get_soc_version(), first.cube_core_num, first.vector_core_num) == facts
    assert str(first.uuid) == str(torch.npu.get_device_properties().uuid) != str(second.uuid)


def test_the_capability_comes_from_a_variable(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8.10")
    assert torch.npu.get_device_capability() == (8, 10)
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8")
    with pytest.warns(UserWarning, match="got '8'"):
        assert torch.npu.get_device_capability() is None


def test_the_state_of_autocast():
    with torch.npu.amp.autocast(dtype=torch.bfloat16):
        assert torch.npu.is_autocast_enabled() and torch.npu.get_autocast_dtype() == torch.bfloat16
        torch.npu.set_autocast_dtype(torch.float16)
        x = torch.ones(1, 1).npu()
        assert (x @ x).dtype == torch.float16
        torch.npu.set_autocast_enabled(False)
        assert (x @ x).dtype == torch.float32


def test_lazy_modules_and_storages_move():
    assert torch.nn.LazyLinear(2).npu()(torch.ones(3).npu()).shape == (2,)
    storage = torch.arange(3, dtype=torch.uint8).untyped_storage().npu(1)
    assert storage.is_npu and storage.device.index == 1 and storage.cpu().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "path",
    [
        "npu.memory.memory_stats",
        "npu.amp.autocast_mode.custom_fwd",
        "npu.amp.grad_scaler.GradScaler",
        "npu.streams.Stream",
        "npu.utils._erase_stream",
        "npu.utils.get_soc_version",
        "npu.utils.set_op_timeout_ms",
        "op_plugin.atb._atb_ops._register_atb_extensions",
        "optim.npu_fused_adamw.NpuFusedAdamW",
        "profiler.profiler.analyse",
        "utils.collect_env.get_cann_version",
    ],
)
def test_a_name_is_found_by_attribute_and_by_import(path):
    owner, _, name = f"torch_npu.{path}".rpartition(".")
    assert eval(f"torch_npu.{path}") is getattr(importlib.import_module(owner), name)


def test_what_cannot_work_refuses_when_it_is_called():
    memory = torch.npu.memory
    for function in (
        memory.NPUPluggableAllocator,
        memory._record_memory_history,
        torch_npu.profiler.dynamic_profile.step,
    ):
        with pytest.raises(NotImplementedError, match="uncann"):
            function()


def test_the_deterministic_level_sets_the_switch_of_pytorch(monkeypatch):
    # The real switch imports Inductor, which takes seconds.
    monkeypatch.setattr(torch, "use_deterministic_algorithms", torch._C._set_deterministic_algorithms)
    try:
        torch.npu.set_deterministic_level(1)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.npu.set_deterministic_level(0)
    for level, error in ((2, NotImplementedError), (3, NotImplementedError), (4, RuntimeError), (-1, RuntimeError)):
        with pytest.raises(error, match=f"level must be .* got {level}"):
            torch.npu.set_deterministic_level(level)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_plain_pickle_shares_a_tensor_while_it_lives():
    x = torch.arange(12.0).npu().view(3, 4)[1:, ::2]
    sent = pickle.dumps(torch.multiprocessing.reductions.reduce_tensor(x)[1])
    arguments, rebuild = list(pickle.loads(sent)), torch_npu.multiprocessing.reductions.rebuild_npu_tensor
    arguments[6] = 1
    assert str(rebuild(*arguments).neg_().device) == "npu:1"
    assert x.tolist() == rebuild(*arguments).tolist() == [[-4, -6], [-8, -10]]
    del x
    with pytest.raises(RuntimeError, match="must keep a tensor alive"):
        rebuild(*arguments)


def test_a_copy_to_the_host_that_does_not_wait_is_pinned():
    x = torch.ones(2).npu()
    assert [x.to("cpu", non_blocking=flag).is_pinned() for flag in (True, False, True)] == [True, False, True]
