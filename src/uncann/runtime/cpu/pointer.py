"""Typed pointers for kernels: addressing, and loads and stores of raw lanes. `blocks` builds indexing on them."""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from uncann.runtime.cpu import target
from uncann.runtime.cpu.vector import VectorType, call_llvm, coerce, suffix

Ptr: TypeAlias = Any
"""A pointer into a matrix whose rows are contiguous, in a kernel's annotations."""

CACHE_LINE = 64

# A pointer's store policy says what its stores do about the caches: bypass them, nothing, or fetch the line so many
# bytes on, which would otherwise hold up a later store. 2 KiB is over twice what a core writes in one memory latency.
STREAMING, PLAIN, FETCHING = -1, 0, 2048

_BYTES, _I32, _I64 = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)


class PointerType(types.Type):
    """`element` names a torch dtype. At run time: an address, a row stride, and a store policy."""

    def __init__(self, element: str) -> None:
        self.element = element
        self.lane = types.uint16 if element.endswith("float16") else getattr(types, element)
        self.itemsize = self.lane.bitwidth // 8
        super().__init__(f"{element}*")


@register_model(PointerType)
class _PointerModel(models.StructModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        fields = [("address", types.voidptr), ("stride", types.int64), ("policy", types.int64)]
        super().__init__(manager, pointer, fields)


def make_pointer(builder: ir.IRBuilder, address: ir.Value, stride: ir.Value, policy: ir.Value) -> ir.Value:
    return cgutils.make_anonymous_struct(builder, [builder.bitcast(address, _BYTES), stride, policy])


def _address(builder: ir.IRBuilder, pointer: PointerType, value: ir.Value, index: ir.Value) -> ir.Value:
    return builder.gep(builder.extract_value(value, 0), [builder.mul(index, _I64(pointer.itemsize))])


@intrinsic
def seek(typing: Any, p: Any, row: Any, column: Any) -> Any:
    """`p` moved by `row` rows and `column` elements. None stays None."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        if p == types.none:
            return args[0]
        index = builder.add(builder.mul(args[1], builder.extract_value(args[0], 1)), args[2])
        return builder.insert_value(args[0], _address(builder, p, args[0], index), 0)

    return p(p, types.int64, types.int64), emit


@intrinsic
def itemsize(typing: Any, p: Any) -> Any:
    return types.int64(p), lambda context, builder, _, args: _I64(p.itemsize)


@intrinsic
def cached(typing: Any, p: Any) -> Any:
    """`p`, for data that the kernel reads back: its stores stay in the cache, however large the job is."""
    return p(p), lambda context, builder, _, args: builder.insert_value(args[0], _I64(PLAIN), 2)


@intrinsic
def fetching(typing: Any, p: Any, rows: Any, columns: Any) -> Any:
    """`p`, whose stores, unless they stream, fetch the place that lies so many rows and elements on."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        index = builder.add(builder.mul(args[1], builder.extract_value(args[0], 1)), args[2])
        streams = builder.icmp_signed("==", builder.extract_value(args[0], 2), _I64(STREAMING))
        policy = builder.select(streams, _I64(STREAMING), builder.mul(index, _I64(p.itemsize)))
        return builder.insert_value(args[0], policy, 2)

    return p(p, types.int64, types.int64), emit


@intrinsic
def present(typing: Any, p: Any) -> Any:
    """Whether `p` is a tensor, and not `Absent`. Ask before any `seek`."""
    return types.boolean(p), lambda context, builder, _, args: cgutils.is_not_null(
        builder, builder.extract_value(args[0], 0)
    )


def _element(name: Any) -> PointerType:
    return name if isinstance(name, PointerType) else PointerType(name.literal_value)


@intrinsic(prefer_literal=True)
def retype(typing: Any, p: Any, element: Any) -> Any:
    """The address of `p`, as a pointer to `element`: a dtype's name, or another pointer to take it from."""
    return _element(element)(p, element), lambda context, builder, _, args: args[0]


@intrinsic(prefer_literal=True)
def stack(typing: Any, element: Any, count: Any) -> Any:
    """Scratch for `count` (a constant) of `element` (as in `retype`), until the calling function returns."""
    pointer = _element(element)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        with builder.goto_entry_block():
            scratch = builder.alloca(ir.ArrayType(ir.IntType(8), count.literal_value * pointer.itemsize))
        scratch.align = CACHE_LINE
        return make_pointer(builder, scratch, _I64(0), _I64(PLAIN))

    return pointer(element, count), emit


def _bounce(builder: ir.IRBuilder, vector: VectorType) -> ir.Value:
    """A stack slot for a partial vector. Masked moves need none, but only AVX-512 has them for narrow lanes."""
    with builder.goto_entry_block():
        return builder.alloca(vector.llvm)


@intrinsic(prefer_literal=True)
def load(typing: Any, p: Any, start: Any, count: Any, lanes: Any) -> Any:
    """`count` raw elements from `p[start]` on, padded with zeros to `lanes`. Nothing past them is read."""
    vector = VectorType(p.lane, lanes.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        source = builder.bitcast(_address(builder, p, args[0], args[1]), vector.llvm.as_pointer())
        padded, before = _bounce(builder, vector), builder.block
        with builder.if_then(builder.icmp_signed("<", args[2], _I64(vector.lanes)), likely=False):
            builder.store(ir.Constant(vector.llvm, None), padded)
            cgutils.raw_memcpy(builder, padded, source, args[2], p.itemsize)
            partial = builder.block
        chosen = builder.phi(source.type)
        chosen.add_incoming(source, before)
        chosen.add_incoming(padded, partial)
        return builder.load(chosen, align=1)

    return vector(p, types.int64, types.int64, lanes), emit


def _fetch(builder: ir.IRBuilder, address: ir.Value, size: int, *, to_write: bool, keep: bool = True) -> None:
    for offset in range(0, size, CACHE_LINE):
        hints = (int(to_write), 2 * keep, 1)  # into the second cache level or past it, and as data
        call_llvm(builder, "prefetch.p0", ir.VoidType(), builder.gep(address, [_I64(offset)]), *map(_I32, hints))


def _store_whole(builder: ir.IRBuilder, value: ir.Value, size: int, target: ir.Value, policy: ir.Value) -> None:
    alignment = min(size, CACHE_LINE)  # which a streaming store must have
    misalignment = builder.and_(builder.ptrtoint(target, _I64), _I64(alignment - 1))
    streams = builder.and_(builder.icmp_signed("==", policy, _I64(STREAMING)), cgutils.is_null(builder, misalignment))
    with builder.if_else(streams) as (streaming, cached):
        with streaming:
            hint = builder.module.add_metadata([_I32(1)])
            # LLVM would store float16 bits as the halves that they came from, for which it knows no streaming store.
            floats = ir.VectorType(ir.FloatType(), size // 4)
            opaque = call_llvm(builder, f"arithmetic.fence.{suffix(floats)}", floats, builder.bitcast(value, floats))
            address = builder.bitcast(target, floats.as_pointer())
            builder.store(opaque, address, align=alignment).set_metadata("nontemporal", hint)
            # LLVM would merge the two branches' stores and drop the hint. It moves nothing across this.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        with cached:
            with builder.if_then(builder.icmp_signed(">", policy, _I64(PLAIN))):
                _fetch(builder, builder.gep(builder.bitcast(target, _BYTES), [policy]), size, to_write=True)
            builder.store(value, target, align=1)


@intrinsic
def store(typing: Any, p: Any, start: Any, count: Any, v: Any) -> Any:
    """Write the first `count` lanes of `v` from `p[start]` on. Nothing past them is written."""
    if v.lane != p.lane:
        return None

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        value = coerce(context, builder, v, v.natural, args[3])
        target = builder.bitcast(_address(builder, p, args[0], args[1]), value.type.as_pointer())
        with builder.if_else(builder.icmp_signed("<", args[2], _I64(v.lanes)), likely=False) as (partial, whole):
            with partial:
                padded = _bounce(builder, v)
                builder.store(value, padded)
                cgutils.raw_memcpy(builder, target, padded, args[2], p.itemsize)
            with whole:
                _store_whole(builder, value, v.lanes * p.itemsize, target, builder.extract_value(args[0], 2))

    return types.none(p, types.int64, types.int64, v), emit


def _prefetcher(*, keep: bool) -> Any:
    def fetch(typing: Any, p: Any, start: Any, count: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
            if p != types.none:
                address, size = _address(builder, p, args[0], args[1]), count.literal_value * p.itemsize
                _fetch(builder, address, size, to_write=False, keep=keep)

        return types.none(p, types.int64, count), emit

    return intrinsic(prefer_literal=True)(fetch)


prefetch = _prefetcher(keep=True)
"""`prefetch(p, start, count)` starts to fetch a constant count of elements. Any address is safe; None does nothing."""

prefetch_once = _prefetcher(keep=target.CPU != "znver5")
"""A prefetch for data that is read once. On Zen 5 it then evicts nothing else. Older CPUs were not measured."""


def _scalar(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    pointer, index = signature.args[0], context.cast(builder, args[1], signature.args[1], types.int64)
    return builder.bitcast(
        _address(builder, pointer, args[0], index), context.get_value_type(pointer.lane).as_pointer()
    )


def _is_scalar(p: types.Type, index: types.Type) -> bool:
    return isinstance(p, PointerType) and isinstance(index, types.Integer)


type_callable(operator.getitem)(lambda context: lambda p, index: p.lane if _is_scalar(p, index) else None)
type_callable(operator.setitem)(lambda context: lambda p, index, value: types.none if _is_scalar(p, index) else None)


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _load_scalar(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return builder.load(_scalar(context, builder, signature, args), align=1)


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _store_scalar(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    value = context.cast(builder, args[2], signature.args[2], signature.args[0].lane)
    builder.store(value, _scalar(context, builder, signature, args), align=1)
