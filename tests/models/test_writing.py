"""A folder is written whole or not at all."""

import os
import resource
import signal
import subprocess
import sys

import pytest
import torch

from tests.models.obfuscated import contents
from uncann.models.writing import new_folder, write_shard

OLD = {"config.json": b"old"}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "config.json").write_bytes(b"old")
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "parent" / "out").mkdir(parents=True)
    (tmp_path / "parent" / "out" / "config.json").write_bytes(b"old")
    return tmp_path / "parent" / "out"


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
