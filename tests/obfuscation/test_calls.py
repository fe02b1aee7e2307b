"""The three calls and `Obfuscator`, against a running service."""

import copy
import gc
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from tests.obfuscation.stores import DATA_ID, DATA_KEY, MODEL_ID, MODEL_KEY, random_bits, same_bits, swapped
from uncann.obfuscation import Obfuscator, derivation, keys
from uncann.obfuscation import obfuscation_calculate as calculate
from uncann.obfuscation import obfuscation_finalize as finalize
from uncann.obfuscation import obfuscation_initialize as initialize
from uncann.obfuscation.client import connection

ZERO = torch.tensor([0])
OPTIONS = {"data_type": torch.float32, "model_obf_seed_id": MODEL_ID}


@pytest.fixture
def shuffle():
    with Obfuscator(96, model_key=MODEL_ID, data_key=DATA_ID) as opened:
        yield opened


def test_the_documented_example_needs_no_keys(monkeypatch, tmp_path):
    monkeypatch.setenv("UNCANN_KEY_DIR", str(tmp_path / "absent"))
    fd = initialize(3584, 0, 1, data_type=torch.bfloat16, thread_num=4, obf_coefficient=1.0)
    x, param = random_bits(1024, 3584), torch.tensor([3584])
    y, p = calculate(fd, x, param, obf_coefficient=1.0), calculate(fd, torch.arange(3584.0), param).long()
    assert (p != torch.arange(3584)).all() and same_bits(y, x[:, p]) and same_bits(calculate(fd, y, param), x)
    assert (fd.dtype, fd.shape) == (torch.int32, (1,)) and same_bits(finalize(fd), fd)
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_any_layout_and_dtype_on_one_connection(shuffle, dtype):
    base = random_bits(3, 5, 192, dtype=dtype)
    kept, rows = base.clone(), base[..., :96]
    layouts = [rows[0, 0], rows, base[..., 1::2], rows.transpose(0, 1), rows[:1].expand(4, 5, 96), rows[:0]]
    results = [(x, shuffle(x), calculate(shuffle.fd, x, ZERO)) for x in [*layouts, random_bits(701, 96, dtype=dtype)]]
    for x, *ys in results:
        assert all(y.is_contiguous() and same_bits(y, swapped(x)) for y in ys)
    assert same_bits(base, kept) and same_bits(shuffle(rows), swapped(rows))


def test_a_negated_view(shuffle):
    z = torch.randn(2, 96, dtype=torch.complex64)
    assert torch.equal(shuffle(z.imag), -shuffle(z.conj().imag))


def test_a_sparse_tensor_is_not_taken_for_a_dense_one_with_its_strides(shuffle):
    shuffle(x := torch.ones(1).expand(96))
    with pytest.raises(ValueError, match="x must be a dense tensor"):
        shuffle(x.to_sparse())


def test_a_tensor_larger_than_the_buffer(shuffle, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BUFFER_BYTES", 1000)
    x = random_bits(3, 7, 96).transpose(0, 1)
    assert same_bits(shuffle(x), swapped(x))


@pytest.mark.parametrize(("rank", "cmd", "threads", "code"), [(0, 1, 0, 0), (1024, 2, 6, 27), (3, 2, None, 2)])
def test_every_argument_counts_and_the_calls_coefficient_governs(rank, cmd, threads, code):
    options = {"model_obf_seed_id": np.int32(MODEL_ID), "data_obf_seed_id": None, "obf_coefficient": 0.25}
    fd, x = initialize(384, rank, cmd, data_type=code, thread_num=threads, **options), random_bits(2, 384)
    for c, param in ((0.5, ZERO.int()), (None, torch.tensor(384)), (1, torch.tensor([[384, 5]]))):
        assert same_bits(calculate(fd, x, param, obf_coefficient=c), swapped(x, rank, cmd, c or 1.0))
    finalize(fd)


def test_slices_do_the_work_of_several_ranks():
    x = random_bits(2, 3 * 64)
    with Obfuscator(64, 2, 2, model_key=MODEL_ID, coefficient=0.9, slices=3) as shuffle:
        parts = [swapped(part, rank, 2, 0.9) for rank, part in enumerate(x.chunk(3, -1), 2)]
        assert same_bits(shuffle(x), torch.cat(parts, -1))
    with pytest.raises(ValueError, match="slices must be an int from 1 to 2, got 3"):
        Obfuscator(64, 1023, slices=3)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "hidden_size": [0, 10001, 8.0, "8", None, 2**70],
        "tp_rank": [-1, 1025, True],
        "cmd": [0, 4, 1.0, None],
        "data_type": [None, torch.float64, torch.uint8, torch.int16, 3, 15, "float32"],
        "model_obf_seed_id": [-1, 2**31, 1.5],
        "data_obf_seed_id": [-1, 2**31],
        "thread_num": [-1, 7],
        "obf_coefficient": [0, 1.01, float("nan"), "1"],
    }.items(),
)
def test_initialize_refuses(name, values):
    for value in values:
        with pytest.raises(RuntimeError, match=f"^{name} must") as caught:
            initialize(**{"hidden_size": 8, "tp_rank": 0, "cmd": 1, **OPTIONS, name: value})
        assert isinstance(caught.value, ValueError)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("through_the_dispatcher", [False, True])
