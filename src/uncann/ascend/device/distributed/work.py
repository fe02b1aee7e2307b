"""A collective, a send or a receive under way."""

import atexit
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from uncann.ascend.device.races import collectives

_SECONDS_AT_EXIT = 5

_unfinished: dict["Work", bool] = {}
"""The collectives that run, or that failed and have told nobody, and whether each will write a tensor."""


class Work(dist.Work):
    """The handle of a job. `job` returns the rank that it received from, or None. It starts once `after` is set."""

    def __init__(
        self, job: Callable[[], int | None], results: list[Tensor], after: threading.Event | None = None
    ) -> None:
        super().__init__()
        self._job: Any = job
        self._results, self._after, self.ended = results, after, threading.Event()
        self._source: int | None = None
        self._error: BaseException | None = None
        self.clock, self.is_barrier, self.in_background = collectives.so_far(), False, False

    def start(self, in_background: bool) -> "Work":
        _unfinished[self] = bool(self._results)
        self.in_background = in_background
        if in_background:
            threading.Thread(target=self._run, name="hccl", daemon=True).start()
        else:
            self._run()
            self._join()
        return self

    def _run(self) -> None:
        try:
            if self._after is not None:
                self._after.wait()
            # In inference mode any tensor may be written. The CPU's autocast must not reach the host views.
            with torch.inference_mode(), torch.autocast("cpu", enabled=False):
                self._source = self._job()
            _unfinished.pop(self, None)
        except BaseException as error:
            self._error = error
        finally:
            self._job = self._after = None
            self.ended.set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the job. As in PyTorch, a timeout of zero leaves only the group's."""
        collectives.waited(self)
        self._join(timeout)
        return True

    def _join(self, timeout: timedelta | None = None) -> None:
        if not self.ended.wait(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(f"hccl: the operation did not finish within timeout={timeout}")
        if self._error is not None:
            _unfinished.pop(self, None)
            raise self._error

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if has_ended := self.ended.is_set():
            collectives.completed(self)
        return has_ended

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """A future that is already complete.

        This waits, so that callbacks run on the caller's thread, and start collectives in one order on every rank.
        """
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        collectives.completed(self)
        future.set_result(self.result())
        return future

    def source_rank(self) -> int:
        self.wait()
        if self._source is None:
            raise RuntimeError("hccl: only a receive has a source rank")
        return self._source

    _source_rank = source_rank


def wait_for_writes() -> None:
    """Wait for the collectives and receives that write a tensor, as synchronising the device does."""
    for work, writes in _unfinished.copy().items():
        if writes:
            work._join()


@atexit.register
def settle() -> None:
    """Give unfinished work a few seconds, since other ranks may need it.

    But a rank that has failed must not hang on them.
    """
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    for work in _unfinished.copy():
        work.ended.wait(max(deadline - time.monotonic(), 0))
