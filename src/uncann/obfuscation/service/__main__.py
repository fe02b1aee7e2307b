"""The private service. Its parent hands it connections over a control socket, and it ends when that closes."""

import os
import socket
import sys
from pathlib import Path

from uncann.obfuscation.frames import DONE, Channel, unpack
from uncann.obfuscation.service import session


def main(descriptor: int) -> None:
    control = Channel(socket.socket(fileno=descriptor))
    control.socket.setblocking(True)
    try:
        while True:
            store = Path(unpack(control.receive())["store"])
            if (connection := control.take_descriptor()) is not None:  # or this process has run out of them
                session.start(socket.socket(fileno=connection), store)
            control.send(DONE)
    except (EOFError, ConnectionError):
        os._exit(0)  # without waiting for any thread


if __name__ == "__main__":
    main(int(sys.argv[1]))
