"""Post, which mixes the streams and adds a sublayer's output, and its backward pass."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, C, Operands, Outputs, Sample, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.operators.mhc import streams
from uncann.ascend.settings import ASCEND_910B, ONLY_950
from uncann.ascend.status import INVALID, NULL
from uncann.mhc.post import backward_raw, post_raw
from uncann.mhc.shapes import MAX_STREAMS

_INPUTS = ("x", "h_res", "h_out", "h_post")
_IN_SNAKE_CASE = "Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post"
_IN_CAMEL_CASE = "Tensor x, Tensor? hRes, Tensor hOut, Tensor hPost"
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"


def _require_h_res(given: Operands) -> None:
    if given.chip == ASCEND_910B:
        given.require("h_res", why=f" on the {given.chip}")


def _check_tensors(given: Operands) -> Outputs:
    """Check the dtypes and shapes of either pass. Returns the gradients' specs."""
    given.check_dtype(HALVES, "x")
    given.check_dtype(streams.FLOAT32, "h_post", "h_res", "grad_h_post", "grad_h_res")
    given.check_dtype((given["x"].dtype,), "h_out", "out", "grad_y", "grad_x", "grad_h_out")
    given.check_rank(streams.RANKS, "x")
    given.check_same_shape("x", "out", "grad_y")
    specs = streams.post_specs(given["x"])
    gradients = streams.gradient_specs(specs, *_INPUTS)
    streams.check_shapes(given, specs | gradients, *specs, *gradients)
    return gradients


def _check_sizes(given: Operands, streams_on_950: Sequence[int]) -> None:
    streams.check_streams(given, (4,) if given.chip == ASCEND_910B else streams_on_950)
    if given.chip == ASCEND_910B:
        streams.check_hidden(given, 128, streams.MAX_HIDDEN)


@vendor(
    Torch(f"npu_mhc_post({_IN_SNAKE_CASE}) -> Tensor", chips=ONLY_950),
    Torch(f"mhc_post({_IN_CAMEL_CASE}) -> Tensor", namespace="cann_ops_transformer"),
    Torch(f"mhc_post.snake_case({_IN_SNAKE_CASE}) -> Tensor", namespace="cann_ops_transformer", private=True),
    C("MhcPost(x, hRes?, hOut, hPost, out)", lenient=True),
)
class MhcPost(VendorOperator):
    """`out[j] = h_post[j] * h_out + sum_i h_res[i, j] * x[i]`, in float32, and rounded once.

    `h_res` is `[L, n, n]`: reshape the flat one of `mhc_pre_sinkhorn`. `h_out` is `[L, D]`, in the dtype of `x`, and
    `h_post` is `[L, n]`. An empty `x` gives an empty result. In C, `out` may be exactly `x`.
    `cann_ops_transformer.ops.mhc_post(x, h_res, h_out, h_post)` is the same operator.

    | Chip | `h_res` | Sizes |
    |---|---|---|
    | Ascend950 | With None the streams do not mix: `out[j] = h_post[j] * h_out + x[j]` | uncann runs `n` up to 8 |
    | Ascend910B | It is required | `n` is 4, and `D` is a multiple of 128, up to 100000 |

    ```python
    x, h_out = torch.randn(2, 4, 128).bfloat16().npu(), torch.randn(2, 128).bfloat16().npu()
    y = torch_npu.npu_mhc_post(x, torch.rand(2, 4, 4).npu(), h_out, torch.rand(2, 4).npu())
    assert y.shape == x.shape
    ```
    """

    sources = (
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_mhc_post.md",
        "ops-transformer 7a1288d8: mhc/mhc_post/op_host",
        "ops-transformer 3f62e282: mhc/mhc_post/torch_extension/mhc_post.py",
    )
    in_place = {"out": ("x",)}

    x: Tensor
    h_res: Tensor | None
    h_out: Tensor
    h_post: Tensor

    def plan(self, given: Operands) -> Outputs:
        _require_h_res(given)
        given.check_plain_format("x", "out")
        _check_tensors(given)
        self.is_empty = 0 in self.x.shape
        if not self.is_empty:
            _check_sizes(given, range(1, MAX_STREAMS + 1))
        return {"out": like(self.x)}

    def compute(self, out: Tensor) -> None:
        if not self.is_empty:  # an empty x may have any number of streams
            post_raw.fill((self.x, self.h_res, self.h_out, self.h_post), (), (out,))

    def gradient(self, grad_out: Tensor) -> dict[str, Tensor]:
        in_npu = self.form.name == "npu_mhc_post"
        backward = torch.ops.npu.npu_mhc_post_backward if in_npu else torch.ops.cann_ops_transformer.mhc_post_backward
        return dict(zip(_INPUTS, backward(grad_out, self.x, self.h_res, self.h_out, self.h_post), strict=True))

    @staticmethod
    def samples() -> Iterator[Sample]:
        tensors = streams.post_sample(3)
        yield Sample(tensors)
        yield Sample(streams.post_sample(2, 1, hidden=20), h_res=None)
        yield Sample(tensors, h_res=torch.rand(3, 16), refused=(INVALID, "h_res"))
        yield Sample(tensors, h_res=None, chip=ASCEND_910B, refused=(NULL, "h_res"))


