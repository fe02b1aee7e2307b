import collections
import copy

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import uncann
from tests.models.tiny import ARCHITECTURES, tiny_model
from uncann.models import Recipe, patch
from uncann.models.modules import MXLinear

TOKENS = torch.randint(1, 260, (2, 12), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def operator_calls(model):
    with torch.profiler.profile() as profile:
        logits(model)
    names = [event.name.removeprefix("uncann::") for event in profile.events() if event.name.startswith("uncann::")]
    return collections.Counter(names)


def simulated(model, recipe, skipped=()):
    """The unpatched model, with each linear layer's operands rounded."""

    def rounded(x, fmt, rounding):
        return uncann.mx_quantize(x, fmt, scale_rule=recipe.scale_rule, rounding=rounding).dequantize()

    model = copy.deepcopy(model)
    for name, layer in model.model.layers.named_modules():
        if isinstance(layer, torch.nn.Linear) and not name.endswith(skipped):
            layer.weight.data = rounded(layer.weight, recipe.weights, recipe.rounding)
            if recipe.activations:
                layer.register_forward_pre_hook(
                    lambda _, x: rounded(x[0], recipe.activations, recipe.activation_rounding)
                )
    return model


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_without_a_recipe_only_float32_rounding_changes(model_type):
    model = tiny_model(model_type)
    patched = patch(copy.deepcopy(model))
    assert list(patched.state_dict()) == list(model.state_dict())
    ours, theirs = (m(TOKENS, labels=TOKENS, output_hidden_states=True) for m in (patched, model))
    torch.testing.assert_close(
        (ours.logits, ours.hidden_states), (theirs.logits, theirs.hidden_states), atol=2e-5, rtol=1e-5
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(o.loss, list(m.parameters())) for o, m in ((ours, patched), (theirs, model)))
    )


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("e2m1"),
        Recipe("e4m3", "e4m3"),
        Recipe("e2m1", "e5m2", scale_rule="rceil", rounding="round"),
        Recipe("e1m2", "e2m1", scale_rule="even", activation_rounding="floor", skip=["k_proj", "1.mlp.down_proj"]),
    ],
)
def test_a_recipe_rounds_each_linear_layers_operands(model_type, recipe):
    model = tiny_model(model_type)
    expected = logits(simulated(model, recipe, recipe.skip))
    error = (logits(patch(copy.deepcopy(model), recipe)) - expected).abs().amax(-1)
    # An ulp before a quantiser can move one code, and with it the later tokens of that text. Most tokens see none.
    assert error.median() < 1e-4 < (logits(model) - expected).abs().amax(-1).min()


def test_every_residual_add_is_fused():
    calls = operator_calls(patch(tiny_model("qwen3"), Recipe("e4m3", "e4m3")))
    del calls["mx_dequantize"]  # of activations, inside mx_linear
    assert calls == {
        "rms_norm_mx_quant": 1,  # of the embeddings
        "add_rms_norm_mx_quant": 5,
        "add_rms_norm": 1,  # before the head
        "swiglu_mx_quant": 3,
        "mx_quantize": 3,  # of attention's output
        "rms_norm": 6,  # of queries and keys
        "mx_linear": 21,
    }


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generate_with_its_cache_agrees_with_generate_without(model_type, mode):
    model = patch(tiny_model(model_type), Recipe("e2m1", "e4m3"))
    with mode():
        cached, plain = (
            model.generate(TOKENS, max_new_tokens=6, do_sample=False, use_cache=use) for use in (True, False)
        )
    assert cached.shape == (2, 18) and torch.equal(cached, plain)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "edit", [lambda output: output + 1, lambda output: output.add_(1), lambda output: (output.data.add_(1), None)[1]]
)
def test_a_hook_that_edits_a_layers_output_is_obeyed(edit, mode):
    models = [model := tiny_model(), patch(copy.deepcopy(model))]
    for model in models:
        model.model.layers[0].register_forward_hook(lambda layer, args, output: edit(output))
    with mode():
        torch.testing.assert_close(*(model(TOKENS).logits for model in models))


def test_layers_can_be_pruned_afterwards():
    models = [model := tiny_model(use_cache=False), patch(copy.deepcopy(model))]
    for model in models:
        del model.model.layers[1]
    torch.testing.assert_close(*map(logits, models))


