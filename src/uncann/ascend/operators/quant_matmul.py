"""`npu_quant_matmul`, on int8 and on MX operands."""

import itertools

from torch import Tensor

from uncann.ascend.operators import products
from uncann.ascend.operators.adapter import Arguments, allocate, define
from uncann.ascend.rules import check_unused
from uncann.ascend.rules.matmul import Factor, Layout, plan_quant_matmul
from uncann.runtime.definition import Spec


def _factors(a: Arguments) -> tuple[Factor, Factor]:
    return (
        Factor("x1", a.x1, a.x1_dtype, "pertoken_scale", a.pertoken_scale, a.pertoken_scale_dtype, -1),
        Factor("x2", a.x2, a.x2_dtype, "scale", a.scale, a.scale_dtype, -2),
    )


def _plan(a: Arguments) -> list[Spec]:
    """It leaves the layouts in `a`, for `_run`."""
    check_unused("npu_quant_matmul", a, "offset", "y_scale")
    *a.layouts, spec = plan_quant_matmul(*_factors(a), a.bias, a.output_dtype, a.group_sizes)
    return [spec]


def _of_batch(weight: Factor, layout: Layout, index: tuple[int, ...]) -> Factor:
    """One matrix, for this index into the result's batches."""
    sizes = weight.values.shape[:-2]
    own = tuple(at % size for at, size in zip(index[len(index) - len(sizes) :], sizes, strict=True))
    scale = weight.scale[own] if layout.fmt and weight.scale is not None else weight.scale
    return weight._replace(values=weight.values[own], scale=scale)


def _run(a: Arguments) -> list[Tensor]:
    (x1, x2), (left, right) = _factors(a), a.layouts
    (out,) = allocate(a.x1, a.specs)
    batches = out.shape[:-2]
    x = products.activations(x1, left).expand(*batches, left.size, left.depth)
    bias_varies = a.bias is not None and a.bias.ndim == 3
    if a.x2.shape[:-2].numel() == 1 and not bias_varies:
        bias = None if a.bias is None else a.bias.flatten()
        products.multiply(x, x1.scale, _of_batch(x2, right, (0,) * len(batches)), right, bias, out)
    else:
        for index in itertools.product(*map(range, batches)):
            bias = a.bias[index][0] if bias_varies else a.bias
            products.multiply(x[index], x1.scale, _of_batch(x2, right, index), right, bias, out[index])
    return [out]


define(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, "
    "Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, "
    "int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    _plan,
    _run,
    note="int8, and MX on the 950. Missing: `offset`, `y_scale`, an int32 result, int4, and FP8 or `group_sizes` "
    "without MX scales",
)
