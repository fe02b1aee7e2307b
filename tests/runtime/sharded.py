"""What each of several gloo processes checks against its own run on whole tensors. test_sharding.py launches it."""

import datetime
import itertools
import json
import os
import re
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch._dynamo  # which DTensor would import in each process, after the fork
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, init_device_mesh
from torch.utils._pytree import tree_map_only

import uncann
from tests.mhc import oracle
from tests.mhc.forms import FORMS, TRACE
from tests.support import OPS
from uncann.bench import inputs
from uncann.bench.compare import assert_close, assert_same_bits, assert_sums_close, leaves

R = Replicate()
bf16 = partial(inputs.normal, dtype=torch.bfloat16)


def spread(value, mesh, *placements):
    def one(tensor):
        raw = tensor.detach().view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype)
        moved = DTensor.from_local(raw, mesh).redistribute(placements=placements)
        return moved.view(tensor.dtype).detach().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, one, value)


def whole(result):
    return [(t.view(torch.uint8) if t.itemsize == 1 else t).detach().full_tensor() for t in leaves(result)]


def gradients(results, tensors):
    trained = [t for t in leaves(results) if t.requires_grad]
    upstream = [t.detach() for t in trained]
    return torch.autograd.grad(trained, [t for t in tensors if t is not None], upstream, allow_unused=True)


