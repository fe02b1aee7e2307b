"""The MX kernels and the norms against the reference."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

import torch

from uncann import ops
from uncann.bench import inputs
from uncann.bench.compare import SWIGLU_TOLERANCE, On, assert_close, assert_same_bits, assert_sums_close
from uncann.mx import reference
from uncann.mx.formats import FORMATS, ROUNDINGS, SCALE_RULES, FormatName

MODES: list[dict[str, Any]] = [
    {"fmt": fmt, "scale_rule": rule, "rounding": rounding}
    for fmt, rule, rounding in itertools.product(FORMATS, SCALE_RULES, ROUNDINGS)
    if FORMATS[fmt].bits == 4 or rounding == "rint"
]
"""Every valid choice of the quantiser's options."""

_SHAPES = [(7, 6), (40, 4304)]  # less than a block; ragged, and large enough for threads
_LONG = (7, 20006)  # on a GPU, such a row does not fit in registers, and is read twice


def _operands(dtype: torch.dtype, shapes: list[tuple[int, int]] = _SHAPES) -> Iterator[tuple[torch.Tensor, ...]]:
    """The operands for each shape: x, residual, gamma and beta."""
    for (rows, width), weights in zip(shapes, itertools.cycle((torch.float32, dtype))):
        x, residual = (inputs.hard_rows(rows, width, dtype, seed) for seed in (0, 7))
        yield x, residual, inputs.norm_weight(width, weights), inputs.normal(width, dtype=weights, seed=3)


def _quantize(dtype: torch.dtype, on: On) -> None:
    blocks = inputs.hard_blocks(dtype)
    across = blocks.T.contiguous()
    for mode in MODES:
        q = on(ops.mx_quantize, blocks, **mode)
        assert_same_bits(q, reference.mx_quantize(blocks, **mode, axis=-1))
        assert_same_bits(on(ops.mx_quantize, across, **mode, axis=0), reference.mx_quantize(across, **mode, axis=0))
    stacked = inputs.hard_rows(160, 70, dtype, 0).view(2, 80, 70)  # each matrix ends in half a block
    for mode in MODES[:1] + MODES[-1:]:
        assert_same_bits(on(ops.mx_quantize, stacked, **mode, axis=1), reference.mx_quantize(stacked, **mode, axis=1))


