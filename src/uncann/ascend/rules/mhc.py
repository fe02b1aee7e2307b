"""What each chip refuses of the mHC operators, in the vendor's order. Only shapes, dtypes and options are read.

Each rule returns the shapes and dtypes of the outputs, by role. Those of the operators that have an aclnn form also
check the outputs that are among the operands.
"""

import math
from collections.abc import Mapping, Sequence

import torch

from uncann.ascend.rules import HALVES, like
from uncann.ascend.rules.operands import Operands
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import Status
from uncann.mhc.shapes import MAX_ITERS, MAX_STREAMS, logit_count
from uncann.runtime.checks import either
from uncann.runtime.definition import Spec

FLOAT32 = (torch.float32,)
RANKS = (3, 4)
"""TND and BSND."""

FUSED_ITERS = 20
MAX_HIDDEN = 100_000
UNFUSED_STREAMS = (4, 6, 8)
SINKHORN_ITERS = range(1, 101)
SINKHORN_LANES = 8
"""The saved steps of `npu_mhc_sinkhorn` pad each row to this many floats."""

PARAMETERS = ("phi", "alpha", "bias")
SAVED = ("h_pre", "hc_before_norm", "inv_rms", "sum_out", "norm_out")
"""The outputs of pre + Sinkhorn that only its backward pass needs."""


def _floats(*shape: int) -> Spec:
    return Spec(shape, torch.float32)


def _check_specs(given: Operands, specs: Mapping[str, Spec], *roles: str) -> None:
    for role in roles:
        given.check_shape(role, specs[role].shape)


def _check_streams(given: Operands, counts: Sequence[int]) -> None:
    if (n := given["x"].shape[-2]) not in counts:
        raise given.refusal("x", f"must have {either(counts)} streams", n)


def _check_hidden(given: Operands, multiple: int, most: int | None = None) -> None:
    hidden = given["x"].shape[-1]
    if hidden % multiple or (most is not None and hidden > most):
        limit = "" if most is None else f", up to {most}"
        raise given.refusal("x", f"must have a hidden size that is a multiple of {multiple}{limit}", hidden)


def _fused_tensors(given: Operands, iters: int) -> dict[str, Spec]:
    """Every tensor of pre + Sinkhorn."""
    *leading, n, hidden = given["x"].shape
    return {
        "x": like(given["x"]),
        "phi": _floats(logit_count(n), n * hidden),
        "alpha": _floats(3),
        "bias": _floats(logit_count(n)),
        "pre_mix": _floats(*leading, n),
        "h_in": Spec((*leading, hidden), given["x"].dtype),
        "h_post": _floats(*leading, n),
        "h_res": _floats(*leading, n * n),
        "h_pre": _floats(*leading, n),
        "hc_before_norm": _floats(*leading, logit_count(n)),
        "inv_rms": _floats(*leading, 1),
        "sum_out": _floats(2 * iters, *leading, n),
        "norm_out": _floats(2 * iters, *leading, n, n),
    }


def _check_pre_mix(given: Operands, chip: str) -> None:
    if given["pre_mix"] is not None and chip != ASCEND_910B:
        raise given.refusal("pre_mix", f"must be None on the {chip}: only the {ASCEND_910B} takes it", "a tensor")


def plan_pre_sinkhorn(given: Operands, chip: str) -> dict[str, Spec]:
    """MhcPreSinkhorn and its V2. Outputs that are not written are left out."""
    saved = SAVED if given["need_backward"] else SAVED[: given["pre_mix"] is not None]
    given.require("x", *PARAMETERS)
    given.check_dtype(HALVES, "x", "h_in")
    given.check_dtype(FLOAT32, *PARAMETERS, "pre_mix", "h_post", "h_res", *saved)
    given.check_rank(RANKS, "x")
    given.check_option("hc_mult", (4,))
    _check_streams(given, (4,))
    given.check_option("num_iters", (FUSED_ITERS,))
    if chip == ASCEND_910B:
        _check_hidden(given, 128)
    _check_pre_mix(given, chip)
    specs = _fused_tensors(given, FUSED_ITERS)
    _check_specs(given, specs, "h_in", *PARAMETERS, "pre_mix", "h_post", "h_res", *saved)
    return {role: specs[role] for role in ("h_in", "h_post", "h_res", *saved)}


