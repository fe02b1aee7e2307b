"""Qwen3-MoE's experts as MX checkpoints store them: each with linear layers of its own."""

from typing import Any

import torch
from torch import Tensor, nn

MODEL_TYPE = "qwen3_moe"


class Experts(nn.ModuleList):
    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`sum(weights[t, k] * experts[chosen[t, k]](x[t]) for k)`, for each token t."""
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, slots = torch.where(chosen == expert)
            total.index_add_(0, tokens, (self[expert](x[tokens]) * weights[tokens, slots, None]).to(total.dtype))
        return total


def separate(skeleton: Any) -> None:
    """transformers stacks a layer's experts in two parameters."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

    config = skeleton.config
    with torch.device("meta"):
        for layer in skeleton.model.layers:
            if hasattr(layer.mlp, "experts"):
                count = len(layer.mlp.experts.down_proj)
                layer.mlp.experts = Experts(Qwen3MoeMLP(config, config.moe_intermediate_size) for _ in range(count))
