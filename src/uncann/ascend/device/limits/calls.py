"""What a call of one of PyTorch's operators would meet on the chip."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from uncann.ascend import settings
from uncann.ascend.device import native
from uncann.ascend.device.limits import rules, table
from uncann.ascend.findings import Rule

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_CONTIGUOUS_OR_PRESERVE = 0b11  # a bit for each `c10::MemoryFormat`
_REFUSING_FORMATS = {"_to_copy", "contiguous", "empty.memory_format", "resize_as_"}
_NUMBERS: dict[type, torch.dtype] = {int: torch.int64, float: torch.float64, complex: torch.complex128}
_COPIES = {"_to_copy": ("self",), "clone": ("self",), "contiguous": ("self",), "copy_": ("self", "src")}
_FLOAT8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})
# On the chip these make an empty tensor, and fill it with another operator.
_FILLED_BY = {"randn": "normal_", "rand": "uniform_", "randint": "random_.from"}


class Violation(NamedTuple):
    rule: Rule
    message: str
    warning: str | None = None


class Watch(NamedTuple):
    """The values and ranks with which an argument may exceed a limit, on either chip. Most calls need none."""

    place: int
    name: str
    values: frozenset[Any]
    """The dtypes of a tensor, or the values of an option."""
    max_rank: int


class Checks(NamedTuple):
    """What is checked in a call of one overload."""

    overload: str
    arguments: tuple[str, ...]
    operands: tuple[str, ...]
    """The arguments that may take part in promotion."""
    limits: list[table.ArgumentLimit]
    watches: list[Watch]
    falls_back_as: str | None

    def may_exceed(self, args: Any, kwargs: Mapping[str, Any]) -> bool:
        for place, name, values, max_rank in self.watches:
            given = args[place] if place < len(args) else kwargs.get(name)
            for value in given if isinstance(given, list | tuple) else (given,):
                if (value.dtype in values or value.ndim > max_rank) if isinstance(value, Tensor) else value in values:
                    return True
        return self.falls_back_as is not None

    def for_fast_path(self, name: str, argument: native.Argument) -> native.Argument:
        """The argument's description, narrowed so that a call that may exceed a limit is left to Python."""
        for watch in self.watches:
            if watch.name == name:
                ever_refused = sum(1 << number for dtype, number in table.DTYPES.values() if dtype in watch.values)
                values = _CONTIGUOUS_OR_PRESERVE if name == "memory_format" else ~ever_refused
                argument = native.Argument(argument.flags, argument.values & values, watch.max_rank)
        return argument


@functools.cache
def checks_of(op: Any) -> Checks:
    overload, schema = op.name().removeprefix("aten::"), op._schema.arguments
    names = tuple(argument.name for argument in schema)
    limits = table.limits_of(overload)
    watched: dict[str, tuple[frozenset[Any], int]] = {
        name: (limit.ever_refused, limit.max_rank or native.ANY) for limit in limits for name in limit.arguments
    }
    cast = _FLOAT8 if overload in ("_to_copy", "copy_") else frozenset()
    watched |= dict.fromkeys(_COPIES.get(overload, ()), (cast, rules.MAX_RANK))
    if overload in _REFUSING_FORMATS:
        watched["memory_format"] = frozenset(_CHANNELS_LAST), native.ANY
    if overload == "_to_copy":
        watched["dtype"] = _FLOAT8 | {torch.float64}, native.ANY
    if filler := _filler(overload):
        watched |= dict.fromkeys(("self", "dtype"), (table.limits_of(filler)[0].ever_refused, native.ANY))
    operands = [a.name for a in schema if not a.is_out and any(kind in str(a.type) for kind in ("Tensor", "number"))]
    watches = [Watch(place, name, *watched[name]) for place, name in enumerate(names) if name in watched]
    return Checks(overload, names, tuple(operands), limits, watches, table.fallbacks().get(overload))


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _on_npu(value: Any) -> list[Tensor]:
    """The npu tensors of an argument.

    A CPU tensor beside them reaches the vendor's operator as a number, or as a copy of another dtype.
    """
    return [item for item in _items(value) if isinstance(item, Tensor) and item.device.type == "npu"]


def _becomes(
    checks: Checks, limit: table.ArgumentLimit, tensor: Tensor, given: Mapping[str, Any]
) -> Iterator[torch.dtype]:
    """The dtypes that a tensor may have by the time that it is checked."""
    yield tensor.dtype
    if isinstance(dtype := given.get("dtype"), torch.dtype):
        yield dtype
    for name in checks.operands if limit.promotes else ():
        for other in _items(given.get(name)):
            if isinstance(other, Tensor | int | float | complex):
                with contextlib.suppress(RuntimeError):  # some dtypes promote with no other
                    yield torch.result_type(tensor, other)
                    # Some aclnn functions let a number promote as a whole tensor would.
                    own = other.dtype if isinstance(other, Tensor) else _NUMBERS.get(type(other), tensor.dtype)
                    yield torch.promote_types(tensor.dtype, own)


def _too_many_dimensions(checks: Checks, name: str, tensor: Tensor, source: str = rules.RANK.source) -> Violation:
    operator = checks.overload.partition(".")[0]
    got = f"{name} of {tensor.ndim} dimensions, {list(tensor.shape)}"
    what = f"a copy ({operator})" if checks.overload in _COPIES else operator
    return Violation(rules.RANK._replace(source=source), f"{what} got {got}")


