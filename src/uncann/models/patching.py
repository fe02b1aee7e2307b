"""`patch`: swap a Hugging Face decoder's norms and linear layers for ours."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from torch import nn

from uncann.models import decoding, deepseek, experts
from uncann.models.decoding import quantised_layer_forward
from uncann.models.modules import MXLinear, RMSNorm, check_replaceable, layer_forward, mlp_forward
from uncann.models.recipe import Recipe, check_skip, quantize_weight, skips
from uncann.mx.formats import FORMATS
from uncann.runtime.checks import FLOATS, check_tensor

DENSE = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
ARCHITECTURES = DENSE | {"qwen3_moe": "Qwen3Moe"}
"""The prefix of the class names, by `config.model_type`."""

# Each norm of a layer, and the linear layers that read it. The last two are Qwen3's, per head.
_NORMS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "self_attn.q_norm": (),
    "self_attn.k_norm": (),
}

_Model = TypeVar("_Model", bound=nn.Module)


def check_architecture(model_type: Any, name: str, among: Mapping[str, str] = ARCHITECTURES) -> None:
    if not isinstance(model_type, str) or model_type not in among:
        supported = ", ".join(among.values())
        got = f"{name} (model_type {model_type!r})"
        raise ValueError(f"model must be one of {supported} (or DeepSeek-V4, to patch without a recipe), got {got}")


def _model_type(model: nn.Module) -> Any:
    return getattr(getattr(model, "config", None), "model_type", None)


def _layers(model: Any) -> dict[str, Any]:
    """The decoder layers by name, once it is certain that their forward pass is the one that ours stands for."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Hugging Face model, got {type(model).__name__}")
    model_type = _model_type(model)
    check_architecture(model_type, type(model).__name__)
    names = {module: name for name, module in model.named_modules()}
    layers = {names[layer]: layer for layer in model.base_model.layers}  # type: ignore[union-attr]
    for name, layer in layers.items():
        check_replaceable(
            name, layer, f"{ARCHITECTURES[model_type]}DecoderLayer", layer_forward, quantised_layer_forward
        )
    return layers


def _projections(parents: Mapping[str, nn.Module]) -> dict[str, Any]:
    parts = (part for name, parent in parents.items() for part in parent.named_modules(prefix=name))
    return {name: module for name, module in parts if name.endswith("_proj")}


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """The layers that a recipe can quantise, by name. Experts count once they are separate."""
    return _projections(_layers(model))


def _quantised_parts(model: nn.Module, recipe: Recipe) -> dict[str, nn.Module]:
    """What is to replace the model's modules, by name: stacked experts first, and then linear layers."""
    layers, apart = _layers(model), experts.separated(model)
    linears = _projections(layers | apart)
    # The head, the embeddings and routers are always skipped, and naming them is no mistake.
    others = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight.ndim == 2]
    check_skip(recipe, [*linears, *others])
    packs_pairs = any(FORMATS[fmt].bits == 4 for fmt in (recipe.weights, recipe.activations) if fmt)
    quantised: dict[str, nn.Module] = dict(apart)
    for name, linear in linears.items():
        if skips(recipe, name):
            continue
        if type(linear) is not nn.Linear:
            raise ValueError(f"model's {name} must be a torch.nn.Linear or be skipped, got {type(linear).__name__}")
        check_tensor(f"model's {name}.weight", linear.weight, FLOATS)
        if packs_pairs and linear.in_features % 2:
            raise ValueError(f"model's {name} must have an even width for FP4 or be skipped, got {linear.in_features}")
        quantised[name] = MXLinear(quantize_weight(linear.weight, recipe), linear.bias, linear.weight.dtype, recipe)
    return quantised


def patch(model: _Model, recipe: Recipe | None = None) -> _Model:
    """Make a Hugging Face Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE or DeepSeek-V4 run on our operators, in place.

    Each residual add is fused with the norm that follows it; across layers, only in eager inference. With a recipe,
    the decoder's linear layers keep MX weights, frozen, and let go of their own. If it has activations, the norms and
    SwiGLU quantise as well, and no gradient passes those layers. Without a recipe nothing is quantised, and the state
    dict stays the same. It returns the model, which on any error is left as it was.

    DeepSeek-V4 gets our hyper-connections, residual mix and norms, and takes no recipe.
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe or None, got {type(recipe).__name__}")
    if isinstance(model, nn.Module) and _model_type(model) == deepseek.MODEL_TYPE:
        if recipe is not None:
            raise ValueError(f"recipe must be None for DeepSeek-V4, whose layers are not quantised, got {recipe}")
        deepseek.patch(model)
        return model
    if isinstance(model, nn.Module) and any(isinstance(module, MXLinear) for module in model.modules()):
        raise ValueError("model must not be quantised already, but it has MX weights, from a patch or its checkpoint")
    install(model, _quantised_parts(model, recipe) if recipe else {})
    return model


def install(model: nn.Module, quantised: Mapping[str, Any]) -> None:
    """Put these in place of the modules that they name, and fuse the norms and residual adds around them."""
    layers = _layers(model)
    decoder: Any = model.base_model
    modules = dict(model.named_modules())
    swaps: dict[str, nn.Module] = dict(quantised)

    norms = {name: () for name, module in modules.items() if module is decoder.norm}
    readers = {
        f"{name}.{norm}": [f"{name}.{part}" for part in parts] for name in layers for norm, parts in _NORMS.items()
    }
    for name, linears in {**norms, **readers}.items():
        if name in modules:
            check_tensor(f"model's {name}.weight", modules[name].weight, FLOATS)
            # Where one reader is skipped or differs, the norm gives floats, and the readers quantise for themselves.
            recipes = {quantised[part].recipe if part in quantised else None for part in linears}
            swaps[name] = RMSNorm(modules[name], recipes.pop() if len(recipes) == 1 else None)

    for name, module in swaps.items():  # nothing can fail from here on
        model.set_submodule(name, module.train(model.get_submodule(name).training))
    if quantised:
        decoding.install(model)
    following = [*(layer.input_layernorm for layer in layers.values()), decoder.norm][1:]
    for layer, next_norm in zip(layers.values(), following, strict=True):
        layer.forward = partial(quantised_layer_forward if quantised else layer_forward, layer, next_norm)
        for mlp in (part for part in layer.mlp.modules() if hasattr(part, "down_proj")):  # itself, or its experts
            if getattr(mlp.down_proj, "quantizer", None) and mlp.config.hidden_act in ("silu", "swish"):
                mlp.forward = partial(mlp_forward, mlp)
