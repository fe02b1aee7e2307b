"""SmolLM2 and GPT-2, from the hub."""

import json

import pytest
import torch

from uncann.cli import main
from uncann.models import Recipe, patch
from uncann.models.loading import load_pretrained

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(model, tokenizer):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])


def test_without_a_recipe_the_answer_is_the_same():
    model, tokenizer, _ = load_pretrained(NAME, torch.float32, torch.device("cpu"))
    assert answer(model, tokenizer) == answer(patch(model), tokenizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_w8a8_still_knows_the_answer(dtype):
    model, tokenizer, _ = load_pretrained(NAME, dtype, torch.device("cpu"))
    assert "Paris" in answer(patch(model, Recipe("e4m3", "e4m3")), tokenizer)


def test_eval_ranks_the_formats(capsys):
    assert main(["eval", NAME, "--json"]) == 0
    baseline, fp8, fp4 = (
        json.loads(text)[key]["perplexity"]
        for text in [capsys.readouterr().out]
        for key in ("baseline", "e4m3", "e2m1")
    )
    assert baseline < fp8 < 1.1 * baseline < fp4 < 4 * baseline


def test_gpt2_scores_the_same_from_its_checkpoint(capsys, tmp_path):
    gpt2, out, short = "openai-community/gpt2", str(tmp_path / "out"), ["--max-tokens", "128", "--json"]
    recipe = ["--fmt", "e2m1", "--activations", "none"]
    assert main(["quantize", gpt2, out, *recipe]) == 0
    capsys.readouterr()
    scores = []
    for arguments in ([gpt2, *recipe], [out, "--baseline", gpt2]):
        assert main(["eval", *arguments, *short]) == 0
        scores.append(json.loads(capsys.readouterr().out)["e2m1"])
    assert scores[0] == scores[1] and scores[0]["kl_divergence"] > 0 and scores[0]["bits_per_weight"] == 4.25
