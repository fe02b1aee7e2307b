"""The three operators in `torch.ops.uncann`: their kernels and registration."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from uncann.obfuscation.client import connection
from uncann.obfuscation.client.checks import check_fd, check_memory, check_opening, check_operands
from uncann.obfuscation.limits import ArgumentError

# What the dispatcher makes of a dtype that is passed for an int. That of int8, 1, is a code already.
_SCALAR_TYPES = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}

SCHEMAS = {
    "obfuscation_initialize": "(int hidden_size, int tp_rank, int cmd, *, int? data_type=None, "
    "int? model_obf_seed_id=0, int? data_obf_seed_id=0, int? thread_num=4, float? obf_coefficient=1.0) -> Tensor",
    "obfuscation_calculate": "(Tensor fd, Tensor x, Tensor param, *, float? obf_coefficient=1.0) -> Tensor",
    "obfuscation_finalize": "(Tensor fd_to_close) -> Tensor",
}


def _first(name: str, tensor: Tensor) -> Any:
    if tensor.is_meta:
        raise ArgumentError(f"{name} must hold data, got a meta tensor")
    check_memory(name, tensor)
    return (tensor if tensor.numel() == 1 else tensor[(0,) * tensor.ndim]).item()


def as_fd(number: int) -> Tensor:
    return torch.full((1,), number, dtype=torch.int32, device="cpu")


def initialize(*args: Any, data_type: Any = None, **kwargs: Any) -> Tensor:
    settings = check_opening(*args, data_type=_SCALAR_TYPES.get(data_type, data_type), **kwargs)
    return as_fd(connection.connect(settings)) if settings else finalize(as_fd(connection.newest()))


def calculate(fd: Tensor, x: Tensor, param: Tensor, *, obf_coefficient: float | None = None) -> Tensor:
    c = check_operands(fd, x, param, obf_coefficient)
    line = connection.find("fd", _first("fd", fd))
    if (first := _first("param", param)) not in (0, width := line.settings.width):
        raise ArgumentError(f"param must start with 0 or hidden_size, {width}, got {first}")
    return line.permute(x, c)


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
    """Register an operator as an ordered effect: the compiler would drop an unused call, or move it past a close."""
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
