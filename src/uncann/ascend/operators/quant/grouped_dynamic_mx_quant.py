"""The MX quantiser whose blocks lie along the tokens, and start anew with each expert."""

import reprlib
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    HALVES,
    C,
    DType,
    Operands,
    Outputs,
    Sample,
    Torch,
    VendorOperator,
    normal,
    vendor,
)
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.operators.quant.codes import FP8
from uncann.ascend.operators.quant.mx_quantizer import MXQuantizer, check_dst_type_max
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, WRONG_CHIP
from uncann.mx import paired
from uncann.mx.formats import BLOCK, FORMATS, ROUNDINGS, Rounding

_C_INPUTS = "x, groupIndex, const char* roundMode, int64_t dstType, int64_t blocksize"
_SCALE_OF_ONE = 127


@vendor(
    Torch(
        'npu_grouped_dynamic_mx_quant(Tensor x, Tensor group_index, *, str round_mode="rint", int dst_type=23, '
        "int blocksize=32, int? scale_alg=0, float? dst_type_max=0.0) -> (Tensor, Tensor)"
    ),
    C(f"GroupedDynamicMxQuant({_C_INPUTS}, y, mxscale)", chip_status=WRONG_CHIP),
    C(f"GroupedDynamicMxQuantV2({_C_INPUTS}, int64_t scaleAlg, double dstTypeMax, y, mxscale)", chip_status=WRONG_CHIP),
)
class GroupedDynamicMxQuant(VendorOperator):
    """`npu_dynamic_mx_quant` with `axis=0` on each group of rows, so that no block holds tokens of two experts.

    It prepares the operands of the experts' weight gradient, `npu_grouped_matmul` with `group_type=2`. `x` is `[M, N]`,
    float16 or bfloat16. `group_index` is `[G]` and int32, and holds the running totals of the groups' rows. The last
    should be `M`. uncann gives zeros for the rows after it, and refuses totals that fall or exceed `M`.

    `mxscale` is `[M // 64 + G, N, 2]`. Group `g`, whose first row is `start`, has its pairs of scales from entry
    `start // 64 + g` on. The chip does not write the entries between two groups. Here they hold 127, the scale of 1.

    **The default format is E5M2.** `blocksize` is 32. The formats, `round_mode`, `scale_alg` and `dst_type_max` are
    those of `npu_dynamic_mx_quant`, and rule 2 also takes E1M2, with a `dst_type_max` of 0 or from 1.75 to 3.5.
    `aclnnGroupedDynamicMxQuant` gives only FP8.

    ```python
    x, totals = torch.randn(100, 8).bfloat16().npu(), torch.tensor([30, 100], dtype=torch.int32).npu()
    y, mxscale = torch_npu.npu_grouped_dynamic_mx_quant(x, totals, dst_type=torch.float8_e4m3fn)
    assert y.shape == (100, 8) and mxscale.shape == (3, 8, 2)
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/ops/opapi/GroupedDynamicMxQuantKernelNpuOpApi.cpp",
        "ops-nn: quant/grouped_dynamic_mx_quant",
    )

    x: Tensor
    group_index: Tensor
    round_mode: Rounding
    dst_type: int
    blocksize: int
    scale_alg: int | None = 0
    dst_type_max: float | None = 0.0

    def plan(self, given: Operands) -> Outputs:
        formats = mx.MX_FORMATS if given.has("scale_alg") else {name: mx.MX_FORMATS[name] for name in FP8}
        fmt = given.choose_dtype("dst_type", formats)
        given.check_dtype(HALVES, "x")
        given.check_dtype((torch.int32,), "group_index")
        given.check_rank((2,), "x")
        given.check_rank((1,), "group_index")
        given.check_not_empty("group_index")
        given.check_option("blocksize", (BLOCK,))
        mx.check_packs(given, "x", self.x.shape[1], fmt)
        is_fp4, case = FORMATS[fmt].bits == 4, f"for {fmt.upper()}"
        given.check_option("round_mode", ROUNDINGS if is_fp4 else ("rint",), case)
        given.check_option("scale_alg", (0, 2) if is_fp4 else (0, 1), case)
        if is_fp4:
            check_dst_type_max(given, fmt)
        self.quantizer = MXQuantizer.of(fmt, self.round_mode, self.scale_alg, self.dst_type_max)
        y, mxscale = mx.quantized(self.x.shape, fmt, 0)
        pairs = self.x.shape[0] // (2 * BLOCK) + self.group_index.shape[0]
        return {"y": y, "mxscale": mxscale._replace(shape=(pairs, self.x.shape[1], 2))}

    def _groups(self) -> list[tuple[int, int]]:
        totals = self.group_index.tolist()
        groups = list(zip([0, *totals], totals, strict=False))
        if totals[-1] > len(self.x) or any(stop < start for start, stop in groups):
            expected = f"must hold running totals that never fall, from 0 to the {len(self.x)} rows of x"
            raise self.given.refusal("group_index", expected, reprlib.repr(totals))
        return groups

    def compute(self, y: Tensor, mxscale: Tensor) -> None:
        groups, codes = self._groups(), mx.as_bytes(y)
        scales = mxscale.new_full((2 * len(mxscale), self.x.shape[1]), _SCALE_OF_ONE)
        for group, (start, stop) in enumerate(groups):
            first, blocks = 2 * (start // (2 * BLOCK) + group), -((start - stop) // BLOCK)
            if blocks:
                self.quantizer.fill(self.x[start:stop], 0, codes[start:stop], scales[first : first + blocks])
            if blocks % 2:
                scales[first + blocks] = 0
        codes[groups[-1][1] :] = 0
        paired.pair_into(mxscale, scales, 0)

    @staticmethod
    def samples() -> Iterator[Sample]:
        fp8 = {"x": normal(70, 4), "round_mode": "rint", "dst_type": DType("float8_e4m3fn"), "blocksize": 32}
        fp8 |= {"group_index": torch.tensor([3, 3, 70], dtype=torch.int32)}
        yield Sample(fp8)
        yield Sample(fp8, dst_type=DType("float4_e1m2fn_x2"), scale_alg=2, dst_type_max=1.875)
        yield Sample(fp8, group_index=torch.tensor([3, 2, 70], dtype=torch.int32), refused=(INVALID, "group_index"))
