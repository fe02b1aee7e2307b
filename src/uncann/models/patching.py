"""`patch`: swap a Hugging Face decoder's norms and linear layers for ours."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from uncann.models import decoding, deepseek, matrices
from uncann.models.calibration.calibrator import Calibrator
from uncann.models.calibration.samples import from_ids
from uncann.models.decoding import quantised_layer_forward
from uncann.models.modules import MXLinear, RMSNorm, check_replaceable, layer_forward, mlp_forward
from uncann.models.recipe import Recipe, check_skip, quantize_weight, skips
from uncann.mx.formats import BLOCK, FORMATS
from uncann.mx.tensor import MXTensor
from uncann.runtime.checks import FLOATS, check_tensor

DENSE = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
ARCHITECTURES = DENSE | {"qwen3_moe": "Qwen3Moe"}
"""The families whose norms are fused: the prefix of the class names, by `config.model_type`."""

# Each norm of a layer, and the linear layers that read it. The last two are Qwen3's, per head.
_NORMS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "self_attn.q_norm": (),
    "self_attn.k_norm": (),
}

_Model = TypeVar("_Model", bound=nn.Module)


def _model_type(model: nn.Module) -> Any:
    return getattr(getattr(model, "config", None), "model_type", None)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Hugging Face model, got {type(model).__name__}")
    if not isinstance(_model_type(model), str) or not hasattr(model, "get_output_embeddings"):
        raise ValueError(f"model must be a Hugging Face model, got {type(model).__name__}")
    if getattr(model.config, "is_encoder_decoder", False):
        raise ValueError(f"model must be decoder-only, got {type(model).__name__}, an encoder-decoder")


def _layers(model: Any) -> dict[str, Any]:
    """A known family's decoder layers by name, once it is certain that ours stands for their forward pass."""
    names = {module: name for name, module in model.named_modules()}
    layers = {names[layer]: layer for layer in model.base_model.layers}
    for name, layer in layers.items():
        expected = f"{ARCHITECTURES[_model_type(model)]}DecoderLayer"
        check_replaceable(name, layer, expected, layer_forward, quantised_layer_forward)
    return layers


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """The layers that a recipe can quantise, or has, by name. The model has them all after `matrices.unfold`."""
    _check_model(model)
    return matrices.survey(model).layers


def _chosen(model: nn.Module, survey: matrices.Survey, recipe: Recipe) -> dict[str, Any]:
    layers = survey.layers
    if _model_type(model) in ARCHITECTURES:  # the fused norms feed these, whatever they have been replaced by
        inside = tuple(f"{name}." for name in _layers(model))
        layers = {
            name: part for name, part in survey.modules.items() if name.startswith(inside) and name.endswith("_proj")
        }
    # The head, the embeddings and routers are always skipped, and naming them is no mistake.
    check_skip(recipe, [*layers, *(f"{name}.weight" for name in (*survey.layers, *survey.left))])
    if not layers:
        raise ValueError(f"model must have linear layers in its decoder to quantise, got {type(model).__name__}")
    chosen = {name: layer for name, layer in layers.items() if not skips(recipe, name)}
    packs_pairs = any(FORMATS[fmt].bits == 4 for fmt in (recipe.weights, recipe.activations) if fmt)
    for name, layer in chosen.items():
        if not matrices.is_linear(layer) or matrices.hindrance(name, survey.modules):
            raise ValueError(f"model's {name} must be a torch.nn.Linear or be skipped, got {type(layer).__name__}")
        check_tensor(f"model's {name}.weight", layer.weight, FLOATS)
        width = matrices.weight_of(layer).shape[1]
        if packs_pairs and width % 2:
            raise ValueError(f"model's {name} must have an even width for FP4 or be skipped, got {width}")
        if recipe.rotate and width % BLOCK:
            raise ValueError(
                f"model's {name} must have a width that is a multiple of {BLOCK} to rotate or be skipped, got {width}"
            )
    for name in (*survey.apart, *chosen):
        check_replaceable(
            name, module := model.get_submodule(name) if name in survey.apart else chosen[name], type(module).__name__
        )
    return chosen


def chosen_layers(model: nn.Module, recipe: Recipe) -> dict[str, Any]:
    """Those of `linear_layers` that the recipe quantises. It refuses what `patch` would refuse of them."""
    _check_model(model)
    return _chosen(model, matrices.survey(model), recipe)