def test_calculate_refuses_and_the_connection_goes_on(shuffle, through_the_dispatcher):
    x = torch.randn(2, 96)
    wrong = {
        "fd": [shuffle.fd.long(), shuffle.fd[:0], torch.tensor([-1]).int(), freed(shuffle.fd.clone())],
        "x": [x[:, :95], x.double(), x[0, 0], freed(x.clone())],
        "param": [torch.tensor([95]), ZERO.float(), ZERO[:0], ZERO.bool()],
        "obf_coefficient": [0.0, 2.0],
    }
    if not through_the_dispatcher:
        wrong = {"fd": [*wrong["fd"], 3], "x": [*wrong["x"], x.to_sparse(), None], "param": [*wrong["param"], 0]}
    call = torch.ops.uncann.obfuscation_calculate if through_the_dispatcher else calculate
    for name, values in wrong.items():
        for value in values:
            assert same_bits(call(shuffle.fd, x, ZERO), swapped(x))
            with pytest.raises(RuntimeError, match=f"^{name} must"):
                call(**{"fd": shuffle.fd, "x": x, "param": ZERO, name: value})


def test_an_unregistered_key_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"data key 5 is not registered in .*`uncann key new data 5`"):
        initialize(8, 0, 1, data_type=0, data_obf_seed_id=5)


def test_key_0_is_thrown_away_until_it_is_registered_in_the_store_of_the_moment(monkeypatch, tmp_path):
    before = Obfuscator(8).checks
    assert before == Obfuscator(16).checks and before["model"] != before["data"]
    monkeypatch.setenv("UNCANN_KEY_DIR", str(tmp_path / "other"))
    keys.new("model", 0)
    assert Obfuscator(8).checks == before | {"model": derivation.check(keys.read("model", 0))}


@pytest.mark.parametrize("cmd", [3, 16])
def test_a_release_closes_the_newest_connection_and_no_number_comes_back(cmd):
    older, newer, x = initialize(8, 0, 1, **OPTIONS), initialize(8, 1, 1, **OPTIONS), torch.randn(8)
    assert torch.equal(initialize(None, -5, cmd), newer)
    later = initialize(8, 2, 1, **OPTIONS)
    for use in (lambda: calculate(newer, x, ZERO), lambda: finalize(newer)):
        with pytest.raises(RuntimeError, match="is closed or unknown"):
            use()
    assert same_bits(calculate(older, x, ZERO), swapped(x))
    finalize(older), finalize(later)


def test_a_release_with_nothing_open(monkeypatch):
    monkeypatch.setattr(connection, "_open", {})
    with pytest.raises(RuntimeError, match="none is open"):
        initialize(8, 0, 3)


def test_gradients_of_any_order(shuffle):
    x, grad = torch.randn(2, 96, requires_grad=True), torch.randn(2, 96, requires_grad=True)
    y = calculate(shuffle.fd, x, ZERO, obf_coefficient=0.5)
    (first,) = torch.autograd.grad(y, x, grad, create_graph=True)
    (second,) = torch.autograd.grad(first, grad, x.detach())
    assert same_bits(first, swapped(grad, c=0.5)) and same_bits(second, y)
    with torch.no_grad():
        assert not shuffle(x).requires_grad and shuffle(x.to("meta")).is_meta
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        shuffle(forward_ad.make_dual(x.detach(), grad.detach()))


