"""The modules that `patch` puts into a model."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from uncann.models.recipe import Recipe
from uncann.mx.linear import linear_raw
from uncann.mx.norm import add_rms_norm, rms_norm
from uncann.mx.norm_quant import add_rms_norm_mx_quant, rms_norm_mx_quant
from uncann.mx.quantize import mx_quantize
from uncann.mx.swiglu import swiglu_mx_quant
from uncann.mx.tensor import MXTensor

_NO_VALUES = "a packed layer's weight has no values to read: skip the layer in the recipe"


def check_replaceable(name: str, module: nn.Module, expected: str, *forwards: Callable[..., Any]) -> None:
    """Make certain that the module's forward pass is the one that ours, `forwards`, stand for."""
    if type(module).__name__ != expected:
        raise ValueError(f"model's {name} must be a {expected}, got {type(module).__name__}")
    if "forward" in vars(module) and getattr(module.forward, "func", None) not in forwards:
        raise ValueError(f"model's {name} must have its own forward, got a replacement, as from offloading")


def activation_options(recipe: Recipe | None) -> dict[str, Any] | None:
    if recipe is None or recipe.activations is None:
        return None
    options = {"fmt": recipe.activations, "scale_rule": recipe.scale_rule, "rounding": recipe.activation_rounding}
    return options | {"rotate": True} if recipe.rotate else options


class WeightOutline:
    """What a packed layer has for `weight`. Models ask a weight for its dtype and device, and this has no more."""

    def __init__(self, like: Tensor, shape: tuple[int, int]) -> None:
        self.dtype, self.device, self.shape = like.dtype, like.device, torch.Size(shape)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_NO_VALUES)

    __matmul__ = __rmatmul__ = __getitem__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_NO_VALUES)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NO_VALUES} (it has no {name})")


class MXLinear(nn.Module):
    """A linear layer that keeps its weight as codes and scales, and multiplies straight from them.

    Under `recipe.rotate`, `weight` holds the rotated values. A float input is rotated at each call, and an `MXTensor`
    must have been, by a quantiser with the options in `quantizer`.
    """

    codes: Tensor
    scales: Tensor
    like_output: Tensor

    def __init__(self, weight: MXTensor, bias: nn.Parameter | None, dtype: torch.dtype, recipe: Recipe) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.fmt, self.recipe, self.quantizer = weight.fmt, recipe, activation_options(recipe)
        self.rotate = recipe.rotate
        # `Module.to(dtype)` converts every floating buffer. It must leave FP8 codes alone, and tell us the new dtype.
        self.register_buffer("codes", weight.codes.view(torch.uint8))
        self.register_buffer("scales", weight.scales)
        self.register_buffer("like_output", weight.scales.new_empty(0, dtype=dtype), persistent=False)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> WeightOutline:
        return WeightOutline(self.like_output, (self.out_features, self.in_features))

    def forward(self, x: Tensor | MXTensor) -> Tensor:
        # `Module.__getattr__` costs a microsecond for each tensor, and a token passes hundreds of these layers.
        held: Any = self._buffers
        x_scales = x_fmt = None
        if self.quantizer and isinstance(x, Tensor):
            x = mx_quantize(x, **self.quantizer)
        if isinstance(x, MXTensor):
            x_scales, x_fmt, x = x.scales, x.fmt, x.codes.view(torch.uint8)
        tensors = (x, x_scales, held["codes"], held["scales"], self._parameters["bias"])
        return linear_raw(tensors, (x_fmt, self.fmt, held["like_output"].dtype, self.rotate and x_fmt is None))[0]

    def extra_repr(self) -> str:
        activations = self.quantizer and self.quantizer["fmt"]
        rotation = ", rotate=True" if self.rotate else ""
        return f"{self.in_features}, {self.out_features}, weights={self.fmt}, activations={activations}{rotation}"


class _NormAhead(NamedTuple):
    """A norm's output, computed ahead of its call, and what shows that its input has not changed since."""

    norm: nn.Module
    y: Tensor | MXTensor
    version: int
    contents: Tensor | None

    def holds_for(self, x: Tensor) -> bool:
        return self.version == x._version and (self.contents is None or torch.equal(self.contents, x))


_PREPARED = WeakIdKeyDictionary()  # by the norm's input


class RMSNorm(nn.Module):
    """RMSNorm, with a residual add before it and, given a recipe with activations, a quantiser behind it."""

    def __init__(self, norm: Any, recipe: Recipe | None) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = norm.weight, norm.variance_epsilon
        self.quantizer = activation_options(recipe)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """`norm(x)`, or with a residual, `(norm(x + residual), x + residual)`."""
        if residual is not None:
            return self._add(x, residual)
        if self.can_run_ahead():
            prepared = _PREPARED.pop(x, None)
            if prepared and prepared.norm is self and prepared.holds_for(x):
                return prepared.y
        return self.normalise(x)

    def normalise(self, x: Tensor) -> Tensor | MXTensor:
        if self.quantizer:
            return rms_norm_mx_quant(x, self.weight, eps=self.variance_epsilon, **self.quantizer).y
        return rms_norm(x, self.weight, eps=self.variance_epsilon).y

    def can_run_ahead(self) -> bool:
        """Whether the norm may run before its call.

        It may not where a gradient could flow round the sum, a layer may be run again, or Dynamo is tracing.
        """
        differentiated = torch.is_grad_enabled() and not self.quantizer
        return not (differentiated or self.training or torch.compiler.is_compiling())

    def add_ahead(self, x: Tensor, residual: Tensor, *, hooked: bool) -> Tensor:
        """`x + residual`. Its norm is computed with it, and `forward` picks that up if the sum reaches it unchanged.

        A decoder layer's last add meets the next layer's norm. This fuses the two while each layer still takes and
        returns one plain tensor. A hook may write through `.data`, which bumps no version, so `hooked` keeps a copy.
        """
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # inference tensors do not count writes
                return self.add_ahead(x, residual, hooked=hooked)
        y, total = self._add(x, residual)
        _PREPARED[total] = _NormAhead(self, y, total._version, total.detach().clone() if hooked else None)
        return total

    def _add(self, x: Tensor, residual: Tensor) -> tuple[Tensor | MXTensor, Tensor]:
        x = x.to(residual.dtype)  # they differ under autocast
        if self.quantizer:
            return add_rms_norm_mx_quant(x, residual, self.weight, eps=self.variance_epsilon, **self.quantizer)[:2]
        return add_rms_norm(x, residual, self.weight, eps=self.variance_epsilon)[:2]

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.variance_epsilon}, fmt={self.quantizer and self.quantizer['fmt']}"


def mlp_forward(mlp: Any, x: Tensor | MXTensor) -> Tensor:
    """The forward pass of a SwiGLU MLP whose `down_proj` takes quantised activations."""
    return mlp.down_proj(swiglu_mx_quant(mlp.gate_proj(x), mlp.up_proj(x), **mlp.down_proj.quantizer))


def layer_forward(
    layer: Any,
    next_norm: RMSNorm,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The forward pass of a decoder layer, with both residual adds fused into the norms that follow them."""
    normed = layer.input_layernorm(hidden_states)
    attended, _ = layer.self_attn(
        hidden_states=normed, attention_mask=attention_mask, position_ids=position_ids, **kwargs
    )
    normed, residual = layer.post_attention_layernorm(attended, hidden_states)
    if next_norm.can_run_ahead():
        return next_norm.add_ahead(layer.mlp(normed), residual, hooked=bool(layer._forward_hooks))
    return layer.mlp(normed) + residual
