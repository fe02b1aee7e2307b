"""`Kernel`: a function over typed pointers, compiled when first needed and run in parallel."""

import ctypes
import inspect
import struct
from collections.abc import Callable
from typing import Any

import torch
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from uncann.runtime.cpu import cache, entry
from uncann.runtime.cpu.blocks import WEIGHT_KINDS, Weights
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.pointer import PointerType
from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.cpu.threads import run_parallel
from uncann.runtime.definition import Run

# A thread is worth waking for about 10 us of work, which is this many bytes read and written (Zen 3).
_BYTES_PER_THREAD = 96 << 10
# Several parts each let a fast thread help a slow one. With many, two threads would fault in the same huge page.
_PARTS_PER_THREAD = 8
# A job of this size would flush its own outputs from the last cache level, so its stores may as well bypass it.
_STREAMING_BYTES = 32 << 20


class Kernel:
    """Decorates `body(start, stop, *arguments)`, which does items `start` to `stop` of a job.

    A tensor arrives as a `Ptr`, or as `Weights` where the parameter is annotated so. An int arrives as
    int64, a float as float32, and a named tuple of them field by field. One variant is compiled for each combination of
    pointer dtypes and of arguments that are None; all else is read at run time.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._name = f"{body.__module__}.{body.__name__}"
        self._body = inline(body)
        parameters = list(inspect.signature(body).parameters.values())[2:]
        self._takes_weights = [parameter.annotation in (Weights, Weights | None) for parameter in parameters]
        self._entries: dict[tuple[types.Type, ...], Any] = {}

    def prepare(self, items: int, *arguments: Any) -> Run:
        """A function that runs the job on tensors laid out like those among `arguments`, given in the same order.

        Every tensor must have a `row_stride`, and be as large as the body takes it to be: nothing is checked here.
        """
        parameters, constants = self._describe(arguments)
        function = self._entry(parameters)
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        traffic = sum(tensor.nbytes for tensor in tensors)
        useful_threads = min(items, traffic // _BYTES_PER_THREAD)
        streaming = traffic >= _STREAMING_BYTES
        pack = struct.Struct(f"{entry.HEADER_WORDS + len(tensors)}q{len(constants)}s").pack
        new_job = (ctypes.c_int64 * (entry.HEADER_WORDS + len(tensors) + len(constants) // 8)).from_buffer_copy
        address = torch.Tensor.data_ptr

        def run(*tensors: torch.Tensor) -> None:
            if useful_threads < 2 or (threads := min(useful_threads, torch.get_num_threads())) < 2:
                function(new_job(pack(0, items, items, streaming, *map(address, tensors), constants)))
                return
            parts = min(useful_threads, threads * _PARTS_PER_THREAD)
            job = new_job(pack(0, -(-items // parts), items, streaming, *map(address, tensors), constants))
            run_parallel(function, job, threads)

        return run

    def assembly(self, *arguments: Any) -> str:
        """The machine code of the variant that takes these arguments, to read."""
        with global_compiler_lock:
            return entry.assembly(entry.lower(self._body, self._describe(arguments)[0]))

    def _describe(self, arguments: tuple[Any, ...]) -> tuple[tuple[types.Type, ...], bytes]:
        """The arguments' types in the kernel, and their words in a job."""
        words: list[bytes] = []

        def describe(value: Any, weights: bool = False) -> types.Type:
            if value is None:
                return types.none
            if isinstance(value, tuple):
                return types.BaseTuple.from_types([describe(field) for field in value], type(value))
            if isinstance(value, torch.Tensor):
                words.append(struct.pack("q", WEIGHT_KINDS[value.dtype] if weights else row_stride(value)))
                element = str(value.dtype).removeprefix("torch.")
                return entry.WEIGHTS if weights else PointerType(element)
            words.append(struct.pack("d" if isinstance(value, float) else "q", value))
            return types.float32 if isinstance(value, float) else types.int64

        parameters = tuple(describe(*pair) for pair in zip(arguments, self._takes_weights, strict=True))
        return parameters, b"".join(words)

    def _entry(self, parameters: tuple[types.Type, ...]) -> Any:
        if parameters not in self._entries:
            with global_compiler_lock:
                code = cache.cached(
                    self._name, repr(parameters), lambda: entry.object_file(entry.lower(self._body, parameters))
                )
                self._entries[parameters] = entry.link(code)
        return self._entries[parameters]
