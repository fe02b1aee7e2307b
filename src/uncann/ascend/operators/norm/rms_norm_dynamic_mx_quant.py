"""RMSNorm fused with the MX quantiser, alone and after a sum.

The vendor returns an empty rstd unless the input requires a gradient. Tensors lose `requires_grad` inside a compiled
graph, so each operator has a private form that always returns it, and a call that wants rstd is traced as that.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from uncann.ascend.contract import (
    HALVES,
    C,
    DType,
    Operands,
    Outputs,
    Placeholder,
    Sample,
    Torch,
    VendorOperator,
    like,
    normal,
    vendor,
)
from uncann.ascend.operators.norm.rows import rstd_spec
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, TILING, Refusal
from uncann.mx import paired
from uncann.mx.formats import FormatName, Rounding
from uncann.mx.norm_quant import add_rms_norm_mx_quant_raw, rms_norm_mx_quant_raw
from uncann.runtime.checks import either

_OPTIONS = 'Tensor? beta=None, float epsilon=1e-06, int scale_alg=0, str round_mode="rint", int dst_type=296'
_C_OPTIONS = "gamma, beta?, double epsilon, int64_t scaleAlg, const char* roundMode, int64_t dstType, bool outputRstd"


class _Fused(VendorOperator):
    chips = ONLY_950

    x: Tensor
    x2: Tensor | None = None
    gamma: Tensor
    beta: Tensor | None
    epsilon: float
    scale_alg: int
    round_mode: Rounding = "rint"
    dst_type: int
    output_rstd: bool = True

    def _check_inputs(self, given: Operands) -> None:
        given.check_rank((1, mx.MAX_MX_RANK), "x", status=TILING)
        given.check_shape("x2", self.x.shape, status=TILING)
        given.check_shape("gamma", self.x.shape[-1:], status=TILING)
        given.check_shape("beta", self.gamma.shape, status=TILING)
        given.check_dtype(HALVES, "x")
        given.check_dtype((self.x.dtype,), "x2")
        given.check_dtype((self.x.dtype, torch.float32), "gamma")
        if self.beta is not None and self.beta.dtype != self.gamma.dtype:
            raise given.refusal("beta", f"must have the dtype of gamma, {self.gamma.dtype}", self.beta.dtype, TILING)

    def _format_of_y(self, given: Operands) -> FormatName:
        """The format of `y`.

        C goes by the output's dtype, and then compares `dstType` with that. A torch tensor may hold FP4 as bytes.
        """
        holds, asked = given.element_type("y"), given.dtype_name("dst_type")
        holds = asked if holds == "uint8" and asked and "float4" in asked else holds
        if holds not in mx.MX_FORMATS:
            raise given.refusal("y", f"must have dtype {either(mx.MX_FORMATS)}", holds)
        given.check_dtype((self.x.dtype,), "x_out")
        given.check_dtype(mx.SCALE_DTYPES, "mxscale")
        given.check_dtype((torch.float32,), *["rstd"] if self.output_rstd else [])
        return mx.MX_FORMATS[holds]

    def plan(self, given: Operands) -> Outputs:
        """Check, if there are rows, in the vendor's order: inputs, outputs' dtypes, options, outputs' shapes."""
        given.require(*["rstd"] if self.output_rstd else [])
        has_rows = 0 not in self.x.shape[:-1]
        if not has_rows and given.in_c:
            return {}
        if has_rows:
            self._check_inputs(given)
        fmt = self._format_of_y(given) if given.in_c else given.choose_dtype("dst_type", mx.MX_FORMATS)
        if has_rows:
            mx.check_rounding(given, fmt, status=TILING)
            mx.check_packs(given, "x", self.x.shape[-1], fmt, TILING)
        y, mxscale = mx.quantized(self.x.shape, fmt)
        given.choose_dtype("dst_type", {y.holds: fmt}, status=TILING)
        self.options = (self.epsilon, *mx.MXOptions.of(fmt, self.round_mode, self.scale_alg))
        rstd = rstd_spec(self.x.shape) if self.output_rstd else Placeholder((0,), torch.float32)
        return {"y": y, "x_out": like(self.x), "mxscale": mxscale, "rstd": rstd}

    def _results(self, y: Tensor, mxscale: Tensor, rstd: Tensor | None) -> tuple[Tensor, ...]:
        """The outputs as the core's kernels fill them."""
        rstd = self.x.new_empty((*self.x.shape[:-1], 1), dtype=torch.float32) if rstd is None else rstd
        return mx.as_bytes(y), paired.for_output(mxscale, self.x.shape[-1]), rstd

    @staticmethod
    def _samples(*inputs: str) -> Iterator[Sample]:
        def sample(width: int, dst_type: str, **options: Any) -> Sample:
            common = {"gamma": normal(width), "dst_type": DType(dst_type), "epsilon": 1e-3, "scale_alg": 0}
            common |= {name: normal(3, width) for name in inputs}
            return Sample(common, in_c={"output_rstd": False}, **options)

        yield sample(96, "float8_e4m3fn", scale_alg=1, beta=normal(96))
        yield sample(70, "float4_e2m1fn_x2", round_mode="floor")
        yield sample(64, "float8_e4m3fn", round_mode="floor", refused=(TILING, "round_mode"))
        yield sample(64, "float8_e4m3fn", gamma=normal(64).half(), refused=(INVALID, "gamma"))


