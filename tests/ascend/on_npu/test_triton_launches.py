"""Triton kernels on npu tensors: control flow, memory, the dialect's extensions, graphs and bad input."""

import collections
import concurrent.futures
import types

import pytest
import torch
import triton
import triton.language as tl
import triton.language.extra.cann.extension as al


def npu(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="npu")


@triton.jit
def add(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + lanes, lanes < n, care_padding=False)
    tl.store(out_ptr + lanes, x + tl.load(y_ptr + lanes, lanes < n, other=0), lanes < n)


def test_a_kernel_works_in_place_on_views_with_blocks_of_any_size():
    whole = torch.arange(20.0, device="npu")
    add[lambda meta: (triton.cdiv(10, meta["BLOCK"]),)](whole[5:], whole[5:], whole[5:], 10, BLOCK=3, multibuffer=True)
    assert whole.tolist() == [2 * i if 5 <= i < 15 else i for i in range(20)]
    add[(0,)](whole, whole, whole, 10, 3)
    assert whole[1] == 1


@triton.jit
def steps_to_one(n):
    if n < 1:
        return -1
    count = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        count += 1
    return count


@triton.jit
def loops(out, numbers, last):
    here = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    if here > last:
        return
    a, b, pointer = 0, 1, out + 3 * here
    for _ in tl.range(here, 0, -1):
        a, b = b, a + b
    for i in tl.static_range(2):
        tl.store(pointer, steps_to_one(tl.load(numbers + here)) if i else a)
        pointer += 1
    for _ in range(here):
        if here > 0:
            for i in tl.static_range(3):  # a constant from outside, which one arm changes
                b += i
    if here % 2:  # noqa: SIM108 (a statement is what is tested)
        block = tl.full([2], 7, tl.int32)
    else:
        block = tl.arange(0, 2)
    tl.store(pointer, tl.sum(block))


def test_control_flow():
    out = torch.zeros(6, 3, dtype=torch.int32, device="npu")
    loops[3, 2](out, npu([0, 1, 6, 7, 27, 5], torch.int32), 4)
    assert out.T.tolist() == [[0, 1, 1, 2, 3, 0], [-1, 0, 8, 16, 111, 0], [1, 14, 1, 14, 1, 0]]


@triton.jit
def copy(source, target, shift_in, shift_out):
    lanes = tl.arange(0, 4)
    tl.store(target + shift_out + lanes, tl.load(source + shift_in + lanes))


@triton.jit
def count(counts, bins, before):
    lanes = tl.arange(0, 5)
    tl.store(before + lanes, tl.atomic_add(counts + tl.load(bins + lanes), 1.0))


@pytest.mark.parametrize(
    ("shifts", "message"),
    [
        ((2, 0), "copy loads from element 4 of source, which spans 4"),
        ((-2, 0), "copy loads from element -2 of source"),
        ((0, 3), r"copy stores to element 4 of target, which spans 4 elements, at .*test_triton_launches.py:\d+"),
        ((0, -(2**40)), f"copy stores to element {-(2**40)} of target"),
        ((2**60, 0), "copy loads from address"),
    ],
)
def test_an_access_outside_a_tensor_is_an_error_and_writes_nothing(shifts, message):
    whole = torch.zeros(12, device="npu")
    with pytest.raises(IndexError, match=message):
        copy[(1,)](torch.ones(4, device="npu"), whole[4:8], *shifts)
    assert not whole.any()


def test_a_kernel_leaves_a_view_for_its_storage_only_when_that_is_asked_for(monkeypatch):
    whole, out = torch.arange(8.0, device="npu"), torch.zeros(4, device="npu")
    with pytest.raises(IndexError, match=r"element -1 of source, .* set UNCANN_TRITON_BOUNDS=storage"):
        copy[(1,)](whole[3:5], out, -1, 0)
    monkeypatch.setenv("UNCANN_TRITON_BOUNDS", "storage")
    copy[(1,)](whole[3:5], out, -1, 0)
    assert out.tolist() == [2, 3, 4, 5]
    with pytest.raises(IndexError, match=r"element 8 of source's storage, which spans 8 elements, at \S+$"):
        copy[(1,)](whole[3:5], out, 2, 0)


def test_atomics_take_turns_and_are_checked():
    counts, before = torch.zeros(3, dtype=torch.bfloat16, device="npu"), torch.zeros(5, device="npu")
    count[(2,)](counts, npu([2, 0, 2, 2, 0]), before)
    assert (counts.tolist(), before.tolist()) == ([4, 0, 6], [3, 2, 4, 5, 3])
    with pytest.raises(IndexError, match="count updates element 3 of counts"):
        count[(1,)](counts, npu([0, 1, 2, 3, 0]), before)
    assert counts.tolist() == [4, 0, 6]


