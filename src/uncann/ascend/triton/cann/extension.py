"""`triton.language.extra.cann.extension`: slices of blocks, sorting, hints, and the chip's two kinds of core."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.core import _unwrap_if_constexpr as plain
from triton.language.core import builtin

from uncann.ascend import missing
from uncann.ascend.triton import kinds
from uncann.ascend.triton.arithmetic import integers
from uncann.ascend.triton.builder import LaunchState
from uncann.ascend.triton.cann.guard import on_npu
from uncann.ascend.triton.cann.indexing import gather_out_to_ub, index_put, index_select_simd, scatter_ub_to_out
from uncann.ascend.triton.cann.libdevice import atan2, finitef, isfinited
from uncann.ascend.triton.dialect import cast
from uncann.ascend.triton.kinds import Array
from uncann.ascend.triton.memory import OutOfBounds

__all__ = [
    "PIPE",
    "SYNC_IN_VF",
    "atan2",
    "cast",
    "compile_hint",
    "debug_barrier",
    "extract_slice",
    "finitef",
    "flip",
    "gather_out_to_ub",
    "get_element",
    "index_put",
    "index_select_simd",
    "insert_slice",
    "int64",
    "isfinited",
    "multibuffer",
    "parallel",
    "scatter_ub_to_out",
    "scope",
    "sort",
    "sync_block_all",
    "sync_block_set",
    "sync_block_wait",
]

PIPE = enum.Enum("PIPE", "PIPE_S PIPE_V PIPE_M PIPE_MTE1 PIPE_MTE2 PIPE_MTE3 PIPE_ALL PIPE_FIX")
SYNC_IN_VF = enum.Enum(
    "SYNC_IN_VF", "VV_ALL VST_VLD VLD_VST VST_VST VS_ALL VST_LD VLD_ST VST_ST SV_ALL ST_VLD LD_VST ST_VST"
)
for _names in (PIPE, SYNC_IN_VF):
    _names.__module__ = "triton.language.extra.cann.extension"  # which lets a kernel find it in a global variable


def _on_slice(name: str, semantic: Any, block: Any, offsets: Any, sizes: Sequence[int], strides: Sequence[int]) -> Any:
    """The value that holds the slice's index. It must lie in the block, or for `extract_slice` start there."""
    builder, shape, where = on_npu(semantic).builder, block.handle.shape, semantic.builder.where
    if not len(shape) == len(offsets) == len(sizes) == len(strides) or min(*sizes, *strides) < 1:
        got = f"{len(offsets)} offsets, sizes {sizes} and strides {strides}"
        raise ValueError(f"{name} needs an offset, a size and a stride above 0 for each axis of {shape}, got {got}")

    def index(launch: LaunchState, *numbers: Array) -> tuple[slice, ...]:
        starts = [each.item() for each in numbers]
        found = tuple(slice(at, at + (n - 1) * by + 1, by) for at, n, by in zip(starts, sizes, strides, strict=True))
        lasts = starts if name == "extract_slice" else [part.stop - 1 for part in found]
        if min(starts) < 0 or any(last >= size for last, size in zip(lasts, shape, strict=True)):
            raise OutOfBounds(f"calls {name} with offsets {starts}, outside a block of shape {list(shape)}, at {where}")
        return found

    return builder.compute(index, [builder.launch, *(semantic.to_tensor(each).handle for each in offsets)], "index", ())


@builtin
def extract_slice(ful: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None) -> Any:
    """Take a slice of a block.

    Kernels take a last slice that hangs over the block's end, and mask those lanes later. They are 0.
    """
    index = _on_slice("extract_slice", _semantic, ful, offsets, sizes := integers(sizes), integers(strides))

    def extract(a: Array, part: Any) -> Array:
        if (found := a[part]).shape == sizes:
            return found
        return np.pad(found, [(0, wanted - size) for wanted, size in zip(sizes, found.shape, strict=True)])

    handle = _semantic.builder.on_whole(extract, [ful.handle, index], ful.handle.kind, sizes)
    return tl.tensor(handle, tl.block_type(ful.dtype, list(sizes)))


@builtin
def insert_slice(ful: Any, sub: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None) -> Any:
    index = _on_slice("insert_slice", _semantic, ful, offsets, sizes := integers(sizes), integers(strides))
    if sub.handle.shape != sizes or sub.dtype != ful.dtype:
        raise ValueError(f"insert_slice's sub must be {ful.dtype} of shape {list(sizes)}, got {sub.type}")

    def insert(a: Array, b: Array, part: Any) -> Array:
        a = a.copy()
        a[part] = b
        return a

    operands = [ful.handle, sub.handle, index]
    return tl.tensor(_semantic.builder.on_whole(insert, operands, ful.handle.kind, ful.handle.shape), ful.type)


