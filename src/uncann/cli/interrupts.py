"""Ctrl-C, which Python can lose or disguise."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


def _interrupt_at_next_call(frame: Any, event: str, argument: Any) -> None:
    if event in ("call", "c_call"):
        raise KeyboardInterrupt  # which also removes this function as the profiler


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _InterruptAtNextImport:
    """A finder for `sys.meta_path`. It spares the imports of code that is cleaning up."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if _in_main_thread() and sys.exception() is None:
            raise KeyboardInterrupt


@contextlib.contextmanager
def heeding_interrupts() -> Iterator[None]:
    """One Ctrl-C ends the block with a `KeyboardInterrupt`, wherever it lands.

    In a finaliser or a callback from C, Python would print it and carry on, and compilers run many of those.
    An extension module that is interrupted as it loads reports some other error, or none.
    """
    report, finder = sys.unraisablehook, _InterruptAtNextImport()

    def on_signal(number: int, frame: Any) -> None:
        if finder not in sys.meta_path:
            sys.meta_path.insert(0, finder)
        raise KeyboardInterrupt

    def on_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            sys.setprofile(_interrupt_at_next_call)  # a second signal would be handled here, and lost again
        else:
            report(unraisable)

    if not _in_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # a background job, for one, ignores Ctrl-C
        return
    try:
        sys.unraisablehook = on_unraisable
        signal.signal(signal.SIGINT, on_signal)
        yield
    except Exception as error:
        if finder in sys.meta_path:
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = report
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
