"""Running a benchmark case: check every candidate's results, and then time them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed

from uncann.bench import peers
from uncann.bench.cases import FLOAT16_TARGET, Case, Workload
from uncann.bench.compare import SWIGLU_TOLERANCE, assert_same_bits, leaves
from uncann.bench.timing import race

_CHECKED_ROWS = 256


@dataclass(frozen=True)
class Measurement:
    """Seconds per call."""

    case: Case
    bytes: int
    """Each input read once, and each output written once."""
    allocating: float
    with_out: float
    float16_with_out: float
    copy: float
    """`Tensor.copy_`, reading and writing as many bytes."""
    peers: dict[str, float]

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def speedup(self) -> float:
        return self.peers[self.fastest_peer] / self.allocating

    @property
    def share_of_copy(self) -> float:
        return self.copy / self.with_out

    @property
    def float16_ratio(self) -> float:
        return self.float16_with_out / self.with_out

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes / self.with_out / 1e9

    @property
    def missed_targets(self) -> list[str]:
        case = self.case
        targets = {
            f"{case.peer_target:g}x the fastest peer": self.speedup >= case.peer_target,
            f"{case.copy_target} of copy_": self.share_of_copy >= (case.copy_target or 0),
            f"float16 within {FLOAT16_TARGET}x": self.float16_ratio <= FLOAT16_TARGET,
        }
        return [target for target, met in targets.items() if not met]


def _checked_result(case: Case, workload: Workload) -> Any:
    """Our result, after comparing rows from all over it with the reference, both as allocated and as refilled."""
    rows = slice(None, None, max(1, case.tokens // _CHECKED_ROWS) | 1)
    expected = workload.reference(*(tensor[rows] if tensor.ndim > 1 else tensor for tensor in workload.tensors))
    tolerance = SWIGLU_TOLERANCE if case.operator == "swiglu_mx_quant" else 0.0
    result = workload.ours(*workload.tensors)
    assert_same_bits([tensor[rows] for tensor in leaves(result)], expected, tolerance)
    for tensor in leaves(result):
        tensor.zero_()
    workload.ours(*workload.tensors, out=result)
    assert_same_bits([tensor[rows] for tensor in leaves(result)], expected, tolerance)
    return result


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
        workload, half = case.workload(torch.bfloat16), case.workload(torch.float16)
        result, half_result = _checked_result(case, workload), _checked_result(case, half)
        rivals = self._peers(case, workload)
        for name, rival in rivals.items():
            _check_peer(name, rival(), leaves(result))

        traffic = sum(tensor.nbytes for tensor in [*workload.tensors, *leaves(result)])
        source, target = torch.ones(2, traffic // 4, dtype=torch.bfloat16)
        own = {
            "allocating": partial(workload.ours, *workload.tensors),
            "with_out": partial(workload.ours, *workload.tensors, out=result),
            "copy": partial(target.copy_, source),
            "float16_with_out": partial(half.ours, *half.tensors, out=half_result),
        }
        seconds = race({**own, **rivals}, self._rounds)
        return Measurement(
            case, traffic, **{name: seconds[name] for name in own}, peers={name: seconds[name] for name in rivals}
        )

    def _peers(self, case: Case, workload: Workload) -> dict[str, Callable[[], Sequence[Tensor]]]:
        rivals: dict[str, Callable[[], Sequence[Tensor]]] = {
            "eager": partial(workload.chain, peers.PYTORCH, *workload.tensors)
        }
        if self._compiles:
            torch.compiler.reset()  # each case gets code for its own shape, and none hits the limit on recompiling
            compiled = torch.compile(
                lambda *tensors: workload.chain(peers.PYTORCH, *tensors), fullgraph=True, dynamic=False
            )
            try:
                compiled(*workload.tensors)
                rivals["torch.compile"] = partial(compiled, *workload.tensors)
            except (BackendCompilerFailed, torch._inductor.exc.InductorError) as error:
                self._compiles = False
                cause = str(error.inner_exception).strip().splitlines()[0]
                self.notes.append(f"torch.compile is not among the peers, as it cannot build C++ here: {cause}")
        if self._torchao and case.fmt:
            rivals["torchao"] = partial(workload.chain, self._torchao, *workload.tensors)
        return rivals
