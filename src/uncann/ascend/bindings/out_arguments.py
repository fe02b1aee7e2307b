"""Outputs that the caller passes in, as C and the `out` overloads do: checked, and filled whatever their strides."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.aclnn.tensors import Descriptor, bits
from uncann.ascend.contract import Outputs, Packed, Spec, VendorOperator
from uncann.ascend.contract.outputs import UNKNOWN
from uncann.ascend.dtypes import torch_name
from uncann.ascend.status import INVALID, NULL, Refusal, Status
from uncann.runtime import staging
from uncann.runtime.aliasing import extent, same_elements, share_memory


def each(name: str, found: Any) -> Iterator[tuple[str, Any]]:
    """A parameter's one value, or those of its list, with their names."""
    if isinstance(found, list):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(found))
    elif found is not None:
        yield name, found


def is_computed(output: Any) -> bool:
    return isinstance(output, Spec | Packed | list)


def _expectation(tensor: Descriptor, spec: Spec | Packed) -> tuple[str, list[int]]:
    """The element type and the shape that an output must have. A torch tensor may be as `torch_npu` would return it."""
    name, shape = torch_name(spec.dtype), list(spec.shape)
    if not isinstance(spec, Packed) or (tensor.tensor is not None and tensor.type_name == name):
        return name, shape
    if tensor.tensor is None and shape:
        shape[-1] *= 8 * spec.dtype.itemsize // bits(spec.holds)
    return spec.holds, shape


def check_outputs(names: Mapping[str, str], passed: Mapping[str, Any], outputs: Outputs, shape_status: Status) -> None:
    """Refuse a caller's output that does not fit the plan. As on the chip, every dtype is checked before any shape.

    `passed` holds descriptors by role.
    """
    expected = []
    for role, found in passed.items():
        if not is_computed(specs := outputs.get(role)):
            continue
        if found is None:
            raise Refusal(NULL, f"{names[role]} must be a tensor, got None")
        if isinstance(specs, list) and len(found) != len(specs):
            raise Refusal(INVALID, f"{names[role]} must hold {len(specs)} tensors, got {len(found)}")
        for (name, tensor), (_, spec) in zip(each(names[role], found), each("", specs), strict=True):
            expected.append((name, tensor, *_expectation(tensor, spec)))
    for name, tensor, type_name, _ in expected:
        if tensor.type_name != type_name:
            raise Refusal(INVALID, f"{name} dtype must be {type_name.upper()}, got {tensor.type_name.upper()}")
    for name, tensor, _, shape in expected:
        sizes = zip(shape, tensor.shape, strict=False)
        if len(shape) != len(tensor.shape) or any(wanted not in (size, UNKNOWN) for wanted, size in sizes):
            raise Refusal(shape_status, f"{name} shape must be {shape}, got {list(tensor.shape)}")


def _check_apart(call: VendorOperator, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, bool]:
    """Refuse an output that overlaps another operand, unless it is exactly an input that it may be.

    That is an input of the same parameter, or one of `in_place`. Returns the outputs that are, each with whether
    `compute` can write it there.
    """
    names, in_place = call.form.names, dict[str, bool]()
    spans: list[Any] = [
        (role, name, tensor, *tensor.span(name))
        for role, found in (*inputs.items(), *outputs.items())
        for name, tensor in each(names[role], found)
        if not tensor.empty
    ]
    for place, (role, name, tensor, start, end) in enumerate(spans):
        for other_role, other_name, other, other_start, other_end in spans[:place] if role in outputs else ():
            if start < other_end and other_start < end:
                pair = tensor.footprint(name), other.footprint(other_name)
                is_safe = other_role in call.in_place.get(role, ())
                if name == other_name or (is_safe and same_elements(*pair)):
                    in_place[role] = is_safe and in_place.get(role, True)
                elif share_memory(*pair):
                    raise Refusal(INVALID, f"{name} must not overlap {other_name}, but they share memory")
    return in_place


class Placements:
    """Remembers where torch tensors of fixed layouts may lie, for `compute` to write the caller's outputs directly.

    `fill` decides that from the layouts, and from the distances between tensors whose spans meet. So what it has once
    allowed need not be checked again, which would take longer than a small write to a cache.
    """

    def __init__(self, tensors: Mapping[str, Tensor], written: Collection[str]) -> None:
        self._roles, extents = list(tensors), [extent(tensor) for tensor in tensors.values()]
        self._pairs = [
            (one, other, -extents[one], extents[other])
            for one, other in itertools.combinations(range(len(extents)), 2)
            if self._roles[one] in written or self._roles[other] in written
        ]
        self.allowed: set[tuple[Any, ...]] = set()

    def of(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        starts = [arguments[role].data_ptr() for role in self._roles]
        return tuple(
            [(i, j, distance) for i, j, low, high in self._pairs if low < (distance := starts[i] - starts[j]) < high]
        )


def fill(call: VendorOperator, outputs: Outputs, inputs: Mapping[str, Any], passed: Mapping[str, Any]) -> Any:
    """Run `compute`. Returns the outputs by role, with those that the caller did not pass in.

    `inputs` and `passed` hold descriptors by role. `compute` writes a contiguous copy of any that is not contiguous.
    """
    passed = {role: found for role, found in passed.items() if is_computed(outputs.get(role))}
    in_place, copies = _check_apart(call, inputs, passed), []
    device = next(
        (found.device for _, item in (*inputs.items(), *passed.items()) for _, found in each("", item)),
        torch.device("cpu"),
    )

    def target(role: str, name: str, tensor: Descriptor | None, spec: Spec | Packed) -> Tensor:
        view = None if tensor is None or in_place.get(role) is False else tensor.direct_view(name)
        if view is not None and not view.is_neg() and (view.is_contiguous() or role in in_place):
            return view.view(spec.dtype)
        copy = staging.allocator(spec.shape, spec.dtype, device)()
        if tensor is not None:
            copies.append((name, tensor, copy))
        return copy

    targets: dict[str, Any] = dict.fromkeys(call.outputs)
    for role in filter(lambda role: is_computed(outputs.get(role)), call.outputs):
        name, specs = call.form.names.get(role, role), outputs[role]
        if isinstance(specs, list):
            tensors = passed.get(role) or [None] * len(specs)
            targets[role] = [target(role, name, *pair) for pair in zip(tensors, specs, strict=True)]
        else:
            targets[role] = target(role, name, passed.get(role), specs)  # type: ignore[arg-type]
    with torch.no_grad(), torch._C._DisableAutocast():
        numbers = call.compute(*targets.values())
        for name, tensor, copy in copies:
            tensor.write(name, copy)
    return targets | dict(numbers or {})
