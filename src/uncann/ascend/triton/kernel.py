"""`Kernel`: what Triton keeps for one specialisation of a function, and launches."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from torch.utils import _pytree

from uncann.ascend.device import capture, memory, queues, rules, steps
from uncann.ascend.device.races import accesses, clocks
from uncann.ascend.triton import compiler, frontend, kinds, program
from uncann.ascend.triton.builder import KernelBuilder, LaunchState
from uncann.ascend.triton.dialect import Semantic
from uncann.ascend.triton.driver import is_tuning
from uncann.ascend.triton.memory import OutOfBounds
from uncann.ascend.triton.program import Value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)
    elif isinstance(value := _unwrapped(value), Tensor):
        yield value


def is_on_npu(arguments: Sequence[Any]) -> bool:
    return any(tensor.device.type == "npu" for tensor in tensors_in(arguments))


def _has_memory(tensor: Tensor) -> bool:
    """Whether a tensor has memory. A fake tensor has none, nor has a subclass that wraps others."""
    try:
        return (storage := tensor.untyped_storage()).device.type != "meta" and bool(storage.data_ptr())
    except RuntimeError:
        return False


def _unwrapped(argument: Any) -> Any:
    """An argument without the wrapper that `triton.reinterpret` puts round a tensor."""
    return argument.base if isinstance(argument, triton.runtime.jit.TensorWrapper) else argument


class Kernel:
    """Stands in for Triton's `CompiledKernel`. The function is read at the first launch, so a warm-up costs nothing."""

    function = packed_metadata = module = None
    n_regs = n_spills = 0

    def __init__(self, src: Any, target: Any, options: dict[str, Any]) -> None:
        self.src, self.name = src, src.fn.__name__
        self._backend = compiler.NPUBackend(target)
        self._options = self._backend.parse_options(options)
        self.metadata = SimpleNamespace(**vars(self._options), name=self.name, target=target, shared=0)
        self.asm: dict[str, str] = {}

    @functools.cached_property
    def _read(self) -> tuple[KernelBuilder, list[tuple[str, tuple[int, ...], Value]]]:
        """The steps, and for each argument that is no constant its name, its path through tuples and its register."""
        builder, parameters = KernelBuilder(self._options, self._backend.get_module_map()), []

        def argument(name: str, path: tuple[int, ...], type: Any) -> Any:
            if path in self.src.constants:
                return self.src.constants[path]
            if isinstance(type, tuple):
                items = [argument(f"{name}[{i}]", (*path, i), each) for i, each in enumerate(type)]
                return type._make(items) if hasattr(type, "_make") else tuple(items)
            if not isinstance(dtype := tl.str_to_ty(type, None), tl.dtype):
                raise TypeError(f"{self.name}'s {name} must be a tensor, a number or a tuple, got {type}")
            parameters.append((name, path, value := builder.variable(dtype.to_ir(builder))))
            return tl.tensor(value, dtype)

        function, types = self.src.fn, self.src.signature
        arguments = {name: argument(name, (i,), types.get(name)) for i, name in enumerate(function.arg_names)}
        frontend.read_kernel(function, Semantic(builder), arguments)
        return builder, parameters

    def written(self) -> set[str]:
        """The parameters through which the kernel may write."""
        builder, parameters = self._read
        registers = builder.origins(builder.written)
        return {self.src.fn.arg_names[path[0]] for _, path, value in parameters if value.register in registers}

    def _init_handles(self) -> None:
        """Do nothing: there is no binary to load."""

    def launch_metadata(self, *args: Any) -> None:
        return None

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *args, stream=None: self.launch((*grid, 1, 1)[:3], self._nested(args))

    def _nested(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments, with their tuples.

        Triton-Ascend's launcher takes a tuple's items as arguments of their own.
        """
        types = tuple(map(self.src.signature.get, self.src.fn.arg_names))
        places, nesting = _pytree.tree_flatten(types)
        is_flat = len(args) == len(places) and not any(isinstance(each, tuple) for each in args)
        return nesting.unflatten(args) if is_flat else args

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        """Launch the kernel, as Triton calls it."""
        _stream, _function, _metadata, _launch_metadata, _enter_hook, _exit_hook, *arguments = rest
        self.launch((x, y, z), tuple(arguments))

    def _reachable(self, name: str, argument: Any) -> Any:
        """A pointer's argument as an integer or a tensor that may be read."""
        if isinstance(argument := _unwrapped(argument), int):
            return argument
        if not isinstance(argument, Tensor) and hasattr(argument, "data_ptr"):  # which is all that Triton asks for
            return operator.index(argument.data_ptr())
        if not isinstance(argument, Tensor) or not (argument.is_npu or argument.is_pinned()):  # type: ignore[attr-defined]
            got = f"a tensor on {argument.device}" if isinstance(argument, Tensor) else type(argument).__name__
            wanted = f"{self.name}'s {name} must be on the npu or in pinned memory, got {got}"
            raise ValueError(f"{wanted}, which cannot be accessed from Triton (cpu tensor?)")
        memory.check_within(f"{self.name}'s {name}", argument, argument.untyped_storage())
        if argument.numel() and not _has_memory(argument):
            raise ValueError(
                f"{self.name}'s {name} must have memory of its own, got a {type(argument).__name__} without"
            )
        return argument

    def launch(self, grid: Sequence[Any], args: Sequence[Any]) -> None:
        _, parameters = self._read
        if is_tuning.get():
            return
        rules.check_process(self.name)
        if len(args) != len(self.src.fn.arg_names):
            raise TypeError(f"{self.name} takes {len(self.src.fn.arg_names)} arguments, got {len(args)}")
        if min(grid := tuple(map(operator.index, grid))) < 0:
            raise ValueError(f"{self.name}'s grid must have no negative size, got {grid}")
        if max(grid) >= 2**31:
            raise ValueError(f"{self.name}'s grid must have sizes below 2^31, as ids are int32, got {grid}")
        values = []
        for name, path, value in parameters:
            argument: Any = functools.reduce(operator.getitem, path, args)
            is_pointer = value.kind[0] == "*"
            values.append(self._reachable(name, argument) if is_pointer else kinds.scalar(argument, value.kind))
        if recorder := capture.recorder():
            views = [memory.host_view(each).detach() if isinstance(each, Tensor) else each for each in values]
            step = steps.Step(self.name, lambda *later: self._execute(grid, later) and None, views, {})
            storages = [each.untyped_storage() for each in tensors_in(values)]
            step.held = [each for each in storages if not memory.is_owned(each)]
            recorder.checks.append(step.check_memory)
            recorder.add(step)
        elif (launch := self._execute(grid, values)) and clocks.on:
            for region in launch.arguments:
                if region.views and (tensor := region.owner).is_npu:
                    actor = accesses.on_stream(self.name, queues.current(tensor.device.index))
                    accesses.touch(actor, tensor, writes=region.was_written, in_part=True)

    def _execute(self, grid: Sequence[int], values: Sequence[Any]) -> LaunchState:
        """Run the programs one after another, with the first axis changing fastest."""
        (builder, parameters), launch = self._read, LaunchState(grid)
        registers = builder.registers.copy()
        registers[builder.launch.register] = launch
        for (name, _, parameter), value in zip(parameters, values, strict=True):
            if parameter.kind[0] == "*":
                value = np.int64(value) if isinstance(value, int) else launch.pointer_to(name, value)
            registers[parameter.register] = value
        try:
            with np.errstate(all="ignore"):
                for number in range(math.prod(grid)):  # `itertools.product` would hold every id of each axis
                    launch.program = number % grid[0], number // grid[0] % grid[1], number // (grid[0] * grid[1])
                    program.run(builder.steps, registers)
        except OutOfBounds as error:
            raise OutOfBounds(f"program {launch.program} of the Triton kernel {self.name} {error}") from None
        except Exception as error:
            error.add_note(f"in program {launch.program} of the Triton kernel {self.name}")
            raise
        return launch
