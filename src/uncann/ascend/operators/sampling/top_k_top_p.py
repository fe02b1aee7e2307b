"""The top-k and top-p filters of a sampler."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.status import INVALID, NULL


def _keep_top_k(logits: Tensor, k: Tensor, out: Tensor) -> None:
    width = logits.shape[1]
    keeps_all = (k <= 0) | (k >= width)
    k = k.masked_fill(keeps_all, 1).long()[:, None]
    most = int(k.max()) if k.is_cpu else width  # a GPU does not wait for the count
    least_kept = logits.topk(most).values.gather(1, k - 1).masked_fill_(keeps_all[:, None], -inf)
    out.copy_(logits).masked_fill_(logits < least_kept, -inf)


def _ascending(logits: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort of each row, which may leave out entries of -inf. After top-k, those are nearly all."""
    if logits.is_cpu and 4 * (count := int((logits != -inf).sum(1).max())) < logits.shape[1]:
        places = logits.topk(count, sorted=False).indices.sort().values
        values, order = logits.gather(1, places).sort(stable=True)
        return values, places.gather(1, order)
    return logits.sort(stable=True)


def _keep_top_p(logits: Tensor, p: Tensor) -> None:
    values, places = _ascending(logits)
    dropped = values.softmax(1, dtype=torch.float32).cumsum_(1) <= 1 - p.float()[:, None]
    dropped[:, -1:] = False
    logits.scatter_(1, places, values.masked_fill_(dropped, -inf))


@vendor(
    Torch("npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor"),
    C("ApplyTopKTopP(logits, p?, k?, aclTensor* out)"),
)
class ApplyTopKTopP(VendorOperator):
    """Replaces the unlikely entries of `logits` `[B, V]` with -inf. The result has its shape and float dtype.

    1. With the int32 `k` `[B]`, the values below each row's k-th largest go, so ties with it stay. A `k` that is not
       positive, or is at least V, keeps the whole row.
    2. With `p` `[B]`, in the dtype of `logits`, the rest is sorted upwards, with the lower index first on ties. The
       values go whose running sum of the softmax, in float32, is at most `1 - p`. The last one always stays.

    At least one of `p` and `k` must be given.

    ```python
    logits = torch.tensor([[0.0, 3.0, 1.0, 2.0]]).npu()
    kept = torch_npu.npu_top_k_top_p(logits, p=torch.tensor([0.8]).npu(), k=torch.tensor([3]).int().npu())
    assert kept.isfinite().tolist() == [[False, True, False, True]]
    ```
    """

    sources = (
        "op-plugin: op_plugin/config/op_plugin_functions.yaml",
        "ops-nn: index/apply_top_k_top_p_with_sorted",
    )

    logits: Tensor
    p: Tensor | None = None
    k: Tensor | None = None

    def plan(self, given: Operands) -> Outputs:
        if self.k is None:
            given.require("p", why=f" without {given.name('k')}")
        given.check_dtype(FLOATS, "logits")
        given.check_dtype((self.logits.dtype,), "p")
        given.check_dtype((torch.int32,), "k")
        given.check_rank((2,), "logits")
        given.check_shapes(p=self.logits.shape[:1], k=self.logits.shape[:1])
        return {"out": like(self.logits)}

    def compute(self, out: Tensor) -> None:
        if not out.numel():
            return
        if self.k is None:
            out.copy_(self.logits)
        else:
            _keep_top_k(self.logits, self.k, out)
        if self.p is not None:
            _keep_top_p(out, self.p)

    @staticmethod
    def samples() -> Iterator[Sample]:
        logits, p, k = normal(3, 40), torch.rand(3).bfloat16(), torch.tensor([1, 5, 3]).int()
        yield Sample(logits=logits, p=p, k=k)
        yield Sample(logits=logits, refused=(NULL, "p"))
        yield Sample(logits=logits, p=p.float(), refused=(INVALID, "p"))
        yield Sample(logits=logits, k=k[:2], refused=(INVALID, "k"))