def plan_pre_sinkhorn_backward(given: Operands, chip: str) -> dict[str, Spec]:
    """MhcPreSinkhornBackward and its V2."""
    given.require("grad_h_in", "grad_h_post", "grad_h_res", "x", *PARAMETERS, *SAVED)
    mixed = given["pre_mix"] is not None or given["grad_h_pre"] is not None
    if mixed:
        given.require("pre_mix", "grad_h_pre")
    given.check_rank(RANKS, "x")
    *leading, n, _ = given["x"].shape
    given.check_rank((len(leading) + 2,), "sum_out")
    iters = given["sum_out"].shape[0] // 2
    specs = _fused_tensors(given, iters)
    sources = ("x", *PARAMETERS, *["pre_mix"] * mixed)
    outputs = {f"grad_{role}": specs[role] for role in sources}
    upstream = {f"grad_{role}": specs[role] for role in ("h_in", "h_post", "h_pre")}
    given.check_shape("grad_h_res", (*leading, n * n), (*leading, n, n))
    _check_specs(given, specs | upstream | outputs, *upstream, *sources, *SAVED, *outputs)
    given.check_dtype(HALVES, "x")
    given.check_dtype((given["x"].dtype,), "grad_h_in", "grad_x")
    given.check_dtype(FLOAT32, "grad_h_post", "grad_h_res", "grad_h_pre", *sources[1:], *SAVED, *list(outputs)[1:])
    _check_streams(given, (4,) if chip == ASCEND_910B else range(1, MAX_STREAMS + 1))
    _check_hidden(given, 128, MAX_HIDDEN)
    _check_pre_mix(given, chip)
    if iters != FUSED_ITERS:
        raise given.refusal("sum_out", f"must hold {FUSED_ITERS} iterations", iters, Status.ACLNN_ERR_INNER_NULLPTR)
    return outputs


def require_post(given: Operands, chip: str) -> None:
    given.require("x", "h_out", "h_post")
    if chip == ASCEND_910B:
        given.require("h_res", why=f" on the {chip}")


def _check_post_tensors(given: Operands, ranks: Sequence[int]) -> dict[str, Spec]:
    """The dtypes and shapes of post and of its backward pass. Returns those of the gradients."""
    given.check_dtype(HALVES, "x")
    given.check_dtype(FLOAT32, "h_post", "h_res", "grad_h_post", "grad_h_res")
    given.check_dtype((given["x"].dtype,), "h_out", "out", "grad_y", "grad_x", "grad_h_out")
    given.check_rank(ranks, "x")
    given.check_same_shape("x", "out", "grad_y")
    *leading, n, hidden = given["x"].shape
    specs = {
        "x": like(given["x"]),
        "h_res": _floats(*leading, n, n),
        "h_out": Spec((*leading, hidden), given["x"].dtype),
        "h_post": _floats(*leading, n),
    }
    gradients = {f"grad_{role}": spec for role, spec in specs.items()}
    _check_specs(given, specs | gradients, *specs, *gradients)
    return gradients


def _check_post_limits(given: Operands, chip: str, streams_on_950: Sequence[int]) -> None:
    _check_streams(given, (4,) if chip == ASCEND_910B else streams_on_950)
    if chip == ASCEND_910B:
        _check_hidden(given, 128, MAX_HIDDEN)


def plan_post(given: Operands, chip: str, ranks: Sequence[int] = RANKS) -> dict[str, Spec]:
    """MhcPost. No limits are established for the 950, so it has those of our kernels."""
    require_post(given, chip)
    _check_post_tensors(given, ranks)
    if 0 not in given["x"].shape:
        _check_post_limits(given, chip, range(1, MAX_STREAMS + 1))
    return {"out": like(given["x"])}


def plan_post_backward(given: Operands, chip: str) -> dict[str, Spec]:
    """MhcPostBackward."""
    given.require("grad_y")
    require_post(given, chip)
    given.check_not_empty("grad_y", "x", "h_res", "h_out", "h_post")
    gradients = _check_post_tensors(given, RANKS)
    _check_post_limits(given, chip, UNFUSED_STREAMS)
    return gradients


def plan_vllm_pre(given: Operands) -> dict[str, Spec]:
    """vllm-ascend's own pre + Sinkhorn."""
    given.require("x", *PARAMETERS)
    given.check_dtype((torch.bfloat16,), "x")
    given.check_dtype(FLOAT32, *PARAMETERS)
    given.check_rank(RANKS, "x")
    given.check_option("hc_mult", (4,))
    _check_streams(given, (4,))
    given.check_option("num_iters", range(1, MAX_ITERS + 1))
    *leading, n, hidden = given["x"].shape
    if hidden not in (4096, 7168):
        raise given.refusal("x", "must have a hidden size of 4096 or 7168", hidden)
    specs = _fused_tensors(given, given["num_iters"])
    _check_specs(given, specs, *PARAMETERS)
    return {"h_in": specs["h_in"], "h_post": specs["h_post"], "h_res": _floats(*leading, n, n)}


