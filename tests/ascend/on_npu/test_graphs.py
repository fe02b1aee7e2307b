"""A replayed `NPUGraph` equals the eager calls, or the capture is refused."""

import copy
import json
import re
import threading
from pathlib import Path

import pytest
import torch
import torch_npu
from torch import nn
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

import uncann
from uncann.ascend.device import dispatch
from uncann.ascend.device.signatures import Signature


def captured(function, *args, **options):
    with torch.npu.graph(graph := torch.npu.NPUGraph(), **options):
        return graph, function(*args)


def assert_equal(found, expected):
    torch.testing.assert_close(*_pytree.tree_map(lambda t: t.detach().cpu(), (found, expected)), rtol=0, atol=0)


def as_compiled(x, count):
    def function(x, count):
        return x[:, count.add_(1) % 2] // count, count

    return dispatch.call_on_host(Signature("function", ("x", "count"), frozenset({"count"})), function, (x, count), {})


def with_recomputation(x, count):
    leaf = x.detach().requires_grad_()
    y = checkpoint(lambda t: nn.functional.dropout(t.sin()).exp(), leaf, use_reentrant=False)
    return y, torch.autograd.grad(y.sum(), leaf), torch.rand_like(x)


def through_the_host(x, count):
    on_host = x.to("cpu", non_blocking=True)
    return on_host.to("npu", non_blocking=True) + torch.tensor([2.0]).npu(), on_host


def with_a_changing_scalar(x, count):
    scalar = torch.tensor(1.0)
    return x * scalar, x * scalar.add_(1)


def with_autocast(x, count):
    with torch.autocast("npu", torch.bfloat16):
        return x @ x.T


FUNCTIONS = {
    "in place": lambda x, count: (x[0].mul_(2) + count.add_(1), x.T.softmax(0)),
    "out": lambda x, count: torch.sort(x, out=(x.new_empty(0), count.new_empty(0))),
    "indices": lambda x, count: x.index_copy_(0, count.add_(1) % 4, x[x.argmax(1) % 4][:1] // count),
    "statistics": lambda x, count: nn.functional.batch_norm(x[:2] * 2, x[2], x[3].abs_(), training=True),
    "vendor": lambda x, count: torch_npu.npu_rms_norm(x * 2, x[1]),
    "own": lambda x, count: uncann.sinkhorn(x[:, :4].unsqueeze(0) * 2),
    "random": lambda x, count: (torch.multinomial(x.softmax(1), 2), x.uniform_(), torch.randperm(9, device="npu")),
    "generator": lambda x, count: torch.randn(4, device="npu", generator=torch.Generator("npu").manual_seed(3)),
    "masked": lambda x, count: x[torch.arange(4, device="npu") > 1] * 2,
    **{
        f.__name__: f
        for f in (as_compiled, with_recomputation, through_the_host, with_a_changing_scalar, with_autocast)
    },
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_equals_the_eager_calls(name):
    ours = torch.randn(4, 32).npu(), torch.zeros(1, dtype=torch.int64).npu()
    theirs, state = copy.deepcopy(ours), torch.npu.get_rng_state()
    graph, found = captured(FUNCTIONS[name], *ours)
    assert_equal((ours, torch.npu.get_rng_state()), (theirs, state))
    for _ in range(2):
        theirs[0].copy_(ours[0].normal_())
        with torch.random.fork_rng([0], device_type="npu"):
            expected = FUNCTIONS[name](*theirs), torch.npu.get_rng_state()
        graph.replay()
        assert_equal(((found, torch.npu.get_rng_state()), ours), (expected, theirs))


@pytest.mark.parametrize("options", [{"capturable": True}, {"capturable": True, "foreach": True}, {"fused": True}])
def test_a_training_step(options):
    def step(model, optimiser):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()

    x, model = torch.randn(4, 8).npu(), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU()).npu()
    ours, theirs = [(each, torch.optim.AdamW(each.parameters(), **options)) for each in (model, copy.deepcopy(model))]
    step(*ours), step(*theirs)
    graph, _ = captured(step, *ours)
    for _ in range(3):
        x.normal_()
        graph.replay(), step(*theirs)
    assert_equal(ours[0].state_dict(), theirs[0].state_dict())
    with pytest.raises(RuntimeError, match="capturable=True"):
        captured(step, model, torch.optim.AdamW(model.parameters()))


def test_the_host_cannot_wait_in_a_capture():
    x = torch.ones(2).npu()
    with torch.npu.graph(torch.npu.NPUGraph()):
        assert torch.npu.is_current_stream_capturing() and torch.npu.current_stream().is_capturing()
        for wait in (x.sum().item, x.cpu, x.tolist, x.nonzero, torch.npu.synchronize):
            with pytest.raises(RuntimeError, match="not allowed while an NPUGraph captures"):
                wait()
    host = torch.ones(2)
    with pytest.raises(RuntimeError, match="must not change"):
        captured(lambda: (x.copy_(host), host.zero_()))


def test_a_shape_that_changes_is_an_error():
    x = torch.tensor([1, -1]).npu()
    graph, _ = captured(lambda: x[x > 0])
    x.abs_()
    with pytest.raises(RuntimeError, match=r"must give torch.int64 of shape \(1,\)"):
        graph.replay()


def test_a_freed_storage_is_an_error_until_it_is_back():
    x = torch.ones(1 << 12).npu()
    graph, y = captured(lambda: x + 1)
    for tensor in (x, y):
        tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="freed or shrunk"):
            graph.replay()
        tensor.untyped_storage().resize_(tensor.nbytes)
    x.fill_(2)
    graph.replay()
    assert y.unique().tolist() == [3]


