"""Quantises a tiny model, loads the output in transformers, and compares it with the model of our decoded weights."""

import shutil
from typing import NamedTuple

import pytest
import safetensors.torch
import torch

import uncann
from tests.models.sweep import tiny
from uncann.models.quantizing import quantize
from uncann.models.rehearsal import CANNOT_LOAD
from uncann.mx.formats import FORMATS


class Outcome(NamedTuple):
    verdict: str
    """One of loads, warned and refused. Whatever else happens is a failed assertion."""
    why: str = ""


def same_bits(a, b):
    """Some buffers start as infinities, and some unused weights as whatever was in memory."""
    return a.dtype == b.dtype and torch.equal(*(t.flatten().contiguous().view(torch.uint8) for t in (a, b)))


def _decode(plain, out, decoded, fmt):
    """Writes the plain checkpoint with each quantised weight replaced by what our own decoder makes of the output."""
    stored = safetensors.torch.load_file(out / "model.safetensors")
    tensors = safetensors.torch.load_file(plain / "model.safetensors")
    dtype = max(tensors.values(), key=torch.numel).dtype

    def weight(layer):
        if f"{layer}.weight_scale" not in stored:
            return stored[f"{layer}.weight"]
        codes = stored.get(f"{layer}.weight_packed", stored.get(f"{layer}.weight"))
        return uncann.MXTensor(codes.view(FORMATS[fmt].dtype), stored[f"{layer}.weight_scale"], fmt).dequantize(dtype)

    for name, before in tensors.items():
        parent, _, last = name.rpartition(".")
        if last == "weight":
            after = weight(parent)
            is_conv1d = f"{parent}.weight_scale" in stored and parent.endswith((".c_attn", ".c_proj", ".c_fc"))
            after = after.T.contiguous() if is_conv1d and plain.name in ("gpt2", "gpt-sw3", "openai-gpt") else after
        elif name in stored:
            after = stored[name]
        else:  # stacked experts, which Llama 4 stores transposed
            parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else ("down_proj",)
            after = torch.stack([torch.cat([weight(f"{parent}.{e}.{p}") for p in parts]) for e in range(len(before))])
            after = after.mT.contiguous() if "feed_forward.experts" in name and "llama4" in str(plain) else after
        # FP4 errs by 12% of a normal matrix's norm. A layer under another's name would by 141%.
        assert same_bits(after, before) or (after - before).float().norm() <= 0.3 * before.float().norm(), name
        tensors[name] = after.to(before.dtype)
    shutil.copytree(plain, decoded)
    safetensors.torch.save_file(tensors, decoded / "model.safetensors", {"format": "pt"})


def _load(auto, folder):
    torch.manual_seed(0)
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not report["mismatched_keys"] and not report["error_msgs"], report
    return model, set(report["missing_keys"]), {name.rpartition(".")[0] for name in report["unexpected_keys"]}


def _compare(auto, out, decoded, recipe):
    (expected, absent, unused), (found, missing, unexpected) = _load(auto, decoded), _load(auto, out)
    assert missing <= absent, f"left random: {sorted(missing - absent)[:3]}"
    assert bool(unexpected) <= bool(unused), f"not loaded: {sorted(unexpected)[:3]}"
    if hasattr(found.config, "_is_quantized"):  # Mamba then takes the same product in another order
        expected.config._is_quantized = True
    ours, theirs = tiny.logits(expected), tiny.logits(found)
    if hasattr(found, "ct_decompress_hook"):  # there was no forward pass, at which it decodes
        found.hf_quantizer.compressor.decompress_model(found)
    loaded = found.state_dict()
    restacked = {name for name in expected.state_dict() if name not in loaded}
    assert all(".experts." in name for name in restacked), restacked
    for name, weight in expected.state_dict().items():
        if name not in restacked:  # compressed-tensors adds a zero point, which takes the sign off a zero
            assert same_bits(loaded[name].to(weight.dtype) + 0, weight + 0), f"{name} differs"
    if ours is None:
        return
    error = (theirs.float() - ours.float()).norm() / ours.float().norm()
    # With the same weights and code the logits are equal. Llama 4's experts run other products, which round otherwise.
    # Quantised activations are no part of `ours`: their logits need only be nearer than unrelated ones, at 1.41.
    assert error <= (1.0 if recipe.activations else 0.02 if restacked else 0), f"the logits differ by {error:.3g}"


def outcome(model_type, plain, recipe):
    """`plain` holds the saved model, and the other folders are made beside it."""
    out, decoded = (plain.with_name(f"{name}-{recipe.weights}-{recipe.activations}") for name in ("out", "decoded"))
    try:
        done = quantize(plain, out, recipe)
    except ValueError as error:
        return Outcome("refused", str(error).replace(str(plain), "MODEL"))
    _decode(plain, out, decoded, recipe.weights)
    with torch.compiler.set_stance("force_eager"):  # compressed-tensors would compile its FP4 packing
        if doubts := [doubt for doubt in done.warnings if doubt.startswith(CANNOT_LOAD)]:
            (auto := tiny.auto_classes(model_type)[-1]).from_pretrained(decoded)
            with pytest.raises((AssertionError, RuntimeError, ValueError, OSError)):  # so the warning is true
                auto.from_pretrained(out)
                _compare(auto, out, decoded, recipe)
            return Outcome("warned", doubts[0].removeprefix(CANNOT_LOAD).removeprefix(", as").strip())
        for auto in tiny.auto_classes(model_type):
            _compare(auto, out, decoded, recipe)
    return Outcome("loads")


def outcomes(model_type, root, recipes, dtype=torch.bfloat16):
    """One for each recipe."""
    if (config := tiny.tiny_config(model_type)).is_encoder_decoder:  # it is refused before its weights are looked at
        config.save_pretrained(root / model_type)
        safetensors.torch.save_file({"weight": torch.zeros(1)}, root / model_type / "model.safetensors")
    else:
        tiny.tiny_model(model_type, dtype).save_pretrained(root / model_type)
    return [outcome(model_type, root / model_type, recipe) for recipe in recipes]
