import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.cli.test_eval import edit_config, pickle_weights
from tests.models.obfuscated import contents, make_store, save_plain
from tests.models.quantised import DOWN, MOE, edit_tensor, save_even
from uncann.models import Recipe
from uncann.models.quantizing import quantize

WEIGHT = f"{DOWN}.weight"
SHORT = ("--max-tokens", 150, "--context", 32)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Its MLPs are 80 wide."""
    root = tmp_path_factory.mktemp("quantize")
    save_plain(root / "sharded", dtype=torch.bfloat16, tie_word_embeddings=True, shard="40KB")
    save_plain(root / "single", dtype=torch.bfloat16, shard="1GB")
    quantize(root / "single", root / "packed", Recipe("e2m1"))
    return root


def test_it_reports_sizes_and_what_it_left(run, root, tmp_path):
    status, output, _ = run("quantize", root / "sharded", tmp_path / "out", "--fmt", "e2m1", "--skip", "o_proj")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    before, after = (
        sum(p.stat().st_size for p in f.glob("*.safetensors")) for f in (root / "sharded", tmp_path / "out")
    )
    assert status == 0 and "Quantised 10 layers" in output
    assert f"{before / 1e3:.1f} kB became {after / 1e3:.1f} kB" in output
    assert f"{DOWN} and 1 more a width of 80, and compressed-tensors needs a multiple of 32" in lines
    assert "lm_head the head, tied to the embeddings" in lines
    assert "model.layers.0.self_attn.o_proj and 1 more --skip" in lines
    for file in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "out" / file).read_bytes() == (root / "sharded" / file).read_bytes()


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        ("compressed-tensors", "--fmt e2m1 --activations e4m3 --scale-rule even --rounding round"),
        ("modelslim", "--fmt e2m1 --activation-rounding round"),
    ],
)
def test_eval_of_the_output_reproduces_eval_of_the_model(run, root, tmp_path, layout, flags):
    model, out = root / "sharded", tmp_path / "out"
    done = json.loads(run("quantize", model, out, "--layout", layout, *flags.split(), "--json")[1])
    skips = [part for layer in done["recipe"]["skip"] for part in ("--skip", layer)]
    assert len(skips) == (0 if layout == "modelslim" else 4)
    expected = json.loads(run("eval", model, *flags.split(), *skips, *SHORT, "--layers", 3, "--json")[1])
    assert json.loads(run("eval", out, "--baseline", model, *SHORT, "--layers", 3, "--json")[1]) == expected
    alone = expected["e2m1"] | {"kl_divergence": None, "top1_agreement": None, "layers": []}
    assert json.loads(run("eval", out, *SHORT, "--json")[1]) == {"e2m1": alone}
    assert run("eval", out, *SHORT)[1].split()[-3:] == [f"{alone['perplexity']:.2f}", "-", "-"]


def test_a_mixture_of_experts_is_evaluated_but_not_obfuscated(run, refusal, tmp_path, monkeypatch):
    model, out = save_even(tmp_path / "moe", "qwen3_moe", num_hidden_layers=1, **MOE), tmp_path / "out"
    flags = ("--fmt", "e2m1", "--skip", "experts.0", "--skip", "mlp.gate")
    report = ("--max-tokens", 20, "--layers", 99, "--json")
    assert run("quantize", model, out, *flags)[0] == 0
    found = json.loads(run("eval", out, "--baseline", model, *report)[1])
    assert found == json.loads(run("eval", model, *flags, *report)[1])
    assert [0.05 < layer["relative_error"] < 0.3 for layer in found["e2m1"]["layers"]] == [True] * (4 + 2 * 3)
    assert found["e2m1"]["bits_per_weight"] == pytest.approx(0.8 * 4.25 + 0.2 * 16)  # an expert is a fifth
    monkeypatch.setenv("UNCANN_KEY_DIR", make_store(tmp_path / "keys"))
    assert "model_type 'qwen3_moe'" in refusal("obfuscate", model, tmp_path / "locked", "--model-key", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fmt e5m2", "--fmt must be e4m3 or e2m1"),
        ("--fmt e1m2 --layout modelslim", "--fmt must be e4m3 or e2m1"),
        ("--activations e5m2", "--activations must be e4m3 or e2m1"),
        ("--activations none --layout modelslim", "--activations must be 'same' or 'e4m3'"),
        ("--skip k_proj --layout modelslim", "vLLM fuses them"),
        ("--skip layers", "no layer to quantise"),
        ("--skip nothing", "skip must name linear layers"),
        ("--layout gguf", "--layout must be"),
        ("--device warp", "--device must be"),
    ],
)
def test_bad_flags(refusal, root, tmp_path, flags, message):
    assert message in refusal("quantize", root / "single", tmp_path / "out", *flags.split())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path / "model.safetensors", 9000), "model.safetensors: it is cut short"),
        (lambda path: edit_tensor(path, WEIGHT, lambda _: {}), "model.safetensors: it lacks 1 of its tensors"),
        (lambda path: edit_tensor(path, WEIGHT, lambda w: {WEIGHT: w.char()}), "model.safetensors is I8"),
        (edit_config(intermediate_size=96), "model.safetensors: by its config"),
        (edit_config(quantization_config={"quant_method": "awq"}), "config.json says that the model is quantised"),
        (pickle_weights, "pytorch_model.bin, and pickled weights are never read"),
    ],
)
def test_bad_folders(refusal, root, tmp_path, damage, message):
    damage(folder := shutil.copytree(root / "single", tmp_path / "copy"))
    assert message in refusal("quantize", folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


def poison(root, folder):
    """A NaN in the second shard, which is the second rank's."""
    places = json.loads((shutil.copytree(root / "sharded", folder) / "model.safetensors.index.json").read_text())
    name = next(
        name
        for name, file in places["weight_map"].items()
        if "-00002-" in file and "_proj" in name and "down" not in name
    )
    return f"{edit_tensor(folder, name, lambda weight: {name: weight / 0})}: {name} holds a NaN or an Inf"


