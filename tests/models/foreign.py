"""Small checkpoints as other tools write them.

tests/data has one export of amd-quark 0.13 and one of nvidia-modelopt 0.49, of random models. In each, `decoded.json`
has a digest of every quantised layer as that tool decodes it. The others are assembled here from random bytes.
"""

import hashlib
import shutil
from pathlib import Path

import safetensors.torch
import torch

from tests.models.obfuscated import edit_json
from tests.models.test_deepseek import tiny_deepseek
from tests.models.tiny import byte_tokenizer, tiny_model
from uncann.models.modules import MXLinear
from uncann.mx.tensor import wrap

DATA = Path(__file__).parents[1] / "data"
EXPORTS = {"quark": "quark-0.13", "modelopt": "modelopt-0.49"}
DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "activation_scheme": "dynamic"}
DEEPSEEK |= {"weight_block_size": [128, 128]}
_IN_FP8 = ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "shared_experts.w1", "shared_experts.w2", "shared_experts.w3")


def _bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _save(folder, model, change, **settings):
    model.to(torch.bfloat16).save_pretrained(folder)
    stored = safetensors.torch.load((path := folder / "model.safetensors").read_bytes())
    changed = {key: value for name, tensor in stored.items() for key, value in change(name, tensor).items()}
    safetensors.torch.save_file(changed, path, {"format": "pt"})
    edit_json(folder / "config.json", **settings)


def _gpt_oss(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}
    shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
    return {f"{name}_blocks": _bytes(0, 256, *shape, 16), f"{name}_scales": _bytes(119, 124, *shape)}


def _deepseek(name, tensor):
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    layer = (name := name.replace(".attn.norm.", ".attn.kv_norm.")).removesuffix(".weight")
    if ".experts." in name:
        rows, width = tensor.shape
        codes, scales = _bytes(0, 256, rows, width // 2).view(torch.int8), _bytes(119, 123, rows, width // 32)
    elif layer.endswith(_IN_FP8):
        codes = (100 * torch.randn(tensor.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = _bytes(114, 118, *(-(-size // 128) for size in tensor.shape))
    else:
        return {name: tensor}
    return {name: codes, f"{layer}.scale": scales.view(torch.float8_e8m0fnu)}


def save_foreign(folder, source, experts=None):
    torch.manual_seed(0)
    if source == "gpt-oss":
        sizes = {"num_hidden_layers": 1, "num_experts_per_tok": 2, "intermediate_size": 128}
        description = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
        model = tiny_model("gpt_oss", **sizes, num_local_experts=experts or 3)
        for name, parameter in model.named_parameters():
            parameter.data.normal_(std=0.2) if name.endswith("proj_bias") else None
        _save(folder, model, _gpt_oss, quantization_config=description)
    elif source == "deepseek":
        sizes = {"hidden_size": 256, "moe_intermediate_size": 64, "q_lora_rank": 64, "head_dim": 64, "o_lora_rank": 128}
        kinds = {"layer_types": ["compressed_sparse_attention", "sliding_attention"], "num_hidden_layers": 2}
        model = tiny_deepseek(**sizes, **kinds, mlp_layer_types=["hash_moe", "moe"], n_routed_experts=experts or 4)
        _save(folder, model, _deepseek, quantization_config=DEEPSEEK, expert_dtype="fp4")
    else:
        shutil.copytree(DATA / EXPORTS[source], folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def packed_layers(model):
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, MXLinear))
    return {name: wrap(layer.codes, layer.scales, layer.fmt) for name, layer in layers}


def digest(weight):
    return hashlib.sha256((weight + 0.0).numpy().tobytes()).hexdigest()[:16]  # adding makes -0 a 0
