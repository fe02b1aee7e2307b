"""`mx_rotate`, and the checks and the launcher that the operators with `rotate=` share."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from uncann.mx import reference
from uncann.mx.formats import BLOCK
from uncann.mx.splits import between_blocks
from uncann.runtime.checks import FLOATS, check_choice, check_tensor
from uncann.runtime.definition import Definition, Gradient, Run, Spec, kernels_in
from uncann.runtime.operator import Operator
from uncann.runtime.staging import allocator


def check_rotation(name: str, shape: Sequence[int], rotate: Any, axis: int = -1) -> None:
    """Check the option `rotate` for the tensor `name`. A short block has no rotation."""
    check_choice("rotate", rotate, (True, False))
    if rotate and shape[axis] % BLOCK:
        raise ValueError(
            f"{name} must have a multiple of {BLOCK} values along axis {axis} to be rotated, got shape {tuple(shape)}"
        )


def _plan(x: Tensor) -> list[Spec]:
    check_tensor("x", x, FLOATS)
    check_rotation("x", x.shape, True)
    return [Spec(x.shape, x.dtype)]


rotate_raw: Operator = Operator(
    Definition(
        name="mx_rotate",
        tensors="Tensor x",
        options="",
        outputs=["out"],
        plan=_plan,
        reference=reference.mx_rotate,
        kernels=kernels_in("uncann.mx", "rotate:mx_rotate"),
        in_place={"out": ("x",)},
        # The matrix is symmetric, so the gradient is rotated in the same way.
        gradient=Gradient(
            ("x",), lambda ctx, inputs, output: None, lambda ctx, grad: tuple(rotate_raw.differentiable((grad,), ()))
        ),
        splits=lambda x: between_blocks(x.shape, "e4m3"),
    )
)


def on_rotated(rotate: Callable[..., Run], prepare: Callable[[Tensor], Run], x: Tensor, axis: int = -1) -> Run:
    """`prepare(x)`, whose kernel gets a rotated copy of x. `rotate` is the backend's launcher of `mx_rotate`."""
    allocate, is_last = allocator(x.shape, x.dtype, x.device), axis % x.ndim == x.ndim - 1

    def by_rows(*tensors: Tensor) -> Sequence[Tensor]:
        return tensors if is_last else [tensor.movedim(axis, -1) for tensor in tensors]

    copy = allocate()
    first, second = rotate(*by_rows(x, copy)), prepare(copy)

    def run(x: Tensor, *others: Tensor) -> None:
        rotated = allocate()
        first(*by_rows(x, rotated))
        second(rotated, *others)

    return run


def mx_rotate(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiply each block of 32 along the last dimension by Sylvester's Hadamard matrix over sqrt(32).

    The rotation is its own inverse, and leaves the product of two rotated operands as it was. It is what `rotate=True`
    does inside the other operators, bit for bit, so it also takes their dequantised results back.

    It is computed in float32 and rounded once to the dtype of `x`. A NaN or an Inf leaves no finite value in its block.

    Args:
        x: bfloat16, float16 or float32, with a last dimension that is a multiple of 32. It gets a gradient.
        out: A tensor like `x`, to refill and return. It may be exactly `x`.
    """
    return rotate_raw((x,), (), None if out is None else (out,))[0]
