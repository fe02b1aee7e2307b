"""The service's parser, fed over a socket pair in this process. Any exception that escapes it fails the test."""

import contextlib
import os
import random
import socket

import numpy as np
import pytest

from tests.obfuscation.stores import DATA_ID, DATA_KEY, MODEL_ID, MODEL_KEY
from uncann.obfuscation import derivation
from uncann.obfuscation.client.buffer import shared_file
from uncann.obfuscation.frames import MAX_FRAME_BYTES, Channel, pack, unpack
from uncann.obfuscation.limits import MAX_BUFFER_BYTES, Settings
from uncann.obfuscation.service import session

OPEN = {"op": "open", "format": "obf-v1", **Settings(8, 0, 1, MODEL_ID, DATA_ID, 4)._asdict()}
BUFFER, CALC = {"op": "buffer"}, {"op": "calc", "rows": 2, "itemsize": 4, "c": 1.0}
ENCODE = {"op": "encode", "size": 8, "keep": [0], "ids": [1, 2]}
NONSENSE = [None, True, -1, 0, 3, 2**31, 2**64, 10**400, 0.5, float("nan"), float("inf"), "", "calc", [], [[1]], {}]


def replies(store, *steps):
    """A step is a message or raw bytes, alone or with a file. The client then stops writing, and the service runs."""
    ours, theirs = socket.socketpair()
    with contextlib.closing(Channel(ours)) as channel:
        for step in steps:
            message, file = step if isinstance(step, tuple) else (step, None)
            channel.send(message if isinstance(message, bytes) else pack(message), file and file.fileno())
        ours.shutdown(socket.SHUT_WR)
        session.serve(theirs, store)
        assert theirs.fileno() == -1
        found = []
        with contextlib.suppress(EOFError, ConnectionResetError):
            while True:
                found.append(unpack(channel.receive()))
        return found


@pytest.fixture
def file():
    with shared_file(64) as opened:
        yield opened


def test_a_conversation_in_single_bytes(store, file):
    os.pwrite(file.fileno(), np.arange(16, dtype=np.uint32).tobytes(), 0)
    found = replies(store, OPEN, (BUFFER, file), *(bytes([byte]) for byte in pack(CALC) + pack(ENCODE)))
    assert found[1:] == [{}, {}, {"ids": derivation.tokens(DATA_KEY, 8, [0])[1:3].tolist()}]
    assert np.frombuffer(os.pread(file.fileno(), 32, 0), np.uint32).tolist() == [3, 4, 5, 0, 1, 2, 7, 6]


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ((MAX_FRAME_BYTES + 1).to_bytes(4, "little"), "at most"),
        (b"\0\0\0\0", "must hold JSON"),
        (b"\2\0\0\0[]", "JSON object"),
        ((50000).to_bytes(4, "little") + b"[" * 50000, "must hold JSON"),
        (CALC | {"rows": 3}, "rows must be an int from 1 to 2"),
        (CALC | {"itemsize": 3}, "itemsize"),
        (ENCODE | {"size": 2**40}, "size"),
        (BUFFER, "with a file descriptor"),
        (OPEN, "a request must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_ends_the_connection(store, file, request_, words):
    _, _, last = replies(store, OPEN, (BUFFER, file), request_, CALC)
    assert words in last["refused"]


def test_a_buffer_that_could_shrink_or_is_too_large_is_refused(store, tmp_path):
    unsealed = os.fdopen(os.memfd_create("unsealed", os.MFD_ALLOW_SEALING), "r+b")
    for file in (unsealed, (tmp_path / "plain").open("w+b"), shared_file(MAX_BUFFER_BYTES + 1)):
        with file:
            file.write(bytes(64)), file.flush()
            _, last = replies(store, OPEN, (BUFFER, file), CALC)
            assert "refused" in last


def spoiled(message, chance):
    frame, kind = bytearray(pack(message)), chance.randrange(5)
    if kind == 0:
        return pack(message | {chance.choice(list(message)): chance.choice(NONSENSE)})
    if kind == 1:
        return bytes(frame[: chance.randrange(1, len(frame))])
    if kind == 2:
        return chance.randbytes(chance.randrange(1, 40))
    if kind == 3:
        return chance.choice([0, 1, len(frame), 2**32 - 1]).to_bytes(4, "little") + bytes(frame[4:])
    for _ in range(chance.randint(1, 3)):
        frame[chance.randrange(len(frame))] ^= 1 << chance.randrange(8)
    return bytes(frame)


@pytest.mark.parametrize("rounds", [1000, pytest.param(30000, marks=pytest.mark.slow)])
def test_fuzzing_leaks_no_exception_descriptor_or_key(store, file, rounds):
    chance, held, outcomes = random.Random(rounds), len(os.listdir("/proc/self/fd")), set()
    for _ in range(rounds):
        steps = [OPEN, BUFFER, CALC, ENCODE, CALC, ENCODE | {"op": "decode"}]
        steps[place] = spoiled(steps[place := chance.randrange(len(steps))], chance)
        stray = chance.randrange(20)
        found = replies(store, *((step, file) if i in (1, stray) else step for i, step in enumerate(steps)))
        assert not any("refused" in reply for reply in found[:-1]) and MODEL_KEY.hex() not in str(found)
        outcomes.add(len(found))
    assert outcomes >= set(range(1, 7)) and len(os.listdir("/proc/self/fd")) <= held
