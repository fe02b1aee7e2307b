"""Pre and Sinkhorn as one operator, which `cann_ops_transformer` binds, and its backward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import (
    HALVES,
    C,
    Operands,
    Outputs,
    Placeholder,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.mhc import streams
from uncann.ascend.operators.mhc.streams import FLOAT32, PARAMETERS
from uncann.ascend.settings import ASCEND_910B, ASCEND_950, ONLY_950
from uncann.ascend.status import INVALID
from uncann.mhc.pre import mixed_raw, plain_raw, trace_raw
from uncann.mhc.pre_backward import backward_raw
from uncann.mhc.shapes import MAX_STREAMS, collapsed, logit_count, per_token

_ITERS = 20
_SAVED = ("h_pre", "hc_before_norm", "inv_rms", "sum_out", "norm_out")
"""The outputs that only the backward pass needs."""

_UNUSED = Placeholder((0,), torch.float32)


def _specs(x: Tensor, iters: int) -> dict[str, Spec]:
    """The spec of every tensor of the forward pass."""
    *leading, n, _ = x.shape
    return {
        "x": like(x),
        **streams.parameter_specs(x),
        **dict.fromkeys(("pre_mix", "h_post", "h_pre"), per_token(x, n)),
        "h_in": collapsed(x),
        "h_res": per_token(x, n * n),
        "hc_before_norm": per_token(x, logit_count(n)),
        "inv_rms": per_token(x, 1),
        "sum_out": streams.floats(2 * iters, *leading, n),
        "norm_out": streams.floats(2 * iters, *leading, n, n),
    }


_OPTIONS = "int64_t hcMult, int64_t numIters, double hcEps, double normEps, bool needBackward"
_OUTPUTS = "hin, hPost, hRes, hPre?, hcBeforeNorm?, invRms?, sumOut?, normOut?"  # the plan explains a null one


@vendor(
    Torch(
        "mhc_pre_sinkhorn(Tensor x, Tensor phi, Tensor alpha, Tensor bias, int hcMult, int numIters, float hcEps, "
        "float normEps, bool outFlag, Tensor? pre_mix=None, *, bool enable_hf32=True) "
        f"-> ({', '.join(['Tensor'] * 8)})",
        namespace="cann_ops_transformer",
        need_backward="outFlag",
    ),
    C(f"MhcPreSinkhorn(x, phi, alpha, bias, {_OPTIONS}, {_OUTPUTS})", lenient=True, h_in="hin"),
    C(
        f"MhcPreSinkhornV2(x, phi, alpha, bias, premix?, {_OPTIONS}, bool enableHf32, {_OUTPUTS})",
        headers=("aclnn_mhc_pre_sinkhorn_v2.h", "aclnn_mhc_pre_sinkhorn.h"),
        lenient=True,
        h_in="hin",
        pre_mix="premix",
    ),
)
class MhcPreSinkhorn(VendorOperator):
    """The eight results of [`uncann.mhc_pre_sinkhorn_trace`](../mhc.md), with `h_res` flat.

    | Result | Shape | When |
    |---|---|---|
    | `h_in`, `h_post`, `h_res` | `[L, D]`, `[L, n]`, `[L, n^2]` | Always |
    | `h_pre` | `[L, n]` | With `outFlag` or `pre_mix` |
    | `hc_before_norm`, `inv_rms` | `[L, M]`, `[L, 1]` | With `outFlag` |
    | `sum_out`, `norm_out` | `[40, L, n]`, `[40, L, n, n]` | With `outFlag` |

    The others are empty. In C, where the flag is `needBackward`, they are neither checked nor written, but must not be
    null. A backward pass needs `outFlag`.

    `n` and `hcMult` are 4, and `numIters` is 20. On the 910B, `D` is a multiple of 128. `pre_mix`, `[L, n]`,
    collapses the streams in place of `h_pre`, and has a backward pass only on the 910B. `enable_hf32` allows the chip
    to cut `phi` to 10 mantissa bits. uncann's projection is float32 either way, as the vendor's own reference is.

    Programs call it as `cann_ops_transformer.ops.mhc_pre_sinkhorn(x, phi, alpha, bias, hc_mult, num_iters, hc_eps=1e-6,
    norm_eps=1e-6, *, pre_mix=None)`, which sets `outFlag` if a gradient is needed. That function returns the first
    three results, and `h_pre` too if `pre_mix` is given and an input requires a gradient.

    ```python
    from cann_ops_transformer.ops import mhc_pre_sinkhorn

    x, phi = torch.randn(2, 4, 128).bfloat16().npu(), torch.randn(24, 512).npu() / 20
    h_in, h_post, h_res = mhc_pre_sinkhorn(x, phi, torch.ones(3).npu(), torch.zeros(24).npu(), 4, 20)
    assert h_res.shape == (2, 16)
    ```
    """

    sources = (
        "ops-transformer 54184719: mhc/mhc_pre_sinkhorn/op_host",
        "ops-transformer 54184719: mhc/mhc_pre_sinkhorn/docs",
        "ops-transformer 72795d0c: mhc/mhc_pre_sinkhorn/torch_extension/mhc_pre_sinkhorn.py",
    )

    x: Tensor
    phi: Tensor
    alpha: Tensor
    bias: Tensor
    hc_mult: int
    num_iters: int
    hc_eps: float
    norm_eps: float
    need_backward: bool
    pre_mix: Tensor | None = None
    enable_hf32: bool = True

    def plan(self, given: Operands) -> Outputs:
        why = " (the five backward-only outputs must be valid tensors even when unused; empty ones will do)"
        given.require(*_SAVED, why=why)
        saved = _SAVED if self.need_backward else _SAVED[: self.pre_mix is not None]
        given.check_dtype(HALVES, "x", "h_in")
        given.check_dtype(FLOAT32, *PARAMETERS, "pre_mix", "h_post", "h_res", *saved)
        given.check_rank(streams.RANKS, "x")
        given.check_option("hc_mult", (4,))
        streams.check_streams(given, (4,))
        given.check_option("num_iters", (_ITERS,))
        if self.chip == ASCEND_910B:
            streams.check_hidden(given, 128)
        specs = _specs(self.x, _ITERS)
        streams.check_shapes(given, specs, "h_in", *PARAMETERS, "pre_mix", "h_post", "h_res", *saved)
        self.square = (*self.x.shape[:-1], 4)
        return dict.fromkeys(_SAVED, _UNUSED) | {role: specs[role] for role in ("h_in", "h_post", "h_res", *saved)}

    @limit(
        "ops-transformer 54184719: mhc/mhc_pre_sinkhorn/op_host/op_tiling/mhc_pre_sinkhorn_tiling_arch35.cpp",
        chips=ONLY_950,
    )
    def hidden_size(self, given: Operands) -> None:
        """`D` must be a multiple of 128, up to 100000."""
        if 0 not in self.x.shape:
            streams.check_hidden(given, 128, streams.MAX_HIDDEN, status=streams.NOT_TILED)

    def compute(
        self,
        h_in: Tensor,
        h_post: Tensor,
        h_res: Tensor,
        h_pre: Tensor | None,
        hc_before_norm: Tensor | None,
        inv_rms: Tensor | None,
        sum_out: Tensor | None,
        norm_out: Tensor | None,
    ) -> None:
        inputs, options = (self.x, self.phi, self.alpha, self.bias), (_ITERS, self.hc_eps, self.norm_eps)
        out = (h_in, h_post, h_res.view(self.square))
        if self.need_backward:
            trace_raw.fill((*inputs, self.pre_mix), options, (*out, h_pre, hc_before_norm, inv_rms, sum_out, norm_out))
        elif h_pre is None:
            plain_raw.fill(inputs, options, out)
        else:
            mixed_raw.fill((*inputs, self.pre_mix), options, (*out, h_pre))

    def has_gradient(self, output: str) -> bool:
        return output != "h_pre" or self.pre_mix is not None

    def gradient(
        self,
        grad_h_in: Tensor,
        grad_h_post: Tensor,
        grad_h_res: Tensor,
        grad_h_pre: Tensor | None,
        h_pre: Tensor,
        hc_before_norm: Tensor,
        inv_rms: Tensor,
        sum_out: Tensor,
        norm_out: Tensor,
    ) -> dict[str, Tensor]:
        if not self.need_backward:
            raise self.given.refusal("need_backward", "must be True for a backward pass", False)
        found = torch.ops.cann_ops_transformer.mhc_pre_sinkhorn_backward_v2(
            *(grad_h_in, grad_h_post, grad_h_res, self.x, self.phi, self.alpha, self.bias),
            *(h_pre, hc_before_norm, inv_rms, sum_out, norm_out),
            pre_mix=self.pre_mix,
            grad_pre=grad_h_pre,
            hc_eps=self.hc_eps,
            enable_hf32=self.enable_hf32,
        )
        return dict(zip(("x", *PARAMETERS, "pre_mix"), found, strict=True))

    @staticmethod
    def samples() -> Iterator[Sample]:
        options = {"hc_mult": 4, "num_iters": _ITERS, "hc_eps": 1e-3, "norm_eps": 0.1, "need_backward": True}
        common = streams.pre_sample(3) | options
        mixed = common | {"pre_mix": torch.rand(3, 4)}
        yield Sample(common)
        yield Sample(streams.pre_sample(2, 1) | options, need_backward=False, differentiable=False)
        yield Sample(mixed, chip=ASCEND_910B, enable_hf32=False)
        yield Sample(mixed, chip=ASCEND_950, need_backward=False, differentiable=False)
        yield Sample(streams.pre_sample(3, hidden=20) | options, exceeds="hidden_size")
        yield Sample(common, num_iters=10, refused=(INVALID, "num_iters"))


_INPUTS = "gradHin, gradHPost, gradHRes, x, phi, alpha, bias, hPre, hcBeforeNorm, invRms, sumOut, normOut"
_TENSORS = ", ".join(f"Tensor {name}" for name in _INPUTS.split(", "))
_GRADIENTS = "gradX, gradPhi, gradAlpha, gradBias"


@vendor(
    Torch(
        f"mhc_pre_sinkhorn_backward({_TENSORS}, float hcEps) -> (Tensor, Tensor, Tensor, Tensor)",
        namespace="cann_ops_transformer",
        returns=("grad_x", "grad_phi", "grad_alpha", "grad_bias"),
        grad_h_in="gradHin",
    ),
    Torch(
        f"mhc_pre_sinkhorn_backward_v2({_TENSORS}, *, Tensor? pre_mix=None, Tensor? grad_pre=None, float hc_eps=1e-6, "
        "bool enable_hf32=True) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        namespace="cann_ops_transformer",
        grad_h_in="gradHin",
        grad_h_pre="grad_pre",
    ),
    C(f"MhcPreSinkhornBackward({_INPUTS}, double hcEps, {_GRADIENTS})", lenient=True, grad_h_in="gradHin"),
    C(
        f"MhcPreSinkhornBackwardV2({_INPUTS}, preMix?, gradPre?, double hcEps, bool enableHf32, {_GRADIENTS}, "
        "gradPreMix?)",
        headers=("aclnn_mhc_pre_sinkhorn_backward.h", "aclnn_mhc_pre_sinkhorn_backward_v2.h"),
        lenient=True,
        grad_h_in="gradHin",
        grad_h_pre="gradPre",
    ),
)
class MhcPreSinkhornBackward(VendorOperator):
    """The gradients of `mhc_pre_sinkhorn` for `x`, `phi`, `alpha` and `bias`, and in V2 also for `pre_mix`.

    `gradHRes` may be flat or `[L, n, n]`. `pre_mix` and `grad_pre`, the gradient of `h_pre`, come together, and only on
    the 910B. Without them V2's fifth result is empty, and in C a float32 `gradPreMix` of `[L, n]` gets zeros.

    `n` is at most 8 on the 950, and 4 on the 910B. `D` is a multiple of 128, up to 100000. Any other number of
    iterations than 20 gets the status 561103. With no tokens, the parameters' gradients are zero.

    uncann checks `hPre`, `sumOut` and `normOut`, and then computes them again from `hcBeforeNorm` and `invRms`. Its
    products are float32, whatever `enable_hf32` allows.

    ```python
    operators, x = torch.ops.cann_ops_transformer, torch.randn(2, 4, 128).bfloat16().npu()
    inputs = x, torch.randn(24, 512).npu() / 20, torch.ones(3).npu(), torch.zeros(24).npu()
    results = operators.mhc_pre_sinkhorn(*inputs, 4, 20, 1e-6, 1e-6, True)
    grads = operators.mhc_pre_sinkhorn_backward(*map(torch.ones_like, results[:3]), *inputs, *results[3:], 1e-6)
    ```
    """

    sources = (
        "ops-transformer 72795d0c: mhc/mhc_pre_sinkhorn_backward/op_host/op_api",
        "ops-transformer 72795d0c: mhc/mhc_pre_sinkhorn_backward/torch_extension/mhc_pre_sinkhorn_backward.py",
    )

    grad_h_in: Tensor
    grad_h_post: Tensor
    grad_h_res: Tensor
    x: Tensor
    phi: Tensor
    alpha: Tensor
    bias: Tensor
    h_pre: Tensor
    hc_before_norm: Tensor
    inv_rms: Tensor
    sum_out: Tensor
    norm_out: Tensor
    hc_eps: float
    pre_mix: Tensor | None = None
    grad_h_pre: Tensor | None = None
    enable_hf32: bool = True

    def plan(self, given: Operands) -> Outputs:
        if mixed := self.pre_mix is not None or self.grad_h_pre is not None:
            given.require("pre_mix", "grad_h_pre", "grad_pre_mix")
        given.check_rank(streams.RANKS, "x")
        *leading, n, _ = self.x.shape
        given.check_rank((len(leading) + 2,), "sum_out")
        specs = _specs(self.x, iters := self.sum_out.shape[0] // 2)
        parameters = (*PARAMETERS, "pre_mix") if mixed else PARAMETERS
        inputs = ("x", *parameters)
        outputs = streams.gradient_specs(specs, *inputs)
        upstream = streams.gradient_specs(specs, "h_in", "h_post", "h_pre")
        given.check_shape("grad_h_res", (*leading, n * n), (*leading, n, n))
        streams.check_shapes(given, specs | upstream | outputs, *upstream, *inputs, *_SAVED, *outputs)
        given.check_dtype(HALVES, "x")
        given.check_dtype((self.x.dtype,), "grad_h_in", "grad_x")
        given.check_dtype(FLOAT32, "grad_h_post", "grad_h_res", "grad_h_pre", *parameters, *_SAVED)
        given.check_dtype(FLOAT32, *(f"grad_{role}" for role in parameters))
        streams.check_streams(given, (4,) if self.chip == ASCEND_910B else range(1, MAX_STREAMS + 1))
        if 0 not in leading:
            streams.check_hidden(given, 128, streams.MAX_HIDDEN)
        if mixed and self.chip != ASCEND_910B:
            expected = f"must be None on the {self.chip}: only the {ASCEND_910B} has its backward pass"
            raise given.refusal("pre_mix", expected, "a tensor")
        if iters != _ITERS:
            raise given.refusal("sum_out", f"must hold {_ITERS} iterations", iters, streams.NOT_TILED)
        spare = given["grad_pre_mix"]
        is_written = mixed or (spare is not None and like(spare) == specs["pre_mix"])
        return outputs | {"grad_pre_mix": specs["pre_mix"] if is_written else _UNUSED}

    def compute(
        self, grad_x: Tensor, grad_phi: Tensor, grad_alpha: Tensor, grad_bias: Tensor, grad_pre_mix: Tensor | None
    ) -> None:
        gates = self.grad_h_post.shape
        grad_mix = self.grad_h_post.new_empty(gates) if grad_pre_mix is None else grad_pre_mix
        inputs = (self.x, self.phi, self.alpha, self.bias, self.pre_mix, self.hc_before_norm, self.inv_rms)
        upstream = (self.grad_h_in, self.grad_h_post, self.grad_h_res.reshape(*gates, gates[-1]), self.grad_h_pre, None)
        out = (grad_x, grad_phi, grad_alpha, grad_bias, grad_mix)
        backward_raw.fill(inputs + upstream, (_ITERS, self.hc_eps, True), out)
        if self.pre_mix is None and grad_pre_mix is not None:
            grad_pre_mix.zero_()

    @staticmethod
    def samples() -> Iterator[Sample]:
        common: dict[str, Any] = streams.pre_sample(3) | {"hc_eps": 1e-3, "grad_h_in": normal(3, 128)}
        specs = _specs(common["x"], _ITERS)
        common |= {role: torch.rand(specs[role].shape) for role in _SAVED}
        common |= {"grad_h_post": torch.randn(3, 4), "grad_h_res": torch.randn(3, 16)}
        yield Sample(common)
        mixed = common | {"pre_mix": torch.rand(3, 4), "grad_h_pre": torch.randn(3, 4)}
        yield Sample(mixed, chip=ASCEND_910B)
        yield Sample(common, inv_rms=torch.rand(3), refused=(INVALID, "inv_rms"))
