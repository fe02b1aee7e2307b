"""Each thread's pending error messages."""

import threading
from collections import deque

_MESSAGES, _THREADS, _LENGTH = 8, 256, 480  # so that all of one thread's fit the C library's buffer

# By the system's thread id: Python forgets a C thread's own state between calls.
_pending: dict[int, deque[str]] = {}
_lock = threading.Lock()


def report(message: str) -> None:
    with _lock:
        own = _pending.pop(threading.get_native_id(), None) or deque(maxlen=_MESSAGES)
        own.appendleft(message[:_LENGTH])
        _pending[threading.get_native_id()] = own
        if len(_pending) > _THREADS:
            del _pending[next(iter(_pending))]


def take() -> str:
    """Return this thread's pending messages, newest first, and forget them."""
    with _lock:
        return "\n".join(_pending.pop(threading.get_native_id(), ()))
