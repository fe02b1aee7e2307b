"""Builds `torch.npu`, and the modules inside it."""

import operator
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from uncann.ascend import missing
from uncann.ascend.device import amp, generators, host, marks, options, properties, state, statistics, typed

PARTS: dict[str, Any] = {}
"""`torch.npu` and its modules by their names, once they are built."""

# The vendor's modules whose names are all in `torch.npu` too. A name that the backing lacks is left out.
_GROUPS = {
    "random": " ".join(generators.__all__),
    "npu_config": " ".join(options.__all__),
    "autocast_utils": " ".join(amp.STATE),
    "_backends": "get_soc_version",
    "streams": "Event ExternalEvent ExternalStream Stream SyncLaunchStream",
    "graphs": """NPUGraph graph graph_pool_handle graph_task_group_begin graph_task_group_end graph_task_update_begin
        graph_task_update_end is_current_stream_capturing make_graphed_callables""",
}
_IN_UTILS = """StreamContext current_device current_stream default_stream device device_of get_soc_version ipc_collect
    is_bf16_supported set_device set_op_timeout_ms set_stream stream synchronize"""


class NPUPluggableAllocator:
    """A class that cannot be constructed here. Programs name it in annotations."""

    __init__ = missing.unimplemented("torch.npu.NPUPluggableAllocator", "the npu's memory is the host's")


def _record_memory_history(enabled: Any = "all", *args: Any, **kwargs: Any) -> None:
    if enabled:
        raise NotImplementedError(f"enabled must be None, as uncann keeps no history of allocations, got {enabled!r}")


def set_deterministic_level(level: int) -> None:
    """Set level 0 or 1, which is PyTorch's own switch.

    Levels 2 and 3 also fix the order of sums, wherever a row lies in its batch, and are refused.
    """
    if operator.index(level) not in range(4):
        raise RuntimeError(f"level must be 0, 1, 2 or 3, got {level}")
    if level > 1:
        reason = "uncann does not promise a row the same result in every place and every batch"
        raise NotImplementedError(f"level must be 0 or 1, as {reason}, got {level}")
    if bool(level) != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(bool(level))


def set_op_timeout_ms(timeout: int) -> None:
    """Do nothing: an operator takes longer here than on the chip, so none is stopped."""


def _erase_stream(tensor: torch.Tensor, stream: Any) -> None:
    """Do nothing: this undoes `record_stream`, which changes nothing here."""


def _lazy_call(cb: Callable[[], Any]) -> None:
    """Call `cb` at once, since the device needs no starting."""
    cb()


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    if isinstance(device, int):
        return device
    if device is not None and allow_cpu and torch.device(device).type == "cpu":
        return -1
    if not optional and (device is None or torch.device(device).index is None):
        raise ValueError(f"device must have an index, got {device}")
    return state.index_of(device)


def _module(name: str, members: Mapping[str, Any]) -> Any:
    module = PARTS[name] = ModuleType(name)
    vars(module).update(members, __getattr__=missing.attribute_hook(name), __path__=[])
    module.__spec__ = ModuleSpec(name, None, is_package=True)  # `importlib.util.find_spec` raises without one
    return module


def _picked(source: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: source[name] for name in names if name in source}


def _amp() -> Any:
    casting = {"autocast": amp.autocast} | {name: amp.decorator(name) for name in ("custom_fwd", "custom_bwd")}
    scaling = {"GradScaler": amp.GradScaler}
    parts: dict[str, Mapping[str, Any]] = {
        "autocast_mode": casting,
        "grad_scaler": scaling | {"OptState": torch.amp.grad_scaler.OptState},
        "common": {"amp_definitely_not_available": lambda: not state.device_count()},
    }
    modules = {name: _module(f"torch.npu.amp.{name}", members) for name, members in parts.items()}
    return _module("torch.npu.amp", casting | scaling | modules)


def _init() -> None:
    state.initialize()
    state.start()


def build(backing: str, count: int) -> Any:
    state.count, state.ids = count, list(range(count))
    members = host.MEMBERS | host.ONLY_EMULATED | typed.TYPES
    if backing == "cuda":
        theirs = {name: name.replace("NPU", "CUDA") for name in members}
        members = {name: getattr(torch.cuda, theirs[name]) for name in members if hasattr(torch.cuda, theirs[name])}

    device: Any = members["device"]

    class device_of(device):
        def __init__(self, obj: Any) -> None:
            super().__init__(obj.device if obj.is_npu else -1)

    members |= _picked(vars(options), options.__all__) | _picked(vars(properties), properties.__all__)
    members |= _picked(vars(amp), amp.STATE) | {
        "is_available": lambda: state.device_count() > 0,
        "is_initialized": torch.cuda.is_initialized if backing == "cuda" else state.is_used,
        "_initialized": True,  # or `torch.utils.checkpoint` would not save the generators
        "init": _init,
        "_lazy_call": _lazy_call,
        "_get_device_index": _get_device_index,
        "device_count": state.device_count,
        "device_of": device_of,
        "is_bf16_supported": lambda including_emulation=False: True,
        "NPUPluggableAllocator": NPUPluggableAllocator,
        "set_deterministic_level": set_deterministic_level,
        "set_op_timeout_ms": set_op_timeout_ms,
    }
    memory = _picked(members, [*statistics.__all__, "NPUPluggableAllocator"])
    utils = _picked(members, [*_IN_UTILS.split(), "_get_device_index"]) | {
        "get_cann_version": properties.get_cann_version,
        "_is_gte_cann_version": properties._is_gte_cann_version,
        "_erase_stream": _erase_stream,
        "is_support_inf_nan": lambda: True,
        "npu_check_overflow": amp.npu_check_overflow,
    }
    parts = {name: _picked(members, names.split()) for name, names in _GROUPS.items()}
    parts |= {"memory": memory | {"_record_memory_history": _record_memory_history}, "utils": utils}
    parts["mstx"] = {"mstx": marks.mstx, "annotate": marks.annotate}
    modules = {name: _module(f"torch.npu.{name}", part) for name, part in parts.items()}
    return _module("torch.npu", members | modules | {"amp": _amp(), "mstx": marks.mstx})  # the class hides its module
