"""`uncann.copy`. The npu device's tests use `assert_copies` too."""

import itertools

import pytest
import torch

import uncann

LAYOUTS = {  # of 128 x 128, in a buffer of 260 x 260
    "at an offset": lambda buffer: buffer.flatten()[7 : 7 + 128 * 128].view(128, 128),
    "sliced": lambda buffer: buffer[3:131, 5:133],
    "transposed": lambda buffer: buffer[1:129, 2:130].T,
    "stepped": lambda buffer: buffer[1:257:2, 3:259:2],
}
DTYPES = [
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e8m0fnu,
    torch.float4_e2m1fn_x2,
    torch.bool,
    torch.uint16,
]
DTYPES += [torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.complex64, torch.complex128]
DEVICES = ["cpu", *(f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2)))]


def assert_copies(dtype, target, source, to="cpu", origin="cpu"):
    """Random bytes hold every NaN. The expected buffer is made byte by byte, by NumPy."""
    buffers = [torch.randint(256, (260, 260 * dtype.itemsize), dtype=torch.uint8) for _ in range(2)]
    expected, src_bytes = (buffer.numpy().reshape(260 * 260, -1).copy() for buffer in buffers)
    places = torch.arange(260 * 260).view(260, 260)
    expected[LAYOUTS[target](places).numpy()] = src_bytes[LAYOUTS[source](places).numpy()]

    buffers = [buffers[0].to(to), buffers[1].to(origin)]
    dst, src = (LAYOUTS[layout](buffer.view(dtype)) for layout, buffer in zip((target, source), buffers, strict=True))
    assert uncann.copy(dst, src) is dst and dst.device == buffers[0].device
    assert buffers[0].cpu().numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_layouts_keep_every_bit_and_touch_nothing_else(dtype):
    for layouts in itertools.product(LAYOUTS, repeat=2):
        assert_copies(dtype, *layouts)


@pytest.mark.triton
@pytest.mark.skipif(len(DEVICES) == 1, reason="needs a GPU")
def test_between_the_host_and_gpus():
    for arguments in itertools.product(DTYPES, LAYOUTS, LAYOUTS, DEVICES, DEVICES):
        assert_copies(*arguments)


def test_an_overlap_with_the_source_does_not_smear():
    x = torch.arange(9.0).view(3, 3)
    uncann.copy(x[:, 1:], x[:, :-1])
    assert x.tolist() == [[0, 0, 1], [3, 3, 4], [6, 6, 7]]
    assert uncann.copy(x, x.T).tolist() == [[0, 3, 6], [0, 3, 6], [1, 4, 7]]


def test_odd_but_sound_tensors():
    z, buffer = torch.randn(3, dtype=torch.complex64), torch.zeros(8)
    assert torch.equal(uncann.copy(torch.empty_like(z), z.conj()), z.conj())
    assert torch.equal(uncann.copy(torch.empty(3), z.conj().imag), -z.imag)
    assert uncann.copy(torch.empty(()), torch.tensor(2.0)) == 2 and uncann.copy(buffer[:0], buffer[:0]).shape == (0,)
    uncann.copy(buffer.as_strided((3, 2), (2, 3)), torch.ones(1).expand(3, 2))
    assert buffer.tolist() == [1, 0, 1, 1, 1, 1, 0, 1]


def test_autograd_sees_the_write():
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    with torch.no_grad():
        uncann.copy(weight, torch.zeros(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def freed():
    (x := torch.ones(2, 2)).untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("dst", "src", "message"),
    [
        (None, torch.ones(2), r"src must have the shape of dst, \(2, 2\), got \(2,\)"),
        (None, torch.ones(2, 2).half(), "src must have the dtype of dst"),
        (torch.zeros(2, dtype=torch.float8_e8m0fnu), torch.ones(2, dtype=torch.uint8), "src must have the dtype"),
        (torch.zeros(2).expand(2, 2), torch.ones(2, 2), "dst must not overlap itself"),
        (torch.zeros(9).as_strided((2, 2), (4, 4)), torch.ones(2, 2), "dst must not overlap itself"),
        (None, [[1, 2], [3, 4]], "src must be a tensor"),
        (None, torch.ones(2, 2).to_sparse(), "src must be a dense tensor"),
        (None, torch.ones(2, 2, device="meta"), "src must hold data"),
        (None, freed, "src must lie within its storage"),
        (None, torch.ones(2, 2, requires_grad=True), "src requires one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_writes_nothing(dst, src, message):
    dst = torch.zeros(2, 2) if dst is None else dst
    before = dst.untyped_storage().tolist()
    with pytest.raises((TypeError, ValueError), match=message):
        uncann.copy(dst, src() if callable(src) else src)
    assert dst.untyped_storage().tolist() == before