def test_inference_mode_leaves_nothing_behind():
    with torch.inference_mode():
        (shuffle := Obfuscator(8, model_key=MODEL_ID))(torch.randn(8))
    x = torch.randn(8, requires_grad=True)
    shuffle(x).backward(x.detach())
    assert same_bits(x.grad, swapped(x))


BACKENDS = [
    "aot_eager",
    pytest.param("inductor", marks=pytest.mark.slow),
    pytest.param("uncann", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_finalize_closes_though_its_result_is_unused(backend):
    @torch.compile(backend=backend, fullgraph=True)
    def whole_life(x):
        fd = initialize(96, 1, 1, **OPTIONS)
        y = calculate(fd, x * 2, torch.tensor([96]), obf_coefficient=0.5)
        finalize(fd)
        return y + 1, fd

    numbers = set()
    for x in (torch.randn(rows, 96) for rows in (2, 2, 5)):
        y, fd = whole_life(x)
        numbers.add(int(fd))
        assert same_bits(y, swapped(x * 2, 1, c=0.5) + 1)
        with pytest.raises(RuntimeError, match="is closed or unknown"):
            finalize(fd)
    assert len(numbers) == 3


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_obfuscator_trains(shuffle, backend):
    x, grad = torch.randn(2, 96, requires_grad=True), torch.randn(2, 96)
    y = torch.compile(lambda x: shuffle(x * 2), backend=backend, fullgraph=True)(x)
    y.backward(grad)
    assert same_bits(y, swapped(x * 2)) and same_bits(x.grad, swapped(grad) * 2)


@pytest.mark.slow
def test_opcheck(shuffle):
    arguments = shuffle.fd, torch.randn(96, 3).T.requires_grad_(), ZERO
    assert set(torch.library.opcheck(torch.ops.uncann.obfuscation_calculate, arguments).values()) == {"SUCCESS"}


def test_the_operators_take_what_the_functions_take():
    for function in (initialize, calculate, finalize):
        schema = getattr(torch.ops.uncann, function.__name__).default._schema
        assert [argument.name for argument in schema.arguments] == list(inspect.signature(function).parameters)


def test_threads_share_a_connection(shuffle):
    xs = [random_bits(rows % 7 * 200 + 1, 96) for rows in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same_bits, pool.map(shuffle, xs), map(swapped, xs)))


def test_tokens(shuffle):
    assert shuffle.checks == {"model": derivation.check(MODEL_KEY), "data": derivation.check(DATA_KEY)}
    for size, keep in ((70000, {0, 9}), (50, [])):
        encoded = shuffle.encode([*range(size), -100, size], size, keep)
        assert encoded == [*derivation.tokens(DATA_KEY, size, keep), -100, size]
        assert shuffle.decode(torch.tensor(encoded), size, keep) == [*range(size), -100, size]
    wrong = [(([1.5], 9), "each of ids"), ((torch.tensor(3), 9), "ids"), (([1], 0), "size"), (([], 9, 3), "keep")]
    for arguments, name in wrong:
        with pytest.raises(ValueError, match=f"^{name} must"):
            shuffle.encode(*arguments)
    assert shuffle.encode([], 9) == []


@pytest.mark.parametrize("way", ["exit", "collection", "finalize"])
def test_an_obfuscator_closes(way):
    fd = (shuffle := Obfuscator(8)).fd
    if way == "collection":
        del shuffle
        gc.collect(0)
    else:
        with shuffle:
            way == "finalize" and finalize(fd)
        shuffle.close()
    with pytest.raises(RuntimeError, match="is closed or unknown"):
        calculate(fd, torch.zeros(8), ZERO)


def test_a_copy_has_its_own_connection_to_the_same_keys(shuffle):
    twin, stored, x = copy.deepcopy(shuffle), pickle.dumps(shuffle), torch.randn(96)
    shuffle.close()
    assert same_bits(twin(x), swapped(x)) and MODEL_KEY not in stored
    keys.delete("model", MODEL_ID), keys.new("model", MODEL_ID)
    with pytest.raises(ValueError, match="the original's keys"):
        pickle.loads(stored)
