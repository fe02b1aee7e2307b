"""The method "gptq": its arithmetic, and `patch` with it."""

import copy
import dataclasses

import pytest
import torch

from tests.models.quantised import MOE, same_bits
from tests.models.tiny import tiny_model
from uncann.models import Recipe, patch
from uncann.models.calibration import forward, samples, solving, twin
from uncann.models.modules import MXLinear
from uncann.models.ranks import ALONE
from uncann.mx import reference
from uncann.mx.formats import FORMATS
from uncann.mx.tensor import wrap

GPTQ = Recipe("e2m1", method="gptq", calibration_tokens=1024)
IDS = torch.randint(260, (32, 32), generator=torch.Generator().manual_seed(0))


def small(model_type="llama", **settings):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "intermediate_size": 96, "max_position_embeddings": 32}
    return tiny_model(model_type, **sizes | settings).bfloat16()


def solved(weight, x, recipe):
    factors = solving.factorise(x.T @ x, len(x), recipe)
    return wrap(*solving.solve(weight, factors, recipe), recipe.weights), factors


def values_of(weight):
    return reference.mx_dequantize(weight.codes, weight.scales, weight.fmt, -1, torch.float32)[0]


def packed_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, MXLinear)}


@pytest.mark.parametrize("fmt", FORMATS)
def test_the_codes_are_those_of_the_papers_algorithm(fmt):
    """In float64, with the inverse Hessian and a search of the format's values. Order and scales are given."""
    torch.manual_seed(0)
    x, weight, form = torch.randn(400, 80) @ torch.randn(80, 80), torch.randn(12, 80), FORMATS[fmt]
    ours, factors = solved(weight, x, Recipe(fmt, method="gptq"))
    order, hessian = factors.order[factors.order < 80], (x.T @ x).double()
    damping = (solving._DAMPING + solving._DAMPING_PER_WIDTH * 96 / 400) * hessian.trace() / 96  # padded to 3 blocks
    inverse = (hessian + damping * torch.eye(80)).inverse()
    grid = torch.tensor([sign * form.magnitude(code) for code in range(form.largest_code + 1) for sign in (1, -1)])
    rest, expected = weight.double(), torch.empty(12, 80)
    for column in order.tolist():
        choices = grid * 2.0 ** (ours.scales[:, column // 32, None].double() - 127)
        expected[:, column] = choices.gather(1, (choices - rest[:, column, None]).abs().argmin(1, True))[:, 0]
        step = inverse[column] / inverse[column, column]
        rest = rest - torch.outer(rest[:, column] - expected[:, column], step)
        inverse = inverse - torch.outer(inverse[:, column], step)
    assert torch.equal(values_of(ours), expected)


def test_products_in_bfloat16_are_summed_more_finely_than_bfloat16():
    torch.manual_seed(0)
    x = (torch.randn(700, 64) + 30 * torch.randn(64)).bfloat16()
    found, exact = solving.Hessian(x), x.double().T @ x.double()
    for rows in x.split(256):
        found.add(rows)
    assert (found.total - exact).norm() < 2**-14 * exact.norm()  # one rounding to bfloat16 is 2^-9


@pytest.mark.parametrize(
    ("model_type", "changes", "dtype"),
    [
        ("llama", {"activations": "e2m1", "rotate": True}, torch.bfloat16),
        ("gpt2", {}, torch.bfloat16),
        pytest.param("qwen2", {}, torch.float32, marks=[pytest.mark.slow, pytest.mark.ci]),
    ],
)
@torch.no_grad()
def test_it_beats_plain_rounding_on_text_that_it_has_not_seen(monkeypatch, model_type, changes, dtype):
    for module in (twin, forward):
        monkeypatch.setattr(module, "working_dtype", lambda _: dtype)
    model, recipe = small(model_type), dataclasses.replace(GPTQ, **changes)
    # As in a trained model, some directions count for more than others.
    model.get_input_embeddings().weight.copy_(torch.randn(260, 8) @ torch.randn(8, 64))
    plainly = dataclasses.replace(recipe, method="rtn", calibration_tokens=Recipe.calibration_tokens)
    rivals = [patch(copy.deepcopy(model), recipe, calibration=IDS), patch(copy.deepcopy(model), plainly)]
    unseen = torch.randint(260, (8, 32))
    ours, theirs = ((rival(unseen).logits - model(unseen).logits).float().norm() for rival in rivals)
    assert ours < 0.8 * theirs


def test_the_models_own_text_follows_the_seed_and_nothing_else():
    model = small(num_hidden_layers=1, max_position_embeddings=8)
    model.generation_config.update(eos_token_id=list(range(200)), repetition_penalty=9.0)
    recipes = [dataclasses.replace(GPTQ, calibration_tokens=128, seed=seed) for seed in (0, 0, 1)]
    state = torch.get_rng_state()
    first, again, other = (
        samples.written_by(twin.make_twin(model, [])[0], r, ALONE, samples.silently) for r in recipes
    )
    assert first.shape == (16, 8) and torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state()) and model.generation_config.repetition_penalty == 9
    assert first[::2, 0].tolist() == [0] * 8 and len(first[:, -1].unique()) > 8


def test_a_singular_hessian_and_an_unreached_expert_are_rounded_plainly():
    model = small("qwen3_moe", num_hidden_layers=1, **MOE)
    model.model.layers[0].self_attn.v_proj.weight.data.zero_()  # o_proj is given zeros
    expected = packed_layers(patch(copy.deepcopy(model), Recipe("e2m1")))
    with pytest.warns(UserWarning, match="rounded to nearest") as caught:
        patch(model, GPTQ, calibration=torch.full((128,), 7))  # one token reaches two of three experts
    singular, unreached = (str(warning.message) for warning in caught)
    assert singular.endswith("as its Hessian is singular: model.layers.0.self_attn.o_proj")
    assert "as no token reached it" in unreached and unreached.count("mlp.experts") == 3
    for name, layer in packed_layers(model).items():
        if "v_proj" not in name:
            assert same_bits(layer.codes, expected[name].codes) == (name in singular + unreached), name


def test_samples_come_from_all_over_a_long_text():
    model = small(num_hidden_layers=1)
    found = samples.from_ids(model, torch.arange(256), dataclasses.replace(GPTQ, calibration_tokens=128))
    assert found.tolist() == [list(range(start, start + 32)) for start in (0, 64, 128, 192)]


@pytest.mark.parametrize(
    ("recipe", "ids", "message"),
    [
        (Recipe("e2m1"), IDS, "calibration needs a recipe with the method 'gptq'"),
        (GPTQ, "some text", "calibration must be a tensor of token ids"),
        (GPTQ, IDS.float(), "calibration must be a tensor of token ids"),
        (GPTQ, IDS[:3], "at least 128 tokens, got 96"),
        (GPTQ, IDS + 260, "only the model's 260 tokens"),
        (GPTQ, IDS, "up_proj.weight holds a NaN"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(recipe, ids, message):
    model = small(num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises((TypeError, ValueError), match=message):
        patch(model, recipe, calibration=ids)
    assert not packed_layers(model)


@pytest.mark.parametrize("ids", [None, IDS], ids=["its own text", "given text"])
def test_a_model_that_needs_more_than_text_is_refused(ids):
    model = small("gpt2")
    model.transformer.register_forward_pre_hook(lambda _, args, kwargs: kwargs["pixel_values"], with_kwargs=True)
    with pytest.raises(ValueError, match=r"gptq cannot calibrate GPT2LMHeadModel: .* text alone .*pixel_values"):
        patch(model, GPTQ, calibration=ids)
    assert not packed_layers(model)


def test_more_text_than_fits_in_memory_is_refused_before_it_is_written():
    model, most = small(num_hidden_layers=1, intermediate_size=2**17), 2**24  # 4 TiB in bfloat16
    with pytest.raises(ValueError, match=rf"calibration_tokens must be few enough for .* GiB of cpu, got {most}, "):
        patch(model, dataclasses.replace(GPTQ, calibration_tokens=most))
    assert not packed_layers(model)


def test_only_the_tokens_that_are_given_must_fit_in_memory(monkeypatch):
    monkeypatch.setattr(forward, "_memory_of", lambda device: 2**24)
    patch(model := small(num_hidden_layers=1), dataclasses.replace(GPTQ, calibration_tokens=2**24), calibration=IDS)
    assert packed_layers(model)
