import itertools
import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.ascend.mx_oracle import E2M1, E4M3, dirty_950, randn  # noqa: F401
from tests.ascend.operators.matmul.operands import E8M0, int8, mx_backend, operand, scaled, ten_bits  # noqa: F401
from uncann.ascend.status import INVALID, Refusal
from uncann.bench.compare import assert_close, assert_same_bits, assert_sums_close

grouped = torch.ops.npu.npu_grouped_matmul

COUNTS = [2, 0, 3, 1]
CUT = {"group_list": torch.tensor(COUNTS), "group_list_type": 1, "group_type": 0, "split_item": 2}
LISTS = {
    "totals": {"group_list": torch.tensor([2, 2, 5, 6]), "group_list_type": None},
    "counts": {},
    "pairs": {"group_list": torch.tensor([[0, 2], [2, 3], [3, 1], [1, 0]]), "group_list_type": 2},
    "ints": {"group_list": [2, 2, 5, 6], "group_list_type": 0},
}


def on_meta(value):
    return tree_map_only(torch.Tensor, lambda t: t.to("meta"), value)


def call(x, weight, **options):
    """The fake kernel must describe the same results, unless their shapes are in a tensor."""
    results = grouped(x, weight, **options)
    if len(results) == 1 or len(x) > 1 or options["group_type"] == 2 or isinstance(options["group_list"], list):
        fakes = grouped(*on_meta((x, weight)), **on_meta(options))
        assert [(t.shape, t.dtype) for t in fakes] == [(t.shape, t.dtype) for t in results]
    return results


def assert_like(formula, x, weight, bias=(), **options):
    """Results and gradients are those of `formula` in float64, but for float32 sums and one rounding."""
    ours = [[t.detach().requires_grad_() for t in tensors] for tensors in (x, weight, bias)]
    wide = [[t.detach().double().requires_grad_() for t in tensors] for tensors in ours]
    actual, expected = call(*ours[:2], bias=ours[2] or None, **options), formula(*wide)
    assert_close(actual, expected)
    upstream = [torch.randn_like(t) for t in actual]
    found = torch.autograd.grad(actual, [*itertools.chain(*ours)], upstream)
    assert_close(found, torch.autograd.grad(expected, [*itertools.chain(*wide)], [t.double() for t in upstream]))
    return actual


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize("split_item", [0, 1, 2, 3])
@pytest.mark.parametrize("stacked", [False, True])
def test_rows_are_cut(kind, split_item, stacked):
    """The last two rows are in no group."""

    def formula(x, weight, bias):
        experts = zip(x[0][:6].split(COUNTS), *(t[0] if stacked else t for t in (weight, bias)), strict=True)
        parts = [rows @ w + b for rows, w, b in experts]
        return parts if split_item < 2 else [torch.cat([*parts, x[0].new_zeros(2, 3)])]

    dtype = torch.float32 if split_item % 2 else torch.bfloat16
    weight, bias = randn(4, 3, 5, dtype=dtype).mT, randn(4, 3, dtype=dtype if split_item else torch.float32)
    operands = ([weight], [bias]) if stacked else (weight.unbind(), bias.unbind())
    assert_like(formula, [randn(5, 8, dtype=dtype).T], *operands, **CUT | LISTS[kind] | {"split_item": split_item})


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize("split_item", [0, 3])
def test_k_is_cut(kind, split_item):
    def formula(x, weight, _):
        parts = [a @ b for a, b in zip(x[0][:, :6].split(COUNTS, 1), weight[0][:6].split(COUNTS), strict=True)]
        return [torch.stack(parts)] if split_item else parts

    options = CUT | LISTS[kind] | {"split_item": split_item, "group_type": 2}
    assert_like(formula, [randn(7, 5).T], [randn(7, 3)], **options)


@pytest.mark.parametrize("group_list", [None, torch.tensor([2, 3])])
def test_k_is_cut_for_a_list_of_weights(group_list):
    def formula(x, weight, _):
        return [x[0][:, :2] @ weight[0], x[0][:, 2:5] @ weight[1]]

    options = CUT | {"split_item": 0, "group_type": 2, "group_list": group_list}
    assert_like(formula, [randn(6, 4).T], [randn(2, 3), randn(3, 2)], **options)


