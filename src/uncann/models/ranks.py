"""`Ranks`: the processes that share a command's work under torchrun, or one alone."""

import atexit
import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

_Item = TypeVar("_Item")
_PATIENCE = datetime.timedelta(days=1)  # for a rank that is still at work; one that has died is noticed at once


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[_Item]) -> Sequence[_Item]:
        return items[self.rank :: self.size]

    def gather(self, step: Callable[[], _Item]) -> list[_Item]:
        """Every rank's result. Where one meets a user's mistake, all raise it, so that none is left waiting."""
        if self.size == 1:
            return [step()]
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: Any = step()
        except (ValueError, OSError) as error:
            outcome = (OSError if isinstance(error, OSError) else ValueError)(str(error))
        dist.all_gather_object(outcomes, outcome)
        if failure := next((found for found in outcomes if isinstance(found, Exception)), None):
            raise failure
        return outcomes

    def each(self, step: Callable[[], _Item]) -> _Item:
        """Run a step on every rank, and return this rank's result once all have theirs."""
        own: list[_Item] = []
        self.gather(lambda: own.append(step()))
        return own[0]

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's tensor, on this one's device. It may overwrite the tensor."""
        if self.size == 1:
            return tensor
        dist.all_reduce(on_cpu := tensor.cpu())
        return on_cpu.to(tensor.device)


ALONE = Ranks()


@contextlib.contextmanager
def launched() -> Iterator[Ranks]:
    """torchrun's ranks, if it started this process. All that they exchange is on the CPU, so gloo serves GPUs too.

    The first rank alone reports a mistake. The others outlast it, or torchrun would end it before it had spoken.
    """
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield ALONE
        return
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_PATIENCE)
        atexit.register(dist.destroy_process_group)
    ranks = Ranks(dist.get_rank(), dist.get_world_size())
    try:
        yield ranks
    except (ValueError, OSError):
        if ranks.leads:
            raise
        with contextlib.suppress(RuntimeError):
            dist.barrier()  # which breaks when the first rank exits
        raise SystemExit(2) from None
