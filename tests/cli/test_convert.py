"""`uncann quantize` on a checkpoint that is MX already."""

import json
import shutil

import pytest
import torch
import transformers

from tests.models.foreign import packed_layers, save_foreign
from tests.models.obfuscated import contents, save_plain, tensors
from tests.models.quantised import DOWN, edit_tensor, read, same_bits, save_even
from tests.models.test_deepseek import tiny_deepseek
from uncann.models import Recipe, load
from uncann.models.quantizing import quantize

SLIM, DESCRIPTION = ("--layout", "modelslim"), "quant_model_description.json"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("convert")
    save_even(root / "plain", "qwen2", intermediate_size=128)
    quantize(root / "plain", root / "w4a8", Recipe("e2m1", "e4m3", skip=["o_proj"]))
    quantize(root / "plain", root / "w4", Recipe("e2m1"))
    quantize(save_plain(root / "narrow"), root / "odd", Recipe("e2m1", "e2m1"), layout="modelslim")
    for source in ("gpt-oss", "deepseek", "quark", "modelopt"):
        save_foreign(root / source, source)
    return root


def test_there_and_back_gives_the_files_of_quantising_directly(run, root, tmp_path):
    flags = ("--fmt", "e2m1", "--activations", "e4m3", "--skip", "o_proj")
    assert run("quantize", root / "plain", tmp_path / "direct", *SLIM, *flags)[0] == 0
    status, output, errors = run("quantize", root / "w4a8", tmp_path / "slim", *SLIM, "--fmt", "e2m1")
    assert status == 0 and "warning" not in errors.lower() and "12 with e2m1 weights and e4m3 activations" in output
    assert "Not copied" not in output and contents(tmp_path / "slim") == contents(tmp_path / "direct")
    description = read(tmp_path / "slim" / DESCRIPTION)
    assert description["model_quant_type"] == description[f"{DOWN}.weight_scale"] == "W4A8_MXFP"
    status, output, _ = run("quantize", tmp_path / "slim", tmp_path / "back")
    assert status == 0 and "Not copied" not in output and contents(tmp_path / "back") == contents(root / "w4a8")


def test_w4a8_leaves_widths_that_vllm_ascend_cannot_pair(tmp_path):
    done = quantize(save_even(tmp_path / "plain"), tmp_path / "out", Recipe("e2m1", "e4m3"), layout="modelslim")
    assert DOWN in done.unquantised["a width of 96, and vllm-ascend needs a multiple of 64 for W4A8"]


@pytest.mark.parametrize(
    ("source", "flags", "schemes"),
    [
        ("gpt-oss", "--layout modelslim --activations e4m3", [("e2m1", "e4m3", 9)]),
        ("deepseek", "--layout modelslim", [("e2m1", "e4m3", 24), ("e4m3", "e4m3", 17)]),
        ("quark", "--layout compressed-tensors", [("e2m1", "e2m1", 3), ("e2m1", None, 3)]),
        ("modelopt", "--layout compressed-tensors", [("e2m1", "e2m1", 6), ("e4m3", "e4m3", 4)]),
    ],
)
def test_no_code_or_value_changes(run, root, tmp_path, source, flags, schemes):
    status, output, _ = run("quantize", root / source, out := tmp_path / "out", *flags.split(), "--json")
    report = json.loads(output)
    assert (status, report["converted_from"], report["recipe"], report["left_out"]) == (0, source, None, [])
    assert {tuple(scheme.values()) for scheme in report["schemes"]} == set(schemes)
    assert not {"mx_recipe.json", "hf_quant_config.json"} & contents(out).keys()
    assert ("quantization_config" in read(out / "config.json")) == ("compressed" in flags)
    before, after = load(root / source)[0], load(out)[0]
    assert before.state_dict().keys() == after.state_dict().keys() and len(packed_layers(after)) == report["layers"]
    assert all(torch.equal(tensor, after.state_dict()[name]) for name, tensor in before.state_dict().items())
    assert any("gpt-oss's experts" in warning for warning in report["warnings"]) == (source == "gpt-oss")


