"""What the npu device needs of PyTorch's private interface. The bound on PyTorch's version protects it."""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_DLPACK_EXTENSION_DEVICE = 12

_C: Any = torch._C
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_ALIAS, _SET = torch.ops.aten.alias.default, torch.ops.aten.set_.source_Storage_storage_offset
_empty_on_host = _C._dynamo.guards._empty_strided_cpu
_pending = threading.local()
_lasting: set[str] = set()


def obstacle() -> str | None:
    """The reason why there can be no device of our own, or None if there can be one."""
    if _storage_fields() is None:
        return f"torch {torch.__version__} lays out a storage in a way that uncann does not know"
    if (name := _C._get_privateuse1_backend_name()) != "privateuseone":
        return f"PyTorch's one custom device is taken by {name!r}"
    return None


def is_lasting(namespace: str) -> bool:
    """Whether a namespace has a `lasting_library`, so that none of its operators is ever removed."""
    return namespace in _lasting


def lasting_library(namespace: str, kind: str) -> torch.library.Library:
    """A `Library` that is never destroyed.

    PyTorch would remove its kernels at exit, before the last `atexit` function and `__del__` that need them.
    """
    library = torch.library.Library(namespace, kind)
    _lasting.add(namespace)
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (watched := finalizer.peek()) and watched[0] is library:
            finalizer.detach()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def name_device(module: Any) -> None:
    """Name PrivateUse1 "npu", for a device whose guard and hooks come from C++."""
    torch.utils.rename_privateuse1_backend("npu")
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module("npu", module)
    _run_backward_here()


def register_device(module: Any) -> None:
    """Name PrivateUse1 "npu", with a guard and hooks in Python."""
    kind = _C._autograd.DeviceType.PrivateUse1
    is_initialized = ctypes.pythonapi.Py_IsInitialized

    class Guard(_C._acc.DeviceGuard):
        def type_(self) -> Any:
            # A destructor calls this while a hook's exception is pending, and would abort the process if it came out.
            # Any call into C brings it to light, and `_run_backward` raises it again.
            try:
                is_initialized()
            except BaseException as error:
                _pending.error = error.__cause__ if type(error) is SystemError and error.__cause__ else error
            return kind

    module._guard = Guard()  # C++ does not keep it alive
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", module, None, module._guard)
    _run_backward_here()


def _run_backward_here() -> None:
    run = functools.partial(_run_backward, torch.autograd._engine_run_backward)
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = run


def _run_backward(engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the backward pass on this thread: the engine has a queue for npu:0 alone."""
    _pending.error = None
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return engine(*args, **kwargs)
    except SystemError:  # the exception was taken from under the engine
        if _pending.error is None:
            raise
    error, _pending.error = _pending.error, None
    raise error


def storage_at(address: int, device: torch.device, nbytes: int) -> UntypedStorage:
    """A storage at an address. It does not own the memory."""
    return _C._construct_storage_from_data_pointer(address, device, nbytes)


def storage_of(pointer: int, *, release: bool = False) -> UntypedStorage | None:
    """The storage of a `c10::StorageImpl*`.

    With `release` it is a weak reference, which may be dead, and which this frees.
    """
    storage = UntypedStorage._new_with_weak_ptr(pointer)
    if release:
        UntypedStorage._free_weak_ref(pointer)
    return storage


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A context that turns off every mode and transform, so that calls see plain CPU tensors."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        yield


_StorageWords = ctypes.c_int64 * 10  # the start of a c10::StorageImpl


@functools.cache
def _storage_fields() -> tuple[int, int] | None:
    """Which words of a `StorageImpl` hold the address and the size, found by making a storage with known ones."""
    address, nbytes = 0x5EED_0000_1000, 0x5EED_0000_2000
    storage = storage_at(address, torch.device("cpu"), nbytes)
    words = list(_StorageWords.from_address(storage._cdata))
    return (words.index(address), words.index(nbytes)) if words.count(address) == words.count(nbytes) == 1 else None


def repoint(storage: UntypedStorage, address: int, nbytes: int) -> None:
    """Move a storage that `storage_at` made, and so every view of it. PyTorch has no call for this."""
    fields, words = _storage_fields(), _StorageWords.from_address(storage._cdata)
    assert fields is not None
    words[fields[0]], words[fields[1]] = address, nbytes


class _DLTensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


@functools.cache
def _template(dtype: torch.dtype, index: int, inference: bool) -> Tensor:
    """A tensor on `npu:index`. Only DLPack can make one for an index above 0."""
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)
    with torch.inference_mode(inference), _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        capsule = _C._to_dlpack(_C._dynamo.guards._empty_strided_cpu((16,), (1,), torch.uint8))
        header = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents
        header.device_type, header.device_id = _DLPACK_EXTENSION_DEVICE, index
        return torch.ops.aten.view.dtype.redispatch(_CPU, _C._from_dlpack(capsule), dtype)


def point_at(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    """Give `tensor` this storage and the layout of `like`, unseen by autograd."""
    return _SET._handle.redispatch_boxed(_CPU, tensor, storage, like.storage_offset(), like.shape, like.stride())


def tensor_on(storage: UntypedStorage, index: int | None, like: Tensor) -> Tensor:
    """A new tensor over `storage`, on `npu:index` or with None on the CPU, that is otherwise `like` the other."""
    if index is None:
        tensor = _empty_on_host((0,), (1,), like.dtype)
        if _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active() or _C._is_tracing():
            point_at(tensor, storage, like)
        else:  # at a third of the cost
            tensor.set_(storage, like.storage_offset(), like.shape, like.stride())
    else:
        template = _template(like.dtype, index, torch.is_inference_mode_enabled())
        tensor = point_at(_ALIAS._handle.redispatch_boxed(_CPU, template), storage, like)
    if like.is_conj():
        _C._set_conj(tensor, True)
    if like.is_neg():
        _C._set_neg(tensor, True)
    return tensor


def cpu_kernel(op: Any) -> Callable[..., Any]:
    """The CPU's kernel of an operator that touches no data, and so serves any device."""
    return functools.partial(op._handle.redispatch_boxed, _CPU)


def aten_operators(*keys: str) -> list[Any]:
    """The ATen operators that have a kernel for one of these dispatch keys."""
    names = {name for key in keys for name in _C._dispatch_get_registrations_for_dispatch_key(key)}
    parts = [name.removeprefix("aten::").partition(".") for name in sorted(names) if name.startswith("aten::")]
    return [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts]


def takes_numbers_as_tensors(op: Any) -> bool:
    return op.namespace == "aten" and _C._should_allow_numbers_as_tensors(op._opname)


def without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1))


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is neither a subclass nor one of `torch.func`'s wrappers, which have no memory of their own."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not _C._functorch.is_functorch_wrapped_tensor(tensor)


