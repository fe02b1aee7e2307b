"""The loop that uncann's nine optimisers share. Each gives only its state and its update."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase
from torch_npu.utils import npu_combine_tensors

Group = dict[str, Any]


class Batch(NamedTuple):
    """A group's parameters of one dtype."""

    param: Tensor
    grad: Tensor
    state: dict[str, Any]
    """The batch's state, whose `step` counts the one being taken."""
    members: list[Tensor]

    def split(self, flat: Tensor) -> Iterator[Tensor]:
        """The view of a buffer that belongs to each parameter."""
        parts = flat.split([member.numel() for member in self.members])
        return (part.view(member.shape) for part, member in zip(parts, self.members, strict=True))

    def decayed_grad(self, group: Group) -> Tensor:
        return self.grad.add(self.param, alpha=group["weight_decay"]) if group["weight_decay"] else self.grad


def not_negative(**values: Any) -> None:
    for name, value in values.items():
        if value < 0:
            raise ValueError(f"{name} must be 0 or more, got {value}")


def below_one(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, got {value}")


class Fused(NpuFusedOptimizerBase):
    is_states_combined: bool
    _saves_step = True
    """Whether each parameter's `step` is counted, beside the batch's."""

    def _buffers(self, group: Group) -> dict[str, float]:
        """The tensors of a parameter's state, with the value that each starts at."""
        raise NotImplementedError

    def _update(self, group: Group, batch: Batch) -> None:
        raise NotImplementedError

    def _start(self, state: dict[str, Any]) -> None:
        state.setdefault("step", 0)

    def _combined_state(self, group: Group, params: list[Tensor]) -> dict[str, Any]:
        states, buffers = [self.state[param] for param in params], self._buffers(group)
        resumed = bool(states) and all(states)
        for param, state in zip(params, states, strict=True):
            self._start(state)
            for name, value in buffers.items():
                fresh = torch.full_like(param, value)
                state[name] = fresh.copy_(state[name]) if name in state else fresh
        combined = {name: npu_combine_tensors([state[name] for state in states]) for name in buffers}
        return combined | {"step": int(states[0].get("step", resumed)) if states else 0}

    def _maybe_init_combined_states(self) -> None:
        if self.is_states_combined:
            return
        self.combined_param_states_indexed_by_group = [
            [self._combined_state(group, params) for params in lists]
            for group, lists in zip(self.param_groups, self.params_lists_indexed_by_group, strict=True)
        ]
        self.is_states_combined = self.is_params_grads_combined

    def _group_step(self, group_index: int) -> None:
        group = self.param_groups[group_index]
        for param in group["params"] if self._saves_step else ():
            if param.grad is not None:
                if "step" not in self.state[param]:
                    raise KeyError(
                        "a parameter had no gradient when the fused optimizer combined them, and has one now"
                    )
                self.state[param]["step"] += 1
        lists = self.combined_params_indexed_by_group, self.combined_grads_indexed_by_group
        lists += self.combined_param_states_indexed_by_group, self.params_lists_indexed_by_group  # type: ignore[assignment]
        for batch in map(Batch, *(by_group[group_index] for by_group in lists)):
            if batch.param is not None:
                batch.state["step"] += 1
                self._update(group, batch)