def _of_tensors(checks: Checks, given: Mapping[str, Any]) -> Iterator[Violation]:
    if any(not tensor.numel() for name in checks.operands for tensor in _on_npu(given.get(name))):
        return  # many adapters return before aclnn is called
    if isinstance(correction := given.get("correction"), float) and not correction.is_integer():
        return  # with which the vendor computes a variance on the CPU
    for limit in checks.limits:
        refused = limit.refused[settings.chip()]
        for name in limit.arguments:
            for tensor in _on_npu(given.get(name)):
                if refused.issuperset(_becomes(checks, limit, tensor, given)):
                    message = f"{checks.overload.partition('.')[0]} got {name} of dtype {rules.name_of(tensor.dtype)}"
                    yield Violation(rules.for_dtype(checks.overload, limit, name, tensor.dtype), message)
                if limit.max_rank and tensor.ndim > limit.max_rank:
                    yield _too_many_dimensions(checks, name, tensor, limit.source)


def _of_a_copy(checks: Checks, given: Mapping[str, Any]) -> Iterator[Violation]:
    """The violations of a copy.

    A copy within a device is an operator. One to or from the host needs that only for a strided npu tensor.
    """
    tensor = given["self"]
    if checks.overload == "contiguous" and tensor.is_contiguous():
        return
    other = given["src"].device if "src" in given else given.get("device") or tensor.device
    if "src" in given and tensor.device.type != "npu":
        tensor, other = given["src"], tensor.device
    if tensor.device.type == "npu" and tensor.ndim > rules.MAX_RANK and tensor.numel():
        is_within = other.type == "npu" and other.index in (None, tensor.device.index)
        if is_within or (other.type == "cpu" and not tensor.is_contiguous()):
            yield _too_many_dimensions(checks, "a tensor", tensor)


def _of_a_format(checks: Checks, given: Mapping[str, Any]) -> Iterator[Violation]:
    wanted = given.get("memory_format")
    # PyTorch's own code asks for the format that a tensor's strides suggest, and the chip's results have other strides.
    if wanted in _CHANNELS_LAST and not (
        checks.overload == "contiguous" and suggest_memory_format(given["self"]) == wanted
    ):
        operator = "to" if checks.overload == "_to_copy" else checks.overload.partition(".")[0]
        yield Violation(rules.MEMORY_FORMAT, f"{operator} got memory_format={wanted}")


def _of_a_cast(given: Mapping[str, Any]) -> Iterator[Violation]:
    dtype, is_bare = given["self"].dtype, given.get("device") is None and given.get("layout") is None
    if is_bare and given.get("dtype") == torch.float64 and dtype != torch.float64:
        message = f"a tensor of dtype {rules.name_of(dtype)} was cast to float64"
        yield Violation(rules.FLOAT64_CAST, message, rules.FLOAT64_WARNING)


def _of_a_float8_cast(given: Mapping[str, Any]) -> Iterator[Violation]:
    """The violations of a cast to or from float8 within a device. A copy to or from the host casts on the CPU."""
    source = given.get("src", given["self"])
    target = {"device": given["self"].device, "dtype": given["self"].dtype} if "src" in given else given
    device, dtype = target.get("device") or source.device, target.get("dtype") or source.dtype
    is_within = source.device.type == device.type == "npu" and device.index in (None, source.device.index)
    is_refused = settings.chip() == settings.ASCEND_910B and dtype != source.dtype and _FLOAT8 & {dtype, source.dtype}
    if is_within and is_refused and source.numel():
        message = f"a tensor of dtype {rules.name_of(source.dtype)} was cast to {rules.name_of(dtype)}"
        yield Violation(rules.FLOAT8_CAST, message)


def _filler(overload: str) -> str | None:
    return _FILLED_BY.get(overload.partition(".")[0].removesuffix("_like"))


def _of_a_draw(checks: Checks, filler: str, given: Mapping[str, Any]) -> Iterator[Violation]:
    (limit,), like = table.limits_of(filler), given.get("self")
    dtype, device = (given.get(name) or getattr(like, name, None) for name in ("dtype", "device"))
    is_empty = 0 in given.get("size", getattr(like, "shape", ()))
    if dtype and dtype in limit.refused[settings.chip()] and device and device.type == "npu" and not is_empty:
        rule = rules.for_dtype(filler, limit, "dtype", dtype)
        cure = "Draw on the CPU, or in a dtype that the chip takes. torch.complex joins two real draws."
        yield Violation(
            rule._replace(cure=cure), f"{checks.overload.partition('.')[0]} got dtype {rules.name_of(dtype)}"
        )


def violations(checks: Checks, args: Any, kwargs: Mapping[str, Any]) -> list[Violation]:
    """A call's violations on the chosen chip, with at most one for each rule."""
    given = {**dict(zip(checks.arguments, args, strict=False)), **kwargs}
    found = list(_of_tensors(checks, given))
    if checks.overload in _REFUSING_FORMATS:
        found += _of_a_format(checks, given)
    if checks.overload in _COPIES:
        found += _of_a_copy(checks, given)
    if checks.overload == "_to_copy":
        found += _of_a_cast(given)
    if checks.overload in ("_to_copy", "copy_"):
        found += _of_a_float8_cast(given)
    if filler := _filler(checks.overload):
        found += _of_a_draw(checks, filler, given)
    if named := checks.falls_back_as:
        warning = rules.FALLBACK_WARNING.format(named)
        found.append(Violation(rules.for_fallback(checks.overload), f"{named} falls back to the CPU", warning))
    firsts: dict[str, Violation] = {}
    for violation in found:
        firsts.setdefault(violation.rule.name, violation)
    return list(firsts.values())
