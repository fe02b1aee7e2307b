"""`load` on MX checkpoints: ours, other tools', old ones and damaged ones."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import transformers

from tests.models.obfuscated import BOTH, edit_json, greedy, make_store, save_plain, tensors
from tests.models.quantised import DOWN, IDS, LAYOUTS, MOE, edit_tensor, logits, read, rounded, same_bits, save_even
from tests.models.test_patching import simulated
from tests.models.tiny import tiny_model
from tests.release import decoded_digest, recorded
from uncann.models import Recipe, load, patch
from uncann.models.modules import MXLinear
from uncann.models.obfuscating import obfuscate
from uncann.models.quantizing import quantize
from uncann.mx.tensor import wrap

DATA = Path(__file__).parents[1] / "data"
SCALES = f"{DOWN}.weight_scale"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    save_even(root / "plain", shard="1GB")
    for layout in LAYOUTS:
        quantize(root / "plain", root / layout, Recipe("e2m1", "e2m1"), layout=layout)
    return root


def decoded(layer):
    return wrap(layer.codes, layer.scales, layer.fmt).dequantize()


@pytest.mark.parametrize(
    ("model_type", "layout", "recipe", "dtype"),
    [
        ("llama", "compressed-tensors", Recipe("e2m1", rounding="floor", skip=["0.mlp"]), torch.float32),
        ("mistral", "compressed-tensors", Recipe("e4m3", "e2m1", activation_rounding="round"), torch.float32),
        ("qwen2", "modelslim", Recipe("e4m3", "e4m3", "rceil"), None),
        ("qwen3", "modelslim", Recipe("e2m1", "e2m1", skip=["o_proj"]), torch.float32),
    ],
)
def test_it_is_the_patched_model_to_the_bit(tmp_path, model_type, layout, recipe, dtype):
    tied = model_type.startswith("qwen")
    plain = save_plain(tmp_path / "plain", model_type, torch.bfloat16, tie_word_embeddings=tied)
    edit_json(plain / "generation_config.json", repetition_penalty=3.0)
    recorded = quantize(plain, tmp_path / "out", recipe, layout=layout).recipe
    (model, tokenizer), expected = load(tmp_path / "out", dtype=dtype), patch(load(plain, dtype=dtype)[0], recorded)
    assert same_bits(logits(model), logits(expected)) and greedy(model, tokenizer) == greedy(expected, tokenizer)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert model.generation_config.repetition_penalty == 3 and not any(m.training for m in model.modules())


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
def test_a_mixture_of_experts_runs_as_its_decoded_weights_do(tmp_path, fmt):
    plain = save_even(tmp_path / "plain", "qwen3_moe", mlp_only_layers=[0], **MOE)
    quantize(plain, tmp_path / "out", Recipe(fmt))
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    for name, weight in expected.named_parameters():
        weight.data = rounded(weight, fmt).float() if "_proj" in name else weight.data
    model = load(tmp_path / "out", dtype=torch.float32)[0]
    torch.testing.assert_close(logits(model), logits(expected))
    assert isinstance(model.model.layers[1].mlp.experts[2].up_proj, MXLinear)
    patched, tokenizer = load(plain, dtype=torch.float32)
    stack = weakref.ref(patched.model.layers[1].mlp.experts.down_proj.untyped_storage())
    gc.collect()
    gc.disable()  # the floats must go at once, and not when a collection happens to run
    try:
        patch(patched, Recipe(fmt))
        assert stack() is None
    finally:
        gc.enable()
    assert same_bits(logits(patched), logits(model))
    assert greedy(patched, tokenizer, count=3) == greedy(expected, tokenizer, count=3)


def test_a_mixture_of_experts_stays_stacked_unless_it_is_quantised():
    model = tiny_model("qwen3_moe", num_hidden_layers=1, **MOE)
    names, expected = list(model.state_dict()), logits(model)
    with pytest.raises(ValueError, match="skip must name"):
        patch(model, Recipe("e2m1", skip=["experts.3"]))
    assert list(patch(model).state_dict()) == names
    torch.testing.assert_close(logits(model), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_obfuscated_model_keeps_its_lock_and_its_codes(root, tmp_path, monkeypatch, layout):
    monkeypatch.setenv("UNCANN_KEY_DIR", make_store(tmp_path / "keys"))
    obfuscate(root / "plain", tmp_path / "locked", **BOTH, cmd=2)
    quantize(tmp_path / "locked", out := tmp_path / "out", Recipe("e2m1", "e2m1"), layout=layout)
    assert greedy(*load(out, dtype=torch.float32)) == greedy(*load(root / layout, dtype=torch.float32))
    (out / "obfuscation.json").unlink()
    with pytest.raises(ValueError, match="has obfuscated weights"):
        load(out)


def test_a_checkpoint_that_compressed_tensors_wrote_with_two_schemes(eagerly, root, tmp_path):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, tokenizer = load(root / "plain")
    groups = {"MXFP4A16": ["Linear"], "MXFP8A16": ["re:.*self_attn"]}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*1.mlp.up_proj"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            blocks = layer.weight.detach().unflatten(1, (-1, 32))
            layer.weight_scale.data = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path), compressor.update_config(tmp_path)

    ours, theirs = load(tmp_path)[0], transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (logits(ours) - logits(theirs)).norm() < 0.03 * logits(theirs).norm()  # a few roundings to bfloat16
    layers = {name: layer for name, layer in ours.named_modules() if isinstance(layer, MXLinear)}
    assert len(layers) == 13 and {layer.fmt for layer in layers.values()} == {"e2m1", "e4m3"}
    assert all(same_bits(decoded(layer), theirs.get_submodule(name).weight.float()) for name, layer in layers.items())


@pytest.mark.parametrize(
    ("layout", "rules"), [("compressed-tensors", ("even", "rint")), ("modelslim", ("floor", "round"))]
)
def test_without_our_recipe_activations_follow_the_layouts_reader(root, tmp_path, layout, rules):
    folder = shutil.copytree(root / layout, tmp_path / "copy", ignore=shutil.ignore_patterns("mx_recipe.json"))
    quantizer = load(folder)[0].model.layers[0].input_layernorm.quantizer
    assert tuple(quantizer.values()) == ("e2m1", *rules)


@pytest.mark.parametrize(
    ("layout", "recipe"),
    [("compressed-tensors", Recipe("e2m1", skip=[DOWN])), ("modelslim", Recipe("e4m3", "e4m3", "rceil"))],
)
def test_checkpoints_of_the_first_release_open(layout, recipe):
    model, tokenizer = load(folder := DATA / f"{layout}-v1", dtype=torch.float32)
    expected = read(DATA / "checkpoints-v1.json")[layout]
    layer = model.model.layers[0].mlp.up_proj
    assert layer.recipe == recipe and decoded(layer)[0].tolist() == expected["row"]
    assert same_bits(layer.scales, tensors(folder)["model.layers.0.mlp.up_proj.weight_scale"])
    assert decoded_digest(model) == recorded("decoded")[folder.name]
    assert greedy(model, tokenizer) == expected["tokens"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: {}, f"lacks 1 of its tensors, such as {SCALES}"),
        (lambda scales: {SCALES: scales.T.contiguous()}, rf"{SCALES} must be \(64, 3\), got \(3, 64\)"),
        (lambda scales: {SCALES: scales.float()}, f"{SCALES} must be U8 or F8_E8M0, got F32"),
        (lambda scales: {SCALES: scales, f"{DOWN}.weight_offset": scales + 1}, f"it holds {DOWN}.weight_offset"),
    ],
)
def test_bad_scales(root, tmp_path, layout, change, message):
    file = edit_tensor(shutil.copytree(root / layout, tmp_path / "copy"), SCALES, change)
    with pytest.raises(ValueError, match=f"{file}: .*{message}"):
        load(tmp_path / "copy")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"group_size": 32', '"group_size": 16', "group_size is 32, got 16"),
        ("config.json", '"float"', '"int"', "must be MXFP4 or MXFP8"),
        ("config.json", '"compressed"', '"frozen"', "quantization_status"),
        ("config.json", '"ignore"', '"version": "0.13.0", "ignore"', "4 times too small"),
        ("config.json", '"ignore"', '"kv_cache_scheme": {"num_bits": 8}, "ignore"', "kv_cache_scheme"),
        ("config.json", '"Linear"', '"re:("', "damaged"),
        ("config.json", '"Linear"', '"Conv2d"', "quantises none"),
        ("config.json", '"config_groups"', '"groups"', "damaged"),
        ("config.json", '"silu"', '"SiLU"', "'SiLU' is unknown"),
        ("mx_recipe.json", '"weights": "e2m1"', '"weights": "e4m3"', "must agree with config.json"),
        ("mx_recipe.json", '"floor"', "7", "damaged"),
        ("mx_recipe.json", "-v1", "-v9", "newer uncann"),
        ("quant_model_description.json", "W4A4_MXFP4", "W8A8_DYNAMIC", "got 'W8A8_DYNAMIC'"),
        ("quant_model_description.json", ": 32", ": 64", "group_size must be 32"),
    ],
)
def test_bad_descriptions(root, tmp_path, file, old, new, message):
    folder = shutil.copytree(root / LAYOUTS[file.startswith("quant")], tmp_path / "copy")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"{file}.*{message}"):
        load(folder)


def test_a_tokenizer_that_would_fail_in_use(root, tmp_path):
    folder = shutil.copytree(root / LAYOUTS[0], tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", model_max_length="2048")
    with pytest.raises(ValueError, match="cannot load the tokenizer of"):
        load(folder)


def test_codes_that_lost_their_description_are_not_taken_for_values(root, tmp_path):
    quantize(root / "plain", tmp_path / "out", Recipe("e4m3"))
    (tmp_path / "out" / "config.json").write_text(json.dumps(read(root / "plain" / "config.json")))
    with pytest.raises(ValueError, match=r"model\.safetensors is (F8_E4M3|U8)"):
        load(tmp_path / "out")


def test_patch_frees_the_original_weights():
    model = tiny_model()
    original = weakref.ref(model.get_submodule(DOWN).weight.untyped_storage())
    patch(model, Recipe("e2m1"))
    gc.collect()
    assert original() is None and model.get_submodule(DOWN).codes.shape == (64, 40)


@pytest.mark.parametrize("training", [True, False])
def test_an_adapter_gets_the_gradient_that_it_would_over_decoded_weights(training):
    plain, recipe, gradients = tiny_model(mlp_bias=True), Recipe("e2m1"), []
    a, b = (0.1 * torch.randn(4, 64)).requires_grad_(), (0.1 * torch.randn(64, 4)).requires_grad_()
    for model in (simulated(plain, recipe), patch(plain, recipe)):
        model.requires_grad_(False).train(training)
        bias = model.get_submodule(DOWN).bias.requires_grad_()
        model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, x, y: y + x[0] @ a.T @ b.T)
        gradients.append(torch.autograd.grad(model(IDS, labels=IDS).loss, (a, b, bias)))
    torch.testing.assert_close(*gradients)
    assert all(gradient.abs().max() > 1e-3 for gradient in gradients[0])
