"""Calibration and other tools' checkpoints: kills, full disks, read-only folders, threads, and ten times the size."""

import concurrent.futures
import contextlib
import copy
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from tests.cli.conftest import refusal, run  # noqa: F401
from tests.models.foreign import digest, packed_layers, save_foreign
from tests.models.obfuscated import PROSE, contents, save_plain
from tests.models.quantised import logits
from tests.models.test_calibration import GPTQ, IDS, small
from tests.stress.test_growth import EXACT, assert_linear, measure
from tests.stress.test_interrupts import wait_until
from tests.users import shared_folder, unprivileged
from uncann.models import Recipe, layouts, load, patch
from uncann.models.calibration import forward
from uncann.models.quantizing import quantize
from uncann.models.shards import Shards
from uncann.models.stored import Stored
from uncann.obfuscation import keys

# ruff: noqa: F811

FOREIGN = ["gpt-oss", "deepseek", "quark", "modelopt"]
CALIBRATING = ["--fmt", "e2m1", "--method", "gptq", "--calibration-tokens"]
FLAGS = {source: ["--layout", "compressed-tensors"] for source in (*FOREIGN, "modelslim")}
FLAGS["plain"] = [*CALIBRATING, 128]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for source in FOREIGN:
        save_foreign(root / source, source)
    save_plain(root / "plain", intermediate_size=96, num_hidden_layers=1)
    quantize(root / "plain", root / "modelslim", Recipe("e4m3", "e4m3"), layout="modelslim")
    return root


@contextlib.contextmanager
def limited(kind, amount):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("allocate", [bytes, torch.empty], ids=["python", "torch"])
def test_a_command_that_runs_out_of_memory_says_so(allocate, refusal, monkeypatch):
    monkeypatch.setattr(keys, "registered", lambda: allocate(1 << 60))
    assert refusal("key", "list").startswith("uncann: ran out of memory")


def test_another_error_of_pytorchs_is_not_disguised(run, monkeypatch):
    monkeypatch.setattr(keys, "registered", lambda: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative"):
        run("key", "list")


@pytest.mark.slow
@pytest.mark.parametrize("source", FLAGS)
def test_a_read_only_input_and_then_a_full_disk(source, root, run):
    assert run("quantize", root / source, root / f"{source}-out", *FLAGS[source])[0] == 0  # which imports all
    expected = contents(root / f"{source}-out")
    with shared_folder() as folder:
        model, out = shutil.copytree(root / source, folder / "model"), folder / "out"
        subprocess.run(["chmod", "-R", "a=rX", model], check=True)
        with unprivileged():
            assert run("quantize", model, out, *FLAGS[source])[0] == 0
            with limited(resource.RLIMIT_FSIZE, 4096):
                status, _, errors = run("quantize", model, out, *FLAGS[source], "--overwrite")
        model.chmod(0o700)
        assert status == 2 and f"cannot write {out}" in errors
        assert contents(out) == expected and sorted(os.listdir(folder)) == ["model", "out"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_kill_while_it_calibrates_keeps_the_earlier_output(number, root, run, tmp_path):
    command = ["quantize", root / "plain", out := tmp_path / "work" / "out", "--overwrite", *CALIBRATING]
    out.parent.mkdir()
    assert run(*command, 128)[0] == 0
    expected, log = contents(out), tmp_path / "log"
    start = "import signal, sys, uncann.cli; signal.signal(2, signal.default_int_handler); sys.exit(uncann.cli.main())"
    with log.open("w") as errors:
        child = subprocess.Popen([sys.executable, "-c", start, *map(str, command), str(2**20)], stderr=errors)
    try:
        wait_until(lambda: child.poll() is not None or "Writing text" in log.read_text(), 600)
        child.send_signal(number)
        assert child.wait(60) == (-number if number == signal.SIGKILL else 128 + number), log.read_text()
    finally:
        child.kill()
    assert contents(out) == expected and "Traceback" not in log.read_text()
    assert len(os.listdir(out.parent)) == (2 if number == signal.SIGKILL else 1)
    assert run(*command, 128)[0] == 0 and contents(out) == expected and os.listdir(out.parent) == ["out"]


@pytest.mark.slow
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_calibration_that_is_cut_short_leaves_the_model_as_it_was(error, monkeypatch):
    model, solve, calls = small(), forward.solve, iter(range(9))
    recipe = Recipe("e2m1", "e2m1", method="gptq", rotate=True, calibration_tokens=256)  # which smooths the norms
    before, expected = logits(model), logits(patch(copy.deepcopy(model), recipe, calibration=IDS))

    def solve_a_few(*args):
        if next(calls, None) is None:
            raise error
        return solve(*args)

    with monkeypatch.context() as changes, pytest.raises(error):
        changes.setattr(forward, "solve", solve_a_few)
        patch(model, recipe, calibration=IDS)
    assert torch.equal(logits(model), before) and torch.is_grad_enabled()
    assert torch.equal(logits(patch(model, recipe, calibration=IDS)), expected)


@pytest.mark.slow
def test_threads_load_and_calibrate_at_once(root):
    model = small()

    def work(source):
        done = load(root / source)[0] if source else patch(copy.deepcopy(model), GPTQ, calibration=IDS)
        dtypes = {name: tensor.dtype for name, tensor in done.state_dict().items()}
        return dtypes, {name: digest(weight.dequantize()) for name, weight in packed_layers(done).items()}

    jobs = [*FLAGS, None]
    expected = list(map(work, jobs))
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, jobs * 2)) == expected * 2
    assert torch.get_default_dtype() == torch.float32


