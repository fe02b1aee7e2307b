"""Smoothing: which channels can be rescaled, that it changes no bit of the plain model, and that it helps."""

import copy
import re

import pytest
import torch

from tests.models.quantised import MOE, same_bits
from tests.models.test_calibration import IDS, small
from uncann.models import Recipe, patch
from uncann.models.calibration import calibrator
from uncann.models.calibration.links import find_links
from uncann.models.calibration.smoothing import choose_smoothing, recover_smoothing
from uncann.models.calibration.twin import make_twin
from uncann.models.evaluation import compare, variants
from uncann.models.patching import chosen_layers
from uncann.models.soundness import baseline_warnings

W4A4 = Recipe("e2m1", "e2m1", method="gptq", rotate=True, calibration_tokens=1024)
LLAMA = {"input_layernorm", "v_proj", "post_attention_layernorm", "up_proj"}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def with_outliers(model):
    """As in a trained model, a few channels of each norm are large, and the weights that read them are small."""
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        readers = {layer.input_layernorm: (attention.q_proj, attention.k_proj, attention.v_proj)}
        readers |= {layer.post_attention_layernorm: (mlp.gate_proj, mlp.up_proj), mlp.up_proj: (mlp.down_proj,)}
        for source, linears in readers.items():
            source.weight[::13] *= 16
            for linear in linears:
                linear.weight[:, ::13] /= 16
    return model


@pytest.mark.parametrize(
    ("model_type", "settings", "skip", "sources"),
    [
        ("llama", {}, (), LLAMA),
        ("llama", {}, ("k_proj", "down_proj"), {"v_proj", "post_attention_layernorm"}),  # one reader is not rescaled
        ("qwen3_moe", MOE, (), {"input_layernorm", "v_proj"}),  # the router reads the second norm too
        ("gemma2", {}, (), {"v_proj", "up_proj"}),  # its norms add 1 to their weights
        ("olmo", {"clip_qkv": 8.0}, (), {"up_proj"}),  # its norms have no weights, and it clamps the values
        ("gpt2", {}, (), {"ln_1", "ln_2"}),
        ("openai-gpt", {}, (), set()),  # the residual reads each norm too
    ],
)
def test_the_links_are_those_that_keep_the_function(model_type, settings, skip, sources):
    model = small(model_type, **settings)
    twin, layers = make_twin(model, chosen_layers(model, Recipe("e2m1", skip=skip)))
    found = [link.source for link in find_links(twin, layers)]
    assert {re.sub(r".*\.", "", name) for name in found} == sources and len(found) == 2 * len(sources)


def test_the_unquantised_model_computes_the_same_bits():
    model = with_outliers(small())
    expected, layers = model(IDS).logits, chosen_layers(model, W4A4)
    smoothing = choose_smoothing(make_twin(model, layers)[0], layers, IDS)
    assert smoothing.outputs["model.layers.1.input_layernorm"][::13].min() >= 8
    smoothing.apply_to_norms(model)
    for name, layer in layers.items():
        layer.weight.copy_(smoothing.weight(name, layer.weight))
    assert same_bits(model(IDS).logits, expected)


def test_it_cuts_the_error_of_fp4_activations_and_is_read_back(monkeypatch):
    model, chosen = with_outliers(small()), []
    original = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(calibrator, "choose_smoothing", lambda *a: chosen.append(choose_smoothing(*a)) or chosen[-1])
    models = variants(model, {"smoothed": W4A4}, lambda model, recipe: patch(model, recipe, calibration=IDS))
    monkeypatch.setattr(calibrator, "is_smoothed", lambda _: False)
    models["plain"] = patch(copy.deepcopy(model), W4A4, calibration=IDS)
    assert all(same_bits(tensor, original[name]) for name, tensor in model.state_dict().items())

    torch.testing.assert_close(tuple(recover_smoothing(models["smoothed"], model)), tuple(*chosen), rtol=0, atol=0)
    assert not list(baseline_warnings(models["smoothed"], model, same_order=True))
    scores = compare(model, models, torch.randint(260, (8, 32)), stored_bits=16, by_layer=True)
    assert scores["smoothed"].kl_divergence < 0.5 * scores["plain"].kl_divergence
    assert max(scores["smoothed"].layer_errors.values()) < 0.25  # two FP4 operands leave about 0.12 each