def assert_like_one_process(function, tensors, sharded):
    """Results have the same bits. Gradients are sums in another order, rounded once."""
    tensors, sharded = oracle.leaves_of(*tensors), oracle.leaves_of(*sharded)
    expected, actual = function(*tensors), function(*sharded)
    assert_same_bits(whole(actual), [t.detach() for t in leaves(expected)])
    if any(t.requires_grad for t in leaves(expected)):
        given = [t for t in sharded if t is not None]
        for ours, theirs, tensor in zip(gradients(actual, sharded), gradients(expected, tensors), given, strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert ours.placements == tensor.placements
                assert_close(whole(ours), [theirs])
    return leaves(actual)


def norms_and_quantisers(mesh, shape=(2, 3, 70), dim=1):
    for op in OPS:
        tensors = op.arguments(shape)
        sharded = [spread(t, mesh, Shard(dim) if t.ndim > 1 else R) for t in tensors]
        assert {t.placements for t in assert_like_one_process(op, tensors, sharded)} == {(Shard(dim),)}


def mhc(mesh, leading=(2, 3), dim=1):
    for form in [*FORMS, TRACE]:
        tensors = form.operands(leading, 2, 32, torch.bfloat16)
        sharded = [spread(t, mesh, Shard(dim) if i in form.per_token else R) for i, t in enumerate(tensors)]
        results = assert_like_one_process(form, tensors, sharded)
        stacked = 2 * (form is TRACE)
        assert [t.placements[0].dim for t in results] == [dim] * (len(results) - stacked) + [dim + 1] * stacked


def empty_shards(mesh):
    norms_and_quantisers(mesh, (1, 64), 0)
    mhc(mesh, (1,), 0)


def unused_results(mesh):
    tensors = oracle.leaves_of(*oracle.step_operands((3,), 2, 32))
    sharded = [spread(t, mesh, Shard(0) if i < 4 else R) for i, t in enumerate(tensors)]
    ours, theirs = (gradients(uncann.mhc_step(*given).h_post, given) for given in (sharded, tensors))
    assert_close(whole(ours), [*theirs[:-1], torch.zeros(32)])


def modules(mesh):
    def build():
        torch.manual_seed(0)
        layer = uncann.HyperConnection(torch.nn.Linear(32, 32), 32, 2)
        return torch.nn.Sequential(uncann.ExpandStreams(2), layer, uncann.CollapseStreams(32, 2))

    x, one, many = inputs.normal(6, 32, dtype=torch.float32), build(), distribute_module(build(), mesh)
    one(x).square().sum().backward()
    many(spread(x, mesh, Shard(0))).square().sum().backward()
    assert_close(whole([p.grad for p in many.parameters()]), [p.grad for p in one.parameters()], 1e-4)


def other_placements(mesh):
    x, residual, gamma = OPS[3].arguments((4, 64))
    for placements in [(Shard(1), Shard(1), Shard(0)), (R, Shard(0), Shard(0)), (R, R, R)]:
        sharded = [spread(t, mesh, p) for t, p in zip((x, residual, gamma), placements, strict=True)]
        assert_like_one_process(uncann.add_rms_norm, (x, residual, gamma), sharded)
    halves = DTensor.from_local(x / 2, mesh, [Partial()])
    result = uncann.add_rms_norm(halves, spread(residual, mesh, Shard(0)), spread(gamma, mesh, R))
    assert result.y.placements == (Shard(0),)
    assert_same_bits(whole(result), uncann.add_rms_norm(x, residual, gamma))


def blocks_and_bytes(mesh):
    cases = [((3, 128), -1, 1, True), ((3, 96), -1, 1, False), ((3, 70), -1, 1, False), ((3, 32), -1, 1, False)]
    cases += [((64, 4), 0, 0, True), ((96, 4), 0, 0, False), ((32, 4), 0, 1, True), ((32, 6), 0, 1, None)]
    for fmt, (shape, axis, dim, stays) in itertools.product(("e4m3", "e2m1"), cases):
        x, placements = bf16(*shape), (Shard(dim) if stays or (stays is None and fmt == "e4m3") else R,)
        expected, actual = (uncann.mx_quantize(t, fmt, axis=axis) for t in (x, spread(x, mesh, Shard(dim))))
        assert_same_bits(whole(actual), expected)
        values = spread(expected, mesh, Shard(dim)).dequantize()
        assert_same_bits(whole(values), expected.dequantize())
        assert actual.codes.placements == actual.scales.placements == values.placements == placements


def check_linear(mesh, function, width, fmt, of_x, of_weight, of_bias, of_result=None):
    x, bias = oracle.leaves_of(bf16(5, width), 8 * bf16(7, seed=2))
    weight = uncann.mx_quantize(bf16(7, width, seed=1), fmt)
    sharded = [spread(x, mesh, *of_x), spread(weight, mesh, *of_weight), spread(bias, mesh, *of_bias)]
    y, decoded = function(*sharded), weight.dequantize()
    assert of_result is None or list(y.placements) == of_result
    assert y.dtype == x.dtype
    assert_sums_close(*whole(y), x.detach(), decoded, bias.detach())
    grad = bf16(5, 7, seed=3)
    grad_x, grad_bias = whole(torch.autograd.grad(y, sharded[::2], spread(grad, mesh, *y.placements)))
    assert_sums_close(grad_x, grad, decoded.T)
    assert_sums_close(grad_bias[None], torch.ones(1, 5), grad.T)
    packed = uncann.mx_quantize(x, "e2m1")
    y = function(spread(packed, mesh, *of_x), *sharded[1:])
    assert_sums_close(*whole(y), packed.dequantize(), decoded, bias.detach())


def linear(mesh, formats=("e2m1",)):
    rows, columns = Shard(0), Shard(1)
    for fmt in formats:
        check = partial(check_linear, mesh, uncann.mx_linear)
        check(128, fmt, [R], [rows], [rows], [columns])
        check(70, fmt, [rows], [rows], [R], [columns])
        check(128, fmt, [columns], [columns], [R], [R])
        check(128, fmt, [rows], [columns], [rows], [R])
        check(128, fmt, [rows], [R], [R], [rows])
        for width in (32, 70, 96, 126):
            check(width, fmt, [columns], [columns], [R], [R])


def rotation(mesh):
    for width, placement in ((128, Shard(1)), (96, R)):
        x = bf16(5, width)
        for function in (uncann.mx_rotate, partial(uncann.mx_quantize, rotate=True)):
            results = assert_like_one_process(function, [x], [spread(x, mesh, Shard(1))])
            assert {t.placements for t in results} == {(placement,)}
    x, weight = bf16(5, 128).requires_grad_(), uncann.mx_quantize(bf16(7, 128, seed=1), "e2m1")
    for of_x, of_weight in ((R, Shard(0)), (Shard(1), Shard(1))):
        y = uncann.mx_linear(spread(x, mesh, of_x), spread(weight, mesh, of_weight), rotate=True)
        assert_sums_close(*whole(y), uncann.mx_rotate(x.detach()), weight.dequantize())


def linear_fp8(mesh):
    linear(mesh, ("e4m3",))


def terms_are_not_rounded(mesh):
    """Each process's sum is about 8192, where bfloat16 steps by 64."""
    x, weight = torch.full((1, 64), 256.0).bfloat16(), torch.ones(1, 64)
    x[0, 0], weight[0, 32:] = 258, -1
    operands = spread((x, uncann.mx_quantize(weight)), mesh, Shard(1))
    assert uncann.mx_linear(*operands, spread(torch.ones(1), mesh, R)).full_tensor().item() == 3


def out(mesh):
    x, residual, gamma = OPS[5].arguments((5, 64))
    sharded = [*spread((x, residual.clone()), mesh, Shard(0)), spread(gamma, mesh, R)]
    earlier = uncann.add_rms_norm_mx_quant(sharded[1], sharded[1], sharded[2])._replace(residual=sharded[1])
    assert uncann.add_rms_norm_mx_quant(*sharded, out=earlier) is earlier and sharded[1]._version > 0
    assert_same_bits(whole(earlier), uncann.add_rms_norm_mx_quant(x, residual, gamma))


def errors(mesh):
    x, gamma = OPS[2].arguments((4, 96))
    rows = spread(x, mesh, Shard(0))
    with pytest.raises(TypeError, match="gamma must be a DTensor, like x, got Tensor"):
        uncann.rms_norm(rows, gamma)
    with pytest.raises(ValueError, match=r"gamma must have shape \(96,\)"):
        uncann.rms_norm(rows, spread(gamma[:48], mesh, R))
    with pytest.raises(ValueError, match="gamma must be on the mesh of x"):
        uncann.rms_norm(rows, spread(gamma, init_device_mesh("cpu", (2, 1)), R, R))
    with pytest.raises(ValueError, match=r"out\.codes must have the result's placements"):
        uncann.mx_quantize(rows, out=spread(uncann.mx_quantize(x), mesh, R))
    uneven = DTensor.from_local(x.split(64, 1)[dist.get_rank()], mesh, [Shard(1)], shape=x.shape, stride=x.stride())
    with pytest.raises(ValueError, match=r"x must be cut as torch.chunk cuts, which leaves this process \(4, 48\)"):
        uncann.mx_quantize(uneven)
    with pytest.raises(NotImplementedError, match="sharding strategy"):
        torch.ops.uncann.sinkhorn(spread(torch.ones(2, 2, 2), mesh, R), 1, 0.0)


def the_docs_example(mesh):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text(encoding="utf-8")
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names := {})
    x, *weights = (tree_map_only(DTensor, DTensor.full_tensor, names[name]) for name in ("x", "gate", "up", "down"))
    hidden = uncann.swiglu_mx_quant(*(uncann.mx_linear(x, weight) for weight in weights[:2]))
    assert_sums_close(*whole(names["y"]), hidden.dequantize(), weights[2].dequantize())