def test_a_tensor_for_each_group():
    def formula(x, weight, _):
        return [a @ b for a, b in zip(x, weight[0] if len(weight) == 1 else weight, strict=True)]

    x, weight = [randn(2, 3, 4).transpose(0, 1), randn(0, 5), randn(2, 6)], [randn(4, 2), randn(5, 3), randn(6, 1)]
    assert_like(formula, x, weight, group_type=-1, split_item=None, act_type=None, tuning_config=[8])
    x, weight = [randn(count, 5) for count in COUNTS], [randn(4, 5, 3)]
    for options in (CUT, {"group_type": 0, "split_item": 3}, {"group_list": [2, 2, 5, 6], "split_item": 2}):
        (y,) = assert_like(lambda *lists: [torch.cat(formula(*lists))], x, weight, output_dtype=6, **options)
        assert y.dtype == torch.float32


def test_ints_cut_the_rows_whatever_group_type_says():
    def formula(x, weight, _):
        return [x[0][:2] @ weight[0], x[0][2:] @ weight[1]]

    assert_like(formula, [randn(5, 4)], [randn(4, 2), randn(4, 3)], group_list=[2, 5], group_type=-1, split_item=1)


def test_pairs_give_the_order_of_the_rows():
    x, weight = torch.ones(3, 1), torch.tensor([1.0, 2, 3]).view(3, 1, 1)
    (y,) = call([x], [weight], **CUT | {"group_list": torch.tensor([[2, 1], [0, 2]]), "group_list_type": 2})
    assert y.flatten().tolist() == [3, 1, 1]


def test_only_wanted_gradients_and_no_second_derivative():
    x, weight = torch.randn(6, 5), torch.randn(4, 3, 5, requires_grad=True)
    with torch.autocast("cpu"):
        (y,) = grouped([x], [weight.mT], **CUT)
    (grad,) = torch.autograd.grad(y.sum(), weight, create_graph=True)
    assert grad.is_contiguous()  # as the parameter is
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()
    y.mul_(2).sum().backward()
    assert_close(weight.grad, [torch.stack([2 * rows.sum(0).expand(3, 5) for rows in x.split(COUNTS)])])


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_int8(dtype):
    x, weight, scale, tokens = int8(6, 40), int8(4, 40, 3), ten_bits(torch.rand(4, 3) / 99), torch.rand(6)
    bias = torch.randint(-9999, 9999, (4, 3), dtype=torch.int32)
    parts = zip(x.split(COUNTS), weight, scale, tokens.split(COUNTS), bias, strict=True)
    expected = [scaled(*part, dtype or torch.int8) for part in parts]
    for given in (scale, scale.view(torch.int32).long() | 0x1FFF):
        y = call([x], [weight], scale=[given], per_token_scale=[tokens], bias=[bias], output_dtype=dtype, **CUT)
        assert_same_bits(y, torch.cat(expected))
    lists = {"scale": scale.unbind(), "per_token_scale": tokens.split(COUNTS), "bias": bias.unbind()}
    assert_same_bits(call(x.split(COUNTS), weight.unbind(), **lists, output_dtype=dtype, group_type=-1), expected)


def test_an_int32_result_is_not_scaled():
    x, weight = int8(6, 40), int8(4, 40, 3)
    expected = torch.cat([rows.int() @ w.int() for rows, w in zip(x.split(COUNTS), weight, strict=True)])
    for scale in (None, [torch.rand(4, 3)]):
        assert_same_bits(call([x], [weight], scale=scale, output_dtype=torch.int32, **CUT), expected)


def test_the_list_overload_keeps_its_released_keywords():
    x, weight, options = randn(6, 5), randn(4, 5, 3), {"x_dtype": 283, "tuning_config": [1], "output_dtype": 283}
    assert_same_bits(grouped.List([x], [weight], **CUT | LISTS["ints"], **options), grouped([x], [weight], **CUT))


@pytest.mark.parametrize("types", [(E4M3, E4M3, False), (E4M3, E4M3, True), (E2M1, E2M1, True), (E4M3, E2M1, True)])
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.usefixtures("mx_backend")
def test_mx(types, stacked):
    x, weight = operand((6, 168), types[0], -1), operand((4, 168, 6), types[1], -2, types[2])
    bias = randn(4, 6, dtype=torch.float32 if types[0] == types[1] else torch.bfloat16)
    codes, scale, biases = ([t] if stacked else t.unbind() for t in (weight.codes, weight.scale, bias))
    dtypes = {"x_dtype": types[0], "weight_dtype": types[1], "scale_dtype": E8M0, "per_token_scale_dtype": E8M0}
    (y,) = call([x.codes], codes, scale=scale, per_token_scale=[x.scale], bias=biases, output_dtype=15, **dtypes, **CUT)
    for part in zip(y.split(COUNTS), x.values.split(COUNTS), weight.values.mT, bias, strict=True):
        assert_sums_close(*part)


def case(**changes):
    return {"x": [randn(6, 5)], "weight": [randn(4, 5, 3)]} | CUT | changes


