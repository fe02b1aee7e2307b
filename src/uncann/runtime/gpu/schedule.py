"""`Schedule`: an operator's launches, worked out once for a layout, so that a call only fills in addresses."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
from torch import Tensor

from uncann.runtime.definition import Run
from uncann.runtime.gpu.conversions import is_trusted
from uncann.runtime.gpu.floats import build_options
from uncann.runtime.gpu.launch import INTERPRETED, Streaming, Tiling
from uncann.runtime.gpu.settings import Candidate, Settings, gpu_of, shape_class
from uncann.runtime.staging import Need, allocator, staged

_Fill: TypeAlias = Callable[[Sequence[Any]], Any]
"""Makes an argument from a call's tensors, or from their addresses."""

_Step: TypeAlias = Callable[[Sequence[Tensor], Sequence[int] | None], None]
"""Takes a call's tensors, and their addresses if all are aligned."""

_ALIGNMENT = 16  # Triton compiles a kernel anew for each set of pointers that are multiples of this


class Schedule:
    """The steps of a call, on the device of `x` and its current stream, with no wait for the GPU.

    They are stated on *stand-ins*: meta tensors with the shapes, strides and dtypes that the kernels will see.
    A view of a stand-in is not one.
    """

    def __init__(self, x: Tensor) -> None:
        self.device, self.gpu = x.device, gpu_of(x.device)
        self._native = is_trusted(self.device, self.gpu.architecture)
        self._inputs: list[Need] = []
        self._outputs: list[Need] = []
        self._allocators: list[Callable[[], Tensor]] = []
        self._stand_ins: list[Tensor] = []  # in the order of a call's tensors: inputs, outputs, scratch
        self._steps: list[_Step] = []

    def reads(self, *needs: Need) -> list[Any]:
        """Stand-ins for the operator's inputs, which come in its order. None stays None."""
        assert not self._outputs and not self._allocators
        self._inputs += needs
        return [self._stand_in(need) for need in needs]

    def writes(self, *needs: Need) -> list[Any]:
        """The same for its outputs."""
        assert not self._allocators
        self._outputs += needs
        return [self._stand_in(need) for need in needs]

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32, zeros: bool = False) -> Tensor:
        """A stand-in for contiguous memory that each call allocates. `zeros` costs a launch."""
        zeroed = functools.partial(torch.zeros, shape, dtype=dtype, device=self.device)
        self._allocators.append(zeroed if zeros else allocator(shape, dtype, self.device))
        self._stand_ins.append(torch.empty(shape, dtype=dtype, device="meta"))
        return self._stand_ins[-1]

    def choose(self, settings: Settings[Candidate], rows: int, width: int, *variant: object) -> Candidate:
        """The best candidate for such a shape. `variant` is whatever else changes the work, such as a dtype."""
        return settings.choose(self.gpu, shape_class(rows, width, *variant))

    def flat_tiling(self, settings: Settings[Streaming], rows: int, width: int, *variant: object) -> Tiling:
        """`choose`, for a kernel that streams through a matrix."""
        return self.choose(settings, rows, width, *variant).tiling(rows, width, self.gpu.architecture)

    def launch(self, kernel: Any, programs: int, tiling: Tiling, /, **operands: Any) -> None:
        """Add a launch. The tiling supplies the constants ROWS and COLUMNS, where the kernel has them."""
        tile = {"ROWS": tiling.rows, "COLUMNS": tiling.columns}
        operands = {name: size for name, size in tile.items() if name in kernel.arg_names} | operands
        if wrong := operands.keys() ^ set(kernel.arg_names):
            raise TypeError(f"{kernel.__name__} lacks or does not take {', '.join(sorted(wrong))}")
        arguments = [operands[name] for name in kernel.arg_names]
        fills = [(position, fill) for position, value in enumerate(arguments) if (fill := self._fill(value))]
        self._steps.append(_Launch(kernel, programs, tiling, arguments, fills, self._native))

    def then(self, function: Callable[..., object], /, **operands: Any) -> None:
        """Add a step in PyTorch: `function(**operands)`, with the call's tensors for the stand-ins."""
        fills = {name: fill for name, value in operands.items() if (fill := self._fill(value))}

        @torch.no_grad()
        def step(tensors: Sequence[Tensor], addresses: Sequence[int] | None) -> None:
            function(**operands | {name: fill(tensors) for name, fill in fills.items()})

        self._steps.append(step)

    def finish(self) -> Run:
        """The prepared call."""
        steps, allocators, index = self._steps, self._allocators, self.device.index

        def run(*operands: Tensor) -> None:
            tensors = [*operands, *map(operator.call, allocators)]
            addresses = list(map(Tensor.data_ptr, tensors))
            aligned = None if functools.reduce(operator.or_, addresses) % _ALIGNMENT else addresses
            for step in steps:
                step(tensors, aligned)

        def on_its_device(*operands: Tensor) -> None:
            if torch.cuda.current_device() == index:
                return run(*operands)
            with torch.cuda.device(index):
                return run(*operands)

        return staged(lambda *_: on_its_device if self.device.type == "cuda" else run, self._inputs, self._outputs)

    def _stand_in(self, need: Need) -> Tensor | None:
        if (x := need.tensor) is None:
            return None
        if need.copy_as:
            self._stand_ins.append(torch.empty(x.shape, dtype=need.copy_as, device="meta"))
        else:
            self._stand_ins.append(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))
        return self._stand_ins[-1]

    def _fill(self, value: Any) -> _Fill | None:
        """None for a value that holds no stand-in."""
        if isinstance(value, Tensor):
            for index, stand_in in enumerate(self._stand_ins):
                if stand_in is value:
                    return operator.itemgetter(index)
            raise TypeError("an operand must come from the schedule's reads, writes or scratch, got another tensor")
        if not isinstance(value, tuple) or not any(fills := [self._fill(part) for part in value]):
            return None
        if type(value) is tuple and (first := fills[0]) and not any(fills[1:]):  # a pointer and its strides
            strides = value[1:]
            return lambda given: (first(given), *strides)
        make, parts = getattr(value, "_make", tuple), list(zip(fills, value, strict=True))
        return lambda given: make([fill(given) if fill else part for fill, part in parts])


class _Launch:
    """Triton's launcher derives a kernel's key from every argument, on every call.

    For one layout only the pointers' alignment can change that key. So the kernel that it picks for aligned pointers is
    kept, and from then on launched directly. It gets addresses, which spares asking the driver about each tensor.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        tiling: Tiling,
        arguments: list[Any],
        fills: list[tuple[int, _Fill]],
        native: bool,
    ) -> None:
        self._kernel, self._grid, self._arguments, self._fills = kernel, (programs, 1, 1), arguments, fills
        self._options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers}
        self._options |= build_options(native)
        self._compiled: Callable[..., None] | None = None

    def __call__(self, tensors: Sequence[Tensor], addresses: Sequence[int] | None) -> None:
        if addresses and self._compiled:
            self._compiled(*self._filled(addresses))
        elif INTERPRETED:
            with np.errstate(all="ignore"):  # NumPy would warn of every Inf and NaN
                self._kernel[self._grid](*self._filled(tensors), **self._options)
        else:
            compiled = self._kernel[self._grid](*self._filled(tensors), **self._options)
            if addresses and isinstance(compiled, triton.compiler.CompiledKernel):  # a hook of Triton's may withhold it
                self._compiled = compiled[self._grid]

    def _filled(self, given: Sequence[Any]) -> list[Any]:
        arguments = self._arguments.copy()
        for position, fill in self._fills:
            arguments[position] = fill(given)
        return arguments
