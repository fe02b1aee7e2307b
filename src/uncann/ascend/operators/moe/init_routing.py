"""Sorting the tokens' copies by expert for inference, with the experts' counts, and quantising them on the way."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    C,
    Operands,
    Outputs,
    Packed,
    Placeholder,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.moe import copies, quant_modes
from uncann.ascend.operators.moe.quant_modes import DYNAMIC, INT4, MODES_OF_THE_950, NONE, STATIC
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, NO_KERNEL, NULL, TILING
from uncann.runtime.checks import either

_TOTALS, _COUNTS, _PAIRS = 0, 1, 2
_MAX_EXPERTS = 1 << 16
"""The most experts. This limit is our own, as each expert gets a count."""

_FP4 = "float4_e2m1fn_x2"
_WITH_MX_SCALES = ("float8_e5m2", "float8_e4m3fn", _FP4)

_ADAPTER = "op-plugin: op_plugin/ops/opapi/MoeInitRoutingV2KernelNpuOpApi.cpp"
_PAGE = "ops-transformer: moe/moe_init_routing_v3/docs at 307cfaf2"
_TILING = "ops-transformer: moe/moe_init_routing_v3/op_host/moe_init_routing_v3_tiling_arch35.cpp at 7713a8ba"


@vendor(
    Torch(
        "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, "
        "SymInt active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, "
        "int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, int quant_mode=-1, "
        "int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    C(
        "MoeInitRoutingV3(x, expertIdx, scaleOptional, offsetOptional, int64_t activeNum, int64_t expertCapacity, "
        "int64_t expertNum, int64_t dropPadMode, int64_t expertTokensNumType, bool expertTokensNumFlag, "
        "int64_t quantMode, const aclIntArray* activeExpertRangeOptional, int64_t rowIdxType, expandedXOut, "
        "expandedRowIdxOut, expertTokensCountOrCumsumOut, expandedScaleOut)",
        shape_status=TILING,
        counts="expertTokensCountOrCumsumOut",
    ),
)
class MoeInitRoutingV3(VendorOperator):
    """Sorts the copies of `x` `[T, H]` by `expert_idx` `[T, k]`, and returns `rows, index, counts, scales`.

    It drops the copies whose expert is outside `active_expert_range`, which defaults to `[0, expert_num]`. `rows` still
    has `T * k` rows, the unused ones last. They hold zeros here; do not rely on that on an NPU.

    | Option | Values |
    |---|---|
    | `row_idx_type` | 0: the int32 `index` has each copy's row, or -1. 1: each row's copy, then the dropped copies |
    | `expert_tokens_num_type` | The int64 `counts` of the experts in range. 0: running totals. 1: counts. 2: \
`(expert, count)` for those in use, padded with zeros to `expert_num` pairs |
    | `expert_tokens_num_flag` | It needs `expert_num` or a range. With either, PyTorch gets `counts` without it too |
    | `expert_num` | At most 65536 |
    | `active_num` | -1 and 0 keep all rows. On the 910B, a positive number keeps so many at most |
    | `drop_pad_mode` | With 1, `rows` is `[expert_num, expert_capacity, H]`: each expert's first copies, then zeros. \
`counts` includes those that did not fit. It needs all experts, `row_idx_type=0` and counts of type 1, and on the 950 \
tokens without MX scales and `quant_mode=-1`. Otherwise `expert_capacity` has no effect |

    | `quant_mode` | `x` | `rows` | `scales` |
    |---|---|---|---|
    | -1 | Float or int8. On the 950, hifloat8 too | As `x` | Each row's entry of a float32 `scale` `[T]`, or zeros |
    | -1 | FP8 or FP4, on the 950 | As `x` | Each row's entries of `scale` `[T, ceil(H / 64), 2]`, as uint8, or zeros |
    | 0 | Float | int8 of `x * scale + offset`, each float32 `[1]`. The 950 computes in float16 | Zeros |
    | 1 | Float | int8 of `x * scale / scales`. The optional float32 `scale` has one row, or one for each expert in \