def changed(value, replacement):
    """A JSON value with each of its parts replaced in turn."""
    for key in value if isinstance(value, dict) else range(min(len(value), 2)) if isinstance(value, list) else ():
        for part in (replacement, *changed(value[key], replacement)):
            other = copy.copy(value)
            other[key] = part
            yield other


@pytest.mark.slow
@pytest.mark.parametrize("source", [*FOREIGN, "modelslim"])
def test_a_wrong_value_anywhere_in_a_description_is_refused_or_changes_nothing(source, root, tmp_path):
    """Empty values are left out, since to take away the inputs' format, for one, does mean something."""
    folder = shutil.copytree(root / source, tmp_path / "copy")
    path, shards = folder / (layout := layouts.find_layout(folder)).file, Shards(folder, layout.stem)
    settings, expected, refused = json.loads(path.read_bytes()), Stored(shards, layout).layers, 0
    inner = settings.get("quantization_config")
    for value in (True, -1, 10**30, 1.5, "x" * 10_000, [[1]]):
        for description in changed(inner or settings, value):
            path.write_text(json.dumps(settings | {"quantization_config": description} if inner else description))
            try:
                assert Stored(shards, layouts.find_layout(folder)).layers == expected
            except ValueError as error:
                assert str(folder) in str(error) and len(str(error)) < 600
                refused += 1
    assert refused


@pytest.mark.slow
@pytest.mark.parametrize("source", ["gpt-oss", "deepseek"])
def test_ten_times_the_experts(source, tmp_path):
    commands = []
    for count in (16, 160):
        model = str(save_foreign(tmp_path / str(count), source, experts=count))
        (text := tmp_path / "text").write_text("1+2*3")
        commands += [["quantize", model, f"{model}-out", "--overwrite"], ["eval", model, "--text", str(text)]]
    costs = measure(f"[command_cost(*args) for args in {commands}]", **EXACT)
    assert_linear("quantize", *costs[0::2])
    assert_linear("eval", *costs[1::2])


@pytest.mark.slow
def test_calibration_on_ten_times_the_text(root, tmp_path):
    (text := tmp_path / "text").write_text(PROSE * 2500)
    command = ["quantize", root / "plain", tmp_path / "out", "--overwrite", "--calibration", text, *CALIBRATING]
    commands = [[*map(str, command), str(tokens)] for tokens in (8192, 81920)]
    assert_linear("quantize", *measure(f"[command_cost(*args) for args in {commands}]", **EXACT))
