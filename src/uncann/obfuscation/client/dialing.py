"""Reaches the key service: the daemon that `UNCANN_KEY_SOCKET` names, or else a private child, started when needed."""

import atexit
import contextlib
import math
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from uncann.obfuscation import keys
from uncann.obfuscation.frames import Channel, pack
from uncann.obfuscation.limits import ArgumentError, ServiceError

_DEFAULT_TIMEOUT = 30.0
_LONGEST_TIMEOUT = 86400


class Line(NamedTuple):
    channel: Channel
    give_up: Callable[[], None]
    """Gives up on a service that has hung. A private one is killed, so that the next connection starts another."""


def _timeout() -> float:
    text = os.environ.get("UNCANN_KEY_TIMEOUT")
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise ArgumentError(f"UNCANN_KEY_TIMEOUT must be seconds above 0 and at most {_LONGEST_TIMEOUT}, got {text!r}")
    return seconds


class _Child:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self.control = Channel(ours)
        # It finds the packages that this process does, and needs no pool of threads for linear algebra.
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "uncann.obfuscation.service", str(theirs.fileno())],
                env=variables | {"OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C passes its group by. And if it is stopped when its parent dies, the kernel hangs it up.
                process_group=0,
            )

    def connect(self, seconds: float) -> Line:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                self.control.socket.settimeout(seconds)
                self.control.ask(pack({"store": str(keys.directory())}), theirs.fileno())
        except BaseException:
            ours.close()
            raise
        ours.settimeout(seconds)
        return Line(Channel(ours), self.kill)

    def kill(self) -> None:
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.control.close()


_child: _Child | None = None
_starting = threading.Lock()


def _dial_child(seconds: float) -> Line:
    global _child
    with _starting:
        for _ in range(2):  # the one that was running may have died since
            if _child is None or _child.control.socket.fileno() < 0:
                _child = _Child()
            try:
                return _child.connect(seconds)
            except TimeoutError:
                _child.kill()
                raise ServiceError(f"the key service did not answer in {seconds:g} s, and was ended") from None
            except (EOFError, ConnectionError):
                _child.kill()
        raise ServiceError(f"the key service, `{sys.executable} -m uncann.obfuscation.service`, ended as it started")


def _dial_daemon(path: str, seconds: float) -> Line:
    peer = socket.socket(socket.AF_UNIX)
    peer.settimeout(seconds)
    try:
        peer.connect(os.path.expanduser(path))
    except OSError as error:
        peer.close()
        advice = "start it with `uncann key serve`, or unset UNCANN_KEY_SOCKET"
        raise ServiceError(f"no key service answers at {path} ({error.strerror or error}): {advice}") from None
    return Line(Channel(peer), lambda: None)


def dial() -> Line:
    path = os.environ.get("UNCANN_KEY_SOCKET")
    return _dial_daemon(path, _timeout()) if path else _dial_child(_timeout())


@atexit.register
def _at_exit() -> None:
    if _child is not None:
        _child.kill()


def _after_fork() -> None:
    """Drop the control socket, a copy of which would keep the parent's service alive."""
    global _child, _starting
    if _child is not None:
        _child.control.close()
        _child.process.returncode = 0  # it is not this process's to wait for, or to kill
    _child, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
