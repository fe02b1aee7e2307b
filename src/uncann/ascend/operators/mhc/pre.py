"""Pre without Sinkhorn, which torch_npu binds, and its backward pass."""

import math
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
from uncann.ascend.operators.mhc import permutations, streams
from uncann.ascend.operators.mhc.streams import FLOAT32, PARAMETERS
from uncann.ascend.settings import ASCEND_910B, ONLY_950
from uncann.ascend.status import INVALID, NULL, Refusal
from uncann.mhc import vendor_modes
from uncann.mhc.shapes import collapsed, logit_count, per_token

_RESULTS, _SAVED = ("h_in", "h_post", "h_res"), ("inv_rms", "h_mix", "h_pre")
_BACKWARD_TILING = "ops-transformer 17f7a86c: mhc/mhc_pre_backward/op_host/op_tiling/arch35/mhc_pre_backward_tiling.cpp"


def _check_inputs(given: Operands, *, residual: bool) -> dict[str, Spec]:
    """Check what the two passes share. Returns the forward pass's outputs."""
    given.check_option("inner_precise", (0, 1))
    given.check_dtype(HALVES, "x")
    given.check_dtype(FLOAT32, *PARAMETERS, "gamma")
    n, hidden = (x := given["x"]).shape[-2:]
    matrix = [n, n]
    if given.chip == ASCEND_910B:
        streams.check_streams(given, (4,))
        streams.check_hidden(given, 128, streams.MAX_HIDDEN)
        if residual and given["phi"].shape == (2 * n + math.factorial(n), n * hidden):
            matrix = [math.factorial(n)]
    else:
        streams.check_streams(given, streams.EVEN_STREAMS)
        streams.check_hidden(given, 16, 16384)
    logits = 2 * n + (math.prod(matrix) if residual else 0)
    given.check_shapes(phi=(logits, n * hidden), bias=(logits,), gamma=(n, hidden))
    specs = [collapsed(x), per_token(x, n), per_token(x, *matrix), per_token(x), per_token(x, logits), per_token(x, n)]
    return dict(zip(_RESULTS + _SAVED, specs, strict=True))


def _flag_from_outputs(call: "MhcPre", given: Operands) -> None:
    call.out_flag = int(any(given[role] is not None for role in _SAVED))


_C_INPUTS = "x, phi, alpha, bias, gammaOptional, double normEps, double hcEps"
_C_OUTPUTS = "hIn, hPost, hRes?, invRmsOptional, hMixOptional, hPreOptional"


