"""Every export loads whole in transformers, or the command says why not, as docs/architectures.md has it."""

import json
from pathlib import Path

import pytest
import torch

from tests.models.sweep.outcome import outcomes
from tests.models.sweep.page import SWEPT
from uncann.models import Recipe

PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"
FP4, FP8 = Recipe("e2m1"), Recipe("e4m3")
SAMPLE = {
    "gpt_neox": "its head is renamed",
    "gemma3": "its tower is renamed",
    "falcon": "its initialiser reads the weights of a subclass of Linear",
    "mamba": "its initialiser reads the weights of a block",
    "phimoe": "its experts are merged, and its router is a Linear",
    "llama4": "its experts are stored transposed, and taken apart",
    "olmo_hybrid": "its convolutions are merged",
    "zamba": "its layers are tied",
    "mamba2": "its configuration holds an infinity",
    "qwen3_5": "two classes load it, under different names",
    "t5": "it is an encoder-decoder",
}


def published(model_type, fmt):
    exports = PAGE.read_text(encoding="utf-8").partition("## Exports in transformers")[2]
    rows = [row for row in exports.splitlines() if f"`{model_type}`" in row and row[0] == "|"]
    if any(not row.startswith(("| e2m1", "| e4m3")) for row in rows):
        return "refused"
    return "warned" if any(row.startswith(f"| {fmt}") for row in rows) else "loads"


def case(model_type, recipe):
    marks = [pytest.mark.slow, *[pytest.mark.ci] * (recipe is FP4 or model_type in SAMPLE)]
    return pytest.param(model_type, recipe, id=f"{model_type}-{recipe.weights}", marks=marks)


@pytest.mark.parametrize(("model_type", "recipe"), [case(name, recipe) for name in SWEPT for recipe in (FP4, FP8)])
def test_an_export_loads_or_says_why_not(model_type, recipe, tmp_path):
    assert outcomes(model_type, tmp_path, [recipe])[0].verdict == published(model_type, recipe.weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.slow
@pytest.mark.ci
def test_a_model_that_is_not_bfloat16_runs_in_its_own_dtype(dtype, tmp_path):
    recipes = [FP4, FP8, Recipe("e4m3", "e4m3")]
    assert [found.verdict for found in outcomes("gpt_neox", tmp_path, recipes, dtype)] == ["loads"] * 3


def test_transformers_is_told_to_decode_early_only_where_it_must_be(tmp_path):
    for model_type, expected in (("llama", None), ("falcon", True)):
        outcomes(model_type, tmp_path / model_type, [FP4])
        config = json.loads((tmp_path / model_type / "out-e2m1-None" / "config.json").read_text())
        assert config["quantization_config"].get("dequantize") is expected


@pytest.mark.parametrize(
    ("skip", "why"),
    [("layers.0", "it loses the unquantised"), ("experts.1", "it merges"), ("experts.*.up_proj", "it merges")],
)
def test_skipped_experts_are_warned_of(skip, why, tmp_path):
    (found,) = outcomes("qwen3_moe", tmp_path, [Recipe("e2m1", skip=[skip])])
    assert found.verdict == "warned" and why in found.why
