"""The kernels against the reference: every mode, width, layout and thread count, inside guard bands."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import uncann
from tests.support import DTYPES, OPS, Guarded, map_tensors
from uncann.bench import inputs
from uncann.bench.compare import assert_same_bits
from uncann.bench.mx_checks import MODES
from uncann.mx import reference
from uncann.runtime.cpu import kernel, slabs

LAYOUTS = {
    "transposed": lambda x: x.transpose(-1, -2).contiguous().transpose(-1, -2),
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "slice of a fused QKV": lambda x: torch.cat([x, x, x], -1)[..., x.shape[-1] : 2 * x.shape[-1]],
    "swapped leading dimensions": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "expanded rows": lambda x: x[:, :1].expand_as(x),
    "expanded scalar": lambda x: x[:1, :1, :1].expand_as(x),
    "odd offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "negated view": torch._neg_view,
}


@pytest.mark.parametrize("op", OPS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
@pytest.mark.slow_if_interpreted(but=r"e2m1-dtype0-add_rms_norm_mx_quant")
def test_every_tail_stays_inside_its_guard_bands(op, dtype, fmt, kernels):
    widths = [*range(1, 70), 126, 128, 130, 1022, 1024, 1026, 2080]
    for width in (width for width in widths if fmt == "e4m3" or width % 2 == 0):
        # NaN around the inputs shows a read past a row's end. Two fills show a byte that is never written.
        poisoned = Guarded(0xFF, gap=3)
        tensors = [poisoned.like(tensor).copy_(tensor) for tensor in op.arguments((3, width), dtype)]
        result = op(*tensors, fmt=fmt)
        op.assert_right(result, tensors, fmt)
        for guard in (Guarded(0x5A), Guarded(0xA5, gap=5), Guarded(0x5A, step=2)):
            assert_same_bits(op(*tensors, fmt=fmt, out=map_tensors(guard.like, result)), result)
            guard.assert_untouched()


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 31, 32, 34, 64, 70]), min_size=1, max_size=3),
    mode=st.sampled_from(MODES),
    dtype=st.sampled_from(DTYPES),
    data=st.data(),
)
@pytest.mark.slow_if_interpreted
def test_any_axis_round_trips_as_the_reference_does(shape, mode, dtype, data, kernels):
    shape[-1] += shape[-1] % 2 if mode["fmt"] in ("e2m1", "e1m2") else 0
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    values = inputs.hard_blocks(dtype).flatten().repeat(2)[data.draw(st.integers(0, 300_000)) :]
    x = values[: torch.Size(shape).numel()].view(shape)
    guard = Guarded(0xA5, gap=data.draw(st.sampled_from([0, 3])))
    q = uncann.mx_quantize(x, **mode, axis=axis)
    assert_same_bits(q, reference.mx_quantize(x, **mode, axis=axis))
    assert_same_bits(uncann.mx_quantize(x, **mode, axis=axis, out=map_tensors(guard.like, q)), q)
    assert_same_bits(
        q.dequantize(dtype, out=guard.like(x)), reference.mx_dequantize(q.codes, q.scales, q.fmt, axis, dtype)
    )
    guard.assert_untouched()


@pytest.mark.parametrize("width", [64, 65, 129, 4096, 4100, 8192, 8200, 16384, 16385, 40000, 140001])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.slow_if_interpreted(but=r"dtype0-(65|4100|8200|16385)")
def test_rstd_has_the_bits_of_the_vendors_summation_order(width, dtype, kernels):
    x, gamma = torch.randn(24, width).exp().to(dtype), torch.ones(width)
    assert_same_bits(uncann.rms_norm(x, gamma), reference.rms_norm(x, gamma, 1e-6))


@pytest.mark.parametrize("op", OPS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("slab", [1 << 19, 1000, 64])
@pytest.mark.slow_if_interpreted(but=r"-524288-")
def test_any_strides_give_the_bits_of_a_contiguous_copy(op, layout, slab, monkeypatch, kernels):
    monkeypatch.setattr(slabs, "_SLAB_ELEMENTS", slab)
    tensors = [LAYOUTS[layout](t) if t.ndim > 1 else t.repeat_interleave(2)[::2] for t in op.arguments((3, 7, 202))]
    assert_same_bits(op(*tensors, fmt="e2m1"), op(*[t.resolve_neg().contiguous() for t in tensors], fmt="e2m1"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("fmt", ["e5m2", "e1m2"])
@pytest.mark.slow_if_interpreted(but=r"e1m2-.-transposed")
def test_slabs_are_cut_between_blocks(layout, axis, fmt, monkeypatch, kernels):
    monkeypatch.setattr(slabs, "_SLAB_ELEMENTS", 500)
    x = LAYOUTS[layout](torch.randn(35, 40, 38))
    q = uncann.mx_quantize(x, fmt, axis=axis)
    assert_same_bits(q, reference.mx_quantize(x, fmt, "floor", "rint", axis))
    assert_same_bits(map_tensors(LAYOUTS["transposed"], q).dequantize(), q.dequantize())


@pytest.mark.parametrize("op", OPS, ids=str)
def test_any_thread_count_gives_the_same_bytes(op, set_threads):
    tensors = op.arguments((67, 4304))
    set_threads(1)
    alone = op(*tensors)
    op.assert_right(alone, tensors)
    for threads in (2, 3, 16):
        set_threads(threads)
        assert_same_bits(op(*tensors), alone)


@pytest.mark.parametrize("op", OPS, ids=str)
@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
def test_streaming_stores_at_any_alignment(op, fmt, monkeypatch):
    monkeypatch.setattr(kernel, "_STREAMING_BYTES", 0)
    monkeypatch.setattr(kernel, "_STREAMING_THREADS", 1)
    tensors = op.arguments((66, 1062))  # a shape that no other test prepares; its rows start at every alignment
    tensors[0].copy_(inputs.hard_rows(66, 1062, torch.bfloat16))
    guard = Guarded(0x5A)
    result = op(*tensors, fmt=fmt)
    op.assert_right(op(*tensors, fmt=fmt, out=map_tensors(guard.like, result)), tensors, fmt)
    guard.assert_untouched()


def test_flushing_subnormals_changes_nothing_and_stays_on():
    x = inputs.hard_blocks(torch.float32)
    expected = reference.mx_quantize(x, "e5m2", "rceil", "rint", -1)
    torch.set_flush_denormal(True)
    try:
        actual = uncann.mx_quantize(x, "e5m2", scale_rule="rceil")
        still_on = (torch.tensor(2.0**-120) * 2.0**-10).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(actual, expected)
    assert still_on


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow_if_interpreted
def test_swiglu_on_every_gate(dtype, kernels):
    """One value to a block, so that each keeps its own scale. Each must be a code of the true value, give or take."""
    gate = inputs.every_pattern(dtype)[:, None]
    up = torch.randn(gate.shape).to(dtype)
    q = uncann.swiglu_mx_quant(gate, up)
    y = gate.float() / (1 + torch.exp(-gate.double()).float()) * up.float()
    # 1.5 ulp from exp, and three more roundings that need not fall the same way
    low, high = (uncann.mx_quantize((y * (1 + sign * 2**-21)).to(dtype)).dequantize().abs() for sign in (-1, 1))
    size = q.dequantize().abs()
    assert ((low <= size) & (size <= high) | (low.isnan() & size.isnan())).all()
