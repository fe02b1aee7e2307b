"""`mhc_post`, with its gradient."""

from typing import Any

from torch import Tensor

from uncann.mhc import reference
from uncann.mhc.shapes import check_like, check_post, like, per_token
from uncann.runtime.definition import Definition, Gradient, Spec, kernels_in
from uncann.runtime.operator import Operator
from uncann.runtime.splits import by_tokens

POST_TENSORS = "Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post"


def _plan(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> list[Spec]:
    check_post(x, h_res, h_out, h_post)
    return [like(x)]


def _plan_backward(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, grad: Tensor) -> list[Spec]:
    check_post(x, h_res, h_out, h_post)
    check_like("grad", grad, like(x), x)
    return [like(x), per_token(x, x.shape[-2], x.shape[-2]), like(h_out), like(h_post)]


backward_raw = Operator(
    Definition(
        name="mhc_post_backward",
        tensors=f"{POST_TENSORS}, Tensor grad",
        options="",
        outputs=["out.grad_x", "out.grad_h_res", "out.grad_h_out", "out.grad_h_post"],
        plan=_plan_backward,
        reference=reference.post_backward,
        kernels=kernels_in("uncann.mhc", "post:mhc_post_backward"),
    )
)


def post_gradients(
    x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, grad: Tensor
) -> dict[str, Tensor | None]:
    """The gradients of x, h_res, h_out and h_post, by those names and in that order."""
    grad_x, grad_h_res, grad_h_out, grad_h_post = backward_raw.differentiable((x, h_res, h_out, h_post, grad), ())
    return {"x": grad_x, "h_res": None if h_res is None else grad_h_res, "h_out": grad_h_out, "h_post": grad_h_post}


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, h_res, h_out, h_post = ctx.saved_tensors
    return tuple(post_gradients(x, h_res, h_out, h_post, grad).values())


post_raw = Operator(
    Definition(
        name="mhc_post",
        tensors=POST_TENSORS,
        options="",
        outputs=["out"],
        plan=_plan,
        reference=reference.post,
        kernels=kernels_in("uncann.mhc", "post:mhc_post"),
        in_place={"out": ("x",)},
        gradient=Gradient(("x", "h_res", "h_out", "h_post"), _save, _gradient),
        splits=by_tokens(2),
    )
)


def mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Mix the streams, and add a sublayer's output to each. In float32, from left to right, and rounded once:

        out[j] = h_post[j] * h_out + sum_i h_res[i, j] * x[i]

    That is `h_res` *transposed* times `x`. Every argument has a gradient.

    Args:
        x: `[..., n, D]`, bfloat16, float16 or float32, with 1 to 8 streams.
        h_res: Float32 `[..., n, n]`. With None the streams do not mix: `out[j] = h_post[j] * h_out + x[j]`.
        h_out: `[..., D]`, of any of the three dtypes.
        h_post: Float32 `[..., n]`.
        out: A tensor like `x`, to fill and return. It may be exactly `x`.
    """
    return post_raw((x, h_res, h_out, h_post), (), None if out is None else (out,))[0]
