"""The three calls, and their operators in `torch.ops.uncann`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from uncann.obfuscation import limits
from uncann.obfuscation.client import connection
from uncann.obfuscation.limits import ArgumentError, Settings
from uncann.runtime.operator import _PLAIN_TENSORS, _observed

DATA_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 27, torch.int8: 2}
"""With the vendor's codes."""
RELEASES = (3, 16)
"""The values of `cmd` that close: the first in the vendor's PyTorch docs, and the second in its C docs."""

_DATA_TYPE_NAMES = "float32, float16, bfloat16 or int8"
_INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64}
_VENDOR_NAMES = {"model_key": "model_obf_seed_id", "data_key": "data_obf_seed_id", "threads": "thread_num"}

SCHEMAS = {
    "obfuscation_initialize": "(int hidden_size, int tp_rank, int cmd, *, int? data_type=None, "
    "int? model_obf_seed_id=0, int? data_obf_seed_id=0, int? thread_num=4, float? obf_coefficient=1.0) -> Tensor",
    "obfuscation_calculate": "(Tensor fd, Tensor x, Tensor param, *, float? obf_coefficient=1.0) -> Tensor",
    "obfuscation_finalize": "(Tensor fd_to_close) -> Tensor",
}


def _coefficient(value: Any) -> float:
    return 1.0 if value is None else limits.share("obf_coefficient", value)


def _described(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def check_fd(name: str, fd: Any) -> None:
    if not (_is_dense(fd) and fd.dtype == torch.int32 and fd.shape == (1,)):
        expected = "what obfuscation_initialize returned, an int32 tensor of shape (1,)"
        raise ArgumentError(f"{name} must be {expected}, got {_described(fd)}")


def check_x(x: Any) -> None:
    if not _is_dense(x):
        got = type(x).__name__ if not isinstance(x, Tensor) else "a nested one" if x.is_nested else x.layout
        raise ArgumentError(f"x must be a dense tensor, got {got}")
    if x.dtype not in DATA_TYPES or not x.ndim:
        raise ArgumentError(f"x must be {_DATA_TYPE_NAMES}, of rank 1 or more, got {_described(x)}")


def check_operands(fd: Any, x: Any, param: Any, obf_coefficient: Any = None) -> float:
    """All that needs no connection. Returns the coefficient."""
    check_fd("fd", fd)
    check_x(x)
    if not (_is_dense(param) and param.dtype in _INTEGERS and param.numel()):
        raise ArgumentError(f"param must be an integer tensor with at least one element, got {_described(param)}")
    return _coefficient(obf_coefficient)


def check_opening(
    hidden_size: Any,
    tp_rank: Any,
    cmd: Any,
    *,
    data_type: Any = None,
    model_obf_seed_id: Any = None,
    data_obf_seed_id: Any = None,
    thread_num: Any = None,
    obf_coefficient: Any = None,
) -> Settings | None:
    """None if `cmd` closes."""
    if isinstance(cmd, bool | float | Tensor) or cmd not in (1, 2, *RELEASES):
        raise ArgumentError(f"cmd must be 1 or 2 to open, or 3 or 16 to close, got {cmd!r}")
    if cmd in RELEASES:
        return None
    choices = DATA_TYPES if isinstance(data_type, torch.dtype) else DATA_TYPES.values()
    if isinstance(data_type, bool | float | Tensor) or data_type not in choices:
        raise ArgumentError(f"data_type must be {_DATA_TYPE_NAMES}, or their codes 0, 1, 27, 2, got {data_type!r}")
    _coefficient(obf_coefficient)
    optional = [0 if value is None else value for value in (model_obf_seed_id, data_obf_seed_id, thread_num)]
    return Settings(hidden_size, tp_rank, cmd, *optional).checked(**_VENDOR_NAMES)


def _check_memory(name: str, tensor: Tensor) -> None:
    """A tensor can outlive its memory, and PyTorch would read it regardless."""
    if tensor.is_meta:
        raise ArgumentError(f"{name} must hold data, got a meta tensor")
    if tensor.numel():
        last = tensor.storage_offset() + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        if (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
            raise ArgumentError(f"{name} must lie within its storage, which was freed or shrunk")


def _first(name: str, tensor: Tensor) -> Any:
    _check_memory(name, tensor)
    return (tensor if tensor.numel() == 1 else tensor[(0,) * tensor.ndim]).item()


def as_fd(number: int) -> Tensor:
    return torch.full((1,), number, dtype=torch.int32, device="cpu")


def permute(line: connection.Connection, x: Tensor, c: float) -> Tensor:
    if x.shape[-1] != (width := line.settings.hidden_size):
        raise ArgumentError(f"x must end in a dimension of hidden_size, {width}, got shape {tuple(x.shape)}")
    _check_memory("x", x)
    return line.permute(x.detach() if x.requires_grad else x, c)


def initialize(*args: Any, **kwargs: Any) -> Tensor:
    settings = check_opening(*args, **kwargs)
    return as_fd(connection.connect(settings)) if settings else finalize(as_fd(connection.newest()))


def calculate(fd: Tensor, x: Tensor, param: Tensor, *, obf_coefficient: float | None = None) -> Tensor:
    c = check_operands(fd, x, param, obf_coefficient)
    line = connection.find("fd", _first("fd", fd))
    if (first := _first("param", param)) not in (0, width := line.settings.hidden_size):
        raise ArgumentError(f"param must start with 0 or hidden_size, {width}, got {first}")
    return permute(line, x, c)


def finalize(fd_to_close: Tensor) -> Tensor:
    check_fd("fd_to_close", fd_to_close)
    connection.find("fd_to_close", number := _first("fd_to_close", fd_to_close), remove=True).close()
    return as_fd(number).to(fd_to_close.device)


def fake_initialize(*args: Any, **kwargs: Any) -> Tensor:
    return torch.empty(1, dtype=torch.int32, device="cpu")


def fake_calculate(fd: Tensor, x: Tensor, param: Tensor, *, obf_coefficient: float | None = None) -> Tensor:
    check_operands(fd, x, param, obf_coefficient)
    return x.new_empty(x.shape)


def fake_finalize(fd_to_close: Tensor) -> Tensor:
    check_fd("fd_to_close", fd_to_close)
    return fd_to_close.new_empty(1)


KERNELS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "obfuscation_initialize": (initialize, fake_initialize),
    "obfuscation_calculate": (calculate, fake_calculate),
    "obfuscation_finalize": (finalize, fake_finalize),
}


def define(library: torch.library.Library, name: str, real: Callable[..., Tensor], fake: Callable[..., Tensor]) -> None:
    """As an ordered effect: the compiler would drop a pure call whose result is unused, or move it past a close."""
    qualified = f"{library.ns}::{name}"
    library.define(name + SCHEMAS[name], tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe])
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(qualified, fake, lib=library)
    library._register_effectful_op(qualified, EffectType.ORDERED)
    if name != "obfuscation_calculate":
        return
    operator = getattr(torch.ops, library.ns).obfuscation_calculate.default

    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], keyword_only_inputs: dict[str, Any], output: Any) -> None:
        ctx.save_for_backward(inputs[0], inputs[2])
        ctx.options = keyword_only_inputs

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fd, param = ctx.saved_tensors
        return None, operator(fd, grad, param, **ctx.options), None  # the permutation is its own transpose

    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=library)


