"""Host tensors between the ranks of a group, over gloo. Each call returns when it is done.

Gloo reduces the wrong elements of a strided view, refuses FP8, and aborts the process when a message is longer than its
receiver expects. So it gets only dense bytes, or dense numbers that it knows, and only once the ranks agree on sizes.
"""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from uncann.ascend.device.distributed import network
from uncann.runtime.transfer import as_bits

_CALL_BYTES = 96  # room for the longest description of a call
_REDUCED_AS_THEY_ARE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_REDUCED_AS_THEY_ARE |= {torch.int8, torch.uint8, torch.int32, torch.int64}

# Gloo matches messages by a tag of 31 bits. Its lowest two say which kind of message this is.
_COLLECTIVE, _ENVELOPE, _CONTENTS = range(3)

Parts = Sequence[Tensor | None]
"""A tensor, or None, for each rank."""


def _tag(kind: int, number: int = 0) -> int:
    return number % 2**29 * 4 + kind


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(tensor: Tensor) -> Tensor:
    """A tensor's bytes: a view where it is dense, or else a copy."""
    dense = as_bits(tensor.resolve_conj().resolve_neg()).contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _room_for(tensor: Tensor) -> Tensor:
    return bytes_of(tensor) if _is_dense(tensor) else tensor.new_empty(tensor.nbytes, dtype=torch.uint8)


def _fill(tensor: Tensor, data: Tensor) -> None:
    if data.data_ptr() != tensor.data_ptr() or not _is_dense(tensor):
        bits = as_bits(tensor)
        bits.copy_(data.view(bits.dtype).view(bits.shape))


def compare(send_recv: Callable[[Parts, Parts], None], rank: int, call: str, numbers: Sequence[int]) -> Tensor:
    """Compare the ranks' calls, as every collective does first.

    Returns a row of each rank's numbers, of which there are two for each rank.

    Every rank raises if their calls differ.
    """
    text, size = torch.frombuffer(bytearray(call.encode().ljust(_CALL_BYTES)), dtype=torch.int64), len(numbers) // 2
    table = torch.cat([text, text.new_tensor(numbers)]).repeat(size, 1)
    send_recv([table[rank]] * size, table.unbind())

    calls, rows = table.split([len(text), len(numbers)], 1)
    if (calls != text).any():
        first, *others = (row.numpy().tobytes().decode().rstrip() for row in calls)
        rank, other = next((rank, other) for rank, other in enumerate(others, 1) if other != first)
        raise dist.DistBackendError(f"hccl: rank 0 of the group called {first}, but rank {rank} called {other}")
    return rows


