"""What PyTorch would ask a device's allocator for, and Python cannot give it: npu storages, and pinned memory."""

import functools
import warnings
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from uncann.ascend.device import capture, memory, native, state, steps

_Base: Any = torch._C.StorageBase
_share_on_host, _deep_copy_of = UntypedStorage.share_memory_, UntypedStorage.__deepcopy__
_metadata_of, _set_metadata = torch._utils.get_tensor_metadata, torch._utils.set_tensor_metadata
_FORMAT_KEY = "npu_format_/"


def _on_host(storage: Any) -> Any:
    plain = getattr(storage, "_untyped_storage", storage)
    return memory.host_storage(plain) if isinstance(plain, UntypedStorage) and plain.device.type == "npu" else storage


def _format_of(storage: UntypedStorage) -> str | None:
    """The name of the format that `npu_format_cast` left on a storage."""
    return getattr(_on_host(storage), "_acl_format", None)


def _set_format(storage: UntypedStorage, name: str | None) -> UntypedStorage:
    if name is not None:
        _on_host(storage)._acl_format = name
    return storage


def _deep_copy(storage: UntypedStorage, memo: dict[Any, Any]) -> UntypedStorage:
    return _set_format(_deep_copy_of(storage, memo), _format_of(storage))


def _saved_metadata(tensor: Tensor) -> dict[str, bool]:
    """What `torch.save` keeps beside a tensor. PyTorch alone ignores the format's key as it loads."""
    name = _format_of(tensor.untyped_storage()) if tensor.device.type == "npu" else None
    return _metadata_of(tensor) | ({} if name is None else {f"{_FORMAT_KEY}{name}": True})


def _load_metadata(tensor: Tensor, metadata: dict[str, bool]) -> None:
    _set_metadata(tensor, metadata)
    for key in metadata:
        if key.startswith(_FORMAT_KEY) and tensor.device.type == "npu":
            _set_format(tensor.untyped_storage(), key.removeprefix(_FORMAT_KEY))


def _new(cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "npu":
        return _Base.__new__(cls, *args, **kwargs)
    return memory.label(_Base.__new__(UntypedStorage, *args), state.device_of(torch.device(device)))


def _copy(storage: UntypedStorage, source: Any, *args: Any, **kwargs: Any) -> UntypedStorage:
    target, origin = _on_host(storage), _on_host(source)
    if (target is not storage or origin is not source) and (recorder := capture.recorder()):
        if target is not storage:
            ends = [torch.empty(0, dtype=torch.uint8, device="cpu").set_(each.untyped()) for each in (target, origin)]
            recorder.add(steps.Step("a storage's copy_", Tensor.copy_, ends, {}))
            return storage
        recorder.wait("a storage's copy to the CPU")
    _Base.copy_(target, origin, *args, **kwargs)
    return storage


def _empty_like(storage: UntypedStorage) -> UntypedStorage:
    return UntypedStorage(device=storage.device) if storage.device.type == "npu" else _Base.new(storage)


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    if storage.device.type != "npu":
        return _Base.resize_(storage, size)
    memory.resize(storage, size)
    return storage


def _write_file(storage: UntypedStorage, *args: Any) -> None:
    _Base._write_file(_on_host(storage), *args)


def _share(storage: UntypedStorage) -> UntypedStorage:
    """`share_memory_`, for an npu storage too. PyTorch takes a device's memory to be shared already."""
    if storage.device.type != "npu":
        return _share_on_host(storage)
    name = _format_of(storage)
    memory.share(storage)
    return _set_format(storage, name)


def _send(storage: UntypedStorage) -> tuple[Any, ...]:
    """Pickle a storage for another process, which gets the same memory."""
    if storage.device.type != "npu":
        return reduce_storage(storage)
    return memory.receive, (memory.share(storage), storage.device)


def pinned(tensor: Tensor) -> Tensor:
    """Mark a tensor's storage as pinned. Nothing needs pinning here, so the mark is all."""
    tensor.untyped_storage()._pinned = True  # type: ignore[attr-defined]
    return tensor


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    storage = tensor.untyped_storage()
    return hasattr(storage, "_pinned") or bool(native.library and native.library.is_pinned(storage._cdata))


def _allocate(kernel: Any, keys: Any, *args: Any, pin_memory: bool | None = None, **kwargs: Any) -> Tensor:
    if pin_memory and (kwargs.get("device") or torch.device("cpu")).type == "cpu":
        return pinned(kernel.call_boxed(keys, *args, **kwargs))
    return kernel.call_boxed(keys, *args, pin_memory=pin_memory, **kwargs)


def register(library: torch.library.Library) -> None:
    methods: dict[str, Any] = {"copy_": _copy, "new": _empty_like, "resize_": _resize, "_write_file": _write_file}
    methods |= {"share_memory_": _share, "__deepcopy__": _deep_copy, "__new__": staticmethod(_new)}
    for name, method in methods.items():
        setattr(UntypedStorage, name, method)
    ForkingPickler.register(UntypedStorage, _send)
    torch._utils.get_tensor_metadata, torch._utils.set_tensor_metadata = _saved_metadata, _load_metadata

    library.impl("_pin_memory", lambda tensor, device=None: pinned(tensor.clone()), "CPU")
    library.impl("is_pinned", _is_pinned, "CPU")
    if native.library:  # which has an allocator for it
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
            kernel = functools.partial(_allocate, torch.library.get_kernel(op, "BackendSelect"))
            library.impl(op, kernel, "BackendSelect", with_keyset=True)
