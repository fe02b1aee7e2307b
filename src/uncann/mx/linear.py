"""`mx_linear`, and the product with the weight the other way round, which is its gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from uncann.mx import reference
from uncann.mx.rotate import check_rotation, mx_rotate, rotate_raw
from uncann.mx.splits import of_linear
from uncann.mx.tensor import MXTensor, check_parts, unwrap
from uncann.runtime.checks import FLOATS, check_choice, check_tensor
from uncann.runtime.definition import Definition, Gradient, Spec, kernels_in
from uncann.runtime.operator import Operator


def _check_weight(codes: Tensor, scales: Tensor, fmt: Any, axis: Any, device: torch.device) -> torch.Size:
    shape = check_parts(codes, scales, fmt, axis, raw=True, prefix="weight.", device=device)
    if len(shape) != 2:
        raise ValueError(f"weight must have two dimensions, got shape {tuple(shape)}")
    return shape


def _plan(
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    x_fmt: str | None,
    fmt: str,
    dtype: torch.dtype,
    rotate: bool,
) -> list[Spec]:
    is_float = x_fmt is None and x_scales is None
    check_tensor("x", x, FLOATS if is_float else (torch.uint8,))
    shape = x.shape if is_float else check_parts(x, x_scales, x_fmt, -1, raw=True, prefix="x.")
    rows, width = _check_weight(codes, scales, fmt, -1, x.device)
    if shape[-1] != width:
        raise ValueError(f"x must have a last dimension of {width}, like weight, got shape {tuple(shape)}")
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (rows,), x.device)
    check_choice("dtype", dtype, FLOATS)
    check_rotation("x", shape, rotate)
    if rotate and not is_float:
        raise ValueError("rotate=True needs a float x, got a quantised one: give it to the call that quantises x")
    return [Spec((*shape[:-1], rows), dtype)]


def _plan_matmul(x: Tensor, codes: Tensor, scales: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> list[Spec]:
    check_tensor("x", x, FLOATS)
    rows, width = _check_weight(codes, scales, fmt, axis, x.device)
    if x.shape[-1] != rows:
        raise ValueError(f"x must have a last dimension of {rows}, the rows of weight, got shape {tuple(x.shape)}")
    check_choice("dtype", dtype, FLOATS)
    return [Spec((*x.shape[:-1], width), dtype)]


mx_matmul = Operator(
    Definition(
        name="mx_matmul",
        tensors="Tensor x, Tensor codes, Tensor scales",
        options="str fmt, int axis, ScalarType dtype",
        outputs=["out"],
        plan=_plan_matmul,
        reference=reference.mx_matmul,
        kernels={"cpu": "uncann.mx.cpu.linear:mx_matmul", "triton": "uncann.mx.linear_slabs:mx_matmul"},
    )
)
"""`x @ weight`, whose blocks may run along either axis."""


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _x_scales, codes, scales, bias, _x_fmt, ctx.fmt, _dtype, ctx.rotate = inputs
    ctx.save_for_backward(codes, scales)
    ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    definition, grad_x, grad_bias = linear_raw.definition, None, None
    if definition.needs_gradient(ctx, "x"):
        (grad_x,) = mx_matmul.differentiable((grad, *ctx.saved_tensors), (ctx.fmt, -1, ctx.x_dtype))
        if ctx.rotate:
            (grad_x,) = rotate_raw.differentiable((grad_x,), ())
    if definition.needs_gradient(ctx, "bias"):
        # PyTorch's order of summation follows the strides.
        rows = grad.contiguous().view(math.prod(grad.shape[:-1]), grad.shape[-1])
        grad_bias = rows.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return definition.gradients(x=grad_x, bias=grad_bias)


def _partial_sum(
    is_first: bool,
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    x_fmt: str | None,
    fmt: str,
    dtype: torch.dtype,
    rotate: bool,
) -> Tensor:
    """The product over this process's columns. Only the first process adds the bias.

    The others add zeros that depend on it, since every process must join in summing its gradient.
    """
    if bias is not None:
        bias = bias.masked_fill(bias.new_full((), not is_first, dtype=torch.bool), 0)
    return linear_raw((x, x_scales, codes, scales, bias), (x_fmt, fmt, torch.float32, rotate))[0]


linear_raw: Operator = Operator(
    Definition(
        name="mx_linear",
        tensors="Tensor x, Tensor? x_scales, Tensor codes, Tensor scales, Tensor? bias",
        options="str? x_fmt, str fmt, ScalarType dtype",
        flags=["rotate"],
        outputs=["out"],
        plan=_plan,
        reference=reference.mx_linear,
        kernels=kernels_in("uncann.mx", "linear:mx_linear"),
        gradient=Gradient(("x", "bias"), _save, _gradient),
        splits=lambda x, x_scales, codes, scales, bias, x_fmt, fmt, dtype, rotate: of_linear(x, codes, fmt),
        partial_sum=_partial_sum,
    )
)
"""The operator on uint8 codes. With `x_scales` and `x_fmt`, x is codes too."""


def mx_linear(
    x: Tensor | MXTensor,
    weight: MXTensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    rotate: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`, straight from the packed weight.

    Products are summed in float32, and the result is rounded once. A block whose scale is 255 makes every sum that it
    is part of NaN. A float `x` and `bias` get gradients, and nothing but the weight is kept for them.

    Args:
        x: `[..., in]`: floats, or an `MXTensor` of any format.
        weight: `[out, in]`, quantised along `in`.
        bias: `[out]`, of any float dtype.
        dtype: The result's dtype. The default is that of `x`, or bfloat16 for an `MXTensor`.
        rotate: Multiply `mx_rotate(x)`, for a weight that was quantised with `rotate=True`. `x` must be floats: an
            `MXTensor` is rotated by the call that quantises it.
    """
    packed = unwrap("weight", weight, getattr(weight, "fmt", ""))
    if isinstance(x, MXTensor):
        options = (x.fmt, weight.fmt, torch.bfloat16 if dtype is None else dtype, rotate)
        return linear_raw((*unwrap("x", x, x.fmt), *packed, bias), options)[0]
    dtype = getattr(x, "dtype", None) if dtype is None else dtype
    if rotate is True and hasattr(x, "device_mesh"):  # a shared x is widened, and would be rounded to another dtype
        x, rotate = mx_rotate(x), False
    return linear_raw((x, None, *packed, bias), (None, weight.fmt, dtype, rotate))[0]
