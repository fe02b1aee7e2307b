"""`uncann eval` refuses, or warns of, what would make its figures mislead."""

import json
import math
import shutil

import pytest
import tokenizers
import torch
import transformers

from tests.cli.conftest import refusal, run  # noqa: F401
from tests.models.obfuscated import edit_json, make_store, tensors
from tests.models.quantised import DOWN, LAYOUTS, MOE, edit_tensor, read, save_even
from uncann.cli.eval import _agreement
from uncann.models import Recipe, load, patch
from uncann.models.quantizing import quantize

# ruff: noqa: F811

SHORT = ("--max-tokens", 8)
FP8 = ("--fmt", "e4m3", *SHORT)
NORM, HEAD, EMBEDDINGS = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_even(tmp_path_factory.mktemp("soundness") / "plain", shard="1GB")


@pytest.fixture
def plain(original, tmp_path):
    return shutil.copytree(original, tmp_path / "plain")


@pytest.fixture
def packed(original, tmp_path):
    quantize(original, tmp_path / "packed", Recipe("e4m3", skip=["o_proj"]))
    return tmp_path / "packed"


def set_last(folder, name, value):
    """An integer is a byte."""

    def change(tensor):
        (tensor.view(torch.uint8) if isinstance(value, int) else tensor).view(-1)[-1] = value
        return {name: tensor}

    return edit_tensor(folder, name, change)


def add(folder, name):
    edit_tensor(folder, NORM, lambda tensor: {NORM: tensor, name: tensor.clone()})


def failure(run, *args):
    """The last line, after those of the progress."""
    status, output, errors = run("eval", *args)
    assert (status, output) == (2, "")
    return errors.splitlines()[-1]


@pytest.mark.parametrize("skips", [["layers"], ["self_attn", "mlp"]])
def test_a_recipe_that_quantises_nothing(refusal, plain, skips):
    assert "has no layer to quantise, as --skip" in refusal("eval", plain, *(f"--skip={skip}" for skip in skips))
    model = load(plain)[0]
    assert patch(model, Recipe("e4m3", skip=skips)) is model


@pytest.mark.parametrize(("name", "value"), [(f"{DOWN}.weight", math.nan), (NORM, math.inf), (EMBEDDINGS, -math.inf)])
def test_a_weight_that_is_not_finite_is_named(refusal, plain, packed, name, value):
    message = f"{plain / set_last(plain, name, value)}: {name} holds a NaN or an Inf"
    assert message in refusal("eval", plain, *FP8) and message in refusal("eval", packed, "--baseline", plain, *SHORT)
    assert not load(plain)[0].get_parameter(name).isfinite().all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "value"),
    [(f"{DOWN}.weight", 0xFF), (f"{DOWN}.weight", 0x7F), (f"{DOWN}.weight_scale", 0xFF), (HEAD, math.nan)],
)
def test_a_nan_in_an_mx_checkpoint_is_named(refusal, original, tmp_path, layout, name, value):
    quantize(original, tmp_path / "out", Recipe("e4m3", "e4m3"), layout=layout)
    set_last(tmp_path / "out", name, value)
    assert f"{name} holds a NaN" in refusal("eval", tmp_path / "out", *SHORT)


def test_a_weight_that_the_dtype_cannot_hold(refusal, plain):
    set_last(plain, NORM, 1e5)
    assert f"{NORM} holds a value too large for --dtype float16" in refusal("eval", plain, "--dtype", "float16")


def test_logits_that_overflow(run, plain):
    edit_tensor(plain, NORM, lambda tensor: {NORM: torch.full_like(tensor, 6e4)})
    line = failure(run, plain, *FP8, "--dtype", "float16", "--layers", 3)
    assert "baseline model's logits must be finite" in line and "try --dtype float32" in line


def test_a_quantised_model_that_overflows(run, plain, packed):
    set_last(packed, f"{DOWN}.weight_scale", 254)
    assert "e4m3 model's logits must be finite" in failure(run, packed, *SHORT)
    assert "must be finite" in failure(run, packed, "--baseline", plain, "--layers", 3, *SHORT)