def is_dispatched(op: Any) -> bool:
    """Whether the dispatcher has an overload. Some are TorchScript's alone."""
    return _C._dispatch_has_kernel(op.name())


def hide_code_from_dynamo(code: CodeType) -> None:
    """Keep Dynamo out of a kernel.

    Where compiled code falls back to eager, Dynamo would go on to trace this kernel, and all that it calls.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def hide_from_dynamo(*modules: Any) -> None:
    """Apply `hide_code_from_dynamo` to the functions of these modules."""
    for module in modules:
        functions = [
            f for f in vars(module).values() if isinstance(f, FunctionType) and f.__module__ == module.__name__
        ]
        for code in (function.__code__ for function in functions):
            for own in (code, *(inner for inner in code.co_consts if isinstance(inner, CodeType))):
                hide_code_from_dynamo(own)


def replace_emptying_of_host_cache(function: Callable[[], None]) -> None:
    """Replace the function behind `empty_host_cache`, which would follow a null pointer.

    A program may have imported the public function before the device, so it is the private one that is replaced.
    """
    _C._accelerator_emptyHostCache = function


@contextlib.contextmanager
def as_in_a_kernel(grad_enabled: bool) -> Iterator[None]:
    """A context without autograd, autocast or modes, in which any tensor may be written.

    `grad_enabled` is the answer for kernels that ask whether gradients are on.
    """
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch(), _C._DisableAutocast():  # noqa: SIM117
        with _C._InferenceMode(True):  # which puts back whether gradients were on
            _C._set_grad_enabled(grad_enabled)
            yield


@functools.cache
def _no_symbols() -> Any:
    """An empty `ShapeEnv`, with which a fake kernel answers as it does for a compiler, and so as the real one would."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)


@contextlib.contextmanager
def faking() -> Iterator[Callable[[Tensor], Tensor]]:
    """A context in which operators only work out layouts, or raise. It gives a function that makes fake tensors."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    mode = FakeTensorMode(allow_fallback_kernels=False, shape_env=_no_symbols(), static_shapes=True)
    with _C.DisableTorchFunction(), torch.no_grad(), mode:
        yield mode.from_tensor


def is_traced(tensor: Tensor) -> bool:
    """Whether a tensor is one of Dynamo's or AOTAutograd's stand-ins."""
    return isinstance(tensor, torch._subclasses.FakeTensor | torch._subclasses.functional_tensor.FunctionalTensor)


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an operator as the parts that PyTorch's C++ makes of it."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decompose_when_traced(op: Any) -> None:
    """Keep the compiler on the parts that it has in Python, for symbolic sizes, though the npu has a kernel."""
    for key in (_C.DispatchKey.PrivateUse1, _C.DispatchKey.AutogradPrivateUse1):
        op.py_impl(key)(op.decompose)


def running_derivative() -> str | None:
    """The name of the node that this thread's backward pass is in."""
    return node.name() if (node := _C._current_autograd_node()) is not None else None
