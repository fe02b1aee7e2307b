"""An all-gather of the rows, and then their product."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Packed, Placeholder, Sample, Spec, Torch, normal, vendor
from uncann.ascend.device.distributed.links import ALONE
from uncann.ascend.operators.collective import groups, sharded
from uncann.ascend.operators.matmul.sample_operands import e4m3, int8, scales
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID
from uncann.runtime.transfer import as_bits

_FIRST = f"Tensor self, Tensor x2, str hcom, int world_size, *, {sharded.SCALES_IN_TORCH}"
_OPTIONS = "int gather_index=0, bool gather_output=True, int comm_turn=0"


@vendor(
    Torch(
        f"npu_all_gather_base_mm({_FIRST}, {_OPTIONS}, ScalarType? output_dtype=None, str? comm_mode=None) "
        "-> (Tensor, Tensor)",
        returns=("y", "gather_out"),
        x1="self",
    ),
    Torch(
        f"npu_all_gather_quant_mm({_FIRST}, Tensor? quant_scale=None, int block_size=0, {_OPTIONS}, "
        f"{sharded.DTYPES_IN_TORCH}) -> (Tensor, Tensor, Tensor)",
        x1="self",
        output_dtype="y_dtype",
    ),
    C(
        f"AllGatherMatmulV2({sharded.OPERANDS_IN_C}, int64_t gatherIndex, {sharded.TURNS_IN_C}, int64_t groupSize, "
        "const char* commMode, aclTensor* output, aclTensor* gatherOut?, aclTensor* amaxOut?)",
        **sharded.NAMES_IN_C,
    ),
    C(
        f"AllGatherMatmul(x1, x2, bias?, const char* group, int64_t gatherIndex, {sharded.TURNS_IN_C}, output, "
        "gatherOut?)",
        **sharded.NAMES_IN_C,
    ),
)
class AllGatherMatmul(sharded.Sequenced):
    """`y = all_gather(x1) @ x2 + bias`, where `x1` is the first argument, `[M, K]`, and `x2` is `[K, N]`.

    `y` is `[W * M, N]`. The second result is the gathered `[W * M, K]`, or is empty with `gather_output=False`. W is a
    power of two from 2 to 32, or to 64 for `npu_all_gather_quant_mm`. `x2` may be a transposed view, and `x1` may not.

    | Operands | Chip | `x1_scale` | `x2_scale` | `bias`, `[N]` |
    |---|---|---|---|---|
    | float16 or bfloat16 | Both | None | None | Their dtype |
    | int8 or int4 | 910B | float32 `[M, 1]`, or None | float32 or packed int64 `[1, N]` | A float |
    | FP8 or hifloat8 | 950 | float32 `[1]` | float32 `[1]` | float32 |
    | The same, in blocks | 950 | float32 `[ceil(M/128), ceil(K/128)]` | float32 `[ceil(K/128), ceil(N/128)]` | None |
    | MXFP8 or MXFP4 | 950 | E8M0 `[M, ceil(K/64), 2]` | E8M0 `[ceil(K/64), N, 2]` | float32 |

    The products and the dtype arguments are those of [`npu_quant_matmul`](matmul.md#npu_quant_matmul), and `x1_scale`
    is gathered with `x1`. Scales for a whole tensor differ: each rank applies the product of its own two to all rows.
    That keeps 10 bits of its mantissa, and **scales the `bias` too**.

    Codes give `y_dtype`: float16, bfloat16 or, on the 950, float32. `output_dtype` is the same, but defaults to
    bfloat16, and is float16 beside packed scales. `comm_mode` is `"ai_cpu"`, on the 950 also `"ccu"`, and on the 910B
    also `"aiv"`, which integers need. The vendor reserves `gather_index`, `quant_scale`, `block_size` and
    `amax_output`, so they keep their defaults, and the third result is None.

    ```python
    x, weight = torch.randn(4, 256).bfloat16().npu(), torch.randn(8, 256).bfloat16().npu()
    y, gathered = torch_npu.npu_all_gather_base_mm(x, weight.T, "alone", 1)
    assert y.shape == (4, 8) and torch.equal(gathered, x)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/AllGatherBaseMatmulKernelNpuOpApi.cpp",
        "op-plugin: op_plugin/ops/opapi/AllGatherQuantMatmulKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_all_gather_base_mm.md",
        "ops-transformer: mc2/all_gather_matmul",
        "ops-transformer: mc2/all_gather_matmul_v2/docs/aclnnAllGatherMatmulV2.md at b01d25b",
        "ops-transformer: mc2/all_gather_matmul_v2/op_api/aclnn_all_gather_matmul_v2.cpp at 7e2efa8",
        "ops-transformer: mc2/common/tests/assets/golden_utils.py, after that commit",
    )
    integer_kinds = ("int8", "int4")

    gather_index: int = 0
    gather_output: bool = True

    def plan(self, given: Operands) -> Outputs:
        product = self.plan_product(given)
        given.check_option("gather_index", (0,))
        rows, width = self.world_size * self.x1.shape[0], self.x1.shape[1]
        is_wanted = given["gather_out"] is not None and 0 not in given["gather_out"].shape
        gathered: Spec | Packed | Placeholder = Spec((rows, width), self.x1.dtype)
        if not (is_wanted if given.in_c else self.gather_output):
            gathered = Placeholder((0,), self.x1.dtype)
        elif given.in_c and self.x1.itemsize == 1:
            gathered = Packed((rows, width), torch.uint8, given.element_type("x1"))
        return {"y": Spec((rows, product.right.size), product.dtype), "gather_out": gathered}

    def compute(self, y: Tensor, gather_out: Tensor | None, amax: None) -> None:
        left, scale = self.product.left, self.x1_scale
        by_row = bool(left.fmt) or (left.kind in self.integer_kinds and scale is not None)
        with self.meet(M=len(self.x1)) as meeting:
            groups.check_place(self.given, "hcom", "world_size")
            x, *others = meeting.all_gather(self.x1, *([scale] if by_row else []))
            if left.block:  # each rank's rows begin a block
                x, scale = x.unflatten(0, (meeting.size, -1)), meeting.all_gather(scale[None])[0]
        self.multiply(self.product, x, others[0] if by_row else scale, y)
        if gather_out is not None:
            as_bits(gather_out).copy_(as_bits(x).flatten(0, -2))

    @staticmethod
    def samples() -> Iterator[Sample]:
        def sample(common: dict[str, Any], **changes: Any) -> Sample:
            return Sample(common, in_c={"world_size": ..., "output_dtype": ...}, **changes)

        plain = {"x1": normal(3, 256), "x2": normal(5, 256).T, "hcom": ALONE, "world_size": 1}
        coded = plain | {"output_dtype": torch.bfloat16}
        integers = coded | {"x1": int8(3, 40), "x2": int8(40, 5), "x1_scale": scales(3, 1), "x2_scale": scales(1, 5)}
        yield sample(plain, bias=normal(5))
        yield sample(integers, chip=ASCEND_910B, comm_mode="aiv")
        yield sample(coded, x1=e4m3(3, 256), x2=e4m3(256, 5), x1_scale=scales(1, 2), x2_scale=scales(2, 1))
        yield sample(plain, x1=normal(3, 8), x2=normal(8, 5), exceeds="depth")
        yield sample(integers, chip=ASCEND_910B, refused=(INVALID, "comm_mode"))
        yield sample(plain, x1=normal(256, 3).T, refused=(INVALID, "x1"))
        yield Sample(plain, hcom="group", world_size=3, refused=(INVALID, "world_size"))