@vendor(
    Torch(
        "npu_mhc_pre(Tensor x, Tensor phi, Tensor alpha, Tensor bias, *, Tensor? gamma=None, float norm_eps=1e-6, "
        "float hc_eps=1e-6, int out_flag=0, int inner_precise=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
        chips=ONLY_950,
    ),
    C(f"MhcPre({_C_INPUTS}, {_C_OUTPUTS})", adapt=_flag_from_outputs),
    C(
        f"MhcPreV2({_C_INPUTS}, int64_t opImplMode, {_C_OUTPUTS})",
        headers=("aclnn_mhc_pre_v2.h", "aclnn_mhc_pre.h"),
        chips=ONLY_950,
        adapt=_flag_from_outputs,
        inner_precise="opImplMode",
    ),
)
class MhcPre(VendorOperator):
    """The formulas of [`uncann.mhc_pre_sinkhorn`](../mhc.md), up to the logits that `npu_mhc_sinkhorn` takes.

    The results are `h_in` `[L, D]`, `h_post` `[L, n]`, the **logits** `[L, n, n]`, and for the backward pass `inv_rms`
    `[L]`, the projection `h_mix` `[L, M]` and `h_pre` `[L, n]`. No tensor may be empty. On the 950, `n` is 4, 6 or 8,
    and `D` is a multiple of 16, up to 16384. On the 910B, `n` is 4, and `D` is a multiple of 128, up to 100000.

    - With `out_flag=0`, the default, the last three results are None, and a backward pass raises. Train with
      `out_flag=1`. In C, those three outputs are all given or all null.
    - `gamma`, `[n, D]`, enters the projection alone: `h_mix = phi @ (x * gamma).flatten(-2)`.
    - `inner_precise=1`, or in C `opImplMode`, rounds both operands of the projection to HF32: 10 mantissa bits, with
      ties away from zero. Together with `gamma`, it runs in plain PyTorch.
    - With an `alpha` of two entries, `M` is `2n`, `h_post` gets `hc_eps` too, and the logits are one zero. In C, `hRes`
      is then not written, and may be null. This mode has no backward pass.
    - On the 910B, `phi` and `bias` may have `M = 2n + n!` rows: a logit for each permutation of the streams. The logits
      are then `[L, n!]`, and are computed in plain PyTorch.

    ```python
    x, phi = torch.randn(2, 4, 128).bfloat16().npu(), torch.randn(24, 512).npu() / 20
    h_in, h_post, logits, *saved = torch_npu.npu_mhc_pre(x, phi, torch.ones(3).npu(), torch.zeros(24).npu())
    assert logits.shape == (2, 4, 4) and saved == [None] * 3
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MhcPreNpuOpapi.cpp",
        "ops-transformer 3f7b59db: mhc/mhc_pre/op_host/op_api/aclnn_mhc_pre.cpp",
        "ops-transformer 43c6433c: mhc/mhc_pre/README_en.md",
    )

    x: Tensor
    phi: Tensor
    alpha: Tensor
    bias: Tensor
    gamma: Tensor | None
    norm_eps: float
    hc_eps: float
    out_flag: int = 0
    inner_precise: int = 0

    def plan(self, given: Operands) -> Outputs:
        given.check_not_empty("x", "phi", "bias")
        given.check_shape("alpha", (3,), (2,))
        given.check_rank(streams.RANKS, "x")
        if residual := self.alpha.shape[0] == 3:
            given.require("h_res", why=" if alpha has 3 entries")
        given.check_option("out_flag", (0, 1))
        for role in _SAVED if given.in_c and self.out_flag else ():
            if given[role] is None:
                raise given.refusal(role, "must be a tensor if another optional output is", None)
        specs = _check_inputs(given, residual=residual)
        outputs = {role: specs[role] for role in _RESULTS + _SAVED * self.out_flag}
        return outputs if residual else outputs | {"h_res": Placeholder((1,), torch.float32)}

    @limit(_BACKWARD_TILING, chips=ONLY_950, in_backward=True)
    def hidden_size_for_backward(self, given: Operands) -> None:
        """A backward pass needs a `D` that is a multiple of 64."""
        streams.check_hidden(given, 64, status=streams.NOT_TILED)

    def compute(
        self,
        h_in: Tensor,
        h_post: Tensor,
        h_res: Tensor | None,
        inv_rms: Tensor | None,
        h_mix: Tensor | None,
        h_pre: Tensor | None,
    ) -> None:
        inputs, out = (
            (self.x, self.phi, self.alpha, self.bias, self.gamma),
            (h_in, h_post, h_res, inv_rms, h_mix, h_pre),
        )
        if len(self.phi) > logit_count(self.x.shape[-2]):
            permutations.pre(inputs, self.norm_eps, self.hc_eps, out)
        else:
            vendor_modes.pre(inputs, self.norm_eps, self.hc_eps, self.inner_precise == 1, out)

    def gradient(
        self,
        grad_h_in: Tensor,
        grad_h_post: Tensor,
        grad_h_res: Tensor,
        inv_rms: Tensor,
        h_mix: Tensor,
        h_pre: Tensor,
        h_post: Tensor,
    ) -> dict[str, Tensor]:
        if not self.out_flag:
            raise Refusal(NULL, "a backward pass through npu_mhc_pre needs out_flag=1, got out_flag=0")
        tensors = (self.x, self.phi, self.alpha, grad_h_in, grad_h_post, grad_h_res, inv_rms, h_mix, h_pre, h_post)
        found = torch.ops.npu.npu_mhc_pre_backward(*tensors, self.gamma, self.hc_eps)
        return dict(zip(("x", *PARAMETERS, "gamma"), found, strict=True))

    @staticmethod
    def samples() -> Iterator[Sample]:
        epsilons: dict[str, Any] = {"norm_eps": 0.1, "hc_eps": 1e-3}
        common, in_c = streams.pre_sample(3) | epsilons, {"out_flag": ...}
        gates = {role: common[role][:size] for role, size in zip(PARAMETERS, (8, 2, 8), strict=True)}
        yield Sample(common, out_flag=1, in_c=in_c)
        yield Sample(streams.pre_sample(2, 1) | epsilons, gamma=torch.rand(4, 128), differentiable=False)
        yield Sample(common, gamma=torch.rand(4, 128), inner_precise=1, out_flag=1, in_c=in_c)
        yield Sample(common | gates, out_flag=1, in_c=in_c, differentiable=False)
        yield Sample(streams.pre_sample(3, hidden=16) | epsilons, exceeds="hidden_size_for_backward")
        yield Sample(common, inner_precise=2, refused=(INVALID, "inner_precise"))
        yield Sample(common, gamma=torch.rand(512), refused=(INVALID, "gamma"))


_C_BACKWARD_INPUTS = "x, phi, alpha, gradHIn, gradHPost, gradHRes, invRms, hMix, hPre, hPost, gammaOptional"
_C_GRADIENTS = "gradX, gradPhi, gradAlpha, gradBias, gradGamma?"


@vendor(
    Torch(
        "npu_mhc_pre_backward(Tensor x, Tensor phi, Tensor alpha, Tensor grad_h_in, Tensor grad_h_post, "
        "Tensor grad_h_res, Tensor inv_rms, Tensor h_mix, Tensor h_pre, Tensor h_post, Tensor? gamma=None, "
        "float hc_eps=1e-6, Tensor? grad_x_post=None, int inner_precise=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        chips=ONLY_950,
    ),
    C(f"MhcPreBackward({_C_BACKWARD_INPUTS}, gradXPostOptional, float hcEps, {_C_GRADIENTS})"),
    C(
        f"MhcPreBackwardV2({_C_BACKWARD_INPUTS}, gradXPostOptional, float hcEps, int64_t opImplMode, {_C_GRADIENTS})",
        headers=("aclnn_mhc_pre_backward_v2.h", "aclnn_mhc_pre_backward.h"),
        chips=ONLY_950,
        inner_precise="opImplMode",
    ),
)
class MhcPreBackward(VendorOperator):
    """The gradients of `npu_mhc_pre` for `x`, `phi`, `alpha`, `bias` and `gamma`. It runs in plain PyTorch.

    It takes the gradients of the first three results, and then what `out_flag=1` saved, and `h_post`. `alpha` has three
    entries, and the sizes are those of the forward pass.

    - `grad_x_post`, such as the gradient that post gives `x`, is added to that of `x` before it is rounded.
    - Without `gamma`, its gradient is zeros. In C it is then not written, and may be null.
    - `inner_precise=1`, or in C `opImplMode`, rounds the operands of the two matrix products to HF32: the gradient of
      `h_mix`, `phi`, and `x * gamma`. torch_npu has this argument from 2.13 on. Autograd leaves it 0.

    ```python
    x, phi, alpha = torch.randn(2, 4, 128).bfloat16().npu(), torch.randn(24, 512).npu() / 20, torch.ones(3).npu()
    results = torch_npu.npu_mhc_pre(x, phi, alpha, torch.zeros(24).npu(), out_flag=1)
    grads = torch_npu.npu_mhc_pre_backward(x, phi, alpha, *map(torch.ones_like, results[:3]), *results[3:], results[1])
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MhcPreBackwardNpuOpapi.cpp",
        "ops-transformer 17f7a86c: mhc/mhc_pre_backward/op_host",
        "ops-transformer 05fab00a: mhc/mhc_pre_backward/docs/aclnnMhcPreBackwardV2.md",
    )

    x: Tensor
    phi: Tensor
    alpha: Tensor
    grad_h_in: Tensor
    grad_h_post: Tensor
    grad_h_res: Tensor
    inv_rms: Tensor
    h_mix: Tensor
    h_pre: Tensor
    h_post: Tensor
    gamma: Tensor | None
    hc_eps: float
    grad_x_post: Tensor | None
    inner_precise: int = 0

    def plan(self, given: Operands) -> Outputs:
        upstream, saved = [f"grad_{role}" for role in _RESULTS], (*_SAVED, "h_post")
        if self.gamma is not None:
            given.require("grad_gamma", why=f" if {given.name('gamma')} is")
        given.check_not_empty("x", "phi", "alpha", *upstream, *saved, "gamma", "grad_x_post")
        given.check_shape("alpha", (3,))
        given.check_rank(streams.RANKS, "x")
        specs = _check_inputs(given, residual=True)
        given.check_dtype((self.x.dtype,), "grad_h_in", "grad_x_post")
        given.check_dtype(FLOAT32, *upstream[1:], *saved)
        streams.check_shapes(given, specs | streams.gradient_specs(specs, *_RESULTS), *upstream, *saved)
        given.check_same_shape("x", "grad_x_post")
        logits = self.phi.shape[0]
        grad_gamma = Placeholder(self.x.shape[-2:], torch.float32) if self.gamma is None else like(self.gamma)
        parameters = {"grad_phi": like(self.phi), "grad_alpha": like(self.alpha), "grad_bias": streams.floats(logits)}
        return {"grad_x": like(self.x), **parameters, "grad_gamma": grad_gamma}

    @limit(_BACKWARD_TILING, chips=ONLY_950)
    def hidden_size(self, given: Operands) -> None:
        """`D` must be a multiple of 64."""
        streams.check_hidden(given, 64, status=streams.NOT_TILED)

    def compute(
        self, grad_x: Tensor, grad_phi: Tensor, grad_alpha: Tensor, grad_bias: Tensor, grad_gamma: Tensor | None
    ) -> None:
        last = self.x.ndim - 3
        upstream, saved = (self.grad_h_in, self.grad_h_post, self.grad_h_res), (self.inv_rms, self.h_mix, self.h_pre)
        by_token = [tensor.flatten(0, last) for tensor in (self.x, *upstream, *saved, self.h_post)]
        carried = None if self.grad_x_post is None else self.grad_x_post.flatten(0, last)
        out = (grad_x.flatten(0, last), grad_phi, grad_alpha, grad_bias, grad_gamma)
        parameters = (self.phi, self.alpha, self.gamma)
        if len(self.phi) > logit_count(self.x.shape[-2]):
            permutations.pre_backward(parameters, by_token, carried, self.hc_eps, out)
        else:
            vendor_modes.pre_backward(parameters, by_token, carried, self.hc_eps, self.inner_precise == 1, out)

    @staticmethod
    def samples() -> Iterator[Sample]:
        def arguments(*leading: int, hidden: int = 64) -> dict[str, Any]:
            inputs = streams.pre_sample(*leading, hidden=hidden)
            del inputs["bias"]
            shapes = {
                "grad_h_post": [4],
                "grad_h_res": [4, 4],
                "inv_rms": [],
                "h_mix": [24],
                "h_pre": [4],
                "h_post": [4],
            }
            floats = {role: torch.rand(*leading, *shape) for role, shape in shapes.items()}
            return {**inputs, **floats, "grad_h_in": normal(*leading, hidden), "hc_eps": 2**-10}

        yield Sample(arguments(2, 3), gamma=torch.rand(4, 64), grad_x_post=normal(2, 3, 4, 64))
        yield Sample(arguments(3), inner_precise=1)
        yield Sample(arguments(3, hidden=16), exceeds="hidden_size")
        yield Sample(arguments(2, 3), inv_rms=torch.rand(2, 3, 1), refused=(INVALID, "inv_rms"))