def _dequantize(dtype: torch.dtype, on: On) -> None:
    """Check every code under every scale: with the NaN codes, and without them, which kernels may decode faster."""
    every = torch.arange(256, dtype=torch.uint8)
    for (fmt, form), axis in itertools.product(FORMATS.items(), (-1, 0)):
        finite = every if form.bits == 4 else torch.where(every % 128 > form.largest_code, 0, every)
        for row in (every, finite):
            if axis:
                codes, scales = row.repeat(256, 1), every[:, None].repeat(1, 256 * 8 // form.bits // 32)
            else:  # two blocks deep. A column has 32 of the codes, and each such set meets every scale.
                codes = row.view(8, 32).T.repeat_interleave(256, 1).repeat(2, 1)
                scales = torch.stack([every, every.flip(0)]).repeat(1, 8 * 8 // form.bits)
            codes = codes.view(form.dtype)
            q = ops.MXTensor(codes, scales, cast(FormatName, fmt), axis=axis)
            assert_same_bits(
                on(ops.MXTensor.dequantize, q, dtype), reference.mx_dequantize(codes, scales, fmt, axis, dtype)
            )


def _add_rms_norm_mx_quant(dtype: torch.dtype, on: On) -> None:
    for (x, residual, gamma, beta), mode in itertools.product(_operands(dtype), MODES):
        for bias in (None, beta):
            expected = reference.add_rms_norm_mx_quant(x, residual, gamma, bias, 1e-6, **mode)
            assert_same_bits(on(ops.add_rms_norm_mx_quant, x, residual, gamma, bias, **mode), expected)


def _rms_norm_mx_quant(dtype: torch.dtype, on: On) -> None:
    for (x, _, gamma, beta), mode in itertools.product(_operands(dtype), MODES):
        for bias in (None, beta):
            expected = reference.rms_norm_mx_quant(x, gamma, bias, 1e-6, **mode)
            assert_same_bits(on(ops.rms_norm_mx_quant, x, gamma, bias, **mode), expected)


def _swiglu_mx_quant(dtype: torch.dtype, on: On) -> None:
    for (gate, up, _, _), mode in itertools.product(_operands(dtype), MODES):
        expected = reference.swiglu_mx_quant(gate, up, **mode)
        assert_same_bits(on(ops.swiglu_mx_quant, gate, up, **mode), expected, SWIGLU_TOLERANCE)


def _plain_norms(dtype: torch.dtype, on: On) -> None:
    for x, residual, gamma, _ in _operands(dtype, [*_SHAPES, _LONG]):
        assert_same_bits(on(ops.rms_norm, x, gamma), reference.rms_norm(x, gamma, 1e-6))
        assert_same_bits(on(ops.add_rms_norm, x, residual, gamma), reference.add_rms_norm(x, residual, gamma, 1e-6))


def _gradients(dtype: torch.dtype, on: On) -> None:
    for rows, width in [*_SHAPES, _LONG]:
        x, residual, grad_y, grad_residual = (inputs.normal(rows, width, dtype=dtype, seed=seed) for seed in range(4))
        gamma = inputs.norm_weight(width, dtype)
        rstd = reference.rms_norm(x, gamma, 1e-6)[1]
        for args in ((x, None, gamma, rstd, grad_y, None), (x, residual, gamma, rstd, grad_y, grad_residual)):
            assert_close(on(torch.ops.uncann.rms_norm_backward, *args), reference.rms_norm_backward(*args))


def _linear(dtype: torch.dtype, on: On) -> None:
    """Check sums, then single weights: every finite code under every scale that keeps all formats normal float32."""
    every = torch.arange(256, dtype=torch.uint8)
    for (name, form), tokens in itertools.product(FORMATS.items(), (5, 73)):
        fmt = cast(FormatName, name)
        width = 256 * 8 // form.bits
        x, values, bias = (inputs.normal(*shape, dtype=dtype) for shape in ((tokens, width), (256, width), (256,)))
        weight = ops.mx_quantize(values.flip(0), fmt)
        weight.scales[3, -1] = 255
        if form.bits == 8:
            weight.codes.view(torch.uint8)[4:6, 7] = torch.tensor([0x7F, 0xFF])
        assert_sums_close(on(ops.mx_linear, x, weight, bias), x, weight.dequantize(), bias)

        finite = every if form.bits == 4 else torch.where(every % 128 > form.largest_code, 0, every)
        codes = torch.stack([finite.roll(row) for row in range(256)]).view(form.dtype)
        weight = ops.MXTensor(codes, every.clamp(17, 239)[:, None].repeat(1, width // 32), fmt)
        picked = torch.arange(tokens) * 37 % width
        found = on(ops.mx_linear, torch.eye(width, dtype=dtype)[picked], weight, bias * 0, dtype=torch.float32)
        assert_same_bits(found + 0, weight.dequantize().T[picked] + 0)  # a sum keeps no sign of zero
    _long_products(dtype, on)


def _long_products(dtype: torch.dtype, on: On) -> None:
    """Check sums that take several of every kernel's steps and end in a ragged block. Then the gradient's product."""
    for fmt, tokens in itertools.product(("e2m1", "e4m3"), (1, 6, 34, 85)):
        x, grad, values = (inputs.normal(*shape, dtype=dtype) for shape in ((tokens, 1102), (tokens, 70), (70, 1102)))
        weight = ops.mx_quantize(values.flip(0), cast(FormatName, fmt))
        weight.scales[3, 5] = 255
        assert_sums_close(on(ops.mx_linear, x, weight), x, weight.dequantize())
        found = on(torch.ops.uncann.mx_matmul, grad, weight.codes.view(torch.uint8), weight.scales, fmt, -1, dtype)
        assert_sums_close(found, grad, weight.dequantize().T)


def _rotation(dtype: torch.dtype, on: On) -> None:
    """Check the rotation alone, and inside each operator. Rows of 1120 end in a short tile."""
    ((x, residual, gamma, _),) = _operands(dtype, [(40, 1120)])
    for values in (x, inputs.hard_blocks(dtype)):
        assert_same_bits(on(ops.mx_rotate, values), reference.mx_rotate(values))
    for mode in (MODES[0], MODES[-1]):
        mode = {**mode, "rotate": True}
        assert_same_bits(on(ops.mx_quantize, x, **mode), reference.mx_quantize(x, **mode, axis=-1))
        expected = reference.add_rms_norm_mx_quant(x, residual, gamma, None, 1e-6, **mode)
        assert_same_bits(on(ops.add_rms_norm_mx_quant, x, residual, gamma, **mode), expected)
    assert_same_bits(on(ops.mx_quantize, x.T, **mode, axis=0), reference.mx_quantize(x.T, **mode, axis=0))
    normed = reference.rms_norm_mx_quant(x, gamma, None, 1e-6, **mode)
    assert_same_bits(on(ops.rms_norm_mx_quant, x, gamma, **mode), normed)
    activated = reference.swiglu_mx_quant(x, residual, **mode)
    assert_same_bits(on(ops.swiglu_mx_quant, x, residual, **mode), activated, SWIGLU_TOLERANCE)
    x, weight = inputs.normal(3, 1120, dtype=dtype), ops.mx_quantize(inputs.normal(70, 1120, dtype=dtype, seed=1))
    assert_sums_close(on(ops.mx_linear, x, weight, rotate=True), *reference.mx_rotate(x), weight.dequantize())


CHECKS = {
    "mx_quantize": _quantize,
    "dequantize": _dequantize,
    "add_rms_norm_mx_quant": _add_rms_norm_mx_quant,
    "rms_norm_mx_quant": _rms_norm_mx_quant,
    "swiglu_mx_quant": _swiglu_mx_quant,
    "rms_norm, add_rms_norm": _plain_norms,
    "rms_norm_backward": _gradients,
    "mx_linear": _linear,
    "mx_rotate, rotate=True": _rotation,
}
