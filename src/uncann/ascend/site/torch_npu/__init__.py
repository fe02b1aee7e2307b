"""uncann's emulation of torch_npu. Importing it creates the npu device and registers the vendor's operators."""

import sys as _sys
from importlib import metadata as _metadata

import torch as _torch

from uncann.ascend import packages as _packages

__version__ = _metadata.version("torch_npu")

_packages.fill_torch_npu(_sys.modules[__name__])
npu = _torch.npu  # type: ignore[attr-defined]

from torch_npu import _C, contrib, profiler  # noqa: E402, F401 (they need the device)