def test_a_fault_half_way_leaves_the_old_output(run, refusal, root, tmp_path):
    out, message = shutil.copytree(root / "packed", tmp_path / "out"), poison(root, tmp_path / "bad")
    assert "pass --overwrite" in refusal("quantize", root / "single", out)
    status, _, errors = run("quantize", tmp_path / "bad", out, "--overwrite")
    assert status == 2 and message in errors and contents(out) == contents(root / "packed")
    assert run("quantize", root / "single", out, "--overwrite")[0] == 0 and contents(out) != contents(root / "packed")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "out"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize packed out", "quantised already, but packed/config.json"),
        ("eval packed --fmt e4m3", "--fmt is for an unquantised model"),
        ("eval packed --skip mlp", "--skip is for an unquantised model"),
        ("eval packed --scale-rule floor", "--scale-rule is for an unquantised model"),
        ("eval packed --layers 2", "--layers needs --baseline"),
        ("eval packed --baseline packed", "--baseline must not be quantised"),
        ("eval single --baseline single", "--baseline is for an MX checkpoint"),
    ],
)
def test_a_quantised_model_in_the_wrong_place(refusal, root, monkeypatch, command, message):
    monkeypatch.chdir(root)
    assert message in refusal(*command.split())


@pytest.mark.parametrize("size", ["num_hidden_layers", "head_dim"])
def test_a_baseline_that_is_another_model(refusal, root, tmp_path, size):
    edit_config(**{size: 8})(other := shutil.copytree(root / "single", tmp_path / "other"))
    assert f"the same model, with {size} " in refusal("eval", root / "packed", "--baseline", other)


def torchrun(*args):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "uncann", *map(str, args)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )


@pytest.mark.slow
def test_two_ranks_write_what_one_does(run, root, tmp_path):
    alone = json.loads(run("quantize", root / "sharded", tmp_path / "one", "--json")[1])
    done = torchrun("quantize", root / "sharded", tmp_path / "two", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == alone | {"folder": str(tmp_path / "two")}
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
    assert done.stderr.count("Quantising") == (alone["shards"] + 1) // 2 < alone["shards"]


@pytest.mark.slow
def test_one_ranks_fault_is_reported_once_and_leaves_nothing(root, tmp_path):
    message = poison(root, tmp_path / "bad")
    done = torchrun("quantize", tmp_path / "bad", tmp_path / "out")
    assert done.returncode and done.stderr.count(message) == 1, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bad"]


@pytest.mark.slow
def test_two_ranks_score_as_one_does(run, root):
    command = ("eval", root / "packed", "--baseline", root / "single", *SHORT, "--layers", 2, "--json")
    expected, done = json.loads(run(*command)[1]), torchrun(*command)
    assert done.returncode == 0 and done.stderr.count("Evaluating") == 3, done.stderr  # of 5 windows
    for found, score in zip(json.loads(done.stdout).values(), expected.values(), strict=True):
        assert found.pop("recipe", None) == score.pop("recipe", None)
        for ours, theirs in zip([found, *found.pop("layers", [])], [score, *score.pop("layers", [])], strict=True):
            assert ours.pop("name", None) == theirs.pop("name", None)
            assert ours == pytest.approx(theirs, rel=1e-5)  # float32 sums, on another number of threads
