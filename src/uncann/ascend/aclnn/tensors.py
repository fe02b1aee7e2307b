"""Descriptors: what `aclCreateTensor` and its kin make. A tensor's owns no memory, and finds it only when asked."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.aclnn import enums, memory
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.dtypes import GE_NUMBERS, torch_name
from uncann.ascend.rules import MAX_RANK
from uncann.ascend.status import INVALID, NULL, Refusal
from uncann.runtime.aliasing import extent, overlaps_itself
from uncann.runtime.transfer import check_stored

_NAMES = {number: name for name, number in GE_NUMBERS.items()}
_NARROW_BITS = {"int4": 4, "uint1": 1, "float6_e3m2": 6, "float6_e2m3": 6, "hifloat8": 8}
_NARROW_BITS |= {"float4_e2m1fn_x2": 4, "float4_e1m2fn_x2": 4}


def _bits(name: str) -> int:
    return _NARROW_BITS.get(name) or 8 * getattr(torch, name).itemsize


def _type_name(number: int) -> str:
    if number not in _NAMES:
        raise Refusal(INVALID, f"dataType must be an aclDataType of numbers, got {number}")
    return _NAMES[number]


class _Place(NamedTuple):
    address: int
    size: int
    allocation: Any


@dataclass(eq=False)
class Descriptor:
    """Sizes, strides and the offset count elements, which for 4-bit types are nibbles."""

    shape: tuple[int, ...]
    type_name: str
    strides: tuple[int, ...] = ()
    offset: int = 0
    private_format: bool = False
    address: int = 0
    tensor: Tensor | None = None
    """In place of all but the first two."""
    # Kept from call to call: looking again would add a tenth to a large launch.
    _place: "_Place | None" = None
    _view: "tuple[_Place, Tensor] | None" = None
    _apart: bool = False

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Descriptor":
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise Refusal(INVALID, f"{name} must be a dense tensor that holds data")
        return cls(tuple(tensor.shape), torch_name(tensor.dtype), tensor=tensor.detach())

    @property
    def dtype(self) -> Any:
        """PyTorch's, or the name of one that it lacks or counts otherwise."""
        return self.type_name if self.type_name in _NARROW_BITS else getattr(torch, self.type_name)

    @property
    def empty(self) -> bool:
        return 0 in self.shape

    def _end(self) -> int:
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def _find(self, name: str) -> _Place:
        known = self._place
        if known and known.address == self.address and memory.live.get(known.allocation.address) is known.allocation:
            return known
        bits = _bits(self.type_name)
        size = -(-self._end() * bits // 8)
        found = memory.find(INVALID, f"{name}'s data", self.address, size, on_host=False)
        if self.address % max(bits // 8, 1):
            raise Refusal(INVALID, f"{name}'s data must be aligned to its {bits // 8} bytes, got {self.address:#x}")
        self._place = place = _Place(self.address, size, found)
        return place

    def span(self, name: str) -> tuple[int, int]:
        """The address of its first byte, and that after its last. They must be live, and it not empty."""
        if self.tensor is None:
            return self.address + self.offset * _bits(self.type_name) // 8, self.address + self._find(name).size
        check_stored(name, self.tensor)
        return self.tensor.data_ptr(), self.tensor.data_ptr() + extent(self.tensor)

    def footprint(self, name: str) -> Tensor:
        """A tensor over its bytes. Nibbles that are not packed into whole ones claim their whole span."""
        if _bits(self.type_name) != 4:
            return self.view(name)
        packed = self.packed_view(name)
        return self.locate(name)[self.offset // 2 :] if packed is None else packed

    def locate(self, name: str) -> Tensor:
        """The bytes from its address to the end of its last element."""
        address, size, found = self._find(name)
        whole = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
        whole._kept_mapped = found  # type: ignore[attr-defined]
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(whole)

    def view(self, name: str) -> Tensor:
        """A torch tensor over its memory. Not for 4-bit types."""
        if self.tensor is not None:
            return self.tensor
        if self.empty:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        place, known = self._find(name), self._view
        if known is None or known[0] is not place:
            with torch.inference_mode(False):
                view = self.locate(name).view(self.dtype).as_strided(self.shape, self.strides, self.offset)
            self._view = known = (place, view)
        return known[1]

    def packed_view(self, name: str) -> Tensor | None:
        """The bytes of a 4-bit tensor, if its last dimension is packed into whole ones."""
        if self.tensor is not None:
            return self.tensor.view(torch.uint8)
        *outer, last = self.strides
        if last != 1 or any(number % 2 for number in (*outer, self.offset)):
            return None
        shape, strides = (*self.shape[:-1], self.shape[-1] // 2), (*(stride // 2 for stride in outer), 1)
        return self.locate(name).as_strided(shape, strides, self.offset // 2)

    def write_nibbles(self, name: str, codes: Tensor) -> None:
        """Fill a 4-bit tensor of any layout from codes that are packed along the last dimension."""
        packed = self.locate(name)[self.offset // 2 :]
        nibbles = torch.stack([packed & 15, packed >> 4], -1)
        unpacked = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        nibbles.as_strided(self.shape, self.strides, self.offset % 2).copy_(unpacked)
        changed = (new := nibbles[:, 0] | (nibbles[:, 1] << 4)) != packed  # bytes between its own are not written
        packed[changed] = new[changed]

    def check_memory(self, name: str, *, written: bool) -> None:
        """As far as phase one can: the address may be set later."""
        if self.empty:
            return
        if self.address:
            self._find(name)
        if written and not self._apart:
            layout = self.tensor
            if layout is None:
                layout = torch.empty(0, device="meta").new_empty_strided(self.shape, self.strides)
            if overlaps_itself(layout):
                came = f"shape {tuple(layout.shape)} and strides {layout.stride()}"
                raise Refusal(INVALID, f"{name} must not overlap itself, got {came}")
            self._apart = True


tensors: Handles[Descriptor] = Handles("a tensor", "destroyed")
scalars: Handles[tuple[str, bytes]] = Handles("a scalar", "destroyed")
int_arrays: Handles[tuple[int, ...]] = Handles("an array of ints", "destroyed")
tensor_lists: Handles[tuple[int, ...]] = Handles("a list of tensors", "destroyed")


def _check_sizes(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    if len(sizes) > MAX_RANK or any(size < 0 for size in sizes):
        raise Refusal(INVALID, f"{name} must be at most {MAX_RANK} numbers, none negative, got {list(sizes[:16])}")
    return tuple(sizes)


def create_tensor(
    dims: Sequence[int] | None,
    data_type: int,
    strides: Sequence[int] | None,
    offset: int,
    layout: int,
    storage_dims: Sequence[int] | None,
    data: int,
) -> int:
    if dims is None:
        raise Refusal(NULL, "viewDims must point to viewDimsNum sizes, got a null pointer")
    shape, name = _check_sizes("viewDims", dims), _type_name(data_type)
    _check_sizes("storageDims", storage_dims or ())
    if strides is None:
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    if len(strides) != len(shape) or offset < 0:
        raise Refusal(INVALID, f"stride must match viewDims, and offset be 0 or more, got {strides} and {offset}")
    if layout not in enums.FORMATS.values():
        raise Refusal(INVALID, f"format must be an aclFormat, got {layout}")
    private = layout == enums.FORMATS["FRACTAL_NZ"]
    tensor = Descriptor(shape, name, _check_sizes("stride", strides), offset, private, data)
    if max(math.prod(filter(None, shape)), tensor._end(), *strides) * _bits(name) >= 2**63:
        raise Refusal(INVALID, f"viewDims, stride and offset must not overflow, got {dims}, {strides} and {offset}")
    return tensors.add(tensor)


def create_scalar(value: int, data_type: int) -> int:
    name = _type_name(data_type)
    if not value:
        raise Refusal(NULL, "value must point to a number, got a null pointer")
    return scalars.add((name, ctypes.string_at(value, -(-_bits(name) // 8))))


def _check_given(values: Sequence[int] | None) -> tuple[int, ...]:
    if values is None:
        raise Refusal(NULL, "value must point to size entries, got a null pointer")
    return tuple(values)


def create_int_array(values: Sequence[int] | None) -> int:
    return int_arrays.add(_check_given(values))


def create_tensor_list(handles: Sequence[int] | None) -> int:
    members = _check_given(handles)
    for place, handle in enumerate(members):
        tensors.get(f"value[{place}]", handle)
    return tensor_lists.add(members)


def destroy_tensor_list(handle: int) -> None:
    """With its tensors, as the vendor's does."""
    for member in tensor_lists.get("array", handle, remove=True):
        tensors.live.pop(member, None)
