"""The peers that can run a case on this machine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed

from uncann.bench import liger, machine, peers
from uncann.bench.cases import Case
from uncann.bench.workload import Workload

Forward: TypeAlias = Callable[..., Sequence[Tensor]]


def _check(name: str, theirs: Sequence[Tensor], ours: Sequence[Tensor]) -> None:
    """A peer must do the same job, if not to the bit: Inductor skips a rounding, which moves 3% of the codes."""
    for index, (a, b) in enumerate(zip(theirs, ours, strict=name != "liger")):  # whose norms return no rstd
        close = a.view(torch.uint8) == b.view(torch.uint8) if b.itemsize == 1 else a.isclose(b, rtol=2**-6)
        if (share := float(close.float().mean())) < 0.9:
            raise AssertionError(f"{name} agrees with uncann on only {share:.0%} of output {index}")


def _compiled(workload: Workload, library: peers.Library) -> Forward:
    return torch.compile(lambda *tensors: workload.chain(library, *tensors), fullgraph=True, dynamic=False)


def _first_line(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)  # which the compiler's errors wrap
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


class Rivals:
    def __init__(self, device: torch.device) -> None:
        self.notes: list[str] = []
        """Why a peer is missing."""
        self.compiles = True
        self._on_gpu, self._torchao = machine.is_gpu(device), peers.torchao()
        if self._torchao is None:
            self.notes.append("torchao is not installed, so it is not among the peers.")

    def checked(self, case: Case, workload: Workload, ours: Sequence[Tensor]) -> dict[str, Forward]:
        """Each peer's forward pass, once its results have agreed with `ours`."""
        found: dict[str, Forward] = {}

        def add(name: str, forward: Forward | None) -> None:
            if forward:
                _check(name, workload.whole_call(forward)(), ours)
                found[name] = forward

        add("eager", partial(workload.chain, peers.PYTORCH))
        torch.compiler.reset()  # each case gets code for its own shape, and none hits the limit on recompiling
        if not self._on_gpu:
            try:
                add("torch.compile", _compiled(workload, peers.PYTORCH) if self.compiles else None)
            except (BackendCompilerFailed, torch._inductor.exc.InductorError) as error:
                self.compiles = False
                self.notes.append(
                    f"torch.compile is not among the peers, as it cannot build C++ here: {_first_line(error)}"
                )
            add("torchao", partial(workload.chain, self._torchao) if self._torchao and case.fmt else None)
            return found

        # What these support varies with their version and the GPU, and must not cost the other figures.
        for name, make in {
            "torch.compile": lambda: _compiled(workload, peers.PYTORCH) if self.compiles else None,
            "torchao": lambda: _compiled(workload, self._torchao) if self._torchao and case.fmt else None,
            "liger": lambda: liger.rival(case.operator, workload.tensors),
        }.items():
            try:
                add(name, make())
            except Exception as error:
                where = "" if isinstance(error, ImportError) else f" of {case.name}"
                note = f"{name} is left out{where}: {_first_line(error)}"
                if note not in self.notes:
                    self.notes.append(note)
        return found
