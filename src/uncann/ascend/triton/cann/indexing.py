"""The dialect's loads and stores by index. Each is a masked load or store, whose place along `dim` is the index."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton.language.core import _unwrap_if_constexpr as plain
from triton.language.core import builtin

from uncann.ascend.triton.cann.guard import on_npu


class _Tile:
    """Pointers and a mask, built up one axis at a time."""

    def __init__(self, semantic: Any, pointer: Any, shape: Sequence[int]) -> None:
        self.semantic, self.shape = on_npu(semantic), [plain(size) for size in shape]
        self.pointers, self.mask = semantic.splat(pointer, self.shape), semantic.full(self.shape, True, tl.int1)

    def wide(self, number: Any) -> Any:
        return self.semantic.cast(self.semantic.to_tensor(number), tl.int64)

    def along(self, axis: int, vector: Any = None) -> Any:
        """A vector laid along this axis, by default 0, 1, 2 and so on."""
        vector = self.semantic.arange(0, self.shape[axis]) if vector is None else vector
        return self.semantic.reshape(vector, [size if i == axis else 1 for i, size in enumerate(self.shape)], False)

    def move(self, places: Any, start: Any, stride: Any, below: Any = None) -> None:
        """Move the pointers by `(start + places) * stride`, for the lanes with `0 <= places < below`."""
        semantic, places = self.semantic, self.wide(places)
        offsets = semantic.mul(semantic.add(places, self.wide(start), False), self.wide(stride), False)
        self.pointers = semantic.add(self.pointers, offsets, False)
        if below is not None:
            inside = semantic.and_(semantic.greater_equal(places, 0), semantic.less_than(places, self.wide(below)))
            self.mask = semantic.and_(self.mask, inside)

    def move_within(self, axis: int, start: Any, end: Any, stride: Any) -> None:
        self.move(self.along(axis), start, stride, self.semantic.sub(self.wide(end), self.wide(start), False))

    def load(self, other: Any = None) -> Any:
        return tl.load(self.pointers, self.mask, other, _semantic=self.semantic)

    def store(self, value: Any) -> None:
        tl.store(self.pointers, value, self.mask, _semantic=self.semantic)


def _by_element(semantic: Any, pointer: Any, index: Any, boundary: Any, dim: Any, *region: Any) -> _Tile:
    """A tile with an index for each element. `region` has the strides, the ends and the starts."""
    tile = _Tile(semantic, pointer, index.shape)
    for axis, (stride, end, start) in enumerate(zip(*region, strict=True)):
        tile.move_within(axis, start, end, 0 if axis == plain(dim) else stride)
        if axis == plain(dim):
            tile.move(index, start, stride, boundary)
    return tile


@builtin
def gather_out_to_ub(
    src: Any,
    index: Any,
    index_boundary: Any,
    dim: Any,
    src_stride: Any,
    end_offset: Any,
    start_offset: Any,
    other: Any = None,
    _semantic: Any = None,
) -> Any:
    return _by_element(_semantic, src, index, index_boundary, dim, src_stride, end_offset, start_offset).load(other)


@builtin
def scatter_ub_to_out(
    ptr: Any,
    value: Any,
    index: Any,
    index_boundary: Any,
    dim: Any,
    dst_stride: Any,
    end_offset: Any,
    start_offset: Any,
    _semantic: Any = None,
) -> None:
    _by_element(_semantic, ptr, index, index_boundary, dim, dst_stride, end_offset, start_offset).store(value)


@builtin
def index_put(
    ptr: Any,
    index: Any,
    value: Any,
    dim: Any,
    index_boundary: Any,
    end_offset: Any,
    start_offset: Any,
    dst_stride: Any,
    _semantic: Any = None,
) -> None:
    tile = _Tile(_semantic, ptr, value.shape)
    for axis, (stride, end, start) in enumerate(zip(dst_stride, end_offset, start_offset, strict=True)):
        tile.move_within(axis, start, end, 0 if axis == plain(dim) else stride)
        if axis == plain(dim):
            tile.move(tile.along(axis, index), 0, stride, index_boundary)
    tile.store(value)


@builtin
def index_select_simd(
    src: Any, dim: Any, index: Any, src_shape: Any, src_offset: Any, read_shape: Any, _semantic: Any = None
) -> Any:
    """Select from a contiguous source by an index along `dim`.

    What lies past its end on another axis than `dim` reads as 0.
    """
    shape = [index.shape[0] if axis == plain(dim) else size for axis, size in enumerate(read_shape)]
    tile = _Tile(_semantic, src, shape)
    stride = tile.wide(1)
    for axis in reversed(range(len(shape))):
        if axis == plain(dim):
            tile.move(tile.along(axis, index), 0, stride)
        else:
            tile.move_within(axis, src_offset[axis], src_shape[axis], stride)
        stride = _semantic.mul(stride, tile.wide(src_shape[axis]), False)
    return tile.load()