def _check_unfused_pre(given: Operands, *, residual: bool) -> dict[str, Spec]:
    """What `npu_mhc_pre` and its backward pass share. Returns the former's outputs."""
    given.check_dtype(HALVES, "x")
    given.check_dtype(FLOAT32, *PARAMETERS, "gamma")
    _check_streams(given, UNFUSED_STREAMS)
    _check_hidden(given, 16, 16384)
    *leading, n, hidden = given["x"].shape
    logits = logit_count(n) if residual else 2 * n
    given.check_shapes(phi=(logits, n * hidden), bias=(logits,), gamma=(n, hidden))
    return {
        "h_in": Spec((*leading, hidden), given["x"].dtype),
        "h_post": _floats(*leading, n),
        "h_res": _floats(*leading, n, n) if residual else _floats(1),
        "inv_rms": _floats(*leading),
        "h_mix": _floats(*leading, logits),
        "h_pre": _floats(*leading, n),
    }


def plan_pre(given: Operands) -> dict[str, Spec]:
    """`npu_mhc_pre`."""
    given.require("x", *PARAMETERS)
    given.check_not_empty("x", "phi", "bias")
    given.check_shape("alpha", (3,), (2,))
    given.check_rank(RANKS, "x")
    given.check_option("out_flag", (0, 1))
    given.check_option("inner_precise", (0, 1))
    return _check_unfused_pre(given, residual=given["alpha"].shape[0] == 3)


def plan_pre_backward(given: Operands) -> dict[str, Spec]:
    """`npu_mhc_pre_backward`."""
    inputs, upstream = ("x", "phi", "alpha"), ("grad_h_in", "grad_h_post", "grad_h_res")
    saved = ("inv_rms", "h_mix", "h_pre", "h_post")
    given.require(*inputs, *upstream)
    given.require(*saved, why=", which npu_mhc_pre returns with out_flag=1")
    given.check_not_empty(*inputs, *upstream, *saved, "gamma", "grad_x_post")
    given.check_shape("alpha", (3,))
    given.check_rank(RANKS, "x")
    specs = _check_unfused_pre(given, residual=True)
    given.check_dtype((given["x"].dtype,), "grad_h_in", "grad_x_post")
    given.check_dtype(FLOAT32, *upstream[1:], *saved)
    _check_specs(given, specs | {f"grad_{role}": spec for role, spec in specs.items()}, *upstream, *saved)
    given.check_same_shape("x", "grad_x_post")
    gradients = {f"grad_{role}": like(given[role]) for role in inputs}
    return gradients | {"grad_bias": _floats(given["phi"].shape[0]), "grad_gamma": _floats(*given["x"].shape[-2:])}


def _check_matrices(given: Operands) -> None:
    given.require("x")
    given.check_rank(RANKS, "x")
    if given["x"].shape[-2] != given["x"].shape[-1]:
        raise given.refusal("x", "must hold square matrices", f"shape {list(given['x'].shape)}")
    _check_streams(given, UNFUSED_STREAMS)


def _sinkhorn_steps(given: Operands, iters: int) -> dict[str, Spec]:
    *leading, n, _ = given["x"].shape
    sums = 2 * iters * math.prod(leading) * SINKHORN_LANES
    return {"norm": _floats(sums * n), "sum": _floats(sums)}


def plan_sinkhorn(given: Operands) -> dict[str, Spec]:
    """`npu_mhc_sinkhorn`."""
    _check_matrices(given)
    given.check_option("num_iters", SINKHORN_ITERS)
    given.check_dtype(FLOAT32, "x")
    given.check_not_empty("x")
    return {"y": like(given["x"])} | _sinkhorn_steps(given, given["num_iters"])


def plan_sinkhorn_backward(given: Operands) -> dict[str, Spec]:
    """`npu_mhc_sinkhorn_backward`, whose `grad_y` has the role "x"."""
    given.require("norm", "sum", why=", which npu_mhc_sinkhorn returns with out_flag=1")
    _check_matrices(given)
    given.check_dtype(FLOAT32, "x", "norm", "sum")
    given.check_not_empty("x", "norm", "sum")
    given.check_rank((1,), "norm", "sum")
    size, each = given["sum"].shape[0], _sinkhorn_steps(given, 1)["sum"].shape[0]
    if size % each or size > SINKHORN_ITERS[-1] * each:
        raise given.refusal("sum", f"must hold {each} floats for each of 1 to {SINKHORN_ITERS[-1]} iterations", size)
    given.check_shape("norm", (size * given["x"].shape[-1],))
    return {"grad_x": like(given["x"])}
