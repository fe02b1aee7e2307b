import random

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from tests.compiler.running import compiled, rewritten
from uncann.bench import inputs
from uncann.bench.compare import assert_close, assert_same_bits

UNARY = [torch.sin, torch.relu, torch.neg, torch.tanh, lambda t: t * 0.3, lambda t: t.float().cos().to(t.dtype)]
BINARY = [torch.add, torch.mul, torch.maximum, lambda a, b: torch.where(a > 0, a, b), lambda a, b: b - a]


def random_graph(seed):
    """A function of pointwise operators and cats, and its inputs: uneven and empty parts, broadcasts, any axis."""
    choose = random.Random(seed)
    shape, dtype = (
        [choose.choice([1, 2, 5, 33]) for _ in range(choose.randint(1, 3))],
        choose.choice([torch.bfloat16, torch.half]),
    )
    tensors, steps = [], []

    def new(shape):
        tensors.append(inputs.normal(*shape[::-1], dtype=dtype, seed=len(tensors)).permute(*range(len(shape))[::-1]))
        tensors[-1] = tensors[-1].contiguous() if choose.random() < 0.7 else tensors[-1]
        return len(tensors) - 1

    new(shape)
    for kind in ["cat", *choose.choices(["cat", "unary", "binary", "binary", "self", "keep"], k=5)]:
        if kind == "cat":
            dim, sizes = choose.randrange(-len(shape), len(shape)), choose.choices([0, 1, 3, 8], k=choose.randint(1, 2))
            others = [
                (
                    new([size if d == dim % len(shape) else s for d, s in enumerate(shape)]),
                    choose.choice([None, *UNARY]),
                )
                for size in sizes
            ]
            shape[dim] += sum(sizes)
            steps.append((kind, dim, others))
        elif kind == "binary":
            steps.append(
                (
                    kind,
                    choose.choice(BINARY),
                    new([choose.choice([1, s, s]) for s in shape][choose.randrange(len(shape)) :]),
                )
            )
        else:
            steps.append((kind, choose.choice(UNARY), None))

    def function(*tensors):
        x, kept = tensors[0], []
        for kind, first, second in steps:
            if kind == "cat":
                x = torch.cat([x, *(make(tensors[index]) if make else tensors[index] for index, make in second)], first)
            elif kind == "binary":
                x = first(x, tensors[second])
            elif kind == "keep":
                kept.append(x)
            else:
                x = first(x) + x if kind == "self" else first(x)
        return x, *kept

    return function, tensors


@pytest.mark.slow
@pytest.mark.ci
def test_random_graphs_are_rewritten_into_the_same_arithmetic():
    """Run eagerly, the rewritten graph rounds where the original does. Only vector and scalar sines may differ."""
    fired = 0
    for seed in range(16):
        function, tensors = random_graph(seed)
        fused, matches = rewritten(function, dynamic=seed % 8 == 0)
        assert_close(fused(*tensors), function(*tensors), 2**-8)
        fired += any(match.reason is None for match in matches)
    assert fired > 8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_through_inductor(seed):
    """It rounds at some of the places where eager does, so it is as near to float32 as eager is, and one rounding."""
    function, tensors = random_graph(seed)
    results = compiled(function, options={"exact": False})(*tensors)
    for ours, eager, exact in zip(results, function(*tensors), function(*(t.float() for t in tensors)), strict=True):
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        assert (ours - exact).norm() <= (eager - exact).norm() + torch.finfo(ours.dtype).eps / 2 * exact.norm()


@pytest.mark.slow
@pytest.mark.ci
def test_one_buffer_and_one_rounding():
    def rotary(q, cos, sin):
        first, second = q.chunk(2, -1)
        return q * cos + torch.cat([-second, first], -1) * sin

    def both(q, cos, sin, a, b, w, bits):
        return rotary(q, cos, sin), torch.cat([a * 3, b[:0], b]) * w + 1, torch.cat([bits, bits])

    q, cos, sin, a, b, w = (
        torch.randn(shape).bfloat16() for shape in [(2, 9, 3, 64), *[(9, 64)] * 2, (5, 40), (3, 40), (8, 1)]
    )
    tensors = (q.transpose(1, 2), cos, sin, a, b, w, inputs.every_pattern(torch.bfloat16))
    results, (code,) = run_and_get_code(compiled(both, options={"exact": False}), *tensors)
    assert code.count("= empty_strided_cpu(") == 3 and results[0].stride() == rotary(*tensors[:3]).stride()
    assert_same_bits(results[:2], [t.bfloat16() for t in both(*(t.float() for t in tensors))[:2]])
    assert torch.equal(results[2].view(torch.int16), tensors[-1].view(torch.int16).repeat(2))


@pytest.mark.parametrize(
    ("function", "reasons"),
    [
        (lambda x: ((y := torch.cat([x, x.sin()])) * 2, y), ["needed whole"]),
        (lambda x: torch.cat([x, x.sin()]).float().sum(-1), ["needed whole"]),
        (lambda x: torch.cat([x + i for i in range(200)]).sin().cos().tanh(), ["would be repeated"]),
        (lambda x: torch.cat([x, x.sin()]).softmax(-1), ["needed whole"]),
        (lambda x: torch.cat([x[0], x[x > 0]]) * 2, ["depends on the data"]),
        (lambda x: torch.cat([x.float(), x.float().sin()]) * 2, []),
    ],
)
def test_where_it_would_cost_more(function, reasons):
    fused, matches = rewritten(function)
    fused(torch.ones(2, 3).half())
    assert len(matches) == len(reasons) and all(r in found.reason for r, found in zip(reasons, matches, strict=True))
