"""`obfuscation_initialize`, `obfuscation_calculate` and `obfuscation_finalize`."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from uncann.obfuscation.client.checks import DATA_TYPES, check_fd, check_opening, check_operands
from uncann.obfuscation.client.operators import calculate
from uncann.runtime.operator import PLAIN_TENSORS
from uncann.runtime.private import in_forward_mode, observed


def is_unobserved(x: Tensor) -> bool:
    """Whether a call on `x` may skip the dispatcher, which costs more than a token's round trip does."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in PLAIN_TENSORS
        and not (x.is_meta or (x.requires_grad and torch.is_grad_enabled()) or observed())
    )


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
        obf_coefficient: Above 0 and at most 1. It is only checked: the one given to `obfuscation_calculate` counts.
    """
    operator = torch.ops.uncann.obfuscation_initialize.default
    # Checked here too: the dispatcher turns a dtype into an int, which may be another dtype's code.
    settings = check_opening(
        hidden_size,
        tp_rank,
        cmd,
        data_type=data_type,
        model_obf_seed_id=model_obf_seed_id,
        data_obf_seed_id=data_obf_seed_id,
        thread_num=thread_num,
        obf_coefficient=obf_coefficient,
    )
    if settings is None:
        return operator(0, 0, int(cmd))
    width, rank, cmd, model, data, threads, _ = settings
    code = DATA_TYPES[data_type] if isinstance(data_type, torch.dtype) else data_type
    return operator(
        width, rank, cmd, data_type=code, model_obf_seed_id=model, data_obf_seed_id=data, thread_num=threads
    )


def obfuscation_calculate(fd: Tensor, x: Tensor, param: Tensor, *, obf_coefficient: float | None = 1.0) -> Tensor:
    """Shuffle the last dimension: `x[..., p]`, for a permutation `p` that only the key service knows.

    The operator is its own inverse and its own gradient.

    Args:
        fd: From `obfuscation_initialize`. It must still be open in the backward pass.
        x: `[..., hidden_size]`, of any strides and on any device. Bits are only moved, and `x` is not changed.
        param: An integer tensor whose first element is 0 or `hidden_size`.
        obf_coefficient: The share of the channels that move, above 0 and at most 1.
    """
    if is_unobserved(x) and type(fd) is Tensor and type(param) is Tensor:
        return calculate(fd, x, param, obf_coefficient=obf_coefficient)
    c = check_operands(fd, x, param, obf_coefficient)
    if in_forward_mode() and forward_ad.unpack_dual(x).tangent is not None:  # which would be dropped
        raise NotImplementedError("obfuscation_calculate has no forward-mode derivative for x")
    return torch.ops.uncann.obfuscation_calculate.default(fd, x, param, obf_coefficient=c)


def obfuscation_finalize(fd_to_close: Tensor) -> Tensor:
    """Close a connection to the key service.

    Args:
        fd_to_close: From `obfuscation_initialize`.

    Returns:
        The number of the connection that was closed, as a tensor like `fd_to_close`.
    """
    check_fd("fd_to_close", fd_to_close)
    return torch.ops.uncann.obfuscation_finalize.default(fd_to_close)