def pack(model: nn.Module, recipe: Recipe, quantise: Callable[[str, Tensor], MXTensor]) -> list[str]:
    """`patch`, with the codes and scales that `quantise` gives for a layer's name and its weight, [out, in].

    Returns warnings about layers that had to be left.
    """
    _check_model(model)
    if any(isinstance(module, MXLinear) for module in model.modules()):
        raise ValueError("model must not be quantised already, but it has MX weights, from a patch or its checkpoint")
    survey = matrices.survey(model)
    quantised: dict[str, nn.Module] = dict(survey.apart)
    for name, layer in _chosen(model, survey, recipe).items():
        quantised[name] = matrices.packed(layer, quantise(name, matrices.weight_of(layer)), recipe)
    install(model, quantised)
    return [] if _model_type(model) in ARCHITECTURES else list(survey.warnings())


def apply_recipe(model: nn.Module, recipe: Recipe, calibrator: Calibrator) -> list[str]:
    """`pack`, by the recipe's method."""
    if recipe.method == "rtn" or any(isinstance(module, MXLinear) for module in model.modules()):  # which is refused
        return pack(model, recipe, lambda _, weight: quantize_weight(weight, recipe))
    weights, smoothing, fallbacks = calibrator.quantise(model, chosen_layers(model, recipe), recipe)
    left = pack(model, recipe, lambda name, _: weights[name])
    smoothing.apply_to_norms(model)
    return left + fallbacks


def patch(model: _Model, recipe: Recipe | None = None, *, calibration: Tensor | None = None) -> _Model:
    """Make a Hugging Face language model run on our operators, in place.

    With a recipe, the decoder's linear layers and experts keep MX weights, frozen, and let go of their own. If it has
    activations, no gradient passes those layers. It warns of layers that it must leave, such as those whose weight the
    model reads directly. Without a recipe nothing is quantised, and the state dict stays the same.

    In Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE, each residual add is fused with the norm that follows it; across
    layers, only in eager inference. With activations, the norms and SwiGLU quantise as well. DeepSeek-V4 gets our
    hyper-connections, residual mix and norms. Other architectures keep their own norms.

    With the method "gptq", it calibrates on the token ids in `calibration`, [tokens] or [samples, tokens], or else on
    text that the model writes. It warns of layers that it had to round to nearest. With FP4 activations it also
    smooths, which gives the norms new weights.

    It returns the model, which on any error is left as it was.
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe or None, got {type(recipe).__name__}")
    _check_model(model)
    if calibration is not None and (recipe is None or recipe.method != "gptq"):
        raise ValueError(f"calibration needs a recipe with the method 'gptq', got {recipe}")
    if recipe is not None:
        samples = None if calibration is None else from_ids(model, calibration, recipe)
        for warning in apply_recipe(model, recipe, Calibrator(samples)):
            warnings.warn(warning, stacklevel=2)
    elif _model_type(model) not in (*ARCHITECTURES, deepseek.MODEL_TYPE):
        name = type(model).__name__
        warnings.warn(f"patch changes nothing in {name} without a recipe, as it has no fused norms", stacklevel=2)
    elif any(isinstance(module, MXLinear) for module in model.modules()):
        raise ValueError("model must not be quantised already, but it has MX weights, from a patch or its checkpoint")
    else:
        install(model, {})
    return model


def install(model: nn.Module, quantised: Mapping[str, Any]) -> None:
    """Put these in place of the modules that they name, experts before their layers, and fuse what can be fused."""
    if _model_type(model) in ARCHITECTURES:
        return _install_fused(model, quantised)
    if _model_type(model) == deepseek.MODEL_TYPE:
        deepseek.patch(model)
    _swap(model, quantised)


def _swap(model: nn.Module, swaps: Mapping[str, nn.Module]) -> None:
    for name, module in swaps.items():
        model.set_submodule(name, module.train(model.get_submodule(name).training))


def _install_fused(model: nn.Module, quantised: Mapping[str, Any]) -> None:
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

    _swap(model, swaps)  # nothing can fail from here on
    if quantised:
        decoding.install(model)
    following = [*(layer.input_layernorm for layer in layers.values()), decoder.norm][1:]
    for layer, next_norm in zip(layers.values(), following, strict=True):
        layer.forward = partial(quantised_layer_forward if quantised else layer_forward, layer, next_norm)
        for mlp in (part for part in layer.mlp.modules() if hasattr(part, "down_proj")):  # itself, or its experts
            if getattr(mlp.down_proj, "quantizer", None) and mlp.config.hidden_act in ("silu", "swish"):
                mlp.forward = partial(mlp_forward, mlp)
