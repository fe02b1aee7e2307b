"""`patch` for DeepSeek-V4. Its norms are replaced. Its layers and connections stay, and get our forward passes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from uncann.mhc.post import mhc_post
from uncann.mhc.pre import mhc_head, mhc_pre_sinkhorn
from uncann.mhc.shapes import MAX_ITERS, MAX_STREAMS
from uncann.models.modules import RMSNorm, check_replaceable
from uncann.runtime.checks import FLOATS, check_count, check_tensor

MODEL_TYPE = "deepseek_v4"


def connection_forward(module: Any, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    h_in, h_post, h_res = mhc_pre_sinkhorn(
        hidden_streams,
        module.fn,
        module.scale,
        module.base,
        iters=module.hc_sinkhorn_iters,
        hc_eps=module.hc_eps,
        norm_eps=module.input_norm.variance_epsilon,
    )
    return h_post, h_res, h_in


def head_forward(module: Any, x: Tensor) -> Tensor:
    norm_eps = module.input_norm.variance_epsilon
    return mhc_head(x, module.hc_fn, module.hc_scale, module.hc_base, hc_eps=module.eps, norm_eps=norm_eps)


def layer_forward(
    layer: Any,
    hidden_states: Tensor,
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    *others: Any,
    **kwargs: Any,
) -> Tensor:
    kwargs.update(zip(("cache", "position_embeddings")[: len(others)], others, strict=True))
    h_post, h_res, h_in = layer.attn_hc(hidden_states)
    attended, _ = layer.self_attn(
        hidden_states=layer.input_layernorm(h_in), attention_mask=attention_mask, position_ids=position_ids, **kwargs
    )
    streams = mhc_post(hidden_states, h_res, attended, h_post)
    h_post, h_res, h_in = layer.ffn_hc(streams)
    return mhc_post(streams, h_res, layer.mlp(layer.post_attention_layernorm(h_in), input_ids=input_ids), h_post)


def patch(model: Any) -> None:
    decoder, names = model.base_model, {module: name for name, module in model.named_modules()}
    check_count("model's config.hc_mult", model.config.hc_mult, MAX_STREAMS)
    check_count("model's config.hc_sinkhorn_iters", model.config.hc_sinkhorn_iters, MAX_ITERS)
    forwards: dict[Any, Callable[..., Any]] = {}

    def replace(module: Any, kind: str, forward: Callable[..., Any]) -> None:
        check_replaceable(names[module], module, f"DeepseekV4{kind}", forward)
        forwards[module] = forward

    norms = [decoder.norm]
    replace(decoder.hc_head, "HyperHead", head_forward)
    for layer in decoder.layers:
        replace(layer, "DecoderLayer", layer_forward)
        replace(layer.attn_hc, "HyperConnection", connection_forward)
        replace(layer.ffn_hc, "HyperConnection", connection_forward)
        norms += [layer.input_layernorm, layer.post_attention_layernorm]
    for module in [*forwards, *norms]:
        for name, parameter in module.named_parameters(names[module], recurse=False):
            check_tensor(f"model's {name}", parameter, FLOATS)

    for norm in norms:  # nothing can fail from here on
        model.set_submodule(names[norm], RMSNorm(norm, None).train(norm.training))
    for module, forward in forwards.items():
        module.forward = partial(forward, module)
