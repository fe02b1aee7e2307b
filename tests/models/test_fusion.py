"""Layers that a reader runs as one are quantised all or none, and the command says what each reader will do."""

import json

import pytest
import safetensors.torch
import torch

from tests.models.quantised import MOE, read, save_even
from tests.models.sweep.tiny import tiny_model
from uncann.models import Recipe, fusion
from uncann.models.quantizing import quantize

FP4, FP8 = Recipe("e2m1", "e2m1", activation_rounding="round"), Recipe("e4m3", "e4m3")


def groups_of(names, model_type="any"):
    found = fusion.groups([f"layers.0.part.{name}" for name in names.split()], model_type)
    return sorted(" ".join(layer.removeprefix("layers.0.part.") for layer in group) for group in found)


def test_groups_go_by_all_of_a_layers_neighbours():
    assert groups_of("q_proj k_proj v_proj o_proj g_proj") == ["q_proj k_proj v_proj"]
    assert groups_of("q_proj k_proj v_proj g_proj", "olmo_hybrid") == ["q_proj k_proj v_proj g_proj"]
    assert groups_of("q_proj kv_a_proj_with_mqa kv_b_proj") == []
    assert groups_of("in_proj_a in_proj_b in_proj_qkv in_proj_z") == ["in_proj_b in_proj_a", "in_proj_qkv in_proj_z"]
    assert groups_of("experts.0.w1 experts.1.w2 w1 w2 w3") == ["experts.0.w1 experts.1.w2", "w1 w3"]


@pytest.mark.parametrize(
    ("layout", "recipe", "width", "reason"),
    [("compressed-tensors", FP4, 48, "a multiple of 32"), ("modelslim", FP8, 96, "a multiple of 64")],
)
def test_one_ragged_projection_takes_all_the_experts(tmp_path, layout, recipe, width, reason):
    plain = save_even(tmp_path / "plain", "qwen3_moe", **MOE | {"moe_intermediate_size": width})
    done = quantize(plain, tmp_path / "out", recipe, layout=layout)
    experts = [layer for why, layers in done.unquantised.items() if reason in why for layer in layers]
    assert done.layers == 2 * 4 and len(experts) == 2 * 3 * 3 and sorted(experts) == list(done.recipe.skip)


def test_a_float64_layer_takes_its_group(tmp_path):
    (plain := tmp_path / "plain").mkdir()
    weights = {f"blocks.0.{name}.weight": torch.randn(8, 64) for name in ("wq", "wk", "wo")}
    weights["blocks.0.wv.weight"] = torch.randn(8, 64).double()
    safetensors.torch.save_file(weights, plain / "model.safetensors")
    (plain / "config.json").write_text('{"model_type": "novel"}')
    done = quantize(plain, tmp_path / "out", FP8)
    assert done.unquantised["fused with a layer that is left: float64"] == ["blocks.0.wk", "blocks.0.wq"]
    assert done.layers == 1 and "does not know this architecture" in done.warnings[0]


@pytest.mark.parametrize(
    ("model_type", "layout", "skip", "reader"),
    [
        ("llama", "compressed-tensors", "k_proj", "vLLM and vllm-ascend will refuse"),
        ("llama", "compressed-tensors", "layers.1.mlp.up_proj", "vLLM and vllm-ascend will refuse"),
        ("deepseek_v3", "modelslim", "q_a_proj", "vllm-ascend will refuse"),
        ("qwen3_5_text", "modelslim", "in_proj_z", "vllm-ascend will refuse"),
    ],
)
def test_a_skip_that_splits_a_group_warns(tmp_path, model_type, layout, skip, reader):
    tiny_model(model_type).save_pretrained(tmp_path / "plain")
    done = quantize(tmp_path / "plain", tmp_path / "split", Recipe("e4m3", "e4m3", skip=[skip]), layout=layout)
    (warning,) = done.warnings
    assert warning.startswith(reader) and skip in warning
    whole = Recipe("e4m3", "e4m3", skip=["layers.0"])
    assert quantize(tmp_path / "plain", tmp_path / "whole", whole, layout=layout).warnings == []


@pytest.mark.parametrize(("fmt", "words"), [("e2m1", "refuse FP4"), ("e4m3", "refuse FP8")])
def test_weights_alone_are_not_what_every_reader_runs(tmp_path, fmt, words):
    (warning,) = quantize(save_even(tmp_path / "plain"), tmp_path / "out", Recipe(fmt)).warnings
    assert words in warning and "do not hold there" in warning


def test_experts_that_stay_stacked_are_named_as_vllm_asks_for_them(tmp_path):
    tiny_model("gpt_oss").save_pretrained(plain := tmp_path / "plain")
    for name, layout in (("vllm", "compressed-tensors"), ("ascend", "modelslim")):
        (warning,) = quantize(plain, tmp_path / name, FP8, layout=layout).warnings
        assert warning.startswith("48% of the weights stay unquantised") and "--split-experts" in warning
    first = "model.layers.0.mlp.experts.0.gate_proj"
    assert first in read(tmp_path / "vllm" / "config.json")["quantization_config"]["ignore"]
    assert read(tmp_path / "ascend" / "quant_model_description.json")[f"{first}.weight"] == "FLOAT"


def test_an_input_that_transformers_would_fill_at_random_is_warned_of(tmp_path):
    tiny_model("gpt_neox").save_pretrained(plain := tmp_path / "plain")
    (plain / "config.json").write_text(json.dumps(read(plain / "config.json") | {"intermediate_size": 32}))
    assert "nor the input: by its config" in quantize(plain, tmp_path / "out", FP8).warnings[0]
    (plain / "config.json").write_text(json.dumps(read(plain / "config.json") | {"num_hidden_layers": 9}))
    with pytest.raises(ValueError, match=r"it lacks \d+ of its tensors, such as gpt_neox.layers.2"):
        quantize(plain, tmp_path / "more", FP8)