def _drop_empty_h_res(call: "MhcPostBackward", given: Operands) -> None:
    if call.h_res is not None and 0 in call.h_res.shape:
        call.h_res = None


@vendor(
    Torch(f"npu_mhc_post_backward(Tensor grad_y, {_IN_SNAKE_CASE}) -> {_FOUR}", chips=ONLY_950),
    Torch(
        f"mhc_post_backward(Tensor gradOutput, {_IN_CAMEL_CASE}) -> {_FOUR}",
        namespace="cann_ops_transformer",
        adapt=_drop_empty_h_res,
        grad_y="gradOutput",
    ),
    C(
        "MhcPostBackward(gradOutput, x, hRes?, hOut, hPost, gradX, gradHRes, gradHOut, gradHPost)",
        lenient=True,
        grad_y="gradOutput",
    ),
)
class MhcPostBackward(VendorOperator):
    """The gradients of `npu_mhc_post` for `x`, `h_res`, `h_out` and `h_post`, from that of its result.

    The one for `h_res` is computed even if `h_res` is None. `cann_ops_transformer` takes an empty `hRes` for None, and
    otherwise no tensor may be empty. On the 950, `n` is 4, 6 or 8. The 910B has the limits of the forward pass.

    ```python
    x, h_out = torch.randn(2, 4, 128).bfloat16().npu(), torch.randn(2, 128).bfloat16().npu()
    h_res, h_post = torch.rand(2, 4, 4).npu(), torch.rand(2, 4).npu()
    grad_x, grad_h_res, grad_h_out, grad_h_post = torch_npu.npu_mhc_post_backward(x, x, h_res, h_out, h_post)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MhcPostBackwardNpuOpApi.cpp",
        "ops-transformer 52f7216e: mhc/mhc_post_backward/op_host/op_api",
        "ops-transformer 637abd17: mhc/mhc_post_backward/torch_extension",
    )

    grad_y: Tensor
    x: Tensor
    h_res: Tensor | None
    h_out: Tensor
    h_post: Tensor

    def plan(self, given: Operands) -> Outputs:
        _require_h_res(given)
        given.check_not_empty("grad_y", *_INPUTS)
        given.check_plain_format(*_INPUTS, "grad_y")
        gradients = _check_tensors(given)
        _check_sizes(given, streams.EVEN_STREAMS)
        return gradients

    def compute(self, grad_x: Tensor, grad_h_res: Tensor, grad_h_out: Tensor, grad_h_post: Tensor) -> None:
        inputs = (self.x, self.h_res, self.h_out, self.h_post, self.grad_y)
        backward_raw.fill(inputs, (), (grad_x, grad_h_res, grad_h_out, grad_h_post))

    @staticmethod
    def samples() -> Iterator[Sample]:
        tensors = streams.post_sample(3) | {"grad_y": normal(3, 4, 128)}
        yield Sample(tensors)
        yield Sample(tensors, h_res=None)
        yield Sample(tensors, grad_y=normal(3, 128), refused=(INVALID, "grad_y"))
