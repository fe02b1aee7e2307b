import pytest
import torch

from uncann.ascend.operators.format.labels import Format, get_npu_format
from uncann.ascend.status import Refusal

npu = torch.ops.npu
E2M1 = 296


def test_a_format_is_read_back_and_changes_no_value():
    x = torch.randn(4, 6).half().requires_grad_()
    cast = npu.npu_format_cast(x.T, 29)
    holders = (x, cast, cast[1:], torch.nn.Parameter(cast), npu.npu_format_cast(cast, 2), cast + 1)
    assert [npu.get_npu_format(t) for t in holders] == [2, 29, 29, 29, 2, 2] and torch.equal(cast, x.T)
    assert torch.equal(torch.autograd.grad(cast, x, cast)[0], x)
    assert npu.npu_format_cast_(x, 0) is x and npu.get_npu_format(x) == 0
    codes = torch.randint(256, (128, 128), dtype=torch.uint8)
    assert torch.equal(npu.npu_format_cast(codes.view(torch.float4_e2m1fn_x2).T, 29).view(torch.uint8), codes.T)


def test_a_new_tensors_format_follows_its_rank():
    assert [str(get_npu_format(torch.ones([1] * rank))) for rank in (3, 4, 5, 6)] == ["ND", "NCHW", "NCDHW", "ND"]
    assert get_npu_format(self=torch.ones(2, 2).view(1, 1, 2, 2)) is Format.ND


@pytest.mark.parametrize("acl_format", [3, 4, 32, 33, 47])
def test_every_spelling(acl_format):
    def x():
        return torch.ones(1).expand(1, 2, 3, 4)

    model = npu.npu_format_cast(x(), acl_format)
    results = [npu.npu_format_cast(input=x(), acl_format=acl_format), npu.npu_format_cast(x(), model)]
    for cast in (npu.npu_format_cast, npu.npu_format_cast_):
        results += [cast(self=x(), acl_format=acl_format), cast(x(), Format(acl_format), None)]
    assert [get_npu_format(result) for result in results] == [acl_format] * 6


def test_the_default_overload_takes_the_released_spelling_too():
    cast, x = npu.npu_format_cast.default, torch.ones(2, 4, dtype=torch.int32)
    results = [cast(input=x, acl_format=29), cast(self=x, acl_format=29), cast(x, 29, None), cast(x, 29, torch.float16)]
    assert [get_npu_format(result) for result in results] == [29, 29, 29, 50]
    with pytest.raises(RuntimeError, match="npu_format_cast"):
        cast(x, 29, torch.float16, customize_dtype=torch.int8)


def test_an_image_comes_back_as_nchw():
    for cast in (npu.npu_format_cast, npu.npu_format_cast_):
        assert [get_npu_format(cast(cast(torch.ones(1, 2, 3, 4), via), 2)) for via in (0, 3, 4)] == [2, 0, 0]


def test_in_place_from_a_tensor_keeps_the_format():
    target, source = npu.npu_format_cast(torch.zeros(1, 2, 3, 4), 3), torch.randn(1, 2, 3, 4)
    assert npu.npu_format_cast_(target, source) is target
    assert get_npu_format(target) == 3 and torch.equal(target, source)


@pytest.mark.parametrize(
    ("dtype", "options", "on_950"),
    [
        (torch.int8, {}, 29),
        (torch.float32, {}, 29),
        (torch.int32, {"customize_dtype": torch.float16}, 50),
        (torch.int32, {"customize_dtype": torch.int32}, 29),
        (torch.float32, {"customize_dtype": torch.float8_e4m3fn}, 51),
        (torch.uint8, {"customize_dtype": torch.float8_e4m3fn, "input_dtype": E2M1}, 50),
    ],
)
def test_the_950_names_the_width_of_the_tiles(dtype, options, on_950, monkeypatch):
    for chip, expected in (("Ascend950", on_950), ("Ascend910B", 29)):
        monkeypatch.setenv("UNCANN_CHIP", chip)
        for cast in (npu.npu_format_cast, npu.npu_format_cast_):
            assert get_npu_format(cast(torch.ones(2, 4, dtype=dtype), 29, **options)) == expected


def test_a_vector_stays_plain_on_the_910b(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert get_npu_format(npu.npu_format_cast(torch.ones(4), 29)) is Format.ND


def test_an_unknown_format_changes_nothing():
    with pytest.raises(Refusal, match=r"acl_format must be .* got 5"):
        npu.npu_format_cast_(x := torch.ones(2, 2), 5)
    assert get_npu_format(x) is Format.ND


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_code_sees_the_format(mode):
    with mode():
        x = npu.npu_format_cast(torch.ones(1, 1).half(), 29)
        for read in (npu.get_npu_format, get_npu_format):
            assert torch.compile(lambda x, read=read: x * int(read(x)), backend="aot_eager")(x) == 29
