"""What the fused optimisers share: parameters, gradients and states move into flat buffers, once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu.utils import get_part_combined_tensor, npu_combine_tensors

__all__ = ["NpuFusedOptimizerBase"]

_DTYPES = (torch.float32, torch.float16)


def _parts(buffers: list[Tensor | None], groups: list[list[list[Tensor]]]) -> list[list[Tensor | None]]:
    """Each group's part of each dtype's buffer."""
    found, starts = [], [0] * len(_DTYPES)
    for group in groups:
        sizes = [sum(param.numel() for param in params) for params in group]
        found.append(list(map(get_part_combined_tensor, buffers, starts, sizes)))
        starts = [start + size for start, size in zip(starts, sizes, strict=True)]
    return found


def clip_(grads: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    """Clip gradients by their norm, and return the norm that they had."""
    sizes = [grad.float().abs() for grad in grads]
    if norm_type == torch.inf:
        norm = torch.stack([size.max() for size in sizes]).max()
    else:
        norm = torch.stack([size.pow(norm_type).sum() for size in sizes]).sum().pow(1 / norm_type)
    if (factor := max_norm / (norm + 1e-6)) < 1:
        for grad in grads:
            grad.mul_(factor)
    return norm


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """The base of the fused optimisers.

    A subclass has `_maybe_init_combined_states` and `_group_step`. Lists by dtype hold float32's, then float16's.
    """

    def __init__(self, params: Any, default: dict[str, Any]) -> None:
        super().__init__(params, default)
        self.is_fused_optimizer = True
        self.is_params_grads_combined = self.is_states_combined = False
        self.params_all_group_combined: list[Tensor | None] = [None, None]
        self.grads_all_group_combined: list[Tensor | None] = [None, None]
        self.params_lists_indexed_by_group: list[list[list[Tensor]]] = []
        self.combined_params_indexed_by_group: Any = None
        self.combined_grads_indexed_by_group: Any = None
        self.combined_param_states_indexed_by_group: Any = None

    def _maybe_init_combined_params_and_grads(self) -> None:
        if self.is_params_grads_combined:
            return
        groups = [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]
        for param in (p for params in groups for p in params):
            if param.dtype not in _DTYPES:
                raise TypeError(f"a fused optimizer's parameters must be float32 or float16, got {param.dtype}")
        lists = [[[p for p in params if p.dtype == dtype] for dtype in _DTYPES] for params in groups]
        self.params_lists_indexed_by_group = lists
        self.params_all_group = [[p for group in lists for p in group[place]] for place in range(len(_DTYPES))]
        self.params_all_group_combined = [npu_combine_tensors(params) for params in self.params_all_group]
        self.grads_all_group_combined = [npu_combine_tensors([p.grad for p in ps]) for ps in self.params_all_group]
        self.combined_params_indexed_by_group = _parts(self.params_all_group_combined, lists)
        self.combined_grads_indexed_by_group = _parts(self.grads_all_group_combined, lists)
        self.is_params_grads_combined = any(buffer is not None for buffer in self.params_all_group_combined)

    def _maybe_init_combined_states(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _maybe_init_combined_states")

    def _group_step(self, group_index: int) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _group_step")

    _closure_may_run_backward = False

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.set_grad_enabled(self._closure_may_run_backward):
            loss = None if closure is None else closure()
        self._maybe_init_combined_params_and_grads()
        if len(self.param_groups) > len(self.params_lists_indexed_by_group):
            raise IndexError("a fused optimizer cannot take a new group once it has combined its parameters")
        if not self.is_states_combined:
            self._maybe_init_combined_states()
        for index in range(len(self.param_groups)):
            self._group_step(index)
        return loss

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers, whose gradients stay in one buffer")
        self._maybe_init_combined_params_and_grads()
        for grads in self.grads_all_group_combined:
            if grads is not None:
                grads.zero_()

    def get_combined_params(self) -> list[Tensor | None]:
        return self.params_all_group_combined

    def get_combined_grads(self) -> list[Tensor | None]:
        return self.grads_all_group_combined

    @torch.no_grad()
    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        self._maybe_init_combined_params_and_grads()
        if not self.is_params_grads_combined:
            raise ValueError("clip_grad_norm_fused_ needs gradients, and no parameter has one")
        grads = [buffer for buffer in self.grads_all_group_combined if buffer is not None]
        return clip_(grads, float(max_norm), float(norm_type))
