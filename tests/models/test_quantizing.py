"""What `quantize` writes, and what other tools make of it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import uncann
from tests.models.obfuscated import edit_json, save_plain, tensors
from tests.models.quantised import DOWN, LAYOUTS, MOE, edit_tensor, logits, read, rounded, same_bits, save_even
from uncann.models import Recipe, load
from uncann.models.quantizing import quantize
from uncann.runtime import pool

FP4 = Recipe("e2m1", "e2m1")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_even(tmp_path_factory.mktemp("moe"), "qwen3_moe", **MOE)


def from_pretrained(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (Recipe("e2m1"), {"tie_word_embeddings": True, "intermediate_size": 80}),
        (Recipe("e4m3"), {"attention_bias": True}),
        (Recipe("e2m1", "e2m1", skip=["k_proj"]), {}),
        (Recipe("e2m1", "e4m3"), {}),
        (Recipe("e4m3", "e4m3"), {}),
    ],
)
def test_transformers_decodes_our_weights_to_the_bit(eagerly, tmp_path, recipe, settings):
    done = quantize(save_even(tmp_path / "plain", **settings), tmp_path / "out", recipe)
    theirs, expected = from_pretrained(tmp_path / "out"), from_pretrained(tmp_path / "plain")
    left = [layer for layers in done.unquantised.values() for layer in layers]
    found = logits(theirs)  # it decodes on the first pass
    for name, layer in expected.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = layer.weight.data if name in left else rounded(layer.weight, recipe.weights)
            assert same_bits(theirs.get_submodule(name).weight, layer.weight), name
    assert torch.equal(found, logits(expected)) == (recipe.activations is None)


def test_transformers_decodes_our_experts_to_the_bit(eagerly, moe, tmp_path):
    """In MXFP4. transformers 5.27 takes any FP8 experts to have one scale a row, and fails on MXFP8's."""
    quantize(moe, tmp_path / "out", Recipe(fmt := "e2m1"))
    theirs, plain = from_pretrained(tmp_path / "out"), from_pretrained(moe)
    logits(theirs)
    for name, weight in plain.named_parameters():
        assert same_bits(theirs.get_parameter(name), rounded(weight, fmt) if "_proj" in name else weight), name


@pytest.mark.parametrize(("fmt", "scheme"), [("e4m3", "W8A8_MXFP8"), ("e2m1", "W4A4_MXFP4")])
def test_the_modelslim_layout(tmp_path, fmt, scheme):
    plain = save_plain(tmp_path / "plain", dtype=torch.bfloat16, mlp_bias=True, tie_word_embeddings=True)
    quantize(plain, out := tmp_path / "out", Recipe(fmt, fmt, skip=["o_proj"]), layout="modelslim")
    before, after, description = tensors(plain), tensors(out), read(out / "quant_model_description.json")
    expected = uncann.mx_quantize(before[f"{DOWN}.weight"], fmt)
    assert same_bits(after[f"{DOWN}.weight"], expected.codes) and expected.scales.shape == (64, 3)
    assert same_bits(after[f"{DOWN}.weight_scale"], expected.scales)
    assert same_bits(after[f"{DOWN}.bias"], before[f"{DOWN}.bias"].float())
    kinds = {name: "FLOAT" if value.itemsize > 1 else scheme for name, value in after.items()}
    header = {"version": "1.0.0", "model_quant_type": scheme, "group_size": 32, "metadata": {}}
    assert description == header | kinds | {"lm_head.weight": "FLOAT"}
    index = read(out / "quant_model_weights.safetensors.index.json")
    assert all(name in safetensors.torch.load_file(out / file) for name, file in index["weight_map"].items())
    assert index["metadata"]["total_size"] == sum(value.nbytes for value in after.values())
    assert read(out / "config.json") == read(plain / "config.json")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_experts_are_quantised_and_routers_are_not_however_they_are_stored(moe, tmp_path, layout):
    done = quantize(moe, tmp_path / "out", FP4, layout=layout)
    assert done.layers == 2 * (4 + 3 * 3)
    assert done.unquantised["a router"] == ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
    from_pretrained(moe).save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert tensors(tmp_path / "stacked")["model.layers.0.mlp.experts.gate_up_proj"].shape == (3, 64, 64)
    quantize(tmp_path / "stacked", tmp_path / "again", FP4, layout=layout)
    first, second = tensors(tmp_path / "out"), tensors(tmp_path / "again")
    assert first.keys() == second.keys() and all(same_bits(first[name], second[name]) for name in first)


@pytest.mark.parametrize("name", ["mlp.experts.1.up_proj.weight", "self_attn.q_norm.weight"])
def test_a_tensor_missing_from_a_mixture_of_experts(tmp_path, name):
    plain = save_even(tmp_path / "plain", "qwen3_moe", shard="1GB", **MOE)
    edit_tensor(plain, f"model.layers.1.{name}", lambda _: {})
    with pytest.raises(
        ValueError, match=f"model.safetensors: it lacks 1 of its tensors, such as model.layers.1.{name}"
    ):
        quantize(plain, tmp_path / "out", FP4)


