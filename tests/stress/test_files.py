"""Files as people save them, in folders as people name them, through every command that reads a model."""

import codecs
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import refusal, run  # noqa: F401
from tests.models.obfuscated import contents, edit_json, save_plain
from tests.obfuscation.stores import DATA_ID, MODEL_ID, store  # noqa: F401
from uncann.models.reading import INDEX, MAX_SETTINGS_BYTES

# ruff: noqa: F811

FLAGS = {
    "eval": ["--max-tokens", 8, "--fmt", "e4m3", "--dtype", "bfloat16", "--json"],
    "quantize": ["out", "--skip", "down_proj"],
    "obfuscate": ["out", "--model-key", MODEL_ID, "--data-key", DATA_ID],
}
ODD_NAME = "Mes modèles (copie 2) [e\u0301te\u0301] 模型's"
SAVED = {
    "a byte-order mark and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
}
MISTYPED = {
    "a trailing comma": lambda text: text.rstrip("}\n").encode() + b",\n}\n",
    "a comment": lambda text: b"// mine\n" + text.encode(),
    "nothing": lambda text: b"",
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("models") / "plain", num_hidden_layers=1)


@pytest.fixture
def model(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(plain, tmp_path / ODD_NAME / "le modèle")


def resave(path, how):
    path.write_bytes(how(path.read_text(encoding="utf-8")))


@pytest.mark.slow
@pytest.mark.parametrize("how", SAVED)
def test_our_own_files_open_however_they_were_saved(how, model, plain, run, store, monkeypatch):
    """From a plain model to an obfuscated one, back, and on to MX, with every file in an odd folder."""
    monkeypatch.setenv("UNCANN_KEY_DIR", str(store.rename(model.parent / "mes clés")))
    locked, restored, packed, text = (model.parent / name for name in ("fermé", "ouvert é", "MX é", "un été.TXT"))
    assert run("obfuscate", model, locked, *FLAGS["obfuscate"][1:])[0] == 0
    resave(locked / "obfuscation.json", SAVED[how])
    assert run("restore", locked, restored)[0] == 0 and contents(restored) == contents(plain)
    resave(restored / "config.json", SAVED[how])
    assert run("quantize", restored, packed, *FLAGS["quantize"][1:])[0] == 0

    def scores(folder):
        status, output, errors = run("eval", folder, "--text", text, "--dtype", "bfloat16", "--json")
        assert status == 0, errors
        return json.loads(output)

    text.write_bytes("the café\nsat on the mat\n".encode())
    expected = scores(packed)
    resave(text, SAVED["a byte-order mark and CRLF"])
    for name in ("config.json", "mx_recipe.json"):
        resave(packed / name, SAVED[how])
    assert scores(packed) == expected


@pytest.mark.parametrize("command", FLAGS)
def test_a_file_that_transformers_would_misread_is_named(command, model, refusal):
    faults = [(name, how) for name in ("generation_config.json", "tokenizer_config.json") for how in SAVED | MISTYPED]
    faults += [("chat_template.jinja", how) for how in SAVED] + [("config.json", how) for how in MISTYPED]
    for name, how in faults:
        clean = (model / name).read_bytes()
        resave(model / name, (SAVED | MISTYPED)[how])
        cause = "must be JSON" if how in MISTYPED else "UTF-8"
        assert f"{model / name} must" in (line := refusal(command, model, *FLAGS[command])) and cause in line
        (model / name).write_bytes(clean)
    assert not Path("out").exists()


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", [INDEX, "config.json"])
def test_a_file_that_transformers_reads_again_is_named(name, how, model, refusal):
    (model / "generation_config.json").unlink()  # so that it turns to the config
    resave(model / name, SAVED[how])
    assert f"{model / name} must" in (line := refusal("eval", model)) and "UTF-8" in line


def test_a_bad_value_among_the_settings_for_generation_is_placed(model, refusal):
    edit_json(model / "generation_config.json", pad_token_id="0")
    assert f"cannot load {model / 'generation_config.json'}" in refusal("eval", model)


def test_an_index_without_metadata_is_named(model, refusal):
    resave(model / INDEX, lambda text: json.dumps({"weight_map": json.loads(text)["weight_map"]}).encode())
    assert f'{model / INDEX} must have "metadata"' in refusal("eval", model)


@pytest.mark.parametrize("command", ["eval", *(pytest.param(name, marks=pytest.mark.slow) for name in list(FLAGS)[1:])])
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_file_past_the_limit_is_not_read_to_its_end(command, name, model, refusal):
    os.truncate(model / name, 1 << 40)  # a hole, which takes no room on the disk and would fit in no memory
    assert f"{name} must be at most {MAX_SETTINGS_BYTES >> 20} MiB" in refusal(command, model, *FLAGS[command])
    (model / name).unlink()


def test_an_endless_text(model, refusal):
    assert "must be at most 8 MiB" in refusal("eval", model, "--text", "/dev/zero")


@pytest.mark.slow
@pytest.mark.parametrize("command", FLAGS)
def test_odd_paths_under_the_c_locale(command, model):
    """As in a container or a cron job."""
    flags = [model.parent / "sortie é" if flag == "out" else str(flag) for flag in FLAGS[command]]
    done = subprocess.run(
        [sys.executable, "-m", "uncann", command, model, *flags], env=os.environ | {"LC_ALL": "C"}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert command == "eval" or (model.parent / "sortie é" / "config.json").exists()