REFUSALS = {
    "x must hold at least one tensor": case(x=[]),
    "weight must hold at least one tensor": case(weight=[]),
    "got an empty list": case(x=[], weight=[]),
    "as -1, 0 or 2, got group_type=None": case(group_type=None),
    "must be -1, 0 or 2, got group_type=1": case(group_type=1),
    "split_item must be": case(split_item=4),
    "group_list_type must be": case(group_list_type=3),
    "group_list dtype must be INT64": case(group_list=torch.ones(4).int()),
    "group_list dim must be 2": case(group_list_type=2),
    "group_list must be a tensor of pairs": case(group_list_type=2, group_list=[0, 6]),
    "an entry for each of the 4 weights, got 2": case(group_list=torch.tensor([3, 3])),
    "x must hold a tensor for each of the 4 weights": case(group_list=None),
    "weight must hold at least one group": case(weight=[randn(0, 5, 3)], group_list=torch.zeros(0).long()),
    "group_list must hold at least one group": case(
        weight=[randn(5, 3)], group_list=torch.zeros(0).long(), group_type=2
    ),
    "group_list must be given": case(group_list=None, group_type=2),
    "x[0] dim must be 2, got": case(x=[randn(1, 6, 5)]),
    "weight[0] dim must be 2, got": case(group_type=2),
    "the same K": case(x=[randn(6, 4)]),
    "x[0] dtype must be": case(x=[torch.ones(6, 5).double()]),
    "weight[0] dtype must be BFLOAT16": case(weight=[torch.ones(4, 5, 3)]),
    "one N in all groups": case(weight=[randn(5, n) for n in (1, 2, 3, 4)]),
    "bias[0] shape must be [4, 3]": case(bias=[randn(3)]),
    "bias must hold as many tensors as weight": case(bias=[randn(3)] * 4),
    "scale[0] must be None for float operands": case(scale=[torch.ones(4, 3)]),
    "scale[0] shape must be [4, 3]": case(x=[int8(6, 5)], weight=[int8(4, 5, 3)], scale=[torch.ones(3)]),
    "antiquant_scale[0] dtype must be BFLOAT16": case(weight=[int8(4, 5, 3)], antiquant_scale=[torch.ones(4, 3)]),
    "antiquant_scale[0] shape must be [4, 3]": case(weight=[int8(4, 5, 3)], antiquant_scale=[randn(4, 5, 3)]),
    "rows that divide K, 5, got 2": case(weight=[torch.ones(4, 5, 2).int()], antiquant_scale=[randn(4, 2, 16)]),
    "offset[0] must be None for float operands": case(offset=[torch.ones(4, 3)]),
    "act_type must be 0 unless int8": case(act_type=2),
    "bias[0] must be None where K is cut": case(weight=[randn(5, 3)], group_type=2, bias=[torch.ones(3)]),
    "group_type must not cut K for int8": case(
        x=[int8(6, 5)], weight=[int8(5, 3)], scale=[torch.ones(4, 3)], group_type=2
    ),
    "at most the K of x, 5": case(weight=[randn(3, 3)] * 2, group_type=2, group_list=None, split_item=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    for given in (REFUSALS[message], on_meta(REFUSALS[message])):
        with pytest.raises(Refusal, match=re.escape(message)) as caught:
            grouped(**given)
        assert caught.value.status == INVALID


@pytest.mark.parametrize(
    ("kind", "entries"),
    [(0, [2, 1, 5, 6]), (0, [2, 2, 5, 7]), (1, [2, -1, 3, 1]), (1, [2**62] * 4), (2, [[4, 1]]), (2, [[1, 1], [1, 1]])],
)
def test_a_group_list_that_does_not_fit(kind, entries):
    for x in ([randn(6, 5)], [randn(count, 5) for count in COUNTS]):
        with pytest.raises(Refusal, match="group_list must"):
            grouped(**case(x=x, group_list=torch.tensor(entries), group_list_type=kind))


@pytest.mark.slow
@pytest.mark.parametrize("options", [CUT, CUT | LISTS["ints"] | {"split_item": 0}, CUT | {"split_item": 0}])
def test_compiled_training(options):
    def layer(x, weight, bias):
        return torch.cat(grouped([x], [weight.mT], bias=[bias], **options)).square().sum()

    tensors = [torch.randn(shape, requires_grad=True) for shape in ((6, 5), (4, 3, 5), (4, 3))]
    torch.compiler.reset()
    found, expected = (torch.autograd.grad(f(*tensors), tensors) for f in (torch.compile(layer, fullgraph=True), layer))
    assert_close(found, expected)
