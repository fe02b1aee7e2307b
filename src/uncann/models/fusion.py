"""The layers that vLLM and vllm-ascend run as one, and so load only if all or none of them are quantised.

The groups were read from the model files of vLLM 0.35 and vllm-ascend 0.35.
"""

import collections
import re
from collections.abc import Iterable

_ATTENTION = ("q_proj", "k_proj", "v_proj")
_GROUPS = [
    (*_ATTENTION, "b_proj", "f_a_proj", "g_a_proj"),  # Kimi's delta attention
    (*_ATTENTION, "b_proj", "f_a_proj"),
    (*_ATTENTION, "output_gate_proj"),
    _ATTENTION,
    ("q_proj", "k_proj", "g_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),  # latent attention
    ("in_proj_qkv", "in_proj_z"),  # Qwen3.5's gated delta net
    ("in_proj_b", "in_proj_a"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("wq_a", "wkv"),  # DeepSeek-V4's attention,
    ("wkv", "wgate"),  # and its compressor
    ("wk", "weights_proj"),  # the indexer of sparse attention
    ("index_q_proj", "index_k_proj"),
    ("key_proj", "value_proj"),
    ("input_mix_weight_down", "block_inject_weight"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
]
"""Names of neighbours. A layer belongs to the first group that is there in full."""
_GATED = {"olmo_hybrid", "step5", "kimi_k3"}
"""Architectures whose attention has its `g_proj` in the group. Others keep theirs apart."""
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.+)")
"""A name within an expert: the experts' module, the number, and the rest."""


def experts_of(layer: str) -> str | None:
    """The name of the experts that this layer is a part of."""
    return found[1] if (found := EXPERT.fullmatch(layer)) else None


def groups(layers: Iterable[str], model_type: str) -> list[list[str]]:
    experts, neighbours = collections.defaultdict(list), collections.defaultdict(set)
    for layer in sorted(layers):
        parent, _, last = layer.rpartition(".")
        if owner := experts_of(layer):
            experts[owner].append(layer)
        else:
            neighbours[parent].add(last)
    found, is_gated = list(experts.values()), model_type.removesuffix("_text") in _GATED
    for parent, names in neighbours.items():
        for group in _GROUPS:
            if names.issuperset(group):
                has_gate = is_gated and "g_proj" in names and group[-1] in ("v_proj", "kv_a_proj_with_mqa")
                members = [*group, "g_proj"] if has_gate else group
                found.append([f"{parent}.{name}" for name in members])
                names.difference_update(members)
    return found