def test_bad_arguments_are_named():
    good = torch.zeros(4, device="npu")
    with pytest.raises(ValueError, match="copy's source must be on the npu or in pinned memory, got a tensor on cpu"):
        copy[(1,)](torch.zeros(4), good, 0, 0)
    copy[(1,)](torch.ones(4).pin_memory(), good, 0, 0)
    assert good.all()
    with pytest.raises(KeyError, match="multibufer"):
        copy[(1,)](good, good, 0, 0, multibufer=True)
    with pytest.raises(ValueError, match="grid must have no negative size"):
        copy[(-1,)](good, good, 0, 0)
    with pytest.raises(IndexError, match="source, which spans 0"):
        copy[(1,)](good[:0], good, 0, 0)
    good.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="copy's source must lie within its storage"):
        copy[(1,)](good, good, 0, 0)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_a_tensor_without_memory_is_refused():
    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(4, device="npu")
    for hollow in (fake, Wrapper._make_wrapper_subclass(Wrapper, (4,), device="npu:0")):
        with pytest.raises(ValueError, match="copy's source must have memory of its own"):
            copy[(1,)](hollow, npu([0.0] * 4), 0, 0)


def test_expanded_and_reinterpreted_tensors_are_checked_by_their_bytes():
    out = torch.zeros(4, device="npu")
    with pytest.raises(IndexError, match="element 1 of source, which spans 1"):
        copy[(1,)](out[:1].expand(4), out, 0, 0)
    with pytest.raises(IndexError, match="element 3 of source, which spans 3"):
        copy[(1,)](triton.reinterpret(npu([0] * 15, torch.int8), tl.float32), out, 0, 0)
    ones = npu([1.0] * 4)
    copy[(1,)](types.SimpleNamespace(data_ptr=ones.data_ptr, dtype=ones.dtype), out, 0, 0)
    assert out.all()


@triton.jit
def follow(table, out):
    tl.store(out + tl.arange(0, 2), tl.load(tl.load(table + tl.arange(0, 2)).to(tl.pointer_type(tl.float32)) + 1))


def test_a_table_of_addresses_reaches_live_tensors_only():
    a, b, out = npu([1.0, 2.0]), npu([3.0, 4.0]), npu([0.0, 0.0])
    follow[(1,)](npu([a.data_ptr(), b.data_ptr()]), out)
    assert out.tolist() == [2, 4]
    for address in (0, 4096, -8, 2**62):
        with pytest.raises(IndexError, match=r"follow loads from address .* which no npu tensor has"):
            follow[(1,)](npu([a.data_ptr(), address]), out)


Matrix = collections.namedtuple("Matrix", "data rows columns")


@triton.jit
def transpose(x, out, flags):
    source = tl.make_block_ptr(x.data, (x.rows, x.columns), (x.columns, 1), (0, 0), (2, 4), (1, 0))
    target = tl.make_tensor_descriptor(out, [x.columns, 4], [4, 1], [4, 4])
    tiles = tl.zeros([2, 4, 2], tl.float32)
    for half in range(2):
        tile = tl.load(source, boundary_check=(0, 1), padding_option="zero")
        tiles = al.insert_slice(tiles, tile.T[None], (half, 0, 0), (1, 4, 2), (1, 1, 1))
        source = tl.advance(source, (2, 0))
    target.store([0, 0], tiles.permute(1, 0, 2).reshape(4, 4))
    tl.store(flags, not tl.load(flags))


def test_block_pointers_descriptors_tuples_and_booleans():
    x, out, flags = torch.randn(3, 3, device="npu"), torch.ones(3, 4, device="npu"), npu([False])
    transpose[(1,)](Matrix(x, 3, 3), out, flags)
    assert torch.equal(out, torch.nn.functional.pad(x.T, (0, 1))) and flags.item() is True
    kernel = transpose[(1,)](Matrix(x, 3, 3), out, flags)
    kernel[(1,)](x * 2, 3, 3, out, flags)  # as Triton-Ascend's launcher takes a tuple
    assert torch.equal(out[:, :3], 2 * x.T)


@triton.jit
def pick(x, out, start):
    block = tl.load(x + tl.arange(0, 12)).reshape(2, 6)
    al.compile_hint(block, "anything")
    with al.scope(core_mode="cube"):
        part = al.extract_slice(block, (1, start), (1, 3), (1, 2))
        al.sync_block_set("cube", "vector", 0)
    with al.scope(core_mode="vector"):
        al.sync_block_wait("cube", "vector", 0)
        tl.store(out + tl.arange(0, 3), al.flip(al.sort(part, dim=1), 1).ravel())
    for i in al.parallel(0, 2, bind_sub_block=True):
        tl.store(out + 3 + i, al.get_element(block, (i, start)))


def test_slices_sorting_and_scopes():
    x, out = npu([0, 1, 2, 3, 4, 5, -6, 7, 8, 9, -10, 11], torch.bfloat16), torch.zeros(5, device="npu")
    pick[(1,)](x, out, 0)
    assert out.tolist() == [8, -6, -10, 0, -6]
    pick[(1,)](x, out, 2)
    assert out.tolist() == [8, 0, -10, 2, 8]
    with pytest.raises(IndexError, match=r"pick calls extract_slice with offsets \[1, 6\], outside a block"):
        pick[(1,)](x, out, 6)


