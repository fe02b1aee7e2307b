"""A SIMD vector type for Numba. LLVM maps it to the host's registers, however wide those are.

Vectors take Python's arithmetic, bitwise and comparison operators, lane by lane. A scalar operand is converted to the
vector's lane type and repeated. Integers wrap. No operation is fused or reordered, except by `muladd`.

Lanes have a logical order, which is all that a kernel sees, and a physical one, which is whatever costs no shuffle.
bfloat16, for one, widens into *paired* order: the even lanes, and then the odd ones. The order is part of the type.
Where two orders meet, or a vector is stored, it is shuffled.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typeconv import Conversion
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable

Vec: TypeAlias = Any
"""A vector, in a kernel's annotations."""


class VectorType(types.Type):
    def __init__(self, lane: types.Type, lanes: int, order: Iterable[int] = ()) -> None:
        self.lane, self.lanes = lane, lanes
        self.order = tuple(order) or tuple(range(lanes))
        """The logical lane at each physical position."""
        super().__init__(f"{lane}x{lanes}{'' if self.order == tuple(range(lanes)) else self.order}")

    def of(self, lane: types.Type) -> "VectorType":
        return VectorType(lane, self.lanes, self.order)

    @property
    def natural(self) -> "VectorType":
        return VectorType(self.lane, self.lanes)

    @property
    def paired(self) -> "VectorType":
        return VectorType(self.lane, self.lanes, [*range(0, self.lanes, 2), *range(1, self.lanes, 2)])

    @property
    def llvm(self) -> ir.VectorType:
        if isinstance(self.lane, types.Float):
            return ir.VectorType({32: ir.FloatType(), 64: ir.DoubleType()}[self.lane.bitwidth], self.lanes)
        return ir.VectorType(ir.IntType(getattr(self.lane, "bitwidth", 1)), self.lanes)

    @property
    def kind(self) -> str:
        """LLVM's prefix for operations on the lanes: "f" for floats, "s" for signed and "u" for unsigned integers."""
        return "f" if isinstance(self.lane, types.Float) else "s" if getattr(self.lane, "signed", False) else "u"

    def unify(self, context: Any, other: types.Type) -> "VectorType | None":
        if isinstance(other, VectorType) and self.natural == other.natural:
            return max(self, other, key=lambda vector: vector.order)
        return None

    def can_convert_to(self, context: Any, other: types.Type) -> Conversion | None:
        return Conversion.safe if self.unify(context, other) else None


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def shuffle(builder: ir.IRBuilder, indices: Iterable[int], a: ir.Value, b: ir.Value | None = None) -> ir.Value:
    """Emit `concatenate(a, b)[indices]`, by physical position."""
    mask = list(indices)
    return builder.shuffle_vector(a, b or a, ir.Constant(ir.VectorType(ir.IntType(32), len(mask)), mask))


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Emit a call of the intrinsic `llvm.<name>`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), args)


def suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _reorder(builder: ir.IRBuilder, indices: list[int], value: ir.Value) -> ir.Value:
    """Shuffle one vector.

    Bytes that move in eights go as 64-bit lanes: one instruction with AVX-512, where LLVM would take three.
    """
    eights = [first // 8 for first in indices[::8]]
    if value.type.element != ir.IntType(8) or indices != [8 * eight + byte for eight in eights for byte in range(8)]:
        return shuffle(builder, indices, value)
    wide = builder.bitcast(value, ir.VectorType(ir.IntType(64), len(eights)))
    return builder.bitcast(shuffle(builder, eights, wide), value.type)


@lower_cast(VectorType, VectorType)
def coerce(context: Any, builder: ir.IRBuilder, source: types.Type, target: VectorType, value: ir.Value) -> ir.Value:
    """Emit `value` as a `target`: a scalar repeated, or a vector in the target's physical order."""
    if isinstance(source, VectorType):
        return value if source == target else _reorder(builder, list(map(source.order.index, target.order)), value)
    scalar = context.cast(builder, value, source, target.lane)
    first = builder.insert_element(ir.Constant(target.llvm, None), scalar, ir.IntType(32)(0))
    return shuffle(builder, [0] * target.lanes, first)


def _common(operands: Sequence[types.Type]) -> VectorType | None:
    """The type in which the operands meet, or None if they do not."""
    vectors = [operand for operand in operands if isinstance(operand, VectorType)]
    if len({vector.natural for vector in vectors}) != 1:
        return None
    allowed = (VectorType, types.Boolean, types.Number if vectors[0].kind == "f" else types.Integer)
    if not all(isinstance(operand, allowed) for operand in operands):
        return None
    return max(vectors, key=lambda vector: vector.order)


def _operands(context: Any, builder: ir.IRBuilder, vector: Any, kinds: Sequence[Any], args: Any) -> list[ir.Value]:
    return [coerce(context, builder, kind, vector, arg) for kind, arg in zip(kinds, args, strict=True)]


def _binary(function: Any, emit: Callable[..., ir.Value], *, mask: bool = False) -> None:
    """Define `function(a, b)` on vectors as `emit(builder, kind, a, b)`."""

    def typer(a: types.Type, b: types.Type) -> VectorType | None:
        vector = _common((a, b))
        return vector.of(types.boolean) if vector and mask else vector

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        vector: Any = _common(signature.args)
        return emit(builder, vector.kind, *_operands(context, builder, vector, signature.args, args))

    type_callable(function)(lambda context: typer)
    for pair in (
        (VectorType, VectorType),
        (VectorType, types.Number),
        (types.Number, VectorType),
        (VectorType, types.Boolean),
    ):
        lower_builtin(function, *pair)(lower)


def _instruction(name: str, **by_kind: str) -> Callable[..., ir.Value]:
    return lambda builder, kind, a, b: getattr(builder, by_kind.get(kind, name))(a, b)


def _comparison(symbol: str) -> Callable[..., ir.Value]:
    # As in Python, a comparison with NaN is false, except for `!=`.
    floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    names = {"f": floats, "s": "icmp_signed", "u": "icmp_unsigned"}
    return lambda builder, kind, a, b: getattr(builder, names[kind])(symbol, a, b)


def _integer_intrinsic(name: str) -> Callable[..., ir.Value]:
    return lambda builder, kind, a, b: call_llvm(builder, f"{kind}{name}.{suffix(a.type)}", a.type, a, b)


def _extremum(name: str, beats: str) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, kind: str, a: ir.Value, b: ir.Value) -> ir.Value:
        if kind == "f":
            return builder.select(builder.fcmp_ordered(beats, b, a), b, a)
        return _integer_intrinsic(name)(builder, kind, a, b)

    return emit


