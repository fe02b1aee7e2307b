import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import uncann
from tests.support import run_python
from uncann.bench.compare import assert_close, assert_same_bits


def network(streams=4):
    sublayers = [nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 32), nn.GELU()) for _ in range(3)]
    connections = [uncann.HyperConnection(sublayer, 32, streams) for sublayer in sublayers]
    return nn.Sequential(uncann.ExpandStreams(streams), *connections, uncann.CollapseStreams(32, streams))


def gradients(model, y):
    return torch.autograd.grad(y.square().mean(), list(model.parameters()))


def distance(actual, expected):
    actual, expected = (torch.cat([t.flatten() for t in tensors]) for tensors in (actual, expected))
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("streams", [1, 2, 4, 8])
def test_a_new_network_is_close_to_a_residual_one(streams):
    model, x = network(streams), torch.randn(2, 9, 32)
    expected = x
    for connection in model[1:-1]:
        expected = expected + connection.sublayer(expected)
    assert distance([model(x)], [expected]) < 0.03  # alpha moves each gate by 1%, and one stream's gate is 0.98


def test_the_streams_part_and_every_parameter_learns():
    model, x = network(), torch.randn(2, 9, 32)
    streams = model[:-1](x)
    assert not torch.equal(streams[..., 0, :], streams[..., 1, :])
    assert all(gradient.abs().max() > 0 for gradient in gradients(model, model(x)))


def test_further_arguments_and_results_pass_through():
    attention, x = nn.MultiheadAttention(32, 2, batch_first=True), torch.randn(2, 9, 4, 32)
    memory = torch.randn(2, 5, 32)
    streams, weights = uncann.HyperConnection(attention, 32)(x, memory, value=memory)
    assert streams.shape == x.shape and weights.shape == (2, 9, 5)


def test_settings_reach_the_operators():
    options, x = {"hc_eps": 0.1, "norm_eps": 2.0}, torch.randn(5, 4, 32)
    connection, head = uncann.HyperConnection(torch.tanh, 32, iters=2, **options), uncann.CollapseStreams(32, **options)
    h_in, h_post, h_res = uncann.mhc_pre_sinkhorn(x, *connection.parameters(), iters=2, **options)
    assert_same_bits(connection(x), uncann.mhc_post(x, h_res, h_in.tanh(), h_post))
    assert_same_bits(head(x), uncann.mhc_head(x, *head.parameters(), **options))
    made = uncann.CollapseStreams(32, device="meta", dtype=torch.bfloat16)
    assert {(p.device.type, p.dtype) for p in made.parameters()} == {("meta", torch.bfloat16)}


@pytest.mark.slow_if_interpreted
def test_autocast_leaves_the_streams_and_coefficients_alone(backend):
    model, x = network(), torch.randn(2, 9, 32)
    plain = uncann.HyperConnection(nn.Identity(), 32)
    with torch.autocast("cpu", torch.bfloat16):
        y, untouched = model(x), plain(model[0](x))
    assert y.dtype == torch.float32
    assert_same_bits(untouched, plain(model[0](x)))
    assert 0 < distance(gradients(model, y), gradients(model, model(x))) < 2**-6  # a few roundings to bfloat16


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    model, x = network(), torch.randn(2, 9, 32, requires_grad=True)
    y = x
    for module in model:
        y = checkpoint(module, y, use_reentrant=reentrant)
    y.square().mean().backward()
    assert_same_bits([p.grad for p in model.parameters()], gradients(model, model(x)))


@pytest.mark.slow
def test_two_processes_under_ddp_match_one(tmp_path):
    model, x = network(), torch.randn(2, 9, 32)
    torch.save((model.state_dict(), x), tmp_path / "start.pt")
    (tmp_path / "rank.py").write_text("""
import sys, torch
from tests.mhc.test_modules import network
folder, rank = sys.argv[1], int(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
state, x = torch.load(f"{folder}/start.pt")
(model := network()).load_state_dict(state)
parallel = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(2):  # the second pass would fail if a parameter had missed its gradient
    model.zero_grad()
    parallel(x[rank]).square().mean().backward()
torch.save([p.grad for p in model.parameters()], f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
""")
    code = """
import subprocess, sys
script = open(f"{sys.argv[1]}/rank.py").read()
ranks = [subprocess.Popen([sys.executable, "-c", script, sys.argv[1], rank]) for rank in "01"]
sys.exit(any([rank.wait() for rank in ranks]))
"""
    run_python(code, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_same_bits(first, second)
    assert_close(*([torch.cat([g.flatten() for g in found])] for found in (first, gradients(model, model(x)))))


def test_a_copy_in_bfloat16_runs():
    model, x = network(), torch.randn(2, 9, 32)
    y = copy.deepcopy(model).bfloat16()(x.bfloat16())
    assert y.dtype == torch.bfloat16 and distance([y], [model(x)]) < 2**-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uncann.HyperConnection(32, 4), "sublayer must be a module"),
        (lambda: uncann.HyperConnection(nn.Identity(), 0), "hidden must be from 1"),
        (lambda: uncann.HyperConnection(nn.Identity(), 8, iters=0), "iters must be from 1"),
        (lambda: uncann.CollapseStreams(8, 9), "streams must be from 1 to 8"),
        (lambda: uncann.CollapseStreams(8, dtype=torch.float64), "dtype must be"),
        (lambda: uncann.ExpandStreams(2.0), "streams must be an int"),
        (lambda: uncann.CollapseStreams(8)(torch.ones(2, 100, 8)), r"x must have shape \[..., 4, 8\], as from Expand"),
        (lambda: uncann.HyperConnection(nn.Linear(8, 9), 8)(torch.ones(2, 4, 8)), "sublayer's output must have shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
