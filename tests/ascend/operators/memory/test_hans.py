"""HANS against its format, written out core by core and row by row, and on round trips."""

import numpy as np
import pytest
import torch

from tests.ascend import forms
from uncann.ascend.bindings.torch import register
from uncann.ascend.operators.memory import hans
from uncann.ascend.operators.memory.hans import HansDecode, HansEncode
from uncann.ascend.status import Refusal

register()
encode, decode = torch.ops.npu.npu_hans_encode, torch.ops.npu.npu_hans_decode
UNSET = 0xA5


@pytest.fixture(autouse=True)
def on_the_910b(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    torch.manual_seed(0)


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def buffers(x, fixed, var):
    """With sizes in bytes."""
    sizes = (x.nbytes - x.numel(), fixed, var)
    blanks = [torch.full((size + 4,), UNSET, dtype=torch.uint8)[:size].view(x.dtype) for size in sizes]
    return torch.zeros(1, 256, dtype=torch.int32), *blanks


def bound(count):
    return count + count // 64 + 8448 * min(count // 32768, 40) + 512


def stream_of(ranks, room):
    """One core's bytes, and how many rows they hold."""
    if room < 8448:
        return b"", 0
    stream, done, state, bits = b"", 0, np.zeros((64, 64), np.int64), [0] * 64
    while done < len(ranks):
        tile = ranks[done : done + 64]
        widths = [max(int(row.max()).bit_length(), 1) for row in tile] + [0] * (64 - len(tile))
        if len(stream) + 256 + 128 * sum(b + w > 16 for b, w in zip(bits, widths, strict=True)) > room - 8448:
            break
        for i, row in enumerate(tile):
            state[i], bits[i] = state[i] * 2 ** widths[i] + row, bits[i] + widths[i]
            if bits[i] > 16:
                stream += (state[i] % 65536).astype("<u2").tobytes()
                state[i], bits[i] = state[i] // 65536, bits[i] - 16
        stream, done = stream + np.array(widths, "<u2").tobytes(), done + len(tile)
    return stream + state.astype("<u2").tobytes() + np.array(bits, "<i4").tobytes(), done


def expected_bytes(symbols, counts, fixed_size, var_size, reshuff):
    order, rows = sorted(range(256), key=lambda symbol: -counts[symbol]), symbols.reshape(-1, 64)
    ranks, cores = np.argsort(order)[rows], len(symbols) // 32768
    room = (bound(len(symbols)) if reshuff else fixed_size) - 512
    fixed, header, var, start = bytearray([UNSET] * fixed_size), np.zeros(128, "<i4"), b"", 512
    for core in range(cores):
        is_last = core == cores - 1
        own = slice(len(rows) // cores * core, None if is_last else len(rows) // cores * (core + 1))
        stream, done = stream_of(ranks[own], room // cores + is_last * (room % cores))
        fixed[start : start + len(stream)] = stream
        start += len(stream) if reshuff else room // cores
        var += (rest := rows[own][done:]).tobytes()
        header[:5] += (12138, 1, len(rows[own]), done, len(rest))
        header[8 + core], header[64 + core] = len(stream), rest.size
    fixed[:512] = header.tobytes()
    return bytes(fixed), var.ljust(var_size, bytes([UNSET]))


def assert_restored(x, pdf, mantissa, fixed, var, reshuff):
    out = torch.zeros_like(x)
    assert decode(mantissa, fixed, var, pdf, reshuff, out=out) is out and np.array_equal(raw(out), raw(x))


@pytest.mark.parametrize(
    ("dtype", "fixed_size", "reshuff"),
    [
        (torch.bfloat16, 130000, False),
        (torch.float32, 130000, True),
        (torch.float16, 60002, False),  # part goes to var, and a stream starts at an odd byte
        (torch.float32, 512 + 3 * 8448, False),  # tails alone
        (torch.bfloat16, 512, False),
    ],
)
def test_the_bytes_are_the_formats_and_restore_the_input(dtype, fixed_size, reshuff):
    """Three cores, of which the last alone has a further tile, of two rows."""
    x = torch.randn(3 * 512 + 2, 64).to(dtype)
    x[:200] = x[:200].abs().clamp(1, 1.2)
    x[300, :4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-7])
    var_size = 0 if reshuff else 130000
    pdf, mantissa, fixed, var = encode(x, True, reshuff, out=buffers(x, fixed_size, var_size))
    elements = raw(x).reshape(-1, x.itemsize)
    counts = np.bincount(elements[:, -1], minlength=256)
    assert pdf.tolist() == [counts.tolist()] and raw(mantissa).tobytes() == elements[:, :-1].tobytes()
    expected = expected_bytes(elements[:, -1], counts, fixed_size, var_size, reshuff)
    assert (raw(fixed).tobytes(), raw(var).tobytes() if var_size else b"") == expected
    assert_restored(x, pdf, mantissa, fixed, var, reshuff)


def test_a_given_pdf_is_used_and_kept_and_strides_do_not_matter():
    x = torch.randn(128, 256).half().T
    _, *rest = buffers(x, 50000, 512)
    pdf, strided = torch.randperm(256).int(), [torch.stack([part, part], 1)[:, 0] for part in rest]
    encode(x, out=(kept := pdf.clone(), *strided))
    expected = expected_bytes(raw(x)[1::2], pdf.tolist(), 50000, 512, False)
    assert torch.equal(kept, pdf) and raw(strided[1]).tobytes() == expected[0]
    assert_restored(x, pdf, *strided, False)


@pytest.mark.parametrize("reshuff", [False, True])
def test_random_bits_that_outgrow_the_vendors_bound_come_back(reshuff, monkeypatch):
    """That takes over half a million elements for each core, so the chip is given only one."""
    monkeypatch.setattr(hans, "vector_cores", lambda chip: 1)
    x = torch.randint(0, 256, (1 << 21,), dtype=torch.uint8).view(torch.bfloat16)
    least, var_size = len(x) + len(x) // 64 + 8448 + 512, 0 if reshuff else 20000
    results = encode(x, True, reshuff, out=buffers(x, least - var_size, var_size))
    assert results[2].view(torch.int32)[0] == -1
    assert_restored(x, *results, reshuff)


def test_damage_is_refused_before_anything_is_written():
    x = torch.randn(65536)
    pdf, mantissa, fixed, var = encode(x, True, out=buffers(x, 36000, 60000))
    words, out = fixed.view(torch.int32), torch.zeros_like(x)
    last_widths = (512 + int(words[8]) - 8448) // 4 - 1
    for place in (0, 1, 2, 8, 9, 64, 65, last_widths, last_widths + 2049):
        for change in (-(2**30), -128, 1, 4096, 2**30):
            (damaged := words.clone())[place] += change
            with pytest.raises(Refusal, match="fixed must be as the encoder left it"):
                decode(mantissa, damaged.view(x.dtype), var, pdf, out=out)
    with pytest.raises(Refusal, match="fewer bytes"):
        decode(mantissa, fixed, var[:8], pdf, out=out)
    assert not out.any()


@pytest.mark.usefixtures("c_memory")
def test_c_writes_and_reads_the_same_bytes():
    x, roles = torch.randn(32768), ("pdf", "mantissa", "fixed", "var")
    expected = dict(zip(roles, encode(x, True, out=buffers(x, 16000, 32000)), strict=True))
    blanks = dict(zip(roles, buffers(x, 16000, 32000), strict=True))
    options = {"x": x, "statistic": True, "reshuff": False}
    status, message, found = forms.in_c(HansEncode.forms[-1], options | blanks)
    assert status == 0, message
    assert all(np.array_equal(raw(found[role].read()), raw(expected[role])) for role in roles)
    status, message, found = forms.in_c(HansDecode.forms[-1], expected | {"x": torch.zeros_like(x), "reshuff": False})
    assert status == 0 and torch.equal(found["x"].read(), x), message
