"""`uncann obfuscate`, `uncann restore`, and `uncann eval` on what they write."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch

from tests.models.obfuscated import contents, edit_json, make_store, save_plain
from uncann.models import writing

BOTH = ["--model-key", 1, "--data-key", 2]
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("obfuscate")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("UNCANN_KEY_DIR", make_store(root / "keys"))
        yield save_plain(root / "[bold] modèle")


def test_there_and_back(run, plain, tmp_path):
    flags = ["--tp", 2, "--cmd", 2, "--coefficient", 0.5, "--keep", 7, "--json"]
    status, output, errors = run("obfuscate", plain, tmp_path / "out", *BOTH, *flags)
    manifest = json.loads(output)["manifest"]
    assert status == 0 and "warning" not in errors
    assert manifest == json.loads((tmp_path / "out" / "obfuscation.json").read_text())
    assert [manifest[name] for name in ("tp", "cmd", "coefficient", "keep")] == [2, 2, 0.5, [0, 7, 266]]

    flags = ["--max-tokens", 100, "--fmt", "e2m1", "--activations", "none", "--json"]
    ours, theirs = (json.loads(run("eval", folder, *flags)[1]) for folder in (tmp_path / "out", plain))
    for row in ("baseline", "e2m1"):
        assert ours[row]["perplexity"] == pytest.approx(theirs[row]["perplexity"], rel=1e-4)

    shutil.copytree(tmp_path / "out", tmp_path / "back")
    status, output, _ = run("restore", tmp_path / "out", tmp_path / "back", "--overwrite")
    assert status == 0 and "with model key 1 and data key 2" in output
    assert contents(tmp_path / "back") == contents(plain)


def test_plain_weights_in_other_formats_stay_behind(run, plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "copy")
    for name in ("onnx", "additional_chat_templates"):
        (folder / name).mkdir()
    wanted = ["LICENSE", "additional_chat_templates/tools.jinja"]
    for name in (*wanted, "onnx/model.onnx", "consolidated.safetensors", "pytorch_model.bin", "._config.json"):
        (folder / name).write_text("x")
    output = run("obfuscate", folder, tmp_path / "out", *BOTH)[1]
    assert set(contents(tmp_path / "out")) == {*contents(plain), *wanted, "obfuscation.json"}
    assert "Not copied: 'consolidated.safetensors', 'onnx', 'pytorch_model.bin'" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--coefficient 0.4", "below 0.5"), ("--cmd 2 --tp 4", "slices of 16"), ("--tp 32", "locks nothing")],
)
def test_warnings(run, plain, tmp_path, flags, message):
    status, _, errors = run("obfuscate", plain, tmp_path / "out", "--model-key", 1, *flags.split())
    assert status == 0 and message in errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --model-key, --data-key or both"),
        ("--model-key 0", "model key 0 is not registered"),
        ("--model-key 1 --data-key 9", "data key 9 is not registered"),
        ("--data-key -1", "--data-key must be"),
        ("--model-key 1 --tp 3", "tp must cut the hidden size, 64,"),
        ("--model-key 1 --coefficient 0", "--coefficient must be"),
        ("--model-key 1 --coefficient nan", "--coefficient must be"),
        ("--model-key 1 --cmd 3", "--cmd"),
        ("--model-key 1 --keep 5", "--keep needs --data-key"),
        ("--data-key 2 --keep 267", "keep must be token ids from 0 to 266"),
        ("--data-key 2 --tp 2", "--tp needs --model-key"),
    ],
)
def test_bad_flags(refusal, plain, tmp_path, flags, message):
    assert message in refusal("obfuscate", plain, tmp_path / "out", *flags.split())
    assert not os.listdir(tmp_path)


def test_a_secret_in_place_of_an_id_is_not_repeated(refusal, plain, tmp_path):
    assert "hunter" not in refusal("obfuscate", plain, tmp_path / "out", "--model-key", "hunter2" * 5)


def shard(folder):
    return min(folder.glob("*.safetensors"))


def edit_shard(edit):
    def damage(folder):
        weights = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(shard(folder)).items()}
        safetensors.torch.save_file(edit(weights), shard(folder))

    return damage


def edit_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(shard(folder), 5000), ".safetensors: it is cut short"),
        (lambda folder: shard(folder).unlink(), ".safetensors: there is no such file"),
        (lambda folder: shard(folder).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda folder: (folder / INDEX).rename(folder / "pytorch_model.bin"), "pickled weights are never read"),
        (lambda folder: edit_json(folder / INDEX, weight_map={"a": "../a.safetensors"}), "in its own folder"),
        (lambda folder: edit_json(folder / INDEX, weight_map=[]), "must have a weight_map"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (edit_shard(lambda _: {}), "which the index says it holds"),
        (edit_shard(lambda weights: weights | {"model.norm.weight": torch.ones(64)}), "model.norm.weight is in"),
        (edit_shard(lambda weights: weights | {"score.weight": torch.ones(64)}), "got score.weight"),
        (edit_shard(lambda weights: {name: w.char() for name, w in weights.items()}), "quantised already"),
        (edit_config(quantization_config={"quant_method": "gptq"}), "quantised already"),
        (edit_config(model_type="gpt2"), "'gpt2'"),
        (edit_config(num_hidden_layers=3), "lacks 9 of its tensors"),
        (edit_config(intermediate_size=96), "by its config"),
    ],
)
def test_bad_folders(refusal, plain, tmp_path, damage, message):
    damage(folder := shutil.copytree(plain, tmp_path / "copy"))
    assert message in refusal("obfuscate", folder, tmp_path / "out", *BOTH)
    assert os.listdir(tmp_path) == ["copy"]


def test_steps_out_of_order_and_wrong_keys(run, refusal, plain, tmp_path, monkeypatch):
    out, again = tmp_path / "out", tmp_path / "again"
    assert "has no obfuscation.json" in refusal("restore", plain, again)
    run("obfuscate", plain, out, *BOTH)
    assert "obfuscated already" in refusal("obfuscate", out, again, *BOTH)
    assert "pass --overwrite" in refusal("obfuscate", plain, out, *BOTH)
    assert "must not be the input" in refusal("restore", out, out, "--overwrite")
    stores = {"not registered": {}, "must be the one": {"model-1": bytes(32), "data-2": bytes(32)}}
    for message, keys in stores.items():
        monkeypatch.setenv("UNCANN_KEY_DIR", make_store(tmp_path / message[:3], keys))
        assert message in refusal("restore", out, again) and message in refusal("eval", out)
    assert not again.exists()


def test_overwriting_never_deletes_the_keys(run, refusal, plain, tmp_path, monkeypatch):
    run("obfuscate", plain, tmp_path / "locked", *BOTH)
    out = shutil.copytree(plain, tmp_path / "out")
    monkeypatch.setenv("UNCANN_KEY_DIR", make_store(out / "keys"))
    before = contents(out)
    assert "key store" in refusal("obfuscate", plain, out, *BOTH, "--overwrite")
    assert "key store" in refusal("restore", tmp_path / "locked", out, "--overwrite")
    assert "key store" in refusal("quantize", plain, out, "--overwrite")
    assert contents(out) == before


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 2)])
def test_a_conversion_that_stops_halfway_leaves_nothing(run, plain, tmp_path, monkeypatch, error, status):
    before, write = contents(plain), writing.write_shard

    def write_one(path, *rest):
        if list(path.parent.glob("*.safetensors")):
            raise error
        write(path, *rest)

    monkeypatch.setattr(writing, "write_shard", write_one)
    assert run("obfuscate", plain, tmp_path / "out", *BOTH)[:2] == (status, "")
    assert not os.listdir(tmp_path) and contents(plain) == before
