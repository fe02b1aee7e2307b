"""What the process group needs of PyTorch's private parts."""

import threading
from typing import Any

from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from uncann.ascend.device.private import _storage_fields, _StorageWords, storage_at, storage_of

_handing_over = threading.Lock()


def _swap_owners(first: UntypedStorage, second: UntypedStorage) -> None:
    """Swap which of two storages over the same bytes owns them.

    A `DataPtr` is the address, and then two words that free it.
    """
    fields = _storage_fields()
    assert fields is not None
    ours, theirs = (_StorageWords.from_address(storage._cdata) for storage in (first, second))
    owner: Any = slice(fields[0] + 1, fields[0] + 3)
    ours[owner], theirs[owner] = theirs[owner], ours[owner]


def owner_of_bytes(host: Any) -> UntypedStorage:
    """A storage that takes over a host storage's bytes, which stay in place. A resize of `host` only lets go of it."""
    with _handing_over:
        owner = storage_of(host._owner.cdata) if hasattr(host, "_owner") else None
        if owner is None or owner.data_ptr() != host.data_ptr():
            owner = storage_at(host.data_ptr(), host.device, host.nbytes())
            reference = owner[:]  # a slice keeps its storage alive
            _swap_owners(host, reference)
            _swap_owners(owner, reference)
            host._owner = StorageWeakRef(owner)
        return owner


def factor_of(op: Any) -> float | Tensor:
    """The factor of a `PREMUL_SUM`. Older PyTorches show it only to pickle."""
    return op.__getstate__()[1]