def minimum(a: Vec, b: Vec) -> Vec:
    """`b` where `b < a`, otherwise `a`: a NaN in `a` survives."""
    raise NotImplementedError("only kernels can call minimum")


def maximum(a: Vec, b: Vec) -> Vec:
    """`b` where `b > a`, otherwise `a`: a NaN in `a` survives."""
    raise NotImplementedError("only kernels can call maximum")


def add_saturating(a: Vec, b: Vec) -> Vec:
    """Integer `a + b`, clamped to the lane type's range."""
    raise NotImplementedError("only kernels can call add_saturating")


def sub_saturating(a: Vec, b: Vec) -> Vec:
    """Integer `a - b`, clamped to the lane type's range."""
    raise NotImplementedError("only kernels can call sub_saturating")


for _name, _emit in {
    "add": _instruction("add", f="fadd"),
    "sub": _instruction("sub", f="fsub"),
    "mul": _instruction("mul", f="fmul"),
    "truediv": _instruction("fdiv"),
    "and": _instruction("and_"),
    "or": _instruction("or_"),
    "xor": _instruction("xor"),
    "lshift": _instruction("shl"),
    "rshift": _instruction("lshr", s="ashr"),
}.items():
    _binary(getattr(operator, f"__{_name}__"), _emit)
    _binary(getattr(operator, f"__i{_name}__"), _emit)
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}.items():
    _binary(getattr(operator, _name), _comparison(_symbol), mask=True)
_binary(minimum, _extremum("min", "<"))
_binary(maximum, _extremum("max", ">"))
_binary(add_saturating, _integer_intrinsic("add.sat"))
_binary(sub_saturating, _integer_intrinsic("sub.sat"))


@intrinsic(prefer_literal=True)
def splat(typing: Any, value: Any, lane: Any, lanes: Any) -> Any:
    """`lanes` copies of `value`, as the NumPy type `lane`. Keep `lanes` a power of two: others spill."""
    vector = VectorType(lane.instance_type, lanes.literal_value)
    return vector(value, lane, lanes), lambda context, builder, _, args: coerce(
        context, builder, value, vector, args[0]
    )


@intrinsic
def ordered_like(typing: Any, v: Any, template: Any) -> Any:
    """`v`, held in the physical order of `template`. Only speed depends on it."""
    vector = template.of(v.lane)
    return vector(v, template), lambda context, builder, _, args: coerce(context, builder, v, vector, args[0])


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes where `mask` holds, `b` in the others."""
    vector: Any = _common((a, b))

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        choice = coerce(context, builder, mask, vector.of(types.boolean), args[0])
        return builder.select(choice, *_operands(context, builder, vector, (a, b), args[1:]))

    return vector(mask, a, b), emit


@intrinsic
def muladd(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once on CPUs with FMA and twice on others."""
    vector: Any = _common((a, b, c))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        operands = _operands(context, builder, vector, signature.args, args)
        return call_llvm(builder, f"fmuladd.{suffix(vector.llvm)}", vector.llvm, *operands)

    return vector(a, b, c), emit
