"""`npu_moe_token_permute` and `npu_moe_token_unpermute`, with their backward passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.operators.slabs import slabs
from uncann.ascend.rules import moe as rules
from uncann.ascend.rules.layers import check_indices, check_matches, like
from uncann.ascend.rules.matmul import refuse_missing
from uncann.runtime.definition import Spec


def inverse(order: Tensor) -> Tensor:
    """Of a permutation, as int32."""
    places = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return torch.empty_like(places).scatter_(0, order, places)


def _choices(indices: Tensor) -> int:
    return indices.shape[1] if indices.ndim == 2 else 1


def _plan_permute(a: Arguments) -> list[Spec]:
    specs = rules.plan_permute(a.tokens, a.indices)
    if a.padded_mode:
        refuse_missing("npu_moe_token_permute", "padded_mode=True")
    if a.num_out_tokens and a.num_out_tokens < (copies := specs[1].shape[0]):
        refuse_missing("npu_moe_token_permute", f"num_out_tokens={a.num_out_tokens}, which drops some of {copies} rows")
    return specs


def _permute(a: Arguments) -> list[Tensor]:
    order = a.indices.flatten().argsort(stable=True)
    return [a.tokens.index_select(0, order // _choices(a.indices)), inverse(order)]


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
    if a.padded_mode:
        refuse_missing("npu_moe_token_unpermute", "padded_mode=True")
    if a.restore_shape and tuple(a.restore_shape) != tuple(spec.shape):
        refuse_missing("npu_moe_token_unpermute", f"restore_shape={a.restore_shape} for a result of {list(spec.shape)}")
    return [spec]


def _gathered(permuted: Tensor, rows: Tensor) -> Tensor:
    """float32 [tokens, k, hidden], for `rows` of [tokens, k]."""
    return permuted.index_select(0, rows.flatten()).unflatten(0, rows.shape).float()


def _unpermute(a: Arguments) -> list[Tensor]:
    permuted, probs = a.permuted_tokens, a.probs
    check_indices("sorted_indices", a.sorted_indices, len(permuted))
    if probs is None:
        return [permuted.index_select(0, a.sorted_indices)]
    y = permuted.new_empty(len(probs), permuted.shape[1])
    # The first tensor only sizes the slabs, by the rows that they gather.
    sized = y.as_strided((len(y), probs.shape[1] * y.shape[1]), (0, 0))
    for _, out, rows, weights in slabs(sized, y, a.sorted_indices.view(probs.shape), probs.float()):
        out.copy_(_gathered(permuted, rows).mul_(weights[..., None]).sum(1))
    return [y]


def _plan_unpermute_backward(a: Arguments) -> list[Spec]:
    check_matches("grad", a.grad, rules.plan_unpermute(a.permuted_tokens, a.sorted_indices, a.probs))
    return [like(a.permuted_tokens), Spec((0,), a.grad.dtype) if a.probs is None else like(a.probs)]


def _unpermute_backward(a: Arguments) -> list[Tensor]:
    """Rows are added, not assigned: expert-parallel callers point all their dropped choices at one row."""
    permuted, probs = a.permuted_tokens, a.probs
    check_indices("sorted_indices", a.sorted_indices, len(permuted))
    dx = permuted.new_zeros(permuted.shape)
    if probs is None:
        return [dx.index_add_(0, a.sorted_indices, a.grad), dx.new_empty(0)]
    grad_probs = probs.new_empty(probs.shape)
    sized = a.grad.as_strided((len(probs), probs.shape[1] * dx.shape[1]), (0, 0))
    for _, grad, rows, weights, out in slabs(
        sized, a.grad, a.sorted_indices.view(probs.shape), probs.float(), grad_probs
    ):
        grad = grad.float()[:, None]
        terms = _gathered(permuted, rows).mul_(grad)
        out.copy_(terms.sum(2))
        dx.index_add_(0, rows.flatten(), torch.mul(grad, weights[..., None], out=terms).flatten(0, 1).to(dx.dtype))
    return [dx, grad_probs]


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
