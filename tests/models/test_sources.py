"""Other tools' checkpoints, against those tools' own decoders, and damaged."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from tests.models.foreign import EXPORTS, digest, packed_layers, save_foreign
from tests.models.obfuscated import edit_json, tensors
from tests.models.quantised import edit_tensor, logits, read, same_bits
from uncann.models import Recipe, layouts, load
from uncann.models.converting import Request, convert
from uncann.models.shards import Shards
from uncann.models.stored import Stored

SOURCES = ["gpt-oss", "deepseek", *EXPORTS]
STACK, WQ, W1 = "model.layers.0.mlp.experts.down_proj", "layers.0.attn.wq_b", "layers.1.ffn.experts.2.w1"
UP, Q = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for source in SOURCES:
        save_foreign(root / source, source)
    return root


def weights(folder):
    stored = Stored(shards := Shards(folder), layouts.find_layout(folder))
    return {name: value for file in shards.files for name, value in stored.read(file) if name in stored.layers}


def as_transformers_decodes(folder, description):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=description, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.float()


def test_gpt_oss_is_what_transformers_decodes(root):
    ours = load(root / "gpt-oss", dtype=torch.float32)[0]
    theirs = as_transformers_decodes(root / "gpt-oss", transformers.Mxfp4Config(dequantize=True))
    packed, stacks = packed_layers(ours.model.layers[0].mlp.experts), theirs.model.layers[0].mlp.experts
    assert len(packed) == len(packed_layers(ours)) == 9
    for expert in range(3):
        gate_up, down = stacks.gate_up_proj[expert].T, stacks.down_proj[expert].T
        for part, expected in (("gate", gate_up[0::2]), ("up", gate_up[1::2]), ("down", down)):
            assert torch.equal(packed[f"{expert}.{part}_proj"].dequantize(), expected)
    torch.testing.assert_close(logits(ours), logits(theirs))


def test_deepseek_v4_is_what_transformers_decodes(root, tmp_path):
    assert {f"{WQ}.scale", f"{W1}.scale", "embed.weight", "hc_head_fn"} <= tensors(root / "deepseek").keys()
    ours = load(root / "deepseek", dtype=torch.float32)[0]
    theirs = as_transformers_decodes(root / "deepseek", transformers.FineGrainedFP8Config(dequantize=True))
    expected, packed = dict(theirs.named_parameters()), packed_layers(ours)
    for name, stack in theirs.named_parameters():
        parent, _, last = name.rpartition(".")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(last, ())
        for part, matrices in zip(parts, stack.chunk(len(parts), 1) if parts else (), strict=True):
            expected |= {f"{parent}.{index}.{part}.weight": matrix for index, matrix in enumerate(matrices)}
    assert len(packed) == sum(name.endswith(".scale") for name in tensors(root / "deepseek")) == 41
    for name, weight in packed.items():
        assert torch.equal(weight.dequantize(), expected[f"{name}.weight"]), name
        assert ours.get_submodule(name).recipe == Recipe("e2m1" if ".experts." in name else "e4m3", "e4m3", "rceil")
    convert(root / "deepseek", tmp_path / "alone", Request(activations="none"))  # as transformers runs it here
    found = logits(load(tmp_path / "alone", dtype=torch.float32)[0])
    assert (found - logits(theirs)).abs().max() < 1e-4 * found.abs().max()  # as for `patch` with our mHC


@pytest.mark.parametrize(
    ("source", "recipes"),
    [
        ("quark", {Q: Recipe("e2m1"), UP: Recipe("e2m1", "e2m1", "even")}),
        (
            "modelopt",
            {
                Q: Recipe("e4m3", "e4m3", "rceil"),
                "model.layers.0.mlp.experts.1.up_proj": Recipe("e2m1", "e2m1", "rceil"),
            },
        ),
    ],
)
def test_an_export_is_what_its_writer_decodes(root, source, recipes):
    model = load(root / source)[0]
    decoded = {name: digest(weight.dequantize()) for name, weight in packed_layers(model).items()}
    assert decoded == read(root / source / "decoded.json")
    assert {name: model.get_submodule(name).recipe for name in recipes} == recipes


def test_modelopt_described_only_in_its_own_file(root, tmp_path):
    folder = shutil.copytree(root / "modelopt", tmp_path / "copy")
    edit_json(folder / "config.json", quantization_config=None)
    assert {name: digest(q.dequantize()) for name, q in weights(folder).items()} == read(folder / "decoded.json")


@pytest.mark.parametrize("source", ["deepseek", "quark"])
def test_tiles_that_the_edges_cut_with_their_scales_in_another_shard(root, tmp_path, source):
    codes, exponents = torch.randn(130, 160).to(torch.float8_e4m3fn), torch.tensor([[-3, 0], [1, 5]])
    description = read(root / source / "config.json")["quantization_config"]
    scales = {"w.weight_scale_inv": 2.0**exponents}
    if source == "quark":
        tiles = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128], "scale_type": "float8_e8m0fnu"}
        description["global_quant_config"]["weight"] |= tiles
        scales = {"w.weight_scale": (exponents + 127).to(torch.uint8)}
    files = {"a.safetensors": {"w.weight": codes}, "b.safetensors": scales}
    for file, held in files.items():
        safetensors.torch.save_file(held, tmp_path / file)
    index = {"weight_map": {name: file for file, held in files.items() for name in held}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": description}))
    expected = codes.float() * torch.kron(2.0**exponents, torch.ones(128, 128))[:130, :160]
    assert same_bits(weights(tmp_path)["w"].dequantize(), expected)


def test_a_layer_for_further_tokens_is_converted_though_not_loaded(root, tmp_path):
    folder = shutil.copytree(root / "deepseek", tmp_path / "copy")
    for part in ("weight", "scale"):
        names = (f"{WQ}.{part}", f"mtp.0.attn.wq_b.{part}")
        edit_tensor(folder, names[0], lambda tensor, names=names: {name: tensor.clone() for name in names})
    assert len(packed_layers(load(folder)[0])) == 41
    convert(folder, tmp_path / "out", Request("modelslim"))
    written = tensors(tmp_path / "out")
    assert same_bits(written["mtp.0.attn.wq_b.weight_scale"], written[f"{WQ}.weight_scale"])


def nan(scales):
    return torch.full_like(scales.view(torch.uint8), 255)


@pytest.mark.parametrize(
    ("source", "name", "change", "message"),
    [
        ("gpt-oss", f"{STACK}_scales", None, "lacks 1 of its tensors, such as {}"),
        ("gpt-oss", f"{STACK}_blocks", None, "lacks 1 of its tensors, such as {}"),
        ("gpt-oss", f"{STACK}_blocks", lambda t: t.flatten(2), r"{} must be \[experts, rows, blocks, 16\]"),
        ("gpt-oss", f"{STACK}_scales", lambda t: t[:2], r"{} must be \(3, 64, 4\), got \(2, 64, 4\)"),
        ("gpt-oss", f"{STACK}_scales", nan, "{} holds a NaN"),
        ("deepseek", f"{WQ}.scale", None, "lacks 1 of its tensors, such as {}"),
        ("deepseek", f"{WQ}.scale", lambda t: 3 * t.float(), "{} must hold powers of two"),
        ("deepseek", f"{WQ}.scale", lambda t: -t.float(), "{} must hold powers of two"),
        ("deepseek", f"{WQ}.scale", lambda t: t.float() * torch.inf, "{} holds a NaN"),
        ("deepseek", f"{WQ}.scale", lambda t: t[:1], r"{} must be \(2, 1\), got \(1, 1\)"),
        ("deepseek", f"{W1}.weight", lambda t: t.view(torch.float8_e4m3fn), "{} must be I8 or U8, got F8_E4M3"),
        ("quark", f"{UP}.weight", lambda t: t.bfloat16(), "{} must be U8, got BF16"),
        ("quark", f"{UP}.weight", lambda t: t.flatten(), "{} must be a matrix"),
        ("quark", f"{UP}.weight_scale", nan, "{} holds a NaN"),
        ("modelopt", f"{Q}.weight_scale", lambda t: t.view(torch.float8_e4m3fn), "{} must be U8 or F8_E8M0"),
    ],
)
def test_damaged_tensors(root, tmp_path, source, name, change, message):
    folder = shutil.copytree(root / source, tmp_path / "copy")
    edit_tensor(folder, name, lambda tensor: {name: change(tensor)} if change else {})
    with pytest.raises(ValueError, match=f"model.safetensors: .*{message.format(name)}"):
        weights(folder)


@pytest.mark.parametrize("extra", ["input_rotation", "pre_quant_scale", "weight_quantizer.zero_point"])
def test_a_tensor_that_would_change_what_the_codes_mean(root, tmp_path, extra):
    folder = shutil.copytree(root / "quark", tmp_path / "copy")
    edit_tensor(folder, f"{UP}.weight", lambda codes: {f"{UP}.weight": codes, f"{UP}.{extra}": torch.ones(64)})
    with pytest.raises(ValueError, match=f"it holds {UP}.{extra}"):
        weights(folder)


@pytest.mark.parametrize(
    ("source", "old", "new", "message"),
    [
        ("deepseek", '"ue8m0"', "null", "MX only if its scales are powers of two"),
        ("deepseek", '"dynamic"', '"static"', "activation_scheme must be 'dynamic'"),
        ("deepseek", '"fp4"', '"nvfp4"', "expert_dtype must be 'fp4' or 'fp8'"),
        ("deepseek", "[128, 128]", "[128, 16]", "whole blocks of 32"),
        ("deepseek", "[128, 128]", "[0, 128]", "whole blocks of 32"),
        ("deepseek", "[128, 128]", "null", "damaged"),
        ("quark", '"fp4"', '"fp6_e2m3"', "must be MXFP4 or MXFP8, so its dtype"),
        ("quark", '"group_size": 32', '"group_size": 16', "group_size must be 32, got 16"),
        ("quark", '"e8m0"', '"e4m3"', "scale_format must be 'e8m0'"),
        ("quark", '"is_dynamic": true', '"is_dynamic": false', "input_tensors must be MXFP4 or MXFP8"),
        ("quark", '"kv_cache_group": []', '"kv_cache_group": ["*k_proj"]', "the cache"),
        ("quark", '"layer_type_quant_config": {}', '"layer_type_quant_config": "fp4"', "must be JSON objects"),
        ("quark", '"real_quantized"', '"fake_quantized"', "weight_format"),
        ("modelopt", '"MIXED_PRECISION"', '"NVFP4"', "quant_algo must be 'MXFP8'.*got 'NVFP4'"),
        ("modelopt", '"MXFP4"', '"NVFP4"', "experts's quant_algo must be"),
        ("modelopt", "self_attn.q_proj", "self_attn.x_proj", f"does not quantise {Q}"),
        ("modelopt", '"ignore"', '"kv_cache_scheme": "FP8", "ignore"', "kv_cache_scheme"),
        ("gpt-oss", '"mxfp4"', '["mxfp4"]', "quantised already"),
    ],
)
def test_schemes_that_are_not_mx(root, tmp_path, source, old, new, message):
    path = shutil.copytree(root / source, tmp_path / "copy") / "config.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        weights(path.parent)


@pytest.mark.parametrize(("source", "size"), [("gpt-oss", "num_local_experts"), ("quark", "intermediate_size")])
def test_codes_that_do_not_fit_the_model(root, tmp_path, source, size):
    edit_json((folder := shutil.copytree(root / source, tmp_path / "copy")) / "config.json", **{size: 32})
    for use in (load, lambda folder: convert(folder, tmp_path / "out", Request())):
        with pytest.raises(ValueError, match=r"by its config, .* must be \(.*32"):
            use(folder)
