"""What the three products of tensor parallelism share: their operands, and the product on one rank."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, HALVES, Operands, VendorOperator, limit
from uncann.ascend.device.distributed.meeting import Meeting
from uncann.ascend.dtypes import torch_name
from uncann.ascend.operators.collective import groups
from uncann.ascend.operators.matmul import factors, products
from uncann.ascend.operators.matmul.elements import decoded
from uncann.ascend.operators.matmul.factors import E2M1, INTEGERS, Product, Side
from uncann.ascend.operators.matmul.quant_modes import check_groups, refuse_tensors, unpack_group_size
from uncann.ascend.operators.matmul.trans_quant_param import pack
from uncann.ascend.settings import ASCEND_950
from uncann.mx.formats import BLOCK

TILE = 128
FLOAT_CODES = (*factors.FP8, factors.HIFLOAT8, E2M1)
SCALES_IN_TORCH = "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None"
DTYPES_IN_TORCH = (
    "int[]? group_sizes=None, bool amax_output=False, int? y_dtype=None, int? x1_dtype=None, int? x2_dtype=None, "
    "int? x1_scale_dtype=None, int? x2_scale_dtype=None, str? comm_mode=None"
)
OPERANDS_IN_C = "x1, x2, bias?, x1Scale?, x2Scale?, quantScale?, int64_t blockSize, const char* group"
TURNS_IN_C = "int64_t commTurn, int64_t streamMode"
NAMES_IN_C: dict[str, Any] = {"hcom": "group", "y": "output"}

_DEPTHS = range(256, 65535)


class Sharded(VendorOperator):
    bias_first: ClassVar[bool] = True
    """Whether the bias of FP8 and hifloat8 operands comes before their scales."""

    x1: Tensor
    x2: Tensor
    hcom: str
    bias: Tensor | None = None
    x1_scale: Any = None
    x2_scale: Any = None
    output_dtype: Any = None
    x1_dtype: int | None = None
    x2_dtype: int | None = None
    x1_scale_dtype: int | None = None
    x2_scale_dtype: int | None = None
    group_sizes: Sequence[int] | None = None
    comm_turn: int = 0
    comm_mode: str | None = None
    # Only C has these.
    group_size: int = 0
    stream_mode: int = 1

    packs = False
    """Whether the two scales are multiplied first, and then packed."""

    def left_scale(self) -> Any:
        """The scale of `x1`. MX scales take its batch, if they lack it."""
        scale, batch = self.x1_scale, self.x1.shape[:-1]
        is_flat = scale is not None and scale.itemsize == 1 and scale.ndim == self.x1.ndim == 3
        return scale.unflatten(0, batch) if is_flat and scale.shape[0] == batch[0] * batch[1] else scale

    def sides(self, given: Operands) -> tuple[Side, Side]:
        return (
            Side.of(given, "x1", "x1_scale", k_dim=-1)._replace(scale=self.left_scale()),
            Side.of(given, "x2", "x2_scale", k_dim=-2),
        )

    def check_options(self, given: Operands, modes: Collection[str]) -> None:
        groups.check_name(given, "hcom")
        given.check_option("stream_mode", (1,))
        if self.comm_turn < 0:
            raise given.refusal("comm_turn", "must be 0 or more", self.comm_turn)
        if self.comm_mode is not None:
            given.check_option("comm_mode", modes, f"on the {self.chip}")
        if given.has("group_size"):
            self.group_sizes = unpack_group_size(self.group_size)

    def plan_floats(self, given: Operands, bias_dtypes: Collection[torch.dtype] = ()) -> Product:
        dtype, case = self.x1.dtype, f"for operands of {torch_name(self.x1.dtype)}"
        given.check_dtype((dtype,), "x2")
        given.check_dtype((dtype, *bias_dtypes), "bias")
        refuse_tensors(given, case, "x1_scale", "x2_scale")
        for side in (sides := self.sides(given)):
            factors.kind_of(given, side)  # which refuses a dtype argument that says otherwise
        return Product(*factors.plain_matrices(*sides), dtype)

    def plan_codes(self, given: Operands, kinds: Collection[str], token_shapes: Sequence[Sequence[int]]) -> Product:
        """Plan a product of codes.

        `token_shapes` are those that `x1_scale` may have, unless the scales are in blocks.
        """
        x1, x2 = self.sides(given)
        kind = factors.describe(given, x1, kinds, f"on the {self.chip}").kind
        if kind not in INTEGERS and self.output_dtype is None and not given.in_c:
            raise given.refusal("output_dtype", f"must be given for operands of {kind}", None)
        if factors.is_mx(given, x1, x2):
            product = factors.plan_mx(given, x1, x2)
            if product.is_mixed:
                raise given.refusal("x2", f"must be FP8 beside {x1.name} of FP8", E2M1)
            check_groups(given, (1, 1, BLOCK), "for MX operands")
            given.check_dtype((torch.float32,), "bias")
            return product
        factors.describe(given, x2, factors.FP8 if kind in factors.FP8 else (str(kind),), f"beside {x1.name} of {kind}")
        outputs = HALVES if kind in INTEGERS else FLOATS
        left, right, dtype = factors.plan_scaled(given, x1, x2, (given.name("bias"), self.bias), outputs)
        if kind in INTEGERS or self.x1_scale is None or self.x1_scale.ndim < 2:
            check_groups(given, (0, 0, 0), "unless the scales are in blocks")
            given.check_shape("x1_scale", *token_shapes)
            given.check_shape("x2_scale", (1, right.size), (right.size,), (1,))
            return Product(left, right, dtype)
        check_groups(given, (TILE,) * 3, case := "for scales in blocks")
        refuse_tensors(given, case, "bias")
        given.check_dtype((torch.float32,), "x2_scale")
        return Product(factors.in_blocks(x1, left, (TILE, TILE)), factors.in_blocks(x2, right, (TILE, TILE)), dtype)

    def multiply(self, product: Product, x: Tensor, x_scale: Any, out: Tensor, **antiquant: Tensor | None) -> None:
        """This rank's product.

        `x` is `x1` or its like, and `out` is `[rows, N]`. `antiquant` may give the weight's `scale` and `offset`.
        """
        left, right, _ = product
        if not out.numel():
            return
        scale: Any = antiquant.get("scale", self.x2_scale)
        offset = antiquant.get("offset")
        if not (right.fmt or right.block):
            scale, offset = (None if each is None or not each.numel() else each.flatten() for each in (scale, offset))
        rows = products.activations(x, x_scale, left).flatten(0, -2)
        token_scale = None if left.fmt or left.block or not left.kind else x_scale
        bias = self.bias if self.bias is not None and self.bias.numel() else None
        if self.packs:
            scale, token_scale = pack(scale * x_scale), None
        if self.bias_first and bias is not None and left.kind in FLOAT_CODES and scale.is_floating_point():
            products.finish((rows @ decoded(self.x2, right)).add_(bias), token_scale, scale, None, out)
        else:
            products.multiply(rows, token_scale, self.x2, scale, right, bias, out, offset)


def summed(meeting: Meeting, partial: Tensor) -> Tensor:
    """This rank's share of the rows, summed over the ranks in float32. Alone, it is `partial` itself."""
    if meeting.size == 1:
        return partial
    counts = [len(share) for share in partial.tensor_split(meeting.size)]
    _, (shares,) = meeting.all_to_all(counts, partial)
    return shares.view(meeting.size, counts[meeting.rank], partial.shape[1]).sum(0, dtype=torch.float32)