def compiled(mesh):
    for backend in ("aot_eager", "uncann"):
        torch.compiler.reset()
        compile = partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
        for op in (OPS[3], OPS[5]):
            tensors = op.arguments((6, 64))
            sharded = [spread(t, mesh, Shard(0) if t.ndim > 1 else R) for t in tensors]
            assert_like_one_process(compile(getattr(uncann, op.name)), tensors, sharded)
        for of_weight in (Shard(0), Shard(1)):
            torch.compiler.reset()
            check_linear(mesh, compile(uncann.mx_linear), 128, "e4m3", [R], [of_weight], [R])


def two_dimensions(_):
    mesh, choices = init_device_mesh("cpu", (2, 2)), list(itertools.product([R, Shard(0), Shard(1)], repeat=2))
    for width, of_x, of_weight in itertools.product((64, 128), choices, choices):
        check_linear(mesh, uncann.mx_linear, width, "e2m1", of_x, of_weight, [R, Shard(0)])
    for placements in choices:
        tensors = OPS[3].arguments((3, 5, 64))
        sharded = [spread(t, mesh, *(placements if t.ndim > 1 else (Shard(0), R))) for t in tensors]
        assert_like_one_process(OPS[3], tensors, sharded)


def main(folder, processes, *cases):
    """Forks, so that torch is imported once. Each process writes what went wrong in each case that it reached."""
    rank, children = 0, []
    for other in range(1, int(processes)):
        if not (child := os.fork()):
            rank = other
            break
        children.append(child)
    torch.set_num_threads(1)
    timeout, found = datetime.timedelta(seconds=300), {}
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, int(processes), rank)
    mesh = init_device_mesh("cpu", (int(processes),))
    for case in cases:
        try:
            globals()[case](mesh)
            found[case] = ""
        except (Exception, pytest.fail.Exception):
            found[case] = traceback.format_exc()
            break  # the processes are out of step
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    if not any(found.values()):
        dist.barrier()
    if rank == 0 and not any(found.values()):
        for child in children:
            os.waitpid(child, 0)
    os._exit(0)
