"""vllm-ascend's own post."""

from collections.abc import Iterator

from torch import Tensor

from uncann.ascend.contract import FLOATS, Operands, Outputs, Sample, Torch, VendorOperator, like, limit, normal, vendor
from uncann.ascend.operators.mhc import streams
from uncann.ascend.settings import ASCEND_910B, ONLY_950
from uncann.ascend.status import INVALID
from uncann.mhc import reference
from uncann.mhc.post import post_raw
from uncann.mhc.shapes import MAX_STREAMS

_BINDING = "vllm-ascend: csrc/torch_binding.cpp"


@vendor(
    Torch(
        "npu_hc_post(Tensor x, Tensor residual, Tensor post, Tensor comb) -> Tensor",
        namespace="_C_ascend",
        h_out="x",
        x="residual",
        h_post="post",
        h_res="comb",
    )
)
class HcPost(VendorOperator):
    """`out[j] = post[j] * x + sum_i comb[i, j] * residual[i]`, in float32, and rounded once. It is for inference.

    **`x` is the sublayer's output**, `[B, S, D]`, and `residual` is the streams, `[B, S, n, D]`. Those two share a
    dtype, and so do `post` `[B, S, n]` and `comb` `[B, S, n, n]`. Each dtype is float16, bfloat16 or float32. More
    than 8 streams run in plain PyTorch.

    ```python
    x, residual = torch.randn(1, 2, 128).bfloat16().npu(), torch.randn(1, 2, 4, 128).bfloat16().npu()
    y = torch.ops._C_ascend.npu_hc_post(x, residual, torch.rand(1, 2, 4).npu(), torch.rand(1, 2, 4, 4).npu())
    assert y.shape == residual.shape
    ```
    """

    sources = (_BINDING, "vllm-ascend: csrc/moe/hc_post")

    x: Tensor
    h_res: Tensor
    h_out: Tensor
    h_post: Tensor

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "x", "h_post")
        given.check_dtype((self.h_post.dtype,), "h_res")
        given.check_dtype((self.x.dtype,), "h_out")
        given.check_rank((4,), "x")
        streams.check_shapes(given, streams.post_specs(self.x), "h_res", "h_out", "h_post")
        self.is_empty = 0 in self.x.shape
        return {"out": like(self.x)}

    @limit(_BINDING)
    def not_empty(self, given: Operands) -> None:
        """`residual` must not be empty."""
        given.check_not_empty("x")

    @limit("vllm-ascend: csrc/moe/hc_post/op_kernel/hc_post_bfloat16.h", chips=ONLY_950)
    def four_streams(self, given: Operands) -> None:
        """`n` must be 4. The kernel sums four streams whatever `n` is, and nothing refuses another count."""
        streams.check_streams(given, (4,))

    def compute(self, out: Tensor) -> None:
        inputs = (self.x, self.h_res.float(), self.h_out, self.h_post.float())
        if self.x.shape[-2] > MAX_STREAMS:
            out.copy_(reference.post(*inputs)[0])
        elif not self.is_empty:
            post_raw.fill(inputs, (), (out,))

    @staticmethod
    def samples() -> Iterator[Sample]:
        tensors = streams.post_sample(1, 3, hidden=20)
        yield Sample(tensors)
        yield Sample(tensors, h_res=normal(1, 3, 4, 4), h_post=normal(1, 3, 4))
        yield Sample(streams.post_sample(1, 0), exceeds="not_empty")
        yield Sample(tensors, h_res=normal(1, 3, 4, 4), refused=(INVALID, "h_res"))
        two, nine = ({"x": normal(1, 3, n, 20), "h_res": normal(1, 3, n, n), "h_post": normal(1, 3, n)} for n in (2, 9))
        yield Sample(tensors | two, exceeds="four_streams")
        yield Sample(tensors | nine, chip=ASCEND_910B)
