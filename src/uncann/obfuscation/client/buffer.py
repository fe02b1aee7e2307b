"""The shared memory that a connection's tensors travel in."""

import fcntl
import mmap
import os
import tempfile
from typing import BinaryIO

import torch
from torch import Tensor

from uncann.obfuscation.client.checks import check_memory
from uncann.obfuscation.frames import pack
from uncann.runtime.aliasing import extent
from uncann.runtime.staging import allocator


def shared_file(size: int) -> BinaryIO:
    if not hasattr(os, "memfd_create"):
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.truncate(size)
        return file
    file = os.fdopen(os.memfd_create("uncann-obfuscation", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+b")
    file.truncate(size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    return file


def mapped(file: BinaryIO, size: int) -> Tensor:
    with torch.inference_mode(False):  # or it could never be written outside that mode
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)


class Passage:
    """The way through the buffer for all tensors with the layout of `x`, worked out once.

    Between two tokens a model pushes everything else out of the caches, so a small call costs what code it touches.
    """

    def __init__(self, buffer: Tensor, x: Tensor, c: float) -> None:
        self.request = pack({"op": "calc", "rows": x.numel() // x.shape[-1], "itemsize": x.itemsize, "c": c})
        self.allocate = allocator(x.shape, x.dtype, x.device)
        with torch.inference_mode(False):
            self.staged = buffer[: x.nbytes].view(x.dtype).view(x.shape)
        self._itemsize, self._extent = x.itemsize, extent(x)

    def put(self, x: Tensor) -> None:
        if x.storage_offset() * self._itemsize + self._extent > x.untyped_storage().nbytes():
            check_memory("x", x)
        self.staged.copy_(x.detach() if x.requires_grad else x)
