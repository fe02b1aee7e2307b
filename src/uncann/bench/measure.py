"""Running a benchmark case: check every candidate's results, and then time them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed

from uncann.bench import peers
from uncann.bench.cases import Case
from uncann.bench.compare import assert_same_bits, leaves
from uncann.bench.measurement import Measurement
from uncann.bench.timing import race
from uncann.bench.workload import Workload

_CHECKED_ROWS = 256
_SGEMM_SIZE = 1024


def _checked_result(workload: Workload) -> Any:
    """Our result, after comparing rows from all over it with the reference, both as allocated and as refilled."""
    tensors, count = workload.tensors, workload.per_token
    rows = slice(None, None, max(1, len(tensors[0]) // _CHECKED_ROWS) | 1)
    expected = workload.reference(*(tensor[rows] for tensor in tensors[:count]), *tensors[count:])
    result = workload.ours(*tensors)
    workload.compare([tensor[rows] for tensor in leaves(result)], expected)
    for tensor in leaves(result):
        tensor.zero_()
    workload.ours(*tensors, out=result)
    workload.compare([tensor[rows] for tensor in leaves(result)], expected)
    return result


def _whole_call(workload: Workload, forward: Callable[..., Any]) -> Callable[[], Any]:
    """`forward` on the workload's tensors, and the backward pass if it has one."""

    def with_gradients() -> Sequence[Tensor]:
        (result,) = leaves(forward(*workload.tensors))
        return result.detach(), *torch.autograd.grad(result, workload.tensors, workload.upstream)

    return partial(forward, *workload.tensors) if workload.upstream is None else with_gradients


def saved_bytes(forward: Callable[..., Any], *tensors: Tensor) -> int:
    """The memory that autograd keeps alive for this call, inputs included. Views of one storage count once."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(*tensors)
    return sum(storage.nbytes() for storage in storages.values())


def _check_peer(name: str, theirs: Sequence[Tensor], ours: Sequence[Tensor]) -> None:
    """A peer must do the same job, if not to the bit: Inductor skips a rounding, which moves 3% of the codes."""
    for index, (a, b) in enumerate(zip(theirs, ours, strict=True)):
        close = a.view(torch.uint8) == b.view(torch.uint8) if b.itemsize == 1 else a.isclose(b, rtol=2**-6)
        if (share := float(close.float().mean())) < 0.9:
            raise AssertionError(f"{name} agrees with uncann on only {share:.0%} of output {index}")


class Benchmark:
    def __init__(self, rounds: int) -> None:
        self.notes: list[str] = []
        """Why a peer is missing."""
        self._rounds = rounds
        self._torchao = peers.torchao()
        self._compiles = True
        if self._torchao is None:
            self.notes.append("torchao is not installed, so it is not among the peers.")

    def measure(self, case: Case) -> Measurement:
        workload = case.workload(torch.bfloat16)
        trains, own = workload.upstream is not None, {"allocating": _whole_call(workload, workload.ours)}
        if trains:
            workload.compare(result := own["allocating"](), _whole_call(workload, workload.reference)())
        else:
            result = _checked_result(workload)
        forwards = self._peers(case, workload)
        rivals = {name: _whole_call(workload, forward) for name, forward in forwards.items()}
        for name, rival in rivals.items():
            _check_peer(name, rival(), leaves(result))

        traffic = sum(t.nbytes for t in [*workload.tensors, workload.upstream, *leaves(result)] if t is not None)
        if not trains:
            half, (source, target) = case.workload(torch.float16), torch.ones(2, traffic // 4, dtype=torch.bfloat16)
            own["with_out"] = partial(workload.ours, *workload.tensors, out=result)
            own["copy"] = partial(target.copy_, source)
            own["float16_with_out"] = partial(half.ours, *half.tensors, out=_checked_result(half))
        if workload.separate:
            own["separate"] = partial(workload.separate, *workload.tensors)
            assert_same_bits(own["separate"](), result)
        if workload.flops:
            a, b, product = torch.ones(3, _SGEMM_SIZE, _SGEMM_SIZE)
            own["sgemm"] = partial(torch.mm, a, b, out=product)

        seconds = race({**own, **rivals}, self._rounds)
        if workload.flops:
            seconds["sgemm"] *= workload.flops / (2 * _SGEMM_SIZE**3)
        savers = {"uncann": workload.ours, **forwards} if trains else {}
        return Measurement(
            case,
            traffic,
            peers={name: seconds[name] for name in rivals},
            saved_bytes={name: saved_bytes(forward, *workload.tensors) for name, forward in savers.items()},
            **{name: seconds[name] for name in own},
        )

    def _peers(self, case: Case, workload: Workload) -> dict[str, Callable[..., Sequence[Tensor]]]:
        """Each peer's forward pass."""
        rivals: dict[str, Callable[..., Sequence[Tensor]]] = {"eager": partial(workload.chain, peers.PYTORCH)}
        if self._compiles:
            torch.compiler.reset()  # each case gets code for its own shape, and none hits the limit on recompiling
            compiled = torch.compile(
                lambda *tensors: workload.chain(peers.PYTORCH, *tensors), fullgraph=True, dynamic=False
            )
            try:
                _whole_call(workload, compiled)()
                rivals["torch.compile"] = compiled
            except (BackendCompilerFailed, torch._inductor.exc.InductorError) as error:
                self._compiles = False
                cause = str(error.inner_exception).strip().splitlines()[0]
                self.notes.append(f"torch.compile is not among the peers, as it cannot build C++ here: {cause}")
        if self._torchao and case.fmt:
            rivals["torchao"] = partial(workload.chain, self._torchao)
        return rivals