def test_layers_that_the_configuration_leaves_out(refusal, plain, packed, tmp_path, monkeypatch):
    edit_json(plain / "config.json", num_hidden_layers=1)
    assert "leaves 9 of its tensors unused, such as model.layers.1.input_layernorm" in refusal("eval", plain)
    monkeypatch.setenv("UNCANN_KEY_DIR", make_store(tmp_path / "keys"))
    assert "got model.layers.1." in refusal("obfuscate", plain, tmp_path / "out", "--model-key", 1)
    assert len(load(plain)[0].model.layers) == 1


@pytest.mark.parametrize("name", [f"{DOWN}.bias", "model.layers.0.self_attn.q_norm.weight", f"{DOWN}.lora_A.weight"])
def test_a_tensor_that_the_configuration_leaves_unused(refusal, plain, packed, name):
    add(plain, name)
    assert name in refusal("eval", plain) and name in refusal("eval", packed, "--baseline", plain)


def test_harmless_leftovers_change_nothing(run, plain, packed):
    for folder, flags in ((plain, FP8), (packed, SHORT)):
        expected = run("eval", folder, *flags)
        for name in ("model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight", "mtp.norm.weight"):
            add(folder, name)
        assert run("eval", folder, *flags) == expected and expected[0] == 0


def test_a_stored_head_under_tied_embeddings(run, plain):
    untied = run("eval", plain, *FP8)[1]
    edit_json(plain / "config.json", tie_word_embeddings=True)
    _, output, errors = run("eval", plain, *FP8)
    assert output == untied and "these figures are for the stored head" in errors
    edit_tensor(plain, HEAD, lambda _: {HEAD: tensors(plain)[EMBEDDINGS].clone()})
    status, _, errors = run("eval", plain, *FP8)
    assert status == 0 and "warning" not in errors


def test_a_baseline_that_is_another_model_gets_a_warning(run, plain, packed):
    assert "warning" not in run("eval", packed, "--baseline", plain, *SHORT)[2]
    edit_tensor(plain, name := "model.layers.1.self_attn.v_proj.weight", lambda weight: {name: weight.flip(0)})
    assert f"--baseline has another {name}" in run("eval", packed, "--baseline", plain, *SHORT)[2]
    set_last(plain, NORM, 3.0)
    assert f"--baseline has another {NORM}" in run("eval", packed, "--baseline", plain, *SHORT)[2]
    edit_json(plain / "config.json", rms_norm_eps=0.1)
    assert "--baseline has another rms_norm_eps" in run("eval", packed, "--baseline", plain, *SHORT)[2]


def test_bits_are_those_of_each_models_own_linear_layers(run, plain, packed):
    def bits():
        scores = json.loads(run("eval", packed, "--baseline", plain, *SHORT, "--json")[1])
        return [score["bits_per_weight"] for score in scores.values()]

    expected = bits()
    for name in (EMBEDDINGS, HEAD):
        edit_tensor(plain, name, lambda tensor, name=name: {name: tensor.float()})
    assert bits() == expected and expected[0] == 16
    load(plain, dtype=torch.float32)[0].save_pretrained(plain)
    assert bits() == [32, expected[1]]


def test_an_expert_that_no_token_reached_has_no_error(run, tmp_path):
    model = save_even(tmp_path / "moe", "qwen3_moe", num_hidden_layers=1, **MOE)
    layers = json.loads(run("eval", model, "--fmt=e4m3", "--max-tokens=1", "--layers=99", "--json")[1])["e4m3"][
        "layers"
    ]
    assert [layer["relative_error"] > 0 for layer in layers] == [True] * (4 + 2 * 3)


def test_a_tokenizer_that_does_not_know_the_text(refusal, plain):
    core = tokenizers.Tokenizer(tokenizers.models.BPE({"<unk>": 0, "e": 1}, [], unk_token="<unk>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>").save_pretrained(plain)
    assert "must know most of the text" in refusal("eval", plain, *FP8)


def test_activations_that_differ_by_layer_are_not_shown_as_none(run, packed):
    description = read(packed / "config.json")["quantization_config"]
    description["config_groups"]["MXFP8"] = [DOWN]
    edit_json(packed / "config.json", quantization_config=description)
    (packed / "mx_recipe.json").unlink()
    assert run("eval", packed, *SHORT)[1].splitlines()[-1].split()[:2] == ["e4m3", "mixed"]


def test_only_full_agreement_is_shown_as_full():
    assert [_agreement(share) for share in (1, 0.9999, 0.5)] == ["100.0%", "99.9%", "50.0%"]
