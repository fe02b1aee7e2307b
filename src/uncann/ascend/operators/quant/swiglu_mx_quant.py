"""SwiGLU fused with the MX quantiser."""

import math
import reprlib
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, C, DType, Operands, Outputs, Sample, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, Refusal
from uncann.mx import paired, reference, vendor_modes
from uncann.mx.formats import BLOCK, FORMATS, Rounding

_MAX_GROUPS = 256


@vendor(
    Torch(
        "npu_swiglu_mx_quant(Tensor x, *, Tensor? group_index=None, int activate_dim=-1, bool activate_left=False, "
        "int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0, int group_mode=0, "
        'int axis=-1, int dst_type=296, str round_mode="rint", int scale_alg=0, float max_dtype_value=0) '
        "-> (Tensor, Tensor)"
    ),
    C(
        "SwigluMxQuant(x, groupIndexOptional, int64_t activateDim, bool activateLeft, int64_t swigluMode, "
        "double clampLimit, double gluAlpha, double gluBias, int64_t groupMode, int64_t axis, int64_t dstType, "
        "const char* roundModeOptional, int64_t scaleAlg, double maxDtypeValue, yOut, mxscaleOut)"
    ),
)
class SwigluMxQuant(VendorOperator):
    """`npu_dynamic_mx_quant` of a SwiGLU, which is computed in float32 and rounded to the dtype of `x`.

    `x` is float16 or bfloat16, of rank 2 to 7, and not empty. It holds the gate `a` and its factor `g`.

    - `swiglu_mode=0` gives `silu(a) * g`, of the halves of `x` along `activate_dim`, which is one of the last two
      dimensions. **`a` is the second half**, unless `activate_left=True`.
    - `swiglu_mode=1` gives `a * sigmoid(glu_alpha * a) * (g + glu_bias)`. `a` is the even columns, cut to at most
      `clamp_limit`, and `g` is the odd ones, cut to within ±`clamp_limit`. `activate_dim` must be the last dimension.

    `clamp_limit` is positive, and the three floats are finite. C checks them only in mode 1.

    Blocks of 32 run along `axis`, which is one of the last two dimensions. FP8 rounds with `"rint"`, and takes
    `scale_alg` 0, 1, or 2, which means 1. FP4 needs `scale_alg=0` and an activation of even width. Unlike the
    quantiser's, this rule 0 keeps a block of scale 0, unless its largest magnitude is subnormal.

    `group_index` holds 1 to 256 row counts, as int32 or int64. Rows past their total are zeros here, where the vendor
    leaves them unwritten. uncann refuses counts that are negative or exceed the rows, which the vendor does not check.
    With groups, `x` must have rank 2 if `activate_dim` or `axis` is -2. With `axis=-2`, blocks restart at each group,
    which takes `ceil(count / 64)` of the `M // 64 + groups` rows of `mxscale`. `group_mode` and `max_dtype_value` have
    no effect, as in the vendor's kernel.

    With `swiglu_mode=1` or `axis=-2`, the activation runs in plain PyTorch, which is far slower than the kernel. So
    does rule 0, where a block has the scale 0 and the activation has non-zero values below 2^-111. On a GPU, the call
    waits for the device if it has groups, or bfloat16 input under rule 0.

    ```python
    x = torch.randn(4, 128).bfloat16().npu()
    y, mxscale = torch_npu.npu_swiglu_mx_quant(x, activate_left=True, dst_type=torch.float8_e4m3fn)
    assert y.shape == (4, 64) and mxscale.shape == (4, 1, 2)
    ```
    """

    chips = ONLY_950
    sources = ("op-plugin: op_plugin/ops/opapi/SwigluMxQuantOpApi.cpp", "ops-nn: quant/swiglu_mx_quant")

    x: Tensor
    group_index: Tensor | None
    activate_dim: int = -1
    activate_left: bool = False
    swiglu_mode: int = 0
    clamp_limit: float = 7.0
    glu_alpha: float = 1.702
    glu_bias: float = 1.0
    group_mode: int = 0
    axis: int = -1
    dst_type: int
    round_mode: Rounding = "rint"
    scale_alg: int = 0
    max_dtype_value: float = 0.0

    def _check_activation(self, given: Operands) -> None:
        dim, rank = self.activate_dim, self.x.ndim
        given.check_option("activate_dim", (-2, -1, rank - 2, rank - 1))
        if (length := self.x.shape[dim]) % 2:
            raise given.refusal("x", f"must have an even length along {given.name('activate_dim')}={dim}", length)
        given.check_option("swiglu_mode", (0, 1))
        if self.swiglu_mode == 1:
            given.check_option("activate_dim", (-1, rank - 1), f"with {given.name('swiglu_mode')}=1")
        elif given.in_c:
            return
        if not 0 < self.clamp_limit < math.inf:
            raise given.refusal("clamp_limit", "must be finite and positive", self.clamp_limit)
        for role in ("glu_alpha", "glu_bias"):
            if not math.isfinite(given[role]):
                raise given.refusal(role, "must be finite", given[role])

    def _check_groups(self, given: Operands, groups: Tensor) -> None:
        given.check_dtype((torch.int32, torch.int64), "group_index")
        given.check_rank((1,), "group_index")
        if not 1 <= groups.shape[0] <= _MAX_GROUPS:
            raise given.refusal("group_index", f"must have 1 to {_MAX_GROUPS} entries", groups.shape[0])
        if (rank := self.x.ndim) > 2 and rank - 2 in (self.axis % rank, self.activate_dim % rank):
            case = f"{given.name('group_index')} is given and {given.name('activate_dim')} or axis is -2"
            raise given.refusal("x", f"must have rank 2 where {case}", f"shape {list(self.x.shape)}")

    def plan(self, given: Operands) -> Outputs:
        fmt = given.choose_dtype("dst_type", mx.MX_FORMATS)
        given.check_dtype(HALVES, "x")
        given.check_rank((2, mx.MAX_MX_RANK), "x")
        given.check_not_empty("x")
        self._check_activation(given)
        shape, rank = list(self.x.shape), self.x.ndim
        shape[self.activate_dim] //= 2
        given.check_option("axis", (-2, -1, rank - 2, rank - 1))
        mx.check_rounding(given, fmt, fp8_rules=(0, 1, 2))
        if FORMATS[fmt].bits == 4 and shape[-1] % 2:
            expected = f"an even last dimension for {fmt.upper()}"
            raise Refusal(INVALID, f"the activation of x must have {expected}, got {shape[-1]}")
        self.dim, self.options = self.axis % rank - rank, (*mx.MXOptions.of(fmt, self.round_mode, self.scale_alg),)
        y, mxscale = mx.quantized(shape, fmt, self.dim)
        if self.group_index is not None:
            self._check_groups(given, self.group_index)
            if self.dim == -2:
                mxscale = mxscale._replace(shape=(shape[0] // (2 * BLOCK) + self.group_index.shape[0], shape[1], 2))
        return {"y": y, "mxscale": mxscale}

    def _fill(self, codes: Tensor, mxscale: Tensor, gate: Tensor, up: Tensor) -> None:
        if self.swiglu_mode == 1:
            values = vendor_modes.clamped_swiglu(gate, up, self.clamp_limit, self.glu_alpha, self.glu_bias)
        elif self.dim == -2:
            values = reference.swiglu(gate, up).to(gate.dtype)
        else:
            vendor_modes.swiglu_into(codes, paired.for_output(mxscale, gate.shape[-1]), gate, up, self.options)
            return
        computed, scales = vendor_modes.quantize_activation(values, *self.options, self.dim)
        codes.copy_(computed)
        paired.pair_into(mxscale, scales, self.dim)

    def _fill_groups(self, counts: list[int], codes: Tensor, mxscale: Tensor, gate: Tensor, up: Tensor) -> None:
        """Quantise each group of the rows of `gate` and `up`, which are matrices."""
        if min(counts) < 0 or sum(counts) > len(codes):
            expected = f"must hold row counts of 0 or more that add up to at most {len(codes)}"
            raise self.given.refusal("group_index", expected, reprlib.repr(counts))
        row = scale_row = 0
        # Only blocks that run down the rows can tell one group from the next.
        for count in filter(None, counts if self.dim == -2 else [sum(counts)]):
            rows = slice(row, row + count)
            scale_rows = slice(scale_row, scale_row + paired.paired_shape(gate[rows].shape, self.dim)[0])
            self._fill(codes[rows], mxscale[scale_rows], gate[rows], up[rows])
            row, scale_row = rows.stop, scale_rows.stop
        codes[row:] = 0
        mxscale[scale_row:] = 0

    def compute(self, y: Tensor, mxscale: Tensor) -> None:
        if self.swiglu_mode == 1:
            gate, up = self.x[..., 0::2], self.x[..., 1::2]
        elif self.activate_left:
            gate, up = self.x.chunk(2, self.activate_dim)
        else:
            up, gate = self.x.chunk(2, self.activate_dim)
        if self.group_index is None:
            self._fill(mx.as_bytes(y), mxscale, gate, up)
        else:
            codes, gate, up = (tensor.flatten(0, -2) for tensor in (mx.as_bytes(y), gate, up))
            self._fill_groups(self.group_index.tolist(), codes, mxscale.flatten(0, -3), gate, up)

    @staticmethod
    def samples() -> Iterator[Sample]:
        fp8 = {"x": normal(6, 140), "dst_type": DType("float8_e4m3fn")}
        yield Sample(fp8, activate_left=True)
        yield Sample(fp8, dst_type=DType("float4_e2m1fn_x2"), group_index=torch.tensor([1, 3]))
        yield Sample(fp8, swiglu_mode=1, clamp_limit=1.5, axis=-2, group_index=torch.tensor([2, 3]))
        yield Sample(fp8, swiglu_mode=1, clamp_limit=0.0, refused=(INVALID, "clamp_limit"))
        yield Sample(fp8, group_index=torch.tensor([4, 4]), refused=(INVALID, "group_index"))
