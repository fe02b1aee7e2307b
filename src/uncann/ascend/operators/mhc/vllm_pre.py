"""vllm-ascend's own pre + Sinkhorn."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, Sample, Torch, VendorOperator, limit, vendor
from uncann.ascend.operators.mhc import streams
from uncann.ascend.status import INVALID
from uncann.mhc.pre import mixed_raw, plain_raw
from uncann.mhc.shapes import MAX_ITERS, collapsed, per_token

_BINDING = "vllm-ascend: csrc/torch_binding.cpp"
_TENSORS = "Tensor x, Tensor hc_fn, Tensor hc_scale, Tensor hc_base"
_NAMES: dict[str, Any] = {"namespace": "_C_ascend", "phi": "hc_fn", "alpha": "hc_scale", "bias": "hc_base"}


@vendor(
    Torch(
        f"npu_hc_pre_v2({_TENSORS}, int hc_mult, int hc_sinkhorn_iters, float norm_eps, float hc_eps) "
        "-> (Tensor, Tensor, Tensor)",
        returns=("h_in", "h_post", "h_res"),
        **_NAMES,
    ),
    Torch(
        f"npu_hc_pre_v3({_TENSORS}, Tensor? pre_mix=None, *, int hc_mult=4, int hc_sinkhorn_iters=20, "
        "float norm_eps=1e-6, float hc_eps=1e-6) -> (Tensor, Tensor, Tensor, Tensor)",
        **_NAMES,
    ),
)
class HcPre(VendorOperator):
    """`h_in`, `h_post` and `h_res` `[L, n, n]` of [`uncann.mhc_pre_sinkhorn`](../mhc.md), for inference.

    `hc_fn`, `hc_scale` and `hc_base` are `phi`, `alpha` and `bias`. **The epsilons are in the other order** than in
    `mhc_pre_sinkhorn`. `x` is bfloat16, and `n` and `hc_mult` are 4. The projection is float32, where the chip cuts
    `phi` to 10 mantissa bits.

    `npu_hc_pre_v3` also returns `h_pre` `[L, n]`. Its `pre_mix`, float32 `[L, n]`, weighs the streams in place of
    `h_pre`: `h_in = sum_i pre_mix[i] * x[i]`.

    ```python
    x, phi = torch.randn(2, 4, 128).bfloat16().npu(), torch.randn(24, 512).npu() / 20
    alpha, bias = torch.ones(3).npu(), torch.zeros(24).npu()
    h_in, h_post, h_res = torch.ops._C_ascend.npu_hc_pre_v2(x, phi, alpha, bias, 4, 20, 1e-6, 1e-6)
    ```
    """

    sources = (f"{_BINDING}, of 0.35.0rc1", "vllm-ascend: csrc/moe/hc_pre")

    x: Tensor
    phi: Tensor
    alpha: Tensor
    bias: Tensor
    pre_mix: Tensor | None = None
    hc_mult: int
    hc_sinkhorn_iters: int
    norm_eps: float
    hc_eps: float

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype((torch.bfloat16,), "x")
        given.check_dtype(streams.FLOAT32, *streams.PARAMETERS, "pre_mix")
        given.check_rank(streams.RANKS, "x")
        given.check_option("hc_mult", (4,))
        streams.check_streams(given, (4,))
        given.check_between("hc_sinkhorn_iters", 1, MAX_ITERS)
        if self.x.shape[-1] == 0:
            given.check_not_empty("x")
        streams.check_shapes(given, streams.parameter_specs(self.x), *streams.PARAMETERS)
        gates = per_token(self.x, 4)
        given.check_shape("pre_mix", gates.shape)
        outputs = {"h_in": collapsed(self.x), "h_post": gates, "h_res": per_token(self.x, 4, 4)}
        return outputs | {"h_pre": gates} if given.has("pre_mix") else outputs

    @limit(_BINDING)
    def not_empty(self, given: Operands) -> None:
        """`x` must not be empty."""
        given.check_not_empty("x")

    def compute(self, h_in: Tensor, h_post: Tensor, h_res: Tensor, h_pre: Tensor | None) -> None:
        inputs, options = (
            (self.x, self.phi, self.alpha, self.bias),
            (self.hc_sinkhorn_iters, self.hc_eps, self.norm_eps),
        )
        if h_pre is None:
            plain_raw.fill(inputs, options, (h_in, h_post, h_res))
        else:
            mixed_raw.fill((*inputs, self.pre_mix), options, (h_in, h_post, h_res, h_pre))

    @staticmethod
    def samples() -> Iterator[Sample]:
        tensors = streams.pre_sample(2, hidden=40)
        common = tensors | {"hc_mult": 4, "hc_sinkhorn_iters": 3, "norm_eps": 0.1, "hc_eps": 1e-3}
        yield Sample(common)
        yield Sample(common, pre_mix=torch.rand(2, 4))
        yield Sample(common, pre_mix=torch.rand(4), refused=(INVALID, "pre_mix"))
        yield Sample(common, x=tensors["x"][:0], exceeds="not_empty")
        yield Sample(common, bias=torch.zeros(8), refused=(INVALID, "bias"))