def test_only_the_threads_on_its_streams_are_captured():
    counts, joined = torch.zeros(3).npu(), torch.npu.Stream()

    def count(place, stream):
        with torch.npu.stream(stream):
            counts[place].add_(1)

    def capture():
        joined.wait_stream(torch.npu.current_stream())
        for args in enumerate([None, torch.npu.Stream(), joined]):
            (thread := threading.Thread(target=count, args=args)).start()
            thread.join()

    graph, _ = captured(capture)
    assert counts.tolist() == [1, 1, 0]
    graph.replay(), graph.replay()
    assert counts.tolist() == [1, 1, 2]


def test_host_functions_and_inner_graphs_run_in_each_replay(tmp_path):
    x, seen = torch.zeros(1).npu(), []
    inner, _ = captured(x.add_, 1)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        inner.replay()
        torch.npu._launch_host_func(torch.npu.current_stream(), lambda t: seen.append(t.item()), x)
    graph.replay(), graph.replay()
    graph.debug_dump(tmp_path / "graph")
    assert seen == [1, 2] and json.loads((tmp_path / "graph").read_text()) == ["aten.add_.Tensor", "host function"]


def test_a_tensor_is_printed_and_saved_in_each_replay(tmp_path, capsys):
    x = torch.zeros(1).npu()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        torch.ops.npu.print_npugraph_tensor(x.add_(1), tensor_name="x")
        torch.ops.npu.save_npugraph_tensor.tensor_list([x], save_path=str(tmp_path / "x"))
    graph.replay(), graph.replay()
    assert capsys.readouterr().out == "".join(f"x=tensor([{n}.]), shape=(1,), dtype=torch.float32\n" for n in (1, 2))
    assert torch.load(tmp_path / "x_device_0_0.pt") == [torch.tensor([2.0])]


def test_the_examples_of_the_page_run():
    page = (Path(__file__).parents[3] / "docs" / "ascend-graphs.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {"torch": torch})
    assert "handle" in names


@pytest.mark.parametrize("replays_first", [True, False])
def test_a_task_group_is_updated(replays_first):
    x, out, event, side = torch.ones(2).npu(), torch.zeros(2).npu(), torch.npu.ExternalEvent(), torch.npu.Stream()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        event.wait(stream := torch.npu.current_stream())
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        torch.mul(x, 0, out=out)
        handle = torch.npu.graph_task_group_end(stream)
        y = out + 1

    def update(factor):
        with side:
            torch.npu.graph_task_update_begin(side, handle)
            torch.mul(x, factor, out=out)
            torch.npu.graph_task_update_end(side)
            event.record(side)

    for factor in (2, 3):
        if not replays_first:
            update(factor)
        graph.replay()
        later = y * 10
        if replays_first:
            update(factor)
        assert later.tolist() == [10 * factor + 10] * 2
    for misplaced in (
        torch.npu.graph_task_group_begin,
        torch.npu.graph_task_group_end,
        torch.npu.graph_task_update_end,
    ):
        with pytest.raises(RuntimeError, match=f"{misplaced.__name__} must"):
            misplaced(side)


def test_attentions_lengths_are_updated():
    def attend(length):
        options = {"num_heads": 2, "input_layout": "BNSD", "actual_seq_lengths_kv": [length]}
        return torch_npu.npu_fused_infer_attention_score(key[:, :, :1], key, key, **options)[0] * 2

    key = torch.randn(1, 2, 8, 16, dtype=torch.float16).npu()
    graph, found = captured(attend, 1, auto_dispatch_capture=True)
    for length in (3, 7):
        graph.replay()
        graph.update([{"actual_seq_lengths_kv": [length]}])
        assert_equal(found, attend(length))
    with pytest.raises(RuntimeError, match="must hold 1 dict"):
        graph.update([{}, {}])
    with pytest.raises(RuntimeError, match="auto_dispatch_capture=True"):
        captured(attend, 1)[0].update([{}])


def test_graphed_callables_accumulate_the_eager_gradients():
    eager = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).npu()
    graphed = torch.npu.make_graphed_callables(copy.deepcopy(eager), (torch.zeros(4, 8).npu().requires_grad_(),))
    for _ in range(2):
        x, found = torch.randn(4, 8).npu(), []
        for model in (graphed, eager):
            (y := model(leaf := x.clone().requires_grad_())).square().sum().backward()
            found.append([y, leaf.grad, *(each.grad for each in model.parameters())])
        assert_equal(*found)
    with pytest.raises(RuntimeError, match="shapes of sample_args"):
        graphed(x[:1])


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this PyTorch has none")
def test_the_accelerators_graph():
    x = torch.zeros(1).npu()
    with torch.Stream(), (graph := torch.accelerator.Graph()):
        x.add_(1)
    graph.replay()
    assert x.item() == 1


def test_a_graph_holds_the_hosts_memory_only_for_what_the_program_keeps():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    def chain(x):
        for _ in range(40):
            x = x + 1
        return x, x[: 1 << 16].to("cpu", non_blocking=True)

    x = torch.zeros(1 << 20, device="npu")
    captured(chain, x[:4])
    before = resident()
    graph, (result, on_host) = captured(chain, x)
    for start in range(2):
        x.fill_(start)
        graph.replay()
        torch.npu.synchronize()
        assert result.unique().tolist() == on_host.unique().tolist() == [start + 40]
    assert resident() - before < 20 * x.nbytes
