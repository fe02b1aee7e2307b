"""What the operators share that fuse a grouped product with a further step."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, Operands, VendorOperator
from uncann.ascend.operators.format.labels import format_of
from uncann.ascend.operators.matmul.factors import is_transposed
from uncann.ascend.operators.matmul.grouping import ROWS, Grouping, listed, plan_grouping, unsign_bytes

_MAX_GROUPS = 1024


def untiled(weight: Tensor) -> Tensor:
    """The matrices of a weight in the shape of its FRACTAL_NZ tiles, `[..., strips, rows / 16, 16, strip]`.

    `npu_format_cast` only labels a tensor, so a view of its result has the tiles' shape but not their order.
    """
    *experts, strips, blocks, rows, columns = weight.shape
    codes = weight.view(torch.uint8) if weight.itemsize == 1 else weight
    if not format_of(weight).name.startswith("FRACTAL_NZ"):
        codes = codes.movedim(-4, -2)
    return codes.reshape(*experts, blocks * rows, strips * columns).view(weight.dtype)


def from_fused(call: Any, given: Operands) -> None:
    """Adapt a fused form.

    Weights may have the shape of their tiles, transposed if their MX scales are. Scales may have 16 bits.
    """
    unsign_bytes(call, given)
    weights, scales = listed(given, "weight"), listed(given, "scale")
    if weights and weights[0].ndim >= 4 and all(weight.ndim >= 4 for weight in weights):
        is_flipped = bool(scales) and scales[0].ndim >= 3 and scales[0].itemsize == 1 and is_transposed(scales[0], -3)
        weights = [untiled(weight).mT if is_flipped else untiled(weight) for weight in weights]
        call.weight = weights if isinstance(call.weight, list) else weights[0]
    if scales and scales[0].dtype in HALVES:
        call.scale = [scale.float() for scale in scales] if isinstance(call.scale, list) else call.scale.float()


class FusedProduct(VendorOperator):
    """The inputs of `npu_grouped_matmul`, with a tensor in place of a list of one. The sums are one float32 tensor."""

    split_item: ClassVar = 3
    output_dtype: ClassVar = torch.bfloat16
    """A dtype for the shared checks, which every kind of operands may give."""

    group_list: Tensor
    group_type: int = ROWS
    group_list_type: int | None = 0

    def plan_product(self, given: Operands) -> Grouping:
        if self.group_list_type is not None:
            given.check_option("group_list_type", (0, 1))
        given.require("group_list")
        grouping = plan_grouping(given, is_fused=True)
        if grouping.groups > _MAX_GROUPS:
            raise given.refusal("group_list", f"must have at most {_MAX_GROUPS} entries", grouping.groups)
        return grouping


def check_quantized(given: Operands) -> None:
    if given["x"].is_floating_point() and given["x"].itemsize > 1:
        raise given.refusal("x", "must hold quantised codes", given.element_type("x"))


def check_reserved(given: Operands, *roles: str) -> None:
    for role in roles:
        if given[role] is not None:
            raise given.refusal(role, "must be None, as it is reserved", "a tensor")
