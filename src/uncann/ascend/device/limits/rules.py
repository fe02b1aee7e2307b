"""The rules for PyTorch's own operators: their names, and what each says."""

from collections.abc import Iterable, Iterator

import torch

from uncann.ascend import settings
from uncann.ascend.device.limits import table
from uncann.ascend.findings import Kind, Rule
from uncann.ascend.status import INVALID

MAX_RANK = 8

RANK = Rule(
    "aten.rank",
    Kind.REFUSED,
    f"Most operators take at most {MAX_RANK} dimensions. So does a copy, which reshape and contiguous make of a "
    "permuted tensor.",
    "Merge dimensions that stay next to each other, or drop those of size 1, before the call or the permutation.",
    "ops-math: conversion/view_copy/op_api/aclnn_copy.cpp",
    status=INVALID,
)
MEMORY_FORMAT = Rule(
    "aten.memory_format",
    Kind.REFUSED,
    "to, contiguous, empty and resize_as_ refuse channels_last and channels_last_3d, and so does Module.to.",
    "Leave memory_format out on the npu.",
    "pytorch: torch_npu/csrc/aten/common/ToKernelNpu.cpp, TensorProperties.cpp, TensorFactories.cpp, ResizeNpu.cpp",
)
FLOAT64_CAST = Rule(
    "aten.float64_cast",
    Kind.DIFFERS,
    "A cast to float64 that names no device, such as x.double(), warns and gives float32.",
    "Use float32, or compute on the CPU with x.cpu().double(). x.to(x.device, torch.float64) does give float64, "
    "which many operators refuse.",
    "pytorch: torch_npu/csrc/aten/common/ToKernelNpu.cpp",
)
FLOAT8_CAST = Rule(
    "aten.float8_cast",
    Kind.REFUSED,
    "Only the Ascend950 casts to or from float8. The Ascend910B can store and copy such a tensor.",
    "Cast on the CPU, before the tensor moves to the npu.",
    "ops-math: math/cast/op_api/cast.cpp, conversion/view_copy/op_api/aclnn_copy.cpp",
)
AUTOCAST = Rule(
    "aten.binary_cross_entropy.autocast",
    Kind.REFUSED,
    "binary_cross_entropy and nn.BCELoss raise under autocast, as they are unsafe to autocast.",
    "Give the logits to binary_cross_entropy_with_logits or nn.BCEWithLogitsLoss, or turn autocast off for the loss.",
    "pytorch: torch_npu/csrc/aten/AutoCastOps.cpp",
)

GENERAL = (RANK, MEMORY_FORMAT, FLOAT64_CAST, FLOAT8_CAST, AUTOCAST)

FLOAT64_WARNING = "Device do not support double dtype now, dtype cast replace with float."
FALLBACK_WARNING = (
    "CAUTION: The operator 'aten::{}' is not currently supported on the NPU backend and will fall back to run on the "
    "CPU. This may have performance implications."
)

_INSTEAD_OF_FALLING_BACK = {
    "_transformer_encoder_layer_fwd": "Call torch.backends.mha.set_fastpath_enabled(False), and the layer runs as its "
    "parts, on the NPU.",
    "_fused_adam": "Leave out fused=True, or use AdamW, which has a fused kernel.",
    "_fused_adamw": "Give the learning rate as a float, not as a tensor.",
    "_fused_adagrad": "Leave out fused=True.",
    "_assert_async": "Leave the assertion out on the npu.",
    "huber_loss": "Use delta * smooth_l1_loss(input, target, beta=delta), which is equal.",
    "huber_loss_backward": "Use delta * smooth_l1_loss(input, target, beta=delta), which is equal.",
    "fmax": "Use torch.maximum, if there are no NaNs.",
    "fmin": "Use torch.minimum, if there are no NaNs.",
    "hypot": "Use (x * x + y * y).sqrt(), if the squares cannot overflow.",
    "cholesky": "Use torch.linalg.cholesky.",
    "linalg_cholesky_ex": "Use torch.linalg.cholesky.",
    "linalg_inv_ex": "Use torch.inverse.",
    "_linalg_slogdet": "Use torch.slogdet.",
    "scatter": "Use scatter_add in place of reduce='add'.",
}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _either(dtypes: Iterable[torch.dtype]) -> str:
    *others, last = map(name_of, dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def _cure(argument: str, dtype: torch.dtype, takes: list[torch.dtype]) -> str:
    nearest = [torch.float32]
    if dtype.is_complex:
        nearest = [torch.complex64]
    elif not dtype.is_floating_point:  # one that holds all its values, if there is one
        nearest = [torch.int32, torch.int64] if dtype.itemsize < 4 else [torch.int64]
        nearest += [torch.float32, torch.int32]
    if choices := [choice for choice in nearest if choice in takes]:
        cure = f"Cast {argument} with .to({choices[0]})"
    elif dtype.is_complex:
        cure = f"Work on the real and imaginary parts, as torch.view_as_real({argument}) gives them"
    else:
        cure = f"Cast {argument} to one of those"
    if dtype.is_floating_point and dtype.itemsize == 1 and torch.uint8 in takes:
        cure += ", or view it as torch.uint8 if its values are only moved"
    return f"{cure}, or make this call on the CPU."


def _dtype_rule(operator: str, source: str) -> Rule:
    says = f"{operator} takes only some dtypes."
    return Rule(f"aten.{operator}.dtype", Kind.REFUSED, says, "Cast the tensor to one of them.", source, status=INVALID)


def for_dtype(overload: str, limit: table.ArgumentLimit, argument: str, dtype: torch.dtype) -> Rule:
    """An operator's rule on dtypes, worded for the argument and the dtype that came."""
    takes = limit.takes(settings.chip())
    says = f"{argument} must be {_either(takes)}."
    says += "".join(f" The {chip} takes {name_of(dtype)}." for chip in limit.refused if dtype in limit.takes(chip))
    return _dtype_rule(table.operator_of(overload), limit.source)._replace(
        says=says, cure=_cure(argument, dtype, takes)
    )


def for_fallback(overload: str) -> Rule:
    operator = table.operator_of(overload)
    usual = "Keep the call out of the code that runs at every step, or write it with operators that have a kernel."
    return Rule(
        f"aten.{operator}.fallback",
        Kind.FALLBACK,
        "There is no kernel for it. The call warns, waits for the device, and copies its tensors to the CPU and back.",
        _INSTEAD_OF_FALLING_BACK.get(operator, usual),
        "op-plugin: op_plugin/config/op_plugin_functions.yaml",
    )


def every() -> Iterator[Rule]:
    yield from GENERAL
    sources = {
        table.operator_of(overload): limit.source
        for overload in table.overloads()
        for limit in table.limits_of(overload)
        if limit.ever_refused
    }
    yield from (_dtype_rule(operator, source) for operator, source in sources.items())
    yield from dict.fromkeys(map(for_fallback, table.fallbacks()))
