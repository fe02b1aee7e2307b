"""`MXTensor`: codes and scales, and the operator that decodes them."""

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from uncann.mx import reference
from uncann.mx.formats import FORMATS, FormatName, logical_shape, scales_shape
from uncann.mx.indexing import check_join, split_index
from uncann.mx.splits import between_blocks
from uncann.runtime.checks import FLOATS, check_axis, check_choice, check_tensor
from uncann.runtime.definition import Definition, Spec
from uncann.runtime.operator import Operator


def check_parts(
    codes: Tensor,
    scales: Any,
    fmt: Any,
    axis: Any,
    *,
    raw: bool = False,
    prefix: str = "",
    device: torch.device | None = None,
) -> torch.Size:
    """Check that codes and scales fit together, and return the shape of the values.

    `raw` codes are uint8, and messages put `prefix` before the parts' names.
    """
    check_choice(f"{prefix}fmt", fmt, FORMATS)
    check_tensor(f"{prefix}codes", codes, (torch.uint8 if raw else FORMATS[fmt].dtype,), device=device)
    shape = logical_shape(codes.shape, fmt)
    expected = scales_shape(shape, check_axis("axis", axis, codes.ndim))
    check_tensor(f"{prefix}scales", scales, (torch.uint8,), expected, codes.device)
    return shape


