"""The process group behind "hccl". Each collective is a job on the host views of its tensors."""

import copy
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from uncann.ascend import missing
from uncann.ascend.device import capture, memory, steps
from uncann.ascend.device.distributed import calls, checks, links, private, rules, work
from uncann.ascend.device.distributed.calls import GroupCall, Tensors
from uncann.ascend.device.distributed.wire import Wire
from uncann.ascend.device.distributed.work import Work
from uncann.ascend.device.races import collectives

_ProcessGroup: Any = dist.ProcessGroup  # whose stubs have overloads that PyTorch never calls

_LONGEST_NAME = 127

Job = Callable[[Tensors, Tensors], None]
"""A collective's work, as a function of the outputs and the inputs."""


def _called_by_name() -> bool:
    """Whether the call came through `torch.distributed`'s functions.

    A compiled graph's call comes from C++, with the host views that it runs on.
    """
    frame: Any = sys._getframe(1)
    while frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_globals is vars(c10d)


class ProcessGroupHCCL(_ProcessGroup):
    class Options:
        """These options tune the vendor's library, and change nothing here."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.hccl_config: dict[str, Any] = {}
            self.group_id, self._timeout = "", dist.default_pg_timeout
            self.global_ranks_in_group: list[int] = []

    @classmethod
    def create(cls, group: Any, options: Any) -> "ProcessGroupHCCL":
        if options is not None and not isinstance(options, cls.Options):
            raise TypeError(f"pg_options must be a ProcessGroupHCCL.Options or None, got {type(options).__name__}")
        options = copy.copy(options) or cls.Options()
        options.group_id, options.global_ranks_in_group = group.group_id, group.global_ranks_in_group
        options._timeout = group.timeout
        return cls(group.store, group.group_rank, group.group_size, options)

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta | Options = dist.default_pg_timeout
    ) -> None:
        """Connect the ranks. As in the vendor's constructor, options may stand in the timeout's place."""
        super().__init__(rank, size)
        if isinstance(timeout, timedelta):
            self.options = self.Options()
            self.options._timeout = timeout
        else:
            self.options = copy.copy(timeout)
        self.options.hccl_config = copy.copy(self.options.hccl_config)
        self._store, self._connections, self._comm_name = store, 0, ""
        self.connect()
        self._register_backend(torch.device("npu"), self.BackendType.GLOO, self._wire.gloo)
        self._set_default_backend(self.BackendType.GLOO)

    def connect(self) -> None:
        """Make new links between the ranks, which all call this. A timeout breaks the old ones for good."""
        self._connections += 1
        store = dist.PrefixStore(str(self._connections), self._store)
        self._wire, self._in_use = Wire(store, self.rank(), self.size(), self.options._timeout), False
        self._idle: threading.Event | None = None

    # The vendor's additions.

    def get_hccl_comm_name(self, rankid: int, /, *, init_comm: bool = True) -> str:
        """The group's name, which is the same on every rank.

        The vendor makes a communicator on first use, and until then it has no name.
        """
        if isinstance(rankid, bool) or not isinstance(rankid, int):
            raise TypeError(f"get_hccl_comm_name: the rank must be an int, got {type(rankid).__name__}")
        if rankid < 0:
            raise RuntimeError(f"get_hccl_comm_name: Invalid rank {rankid}: it must be 0 or more")
        self._in_use |= bool(init_comm)
        if not self._in_use:
            return ""
        self._comm_name = self._comm_name or links.unused_name(f"group_name_{self.options.group_id}")
        links.named[self._comm_name] = self
        return self._comm_name

    def _set_hccl_comm_name(self, name: str, /) -> None:
        if not isinstance(name, str) or not 0 < len(name.encode()) <= _LONGEST_NAME:
            raise RuntimeError(f"_set_hccl_comm_name: the name must have 1 to {_LONGEST_NAME} bytes, got {name!r}")
        if self._comm_name not in ("", name):
            raise RuntimeError(f"_set_hccl_comm_name: the group is already named {self._comm_name!r}, got {name!r}")
        self._comm_name = name

    def link(self) -> links.Link:
        """The group's links for a fused operator, once the collectives that are under way have ended."""
        if self._idle is not None:
            self._idle.wait()
        return links.Link(self.rank(), self.size(), self._wire.send_recv, torch.device("cpu"))

    # What PyTorch asks of a group.

    def getBackendName(self) -> str:
        return "hccl"

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """The kinds of device that this group serves.

        PyTorch lets this group stand for all of "cpu:gloo,npu:hccl". With no backend named, it serves both too.
        """
        backend = c10d._world.pg_map[self][0] if self in c10d._world.pg_map else "hccl"
        return [torch.device(kind) for kind in (["npu"] if backend in ("hccl", "npu:hccl") else ["cpu", "npu"])]

    def _get_backend(self, device: torch.device) -> Any:
        """The backend for a device. For the npu, the group is its own backend."""
        if (kind := torch.device(device.type)) not in self._device_types:
            return super()._get_backend(device)
        return self if kind.type == "npu" else self._wire.gloo

    def __getattr__(self, name: str) -> Any:
        """Pass to gloo what only a backend is asked, such as `supports_splitting`."""
        if "_wire" not in vars(self) or not hasattr(self._wire.gloo, name):
            raise AttributeError(missing.explain(f"ProcessGroupHCCL.{name}"))
        return getattr(self._wire.gloo, name)

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._wire.gloo._set_default_timeout(timeout)
        self.options._timeout = timeout

    def shutdown(self) -> None:
        work.settle()
        if links.named.get(self._comm_name) is self:
            del links.named[self._comm_name]
        super().shutdown()

    def _start_coalescing(self, device: torch.device) -> None:
        """Do nothing: each call starts as it is made."""

    def _end_coalescing(self, device: torch.device) -> Work:
        return Work(work.wait_for_writes, []).start(False)

    # How a call runs.

    def _submit(self, call: GroupCall, begin: Callable[[GroupCall], Work]) -> Work:
        """Check and start a call.

        Every collective, send and receive passes through here once, on the caller's thread.
        """
        written, read = ([checks.plain(call.name, tensor) for tensor in each] for each in (call.written, call.read))
        call = dataclasses.replace(call, written=written, read=read)
        for device in {torch.device(tensor.device.type) for tensor in written + read}:
            if device not in self._device_types and (device.type != "cpu" or _called_by_name()):
                raise RuntimeError(f"No backend type associated with device type {device}: hccl takes npu tensors")
        calls.check(call)
        rules.check(call)
        self._in_use = True
        return collectives.submit(self, call, begin)

    def _start(self, call: GroupCall, job: Job, options: Any) -> Work:
        """Start a job in order with the group's other collectives, as on a stream."""

        def replayed(outputs: Tensors, inputs: Tensors) -> None:
            checks.allocated(call.name, outputs + inputs)
            job(outputs, inputs)

        def begin(call: GroupCall) -> Work:
            views, in_background = calls.on_host(call), getattr(options, "asyncOp", True)
            if capture.recorder() is not None:
                capture.now_or_later(steps.Step(call.name, self._enqueue, (replayed, views, call.written, False), {}))
                return Work(lambda: None, call.written).start(False)
            return self._enqueue(job, calls.held(call, views) if in_background else views, call.written, in_background)

        return self._submit(call, begin)

    def _enqueue(self, job: Job, views: tuple[Tensors, Tensors], results: Tensors, in_background: bool) -> Work:
        started = Work(functools.partial(job, *views), results, after=self._idle)
        self._idle = started.ended
        return started.start(in_background)

    def _at(self, rank: int, tensors: Tensors) -> list[Tensor | None]:
        """A part for each rank: the one tensor, if there is one, for `rank`, and None for the others."""
        return [tensors[0] if tensors and other == rank else None for other in range(self.size())]

    def _root(self, call: str, name: str, options: Any) -> int:
        return checks.rank(call, name, options.rootRank, self.size())

    # The collectives that move data.

    def barrier(self, opts: Any = None) -> Work:
        return self._start(GroupCall("barrier", [], []), lambda *_: self._wire.agree("barrier"), opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        checks.count("broadcast", "tensors", tensors, 1)
        root = self._root("broadcast", "src", opts or dist.BroadcastOptions())

        def job(outputs: Tensors, _: Tensors) -> None:
            others = [outputs[0] if self.rank() == root != rank else None for rank in range(self.size())]
            received = self._at(root, [] if self.rank() == root else outputs)
            self._wire.exchange(f"broadcast from {root}", others, received)

        return self._start(
            GroupCall("broadcast", tensors, tensors if self.rank() == root else [], peer=root), job, opts
        )

    def allgather(self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = None) -> Work:
        checks.count("all_gather", "input_tensors", input_tensors, 1)
        checks.count("all_gather", "tensor_list", output_tensors[0], self.size())

        def job(outputs: Tensors, inputs: Tensors) -> None:
            self._wire.exchange("all_gather", inputs * self.size(), outputs)

        return self._start(GroupCall("all_gather", output_tensors[0], input_tensors), job, opts)

    def allgather_coalesced(self, output_lists: list[Tensors], input_list: Tensors, opts: Any = None) -> Work:
        checks.count("all_gather_coalesced", "output_tensor_lists", output_lists, self.size())
        for outputs in output_lists:
            checks.count("all_gather_coalesced", "each output list", outputs, len(input_list))
        rows = zip(zip(*output_lists, strict=True), input_list, strict=True)
        return _together([self.allgather([list(outputs)], [tensor], opts) for outputs, tensor in rows])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        call = "all_gather_into_tensor"
        checks.elements(call, "output_tensor", output, input.numel() * self.size())

        def job(outputs: Tensors, inputs: Tensors) -> None:
            self._wire.gather_into(call, outputs[0], inputs[0])

        return self._start(GroupCall(call, [output], [input]), job, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return _together([self.all_gather_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)])

    def gather(self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = None) -> Work:
        root = self._root("gather", "dst", opts or dist.GatherOptions())
        gathered = output_tensors[0] if self.rank() == root else []
        checks.count("gather", "gather_list", gathered, self.size() if self.rank() == root else 0)

        def job(outputs: Tensors, inputs: Tensors) -> None:
            self._wire.exchange(f"gather to {root}", self._at(root, inputs), outputs or self._at(root, []))

        return self._start(GroupCall("gather", gathered, input_tensors, peer=root), job, opts)

    def scatter(self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None) -> Work:
        root = self._root("scatter", "src", opts or dist.ScatterOptions())
        scattered = input_tensors[0] if self.rank() == root else []
        checks.count("scatter", "scatter_list", scattered, self.size() if self.rank() == root else 0)

        def job(outputs: Tensors, inputs: Tensors) -> None:
            self._wire.exchange(f"scatter from {root}", inputs or self._at(root, []), self._at(root, outputs))

        return self._start(GroupCall("scatter", output_tensors, scattered, peer=root), job, opts)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        checks.count("all_to_all", "output_tensor_list", output_tensors, self.size())
        checks.count("all_to_all", "input_tensor_list", input_tensors, self.size())

        def job(outputs: Tensors, inputs: Tensors) -> None:
            self._wire.exchange("all_to_all", inputs, outputs)

        return self._start(GroupCall("all_to_all", output_tensors, input_tensors), job, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, opts: Any = None
    ) -> Work:
        received = checks.splits("all_to_all_single", "output", output_split_sizes, output, self.size())
        sent = checks.splits("all_to_all_single", "input", input_split_sizes, input, self.size())

        def job(outputs: Tensors, inputs: Tensors) -> None:
            self._wire.exchange("all_to_all_single", inputs[0].split(sent), outputs[0].split(received))

        return self._start(GroupCall("all_to_all_single", [output], [input]), job, opts)

    # Those that reduce.

    def _reduce(self, call: GroupCall, opts: Any, share: Callable[..., Any]) -> Work:
        """Start a reduction. All ranks reduce all of the inputs, and `share` picks what fills this rank's outputs."""
        given = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)  # or the op itself
        op = checks.reduction(call.name, given, call.read[0].dtype)
        described = call.name if call.peer is None else f"{call.name} to {call.peer}"
        factor = private.factor_of(given) if op == dist.ReduceOp.PREMUL_SUM else None
        if isinstance(factor, Tensor):
            checks.elements(call.name, "the factor of PREMUL_SUM", factor, 1)
            factor = memory.host_view(factor.detach().clone())

        def job(outputs: Tensors, inputs: Tensors) -> None:
            if factor is not None:
                inputs = [part * float(factor) for part in inputs]
            for output, result in zip(outputs, share(self._wire.reduce(described, inputs, op)), strict=False):
                output.copy_(result.view(output.shape))

        return self._start(dataclasses.replace(call, op=op), job, opts)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._reduce(GroupCall("all_reduce", tensors, tensors), opts, list)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        root = self._root("reduce", "dst", opts or dist.ReduceOptions())
        return self._reduce(
            GroupCall("reduce", tensors, tensors, peer=root), opts, lambda parts: parts if self.rank() == root else []
        )

    def reduce_scatter(self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None) -> Work:
        checks.count("reduce_scatter", "input_list", input_tensors[0], self.size())
        checks.elements("reduce_scatter", "output", output_tensors[0], input_tensors[0][self.rank()].numel())
        return self._reduce(
            GroupCall("reduce_scatter", output_tensors, input_tensors[0]), opts, lambda parts: [parts[self.rank()]]
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        checks.elements("reduce_scatter_tensor", "input", input, output.numel() * self.size())

        def share(parts: Tensors) -> Tensors:
            return [parts[0].flatten().tensor_split(self.size())[self.rank()]]

        return self._reduce(GroupCall("reduce_scatter_tensor", [output], [input]), opts, share)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return _together([self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)])

    allreduce_coalesced = allreduce
    # Their names before PyTorch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Point to point. These never wait, nor keep order with the collectives.

    def _message(self, call: GroupCall, name: str, post: Callable[[Tensor, Any, int], Any], tag: int) -> Work:
        checks.count(call.name, "tensors", call.written + call.read, 1)
        if capture.recorder() is not None:
            raise NotImplementedError(f"uncann's NPUGraph captures collectives, but not {call.name}")
        peer = call.peer
        if self.size() == 1 or (peer is not None and checks.rank(call.name, name, peer, self.size()) == self.rank()):
            raise ValueError(f"{call.name}: {name} must be another rank than this one, {self.rank()}, got {peer}")

        def begin(call: GroupCall) -> Work:
            written, read = calls.held(call, calls.on_host(call))
            return Work(post((written or read)[0], peer, tag), call.written).start(True)

        return self._submit(call, begin)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._message(GroupCall("send", [], tensors, peer=dstRank), "dst", self._wire.send, tag)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> Work:
        return self._message(GroupCall("recv", tensors, [], peer=srcRank), "src", self._wire.receive, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)


def _together(works: Sequence[Work]) -> Work:
    def finish() -> None:
        for each in works:
            each.wait()

    return Work(finish, [tensor for each in works for tensor in each._results]).start(capture.recorder() is None)
