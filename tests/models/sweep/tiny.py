"""A tiny random model of each architecture that generates text: its default configuration, shrunk by its keys' names.

A head keeps its size where it can, as rotary sections and latent attention are tied to that.
"""

import copy
import re

import torch
import transformers
from torch.utils._pytree import tree_map_only
from transformers.models.auto import modeling_auto

from tests.models.sweep.settings import EXTRA_INPUTS, NO_FORWARD, REPAIRS, SETTINGS

AUTO_CLASSES = {
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMultimodalLM: modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForSpeechSeq2Seq: modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
MODEL_TYPES = sorted(set().union(*AUTO_CLASSES.values()))
VOCABULARY, HEADS, LAYERS, MOST_WEIGHTS = 320, 2, 2, 60_000_000

_WIDTH = ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim", "dim")
_SIZE = re.compile(r"size|dim|width|d_model|n_embd")
_TEXT_WIDTH = ("out_hidden_size", "text_hidden_size", "adapter_out_dim", "output_dim")
_HEADS = re.compile(r"(^|_)heads$|(^|_)(n|num)_head$")
_QUERY_HEADS = re.compile(r"(num|n|decoder|encoder)?_?(attention_)?heads?$")
_LAYERS = re.compile(r"((num|n)_(\w+_)?layers?|layers|depth|num_blocks|(en|de)coder_layers)$")
_LAYER_NUMBERS = re.compile(r"(_indexes|_indices|layer_ids|^(moe|index|mlp_only|rope_scaling|cross_attention)_layers)$")
_TOKEN = re.compile(r"(?!num|max|n_).*(_id|_index|token_ids)$")
_LIMITS = {
    r"vocab_size|vocabulary_size": VOCABULARY,
    r"((?<!length)_per_tok|experts_per_token|top_?k|moe_k|active_experts)$": 2,
    r"(n_group|topk_group|n_groups|expert_group)$": 1,
    r"heads_per_layer$": HEADS,
    r"shared_experts?$": 1,
    r"experts?(_num)?$": 4,
    r"intermediate|ffn|d_ff|dim_ff|n_inner|mlp_dim|dff|inner_hidden|lora_rank|lowrank|d_inner": 64,
    r"projector_hidden|projection_hidden|downsample_hidden|merged_hidden|moe_hidden|expert_dim|per_layer_input": 64,
    r"(first_k_dense_replace|num_dense_layers|dense_layers)$": 1,
}


def _is_count(value):
    return type(value) is int and value > 0


def _each(change, value):
    """Many settings are either one number or a list of them."""
    if isinstance(value, list | tuple):
        return [_each(change, item) for item in value]
    return change(value) if _is_count(value) else value


def _at_most(limit, value):
    return _each(lambda count: min(count, limit), value)


def _narrowed(settings):
    """The changes that leave `HEADS` heads, and a width that is a multiple of 64."""
    width = next((settings[key] for key in _WIDTH if _is_count(settings.get(key))), 0)
    if width <= 128:
        return {}
    heads = next((value for key, value in settings.items() if _QUERY_HEADS.match(key) and _is_count(value)), None)
    old_size = width // heads if heads else 64
    size = old_size if old_size in (32, 64, 96, 128) else 64
    changes = {key: HEADS * size for key, value in settings.items() if value == width and _SIZE.search(key)}
    changes |= {key: _at_most(HEADS, value) for key, value in settings.items() if _HEADS.search(key)}
    head_dim = settings.get("head_dim", 0)
    follows_width = head_dim == old_size != 256 and "qk_rope_head_dim" not in settings
    if head_dim is None or follows_width:
        changes["head_dim"] = size
    return changes


def _shallower(settings, count):
    """Keeps the first layer of each kind. Returns how many that is, and the changes to what describes the layers."""
    lists = {key: value for key, value in settings.items() if isinstance(value, list | tuple)}
    numbers = {key: value for key, value in lists.items() if _LAYER_NUMBERS.search(key)}
    per_layer = {key: value for key, value in lists.items() if len(value) == count and key not in numbers}
    overrides = {int(layer): value for layer, value in (settings.get("per_layer_config") or {}).items()}

    traits = [value for value in per_layer.values() if len(set(map(str, value))) <= 6]
    traits += [[layer in value for layer in range(count)] for value in numbers.values()]
    first = {str([trait[layer] for trait in traits]): layer for layer in reversed(range(count))}
    kept = sorted(first.values())[:4] if len(first) >= LAYERS else list(range(LAYERS))

    changes = {key: [value[layer] for layer in kept] for key, value in per_layer.items()}
    changes |= {key: [new for new, old in enumerate(kept) if old in value] for key, value in numbers.items()}
    if overrides:
        changes["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    if "kv_source_layers" in per_layer:
        sources = changes["kv_source_layers"]
        changes["kv_source_layers"] = [sum(layer <= source for layer in kept) - 1 for source in sources]
    return len(kept), changes


def _limited(key, value, tokens):
    if _TOKEN.match(key):
        return _each(lambda old: old if old < 256 else tokens.setdefault(old, VOCABULARY - 1 - len(tokens)), value)
    limit = next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, key)), None)
    return _at_most(limit, value) if limit else value