def _plan_dequantize(codes: Tensor, scales: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> list[Spec]:
    shape = check_parts(codes, scales, fmt, axis, raw=True)
    check_choice("dtype", dtype, FLOATS)
    return [Spec(shape, dtype)]


dequantize_raw = Operator(
    Definition(
        name="mx_dequantize",
        tensors="Tensor codes, Tensor scales",
        options="str fmt, int axis, ScalarType dtype",
        outputs=["out"],
        plan=_plan_dequantize,
        reference=reference.mx_dequantize,
        kernels={"cpu": "uncann.mx.cpu.dequantize:mx_dequantize", "triton": "uncann.mx.gpu.quantize:mx_dequantize"},
        splits=lambda codes, scales, fmt, axis, _: between_blocks(logical_shape(codes.shape, fmt), fmt, axis),
    )
)


@dataclass(init=False, eq=False, repr=False)
class MXTensor:
    """A tensor in an MX format. Each run of 32 values along `axis` is `value(code) * 2^(scale - 127)`.

    Attributes:
        codes: float8, or uint8 with two FP4 codes a byte: the even element of the last dimension in the low nibble.
        scales: uint8, of the logical shape with `ceil(N / 32)` in place of `axis`. 255 marks a block that held a NaN
            or an Inf.
        fmt: "e4m3", "e5m2", "e2m1" or "e1m2".
        axis: The dimension that blocks run along.
    """

    # Saved files name the class by this path, so it must not follow the source's layout.
    __module__ = "uncann"

    codes: Tensor
    scales: Tensor
    fmt: FormatName
    axis: int

    def __init__(self, codes: Tensor, scales: Tensor, fmt: FormatName, *, axis: int = -1) -> None:
        check_parts(codes, scales, fmt, axis)
        self.codes, self.scales, self.fmt, self.axis = codes, scales, fmt, axis

    @property
    def shape(self) -> torch.Size:
        """The shape of the values. For FP4, its last dimension is twice that of `codes`."""
        return logical_shape(self.codes.shape, self.fmt)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def dequantize(self, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None) -> Tensor:
        """The values, as float32, bfloat16 or float16.

        In float32 they are exact, and a block of scale 255 is NaN. The 16-bit dtypes follow the Ascend 950's cast,
        which, except from FP4 to bfloat16, turns NaN into 0 and saturates; from FP8 it also turns -0 into 0.
        """
        parts = unwrap("self", self, self.fmt, self.axis)
        return dequantize_raw(parts, (self.fmt, self.axis, dtype), None if out is None else (out,))[0]

    def _layout(self) -> tuple[torch.Size, str, int]:
        """The shape, the format, and the axis counted from the front."""
        return self.shape, self.fmt, self.axis % self.codes.ndim

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "MXTensor":
        """An `MXTensor` of the same bytes on `device`."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(
                f"device must be a torch.device, a str or an int, got {device!r}; see dequantize for dtypes"
            )
        codes, scales = (
            part.to(device, non_blocking=non_blocking) for part in unwrap("self", self, self.fmt, self.axis)
        )
        return MXTensor(codes.view(self.codes.dtype), scales, self.fmt, axis=self.axis)

    def __getitem__(self, index: Any) -> "MXTensor":
        """A view, by ints and slices of the values. Along `axis`, a slice starts with a block, and has no step."""
        codes, scales, axis = split_index(index, self.shape, self.fmt, self.axis)
        return MXTensor(self.codes[codes], self.scales[scales], self.fmt, axis=axis)

    @staticmethod
    def cat(parts: "Sequence[MXTensor]", dim: int = 0) -> "MXTensor":
        """Join tensors of one format and axis. Along that axis, all but the last must end with a whole block."""
        if not isinstance(parts, Sequence) or not parts or not all(isinstance(part, MXTensor) for part in parts):
            raise TypeError(f"parts must be a list of one or more MXTensors, got {reprlib.repr(parts)}")
        first = parts[0]
        check_join([part._layout() for part in parts], check_axis("dim", dim, first.codes.ndim))
        if len(devices := {str(part.device) for part in parts}) > 1:
            raise ValueError(f"parts must be on one device, got {' and '.join(sorted(devices))}")
        codes = torch.cat([part.codes.view(torch.uint8) for part in parts], dim)
        return wrap(codes, torch.cat([part.scales for part in parts], dim), first.fmt, first.axis)

    def __repr__(self) -> str:
        return f"MXTensor(shape={tuple(self.shape)}, fmt={self.fmt!r}, axis={self.axis}, device='{self.device}')"

    def __setstate__(self, state: dict[str, Any]) -> None:
        MXTensor.__init__(self, **state)  # a file is checked like any other source


def _assemble(parts: Iterable[Tensor], context: Any) -> MXTensor:
    """An `MXTensor`, unchecked. Operators check what they are given, so a misfit still reaches no kernel."""
    result = object.__new__(MXTensor)
    result.codes, result.scales = parts
    result.fmt, result.axis = context
    return result


def wrap(codes: Tensor, scales: Tensor, fmt: FormatName, axis: int = -1) -> MXTensor:
    """The `MXTensor` of an operator's uint8 outputs."""
    dtype = FORMATS[fmt].dtype
    return _assemble((codes if dtype is torch.uint8 else codes.view(dtype), scales), (fmt, axis))


def unwrap(name: str, value: Any, fmt: str, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The uint8 codes and scales of the argument `name`, which must be an `MXTensor` of this format and axis."""
    if not isinstance(value, MXTensor):
        raise TypeError(f"{name} must be an MXTensor, got {type(value).__name__}")
    if value.fmt != fmt:
        raise ValueError(f"{name} must have the format that fmt asks for, {fmt!r}, got {value.fmt!r}")
    if value.axis != axis and (value.axis - check_axis("axis", axis, value.codes.ndim)) % value.codes.ndim:
        raise ValueError(f"{name} must be quantised along axis {axis}, got axis {value.axis}")
    codes = value.codes
    return codes if codes.dtype is torch.uint8 or codes.itemsize != 1 else codes.view(torch.uint8), value.scales


_pytree.register_pytree_node(
    MXTensor,
    lambda q: ([q.codes, q.scales], [q.fmt, q.axis]),
    _assemble,
    serialized_type_name="uncann.MXTensor",
    flatten_with_keys_fn=lambda q: (
        [(_pytree.GetAttrKey("codes"), q.codes), (_pytree.GetAttrKey("scales"), q.scales)],
        [q.fmt, q.axis],
    ),
)
torch.serialization.add_safe_globals([MXTensor])
