"""`Call`: an operator, checked and prepared once for one layout of its arguments, and then cheap to repeat."""

import math
import operator
import pkgutil
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uncann.runtime import aliasing
from uncann.runtime.backends import choose_backend
from uncann.runtime.definition import Definition, Run, Tensors
from uncann.runtime.private import increment_version
from uncann.runtime.staging import allocator


def _prepare_reference(definition: Definition, tensors: Tensors, options: tuple[Any, ...]) -> Run:
    given = [tensor is not None for tensor in tensors]

    @torch.no_grad()
    def run(*tensors: Tensor) -> None:
        rest = iter(tensors)
        results = definition.reference(*[next(rest) if present else None for present in given], *options)
        for output, result in zip(rest, results, strict=True):
            output.copy_(result)

    return run


def _resolving_negation(run: Run) -> Run:
    """`run`, on tensors whose negation is resolved.

    A lazily negated view, such as `z.conj().imag`, holds other values in memory than it shows.
    """
    return lambda *tensors: run(*(tensor.resolve_neg() for tensor in tensors))


class Call:
    """A prepared call.

    It holds for all arguments with the same options, shapes, strides, dtypes, devices and negation flags.
    """

    def __init__(
        self,
        definition: Definition,
        tensors: Tensors,
        options: tuple[Any, ...],
        out: Tensors | None,
        forced: str | None,
    ) -> None:
        # As the dispatcher does. Sizes worked out from a NumPy integer could wrap.
        options = tuple(option.item() if isinstance(option, np.generic) else option for option in options)
        options = definition.with_flags(options)
        specs = definition.check(tensors, options, out)
        device = tensors[0].device
        named = definition.named(tensors, out)
        for name, tensor in named:
            if name in definition.outputs and aliasing.overlaps_itself(tensor):
                raise ValueError(f"{name} must not overlap itself, got strides {tensor.stride()}")
            if name in definition.outputs and tensor.is_neg():
                raise ValueError(f"{name} must be a plain tensor, got a negated view")

        self._definition = definition
        self._names = [name for name, _ in named]
        extents = [0 if tensor.is_meta else aliasing.extent(tensor) for _, tensor in named]
        self._extents = [(index, extent) for index, extent in enumerate(extents) if extent]
        self._allocators = [allocator(*spec, device) for spec in specs] if out is None else []
        self.backend = backend = choose_backend(forced, device)
        if not any(math.prod(spec.shape) for spec in specs):
            self.run: Run = lambda *tensors: None
        elif backend == "reference" or tensors[0].numel() == 0:
            self.run = _prepare_reference(definition, tensors, options)
        elif any(tensor.is_neg() for _, tensor in named):
            resolved = tuple(tensor if tensor is None else tensor.resolve_neg() for tensor in tensors)
            self.run = _resolving_negation(Call(definition, resolved, options, out, forced).run)
        else:
            outputs = out or [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in specs]
            self.run = pkgutil.resolve_name(definition.kernels[backend])(*tensors, *outputs, *options)

    def __call__(self, given: Tensors, out: Tensors | None) -> Sequence[Tensor]:
        """Check the tensors' memory and overlap, and run the kernel.

        `given` is the inputs, followed by `out` if there is one.
        """
        present = [tensor for tensor in given if tensor is not None]
        spans = []
        for index, extent in self._extents:
            # A tensor can outlive its memory: FSDP, for one, resizes storages to nothing.
            start, storage = present[index].data_ptr(), present[index].untyped_storage()
            if not start or start + extent > storage.data_ptr() + storage.nbytes():
                raise ValueError(f"{self._names[index]} must lie within its storage, which was freed or shrunk")
            spans.append((start, start + extent, index))
        if out is None:
            results = list(map(operator.call, self._allocators))
            self.run(*present, *results)
            return results

        # Sweep the address ranges in order. Only where two meet is a closer look needed.
        spans.sort()
        reach = 0
        for position, (start, end, index) in enumerate(spans):
            if start < reach:
                for _, other_end, other in spans[:position]:
                    if start < other_end and max(index, other) >= len(present) - len(out):
                        self._check_overlap(present, *sorted((index, other)))
            if end > reach:
                reach = end
        self.run(*present)
        increment_version(out)
        return out

    def _check_overlap(self, tensors: list[Tensor], earlier: int, later: int) -> None:
        other, other_name, output, name = tensors[earlier], self._names[earlier], tensors[later], self._names[later]
        may_be = other_name in self._definition.in_place.get(name, ())
        if not (may_be and aliasing.same_elements(output, other)) and aliasing.share_memory(output, other):
            expected = f"be exactly {other_name} or not overlap it" if may_be else f"not overlap {other_name}"
            raise ValueError(f"{name} must {expected}, but they share memory")