def _wants_rstd(call: _Fused) -> bool:
    flags = [tensor.requires_grad for tensor in (call.x, call.x2) if tensor is not None]
    if len(set(flags)) > 1:
        raise Refusal(INVALID, f"x1 and x2 must agree in requires_grad, got {flags[0]} and {flags[1]}")
    return any(flags)


def _without_empty_beta(call: _Fused, given: Operands) -> None:
    if call.beta is not None and not call.beta.numel():
        call.beta = None


def _rstd_if_training(call: _Fused, given: Operands) -> None:
    """Adapt PyTorch's form, whose fake kernel at the vendor's always reports a full rstd, as its tests assert.

    A compiler, whose fake tensors have a shape environment, must be told the truth: it checks what the kernel returns.
    """
    _without_empty_beta(call, given)
    as_the_vendors_fake = call.x.fake_mode.shape_env is None if isinstance(call.x, FakeTensor) else call.x.is_meta
    call.output_rstd = as_the_vendors_fake or _wants_rstd(call)


def _in_torch(name: str, inputs: str, results: str, **renamed: Any) -> tuple[Torch, Torch]:
    signature, private = f"({inputs}, Tensor gamma, *, {_OPTIONS}) -> ({results})", f"_{name}_with_rstd"
    return (
        Torch(
            name + signature, adapt=_rstd_if_training, redirect=lambda c: private if _wants_rstd(c) else None, **renamed
        ),
        Torch(private + signature, adapt=_without_empty_beta, private=True, **renamed),
    )


@vendor(
    *_in_torch("npu_rms_norm_dynamic_mx_quant", "Tensor x", "Tensor, Tensor, Tensor"),
    C(
        f"RmsNormDynamicMxQuant(x, {_C_OPTIONS}, yOut, mxscaleOut, rstdOut?)",
        adapt=_without_empty_beta,
        shape_status=TILING,
    ),
)
class RmsNormDynamicMxQuant(_Fused):
    """`npu_dynamic_mx_quant` of `x * rstd * gamma + beta`, rounded to the dtype of `x`, along the last dimension.

    `x` is float16 or bfloat16, of rank 1 to 7. `gamma` is `[N]`, of that dtype or float32. `beta` is like `gamma`, or
    empty. FP8 rounds with `"rint"`, and takes `scale_alg` 0 or 1. FP4, the default, needs `scale_alg=0` and an even
    `N`. A wrong `dst_type`, or a wrong dtype of `x` or `gamma`, gets the status 161002, and other faults get 561002. A
    call with no rows checks neither shapes nor modes.

    **In PyTorch, `rstd` has shape `(0,)` unless `x` requires a gradient.** Meta tensors and a bare `FakeTensorMode`
    always report the full shape, as the vendor's do, and `torch.compile` sees the true one. Inductor drops a `detach()`
    of a graph's input, so detach outside the compiled function. In C, `outputRstd` decides, and without it `rstdOut`
    may be null.

    ```python
    x, gamma = torch.randn(4, 64).bfloat16().npu(), torch.ones(64).npu()
    y, mxscale, rstd = torch_npu.npu_rms_norm_dynamic_mx_quant(x, gamma, dst_type=torch.float8_e4m3fn)
    assert mxscale.shape == (4, 1, 2) and rstd.shape == (0,)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/RmsNormDynamicMxQuantKernelNpuOpApi.cpp",
        "ops-nn: norm/rms_norm_dynamic_mx_quant",
    )

    def compute(self, y: Tensor, mxscale: Tensor, rstd: Tensor | None) -> None:
        if 0 not in self.x.shape[:-1]:
            rms_norm_mx_quant_raw.fill((self.x, self.gamma, self.beta), self.options, self._results(y, mxscale, rstd))

    @staticmethod
    def samples() -> Iterator[Sample]:
        return _Fused._samples("x")


@vendor(
    *_in_torch("npu_add_rms_norm_dynamic_mx_quant", "Tensor x1, Tensor x2", "Tensor, Tensor, Tensor, Tensor", x="x1"),
    C(
        f"AddRmsNormDynamicMxQuant(x1, x2, {_C_OPTIONS}, yOut, xOut, mxscaleOut, rstdOut?)",
        adapt=_without_empty_beta,
        shape_status=TILING,
        lenient=True,
        x="x1",
    ),
)
class AddRmsNormDynamicMxQuant(_Fused):
    """`npu_rms_norm_dynamic_mx_quant` of `x1 + x2`, which is normalised before it is rounded. `x_out` is that sum.

    `x1` and `x2` have one shape and dtype, and must agree in `requires_grad`. In C, `xOut` may be exactly either of
    them.

    ```python
    x, residual, gamma = *torch.randn(2, 4, 64).bfloat16().npu(), torch.ones(64).npu()
    y, total, mxscale, rstd = torch_npu.npu_add_rms_norm_dynamic_mx_quant(x, residual, gamma)
    assert y.shape == (4, 32)  # FP4, two to a byte
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/AddRmsNormDynamicMxQuantKernelNpuOpApi.cpp",
        "ops-nn: norm/add_rms_norm_dynamic_mx_quant",
    )
    in_place = {"x_out": ("x", "x2")}

    def compute(self, y: Tensor, x_out: Tensor, mxscale: Tensor, rstd: Tensor | None) -> None:
        if 0 not in self.x.shape[:-1]:
            tensors = (self.x, self.x2, self.gamma, self.beta)
            add_rms_norm_mx_quant_raw.fill(tensors, self.options, (x_out, *self._results(y, mxscale, rstd)))

    @staticmethod
    def samples() -> Iterator[Sample]:
        return _Fused._samples("x", "x2")