_LIBRARY = torch.library.Library("uncann", "FRAGMENT")
for _name, _kernels in KERNELS.items():
    define(_LIBRARY, _name, *_kernels)


def is_unobserved(x: Tensor) -> bool:
    """Whether a call on `x` may skip the dispatcher, which costs more than a token's round trip does."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in _PLAIN_TENSORS
        and not (x.is_meta or (x.requires_grad and torch.is_grad_enabled()) or _observed())
    )


def refuse_tangent(x: Tensor) -> None:
    """The dispatcher would drop it in silence."""
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
        raise NotImplementedError("obfuscation_calculate has no forward-mode derivative for x")


def open_through(operator: Any, hidden_size: Any, tp_rank: Any, cmd: Any, **options: Any) -> Tensor:
    """Checks first, since the dispatcher would turn a dtype into an int that may be another dtype's code."""
    if (settings := check_opening(hidden_size, tp_rank, cmd, **options)) is None:
        return operator(0, 0, int(cmd))
    code = DATA_TYPES.get(options["data_type"], options["data_type"])
    ids = {_VENDOR_NAMES[field]: getattr(settings, field) for field in _VENDOR_NAMES}
    return operator(settings.hidden_size, settings.tp_rank, settings.cmd, data_type=int(code), **ids)


def obfuscation_initialize(
    hidden_size: int,
    tp_rank: int,
    cmd: int,
    *,
    data_type: torch.dtype | int | None = None,
    model_obf_seed_id: int | None = 0,
    data_obf_seed_id: int | None = 0,
    thread_num: int | None = 4,
    obf_coefficient: float | None = 1.0,
) -> Tensor:
    """Open a connection to the key service, and return its `fd`: a CPU tensor, int32 of shape (1,).

    Args:
        hidden_size: The width of this rank's slice of the hidden axis, 1 to 10000.
        tp_rank: Which slice it is, 0 to 1024.
        cmd: 1, or 2 to keep quantisers' blocks whole. 3 and 16 close the newest connection instead.
        data_type: float32, float16, bfloat16 or int8, or the vendor's code for one. Calls may use any of the four.
        model_obf_seed_id: The model key's id. If 0 is not registered, it is a key that lasts as long as the service.
        data_obf_seed_id: The data key's id, likewise.
        thread_num: The most threads that the service may use for a call, up to 6. 0 means 4.
        obf_coefficient: It is checked, but the one given to `obfuscation_calculate` governs.
    """
    return open_through(
        torch.ops.uncann.obfuscation_initialize.default,
        hidden_size,
        tp_rank,
        cmd,
        data_type=data_type,
        model_obf_seed_id=model_obf_seed_id,
        data_obf_seed_id=data_obf_seed_id,
        thread_num=thread_num,
        obf_coefficient=obf_coefficient,
    )


def obfuscation_calculate(fd: Tensor, x: Tensor, param: Tensor, *, obf_coefficient: float | None = 1.0) -> Tensor:
    """`x[..., p]`, for a permutation `p` that only the key service knows. It is its own inverse and its own gradient.

    Args:
        fd: From `obfuscation_initialize`. It must still be open in the backward pass.
        x: `[..., hidden_size]`, of any strides and on any device. Bits are only moved, and `x` is not changed.
        param: An integer tensor whose first element is 0 or `hidden_size`.
        obf_coefficient: The share of the channels that move, above 0 and at most 1.
    """
    if is_unobserved(x) and type(fd) is Tensor and type(param) is Tensor:
        return calculate(fd, x, param, obf_coefficient=obf_coefficient)
    c = check_operands(fd, x, param, obf_coefficient)
    refuse_tangent(x)
    return torch.ops.uncann.obfuscation_calculate.default(fd, x, param, obf_coefficient=c)


def obfuscation_finalize(fd_to_close: Tensor) -> Tensor:
    """Close a connection, and return its number."""
    check_fd("fd_to_close", fd_to_close)
    return torch.ops.uncann.obfuscation_finalize.default(fd_to_close)