range | float32: the largest magnitude in each row of `x * scale`, over 127 |
    | 2, 3 | 16 bits, on the 950 | MXFP8 in E5M2 and in E4M3 | `float8_e8m0fnu` `[T * k, 2 * ceil(H / 64)]` |
    | 16, 17 | The same | As 2 and 3, with a block's largest magnitude taken as at least 1e-4 | The same |
    | 4, 5 | The same | E5M2 and E4M3, with a scale for each 128 | float32 `[T * k, ceil(H / 128)]`: the largest \
magnitude over the format's, rounded up to a power of two |
    | 14, 15 | The same | As 4 and 5, with the largest magnitude taken as at least 1e-4 | The same |
    | 11, 12 | The same | As 4 and 5, with scales that are not rounded | float32 `[T * k, ceil(H / 256), 2]` |
    | 6, 7 | The same | hifloat8, as uint8, of `x`, and of `x * scale` with a float32 `scale` `[1]` | Zeros |
    | 8 | The same | hifloat8 of `x / scales` | float32: each row's largest magnitude, over 32768 |
    | 13 | bfloat16 or float32, on the 950 | As 1 with at most one row of `scale`, in int4, two to a uint8 | float32: \
the largest magnitude, over 7 |
    | 9 | 16 bits, on the 950 | MXFP4, as from `npu_dynamic_mx_quant` | uint8 `[T * k, ceil(H / 64), 2]` |

    `x_dtype` says that a uint8 `x` holds hifloat8 or FP4. A mode ignores a `scale` or `offset` that it has no use for.

    MXFP8 rounds each scale up, as `npu_dynamic_mx_quant` does with `scale_alg=1`: a block of 1.875 gives 240 in E4M3,
    with the scale byte 120. The largest magnitude is first cut to bfloat16. Where it is so small that the byte would
    be 0, uncann gives that, and the chip gives 1 unless the block is all zeros. `npu_grouped_matmul` takes
    `scales.view(len(rows), -1, 2)` as its `per_token_scale`.

    ```python
    x, experts = torch.randn(16, 64).npu(), torch.randint(8, (16, 2)).int().npu()
    options = {"expert_num": 8, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, index, counts, scales = torch_npu.npu_moe_init_routing_v2(x, experts, quant_mode=1, **options)
    assert rows.dtype == torch.int8 and counts.sum() == 32
    ```
    """

    sources = (
        _ADAPTER,
        "op-plugin: test/test_custom_ops/test_npu_moe_init_routing_v2.py",
        _PAGE,
        _TILING,
        "ops-transformer: moe/moe_init_routing_v3/tests/assets/golden.py at 1e9205fb",
        "ops-transformer: moe/moe_init_routing_v3/op_kernel at ed1983dd",
    )

    x: Tensor
    expert_idx: Tensor
    scale: Tensor | None = None
    offset: Tensor | None = None
    active_num: int = -1
    expert_capacity: int = -1
    expert_num: int
    drop_pad_mode: int = 0
    expert_tokens_num_type: int = _TOTALS
    expert_tokens_num_flag: bool
    quant_mode: int = NONE
    active_expert_range: list[int] | None = None
    row_idx_type: int = 0
    x_dtype: int | None = None

    def _experts_in_range(self, given: Operands) -> range | None:
        """The experts whose copies are kept, or None if the call does not say how many experts there are."""
        given.check_between("expert_num", -1, _MAX_EXPERTS, status=TILING)
        if not (bounds := self.active_expert_range):
            return range(self.expert_num) if self.expert_num > 0 else None
        most = self.expert_num if self.expert_num > 0 else _MAX_EXPERTS
        if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= most:
            expected = f"must be [start, end] with 0 <= start < end <= {most}"
            raise given.refusal("active_expert_range", expected, list(bounds), TILING)
        return range(*bounds)

    def _plan_counts(self, given: Operands) -> Spec | Placeholder:
        given.check_option("expert_tokens_num_type", (_TOTALS, _COUNTS, _PAIRS), status=TILING)
        if self.expert_tokens_num_flag and self.experts is None:
            expected = f"must be positive with {given.name('expert_tokens_num_flag')}"
            raise given.refusal("expert_num", expected, self.expert_num, TILING)
        count = len(self.experts or ())
        shape = (max(self.expert_num, count), 2) if self.expert_tokens_num_type == _PAIRS else (count,)
        return (Placeholder if given.in_c and not self.expert_tokens_num_flag else Spec)(shape, torch.int64)

    def _count_padded_rows(self, given: Operands) -> int:
        case = f"with {given.name('drop_pad_mode')}=1"
        given.check_between("expert_num", 1, _MAX_EXPERTS, status=TILING)
        given.check_between("expert_capacity", 1, self.x.shape[0], status=TILING)
        given.check_not_empty("expert_idx")
        if self.experts != range(self.expert_num):
            raise given.refusal("active_expert_range", f"must hold all {case}", self.active_expert_range, TILING)
        given.check_option("row_idx_type", (0,), case, status=TILING)
        if self.expert_tokens_num_flag:
            given.check_option("expert_tokens_num_type", (_COUNTS,), case, status=TILING)
        if self.chip in ONLY_950:
            given.check_option("quant_mode", (NONE,), f"{case} on the {self.chip}", status=TILING)
        return self.expert_num * self.expert_capacity

    def _count_rows(self, given: Operands) -> int:
        given.check_option("drop_pad_mode", (0, 1), status=TILING)
        if self.drop_pad_mode:
            return self._count_padded_rows(given)
        count = self.expert_idx.numel()
        if self.active_num in (-1, 0) or self.active_num >= count:
            return count
        if self.active_num < 0 or self.chip in ONLY_950:
            expected = f"must be -1 or {count} on the {self.chip}" if self.chip in ONLY_950 else "must be at least -1"
            raise given.refusal("active_num", expected, self.active_num, TILING)
        return self.active_num

    def _element_type(self, given: Operands) -> str:
        """The element type of an `x` that is not quantised here."""
        names = ["float16", "bfloat16", "float32", "int8"]
        if self.chip in ONLY_950:
            names += ["hifloat8"] if self.drop_pad_mode else ["hifloat8", *_WITH_MX_SCALES]
        own = given.element_type("x")
        if self.x_dtype is not None:
            held = [name for name in names if name == own or (own == "uint8" and name in ("hifloat8", _FP4))]
            own = given.choose_dtype("x_dtype", {name: name for name in held}) if held else own
        if own not in names:
            raise given.refusal("x", f"dtype must be {either(map(str.upper, names))} on the {self.chip}", own.upper())
        return own

    def _check_scale(self, given: Operands, *shapes: tuple[int, ...]) -> None:
        if self.x.shape[0] or given.in_c:  # torch_npu does not call the chip for no tokens
            given.check_shape("scale", *shapes, status=TILING)

    def _plan_plain(self, given: Operands, rows: int) -> tuple[Packed, Spec | Packed | None]:
        (tokens, width), holds = self.x.shape, self._element_type(given)
        values = Packed((rows, width), self.x.dtype, holds)
        if self.scale is None:
            return values, None
        if holds not in _WITH_MX_SCALES:
            given.check_dtype((torch.float32,), "scale")
            self._check_scale(given, (tokens,))
            return values, Spec((rows,), torch.float32)
        _, scales = mx.quantized((rows, 2 * width if holds == _FP4 else width), mx.MX_FORMATS[holds])
        given.check_dtype(mx.SCALE_DTYPES, "scale")
        self._check_scale(given, (tokens, *scales.shape[1:]))
        return values, scales

    def _plan_int8(self, given: Operands, rows: int) -> tuple[Packed, Spec | None]:
        """The int8 rows and their scales. The vendor lets an int8 `x` pass too, though the results mean nothing."""
        is_static, width = self.quant_mode == STATIC, self.x.shape[1]
        given.check_dtype(FLOATS if is_static and self.chip in ONLY_950 else (*FLOATS, torch.int8), "x")
        given.check_dtype((torch.float32,), "scale", "offset")
        if is_static:
            given.require("scale", "offset", why=f" with {given.name('quant_mode')}={STATIC}")
            given.check_shape("scale", (1,), status=TILING)
            given.check_shape("offset", (1,), status=TILING)
        else:
            self._check_scale(given, (1, width), (len(self.experts or range(1)), width))
        return Packed((rows, width), torch.int8, "int8"), None if is_static else Spec((rows,), torch.float32)

    def _plan_rows(self, given: Operands, rows: int) -> tuple[Packed, Spec | Packed | None]:
        """The rows as a matrix, and their scales if there are any."""
        given.check_option("quant_mode", (NONE, STATIC, DYNAMIC, *MODES_OF_THE_950), status=TILING)
        if self.quant_mode == NONE:
            return self._plan_plain(given, rows)
        if self.quant_mode != INT4 and given.dtype_name("x_dtype") in ("int4", _FP4):
            expected = "must not have 4 bits here: INT4 dynamic quantization uses quant_mode=13, and FP4 quant_mode=9"
            raise given.refusal("x_dtype", expected, self.x_dtype)
        if self.quant_mode in MODES_OF_THE_950:
            return quant_modes.plan_for_950(given, rows)
        return self._plan_int8(given, rows)

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(copies.ID_DTYPES, "expert_idx")
        given.check_rank((2,), "x", "expert_idx", status=TILING)
        given.check_shape("expert_idx", (self.x.shape[0], self.expert_idx.shape[1]), status=TILING)
        given.check_option("row_idx_type", (0, 1), status=TILING)
        self.experts = self._experts_in_range(given)
        values, scales = self._plan_rows(given, rows := self._count_rows(given))
        if self.drop_pad_mode:
            values = values._replace(shape=(self.expert_num, self.expert_capacity, values.shape[1]))
        return {
            "expanded_x": values,
            "expanded_row_idx": Spec((self.expert_idx.numel(),), torch.int32),
            "counts": self._plan_counts(given),
            "expanded_scale": scales or Placeholder((rows,), torch.float32),
        }

    def _quantized(self) -> tuple[Tensor, Tensor | None]:
        """Each token's row and its scales. A token is quantised once, before it is copied to its experts."""
        if self.quant_mode == NONE:
            return self.x, self.scale
        if self.quant_mode in MODES_OF_THE_950:
            return quant_modes.quantize_for_950(self.x, self.quant_mode, self.scale)
        assert self.scale is not None and self.offset is not None
        arithmetic = torch.float16 if self.chip in ONLY_950 else torch.float32
        return quant_modes.quantize_static(self.x, self.scale, self.offset, arithmetic), None

    def _fill_rows(self, routes: copies.Routes, rows: Tensor, scales: Tensor | None) -> None:
        if self.quant_mode == DYNAMIC and scales is not None:
            first = self.experts.start if self.experts else 0
            quant_modes.route_dynamic(self.x, routes, self.scale, first, rows, scales)
            return
        for each_token, out in zip(self._quantized(), (rows, scales), strict=True):
            if each_token is not None and out is not None:
                routes.gather(each_token, out)

    def _fill_counts(self, routes: copies.Routes, counts: Tensor) -> None:
        if self.expert_tokens_num_type != _PAIRS:
            counts.copy_(routes.totals if self.expert_tokens_num_type == _TOTALS else routes.counts)
            return
        each = routes.counts
        idle, order = (each == 0).to(torch.uint8).sort(stable=True)
        pairs = torch.stack([order + (self.experts.start if self.experts else 0), each[order]], 1)
        counts.zero_()[: len(pairs)] = pairs.masked_fill_(idle.bool()[:, None], 0)

    def compute(
        self, expanded_x: Tensor, expanded_row_idx: Tensor, counts: Tensor | None, expanded_scale: Tensor | None
    ) -> None:
        ids, rows = self.expert_idx, expanded_x.flatten(0, -2)
        if self.drop_pad_mode:
            routes = copies.route_to_capacity(ids, self.expert_num, self.expert_capacity, expanded_row_idx)
        else:
            routes = copies.route(ids, self.experts, len(rows), expanded_row_idx, by_row=bool(self.row_idx_type))
        if self.x.numel() or (len(self.x) and self.quant_mode == NONE):
            self._fill_rows(routes, rows, expanded_scale)
        elif expanded_scale is not None:
            expanded_scale.view(torch.uint8).zero_()
        if counts is not None:
            self._fill_counts(routes, counts)

    @limit(_PAGE)
    def id_dtype(self, given: Operands) -> None:
        """`expert_idx` must be int32."""
        given.check_dtype((torch.int32,), "expert_idx")

    @limit(_ADAPTER)
    def expert_count(self, given: Operands) -> None:
        """`expert_num` is at most 10240, or 5120 for pairs. Its default needs a range, and the 950 needs 1 or more."""
        least = 1 if self.chip in ONLY_950 else -1 if self.active_expert_range else 0
        given.check_between(
            "expert_num", least, 5120 if self.expert_tokens_num_type == _PAIRS else 10240, status=TILING
        )

    @limit(_TILING, chips=ONLY_950)
    def counts_not_asked_for(self, given: Operands) -> None:
        """`expert_tokens_num_flag` must be True."""
        if self.x.shape[0] or given.in_c:  # torch_npu does not call the chip for no tokens
            given.check_option("expert_tokens_num_flag", (True,), status=TILING)

    @limit(_TILING, chips=ONLY_950)
    def spare_rows(self, given: Operands) -> None:
        """`active_num` must not exceed `T * k`."""
        if count := self.expert_idx.numel():
            given.check_between("active_num", -1, count, status=TILING)

    @staticmethod
    def samples() -> Iterator[Sample]:
        ids, one, ones = torch.randint(6, (4, 2)).int(), torch.ones(1), torch.ones(4, 2, 2, dtype=torch.uint8)
        common = {"x": normal(4, 96), "expert_idx": ids, "expert_num": 6, "expert_tokens_num_flag": True}
        some, padded = {"active_expert_range": [1, 4]}, {"drop_pad_mode": 1, "expert_tokens_num_type": _COUNTS}
        fp8, e8m0 = normal(4, 96).to(torch.float8_e4m3fn), torch.float8_e8m0fnu
        yield Sample(common | some, scale=torch.rand(4), expert_tokens_num_type=_PAIRS, row_idx_type=1)
        yield Sample(common, x=fp8, scale=ones.view(e8m0), chip="Ascend950")
        yield Sample(common, quant_mode=STATIC, scale=40 * one, offset=one, active_num=5, chip="Ascend910B")
        yield Sample(common | padded, quant_mode=DYNAMIC, scale=torch.rand(6, 96), expert_capacity=1, chip="Ascend910B")
        yield Sample(common | some, quant_mode=3, chip="Ascend950")
        yield Sample(common, quant_mode=9, chip="Ascend950")
        for mode in (8, 12, 13):
            yield Sample(common, quant_mode=mode, chip="Ascend950")
        yield Sample(common, expert_idx=ids.long(), exceeds="id_dtype")
        yield Sample(common | some, expert_num=10241, exceeds="expert_count")
        yield Sample(common, expert_tokens_num_flag=False, chip="Ascend950", exceeds="counts_not_asked_for")
        yield Sample(common, active_num=9, chip="Ascend950", exceeds="spare_rows")
        yield Sample(common, expert_num=-1, refused=(TILING, "expert_num"))
        yield Sample(common, expert_num=2**40, refused=(TILING, "expert_num"))
        yield Sample(common, active_expert_range=[2, 7], refused=(TILING, "active_expert_range"))
        yield Sample(common, row_idx_type=2, refused=(TILING, "row_idx_type"))
        yield Sample(common | padded, expert_capacity=5, refused=(TILING, "expert_capacity"))
        yield Sample(common, active_num=5, chip="Ascend950", refused=(TILING, "active_num"))
        yield Sample(common, quant_mode=STATIC, scale=one, refused=(NULL, "offset"))
        yield Sample(common, x=fp8, chip="Ascend910B", refused=(INVALID, "x"))
        yield Sample(common, quant_mode=3, chip="Ascend910B", refused=(NO_KERNEL, "quant_mode"))
        yield Sample(common, quant_mode=10, refused=(TILING, "quant_mode"))
