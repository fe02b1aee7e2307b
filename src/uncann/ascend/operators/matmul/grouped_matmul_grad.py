"""The backward pass of `npu_grouped_matmul`, which is our own: the vendor has none."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    Operands,
    Outputs,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    normal,
    vendor,
)
from uncann.ascend.operators.matmul import products
from uncann.ascend.operators.matmul.grouping import (
    DEPTH,
    ROWS,
    UNCUT,
    beyond,
    lengths,
    of_expert,
    plan_grouping,
)
from uncann.ascend.status import INVALID, Refusal


@vendor(
    Torch(
        "_npu_grouped_matmul_backward(Tensor[] dy, bool[] wanted, bool flipped, Tensor[] x, Tensor[] weight, "
        "Tensor[] bias, Tensor? group_list, int[]? group_ints, int? split_item, int group_type, int? group_list_type) "
        "-> (Tensor[], Tensor[], Tensor[])",
        private=True,
    )
)
class GroupedMatmulGrad(VendorOperator):
    """For each group, `dx = dy @ weight.T`, `dweight = x.T @ dy`, and `dbias` is the sum of the rows of `dy`.

    A list is empty unless it is `wanted`. `flipped` asks for the transpose of `dweight`.

    ```python
    x, weight = torch.randn(6, 8).npu().requires_grad_(), torch.randn(8, 4).npu()
    torch_npu.npu_grouped_matmul([x], [weight], group_type=-1)[0].sum().backward()
    ```
    """

    sources = ("op-plugin: op_plugin/config/derivatives.yaml",)

    dy: list[Tensor]
    wanted: list[bool]
    flipped: bool
    x: list[Tensor]
    weight: list[Tensor]
    bias: list[Tensor]
    group_list: Tensor | None
    group_ints: list[int] | None
    split_item: int | None
    group_type: int
    group_list_type: int | None

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "x", "dy")
        if len(self.wanted) != 3:
            raise given.refusal("wanted", "must hold a flag for each of x, weight and bias", self.wanted)
        self.grouping = plan_grouping(given)
        weights = [Spec(weight.mT.shape if self.flipped else weight.shape, weight.dtype) for weight in self.weight]
        specs = {"dx": list(map(like, self.x)), "dweight": weights, "dbias": list(map(like, self.bias))}
        return {role: specs[role] if wanted else [] for role, wanted in zip(specs, self.wanted, strict=True)}

    def compute(self, dx: list[Tensor], dweight: list[Tensor], dbias: list[Tensor]) -> None:
        grouping = self.grouping
        spans = grouping.spans(self.given)
        shapes = [tuple(spec.shape) for spec in grouping.results(self.x, lengths(spans))]
        if (got := [tuple(grad.shape) for grad in self.dy]) != shapes:
            raise Refusal(INVALID, f"dy must have the shapes of the results, {shapes}, got {got}")
        dweight = [grad.mT for grad in dweight] if self.flipped else dweight
        if dx and grouping.cut != UNCUT:
            dx[0][beyond(spans) if grouping.cut == ROWS else (..., beyond(spans))] = 0
        if len(dweight) == 1 and grouping.cut == DEPTH:
            dweight[0][beyond(spans)] = 0

        sources = grouping.views(spans, self.x, self.weight, self.dy)
        targets = grouping.views(spans, dx or self.x, dweight or self.weight, self.dy)
        for group, ((x, weight, grad), (to_x, to_weight, _)) in enumerate(zip(sources, targets, strict=True)):
            grad = grad.flatten(0, -2)
            if dx:
                products.multiply_floats(grad, weight.mT, None, to_x.flatten(0, -2))
            if dweight:
                products.multiply_floats(x.flatten(0, -2).mT, grad, None, to_weight)
            if dbias:
                of_expert(dbias, group, 1).copy_(grad.sum(0, dtype=torch.float32))

    @staticmethod
    def samples() -> Iterator[Sample]:
        cut = {"group_list": torch.tensor([2, 5]), "group_ints": None, "group_list_type": 0}
        tensors = {"dy": [normal(6, 4)], "x": [normal(6, 8)], "weight": [normal(2, 8, 4)], "bias": [normal(2, 4)]}
        common = {**cut, **tensors, "split_item": 2, "group_type": 0, "wanted": [True] * 3, "flipped": True}
        yield Sample(common)
        yield Sample(common, dy=[normal(5, 4)], refused=(INVALID, "dy"))
