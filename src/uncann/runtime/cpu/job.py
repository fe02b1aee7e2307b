"""A job: how a kernel's arguments travel from Python to its threads.

It is an array of 64-bit words: the header below, the address of each tensor, and then the other arguments in order.
There a pointer is stored as its row stride, `Weights` as their kind, and a number as its value.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from uncann.runtime.cpu.blocks import WEIGHT_KINDS, Weights
from uncann.runtime.cpu.pointer import CACHE_LINE, PLAIN, PointerType, make_pointer
from uncann.runtime.cpu.slabs import row_stride

# The header: the first item that no thread has taken, the items in a part, the items in all, the store policy, and
# the first scratch that no thread has taken.
NEXT, PART, ITEMS, STORE_POLICY, SCRATCH = range(5)
HEADER_WORDS = 5

_WEIGHTS = types.NamedTuple((PointerType("uint8"), types.int64), Weights)
_SCRATCH = types.Opaque("scratch")
_I64 = ir.IntType(64)


@dataclass(frozen=True)
class Absent:
    """A missing tensor, as a null `Ptr`. A kernel asks `present` as it runs, so unlike None this adds no variant."""

    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Fixed:
    """An int that is compiled in, so that loops over it unroll. Each value is a variant."""

    value: int


@dataclass(frozen=True)
class Scratch:
    """A `Ptr` to this many float32 values of each thread's own, where the stack would not do. A kernel takes one."""

    count: int

    @property
    def nbytes(self) -> int:
        return -(-4 * self.count // CACHE_LINE) * CACHE_LINE


def flatten(arguments: Sequence[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from flatten(argument) if isinstance(argument, tuple) else [argument]


def describe(arguments: Sequence[Any], weights: Sequence[bool]) -> tuple[tuple[types.Type, ...], bytes]:
    """The arguments' types, which name the kernel's variant, and their words after the addresses."""
    words: list[bytes] = []

    def visit(value: Any, as_weights: bool = False) -> types.Type:
        if value is None:
            return types.none
        if isinstance(value, tuple):
            return types.BaseTuple.from_types([visit(field) for field in value], type(value))
        if isinstance(value, Fixed):
            return types.literal(value.value)
        if isinstance(value, Scratch):
            words.append(struct.pack("q", value.nbytes))
            return _SCRATCH
        if isinstance(value, torch.Tensor | Absent):
            word = 0 if isinstance(value, Absent) else WEIGHT_KINDS[value.dtype] if as_weights else row_stride(value)
            words.append(struct.pack("q", word))
            return _WEIGHTS if as_weights else PointerType(str(value.dtype).removeprefix("torch."))
        words.append(struct.pack("d" if isinstance(value, float) else "q", value))
        return types.float32 if isinstance(value, float) else types.int64

    return tuple(visit(*pair) for pair in zip(arguments, weights, strict=True)), b"".join(words)


def layout(arguments: Sequence[Any], constants: bytes) -> struct.Struct:
    """Packs a job from its header, the address of each tensor that is there, and `constants`."""
    pointers = [value for value in flatten(arguments) if isinstance(value, torch.Tensor | Absent)]
    addresses = "".join("8x" if isinstance(pointer, Absent) else "q" for pointer in pointers)
    return struct.Struct(f"{HEADER_WORDS}q{addresses}{len(constants)}s")


def _count_pointers(kind: types.Type) -> int:
    return sum(map(_count_pointers, kind)) if isinstance(kind, types.BaseTuple) else isinstance(kind, PointerType)


def _as_received(kind: types.Type) -> types.Type:
    if isinstance(kind, types.BaseNamedTuple):
        return types.BaseTuple.from_types([_as_received(field) for field in kind], kind.instance_class)
    return PointerType("float32") if kind == _SCRATCH else types.unliteral(kind)


def unpacker(parameters: tuple[types.Type, ...]) -> Any:
    """An intrinsic that reads arguments of these types from a job. Each thread calls it once."""
    pointers = sum(map(_count_pointers, parameters))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        addresses, constants = itertools.count(HEADER_WORDS), itertools.count(HEADER_WORDS + pointers)

        def word(index: int) -> ir.Value:
            return builder.load(builder.gep(args[0], [_I64(index)]))

        def pointer(stride: ir.Value) -> ir.Value:
            address = builder.inttoptr(word(next(addresses)), cgutils.voidptr_t)
            return make_pointer(builder, address, stride, word(STORE_POLICY))

        def read(kind: types.Type) -> ir.Value:
            if kind == types.none:
                return context.get_dummy_value()
            if isinstance(kind, types.IntegerLiteral):
                return _I64(kind.literal_value)
            if kind == _WEIGHTS:
                return context.make_tuple(builder, kind, [pointer(_I64(0)), word(next(constants))])
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, _as_received(kind), [read(field) for field in kind])
            value = word(next(constants))
            if kind == _SCRATCH:
                own = builder.atomic_rmw("add", builder.gep(args[0], [_I64(SCRATCH)]), value, "monotonic")
                return make_pointer(builder, builder.inttoptr(own, cgutils.voidptr_t), _I64(0), _I64(PLAIN))
            if isinstance(kind, PointerType):
                return pointer(value)
            if kind == types.float32:
                return builder.fptrunc(builder.bitcast(value, ir.DoubleType()), ir.FloatType())
            return value

        return context.make_tuple(builder, signature.return_type, [read(kind) for kind in parameters])

    @intrinsic
    def unpack(typing: Any, job: Any) -> Any:
        return types.Tuple([_as_received(kind) for kind in parameters])(job), emit

    return unpack
