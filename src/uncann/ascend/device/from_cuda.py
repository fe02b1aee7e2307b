"""`transfer_to_npu`: "cuda" becomes another name for the npu device."""

import functools
import sys
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from uncann.ascend.device import alias, amp, distributed, dynamo, host, properties, typed

_BEYOND_THE_BACKING = ("init", "device_count", "device_of", "is_bf16_supported", "_lazy_call", *properties.__all__)


def _is_fooled(caller: FrameType) -> bool:
    """Whether CUDA seems to be there, to this code.

    It does not to PyTorch itself, whose compiler would go on to probe a GPU, unless PyTorch asks for the code that it
    traces. Nor does it to Triton's drivers, of which Nvidia's would take the place of the npu's.
    """
    module = caller.f_globals.get("__name__", "")
    return not module.startswith(("torch.", "triton.backends.")) or module.startswith("torch._dynamo.variables.")


def _is_available() -> bool:
    return _is_fooled(sys._getframe(1))


def _is_initialized() -> bool:
    """Dynamo guards compiled code on this. A guard has no frame, so the caller is then one that never names it."""
    return _is_fooled(caller := sys._getframe(1)) or "is_initialized" not in caller.f_code.co_names


def _script_if_possible(script: Any) -> Any:
    """Wrap `torch.jit.script` to return code as it is if it would not work scripted. The vendor's always does so."""

    @functools.wraps(script)
    def call(obj: Any, optimize: Any = None, _frames_up: int = 0, *args: Any, **kwargs: Any) -> Any:
        try:
            scripted = script(obj, optimize, _frames_up + 1, *args, **kwargs)
        except (RuntimeError, OSError, torch.jit.frontend.FrontendError):
            return obj
        return obj if '"cuda' in str(getattr(scripted, "inlined_graph", "")) else scripted

    return call


def install() -> None:
    npu: Any = torch.npu  # type: ignore[attr-defined]
    kind = torch.device("npu").type
    rename = alias.Rename("cuda", kind)
    alias.everywhere(rename)

    for name in (*host.MEMBERS, *_BEYOND_THE_BACKING):
        ours = getattr(npu, name)
        renaming = alias.renaming_class if isinstance(ours, type) else alias.renaming
        for owner in (torch.cuda, torch.cuda.memory, torch.cuda.random):
            if hasattr(owner, theirs := name.replace("NPU", "CUDA")):
                setattr(owner, theirs, renaming(ours, rename))
    for name in (*typed.TYPES, *amp.STATE, "default_generators", "mstx"):
        if hasattr(npu, name):
            setattr(torch.cuda, name, getattr(npu, name))
    torch.cuda.DoubleTensor = npu.FloatTensor  # type: ignore[attr-defined]
    torch.cuda.memory._record_memory_history = npu.memory._record_memory_history
    torch.cuda.is_available, torch.cuda.is_initialized = _is_available, _is_initialized
    torch.version.cuda = None  # as in a build for CPUs; otherwise torchao asks for a compute capability as it loads
    for name in ("autocast", "GradScaler", "custom_fwd", "custom_bwd"):
        for owner in (torch.cuda.amp, torch.cuda.amp.autocast_mode, torch.cuda.amp.grad_scaler):
            if hasattr(owner, name):
                setattr(owner, name, getattr(npu.amp, name))
    is_enabled = torch.is_autocast_enabled  # which, like the next, means CUDA when it is given no device
    torch.is_autocast_enabled = lambda device_type=kind: is_enabled(device_type)
    torch.get_autocast_gpu_dtype = lambda: torch.get_autocast_dtype(kind)

    def to_npu(self: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.npu(rename(device), *args, **kwargs)

    torch.Tensor.cuda = torch.nn.Module.cuda = to_npu  # type: ignore[method-assign]
    torch.Tensor.is_cuda = torch.Tensor.is_npu  # type: ignore[attr-defined]
    dynamo.answer("is_cuda", kind)
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(to_npu)  # type: ignore[attr-defined]
    if kind == "npu":
        for storage in (torch.TypedStorage, torch.UntypedStorage):
            storage.is_cuda = storage.is_npu  # type: ignore[union-attr, method-assign]
    torch.get_device_module = alias.renaming(torch.get_device_module, rename)  # type: ignore[assignment]
    torch.jit.script = _script_if_possible(torch.jit.script)
    torch.Event = alias.renaming_class(torch.Event, rename)  # type: ignore[misc, assignment]

    distributed.rename_backends({"cuda": kind, "nccl": "hccl"})
    dist.is_nccl_available = dist.is_hccl_available  # type: ignore[attr-defined]
    dist.init_process_group = alias.renaming(dist.init_process_group, rename)
    DeviceMesh.__init__ = alias.renaming(DeviceMesh.__init__, rename)  # type: ignore[method-assign]
