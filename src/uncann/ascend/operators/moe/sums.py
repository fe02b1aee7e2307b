"""The weighted sum of each token's rows, and its two gradients. They are in float32, and rounded once.

`rows` is int64 and `probs` is float32, both `[T, k]`. A row may be named any number of times.
"""

import torch
from torch import Tensor

from uncann.ascend.contract import Operands
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.contract.kernels import cpu_kernel_in
from uncann.ascend.operators.moe.copies import gather_rows


def checked_rows(given: Operands, count: int, lowest: int = 0) -> Tensor:
    """The role `sorted_indices` as int64, once it is known to name only `count` rows, or copies that were dropped."""
    index = given["sorted_indices"]
    check_indices(given.name("sorted_indices"), index, max(count, len(index)), lowest)
    return index.long()


@cpu_kernel_in("experts")
def combine(values: Tensor, rows: Tensor, probs: Tensor, y: Tensor) -> None:
    """`y[t] = sum(probs[t, j] * values[rows[t, j]])`."""
    y.copy_((values[rows] * probs[..., None]).sum(1))


@cpu_kernel_in("experts")
def spread(grad: Tensor, rows: Tensor, probs: Tensor, grad_values: Tensor) -> None:
    """The gradient of `combine` for `values`."""
    terms = (grad[:, None] * probs[..., None]).flatten(0, 1)
    grad_values.copy_(terms.new_zeros(grad_values.shape).index_add_(0, rows.flatten(), terms))


@cpu_kernel_in("experts")
def correlate(grad: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    """The gradient of `combine` for `probs`, in float32."""
    return (values[rows] * grad.float()[:, None]).sum(2)


def with_spare_row(values: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Sends the `rows` that `values` lacks, which stand for dropped copies, to a further row of zeros."""
    dropped = (rows < 0) | (rows >= len(values))
    if dropped.is_cpu and not dropped.any():
        return values, rows
    return torch.cat([values, values.new_zeros(1, values.shape[1])]), rows.masked_fill(dropped, len(values))


def _weights(rows: Tensor, probs: Tensor | None) -> Tensor:
    return rows.new_ones(rows.shape, dtype=torch.float32) if probs is None else probs.float()


def sum_kept(values: Tensor, rows: Tensor, probs: Tensor | None, y: Tensor) -> None:
    """`combine`, without the dropped copies. Without `probs`, each weighs 1."""
    whole, kept = with_spare_row(values, rows)
    if probs is None and rows.shape[1] == 1:
        gather_rows(whole, kept[:, 0], y)
        return
    weights = _weights(rows, probs)
    combine(whole, kept, weights if whole is values else weights.masked_fill(kept == len(values), 0), y)


def sum_kept_backward(grad: Tensor, rows: Tensor, probs: Tensor | None, grad_values: Tensor) -> None:
    """The gradient of `sum_kept` for `values`."""
    target, kept = with_spare_row(grad_values, rows)
    spread(grad, kept, _weights(rows, probs), target)
    if target is not grad_values:
        grad_values.copy_(target[:-1])