def test_gradients_pass_through_each_layers_output():
    gradients = []
    for model in [original := tiny_model(), patch(copy.deepcopy(original))]:
        output = model(TOKENS, labels=TOKENS, output_hidden_states=True)
        gradients.append(torch.autograd.grad(output.loss, output.hidden_states))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(training, reentrant):
    models = [model := tiny_model(use_cache=False), patch(copy.deepcopy(model))]
    for model in models:
        for layer in model.train(training).model.layers:
            layer.forward = lambda x, run=layer.forward, **kwargs: checkpoint(
                lambda x: run(x, **kwargs), x, use_reentrant=reentrant
            )
        model(TOKENS, labels=TOKENS).loss.backward()
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))


def test_a_patched_model_can_be_copied_converted_and_autocast():
    model = patch(patch(tiny_model(attention_bias=True)), Recipe("e4m3", "e4m3"))
    expected, half = logits(model), copy.deepcopy(model).bfloat16()
    assert logits(half).dtype == torch.bfloat16 and torch.equal(logits(model), expected)
    with torch.autocast("cpu"):
        autocast = logits(model)
    for result in (logits(half), autocast):
        assert (result - expected).norm() < 0.2 * expected.norm()  # two draws of E4M3's noise


@pytest.mark.slow
def test_a_patched_model_compiles_whole():
    model = patch(tiny_model(use_cache=False), Recipe("e2m1", "e4m3"))
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))


def test_another_activation_function_is_kept():
    model, recipe = tiny_model(hidden_act="gelu"), Recipe("e4m3", "e4m3")
    expected = logits(simulated(model, recipe))
    assert (logits(patch(model, recipe)) - expected).abs().amax(-1).median() < 1e-4


def test_skip_matches_whole_parts_of_names():
    model = patch(
        tiny_model(num_hidden_layers=11), Recipe("e4m3", skip=("layers.1", "layers.[2-9]", "self_attn", "lm_head"))
    )
    quantised = [name for name, module in model.named_modules() if isinstance(module, MXLinear)]
    assert quantised == [f"model.layers.{i}.mlp.{part}_proj" for i in (0, 10) for part in ("gate", "up", "down")]


def test_a_bare_decoder_is_patched_too():
    whole = tiny_model()
    bare = patch(copy.deepcopy(whole.model), Recipe("e2m1", "e2m1"))
    expected = patch(whole, Recipe("e2m1", "e2m1")).model(TOKENS).last_hidden_state
    assert torch.equal(bare(TOKENS).last_hidden_state, expected)


def wrapped_last_linear():
    model = tiny_model()
    model.model.layers[-1].mlp.down_proj = torch.nn.Sequential(model.model.layers[-1].mlp.down_proj)
    return model


@pytest.mark.parametrize(
    ("build", "recipe", "error", "message"),
    [
        (
            lambda: transformers.T5Model(transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1)),
            None,
            ValueError,
            "decoder-only, got T5",
        ),
        (lambda: torch.nn.Linear(2, 2), None, ValueError, "got Linear"),
        (tiny_model, "e4m3", TypeError, "recipe must be a Recipe"),
        (tiny_model, Recipe("e4m3", skip=("dwon_proj",)), ValueError, "skip must name linear layers.* 'dwon_proj'"),
        (tiny_model, Recipe("e4m3", skip=("input_layernorm",)), ValueError, "skip must name linear layers"),
        (lambda: tiny_model(intermediate_size=33), Recipe("e2m1"), ValueError, "down_proj must have an even width"),
        (lambda: tiny_model().double(), None, TypeError, "weight must have dtype"),
        (wrapped_last_linear, Recipe("e4m3"), ValueError, "layers.2.mlp.down_proj must be a torch.nn.Linear"),
        (lambda: patch(tiny_model(), Recipe("e4m3")), Recipe("e2m1"), ValueError, "quantised already"),
    ],
)
def test_a_refused_model_is_left_as_it_was(build, recipe, error, message):
    model = build()
    before = [(module, vars(module).get("forward")) for module in model.modules()]
    with pytest.raises(error, match=message):
        patch(model, recipe)
    assert [(module, vars(module).get("forward")) for module in model.modules()] == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "int8"}, "weights must be"),
        ({"activations": "fp8"}, "activations must be"),
        ({"scale_rule": "up"}, "scale_rule must be"),
        ({"rounding": "round"}, "rounding must be 'rint'"),
        ({"activations": "e5m2", "activation_rounding": "floor"}, "activation_rounding must be 'rint'"),
        ({"activation_rounding": "round"}, "activation_rounding='round' needs activations"),
        ({"skip": "down_proj"}, "skip must be a tuple"),
    ],
)
def test_a_bad_recipe_is_refused(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Recipe(**{"weights": "e4m3"} | settings)
