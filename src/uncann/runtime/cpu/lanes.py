"""Operations that change a vector's lanes: their type, their number or their places."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from uncann.runtime.cpu import target
from uncann.runtime.cpu.vector import VectorType, call_llvm, coerce, shuffle, suffix


@intrinsic
def view(typing: Any, v: Any, lane: Any) -> Any:
    """The bits of `v` as lanes of another type, little-endian. A change of width changes the number of lanes."""
    lanes = v.lanes * v.lane.bitwidth // lane.instance_type.bitwidth
    source = v if lanes == v.lanes else v.natural
    result = v.of(lane.instance_type) if lanes == v.lanes else VectorType(lane.instance_type, lanes)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return builder.bitcast(coerce(context, builder, v, source, args[0]), result.llvm)

    return result(v, lane), emit


@intrinsic
def cast(typing: Any, v: Any, lane: Any) -> Any:
    """The values of `v` in another lane type, as in C. A float must fit the integer type that it is cut to."""
    result = v.of(lane.instance_type)
    if v.kind == result.kind == "f":
        name = "fpext" if result.lane.bitwidth > v.lane.bitwidth else "fptrunc"
    elif v.kind == "f":
        name = f"fpto{result.kind}i"
    elif result.kind == "f":
        name = f"{v.kind}itofp"
    elif result.llvm.element.width < v.llvm.element.width:
        name = "trunc"
    else:
        name = "sext" if v.kind == "s" else "zext"
    return result(v, lane), lambda context, builder, _, args: getattr(builder, name)(args[0], result.llvm)


@intrinsic
def saturate(typing: Any, v: Any, lane: Any) -> Any:
    """16-bit lanes, read as signed, clamped to the range of `np.int8` or `np.uint8`."""
    byte = lane.instance_type
    packs = v.lanes == target.BYTE_LANES > 16
    # x86 packs two registers within each 128 bits, which shuffles the eights. Putting them back can wait for a store.
    half = v.lanes // 2
    packed = (v.order[side + first + lane] for first in range(0, half, 8) for side in (0, half) for lane in range(8))
    result = VectorType(byte, v.lanes, packed if packs else v.order)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        words = args[0]
        if packs:
            halves = [shuffle(builder, range(first, first + half), words) for first in (0, half)]
            name = f"x86.avx2.pack{result.kind}swb" if v.lanes == 32 else f"x86.avx512.pack{result.kind}swb.512"
            return call_llvm(builder, name, result.llvm, *halves)
        for name, bound in (("smax", byte.minval), ("smin", byte.maxval)):
            words = call_llvm(builder, f"{name}.{suffix(v.llvm)}", v.llvm, words, v.llvm([bound] * v.lanes))
        return builder.trunc(words, result.llvm)

    return result(v, lane), emit


@intrinsic
def evens_odds(typing: Any, v: Any) -> Any:
    """`(v[0::2], v[1::2])`. Free for a paired vector."""
    halves = types.UniTuple(VectorType(v.lane, v.lanes // 2), 2)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        parts = [shuffle(builder, map(v.order.index, range(first, v.lanes, 2)), args[0]) for first in (0, 1)]
        return context.make_tuple(builder, halves, parts)

    return halves(v), emit


@intrinsic
def interleave(typing: Any, evens: Any, odds: Any) -> Any:
    """The inverse of `evens_odds`. The result is paired, so nothing moves until something needs it to."""
    vector = VectorType(evens.lane, 2 * evens.lanes).paired

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        halves = [coerce(context, builder, kind, kind.natural, v) for kind, v in zip(signature.args, args, strict=True)]
        return shuffle(builder, range(vector.lanes), *halves)

    return vector(evens, odds), emit


@intrinsic
def concatenate(typing: Any, a: Any, b: Any) -> Any:
    """The lanes of `a`, and then as many of `b`."""
    vector = VectorType(a.lane, 2 * a.lanes, [*a.order, *(a.lanes + lane for lane in b.order)])
    return vector(a, b), lambda context, builder, _, args: shuffle(builder, range(vector.lanes), *args)


@intrinsic(prefer_literal=True)
def repeat_lanes(typing: Any, v: Any, times: Any) -> Any:
    """Each lane so many times (a constant) in a row."""
    places = [place for place in map(v.order.index, range(v.lanes)) for _ in range(times.literal_value)]
    return VectorType(v.lane, len(places))(v, times), lambda context, builder, _, args: shuffle(
        builder, places, args[0]
    )


@intrinsic
def as_held(typing: Any, v: Any) -> Any:
    """The lanes of `v` in their physical order. Two vectors of one order still meet lane for lane."""
    return v.natural(v), lambda context, builder, _, args: args[0]


@intrinsic
def reduce_sum(typing: Any, v: Any) -> Any:
    """The sum of the lanes. Floats are added to their logical neighbours, level by level."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        if v.kind != "f":
            return call_llvm(builder, f"vector.reduce.add.{suffix(v.llvm)}", v.llvm.element, args[0])
        sums = coerce(context, builder, v, v.natural, args[0])
        while (count := sums.type.count) > 1:
            sums = builder.fadd(*(shuffle(builder, range(first, count, 2), sums) for first in (0, 1)))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return v.lane(v), emit


@intrinsic
def reduce_max(typing: Any, v: Any) -> Any:
    """The largest lane of an integer vector."""
    name = f"vector.reduce.{v.kind}max.{suffix(v.llvm)}"
    return v.lane(v), lambda context, builder, _, args: call_llvm(builder, name, v.llvm.element, args[0])


@intrinsic
def any_set(typing: Any, v: Any) -> Any:
    """Whether any lane of an integer vector is not zero."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        union = call_llvm(builder, f"vector.reduce.or.{suffix(v.llvm)}", v.llvm.element, args[0])
        return builder.icmp_unsigned("!=", union, v.llvm.element(0))

    return types.boolean(v), emit
