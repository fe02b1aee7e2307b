"""Running a benchmark case: check every candidate's results, and then time them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uncann.bench import linear, machine, rotation
from uncann.bench.cases import CASES, GPU_CASES, Case
from uncann.bench.compare import assert_same_bits, leaves
from uncann.bench.measurement import Measurement
from uncann.bench.overheads import OVERHEADS
from uncann.bench.ratios import Ratio
from uncann.bench.rivals import Rivals
from uncann.bench.timing import cuda_sampler, cuda_wall_sampler, race, wall_sample
from uncann.bench.workload import Workload

_CHECKED_ROWS = 256
_SGEMM_SIZE = 1024


def listed(device: torch.device) -> list[Case | Ratio]:
    """Everything that is measured on this device."""
    ratios = [*linear.ratios(device), *rotation.ratios(device)]
    if machine.is_gpu(device):
        return [*GPU_CASES, *ratios]
    return [*CASES, *ratios, *(ratio for ratio in OVERHEADS if ratio.available)]


def checked_result(workload: Workload) -> Any:
    """Our result, after comparing rows from all over it with the reference, both as allocated and as refilled.

    That runs on the CPU, where the tests hold it to the contract. Gradients need all rows, and stay on their device.
    """
    if workload.upstream is not None:
        workload.compare(result := workload.whole_call(workload.ours)(), workload.whole_call(workload.reference)())
        return result
    tensors, count = workload.tensors, workload.per_token
    rows = slice(None, None, max(1, len(tensors[0]) // _CHECKED_ROWS) | 1)

    def picked(tensors: Sequence[Tensor]) -> list[Tensor]:
        """As bytes, since CUDA has few operators for codes."""
        return [tensor.view(torch.uint8)[rows].cpu().view(tensor.dtype) for tensor in tensors]

    expected = workload.reference(*picked(tensors[:count]), *(tensor.cpu() for tensor in tensors[count:]))
    result = workload.ours(*tensors)
    workload.compare(picked(leaves(result)), expected)
    for tensor in leaves(result):
        tensor.view(torch.uint8).zero_()
    workload.ours(*tensors, out=result)
    workload.compare(picked(leaves(result)), expected)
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
        self.sample = cuda_sampler(device) if machine.is_gpu(device) else wall_sample
        self.wall = cuda_wall_sampler(device) if machine.is_gpu(device) else None

    def measure(self, case: Case) -> Measurement:
        workload = case.workload(torch.bfloat16, self._device)
        trains, own = workload.upstream is not None, {"allocating": workload.whole_call(workload.ours)}
        result = checked_result(workload)
        forwards = self.rivals.checked(case, workload, leaves(result))
        rivals = {name: workload.whole_call(forward) for name, forward in forwards.items()}

        traffic = sum(t.nbytes for t in [*workload.tensors, workload.upstream, *leaves(result)] if t is not None)
        if not trains:
            half = case.workload(torch.float16, self._device)
            source, target = (torch.ones(traffic // 4, dtype=torch.bfloat16, device=self._device) for _ in range(2))
            own["with_out"] = partial(workload.ours, *workload.tensors, out=result)
            own["copy"] = partial(target.copy_, source)
            own["float16_with_out"] = partial(half.ours, *half.tensors, out=checked_result(half))
        if workload.separate:
            own["separate"] = partial(workload.separate, *workload.tensors)
            assert_same_bits(own["separate"](), result)
        if workload.flops and not machine.is_gpu(self._device):
            a, b, product = torch.ones(3, _SGEMM_SIZE, _SGEMM_SIZE)
            own["sgemm"] = partial(torch.mm, a, b, out=product)

        seconds = race({**own, **rivals}, self._rounds, self.sample)
        if "sgemm" in seconds:
            seconds["sgemm"] *= workload.flops / (2 * _SGEMM_SIZE**3)
        small = {"uncann": own["allocating"], **rivals}
        wall = race(small, self._rounds, self.wall) if self.wall and case.is_small else {}
        savers = {"uncann": workload.ours, **forwards} if trains else {}
        return Measurement(
            case,
            traffic,
            peers={name: seconds[name] for name in rivals},
            saved_bytes={name: saved_bytes(forward, *workload.tensors) for name, forward in savers.items()},
            wall=wall,
            **{name: seconds[name] for name in own},
        )
