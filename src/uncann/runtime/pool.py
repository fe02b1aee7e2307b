"""A pool of large CPU outputs. Fresh memory is zeroed by the system, which costs as much as the kernel that fills it.

The pool keeps a reference to the storages that it handed out last, and hands one out again when that reference is the
only one. They are PyTorch's own storages, which can be resized, shared and saved like any other. To forget one is
always safe: it is freed when its last user lets go. Those in use count towards the bound, so the pool never keeps more
than that alive.
"""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from uncann.runtime.private import reinterpret, use_count

LEAST_BYTES = 128 << 10
"""The size from which glibc may map a block anew or give it back to the system."""
_DEFAULT_MEBIBYTES = "256"  # two sets of results of the fused norms on 4096 x 7168, as a loop holds
_MOST_ALIKE = 16  # bounds the search for a free one

_Kind = tuple[int, torch.dtype]


class _Buffer:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._storage = tensor, tensor.untyped_storage()
        self._alone, self._as_new = self._holders(), self._state()

    def _holders(self) -> tuple[int, int]:
        """How many objects hold the storage, in C++ and in Python.

        Tensors, views, arrays and DLPack capsules hold the storage in C++, and a user may hold it in Python.
        """
        return use_count(self._storage), sys.getrefcount(self._storage)

    def _state(self) -> tuple[object, ...]:
        """What a user could have changed about the storage.

        Asking for the address parts a storage from its lazy clones. NumPy leaves one unable to grow.
        """
        storage = self._storage
        return storage.data_ptr(), storage.nbytes(), storage.is_shared(), storage.resizable(), len(vars(storage))

    def is_free(self) -> bool:
        return self._holders() == self._alone

    def is_as_new(self) -> bool:
        return self._state() == self._as_new


class _Pool:
    def __init__(self) -> None:
        self.lock, self.nbytes = threading.Lock(), 0
        self.by_age: OrderedDict[_Buffer, _Kind] = OrderedDict()
        self.by_kind: dict[_Kind, list[_Buffer]] = {}

    def forget(self, buffer: _Buffer) -> None:
        kind = self.by_age.pop(buffer)
        self.nbytes -= kind[0]
        self.by_kind[kind].remove(buffer)
        if not self.by_kind[kind]:
            del self.by_kind[kind]

    def take(self, kind: _Kind, fresh: Callable[[], Tensor]) -> Tensor:
        alike = self.by_kind.get(kind, [])
        for buffer in filter(_Buffer.is_free, alike[::-1]):  # the latest is the likeliest to be in a cache
            if buffer.is_as_new():
                self.by_age.move_to_end(buffer)
                if buffer is not alike[-1]:
                    alike.remove(buffer)
                    alike.append(buffer)
                return buffer.tensor
            self.forget(buffer)
        if len(alike) == _MOST_ALIKE:
            self.forget(alike[0])
        room = bound()
        fits = kind[0] <= room
        while self.nbytes + fits * kind[0] > room:
            self.forget(next(iter(self.by_age)))
        if not fits:
            return fresh()
        buffer = _Buffer(fresh())
        self.by_kind.setdefault(kind, []).append(buffer)
        self.by_age[buffer] = kind
        self.nbytes += kind[0]
        return buffer.tensor


def bound() -> int:
    """The pool's capacity in bytes."""
    value = os.environ.get("UNCANN_POOL_MIB") or _DEFAULT_MEBIBYTES
    if not value.isdecimal():
        raise ValueError(f"UNCANN_POOL_MIB must be a whole number of mebibytes, or 0 for no pool, got {value!r}")
    return int(value) << 20


def pooled(fresh: Callable[[], Tensor], like: Tensor) -> Callable[[], Tensor]:
    """`fresh`, which makes an empty contiguous tensor like this one, but in memory that has been used before."""
    kind, shape, strides = (like.nbytes, like.dtype), tuple(like.shape), like.stride()

    def allocate() -> Tensor:
        pool = _pool
        try:
            if not pool.lock.acquire(blocking=False):  # another thread has it, or a finaliser has interrupted this one
                return fresh()
            tensor = reinterpret(pool.take(kind, fresh), shape, strides, 0)
            pool.lock.release()
        except BaseException:  # Ctrl-C may leave its books half written, and if memory ran out, this frees some
            empty_pool()
            raise
        return tensor

    return allocate


def empty_pool() -> None:
    """Give back the memory that uncann keeps for large outputs on the CPU. Tensors that are in use are not touched."""
    global _pool
    _pool = _Pool()


_pool = _Pool()
if os.name == "posix":  # a child would copy each page as it wrote to it
    os.register_at_fork(after_in_child=empty_pool)
