"""What holds for architectures without fused norms. The sweep compares each of them with its dequantised weights."""

import copy
import dataclasses

import pytest
import torch
import transformers

import uncann
from tests.models.obfuscated import save_plain
from tests.models.quantised import MOE, edit_tensor, logits, same_bits
from tests.models.test_deepseek import tiny_deepseek
from tests.models.tiny import tiny_model
from uncann.models import Recipe, load, matrices, patch
from uncann.models.modules import MXLinear
from uncann.models.quantizing import quantize

FP4 = Recipe("e2m1")
EXPERTS = {"num_hidden_layers": 1, "intermediate_size": 32, "num_local_experts": 3, "num_experts_per_tok": 2}
BUILDERS = {
    "gpt2": lambda: tiny_model("gpt2", num_hidden_layers=1),
    "gpt_oss": lambda: tiny_model("gpt_oss", **EXPERTS),
    "deepseek_v4": lambda: tiny_deepseek(num_hidden_layers=2, q_lora_rank=32),
}


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, MXLinear)]


def simulated(model, recipe):
    """In floats, with both operands of each product rotated and rounded."""
    hadamard = torch.ones(1, 1)
    for _ in range(5):
        hadamard = torch.kron(hadamard, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5)

    def rounded(x, fmt):
        x = (x.unflatten(-1, (-1, 32)) @ hadamard).flatten(-2) if recipe.rotate else x
        return uncann.mx_quantize(x, fmt).dequantize() if fmt else x

    model = matrices.unfold(copy.deepcopy(model))
    for layer in matrices.survey(model).layers.values():
        layer.weight.data = rounded(layer.weight.detach(), recipe.weights)
        layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], recipe.activations))
    return model


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("e2m1", "e4m3"),
        pytest.param(Recipe("e2m1", "e2m1", rotate=True), marks=[pytest.mark.slow, pytest.mark.ci]),
    ],
)
@pytest.mark.parametrize("model_type", BUILDERS)
def test_activations_and_the_rotation_reach_every_kind_of_layer(model_type, recipe):
    model = BUILDERS[model_type]()
    ids = torch.arange(1, 25).view(24, 1)  # an ulp can move a code, which then changes only that text
    with torch.no_grad():
        expected, plain, found = (
            m(ids).logits for m in (simulated(model, recipe), model, patch(copy.deepcopy(model), recipe))
        )
    assert (found - expected).abs().amax(-1).median() < 1e-4 < (plain - expected).abs().amax(-1).min()


def test_deepseek_has_packed_layers_between_our_connections():
    model = patch(BUILDERS["deepseek_v4"](), FP4)
    with torch.profiler.profile() as profile:
        logits(model)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert [counts[f"uncann::mhc_{name}"] for name in ("pre_sinkhorn", "post", "head")] == [4, 4, 1]
    assert {"model.layers.1.self_attn.o_a_proj", "model.layers.1.mlp.experts.3.up_proj"} < set(packed_names(model))


def test_without_a_recipe_it_says_that_nothing_changes():
    before = repr(model := BUILDERS["gpt2"]())
    with pytest.warns(UserWarning, match="changes nothing in GPT2LMHeadModel without a recipe"):
        assert repr(patch(model)) == before


def test_a_weight_that_is_read_directly_is_left_and_reported():
    model = tiny_model("mamba", num_hidden_layers=2)
    with pytest.warns(UserWarning, match=r"reads its weight directly\): backbone.layers.0.mixer.dt_proj and 1 more"):
        patch(model, FP4)
    assert {name.rpartition(".")[2] for name in packed_names(model)} == {"in_proj", "x_proj", "out_proj"}


def test_a_packed_weight_tells_its_outline_and_no_values():
    weight, x = patch(BUILDERS["gpt2"](), FP4).half().transformer.h[0].mlp.c_fc.weight, torch.ones(64, 64)
    assert (weight.dtype, weight.device, weight.shape) == (torch.float16, x.device, (256, 64))
    for read in (
        lambda: weight @ x,
        lambda: torch.nn.functional.linear(x, weight),
        lambda: weight.T,
        lambda: weight[0],
    ):
        with pytest.raises((TypeError, AttributeError), match="no values to read: skip the layer"):
            read()


def test_a_checkpoint_may_quantise_a_weight_that_is_read_directly(tmp_path, monkeypatch):
    """As other tools' do, and ours once did. That layer is decoded."""
    plain, layer = save_plain(tmp_path / "plain", "mamba", time_step_rank=32), "backbone.layers.0.mixer.dt_proj"
    with monkeypatch.context() as earlier:
        earlier.setattr(matrices, "_READ_BY_PARENT", {})
        quantize(plain, tmp_path / "out", FP4)
    found, weight = (load(folder)[0].get_submodule(layer).weight for folder in (tmp_path / "out", plain))
    assert torch.equal(found, uncann.mx_quantize(weight, "e2m1").dequantize())


def test_skip_takes_the_models_names_in_an_export_too(tmp_path):
    plain = save_plain(tmp_path / "plain", "mixtral", **EXPERTS)
    recipe = dataclasses.replace(FP4, skip=["experts.1.up_proj"])
    done = quantize(plain, tmp_path / "out", recipe)
    assert done.unquantised["--skip"] == ["model.layers.0.block_sparse_moe.experts.1.w3"] and done.recipe == recipe
    assert same_bits(logits(load(tmp_path / "out")[0]), logits(patch(load(plain)[0], recipe)))


def test_a_missing_expert_is_named(tmp_path):
    plain = save_plain(tmp_path / "plain", "qwen2_moe", shard="1GB", shared_expert_intermediate_size=32, **MOE)
    edit_tensor(plain, name := "model.layers.1.mlp.experts.2.up_proj.weight", lambda _: {})
    with pytest.raises(ValueError, match=f"lacks 1 of its tensors, such as {name}"):
        load(plain)


def test_gradients_pass_packed_experts():
    model, gradients = BUILDERS["gpt_oss"](), []
    for each in (simulated(model, FP4), patch(model, FP4)):
        ids = torch.arange(1, 13)[None]
        gradients.append(torch.autograd.grad(each(ids, labels=ids).loss, each.get_input_embeddings().weight))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.ViTConfig, "must be one that generates text"),
        (transformers.T5Config, "must be decoder-only"),
        (transformers.PreTrainedConfig, "must be one that transformers knows"),
    ],
)
def test_load_refuses_other_models_by_their_configuration(tmp_path, config, message):
    config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