class Sequenced(Sharded):
    """The two operators whose collective cuts the rows of the result, or of `x1`, into equal shares."""

    integer_kinds: ClassVar[Collection[str]]
    """The kinds of integer operands that the 910B takes."""

    world_size: int = 0
    """The size of the group. C has no such argument, and asks the group."""
    quant_scale: Tensor | None = None
    block_size: int = 0
    amax_output: bool = False

    def _plan_size(self, given: Operands) -> None:
        if given.in_c:
            self.world_size, given.varies = groups.link_of(given, "hcom").size, True
        sizes = (2, 4, 8, 16, 32, *([64] if given.in_c or given.has("amax_output") else []))
        groups.check_size(given, "hcom", "world_size", sizes)

    def uses_vector_cores(self) -> bool:
        """Whether the call is in the mode "aiv"."""
        return self.comm_mode == "aiv"

    def plan_product(self, given: Operands) -> Product:
        is_950 = self.chip == ASCEND_950
        self.check_options(given, ("ai_cpu", "ccu" if is_950 else "aiv"))
        self._plan_size(given)
        given.check_rank((2,), "x1", "x2")
        if factors.is_transposed(self.x1):
            raise given.refusal("x1", "must not be transposed", f"strides {self.x1.stride()}")
        refuse_tensors(given, "as it is reserved", "quant_scale", "amax")
        given.check_option("block_size", (0,))
        given.check_option("amax_output", (False,))

        is_base = not (given.in_c or given.has("amax_output"))
        if self.x1.dtype in HALVES or not given.has("x2_scale"):
            given.check_dtype(HALVES, "x1")
            if not is_base and self.output_dtype is not None:
                given.choose_dtype("output_dtype", {torch_name(self.x1.dtype): None})
            product = self.plan_floats(given, (torch.float32,) if self.uses_vector_cores() else ())
        else:
            if is_base and self.x2_scale is not None:
                is_packed = self.x2_scale.dtype == torch.int64
                self.output_dtype = torch.float16 if is_packed else self.output_dtype or torch.bfloat16
            rows = self.x1.shape[0]
            kinds, shapes = (FLOAT_CODES, [(1,)]) if is_950 else (self.integer_kinds, [(rows, 1), (rows,)])
            product = self.plan_codes(given, kinds, shapes)
            if is_950:
                given.require("x1_scale", why=f" on the {self.chip}")
                by_tensor = self.x1_scale.ndim == 1 and self.x2_scale.is_floating_point()
                self.packs = by_tensor and (self.bias_first or self.bias is None)
            elif not self.uses_vector_cores():
                raise given.refusal("comm_mode", "must be 'aiv' for integer operands", repr(self.comm_mode))
        given.check_shape("bias", (product.right.size,))
        self.product = product
        return product

    def meet(self, **terms: Any) -> Meeting:
        return groups.meet(self.given, "hcom", terms)

    @limit("ops-transformer: mc2/all_gather_matmul/op_host/op_api/aclnn_all_gather_matmul.cpp")
    def depth(self, given: Operands) -> None:
        """K is from 256 to 65534, unless `comm_mode` is `"aiv"`."""
        if not self.uses_vector_cores() and (depth := self.product.left.depth) not in _DEPTHS:
            raise given.refusal("x1", f"must have a K from {_DEPTHS[0]} to {_DEPTHS[-1]}", depth)
