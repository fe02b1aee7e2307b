"""`--overwrite` replaces a checkpoint, and nothing that a user put beside it."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.models.obfuscated import contents
from tests.users import put
from uncann.models.writing import new_folder

CONFIG = {"config.json": b'{"model_type": "llama"}'}
CHECKPOINT = CONFIG | {"model.safetensors": b"old"}
RECEIPT = ".cache/huggingface/download/original/params.json.metadata"


@pytest.fixture
def source(tmp_path):
    return put(tmp_path / "source", CHECKPOINT | {"notes.txt": b"the input's"})


def replace(out, source, files=CHECKPOINT):
    with new_folder(out, source, overwrite=True) as folder:
        put(folder, files)


def assert_kept(out, source, named):
    before = contents(out)
    with pytest.raises(ValueError, match=rf"only a checkpoint.*{re.escape(str(out / named))} would be lost"):
        replace(out, source)
    assert contents(out) == before


@pytest.mark.parametrize(
    "names",
    [
        "model.safetensors generation_config.json tokenizer.json tokenizer.model README.md LICENSE.txt .gitattributes",
        "pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json vocab.json merges.txt training_args.bin",
        "quant_model_weights.safetensors quant_model_description.json mx_recipe.json obfuscation.json",
        "model.safetensors chat_template.jinja additional_chat_templates/tools.jinja",
        f"model.safetensors original/params.json {RECEIPT} .cache/huggingface/.gitignore",
    ],
)
def test_checkpoints_are_replaced(tmp_path, source, names):
    replace(out := put(tmp_path / "out", CONFIG | dict.fromkeys(names.split(), b"")), source)
    assert contents(out) == CHECKPOINT


def test_an_index_says_which_files_are_shards(tmp_path, source):
    index = json.dumps({"weight_map": {"a": "part.safetensors"}}).encode()
    out = put(tmp_path / "out", CONFIG | {"model.safetensors.index.json": index, "part.safetensors": b""})
    replace(out, source)
    assert contents(out) == CHECKPOINT


@pytest.mark.parametrize(
    "name",
    [
        "train.py",
        "src/train.py",
        ".git/HEAD",
        ".env",
        "notes.txt",
        "NOTES.md",
        "results.json",
        "LICENSE_check.py",
        "README.md/inside",
        "checkpoint-500/model.safetensors",
        "adapter_model.safetensors",
        "model_backup.safetensors",
        "additional_chat_templates/make.py",
        ".cache/huggingface/token",
    ],
)
def test_a_file_beside_a_checkpoint_is_named(tmp_path, source, name):
    assert_kept(put(tmp_path / "out", CHECKPOINT | {name: b"mine"}), source, name)


@pytest.mark.parametrize(
    "files", [CONFIG, CHECKPOINT | {"config.json": b'{"lr": 0.1}'}, {"README.md": b"", "model.safetensors": b""}]
)
def test_a_checkpoints_names_alone_make_no_checkpoint(tmp_path, source, files):
    assert_kept(put(tmp_path / "out", files), source, min(files))


def test_a_download_that_was_edited_is_kept(tmp_path, source):
    out = put(tmp_path / "out", CHECKPOINT | {"original/params.json": b"edited", RECEIPT: b""})
    os.utime(out / RECEIPT, (0, 0))
    assert_kept(out, source, "original/params.json")


def test_a_copy_of_the_inputs_file_is_no_loss(tmp_path, source):
    replace(out := put(tmp_path / "out", contents(source)), source)
    assert contents(out) == CHECKPOINT


def test_what_came_with_the_last_run_goes_unless_it_was_edited(tmp_path, source):
    out, files = tmp_path / "out", CHECKPOINT | {"another model's.json": b"{}"}
    replace(out, source, files)
    if not (hasattr(os, "listxattr") and os.listxattr(out / "another model's.json")):
        pytest.skip("this file system has no extended attributes")
    replace(out, source, files)
    (out / "another model's.json").write_bytes(b"edited")
    assert_kept(out, source, "another model's.json")


def test_links_are_never_followed(tmp_path, source):
    blobs, out = put(tmp_path / "blobs", {"weights": b"shared"}), put(tmp_path / "out", CONFIG)
    (out / "model.safetensors").symlink_to(blobs / "weights")
    (out / "data").symlink_to(blobs)
    assert_kept(out, source, "data")
    (out / "data").unlink()
    replace(out, source)
    assert contents(out) == CHECKPOINT and contents(blobs) == {"weights": b"shared"}


def test_the_working_directory_is_not_replaced(tmp_path, source, monkeypatch):
    monkeypatch.chdir(put(tmp_path / "out", CHECKPOINT))
    with pytest.raises(ValueError, match="holds the working directory"):
        replace(Path(), source)
    assert contents(Path()) == CHECKPOINT


def test_a_file_that_is_saved_meanwhile_is_kept(tmp_path, source):
    out = put(tmp_path / "out", CHECKPOINT)
    with pytest.raises(ValueError, match="late would be lost"), new_folder(out, source, overwrite=True):
        (out / "late").write_bytes(b"mine")
    assert contents(out) == CHECKPOINT | {"late": b"mine"}


@pytest.mark.parametrize("name", ["README.md", "eval_results.json"])
def test_what_a_user_wrote_in_our_output_is_kept_whatever_its_name(tmp_path, source, name):
    replace(out := tmp_path / "out", source, CHECKPOINT | {"README.md": b"another model's card"})
    if not (hasattr(os, "listxattr") and os.listxattr(out / "config.json")):
        pytest.skip("this file system has no extended attributes")
    replace(out, source, CHECKPOINT | {"README.md": b"a third model's card"})
    (out / name).write_text("mine")
    assert_kept(out, source, name)
