"""A path that cannot be read or written gets one line with its name and the true cause, from every command."""

import os
import shutil
from pathlib import Path

import pytest

from tests.models.obfuscated import make_store
from tests.models.quantised import save_even
from tests.users import NOBODY, put, shared_folder, unprivileged
from uncann.cli import main

CAUSES = {"loop": "goes round in a loop", "dangling": "which does not exist", "closed": "Permission denied"}
SHARD = "model-00001-of-00002.safetensors"
EVAL = "eval --max-tokens 4 --fmt e4m3 --activations none"
OBFUSCATE = "obfuscate --model-key 1 --data-key 2"
READERS = [f"{EVAL} plain", "quantize plain out", f"{OBFUSCATE} plain out"]
BENCH = "bench --only mx_quantize --plot"
INPUTS = {
    "plain": READERS,
    "plain/config.json": READERS,
    f"plain/{SHARD}": READERS,
    "plain/model.safetensors": READERS,
    "plain/model.safetensors.index.json": READERS,
    "plain/generation_config.json": READERS,
    "plain/tokenizer.json": READERS,
    "plain/tokenizer.model": READERS,
    "plain/additional_chat_templates": READERS,
    "plain/quant_model_description.json": READERS,
    "plain/obfuscation.json": [*READERS, "restore plain out"],
    "plain/README.md": READERS[1:],
    "packed/mx_recipe.json": ["eval packed"],
    "text": [f"{EVAL} plain --text text"],
    "keys": ["key list", "key new model 9", "key delete model 1 --yes", "key serve socket", READERS[2]],
    "keys/model-1.key": ["key list", READERS[2]],
    "folder": ["quantize plain folder", "quantize plain folder/out", "sdk folder", "sdk folder/sdk"],
    "sockets": ["key serve sockets/s"],
    "charts": [f"{BENCH} charts/a.png"],
    "a.png": [f"{BENCH} a.png"],
}
FOLDERS = ["plain/additional_chat_templates", "folder", "sockets", "charts"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each command also runs once, since the unprivileged user may be unable to import what it needs."""
    root = tmp_path_factory.mktemp("paths")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(root)
        monkeypatch.setenv("UNCANN_KEY_DIR", make_store(root / "keys"))
        save_even(root / "plain", num_hidden_layers=1, shard="100KB")
        commands = ["quantize plain packed", f"{OBFUSCATE} plain locked", f"{EVAL} plain"]
        commands += ["sdk plain", "key serve plain", f"{BENCH} a.txt"]
        assert [main(command.split()) for command in commands] == [0, 0, 0, 2, 2, 2]
    return root


@pytest.fixture
def root(models, monkeypatch, capsys):
    with shared_folder() as root:
        shutil.copytree(models, root, dirs_exist_ok=True)
        for path in [] if os.geteuid() else [root, *root.rglob("*")]:
            os.chown(path, NOBODY, NOBODY)
        monkeypatch.chdir(root)
        monkeypatch.setenv("UNCANN_KEY_DIR", "keys")
        capsys.readouterr()
        yield root


def spoil(path, fault):
    if fault == "closed":
        path.mkdir() if str(path) in FOLDERS else path.touch()
        path.chmod(0)
        return
    if path.exists():
        path.rename("aside")
    path.symlink_to(path.name if fault == "loop" else "unmounted/disk")


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("name", INPUTS)
def test_the_line_names_the_path_and_the_cause(root, refusal, name, fault):
    spoil(Path(name), fault)
    before = sorted(os.listdir())
    for command in INPUTS[name]:
        with unprivileged():
            line = refusal(*command.split())
        # typer has its own words for an argument that it cannot read
        assert name in line and CAUSES[fault] in line.replace("is not readable", CAUSES["closed"]), command
        assert "cannot write out" not in line and sorted(os.listdir()) == before


def test_a_pipe_in_a_files_place_is_not_waited_for(root, refusal):
    os.mkfifo("plain/obfuscation.json")
    assert "obfuscation.json must be a file, but is a pipe" in refusal("quantize", "plain", "out")


@pytest.mark.parametrize("command", ["quantize plain", "restore locked", "sdk"])
def test_an_output_that_cannot_be_written(root, refusal, command):
    Path("folder").mkdir(0o555)
    put(root, {"file": b""})
    with unprivileged():
        assert all("folder: Permission denied" in refusal(*command.split(), out) for out in ("folder", "folder/a/b"))
        assert "file must be a folder, but is a file" in refusal(*command.split(), "file/out")
