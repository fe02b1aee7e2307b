"""The npu device, in one of two forms. A process has only one.

Backed by the CPU, it is a device of its own, PyTorch's PrivateUse1, whose tensors point at host memory. Backed by CUDA,
"npu" is another name for "cuda": a second accelerator would break CUDA's backward pass, and slow every call.
"""

import warnings
from typing import Any

from uncann.ascend import settings


def create() -> Any:
    """Create the device, and return `torch.npu`. A ValueError leaves PyTorch as it was."""
    from uncann.ascend.device import alias, distributed, dynamo, module, native, private

    settings.chip(), settings.memory()
    count, backing = settings.devices(), settings.backing()
    obstacle = None
    if backing == "cuda":
        if (found := torch.cuda.device_count()) < count:
            raise ValueError(f"device 'cuda' needs a GPU for each npu device, {count}, but PyTorch sees {found}")
    elif obstacle := private.obstacle():
        warnings.warn(f'"npu" is only another name for "cpu" in this process, as {obstacle}', stacklevel=2)
    if backing == "cpu" and not obstacle:
        native.load()
    npu = module.build(backing, count)
    if backing == "cuda" or obstacle:
        alias.install(npu, backing)
    else:
        from uncann.ascend.device import emulation

        emulation.install(npu)
    distributed.install()
    dynamo.answer("is_npu", torch.device("npu").type)
    dynamo.trace_into(npu.amp.autocast)
    return npu


# Before any module here, for the reason that `uncann.runtime` gives, but after `create`, which this import may call.
import torch  # noqa: E402
