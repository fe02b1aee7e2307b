import json
import shutil
import sys

import pytest
import safetensors.torch
import torch

from tests.models.tiny import byte_tokenizer, tiny_model
from tests.support import run_python
from uncann.models import text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "[bold] modèle"
    torch.manual_seed(0)
    tiny_model().bfloat16().save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


def test_json_has_the_baseline_and_each_format(run, folder):
    status, output, _ = run("eval", folder, "--json", "--max-tokens", 300)
    scores = json.loads(output)
    assert status == 0 and list(scores) == ["baseline", "e4m3", "e2m1"]
    assert all(score["tokens"] == 300 and score["perplexity"] > 1 for score in scores.values())
    assert 0 == scores["baseline"]["kl_divergence"] < scores["e4m3"]["kl_divergence"] < scores["e2m1"]["kl_divergence"]
    assert scores["baseline"]["bits_per_weight"] == 16


def test_flags_spell_a_recipe(run, folder, tmp_path):
    (tmp_path / "text").write_text("Twenty-one characters")
    flags = "--fmt e1m2 --activations e2m1 --scale-rule even --rounding round --activation-rounding floor --skip mlp"
    flags += " --layers 2 --dtype bfloat16 --device cpu --context 8 --json"
    score = json.loads(run("eval", folder, "--text", tmp_path / "text", *flags.split())[1])["e1m2"]
    assert list(score["recipe"].values())[:6] == ["e1m2", "e2m1", "even", "round", "floor", ["mlp"]]
    assert score["tokens"] == 20 and ["self_attn" in layer["name"] for layer in score["layers"]] == [True, True]


def test_the_table_shows_the_models_name_as_text(run, folder):
    status, output, _ = run("eval", folder, "--max-tokens", 50, "--activations", "none", "--layers", 1)
    assert status == 0 and "[bold] modèle" in output and "Layers that lose most in e2m1" in output
    assert [line.split()[1] for line in output.splitlines() if line.startswith("e4m3")] == ["-"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fmt int4", "--fmt must be"),
        ("--activations int8", "--activations must be"),
        ("--rounding round", "rounding must be 'rint' for the FP8 format 'e4m3'"),
        ("--skip nothing", "skip must name linear layers"),
        ("--device warp", "--device must be"),
        ("--device cuda:99", "--device must be"),
        ("--device meta", "--device must be"),
        ("--dtype int8", "--dtype must be"),
        ("--context 1", "--context"),
        ("--text missing.txt", "missing.txt"),
        ("--unknown", "--unknown"),
    ],
)
def test_bad_flags(refusal, folder, flags, message):
    assert message in refusal("eval", folder, *flags.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "blank"),
        (b"a", "at least 2 tokens"),
        ("café".encode("cp1252"), "must be UTF-8"),
        ("text".encode("utf-16"), "must be UTF-8"),
        ("text".encode("utf-16-le"), "must be UTF-8"),
        (b"a" * (text.MAX_TEXT_BYTES + 1), "at most 8 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text(refusal, folder, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    assert message in refusal("eval", folder, "--text", tmp_path / "text")


def edit_config(**changes):
    return lambda path: (path / "config.json").write_text(
        json.dumps(json.loads((path / "config.json").read_text()) | changes)
    )


def pickle_weights(path):
    torch.save(safetensors.torch.load_file(path / "model.safetensors"), path / "pytorch_model.bin")
    (path / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(model_type="gpt9"), "'gpt9'"),
        (edit_config(quantization_config={"quant_method": "gptq"}), "quantised already"),
        (edit_config(hidden_act="SILU"), "config.json: 'SILU' is unknown"),
        (edit_config(vocab_size="260"), "config.json: "),
        (edit_config(num_hidden_layers=4), "lacks 9 of its tensors"),
        (edit_config(intermediate_size=96), "mlp.down_proj.weight"),
        (lambda path: (path / "config.json").write_text("{"), "config.json must be JSON"),
        (lambda path: (path / "config.json").unlink(), "config.json"),
        (lambda path: (path / "model.safetensors").write_bytes(b"\0" * 9), "cannot load"),
        (lambda path: (path / "tokenizer.json").unlink(), "tokenizer"),
        (lambda path: tiny_model(vocab_size=9).save_pretrained(path), "its tokenizer gave the id"),
        (pickle_weights, "model.safetensors"),
    ],
)
def test_bad_folders(refusal, folder, tmp_path, damage, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    damage(copy)
    assert message in refusal("eval", copy, "--max-tokens", 5)


def test_a_path_that_is_no_folder(refusal, tmp_path):
    assert "must be a folder or a name" in refusal("eval", tmp_path / "absent")


@pytest.mark.slow
def test_without_the_hub_it_says_so_in_one_line(tmp_path):
    code = "import sys; sys.stderr = sys.stdout; from uncann.cli import main; print(main(['eval', 'some/model']))"
    line, status = run_python(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)).splitlines()
    assert "cannot reach the Hugging Face hub" in line and status == "2"


def test_a_missing_extra_is_named(refusal, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install '.[models]'" in refusal("eval", folder)
