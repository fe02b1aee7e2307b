import copy

import pytest
import torch

from tests.models.tiny import byte_tokenizer, tiny_model
from uncann.models import Recipe, patch
from uncann.models.evaluation import compare, variants
from uncann.models.text import read_text, token_windows


@torch.no_grad()
def test_scores_agree_with_independent_formulas():
    model, window, recipe = tiny_model(), torch.randint(260, (100,)), Recipe("e2m1", "e4m3", skip=("mlp",))
    scores = compare(model, variants(model, {"fp4": recipe}), [window], stored_bits=16)
    exact, quantised = (m(window[None], labels=window[None]) for m in (model, patch(copy.deepcopy(model), recipe)))
    p, q = (torch.distributions.Categorical(logits=output.logits[0, :-1]) for output in (exact, quantised))

    assert scores["baseline"].perplexity == pytest.approx(exact.loss.exp().item(), rel=1e-5)
    assert (scores["baseline"].kl_divergence, scores["baseline"].top1_agreement) == (0, 1)
    assert scores["fp4"].perplexity == pytest.approx(quantised.loss.exp().item(), rel=1e-4)
    assert scores["fp4"].kl_divergence == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-3)
    assert scores["fp4"].top1_agreement == pytest.approx((p.mode == q.mode).float().mean().item())
    attention, mlp = 64 * (64 + 32 + 32 + 64), 3 * 64 * 80
    assert scores["fp4"].bits_per_weight == pytest.approx((4.25 * attention + 16 * mlp) / (attention + mlp))


@torch.no_grad()
def test_the_layer_that_loses_most_comes_first():
    model = tiny_model()
    # A huge weight on an input that is always zero takes its block's scale, and the others round to nothing.
    model.model.layers[1].post_attention_layernorm.weight[::32] = 0
    model.model.layers[1].mlp.up_proj.weight[:, ::32] = 100
    others = variants(model, {"q": Recipe("e2m1")})
    errors = compare(model, others, [torch.arange(50)], stored_bits=32, by_layer=True)["q"].layer_errors
    assert len(errors) == 21 and next(iter(errors.items())) == ("model.layers.1.mlp.up_proj", pytest.approx(1))


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize("limit", [None, 9])
def test_windows_predict_each_token_once(adds_start, limit):
    tokenizer, text = byte_tokenizer(adds_start=adds_start), "A <s> in the text stays text."
    windows = token_windows(tokenizer, text, 8, limit)
    predicted = torch.cat([window[1:] for window in windows]).tolist()
    assert "".join(tokenizer.convert_ids_to_tokens(predicted)) == text.replace(" ", "Ġ")[not adds_start :][:limit]
    assert all(len(window) <= 8 and (window[0] == 0) == adds_start and 0 not in window[1:] for window in windows)


def test_how_a_text_was_saved_does_not_count(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffcafe\u0301\r\nau lait\r\n\r\n".encode())
    assert read_text(tmp_path / "text") == "café\nau lait"
