"""The service as a process: private or a daemon, and dying, hanging or outliving nobody."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.obfuscation.stores import MODEL_ID, same_bits, swapped
from uncann.obfuscation import Obfuscator, keys
from uncann.obfuscation.client import dialing
from uncann.obfuscation.frames import Channel

X = torch.arange(8.0)


def opened():
    shuffle = Obfuscator(8, model_key=MODEL_ID)
    assert same_bits(shuffle(X), swapped(X))
    return shuffle


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def state(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: all(state(thread) in ("T", None) for thread in os.listdir(f"/proc/{pid}/task")))


def maps(pid):
    return Path(f"/proc/{pid}/maps").read_text()


def test_the_keys_are_read_by_another_process_which_loads_no_torch(monkeypatch):
    monkeypatch.setattr(keys, "read", None)
    with opened() as shuffle:
        shuffle(torch.zeros(10000, 8))
        assert "libtorch" in maps("self") and "libtorch" not in maps(dialing._child.process.pid)


@pytest.mark.parametrize("noticed", [True, False])
def test_after_the_service_dies_a_new_connection_works(noticed):
    shuffle = opened()
    dialing._child.process.kill()
    for _ in range(2 * noticed):
        with pytest.raises(RuntimeError, match=r"has ended .*: open a new connection"):
            shuffle(X)
    opened()
    shuffle.close()


@pytest.mark.parametrize("call", [lambda shuffle: shuffle(X), lambda shuffle: opened()], ids=["calculate", "open"])
def test_a_hung_service_is_given_up_and_replaced(call, monkeypatch):
    opened()
    with monkeypatch.context() as patch:
        patch.setenv("UNCANN_KEY_TIMEOUT", "1")
        shuffle, child = opened(), dialing._child.process
        stop(child.pid)
        with pytest.raises(RuntimeError, match="did not answer in 1 s"):
            call(shuffle)
    assert child.wait(20) == -signal.SIGKILL
    opened()


@pytest.mark.parametrize("text", ["0", "soon", "inf"])
def test_a_bad_timeout(text, monkeypatch):
    monkeypatch.setenv("UNCANN_KEY_TIMEOUT", text)
    with pytest.raises(ValueError, match="UNCANN_KEY_TIMEOUT must"):
        opened()


def test_an_interrupted_call_leaves_the_connection_usable(monkeypatch):
    def interrupt(channel):
        raise KeyboardInterrupt

    shuffle = opened()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Channel, "receive", interrupt)
        shuffle(X + 1)
    assert same_bits(shuffle(X), swapped(X)) and len(shuffle.encode([1, 2], 8)) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_opens_its_own_connections():
    shuffle = opened()
    if (pid := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(RuntimeError, match="forked from"):
                shuffle(X)
            shuffle.close(), opened()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0 and same_bits(shuffle(X), swapped(X))


@pytest.mark.slow
@pytest.mark.parametrize("hung", [False, True])
def test_the_service_ends_with_a_killed_parent_though_a_fork_lives_on(hung):
    code = """if True:
        import os, sys
        from uncann.obfuscation import Obfuscator
        from uncann.obfuscation.client import dialing
        shuffle = Obfuscator(8)
        if os.fork():
            print(dialing._child.process.pid, flush=True)
        sys.stdin.read()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes) as parent:
        service = int(parent.stdout.readline())
        if hung:
            stop(service)
        parent.kill()
        eventually(lambda: state(service) in (None, "Z"))


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts daemons. Afterwards this process names a store that is empty."""
    monkeypatch.setenv("UNCANN_KEY_SOCKET", str(tmp_path / "s"))
    environment = dict(os.environ)
    monkeypatch.setenv("UNCANN_KEY_DIR", str(tmp_path / "empty"))
    with contextlib.ExitStack() as stack:

        def start(*options):
            command = [sys.executable, "-m", "uncann", "key", "serve", *options]
            daemon = stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
            stack.callback(daemon.kill)
            assert daemon.stdout.readline().startswith("Serving")
            return daemon

        yield start


def test_a_daemon_serves_on_through_its_clients_faults(serve, tmp_path):
    daemon, steady = serve(), opened()
    for garbage in (b"", b"\xff" * 9, b"\x09\0\0\0{"):
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(str(tmp_path / "s"))
            peer.sendall(garbage)
    leaving = opened()
    assert maps(daemon.pid).count("uncann-obfuscation") == 2 and "libtorch" not in maps(daemon.pid)
    leaving._connection()._line.channel.close()  # all that the daemon sees of a client's death
    eventually(lambda: maps(daemon.pid).count("uncann-obfuscation") == 1)
    assert same_bits(steady(X), swapped(X))
    daemon.terminate()
    assert daemon.wait(20) == 0 and not (tmp_path / "s").exists()
    with pytest.raises(RuntimeError, match=r"no key service answers at .*`uncann key serve`"):
        opened()


def test_a_daemon_admits_only_its_list_and_takes_over_a_dead_ones_socket(serve):
    daemon = serve("--allow", str(os.geteuid() + 1))
    with pytest.raises(RuntimeError, match=f"does not admit user {os.geteuid()}"):
        opened()
    daemon.kill(), daemon.wait()
    serve("--allow", str(os.geteuid() + 1), "--allow", str(os.geteuid()))
    opened()