def test_deepseek_v4_is_warned_of_where_vllm_ascend_cannot_run_it(run, root, tmp_path):
    def warnings(*args):
        found = json.loads(run("quantize", *args, "--overwrite", "--json")[1])["warnings"]
        return [warning for warning in found if "only unquantised" in warning]

    out = tmp_path / "out"
    assert warnings(root / "deepseek", out, *SLIM) == []
    (grouped,) = warnings(root / "deepseek", out)
    assert "wo_a only unquantised, or in FP8 from --layout modelslim" in grouped
    kinds = {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"], "num_hidden_layers": 1}
    tiny_deepseek(**kinds).save_pretrained(plain := tmp_path / "plain")
    first, second = warnings(plain, out, *SLIM, "--fmt", "e2m1")
    assert "takes compressor.wgate, compressor.wkv, indexer.weights_proj only" in first and second == grouped
    skips = ("compressor.wgate", "compressor.wkv", "indexer.weights_proj")
    assert warnings(plain, out, *SLIM, *(f"--skip={name}" for name in skips)) == []


@pytest.mark.parametrize("source", ["quark", "modelopt", "deepseek"])
def test_transformers_decodes_a_mixed_output_to_the_same_weights(run, root, tmp_path, source):
    status, _, errors = run("quantize", root / source, tmp_path / "out")
    assert status == 0 and "transformers" not in errors
    ours = {name: weight.dequantize(torch.bfloat16) for name, weight in packed_layers(load(root / source)[0]).items()}
    with torch.compiler.set_stance("force_eager"):  # compressed-tensors would compile its unpacking
        (theirs := transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))(torch.tensor([[1]]))
    for name, weight in ours.items():
        if ".experts." not in name:
            assert torch.equal(theirs.get_submodule(name).weight, weight)
        elif name.endswith(".1.down_proj"):
            assert torch.equal(theirs.get_submodule(name.removesuffix(".1.down_proj")).down_proj[1], weight)


def test_new_activations_are_recorded(run, root, tmp_path):
    flags = ("--activations", "same", "--activation-rounding", "round")
    status, output, _ = run("quantize", root / "w4", tmp_path / "out", *SLIM, *flags, "--json")
    assert (status, json.loads(output)["warnings"]) == (0, [])
    assert load(tmp_path / "out")[0].get_submodule(DOWN).recipe == Recipe("e2m1", "e2m1", activation_rounding="round")
    assert same_bits(tensors(tmp_path / "out")[f"{DOWN}.weight"], tensors(root / "w4")[f"{DOWN}.weight_packed"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        *(
            (f"w4a8 --layout modelslim {flag}", f"{flag.split()[0]} is for an unquantised model")
            for flag in ("--skip mlp", "--scale-rule floor", "--rounding rint", "--method gptq", "--rotate", "--seed 1")
        ),
        ("w4a8 --layout modelslim --device cpu", "--device is for an unquantised model"),
        ("w4a8 --layout modelslim --fmt e4m3", "--fmt cannot change weights"),
        ("w4a8 --activations e4m3", "--layout or --activations must change"),
        ("w4a8 --activations int8", "--activations must be"),
        ("w4a8 --layout quark", "--layout must be"),
        ("w4 --layout modelslim", "--activations must be 'same' or 'e4m3'"),
        ("quark --activation-rounding round", "needs a recorded recipe"),
        ("odd", f"cannot take {DOWN} as it is quantised: it has a width of 80"),
    ],
)
def test_flags_that_make_no_sense(refusal, root, tmp_path, command, message):
    model, *flags = command.split()
    assert message in refusal("quantize", root / model, tmp_path / "out", *flags) and not any(tmp_path.iterdir())


def test_a_nan_scale_leaves_nothing(run, root, tmp_path):
    name, bad = f"{DOWN}.weight_scale", shutil.copytree(root / "w4a8", tmp_path / "bad")
    edit_tensor(bad, name, lambda scales: {name: scales | 255})
    status, _, errors = run("quantize", bad, tmp_path / "out", *SLIM)
    assert status == 2 and errors.endswith(f"{name} holds a NaN\n")
    assert list(tmp_path.iterdir()) == [bad]
