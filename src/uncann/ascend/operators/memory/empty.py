"""`empty_with_format` and `empty_with_swapped_memory`. They take no tensor, so each has a kernel of its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uncann.ascend import findings, settings
from uncann.ascend.aclnn import tiles
from uncann.ascend.contract import Sample, Torch, VendorOperator, vendor
from uncann.ascend.device import memory, private, rules, state
from uncann.ascend.operators.format.labels import Format, label
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime import hooks
from uncann.runtime.checks import either

_SOURCES = (
    "pytorch: torch_npu/csrc/aten/npu_native_functions.yaml",
    "pytorch: torch_npu/csrc/aten/common/TensorFactories.cpp",
)
_FORMATS = [member for member in Format if member != Format.UNDEFINED]

_WITH_FORMAT = (
    "empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
    "bool? pin_memory=None, int acl_format=2, int? base_addr_aligned_kb=None) -> Tensor"
)
_SWAPPED = "empty_with_swapped_memory(int[] size, *, ScalarType? dtype=None, Device? device=None) -> Tensor"


def _format_for(size: Sequence[int], asked: int) -> Format:
    if asked not in _FORMATS:
        known = either(f"{member.value} ({member})" for member in _FORMATS)
        raise Refusal(INVALID, f"acl_format must be {known}, got {asked}")
    if asked == Format.NCDHW:
        return {4: Format.NCHW, 5: Format.NCDHW}.get(len(size), Format.ND)
    is_scalar = not size or (asked in tiles.TILE_WIDTHS and list(size) == [1])
    is_unfit = (asked == Format.FRACTAL_NZ and len(size) < 2) or (asked == Format.NCHW and len(size) != 4)
    return Format.ND if is_scalar or is_unfit else Format(asked)


def _report_the_cpu(name: str, device: torch.device | None) -> None:
    if (device is None or device.type == "cpu") and hooks.run_on_host:
        findings.found(rules.CPU_TENSORS, f"{name} was given the device {device}")


def _aligned(layout: Tensor, device: torch.device, alignment: int) -> Tensor:
    """A tensor like `layout`, whose storage starts at a multiple of `alignment` bytes."""
    on_npu = device.type == "npu"
    whole = torch.empty(layout.nbytes + alignment, dtype=torch.uint8, device="cpu" if on_npu else device)
    start = -whole.data_ptr() % alignment
    storage = whole.untyped_storage()[start : start + layout.nbytes]
    if on_npu:
        storage = memory.label(storage, state.device_of(device))
    return torch.empty(0, dtype=layout.dtype, device=storage.device).set_(storage, 0, layout.shape, layout.stride())


def _plain(
    size: list[int], *, acl_format: int = Format.ND, base_addr_aligned_kb: int | None = None, **options: Any
) -> Tensor:
    _format_for(size, acl_format)
    if base_addr_aligned_kb is not None and base_addr_aligned_kb < 0:
        raise Refusal(INVALID, f"base_addr_aligned_kb must be 0 or more, got {base_addr_aligned_kb}")
    return torch.empty(size, **options)


def _with_format(size: list[int], **options: Any) -> Tensor:
    _report_the_cpu("empty_with_format", options.get("device"))
    tensor = _plain(size, **options)
    if (kilobytes := options.get("base_addr_aligned_kb")) and tensor.data_ptr() % (1024 * kilobytes):
        layout, device = torch.empty_like(tensor, device="meta"), tensor.device
        del tensor
        tensor = _aligned(layout, device, 1024 * kilobytes)
    host = memory.host_view(tensor) if tensor.device.type == "npu" else tensor
    label(host, _format_for(size, options.get("acl_format", Format.ND)))
    return tensor


def _unswapped(size: list[int], *, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device or ("npu" if hooks.run_on_host else settings.backing()))


def _swapped(size: list[int], *, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
    device = _unswapped([0], device=device).device
    _report_the_cpu("empty_with_swapped_memory", device)
    if device.type != "npu" or not math.prod(size):
        return _unswapped(size, dtype=dtype, device=device)
    host = torch.empty(size, dtype=dtype, device="cpu")
    return private.tensor_on(memory.label_swapped(host.untyped_storage(), device), device.index, host)


def _register(
    schema: str, real: Callable[..., Tensor], fake: Callable[..., Tensor], library: torch.library.Library
) -> None:
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"npu::{name}", fake, lib=library)
    private.hide_code_from_dynamo(real.__code__)


@vendor(Torch(_WITH_FORMAT, register=partial(_register, _WITH_FORMAT, _with_format, _plain)))
class EmptyWithFormat(VendorOperator):
    """As `torch.empty`, in the [storage format](format.md) `acl_format`. `device` must be an npu.

    A format that does not fit the rank gives way to ND: NCHW unless the rank is 4, FRACTAL_NZ below rank 2, and any
    format for a scalar. NCDHW is kept for rank 5, and is NCHW for rank 4. The format is a label, so the storage has
    none of the chip's padding. With `base_addr_aligned_kb`, the address is a multiple of that many KiB, and the storage
    may refuse to grow.

    ```python
    cache = torch_npu.empty_with_format((4, 32, 16), dtype=torch.float16, device="npu", acl_format=29)
    assert torch_npu.get_npu_format(cache) is torch_npu.Format.FRACTAL_NZ
    ```
    """

    sources = (*_SOURCES, "pytorch: torch_npu/csrc/framework/InferFormat.cpp")

    size: list[int]
    dtype: torch.dtype | None
    layout: torch.layout | None
    device: torch.device | None
    pin_memory: bool | None
    acl_format: int
    base_addr_aligned_kb: int | None

    def compute(self, y: Tensor) -> None:
        """Never called: the form has a kernel of its own."""

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(size=[2, 3])


@vendor(Torch(_SWAPPED, register=partial(_register, _SWAPPED, _swapped, _unswapped)))
class EmptyWithSwappedMemory(VendorOperator):
    """As `torch.empty`: a tensor of the npu `device`, by default the current one, whose memory is the host's.

    So `torch.npu.memory_allocated` does not count it, and nor does the device's capacity. It cannot grow. The vendor's
    page promises only `fill_`, `zero_`, `mul_`, `npu_apply_adam_w` and the two HANS operators on it, and here every
    operator takes it. Where "npu" names a GPU, it is an ordinary tensor of that GPU.

    ```python
    before = torch.npu.memory_allocated()
    moment = torch_npu.empty_with_swapped_memory([256], dtype=torch.float32).zero_()
    assert moment.is_npu and torch.npu.memory_allocated() <= before
    ```
    """

    sources = _SOURCES

    size: list[int]
    dtype: torch.dtype | None
    device: torch.device | None

    def compute(self, y: Tensor) -> None:
        """Never called: the form has a kernel of its own."""

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(size=[2, 3])
