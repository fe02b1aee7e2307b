"""The ranks of a group during one call of a fused operator: they exchange rows, and succeed or fail together."""

import contextlib
import json
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from uncann.ascend.device import capture
from uncann.ascend.device.distributed import wire
from uncann.ascend.device.distributed.links import Link
from uncann.ascend.device.distributed.wire import Parts


class Meeting:
    """A context for one call of a fused operator.

    An error within it is raised on every rank, and the group stays usable.

    Each exchange, and the end, begins with a handshake. A rank that has failed answers the next one with its error.

    Args:
        terms: The arguments that must be equal on all ranks, by name.
        members: The ranks of the group that take part, in the order in which they are numbered here. By default, all.
    """

    def __init__(self, link: Link, call: str, terms: Mapping[str, Any], members: Sequence[int] | None = None) -> None:
        self._link, self._call, self._terms = link, call, terms
        self.members = list(range(link.size) if members is None else members)
        self.rank, self.size = self.members.index(link.rank), len(self.members)
        self._is_over = self.size == 1
        self.seconds = 0.0
        """The time that this rank has spent on exchanges with the others."""

    def __enter__(self) -> "Meeting":
        if self.size > 1 and capture.is_planning():  # a trial run, which the other ranks may not make
            raise capture.Refused(f"{self._call} cannot run while an NPUGraph captures")
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._is_over:
            return
        if error is None:
            self._handshake([0] * self.size, {})
        elif isinstance(error, Exception):
            with contextlib.suppress(RuntimeError):  # this rank's own error says more
                self._handshake([0] * self.size, {"error": str(error)})

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """A context for a step that all ranks take: what one raises here, all raise, unless the links are broken."""
        self._is_over, start = True, time.perf_counter()
        yield
        self._is_over = False
        self.seconds += time.perf_counter() - start

    def _send_recv(self, sent: Parts, received: Parts) -> None:
        """Send and receive. Both lists have a part for each rank of the whole group."""
        device, others = self._link.device, set(self.members) - {self._link.rank}
        outgoing, incoming = (
            [part.to(device) if rank in others and part is not None else None for rank, part in enumerate(parts)]
            for parts in (sent, received)
        )
        self._link.send_recv(outgoing, incoming)
        for part, arrived in zip(received, incoming, strict=True):
            if part is not None and arrived is not None and arrived is not part:
                part.copy_(arrived)

    def _by_group_rank(self, values: Sequence[Any], absent: Any = None) -> list[Any]:
        found = dict(zip(self.members, values, strict=True))
        return [found.get(rank, absent) for rank in range(self._link.size)]

    def _handshake(self, counts: Sequence[int], remarks: Mapping[str, Any]) -> list[int]:
        """Tell each rank how many rows it will get from this one, and return how many come from each."""
        note, size = json.dumps({**self._terms, **remarks}, default=str).encode(), self._link.size
        digest = [len(note), -1 if "error" in remarks else zlib.crc32(note)]
        numbers = [*self._by_group_rank(counts, 0), *digest, *[0] * (size - len(digest))]
        with self._in_step():
            table = wire.compare(self._send_recv, self._link.rank, self._call, numbers)[self.members].tolist()
            if any(row[size : size + 2] != digest or row[size + 1] < 0 for row in table):
                raise dist.DistBackendError(
                    f"hccl: in {self._call}, {self._disagreement(note, [r[size] for r in table])}"
                )
        return [row[self._link.rank] for row in table]

    def _disagreement(self, note: bytes, lengths: Sequence[int]) -> str:
        """Say why the ranks' notes differ. They exchange the notes, and so all find the same fault."""
        own = torch.frombuffer(bytearray(note), dtype=torch.uint8)
        texts = [own if rank == self.rank else own.new_empty(length) for rank, length in enumerate(lengths)]
        self._send_recv([own] * self._link.size, self._by_group_rank(texts))
        notes = {rank: json.loads(text.numpy().tobytes()) for rank, text in zip(self.members, texts, strict=True)}
        for rank, other in notes.items():
            if "error" in other:
                return f"rank {rank} of the group failed: {other['error']}"
        first_rank, first = next(iter(notes.items()))
        return next(
            f"{name} must be the same on all ranks, got {first.get(name)} on rank {first_rank} "
            f"and {other.get(name)} on rank {rank}"
            for rank, other in notes.items()
            for name in first | other
            if first.get(name) != other.get(name)
        )

    def _exchange(self, parts: Sequence[Sequence[Tensor]]) -> tuple[list[int], list[Tensor]]:
        rows = [f"{own[0].dtype} {list(own[0].shape[1:])}" for own in parts]
        counts = self._handshake([len(part) for part in parts[0]], {"the rows that are sent": rows})
        results = [own[0].new_empty(sum(counts), *own[0].shape[1:]) for own in parts]
        with self._in_step():
            for own, result in zip(parts, results, strict=True):
                sent, received = ([wire.bytes_of(part) for part in each] for each in (own, result.split(counts)))
                received[self.rank].copy_(sent[self.rank])
                self._send_recv(self._by_group_rank(sent), self._by_group_rank(received))
        return counts, results

    def all_to_all(self, counts: Sequence[int], *tensors: Tensor) -> tuple[list[int], list[Tensor]]:
        """Each rank in turn gets its count of every tensor's rows. Returns the counts and the rows that come here.

        In a group of one, those are the tensors themselves.
        """
        if self.size == 1:
            return list(counts), list(tensors)
        return self._exchange([tensor.split(list(counts)) for tensor in tensors])

    def all_gather(self, *tensors: Tensor) -> list[Tensor]:
        """Gather each tensor's rows from all ranks, in the ranks' order. The tensors have equally many."""
        if self.size == 1:
            return list(tensors)
        dense = (wire.bytes_of(tensor).view(tensor.dtype).view(tensor.shape) for tensor in tensors)
        return self._exchange([[tensor] * self.size for tensor in dense])[1]
