import contextlib
import hashlib
import io
import json
import socket
from pathlib import Path

import pytest

from tests.obfuscation.stores import DATA_ID, MODEL_KEY, store  # noqa: F401
from uncann.obfuscation import derivation, keys
from uncann.obfuscation.service import daemon

SECRET = "correct horse battery staple, été"


@pytest.fixture
def typed(monkeypatch):
    return lambda data: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_the_first_releases_keys_open(run):
    (keys.directory() / "model-notes.key").touch()
    assert json.loads(run("key", "list", "--json")[1]) == [
        {"kind": "data", "id": DATA_ID, "check": "6fc562610a8783e6579b0171c5b536b2"},
        {"kind": "model", "id": 7, "check": "11c8a4fcf48404fadf5d127a654763b3"},
    ]


def test_new_keys_are_private_and_never_shown(run, tmp_path, monkeypatch):
    monkeypatch.setenv("UNCANN_KEY_DIR", str(folder := tmp_path / "a" / "b"))
    assert "no keys" in run("key", "list")[1]
    said = "".join(run("key", *args)[1] for args in (("new", "model", 1), ("new", "data", 1), ("list",)))
    made = {path.read_bytes() for path in folder.iterdir()}
    assert len(made) == 2 and all(said.count(derivation.check(key)) == 2 and key.hex() not in said for key in made)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]


@pytest.mark.parametrize("saved", ["{}", "{}\n", SECRET.replace("é", "e\u0301"), "\ufeff{}\r\n", "{} \n\n"])
def test_a_secret_is_the_same_however_it_was_saved(saved, run, typed):
    typed(saved.format(SECRET).encode())
    status, output, _ = run("key", "import", "data", 3)
    assert status == 0 and "horse" not in output and keys.read("data", 3) == hashlib.sha256(SECRET.encode()).digest()


@pytest.mark.parametrize(
    "data", [b"", b"q" * 31, b"q" * 113, b"q" * 20 + b"\n" + b"q" * 20, ("q" * 40).encode("utf-16")]
)
def test_a_bad_secret_is_not_repeated(data, refusal, typed):
    typed(data)
    assert "the secret must" in (line := refusal("key", "import", "data", 3)) and "qq" not in line
    assert len(keys.registered()) == 2


@pytest.mark.parametrize(
    "args",
    [
        ("import", "data", 3, SECRET),
        ("import", "data", 3, *SECRET.split()),
        ("import", "data", 3, f"--secret={SECRET}"),
        ("import", "data", SECRET),
        ("import", SECRET),
        ("new", "data", 3, SECRET),
        (SECRET,),
    ],
)
def test_a_secret_is_not_taken_from_the_command_line(args, refusal):
    assert "standard input" in (line := refusal("key", *args)) and "horse" not in line


@pytest.mark.parametrize("command", ["new", "import"])
def test_a_key_is_never_overwritten(command, refusal, typed):
    typed(SECRET.encode())
    assert "never overwritten" in refusal("key", command, "model", 7)
    assert keys.read("model", 7) == MODEL_KEY and len(list(keys.directory().iterdir())) == 2


@pytest.mark.parametrize(
    ("answer", "flags", "status"),
    [(b"", (), 2), (b"\n", (), 2), (b"no\n", (), 2), (b"Y\n", (), 0), (b"", ("--yes",), 0)],
)
def test_deleting_asks_first(answer, flags, status, run, typed):
    typed(answer)
    found, output, _ = run("key", "delete", "model", 7, *flags)
    assert (found, "[y/N]" in output, ("model", 7) in keys.registered()) == (status, not flags, bool(status))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.chmod(0o640), "chmod 600"),
        (lambda path: path.parent.chmod(0o755), "chmod 700"),
        (lambda path: path.write_bytes(MODEL_KEY + b"\n"), "32 bytes, but it has 33"),
    ],
)
def test_a_loose_or_damaged_store_is_refused(spoil, words, refusal):
    spoil(keys.directory() / "model-7.key")
    assert words in refusal("key", "list")


def test_mistakes(refusal, tmp_path):
    assert "id must be an int from 0 to 2147483647" in refusal("key", "new", "model", 2**31)
    assert "'model', 'data'" in refusal("key", "new", "other", 1)
    assert "not registered" in refusal("key", "delete", "data", 1)
    assert "--allow must" in refusal("key", "serve", tmp_path / "s", "--allow", "no such user")
    assert "cannot listen" in refusal("key", "serve", tmp_path / "absent" / "s")
    assert "not a socket" in refusal("key", "serve", keys.directory() / "model-7.key")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(tmp_path / "s")), other.listen()
        assert "already listening" in refusal("key", "serve", tmp_path / "s")
    assert (tmp_path / "s").exists() and keys.read("model", 7) == MODEL_KEY


def test_a_daemon_that_stops_removes_only_its_own_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    path = Path("s")
    with contextlib.ExitStack() as old:
        old.enter_context(daemon.listening(path))
        path.unlink()
        with daemon.listening(path), socket.socket(socket.AF_UNIX) as client:
            old.close()
            assert client.connect_ex(str(path)) == 0
    assert not path.exists()
    with daemon.listening(path):
        path.unlink()
        path.write_text("mine")  # which would get the socket's inode number, if that were free
    assert path.read_text() == "mine"
