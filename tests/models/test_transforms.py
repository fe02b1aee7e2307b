"""Rotations as compressed-tensors' transforms, against that package."""

import shutil

import pytest
import torch
import transformers
from compressed_tensors import transform

from tests.models.foreign import DATA
from tests.models.obfuscated import edit_json, tensors
from tests.models.quantised import DOWN, MOE, edit_tensor, logits, read, same_bits, save_even
from tests.models.tiny import byte_tokenizer
from uncann.models import Recipe, load, patch
from uncann.models.converting import Request, convert
from uncann.models.quantizing import quantize

ROTATED = Recipe("e2m1", rotate=True, skip=["1.self_attn.o_proj"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("transforms")
    quantize(save_even(root / "plain", shard="1GB"), root / "rotated", ROTATED)
    return root


def described(folder):
    return read(folder / "config.json")["quantization_config"]


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_compressed_tensors_computes_the_same_function(eagerly, root):
    """transformers only decodes the weights. The steps that act at run time are then added by compressed-tensors."""
    config = transform.TransformConfig.model_validate(described(root / "rotated")["transform_config"])
    decoding = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(root / "rotated", quantization_config=decoding).float()
    ours = logits(load(root / "rotated", dtype=torch.float32)[0])
    assert (logits(theirs) - ours).norm() > 0.5 * ours.norm()  # as the command warns

    plain = load(root / "plain", dtype=torch.float32)[0]
    transform.apply_transform_config(plain, config)
    stored = tensors(root / "rotated")
    matrices = {name: matrix for name, matrix in plain.state_dict().items() if "v_input" in name}
    assert len(matrices) == 13 == sum("v_input" in name for name in stored)
    assert all(same_bits(matrix, stored[name]) for name, matrix in matrices.items())
    weight = plain.get_submodule(DOWN).weight
    assert (theirs.get_submodule(DOWN).weight - weight).norm() < 0.15 * weight.norm()  # FP4 loses about 12%

    scheme = config.config_groups["v"]
    scheme.apply = [step for step in scheme.apply if step.is_online()]
    transform.apply_transform_config(theirs, config)
    torch.testing.assert_close(ours, logits(theirs))


def test_it_loads_as_the_patched_model_with_or_without_our_recipe(root, tmp_path):
    expected = logits(patch(load(root / "plain", dtype=torch.float32)[0], ROTATED))
    bare = shutil.copytree(root / "rotated", tmp_path / "bare", ignore=shutil.ignore_patterns("mx_recipe.json"))
    edit_tensor(bare, f"{DOWN}.v_input.weight", lambda _: {})  # llm-compressor stores a shared matrix once
    convert(bare, tmp_path / "a8", Request(activations="e4m3"))
    convert(tmp_path / "a8", tmp_path / "back", Request(activations="none"))
    for folder in (root / "rotated", bare, tmp_path / "back"):
        assert same_bits(logits(load(folder, dtype=torch.float32)[0]), expected)


def test_with_experts_and_biases(tmp_path):
    plain = save_even(tmp_path / "plain", "qwen3_moe", attention_bias=True, num_hidden_layers=1, **MOE)
    warnings = "\n".join(quantize(plain, tmp_path / "out", Recipe("e2m1", "e2m1", rotate=True)).warnings)
    assert all(words in warnings for words in ("transformers and vllm-ascend", "inputs of experts", "has a bias"))
    assert load(tmp_path / "out")[0].model.layers[0].mlp.experts[1].up_proj.recipe.rotate
    step = (description := described(tmp_path / "out"))["transform_config"]["config_groups"]["v"]["apply"][0]
    step["ignore"] = ["lm_head"]
    edit_json(tmp_path / "out" / "config.json", quantization_config=description)
    with pytest.raises(ValueError, match=r"only quantised layers' inputs, but has model\.layers\.0\.mlp\.gate too"):
        load(tmp_path / "out")


def test_a_stored_rotated_checkpoint_opens(tmp_path):
    byte_tokenizer().save_pretrained(folder := shutil.copytree(DATA / "compressed-tensors-v2", tmp_path / "copy"))
    found = logits(load(folder, dtype=torch.float32)[0])[0, -1]
    torch.testing.assert_close(found, torch.tensor(read(folder / "logits.json")))


def test_modelslim_cannot_express_it(root, tmp_path):
    with pytest.raises(ValueError, match=r"--layout must be compressed-tensors .* --rotate"):
        quantize(root / "plain", tmp_path / "out", Recipe("e2m1", "e2m1", rotate=True), layout="modelslim")
    with pytest.raises(ValueError, match="--layout must be compressed-tensors"):
        convert(root / "rotated", tmp_path / "out", Request("modelslim", activations="e4m3"))


def with_groups(root, folder, change):
    shutil.copytree(root / "rotated", folder)
    change((description := described(folder))["transform_config"]["config_groups"])
    edit_json(folder / "config.json", quantization_config=description)
    return folder


def test_transforms_that_are_folded_into_the_weights_need_nothing(root, tmp_path):
    folded = {"type": "random-matrix", "apply": [{"targets": "Embedding", "location": "weight_output"}]}
    folder = with_groups(root, tmp_path / "copy", lambda groups: groups.update(R1=folded))
    assert load(folder)[0].get_submodule(DOWN).recipe == ROTATED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda groups: groups["v"].update(type="random-hadamard"), "type must be 'hadamard'"),
        (lambda groups: groups["v"].update(head_dim=128), "head_dim must be 32, got 128"),
        (lambda groups: groups["v"].update(randomize=True), "randomize must be False"),
        (lambda groups: groups["v"].update(requires_grad=True), "requires_grad must be False"),
        (lambda groups: groups["v"]["apply"][0].update(location="k_cache"), "location must be 'input'"),
        (lambda groups: groups["v"]["apply"][0].update(ignore="lm_head"), "only quantised layers' inputs.*o_proj"),
        (lambda groups: groups.update(w=groups["v"]), "twice"),
        (lambda groups: groups.update(v=3), "damaged"),
        (lambda groups: groups.clear(), "mx_recipe.json must agree .* rotation"),
    ],
)
def test_transforms_that_cannot_be_run(root, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        load(with_groups(root, tmp_path / "copy", change))


def test_another_matrix_than_sylvesters(root, tmp_path):
    name = f"{DOWN}.v_input.weight"
    edit_tensor(shutil.copytree(root / "rotated", tmp_path / "copy"), name, lambda matrix: {name: matrix.flip(0)})
    with pytest.raises(ValueError, match=f"{name} must be Sylvester's"):
        load(tmp_path / "copy")