def test_an_expert_of_the_wrong_shape(tmp_path):
    plain = save_even(tmp_path / "plain", "qwen3_moe", shard="1GB", **MOE)
    edit_tensor(plain, name := "model.layers.1.mlp.experts.1.up_proj.weight", lambda weight: {name: weight[:16]})
    for step in (load, lambda folder: quantize(folder, tmp_path / "out", FP4)):
        with pytest.raises(ValueError, match=rf"model.safetensors: by its config, {name} must be \(32, 64\)"):
            step(plain)


def test_an_architecture_that_nobody_knows(tmp_path):
    shapes = {"tok_embeddings": (8, 64), "blocks.0.w1": (8, 64), "blocks.0.router": (2, 64), "output": (8, 64)}
    shapes |= {"blocks.0.odd": (8, 33), "blocks.0.conv": (8, 1, 4), "vision.0.fc": (8, 64)}
    weights = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    (plain := tmp_path / "plain").mkdir()
    safetensors.torch.save_file(weights | {"blocks.0.mask": torch.ones(4, 4).bool()}, plain / "model.safetensors")
    (plain / "config.json").write_text('{"model_type": "novel"}')
    done = quantize(plain, tmp_path / "out", FP4, layout="modelslim")
    assert done.layers == 1 and done.unquantised == {
        "not a linear layer": ["blocks.0.conv"],
        "a width of 33, and FP4 needs an even one": ["blocks.0.odd"],
        "a router": ["blocks.0.router"],
        "the head": ["output"],
        "embeddings": ["tok_embeddings"],
        "outside the decoder's layers": ["vision.0.fc"],
    }
    assert tensors(tmp_path / "out")["blocks.0.mask"].all()


def test_transposed_weights_are_stored_like_all_others(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=8, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "plain")
    done, layer = quantize(tmp_path / "plain", tmp_path / "fp4", FP4), "transformer.h.0.mlp.c_fc"
    expected = uncann.mx_quantize(tensors(tmp_path / "plain")[f"{layer}.weight"].T, "e2m1")
    assert done.layers == 4 and same_bits(tensors(tmp_path / "fp4")[f"{layer}.weight_packed"], expected.codes)
    assert "no quantised form of GPT-2's Conv1D" in done.warnings[0]
    edit_json(tmp_path / "plain" / "config.json", is_encoder_decoder=True)
    with pytest.raises(ValueError, match="must be decoder-only"):
        quantize(tmp_path / "plain", tmp_path / "out", FP4)


def test_an_interrupted_run_leaves_nothing(moe, tmp_path):
    def interrupted(files):
        yield files[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize(moe, tmp_path / "out", FP4, progress=interrupted)
    assert list(tmp_path.iterdir()) == []


MEASURE = """
import ctypes, gc, json, pathlib, re, sys, time, torch, uncann
from uncann.models import Recipe, load
from uncann.models.quantizing import quantize

def measure(step):
    size = lambda key: 1024 * int(re.search(key + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start, cpu = size("VmRSS"), time.perf_counter(), time.process_time()
    step()
    return {"peak": size("VmHWM") - before, "seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu}

root = pathlib.Path(sys.argv[1])
quantize(root / "warm", root / "warm-out", Recipe("e2m1")), load(root / "warm-out")
found = {size: measure(lambda: quantize(root / size, root / f"{size}-out", Recipe("e2m1"))) for size in ("1", "10")}
found["load"] = measure(lambda: load(root / "10-out"))
generate = lambda name, count: load(root / name)[0].generate(torch.ones(1, count, dtype=torch.long), max_new_tokens=8)
generate("1-out", 64), gc.collect(), uncann.empty_pool(), ctypes.CDLL(None).malloc_trim(0)
print(json.dumps(found | {"generate": measure(lambda: generate("10-out", 64))}))
"""


def save_synthetic(folder, layers):
    """SmolLM2-135M with more layers, in shards of 30 layers, and one for the embeddings."""
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    save_even(folder, shard="1GB", num_hidden_layers=1, **sizes)
    edit_json(folder / "config.json", num_hidden_layers=layers)
    rest, places = {name: value.clone() for name, value in tensors(folder).items()}, {}
    layer = {name: rest.pop(name) for name in list(rest) if ".0." in name}
    (folder / "model.safetensors").unlink()
    for first in range(-30, layers, 30):
        indices = range(first, min(first + 30, layers))
        shard = {name.replace(".0.", f".{i}."): value.clone() for i in indices for name, value in layer.items()}
        shard = rest if first < 0 else shard
        safetensors.torch.save_file(shard, folder / f"model{first}.safetensors")
        places |= dict.fromkeys(shard, f"model{first}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return [path.stat().st_size for path in folder.glob("*.safetensors")]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_times_the_model_takes_the_memory_of_one_shard():
    """With `-s` it prints the times too."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        save_even(root / "warm")
        small, large = save_synthetic(root / "1", 30), save_synthetic(root / "10", 372)
        output = subprocess.run([sys.executable, "-c", MEASURE, root], stdout=subprocess.PIPE, check=True).stdout
        packed = sum(path.stat().st_size for path in (root / "10-out").glob("*.safetensors"))
    print(found := json.loads(output), {"bytes": (sum(small), sum(large)), "shard": max(large), "packed": packed})
    assert sum(large) > 9.99 * sum(small) and found["10"]["peak"] < max(large)
    assert found["load"]["peak"] < packed + max(large)
    assert 0.9 * packed < found["generate"]["peak"] < 1.1 * packed + pool.bound()