class Wire:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout, options._threads = [network.device(store, rank, size, timeout)], timeout, 1
        self.gloo, self.rank, self.size = gloo(store, rank, size, options), rank, size
        self._messages = itertools.count()
        self._reduction: Any = None

    def send_recv(self, sent: Parts, received: Parts) -> None:
        """Send dense tensors to every other rank, and receive theirs."""
        works = [
            post([part], rank, _tag(_COLLECTIVE))
            for post, parts in ((self.gloo.recv, received), (self.gloo.send, sent))
            for rank, part in enumerate(parts)
            if rank != self.rank and part is not None and part.numel()
        ]
        for work in works:
            work.wait()

    def agree(self, call: str, sent: Parts = (), received: Parts = ()) -> None:
        """A barrier. Every rank raises if their calls differ, or if one sends what another does not expect."""
        sizes = [0 if part is None else part.nbytes for part in (*sent, *received)] or [0] * 2 * self.size
        sends, expects = compare(self.send_recv, self.rank, call, sizes).split(self.size, 1)
        for source, target in (sends != expects.T).nonzero().tolist():
            raise dist.DistBackendError(
                f"hccl: in {call}, rank {source} of the group sends {sends[source, target]} bytes to rank {target}, "
                f"which expects {expects[target, source]}"
            )

    def exchange(self, call: str, sent: Parts, received: Parts) -> None:
        """Run a collective that only moves data: `sent[r]` goes to rank r, and `received[r]` comes from it."""
        self.agree(call, sent, received)
        written = {part.untyped_storage().data_ptr() for part in received if part is not None}
        data = {
            key: bytes_of(part).clone() if part.untyped_storage().data_ptr() in written else bytes_of(part)
            for key, part in {id(part): part for part in sent if part is not None}.items()
        }
        outgoing = [data.get(id(part)) for part in sent]
        incoming = [None if part is None else _room_for(part) for part in received]
        incoming[self.rank] = outgoing[self.rank]
        self.send_recv(outgoing, incoming)
        for part, arrived in zip(received, incoming, strict=True):
            if part is not None and arrived is not None:
                _fill(part, arrived)

    def gather_into(self, call: str, output: Tensor, part: Tensor) -> None:
        """Gather the ranks' parts into `output`, where they follow one another whatever its shape."""
        data = _room_for(output)
        self.exchange(call, [part] * self.size, data.tensor_split(self.size))
        _fill(output, data)

    def reduce(self, call: str, parts: Sequence[Tensor], op: Any) -> list[Tensor]:
        """Each part, reduced over the ranks, as a new tensor. It may come back wider, to be rounded once.

        For `PREMUL_SUM`, the caller has multiplied.
        """
        dtype, counts = parts[0].dtype, [part.numel() for part in parts]
        self.agree(f"{call} ({op.name}) of {sum(counts)} {dtype}")
        # A narrow sum may overflow where the mean would not.
        if dtype not in _REDUCED_AS_THEY_ARE or (op == dist.ReduceOp.AVG and dtype.itemsize < 8):
            dtype = torch.float32 if dtype.is_floating_point else torch.int64
        total = torch.cat([part.to(dtype).flatten() for part in parts])
        options: Any = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if op in (dist.ReduceOp.AVG, dist.ReduceOp.PREMUL_SUM) else op
        # Kept, since gloo's thread would need the interpreter to free it, and aborts the process if that is exiting.
        self._reduction = self.gloo.allreduce([total], options)
        self._reduction.wait()
        if op == dist.ReduceOp.AVG:
            total.div_(self.size, rounding_mode=None if dtype.is_floating_point else "trunc")
        return [flat.view(part.shape) for flat, part in zip(total.split(counts), parts, strict=True)]

    def send(self, tensor: Tensor, target: int, tag: int) -> Callable[[], None]:
        """Start a send, and return a function that waits for it.

        An envelope goes first, with the size and tag of the contents.
        """
        data, number = bytes_of(tensor), next(self._messages)
        envelope = data.new_tensor([len(data), number], dtype=torch.int64)
        works = [self.gloo.send([envelope], target, _tag(_ENVELOPE, tag))]
        if len(data):
            works.append(self.gloo.send([data], target, _tag(_CONTENTS, number)))

        def finish() -> None:
            for work in works:
                work.wait()

        return finish

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Callable[[], int]:
        """Start a receive, and return a function that waits for it and gives the rank that sent."""
        envelope, tag = tensor.new_empty(2, dtype=torch.int64), _tag(_ENVELOPE, tag)
        work = self.gloo.recv_anysource([envelope], tag) if source is None else self.gloo.recv([envelope], source, tag)

        def finish() -> int:
            work.wait()
            sender, (nbytes, number) = work._source_rank(), envelope.tolist()
            data = _room_for(tensor) if nbytes == tensor.nbytes else tensor.new_empty(nbytes, dtype=torch.uint8)
            if nbytes:
                self.gloo.recv([data], sender, _tag(_CONTENTS, number)).wait()
            if nbytes != tensor.nbytes:
                raise dist.DistBackendError(
                    f"hccl: rank {sender} of the group sent {nbytes} bytes, but recv's tensor holds {tensor.nbytes}"
                )
            _fill(tensor, data)
            return sender

        return finish
