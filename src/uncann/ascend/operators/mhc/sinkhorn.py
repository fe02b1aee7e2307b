"""Sinkhorn on its own, and its backward pass."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Torch, VendorOperator, like, vendor
from uncann.ascend.operators.mhc import steps, streams
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, NULL, Refusal
from uncann.mhc import vendor_modes
from uncann.mhc.sinkhorn import sinkhorn_raw

_MAX_ITERS = 100


def _check_matrices(given: Operands, role: str) -> None:
    given.check_rank(streams.RANKS, role)
    if (shape := given[role].shape)[-2] != shape[-1]:
        raise given.refusal(role, "must hold square matrices", f"shape {list(shape)}")
    streams.check_streams(given, streams.EVEN_STREAMS, role)


def _sums_per_iteration(matrices: Tensor) -> int:
    return 2 * math.prod(matrices.shape[:-2]) * steps.LANES


def _flag_from_outputs(call: "MhcSinkhorn", given: Operands) -> None:
    wanted = {role: given[role] is not None and given[role].numel() != 1 for role in ("norm_out", "sum_out")}
    if len({*wanted.values()}) > 1:
        raise Refusal(INVALID, "normOut and sumOut must both be null or of one element, or neither, got only one such")
    call.out_flag = int(wanted["norm_out"])


@vendor(
    Torch(
        "npu_mhc_sinkhorn(Tensor x, *, float eps=1e-6, SymInt num_iters=20, int out_flag=0) -> (Tensor, Tensor, Tensor)"
    ),
    C("MhcSinkhorn(x, float eps, int64_t numIters, output, normOut?, sumOut?)", adapt=_flag_from_outputs, y="output"),
)
class MhcSinkhorn(VendorOperator):
    """`y` is [`uncann.sinkhorn`](../mhc.md) of the float32 logits `x`, `[L, n, n]`, which must not be empty.

    `n` is 4, 6 or 8, and `num_iters`, or `K`, is from 1 to 100. With `out_flag=0`, the default, the other two results
    are None, and a backward pass raises. In C, that is asked for with outputs that are null or have one element.

    With `out_flag=1`, plain PyTorch saves all `2K` steps in two flat buffers. The `T` tokens come in blocks of
    `c = ceil(T / 64)`, the last of which may be shorter. Above 4096 tokens, the chip's blocks may be smaller.

    | Buffer | Each block | Step 0 |
    |---|---|---|
    | `norm_out` | `[2K, n, c, 8]`: step, row, token and column, padded with zeros | The softmax, without `eps` |
    | `sum_out` | Even steps are `[8, c]`, padded with ones, and odd steps are `[c, 8]`, padded with zeros | Ones |

    ```python
    y, _, _ = torch_npu.npu_mhc_sinkhorn(torch.randn(2, 4, 4).npu())
    assert (y.sum(-2) - 1).abs().max() < 1e-5
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/ops/opapi/MhcSinkhornKernelNpuOpApi.cpp",
        "ops-transformer 5b9ba4de: mhc/mhc_sinkhorn/op_host/op_api/aclnn_mhc_sinkhorn.cpp",
    )

    x: Tensor
    eps: float
    num_iters: int
    out_flag: int = 0

    def plan(self, given: Operands) -> Outputs:
        _check_matrices(given, "x")
        given.check_between("num_iters", 1, _MAX_ITERS)
        given.check_dtype(streams.FLOAT32, "x")
        given.check_not_empty("x")
        if self.out_flag != 1:
            return {"y": like(self.x)}
        sums = self.num_iters * _sums_per_iteration(self.x)
        return {"y": like(self.x), "norm_out": streams.floats(sums * self.x.shape[-1]), "sum_out": streams.floats(sums)}

    def compute(self, y: Tensor, norm_out: Tensor | None, sum_out: Tensor | None) -> None:
        sinkhorn_raw.fill((self.x,), (self.num_iters, self.eps), (y,))
        if norm_out is not None and sum_out is not None:
            steps.pack(*vendor_modes.sinkhorn_steps(self.x.flatten(0, -3), self.num_iters, self.eps), norm_out, sum_out)

    def gradient(self, grad_y: Tensor, norm_out: Tensor, sum_out: Tensor) -> dict[str, Tensor]:
        if self.out_flag != 1:
            got = f"out_flag={self.out_flag}"
            raise Refusal(NULL, f"a backward pass through npu_mhc_sinkhorn needs out_flag=1, got {got}")
        return {"x": torch.ops.npu.npu_mhc_sinkhorn_backward(grad_y, norm_out, sum_out)}

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=torch.randn(3, 4, 4), eps=2**-10, num_iters=2, out_flag=1, in_c={"out_flag": ...})
        yield Sample(x=torch.randn(2, 3, 4, 4), eps=2**-10, num_iters=20, differentiable=False)
        yield Sample(x=torch.randn(3, 4, 4), eps=2**-10, num_iters=101, refused=(INVALID, "num_iters"))
        yield Sample(x=torch.randn(3, 5, 5), eps=2**-10, num_iters=2, refused=(INVALID, "x"))


@vendor(
    Torch(
        "npu_mhc_sinkhorn_backward(Tensor grad_y, Tensor norm, Tensor sum) -> Tensor", norm_out="norm", sum_out="sum"
    ),
    C("MhcSinkhornBackward(gradOutput, normOut, sumOut, out)", grad_y="gradOutput", grad_x="out"),
)
class MhcSinkhornBackward(VendorOperator):
    """The gradient of `npu_mhc_sinkhorn` for the logits, from that of `y`. It runs in plain PyTorch.

    `norm` and `sum` are the buffers that `out_flag=1` saved, whose sizes tell the number of iterations. An empty
    `grad_y` gives an empty result.

    ```python
    y, norm, sums = torch_npu.npu_mhc_sinkhorn(torch.randn(2, 4, 4).npu(), out_flag=1)
    grad_x = torch_npu.npu_mhc_sinkhorn_backward(torch.randn_like(y), norm, sums)
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/config/op_plugin_functions.yaml",
        "ops-transformer 7a1288d8: mhc/mhc_sinkhorn_backward/op_host/op_api/aclnn_mhc_sinkhorn_backward.cpp",
        "ops-transformer f2588400: mhc/mhc_sinkhorn_backward/op_host/mhc_sinkhorn_backward_tiling.cpp",
    )

    grad_y: Tensor
    norm_out: Tensor
    sum_out: Tensor

    def plan(self, given: Operands) -> Outputs:
        _check_matrices(given, "grad_y")
        given.check_dtype(streams.FLOAT32, "grad_y", "norm_out", "sum_out")
        if 0 not in self.grad_y.shape:
            given.check_not_empty("norm_out", "sum_out")
            given.check_rank((1,), "norm_out", "sum_out")
            size, each = self.sum_out.shape[0], _sums_per_iteration(self.grad_y)
            if size % each or size > _MAX_ITERS * each:
                raise given.refusal(
                    "sum_out", f"must hold {each} floats for each of 1 to {_MAX_ITERS} iterations", size
                )
            given.check_shape("norm_out", (size * self.grad_y.shape[-1],))
        return {"grad_x": like(self.grad_y)}

    def compute(self, grad_x: Tensor) -> None:
        if grad_x.numel():
            grad = self.grad_y.flatten(0, -3)
            saved = steps.unpack(self.norm_out, self.sum_out, *grad.shape[:2])
            grad_x.view(grad.shape).copy_(vendor_modes.sinkhorn_backward(grad, *saved))

    @staticmethod
    def samples() -> Iterator[Sample]:
        saved = {"norm_out": torch.rand(768), "sum_out": 1 + torch.rand(192)}
        yield Sample(saved, grad_y=torch.randn(2, 3, 4, 4))
        yield Sample(saved, grad_y=torch.randn(0, 4, 4))
        yield Sample(saved, grad_y=torch.randn(5, 4, 4), refused=(INVALID, "sum_out"))
