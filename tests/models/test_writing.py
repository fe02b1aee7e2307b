"""A folder is written whole or not at all."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.models.obfuscated import contents
from tests.users import put
from uncann.models.writing import new_folder, write_shard

OLD = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"old"}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "config.json").write_bytes(b"old")
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return put(tmp_path / "parent" / "out", OLD)


def write(out, source, **options):
    with new_folder(out, source, **options) as folder:
        (folder / "new").write_bytes(b"new")


def test_new_empty_and_linked_folders_are_filled(tmp_path, source):
    for name in ("empty", "target"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("target")
    for name in ("a/b/c", "empty", "link"):
        write(tmp_path / name, source)
        assert contents(tmp_path / name) == {"new": b"new"}
    assert (tmp_path / "link").is_symlink() and not list(tmp_path.rglob(".*"))


def test_a_checkpoint_is_replaced_only_when_asked(source, out):
    with pytest.raises(ValueError, match="pass --overwrite"):
        write(out, source)
    assert contents(out) == OLD
    write(out, source, overwrite=True)
    assert contents(out) == {"new": b"new"} and os.listdir(out.parent) == ["out"]


def test_what_is_never_replaced(tmp_path, source, out):
    (source / "linked.json").symlink_to(out / "config.json")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "diary").write_text("mine")
    before = contents(tmp_path)
    cases = dict.fromkeys((source, tmp_path, out), "must not be the input or hold it")
    cases |= {tmp_path / "notes": "only a checkpoint", tmp_path / "notes" / "diary": "is a file"}
    for path, message in cases.items():
        with pytest.raises(ValueError, match=message):
            write(path, source, overwrite=True)
    assert contents(tmp_path) == before


def test_a_folder_that_appears_meanwhile_is_kept(tmp_path, source, out):
    with pytest.raises(ValueError, match="not empty"), new_folder(tmp_path / "late", source):
        out.rename(tmp_path / "late")
    assert contents(tmp_path / "late") == OLD


def test_a_second_writer_is_refused_and_harms_nothing(tmp_path, source):
    with new_folder(tmp_path / "out", source) as folder:
        (folder / "first").write_bytes(b"1")
        with pytest.raises(ValueError, match="another process is writing"):
            write(tmp_path / "out", source)
    assert contents(tmp_path / "out") == {"first": b"1"}


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_leaves_the_old_folder_and_nothing_else(source, out, number, error):
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = signal.signal(number, handlers[number])  # a background job starts with Ctrl-C ignored
    with pytest.raises(error), new_folder(out, source, overwrite=True) as folder:
        (folder / "half").touch()
        signal.raise_signal(number)
    assert signal.signal(number, before) == handlers[number]
    assert contents(out) == OLD and os.listdir(out.parent) == ["out"]


def test_a_write_that_finds_no_room(source, out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    message = r"cannot write .*out: model\.safetensors: .*too large"
    with pytest.raises(OSError, match=message), new_folder(out, source, overwrite=True) as folder:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write_shard(folder / "model.safetensors", {"weight": torch.ones(1000)}, {})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == OLD and os.listdir(out.parent) == ["out"]


def test_shards_are_as_readable_as_other_files(tmp_path, source):
    with new_folder(tmp_path / "out", source) as folder:
        write_shard(folder / "model.safetensors", {"weight": torch.ones(1)}, {})
    assert (tmp_path / "out" / "model.safetensors").stat().st_mode == (source / "config.json").stat().st_mode


def test_an_output_inside_the_input_can_be_replaced(source):
    put(source, {".out.partial/new/half": b""})
    write(put(source / "out", OLD), source, overwrite=True)
    assert contents(source) == {"config.json": b"old", "out/new": b"new"}


def test_a_link_may_lead_to_a_new_name(tmp_path, source):
    (tmp_path / "link").symlink_to("target")
    write(tmp_path / "link", source)
    assert contents(tmp_path / "target") == {"new": b"new"}


def test_an_empty_working_directory_is_filled_in_place(tmp_path, source, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    write(Path(), source)
    assert os.listdir() == ["new"] and sorted(os.listdir(tmp_path)) == ["here", "source"]


def test_a_checkpoint_that_a_killed_run_moved_aside_comes_back(source, out):
    out.rename(put(out.with_name(".out.partial"), {"new/half": b""}) / "old")
    with pytest.raises(ValueError, match="pass --overwrite"):
        write(out, source)
    assert contents(out) == OLD and os.listdir(out.parent) == ["out"]


@pytest.mark.parametrize("leftover", ["new/half", "old/model.safetensors"])
def test_what_a_killed_run_had_finished_with_is_removed(source, out, leftover):
    put(out.with_name(".out.partial"), {leftover: b""})
    write(out, source, overwrite=True)
    assert contents(out.parent) == {"out/new": b"new"}


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ([""], "partial is not uncann's"),
        (["/notes/mine"], "partial/notes is not uncann's"),
        (["/new"], "partial/new is not uncann's"),
        (["/old/train.py"], "left the earlier .* in .*partial/old"),
        (["/old/model.safetensors", "/new/half"], "left the earlier .* in .*partial/old"),
    ],
)
def test_anything_else_in_the_workspaces_place_is_kept(source, out, files, named):
    before = contents(put(out.parent, {f".out.partial{file}": b"mine" for file in files}))
    with pytest.raises(ValueError, match=named):
        write(out, source, overwrite=True)
    assert contents(out.parent) == before


def test_an_input_in_the_workspace_is_kept(tmp_path):
    source = put(tmp_path / ".out.partial" / "new", OLD)
    with pytest.raises(ValueError, match="the input must not be in"):
        write(tmp_path / "out", source)
    assert contents(source) == OLD


@pytest.mark.parametrize("failures", [1, 2])
def test_the_old_checkpoint_outlives_failed_renames(source, out, monkeypatch, failures):
    rename, errors = Path.rename, [OSError("the disk failed")] * failures

    def failing(path, target):
        if target == out and errors:
            raise errors.pop()
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="the disk failed"):
        write(out, source, overwrite=True)
    with pytest.raises(ValueError, match="pass --overwrite"):
        write(out, source)
    assert contents(out) == OLD and os.listdir(out.parent) == ["out"]


KILLED = """
import signal, sys
from pathlib import Path
from uncann.models.writing import new_folder
with new_folder(*map(Path, sys.argv[1:])) as folder:
    (folder / "half").touch()
    signal.raise_signal(signal.SIGKILL)
"""


@pytest.mark.slow
def test_after_a_kill_there_is_no_output_and_the_next_run_clears_up(tmp_path, source):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out", source]).returncode == -signal.SIGKILL
    assert sorted(os.listdir(tmp_path)) == [".out.partial", "source"]
    write(tmp_path / "out", source)
    assert contents(tmp_path) == {"source/config.json": b"old", "out/new": b"new"}
