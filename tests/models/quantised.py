"""Small checkpoints to quantise, and ways to look into and damage them."""

import json

import safetensors.torch
import torch

import uncann
from tests.models.obfuscated import save_plain

IDS = torch.arange(1, 25).view(2, 12)
LAYOUTS = ["compressed-tensors", "modelslim"]
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DOWN = "model.layers.0.mlp.down_proj"


def save_even(folder, model_type="llama", **settings):
    """In bfloat16, with widths that are multiples of 32."""
    return save_plain(folder, model_type, torch.bfloat16, **{"intermediate_size": 96} | settings)


def rounded(weight, fmt):
    return uncann.mx_quantize(weight, fmt).dequantize(torch.bfloat16)


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def read(path):
    return json.loads(path.read_text())


def edit_tensor(folder, name, change):
    """`change` maps the tensor to the tensors that take its place. Returns the shard's name."""
    for path in folder.glob("*.safetensors"):
        if name in (tensors := {key: held.clone() for key, held in safetensors.torch.load_file(path).items()}):
            replacements = change(tensors.pop(name))
            safetensors.torch.save_file(tensors | replacements, path)
            return path.name
    raise KeyError(name)
