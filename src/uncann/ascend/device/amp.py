"""`torch.npu.amp`, and the functions of `torch.npu` about mixed precision."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

STATE = [
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "is_autocast_enabled",
    "set_autocast_dtype",
    "set_autocast_enabled",
]


def _plain_autocast(enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> Any:
    return torch.autocast("npu", dtype, enabled, cache_enabled)


class autocast(torch.amp.autocast):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """In compiled code this is `torch.autocast` itself, as Dynamo knows no subclass of it."""
        return _plain_autocast(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else object.__new__(cls)

    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


def decorator(name: str) -> Any:
    """`torch.amp`'s `custom_fwd` or `custom_bwd`, for the npu."""
    return functools.partial(getattr(torch.amp, name), device_type="npu")


class GradScaler(torch.amp.GradScaler):
    """The vendor's loss scaler. With `dynamic=False`, the scale stays as it is and no step is skipped.

    Otherwise, and unlike PyTorch's, an overflow stops every optimiser that steps between then and `update`.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and growth_factor <= 1:
            raise ValueError(f"growth_factor must be above 1, got {growth_factor}")
        if enabled and backoff_factor >= 1:
            raise ValueError(f"backoff_factor must be below 1, got {backoff_factor}")
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def _overflows(self) -> Tensor:
        """How many overflows have been found since `update`."""
        assert self._scale is not None
        found = [flag for s in self._per_optimizer_states.values() for flag in s["found_inf_per_device"].values()]
        return sum((flag.to(self._scale.device) for flag in found), torch.zeros_like(self._scale))

    def _unscale_grads_(self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        if hasattr(optimizer, "is_fused_optimizer"):  # whose gradients may be float16
            with torch.no_grad():
                optimizer._maybe_init_combined_params_and_grads()
                for grads in optimizer.grads_all_group_combined:
                    if grads is not None:
                        torch._amp_foreach_non_finite_check_and_unscale_([grads], found_inf, inv_scale)
            found = {found_inf.device: found_inf}
        else:
            found = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        found = found or {found_inf.device: found_inf}
        if not self._dynamic:
            return {device: flag.zero_() for device, flag in found.items()}
        earlier = self._overflows()
        return {device: flag + earlier.to(device) for device, flag in found.items()}

    def _maybe_opt_step(self, optimizer: Any, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return None if self._overflows().item() else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled or new_scale is not None:
            super().update(new_scale)
            return
        scale, tracker = self._check_scale_growth_tracker("update")
        if self._dynamic:
            rules = self._growth_factor, self._backoff_factor, self._growth_interval
            torch._amp_update_scale_(scale, tracker, self._overflows(), *rules)
        self._per_optimizer_states.clear()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"dynamic": self._dynamic} if self._enabled else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._dynamic = state_dict.get("dynamic", self._dynamic)


def _kind() -> str:
    return torch.device("npu").type


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16, torch.float32]


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled(_kind())


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled(_kind(), enable)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype(_kind())


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype(_kind(), dtype)


def npu_check_overflow(grad: float | Tensor) -> bool:
    if not isinstance(grad, float | Tensor):
        raise RuntimeError(f"grad must be a float or a tensor, got {type(grad).__name__}")
    return not math.isfinite(grad.detach().float().sum() if isinstance(grad, Tensor) else grad)
