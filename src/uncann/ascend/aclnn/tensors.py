"""Descriptors: what `aclCreateTensor` makes. A descriptor owns no memory, and finds it only when asked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.aclnn import enums, memory, tiles
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.contract import MAX_RANK
from uncann.ascend.dtypes import GE_NUMBERS, torch_name
from uncann.ascend.status import INVALID, NULL, Refusal
from uncann.runtime.aliasing import extent, overlaps_itself
from uncann.runtime.transfer import check_stored, move_bits

_NAMES = {number: name for name, number in GE_NUMBERS.items()}
NARROW_BITS = {"int4": 4, "uint1": 1, "float6_e3m2": 6, "float6_e2m3": 6, "hifloat8": 8}
NARROW_BITS |= {"float4_e2m1fn_x2": 4, "float4_e1m2fn_x2": 4}
"""The element types that PyTorch lacks, or counts in pairs."""

# What a plan sees them as: dtypes that pass no ordinary check.
_STAND_INS = {"float4_e2m1fn_x2": torch.float4_e2m1fn_x2, "hifloat8": torch.bits8}
_STAND_INS |= dict.fromkeys(("int4", "float4_e1m2fn_x2"), torch.bits4x2)
_CPU = torch.device("cpu")


def bits(name: str) -> int:
    return NARROW_BITS.get(name) or 8 * getattr(torch, name).itemsize


def type_name(number: int) -> str:
    if number not in _NAMES:
        raise Refusal(INVALID, f"dataType must be an aclDataType of numbers, got {number}")
    return _NAMES[number]


def _contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class _Place(NamedTuple):
    address: int
    size: int
    allocation: Any


@dataclass(eq=False)
class Descriptor:
    """A tensor as C describes it. Sizes, strides and the offset count elements, which for 4-bit types are nibbles."""

    shape: tuple[int, ...]
    type_name: str
    strides: tuple[int, ...] = ()
    offset: int = 0
    format: int = enums.FORMATS["ND"]
    address: int = 0
    tensor: Tensor | None = None
    """A Python caller's own tensor, which then has the strides, the offset and the address."""
    storage_shape: tuple[int, ...] = ()
    is_storage: bool = False
    """Whether the method `storage` made this descriptor."""
    # Kept from call to call: looking again would add a tenth to a large launch.
    _place: "_Place | None" = None
    _view: "tuple[_Place, Tensor] | None" = None
    _layout: Tensor | None = None
    _apart: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Descriptor":
        return cls(tuple(tensor.shape), torch_name(tensor.dtype), tensor=tensor.detach())

    @property
    def key(self) -> tuple[Any, ...]:
        """Everything about the tensor but its address, as a key for cached plans."""
        if self.tensor is not None:
            return self.shape, self.type_name, self.tensor.stride(), self.tensor.device
        return self.shape, self.type_name, self.strides, self.offset % 2, self.format, self.storage_shape

    @property
    def empty(self) -> bool:
        return 0 in self.shape

    @property
    def device(self) -> torch.device:
        return _CPU if self.tensor is None else self.tensor.device

    @property
    def private_format(self) -> bool:
        return self.format in enums.PRIVATE_FORMATS

    @property
    def tiled(self) -> bool:
        """Whether the tensor's memory is in a FRACTAL_NZ format. The strides then only say if it is transposed."""
        return self.format in tiles.TILE_WIDTHS

    @property
    def format_name(self) -> str:
        return next(f"ACL_FORMAT_{name}" for name, number in enums.FORMATS.items() if number == self.format)

    @property
    def _in_nibbles(self) -> bool:
        return self.tensor is None and bits(self.type_name) == 4

    def _end(self) -> int:
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def _tiling(self, name: str) -> tuple[bool, tuple[int, ...]]:
        """Whether the tiles hold the tensor's transpose, and their shape, whose last size counts bytes."""
        layout, element = self.layout(name), bits(self.type_name)
        is_paired = not self._in_nibbles or self._in_pairs()
        if layout.ndim < 2 or self.offset or not is_paired or not (layout.is_contiguous() or layout.mT.is_contiguous()):
            expected = f"whole matrices of whole bytes, contiguous or transposed, for {self.format_name}"
            got = f"shape {list(self.shape)}, strides {list(self.strides)} and offset {self.offset}"
            raise Refusal(INVALID, f"{name} must be {expected}, got {got}")
        transposed = layout.shape[-2] != self.shape[-2] or not layout.is_contiguous()
        stated = self.storage_shape[-1] if len(self.storage_shape) == layout.ndim + 2 else tiles.TILE_BITS // element
        width = tiles.TILE_WIDTHS[self.format] or stated
        if not width or width * element % 8:
            raise Refusal(INVALID, f"{name}'s storageDims must end in a tile's width, of whole bytes, got {width}")
        *others, columns = (layout.mT if transposed else layout).shape
        return transposed, tiles.tiled_shape((*others, columns * layout.itemsize), width * element // 8)

    def storage(self, name: str) -> "Descriptor":
        """The memory as a contiguous tensor of its `storageDims`, for an operator that knows its private format."""
        shape = self.storage_shape
        if self.offset or math.prod(filter(None, shape)) * bits(self.type_name) >= 2**63:
            got = f"storageDims {list(shape)} and offset {self.offset}"
            raise Refusal(INVALID, f"{name} must be all of a storage that fits in memory, got {got}")
        return Descriptor(shape, self.type_name, _contiguous(shape), 0, self.format, self.address, is_storage=True)

    def tile_in_place(self, name: str) -> "Descriptor":
        """Give the tensor the format FRACTAL_NZ. Returns a descriptor of its memory in the old, untiled layout."""
        if self.tensor is not None:
            raise Refusal(INVALID, f"{name} must come from aclCreateTensor to change its format, got a torch tensor")
        changed = Descriptor(self.shape, self.type_name, _contiguous(self.shape), self.offset, tiles.FRACTAL_NZ)
        changed.address = self.address
        changed.check_memory(name, written=True)
        plain = replace(self)
        vars(self).update(vars(changed))
        return plain

    def _find(self, name: str) -> _Place:
        known = self._place
        if known and known.address == self.address and memory.live.get(known.allocation.address) is known.allocation:
            return known
        width = bits(self.type_name)
        size = math.prod(self._tiling(name)[1]) if self.tiled else -(-self._end() * width // 8)
        found = memory.find(INVALID, f"{name}'s data", self.address, size, on_host=False, aligned=True)
        if self.address % max(width // 8, 1):
            raise Refusal(INVALID, f"{name}'s data must be aligned to its {width // 8} bytes, got {self.address:#x}")
        self._place = place = _Place(self.address, size, found)
        return place

    def span(self, name: str) -> tuple[int, int]:
        """The address of the tensor's first byte, and that after its last. It must be allocated, and not empty."""
        if self.tensor is None:
            return self.address + self.offset * bits(self.type_name) // 8, self.address + self._find(name).size
        check_stored(name, self.tensor)
        return self.tensor.data_ptr(), self.tensor.data_ptr() + extent(self.tensor)

    def _bytes(self, name: str) -> Tensor:
        """The bytes from the tensor's address to the end of its last element."""
        address, size, found = self._find(name)
        whole = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
        whole._kept_mapped = found  # type: ignore[attr-defined]
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(whole)

    def _in_pairs(self) -> tuple[list[int], list[int], int] | None:
        """The shape, strides and offset of a 4-bit tensor's bytes, if it has whole ones along one dimension."""
        adjacent = [dim for dim, stride in enumerate(self.strides) if stride == 1 and self.shape[dim] % 2 == 0]
        if not adjacent or self.offset % 2:
            return None
        shape, strides = list(self.shape), list(self.strides)
        shape[adjacent[-1]], strides[adjacent[-1]] = shape[adjacent[-1]] // 2, 2
        if any(stride % 2 and size > 1 for size, stride in zip(shape, strides, strict=True)):
            return None
        return shape, [stride // 2 for stride in strides], self.offset // 2

    def layout(self, name: str) -> Tensor:
        """A tensor without data, as a plan sees it. Nibbles come in pairs, along the dimension where they adjoin."""
        if self._layout is None:
            if self.tensor is not None:
                shape, strides, dtype = self.shape, self.tensor.stride(), self.tensor.dtype
            elif self.type_name in NARROW_BITS and self.type_name not in _STAND_INS:
                raise Refusal(INVALID, f"{name} must have a dtype that the operator takes, got {self.type_name}")
            else:
                dtype = _STAND_INS.get(self.type_name) or getattr(torch, self.type_name)
                shape, strides = self.shape, self.strides
            if self._in_nibbles and (pairs := self._in_pairs()):
                shape, strides = tuple(pairs[0]), tuple(pairs[1])
            elif self._in_nibbles:
                shape = (*shape[:-1], *((size + 1) // 2 for size in shape[-1:]))
                strides = _contiguous(shape)
            with torch.inference_mode(False):
                self._layout = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return self._layout

    def _memory(self, name: str) -> Tensor | None:
        """A torch tensor over the memory, shaped like `layout`.

        None for tiles, and for nibbles that are not in pairs.
        """
        if self.tensor is not None:
            check_stored(name, self.tensor)
            return self.tensor
        layout = self.layout(name)
        if self.empty:
            return torch.empty_like(layout, device="cpu")
        if self.tiled:
            return None
        place, known = self._find(name), self._view
        if known is None or known[0] is not place:
            geometry = self._in_pairs() if self._in_nibbles else (self.shape, self.strides, self.offset)
            if geometry is None:
                return None
            with torch.inference_mode(False):
                self._view = known = (place, self._bytes(name).view(layout.dtype).as_strided(*geometry))
        return known[1]

    def footprint(self, name: str) -> Tensor:
        """A tensor over the same bytes.

        Tiles, and nibbles that are not packed into whole bytes, claim their whole span.
        """
        view = self._memory(name)
        return self._bytes(name)[self.offset // 2 :] if view is None else view

    def direct_view(self, name: str) -> Tensor | None:
        """A view that an operator may write directly, or None. Nibbles must be paired along the last dimension."""
        is_paired_elsewhere = self._in_nibbles and self.layout(name).shape[:-1] != self.shape[:-1]
        return None if is_paired_elsewhere else self._memory(name)

    def _nibbles(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """A 4-bit tensor's bytes, a copy with a byte for each nibble, and the tensor's own elements in that copy."""
        packed = self._bytes(name)[self.offset // 2 :]
        nibbles = torch.stack([packed & 15, packed >> 4], -1)
        return packed, nibbles, nibbles.as_strided(self.shape, self.strides, self.offset % 2)

    def read(self, name: str) -> Tensor:
        """The tensor's values, shaped like `layout`: a view where there can be one."""
        if (view := self._memory(name)) is not None:
            return view.resolve_conj().resolve_neg()
        if self.tiled:
            (transposed, shape), layout = self._tiling(name), self.layout(name)
            rows, columns = (layout.mT if transposed else layout).shape[-2:]
            stored = tiles.from_tiles(self._bytes(name).view(shape), (rows, columns * layout.itemsize))
            return stored.view(layout.dtype).mT if transposed else stored.view(layout.dtype)
        if not self.shape or self.shape[-1] % 2:
            raise Refusal(INVALID, f"{name} must have an even last dimension for 4 bits, got shape {list(self.shape)}")
        *_, own = self._nibbles(name)
        return (own[..., 0::2] | own[..., 1::2] << 4).contiguous().view(self.layout(name).dtype)

    def write(self, name: str, source: Tensor) -> None:
        """Fill the tensor from one of the same shape, or from nibbles that are paired along the last dimension."""
        if (view := self.direct_view(name)) is not None:
            move_bits(view, source.view(view.dtype), False)
            return
        if self.tiled:
            transposed, shape = self._tiling(name)
            stored = (source.mT if transposed else source).contiguous()
            matrices = stored.view(-1).view(torch.uint8).view(*stored.shape[:-1], -1)
            tiles.to_tiles(matrices, self._bytes(name).view(shape))
            return
        (packed, nibbles, own), codes = self._nibbles(name), source.view(torch.uint8)
        own.copy_(torch.stack([codes & 15, codes >> 4], -1).flatten(-2))
        changed = (new := nibbles[:, 0] | (nibbles[:, 1] << 4)) != packed  # bytes between its own are not written
        packed[changed] = new[changed]

    def _check_writable(self, name: str) -> None:
        """Refuse a write past an allocation's size. Only a read may use the room that rounding the size up leaves."""
        address, size, found = self._find(name)
        if address + size > found.address + found.size:
            memory.find(INVALID, f"{name}'s data", address, size, on_host=False)

    def check_memory(self, name: str, *, written: bool) -> None:
        """Check the tensor's memory, as far as an operator's first phase can: the address may be set later."""
        if self.empty:
            return
        if self.tiled:
            transposed, _ = self._tiling(name)
            if written and transposed and self._in_nibbles:
                raise Refusal(INVALID, f"{name} must be contiguous for 4 bits in tiles, got strides {self.strides}")
        elif self.private_format and not self.is_storage:
            raise NotImplementedError(f"uncann does not support {name} in {self.format_name}")
        if self.address and written:
            self._check_writable(name)
        elif self.address:
            self._find(name)
        if written and not self._apart:
            layout = self.tensor
            if layout is None:
                layout = torch.empty(0, device="meta").new_empty_strided(self.shape, self.strides)
            if overlaps_itself(layout):
                got = f"shape {tuple(layout.shape)} and strides {layout.stride()}"
                raise Refusal(INVALID, f"{name} must not overlap itself, got {got}")
            self._apart = True


tensors: Handles[Descriptor] = Handles("a tensor", "destroyed")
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
    shape, name = _check_sizes("viewDims", dims), type_name(data_type)
    stored = _check_sizes("storageDims", storage_dims or ())
    if strides is None:
        strides = _contiguous(shape)
    if len(strides) != len(shape) or offset < 0:
        raise Refusal(INVALID, f"stride must match viewDims, and offset be 0 or more, got {strides} and {offset}")
    if layout not in enums.FORMATS.values():
        raise Refusal(INVALID, f"format must be an aclFormat, got {layout}")
    tensor = Descriptor(shape, name, _check_sizes("stride", strides), offset, layout, data, storage_shape=stored)
    if max(math.prod(filter(None, shape)), tensor._end(), *strides) * bits(name) >= 2**63:
        raise Refusal(INVALID, f"viewDims, stride and offset must not overflow, got {dims}, {strides} and {offset}")
    return tensors.add(tensor)


def check_given(values: Sequence[int] | None) -> tuple[int, ...]:
    if values is None:
        raise Refusal(NULL, "value must point to size entries, got a null pointer")
    return tuple(values)


def create_tensor_list(handles: Sequence[int] | None) -> int:
    members = check_given(handles)
    for place, handle in enumerate(members):
        tensors.get(f"value[{place}]", handle)
    return tensor_lists.add(members)


def destroy_tensor_list(handle: int) -> None:
    """Destroy a list with its tensors, as the vendor does."""
    for member in tensor_lists.get("array", handle, remove=True):
        tensors.live.pop(member, None)