@builtin
def get_element(src: Any, indice: Any, _semantic: Any = None) -> Any:
    ones = (1,) * len(src.shape)
    operands = [src.handle, _on_slice("get_element", _semantic, src, indice, ones, ones)]
    return tl.tensor(_semantic.builder.on_whole(lambda a, i: a[i].flat[0], operands, src.handle.kind, ()), src.dtype)


@builtin
def sort(ptr: Any, dim: Any = -1, descending: Any = False, _semantic: Any = None) -> Any:
    """Sort a block. NaN counts as the largest."""
    builder, x, way = on_npu(_semantic).builder, ptr.handle, -1 if plain(descending) else 1
    if plain(dim) not in (-1, len(x.shape) - 1):
        raise ValueError(f"sort's dim must be the last of {len(x.shape)}, got {plain(dim)}")
    read = kinds.unsigned if ptr.dtype.is_int_unsigned() else np.asarray

    def in_order(a: Array, keys: Array) -> Array:
        return np.take_along_axis(a, np.argsort(read(keys), kind="stable")[..., ::way], -1)

    return tl.tensor(builder.on_whole(in_order, [x, builder.widened(x)], x.kind, x.shape), ptr.type)


@builtin
def flip(ptr: Any, dim: Any = -1, _semantic: Any = None) -> Any:
    x, axis = ptr.handle, -1 if plain(dim) is None else plain(dim)
    if not -len(x.shape) <= axis < len(x.shape):
        raise ValueError(f"flip's dim must be one of the block's {len(x.shape)}, got {axis}")
    return tl.tensor(on_npu(_semantic).builder.on_whole(lambda a: np.flip(a, axis), [x], x.kind, x.shape), ptr.type)


@builtin
def int64(value: Any, _semantic: Any = None) -> Any:
    return _semantic.scalar_constant(plain(value), tl.int64)


@builtin
def compile_hint(ptr: Any, hint_name: Any, hint_val: Any = None, _semantic: Any = None) -> None:
    """Ignore a hint for the vendor's compiler, but refuse the one that would change a cast that has been made."""
    if (plain(hint_name), plain(hint_val)) == ("overflow_mode", "saturate"):
        raise NotImplementedError("uncann takes overflow_mode as an argument of the cast, and not as a hint after it")


@builtin
def multibuffer(src: Any, size: Any, _semantic: Any = None) -> None:
    if plain(size) != 2:
        raise ValueError(f"multibuffer's size must be 2, got {plain(size)}")


@builtin
def debug_barrier(sync_mode: Any, _semantic: Any = None) -> None:
    """Do nothing: the lanes of a program are always in step."""


class parallel(tl.range):
    """A loop whose iterations the chip may share among its vector cores."""

    __triton_builtin__ = True

    def __init__(self, *args: Any, bind_sub_block: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class scope:
    """Statements for one kind of core. Here the scopes of a program run in the order in which they are written."""

    __triton_builtin__ = True

    def __init__(self, core_mode: Any, **options: Any) -> None:
        if plain(core_mode) not in ("cube", "vector"):
            raise ValueError(f"core_mode must be 'cube' or 'vector', got {plain(core_mode)!r}")

    def __enter__(self) -> "scope":
        return self

    def __exit__(self, *error: Any) -> None:
        return None


def _signal(change: int) -> Any:
    def call(
        sender: Any,
        receiver: Any,
        event_id: Any,
        sender_pipe: Any = None,
        receiver_pipe: Any = None,
        _semantic: Any = None,
    ) -> None:
        builder, source = on_npu(_semantic).builder, plain(sender)
        if {source, plain(receiver)} != {"cube", "vector"}:
            raise ValueError(f"a signal must go between 'cube' and 'vector', got {source!r} and {plain(receiver)!r}")

        def count(launch: LaunchState, event: Array) -> None:
            launch.signals[key := (launch.program, source, event.item())] += change
            if launch.signals[key] < 0:
                raise NotImplementedError("uncann runs scopes in order, so sync_block_set must come before its wait")

        builder.compute(count, [builder.launch, _semantic.to_tensor(event_id).handle], "void", ())

    return builtin(call)


sync_block_set, sync_block_wait = _signal(1), _signal(-1)


@builtin
def sync_block_all(mode: Any, event_id: Any, _semantic: Any = None) -> None:
    def check(launch: LaunchState) -> None:
        if max(launch.grid) > 1:
            raise NotImplementedError("uncann runs programs one after another, so sync_block_all needs a grid of one")

    on_npu(_semantic).builder.compute(check, [_semantic.builder.launch], "void", ())


__getattr__ = missing.attribute_hook("triton.language.extra.cann.extension")