def _shrunk(settings, tokens):
    """`tokens` maps the special tokens' numbers to new ones, and is shared by all the parts of a model."""
    new = settings | _narrowed(settings)
    for key, count in settings.items():
        if _LAYERS.match(key) and _is_count(count) and count > LAYERS and _limited(key, count, tokens) == count:
            layers, changes = _shallower(settings, count)
            new |= changes | {key: layers}
    new = {key: _limited(key, value, tokens) for key, value in new.items()}

    for layer, override in (new.pop("per_layer_config", None) or {}).items():
        small = _shrunk(settings | override | {"per_layer_config": None}, tokens)
        new.setdefault("per_layer_config", {})[layer] = {key: small[key] for key in override}

    parts = [key for key, value in new.items() if isinstance(value, dict) and re.search("config|args", key)]
    parts = {key: _shrunk(new[key], tokens) for key in parts if key != "per_layer_config"}
    if text_width := parts.get("text_config", {}).get("hidden_size"):
        for part in parts.values():
            part |= {key: text_width for key in _TEXT_WIDTH if key in part}
    return new | parts


def _merged(settings, changes):
    if not (isinstance(settings, dict) and isinstance(changes, dict)):
        return changes
    return settings | {key: _merged(settings.get(key), value) for key, value in changes.items()}


def tiny_config(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    before, after = copy.deepcopy(SETTINGS.get(model_type, ({}, {})))  # configurations change what they are given
    settings = _shrunk(kind(**before).to_dict(), {})
    settings.pop("model_type", None)
    return kind(**_merged(settings, after))


def auto_classes(model_type):
    """Those that load it. The last has the whole model, and is the one to save."""
    return [auto for auto, names in AUTO_CLASSES.items() if model_type in names]


def tiny_model(model_type, dtype=torch.bfloat16):
    return _built(model_type, auto_classes(model_type)[-1], lambda: tiny_config(model_type), dtype)


def tiny_decoder(model_type):
    """The same, but an encoder-decoder's decoder alone, and a model like BERT set to be causal."""

    def configure():
        config = tiny_config(model_type)
        for flag in {"is_decoder", "causal"} & vars(config).keys():
            setattr(config, flag, True)
        return config

    auto = auto_classes(model_type)[0 if configure().is_encoder_decoder else -1]
    return _built(model_type, auto, configure, torch.bfloat16)


def has_decoder(model_type):
    """MusicGen is listed as causal, but its auto class cannot build it."""
    is_causal = model_type in AUTO_CLASSES[transformers.AutoModelForCausalLM]
    return (is_causal and not model_type.startswith("musicgen")) or not tiny_config(model_type).is_encoder_decoder


def _built(model_type, auto, configure, dtype):
    with torch.device("meta"):
        weights = sum(p.numel() for p in auto.from_config(configure()).parameters())
    assert weights <= MOST_WEIGHTS, f"{weights} weights"
    torch.manual_seed(0)
    model = auto.from_config(configure(), dtype=dtype).eval()
    if model_type in REPAIRS:
        REPAIRS[model_type](model)
    with torch.no_grad():  # some layers start as zeros or ones, which would hide a mix-up
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(0.02 * torch.randn_like(parameter))
    return model


def logits(model):
    """Of one forward pass on fixed inputs, or None for the types in `NO_FORWARD`."""
    model_type = model.config.model_type
    if model_type in NO_FORWARD:
        return None
    ids = torch.arange(3, 20)[None]
    inputs = {"input_ids": ids} | (EXTRA_INPUTS[model_type](model.config, ids) if model_type in EXTRA_INPUTS else {})
    model = getattr(model, "thinker", model)  # a model that also speaks has no forward pass of its own
    dtype = next(weight.dtype for weight in model.parameters() if weight.itemsize > 1)  # `model.dtype` may be FP8
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return model(**inputs, use_cache=False).logits
