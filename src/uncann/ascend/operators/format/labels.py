"""`get_npu_format`, and the label on a storage that it reads. `device/storages.py` copies and saves that label."""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import Sample, Torch, VendorOperator, normal, vendor


class Format(enum.IntEnum):
    """`torch_npu.Format`."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


def label(tensor: Tensor, acl_format: Format) -> Tensor:
    """Label the storage of a host tensor with a format."""
    storage: Any = tensor.untyped_storage()
    storage._acl_format = acl_format.name
    return tensor


def format_of(tensor: Tensor, rank: int | None = None) -> Format:
    """The format of a host tensor. Without a label, its format follows the rank for which its storage was made."""
    fresh = {4: Format.NCHW, 5: Format.NCDHW}.get(tensor.ndim if rank is None else rank, Format.ND)
    return Format.__members__.get(getattr(tensor.untyped_storage(), "_acl_format", ""), fresh)


def define_on_labels(library: torch.library.Library, schema: str, kernel: Callable[..., Any]) -> None:
    """Register an operator that touches no element, so that a freed storage, overlap and autograd do not concern it."""
    name = schema.partition("(")[0]
    library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    for key in ("CPU", "CUDA"):
        library.impl(name, kernel, key)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"npu::{name}", kernel, lib=library)


_SCHEMA = "get_npu_format(Tensor self) -> int"


def _register(library: torch.library.Library) -> None:
    def of_any_view(tensor: Tensor) -> int:  # the host's view of an npu tensor would have no base
        return torch.ops.npu._storage_format(tensor, (tensor if tensor._base is None else tensor._base).ndim)

    define_on_labels(library, "_storage_format(Tensor self, int rank) -> int", lambda *args: format_of(*args).value)
    library.define(_SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
    library.impl("get_npu_format", of_any_view, "CompositeImplicitAutograd")


def get_npu_format(tensor: Tensor | None = None, **named: Tensor) -> Format:
    """The format of a tensor's storage. The operator's name for the argument, `self`, works too."""
    return Format(torch.ops.npu.get_npu_format(*(() if tensor is None else (tensor,)), **named))


NAMES = {"Format": Format, "get_npu_format": get_npu_format}
"""What `torch_npu` has beside, or in place of, the operators."""


@vendor(Torch(_SCHEMA, register=_register, x="self"))
class GetNpuFormat(VendorOperator):
    """The format of a tensor's storage: a `torch_npu.Format`, or from `torch.ops.npu` a plain int.

    A new tensor is NCHW if it has rank 4, NCDHW if it has rank 5, and otherwise ND. A view has the format of its base.
    Where PyTorch does not record the base, as after `detach` or under `inference_mode`, the view's own rank decides.

    ```python
    assert torch_npu.get_npu_format(torch.ones(2, 3, 4, 5).npu()) is torch_npu.Format.NCHW
    ```
    """

    sources = ("pytorch: torch_npu/npu/_format.py", "pytorch: torch_npu/csrc/framework/InferFormat.cpp")

    x: Tensor

    def compute(self, number: None) -> None:
        """Never called: the form has a kernel of its own."""

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(2, 3))
