"""Pre + Sinkhorn, and the head.

Each form is an operator with just the outputs that its caller needs. Where a gradient is required, the public functions
call a `_training` form, which also gives the few floats a token that the backward pass starts from.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.mhc import reference
from uncann.mhc.pre_backward import pre_gradients
from uncann.mhc.shapes import check_like, check_options, check_parameters, collapsed, needs_gradient, per_token
from uncann.runtime.checks import check_fields
from uncann.runtime.definition import Definition, Gradient, Spec, kernels_in
from uncann.runtime.operator import Operator
from uncann.runtime.splits import by_tokens


class MHCPreResult(NamedTuple):
    h_in: Tensor
    h_post: Tensor
    h_res: Tensor


class MHCPreMixedResult(NamedTuple):
    h_in: Tensor
    h_post: Tensor
    h_res: Tensor
    h_pre: Tensor


class MHCPreTraceResult(NamedTuple):
    h_in: Tensor
    h_post: Tensor
    h_res: Tensor
    h_pre: Tensor
    hc_before_norm: Tensor
    inv_rms: Tensor
    sum_out: Tensor
    norm_out: Tensor


_STATISTICS = ("hc_before_norm", "inv_rms")


def _plan(
    *,
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None,
    iters: int,
    hc_eps: float,
    norm_eps: float,
    wanted: Sequence[str],
) -> list[Spec]:
    check_parameters(x, phi, alpha, bias, head="h_res" not in wanted)
    n = x.shape[-2]
    gates, matrix = per_token(x, n), per_token(x, n, n)
    check_like("pre_mix", pre_mix, gates, x, optional=True)
    check_options(iters, hc_eps=hc_eps, norm_eps=norm_eps)
    specs = {
        "h_in": collapsed(x),
        "h_post": gates,
        "h_res": matrix,
        "h_pre": gates,
        "hc_before_norm": per_token(x, phi.shape[0]),
        "inv_rms": per_token(x, 1),
        "sum_out": Spec((2 * iters, *gates.shape), torch.float32),
        "norm_out": Spec((2 * iters, *matrix.shape), torch.float32),
    }
    return [specs[name] for name in wanted]


def _define(name: str, outputs: Sequence[str], training: Operator | None = None) -> Operator:
    """Define the form of pre that has these outputs.

    If it lacks the statistics and is differentiated all the same, the form `training` finds them again.
    """
    head, mixed = "h_res" not in outputs, "h_pre" in outputs
    tensors = ("x", "phi", "alpha", "bias", "pre_mix") if mixed else ("x", "phi", "alpha", "bias")
    options = ("hc_eps", "norm_eps") if head else ("iters", "hc_eps", "norm_eps")
    arguments = (*tensors, *options)

    def named(args: Sequence[Any]) -> dict[str, Any]:
        """The form's arguments by name, and the defaults of those that it lacks."""
        return {"pre_mix": None, "iters": 1} | dict(zip(arguments, args, strict=True))

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        given = named(inputs)
        results = dict(zip(outputs, [output] if isinstance(output, Tensor) else output, strict=True))
        ctx.save_for_backward(*map((given | results).get, ("x", "phi", "alpha", "bias", "pre_mix", *_STATISTICS)))
        ctx.options = {name: given[name] for name in ("iters", "hc_eps", "norm_eps")}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(results[name] for name in outputs if name not in MHCPreMixedResult._fields))

    def gradient(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, phi, alpha, bias, pre_mix, m, r = ctx.saved_tensors
        if training:
            inputs = (x, phi, alpha, bias) if head else (x, phi, alpha, bias, pre_mix)
            *_, m, r = training(inputs, tuple(ctx.options[name] for name in options))
        upstream = dict(zip(outputs, grads, strict=True))
        gradients = pre_gradients(
            x=x,
            phi=phi,
            alpha=alpha,
            bias=bias,
            pre_mix=pre_mix,
            m=m,
            r=r,
            grad_h_in=upstream["h_in"],
            grad_h_post=upstream.get("h_post"),
            grad_h_res=upstream.get("h_res"),
            grad_h_pre=upstream.get("h_pre"),
            with_phi=ctx.needs_input_grad[arguments.index("phi")],
            **ctx.options,
        )
        return tuple(map(gradients.get, arguments))

    return Operator(
        Definition(
            name=name,
            tensors="Tensor x, Tensor phi, Tensor alpha, Tensor bias" + (", Tensor? pre_mix" if mixed else ""),
            options=("" if head else "int iters, ") + "float hc_eps, float norm_eps",
            outputs=["out"] if len(outputs) == 1 else [f"out.{output}" for output in outputs],
            plan=lambda *args: _plan(**named(args), wanted=outputs),
            reference=lambda *args: reference.pre(**named(args), wanted=outputs),
            kernels=kernels_in("uncann.mhc", f"pre:{name}"),
            gradient=Gradient(("x", "phi", "alpha", "bias", "pre_mix"), save, gradient),
            splits=by_tokens(2, "phi", "alpha", "bias", stacked=("out.sum_out", "out.norm_out")),
        )
    )


training_raw = _define("mhc_pre_sinkhorn_training", MHCPreMixedResult._fields + _STATISTICS)
plain_raw = _define("mhc_pre_sinkhorn", MHCPreResult._fields, training_raw)
mixed_raw = _define("mhc_pre_sinkhorn_mixed", MHCPreMixedResult._fields, training_raw)
trace_raw = _define("mhc_pre_sinkhorn_trace", MHCPreTraceResult._fields)
_head_training = _define("mhc_head_training", ("h_in", *_STATISTICS))
_head = _define("mhc_head", ("h_in",), _head_training)


def mhc_pre_sinkhorn(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out: MHCPreResult | None = None,
) -> MHCPreResult:
    """A sublayer's input, and the coefficients for `mhc_post` after it. In float32, with `v` a token's `n * D` values:

        z      = (phi @ v) / sqrt(mean(v^2) + norm_eps) * a + bias    a = alpha[0] n times, alpha[1] n times, alpha[2]
        h_pre  = sigmoid(z[:n]) + hc_eps
        h_in   = sum_i h_pre[i] * x[i]
        h_post = 2 * sigmoid(z[n:2n])
        h_res  = sinkhorn(z[2n:].view(n, n), iters=iters, eps=hc_eps)

    A token's results depend on nothing but that token. The backward pass keeps `n * n + 2 * n + 1` floats a token.

    Args:
        x: `[..., n, D]`, with 1 to 8 streams. It and each parameter may be bfloat16, float16 or float32.
        phi: `[n * n + 2 * n, n * D]`.
        alpha: `[3]`.
        bias: `[n * n + 2 * n]`.
        iters: From 1 to 10000.
        out: An earlier result, to refill and return.

    Returns:
        `h_in`, `[..., D]` in the dtype of `x`; `h_post`, float32 `[..., n]`; and `h_res`, float32 `[..., n, n]`.
    """
    tensors, options = (x, phi, alpha, bias), (iters, hc_eps, norm_eps)
    if out is not None:
        plain_raw(tensors, options, out := check_fields("out", out, MHCPreResult))
        return out
    if needs_gradient(*tensors):
        h_in, h_post, h_res, *_ = training_raw((*tensors, None), options)
        return MHCPreResult(h_in, h_post, h_res)
    return MHCPreResult(*plain_raw(tensors, options))


def mhc_pre_sinkhorn_mixed(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None,
    *,
    iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out: MHCPreMixedResult | None = None,
) -> MHCPreMixedResult:
    """`mhc_pre_sinkhorn` that also returns `h_pre`, and collapses the streams by `pre_mix` in its place.

    `pre_mix` is float32 `[..., n]`, usually the previous sublayer's `h_pre`, and has a gradient. None means `h_pre`.
    """
    tensors, options = (x, phi, alpha, bias, pre_mix), (iters, hc_eps, norm_eps)
    if out is not None:
        mixed_raw(tensors, options, out := check_fields("out", out, MHCPreMixedResult))
        return out
    h_in, h_post, h_res, h_pre, *_ = (training_raw if needs_gradient(*tensors) else mixed_raw)(tensors, options)
    return MHCPreMixedResult(h_in, h_post, h_res, h_pre)


def mhc_pre_sinkhorn_trace(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None = None,
    *,
    iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out: MHCPreTraceResult | None = None,
) -> MHCPreTraceResult:
    """`mhc_pre_sinkhorn_mixed`, with everything that the vendor's kernel writes for its backward pass.

    Returns:
        That function's four results, and then in float32 and without gradients: `hc_before_norm`, `[..., n * n + 2 *
        n]`, which is `phi @ v`; `inv_rms`, `[..., 1]`; `sum_out`, `[2 * iters, ..., n]`, each Sinkhorn step's sums plus
        `hc_eps`; and `norm_out`, `[2 * iters, ..., n, n]`, each step's matrix.
    """
    given = None if out is None else check_fields("out", out, MHCPreTraceResult)
    results = trace_raw((x, phi, alpha, bias, pre_mix), (iters, hc_eps, norm_eps), given)
    return given or MHCPreTraceResult(*results)


def mhc_head(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out: Tensor | None = None,
) -> Tensor:
    """Collapse the streams at the end of a model: the `h_in` of `mhc_pre_sinkhorn`, `[..., D]`, and nothing else.

    `phi` is `[n, n * D]`, `alpha` is `[1]` and `bias` is `[n]`.
    """
    tensors, options = (x, phi, alpha, bias), (hc_eps, norm_eps)
    if out is not None:
        return _head(tensors, options, (out,))[0]
    return (_head_training if needs_gradient(*tensors) else _head)(tensors, options)[0]
