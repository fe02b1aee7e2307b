"""Running a benchmark case: check every candidate's results, and then time them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uncann.bench.cases import Case
from uncann.bench.compare import assert_same_bits, leaves
from uncann.bench.measurement import Measurement
from uncann.bench.rivals import Rivals
from uncann.bench.timing import cuda_sampler, race, wall_sample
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


def saved_bytes(forward: Callable[..., Any], *tensors: Tensor) -> int:
    """The memory that autograd keeps alive for this call, inputs included. Views of one storage count once."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(*tensors)
    return sum(storage.nbytes() for storage in storages.values())


class Benchmark:
    def __init__(self, rounds: int, device: torch.device) -> None:
        self.rivals = Rivals(device)
        self._rounds, self._device = rounds, device
        self.sample = cuda_sampler(device) if device.type == "cuda" else wall_sample

    def measure(self, case: Case) -> Measurement:
        workload = case.workload(torch.bfloat16, self._device)
        trains, own = workload.upstream is not None, {"allocating": workload.whole_call(workload.ours)}
        if trains:
            workload.compare(result := own["allocating"](), workload.whole_call(workload.reference)())
        else:
            result = _checked_result(workload)
        forwards = self.rivals.checked(case, workload, leaves(result))
        rivals = {name: workload.whole_call(forward) for name, forward in forwards.items()}

        traffic = sum(t.nbytes for t in [*workload.tensors, workload.upstream, *leaves(result)] if t is not None)
        if not trains:
            half = case.workload(torch.float16, self._device)
            source, target = (torch.ones(traffic // 4, dtype=torch.bfloat16, device=self._device) for _ in range(2))
            own["with_out"] = partial(workload.ours, *workload.tensors, out=result)
            own["copy"] = partial(target.copy_, source)
            own["float16_with_out"] = partial(half.ours, *half.tensors, out=_checked_result(half))
        if workload.separate:
            own["separate"] = partial(workload.separate, *workload.tensors)
            assert_same_bits(own["separate"](), result)
        if workload.flops and self._device.type == "cpu":
            a, b, product = torch.ones(3, _SGEMM_SIZE, _SGEMM_SIZE)
            own["sgemm"] = partial(torch.mm, a, b, out=product)

        seconds = race({**own, **rivals}, self._rounds, self.sample)
        if "sgemm" in seconds:
            seconds["sgemm"] *= workload.flops / (2 * _SGEMM_SIZE**3)
        savers = {"uncann": workload.ours, **forwards} if trains else {}
        return Measurement(
            case,
            traffic,
            peers={name: seconds[name] for name in rivals},
            saved_bytes={name: saved_bytes(forward, *workload.tensors) for name, forward in savers.items()},
            **{name: seconds[name] for name in own},
        )
