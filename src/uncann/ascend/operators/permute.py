"""`npu_moe_token_permute` and `npu_moe_token_unpermute`, with their backward passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend import layers
from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.rules import check_indices, check_matches, check_unused, like, refuse_missing
from uncann.ascend.rules import moe as rules
from uncann.runtime import staging
from uncann.runtime.definition import Spec


def inverse(order: Tensor) -> Tensor:
    """Of a permutation, as int32."""
    places = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return torch.empty_like(places).scatter_(0, order, places)


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    out = staging.allocator((len(rows), *values.shape[1:]), values.dtype, values.device)()
    return torch.index_select(values, 0, rows, out=out)


def _choices(indices: Tensor) -> int:
    return indices.shape[1] if indices.ndim == 2 else 1


def _plan_permute(a: Arguments) -> list[Spec]:
    specs = rules.plan_permute(a.tokens, a.indices)
    check_unused("npu_moe_token_permute", a, "padded_mode")
    if a.num_out_tokens and a.num_out_tokens < (copies := specs[1].shape[0]):
        refuse_missing("npu_moe_token_permute", f"num_out_tokens={a.num_out_tokens}, which drops some of {copies} rows")
    return specs


def _permute(a: Arguments) -> list[Tensor]:
    order = a.indices.flatten().argsort(stable=True)
    return [gather_rows(a.tokens, order // _choices(a.indices)), inverse(order)]


def _permute_gradient(a: Arguments, kept: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    ones = grads[0].new_ones(a.indices.shape) if a.indices.ndim == 2 else None
    return {"tokens": torch.ops.npu.npu_moe_token_unpermute(*grads, *kept, ones)}


define(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, SymInt? num_out_tokens=None, bool padded_mode=False) "
    "-> (Tensor, Tensor)",
    _plan_permute,
    _permute,
    Gradient(lambda a: 1, (1,), _permute_gradient, unread=("tokens",)),
    note="Missing: `padded_mode`, and a `num_out_tokens` that drops rows",
)


def _plan_unpermute(a: Arguments) -> list[Spec]:
    spec = rules.plan_unpermute(a.permuted_tokens, a.sorted_indices, a.probs)
    check_unused("npu_moe_token_unpermute", a, "padded_mode")
    if a.restore_shape and tuple(a.restore_shape) != tuple(spec.shape):
        refuse_missing("npu_moe_token_unpermute", f"restore_shape={a.restore_shape} for a result of {list(spec.shape)}")
    return [spec]


def _unpermute(a: Arguments) -> list[Tensor]:
    permuted, probs = a.permuted_tokens, a.probs
    check_indices("sorted_indices", a.sorted_indices, len(permuted))
    if probs is None:
        return [gather_rows(permuted, a.sorted_indices)]
    return [layers.combine(permuted, a.sorted_indices.long().view(probs.shape), probs.float())]


def _plan_unpermute_backward(a: Arguments) -> list[Spec]:
    check_matches("grad", a.grad, rules.plan_unpermute(a.permuted_tokens, a.sorted_indices, a.probs))
    return [like(a.permuted_tokens), Spec((0,), a.grad.dtype) if a.probs is None else like(a.probs)]


def _unpermute_backward(a: Arguments) -> list[Tensor]:
    permuted, rows = a.permuted_tokens, a.sorted_indices.long()
    check_indices("sorted_indices", rows, len(permuted))
    probs = rows.new_ones(len(rows), 1, dtype=torch.float32) if a.probs is None else a.probs.float()
    dx, grad_probs = layers.combine_backward(a.grad, permuted, rows.view(probs.shape), probs)
    return [dx, dx.new_empty(0) if a.probs is None else grad_probs.to(a.probs.dtype)]


def _unpermute_gradients(a: Arguments, _: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    found = torch.ops.npu._npu_moe_token_unpermute_backward(*grads, a.permuted_tokens, a.sorted_indices, a.probs)
    return dict(zip(("permuted_tokens", "probs"), found, strict=True))


_OPERANDS = "Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None"
define(
    f"npu_moe_token_unpermute({_OPERANDS}, bool padded_mode=False, SymInt[]? restore_shape=None) -> Tensor",
    _plan_unpermute,
    _unpermute,
    Gradient(lambda a: 1, (), _unpermute_gradients),
    note="Missing: `padded_mode`, and a `restore_shape` other than the result's",
)
define(
    f"_npu_moe_token_unpermute_backward(Tensor grad, {_OPERANDS}) -> (Tensor, Tensor)",
    _plan_unpermute_backward,
    _unpermute_backward,
)