@triton.jit
def by_index(x, indices, gathered, selected, scattered, put):
    rows, lanes = tl.load(indices + tl.arange(0, 2)), tl.arange(0, 6).reshape(2, 3)
    index = tl.broadcast_to(rows[:, None], (2, 3))
    values = al.gather_out_to_ub(x, index, 4, 0, (3, 1), (2, 3), (0, 0), other=-1)
    tl.store(gathered + lanes, values)
    tl.store(selected + lanes, al.index_select_simd(x, 0, rows % 4, (4, 3), (-1, 1), (-1, 3)))
    al.scatter_ub_to_out(scattered, values, index, 4, 0, (3, 1), (2, 3), (0, 0))
    al.index_put(put, rows, values, 0, 4, (2, 2), (0, 0), (3, 1))


def test_loads_and_stores_by_index():
    x = torch.arange(12.0, device="npu").view(4, 3)
    gathered, selected, scattered, put = outputs = torch.zeros(4, 4, 3, device="npu")
    by_index[(1,)](x, npu([2, 5]), *outputs)
    assert (gathered[:2].tolist(), selected[:2].tolist()) == ([[6, 7, 8], [-1] * 3], [[7, 8, 0], [4, 5, 0]])
    assert (scattered[2].tolist(), put[2].tolist(), scattered.sum(), put.sum()) == ([6, 7, 8], [6, 7, 0], 21, 13)


def test_a_graph_records_a_launch_and_runs_it_at_each_replay():
    x, graph = torch.ones(4, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        doubled = x * 2
        add[(1,)](x, doubled, x, 4, 4)
        result = x + 1
        del doubled
    assert x.tolist() == [1] * 4
    for expected in (4, 10):
        graph.replay()
        assert result.tolist() == [expected] * 4


def test_a_graph_follows_memory_that_moves_and_refuses_what_shrank():
    source, target, graph = torch.ones(4).pin_memory(), torch.zeros(4, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        copy[(1,)](source, target, 0, 0)
    source.set_(torch.zeros(4))
    target.untyped_storage().resize_(1 << 20)
    graph.replay()
    assert target.all()
    target.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="gives copy must lie within its storage"):
        graph.replay()


def test_a_launch_in_a_task_group_can_be_replaced():
    x, out, graph, side = torch.arange(6.0).npu(), npu([0.0] * 4), torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph):
        torch.npu.graph_task_group_begin(stream := torch.npu.current_stream())
        copy[(1,)](x, out, 0, 0)
        handle = torch.npu.graph_task_group_end(stream)
    with torch.npu.stream(side):
        torch.npu.graph_task_update_begin(side, handle)
        copy[(1,)](x, out, 2, 0)
        torch.npu.graph_task_update_end(side)
    assert not out.any()
    graph.replay()
    assert out.tolist() == [2, 3, 4, 5]


def test_a_launch_holds_up_no_other_thread():
    outer, inner = torch.ones(2, 4, device="npu")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def grid(arguments):
            pool.submit(add[(1,)], inner, inner, inner, 4, 5).result(timeout=30)
            return (1,)

        add[grid](outer, inner, outer, 4, 5)
    assert outer.tolist() == [3] * 4


def test_strict_finds_a_race_with_a_kernel(be_strict):
    be_strict()
    x, side = torch.ones(4, device="npu"), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        add[(1,)](x, x, x, 4, 4)
    with pytest.raises(RuntimeError, match="race"):
        x.sum()
    torch.npu.synchronize()


@triton.autotune([triton.Config({"STEP": step}) for step in (1, 2, 3)], key=[], hints={"split_params": {}})
@triton.jit
def bump(x, STEP: tl.constexpr):
    tl.static_assert(STEP > 1)
    tl.store(x, tl.load(x) + STEP)


def test_autotuning_takes_the_first_valid_configuration_and_runs_it_once():
    bump[(1,)](x := npu([0]))
    assert x.item() == 2


def test_the_driver_describes_the_chip():
    driver, chip = triton.runtime.driver.active, torch.npu.get_device_properties(0)
    found = driver.utils.get_device_properties(0)
    assert (found["num_aicore"], found["num_vectorcore"]) == (chip.cube_core_num, chip.vector_core_num)
    assert driver.get_current_target().backend == "npu"


@triton.jit
def drifting(x):
    total = 0
    for i in range(2):
        total += tl.load(x + i)


@triton.jit
def undecided(x):
    if tl.load(x) > 0:
        number: tl.constexpr = 1
    else:
        number: tl.constexpr = 2
    tl.store(x, number)


def test_what_triton_would_not_compile_is_refused():
    with pytest.raises(triton.CompilationError, match="number is not defined"):
        undecided[(1,)](npu([0]))
    with pytest.raises(triton.CompilationError, match="`total`, which the loop carries, must keep one type"):
        drifting[(1,)](npu([1.0, 2.0]))


@triton.jit
def largest(x, out):
    tl.store(out, tl.max(tl.load(x + tl.arange(0, 4))))


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="only Triton's interpreter takes CPU tensors")
def test_tritons_interpreter_still_serves_cpu_tensors():
    for device in ("cpu", "npu", "cpu"):
        largest[(1,)](torch.arange(4.0, device=device), out := torch.zeros(1, device=device))
        assert out.item() == 3
