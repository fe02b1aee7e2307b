"""`vllm.LLM` gives the reference's greedy tokens, but for near ties."""

import pytest

pytestmark = pytest.mark.projects

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR_TIE = 0.06
"""In standard deviations of the logits. The largest are 4 to 8 of those, where bfloat16 steps by 0.03 or less."""


def assert_greedy(gaps, near_tie=NEAR_TIE):
    assert len(gaps) == 36 and max(gaps) <= near_tie, gaps


@pytest.mark.parametrize(("chip", "eager"), [("Ascend950", False), ("Ascend910B", True)])
def test_a_real_model_under_strict(shell, chip, eager):
    assert_greedy(shell.gaps(SMOLLM2, shell.generate(SMOLLM2, "--strict", "--chip", chip, enforce_eager=eager)))


@pytest.mark.parametrize("chip", ["Ascend950", "Ascend910B"])
@pytest.mark.parametrize("model", ["qwen3-moe", "deepseek-v3"])
def test_experts_and_latent_attention(shell, tiny, model, chip):
    assert_greedy(shell.gaps(tiny / model, shell.generate(tiny / model, "--chip", chip)))


@pytest.mark.parametrize(("model", "chip"), [("qwen3-moe", "Ascend910B"), ("deepseek-v3", "Ascend950")])
def test_two_devices_share_the_experts(shell, tiny, model, chip):
    engine = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    assert_greedy(shell.gaps(tiny / model, shell.generate(tiny / model, "--chip", chip, "--devices", 2, **engine)))


RECIPES = {
    "W8A8": "--fmt e4m3",
    "W4A8": "--fmt e2m1 --activations e4m3",
    "W4A4": "--fmt e2m1 --activation-rounding round",
}


LAYOUTS = {"compressed-tensors": ["W8A8", "W4A4"], "modelslim": RECIPES}


@pytest.mark.parametrize(("layout", "recipe"), [(layout, recipe) for layout in LAYOUTS for recipe in LAYOUTS[layout]])
def test_our_exports_agree_with_our_loader(shell, tiny, layout, recipe):
    """A difference in the last bit of an activation may move its code by a step, of 6% in FP8 and up to 50% in FP4."""
    export = tiny / f"{layout}-{recipe}"
    shell.python("-m", "uncann", "quantize", tiny / "qwen3-moe", export, "--layout", layout, *RECIPES[recipe].split())
    gaps = shell.gaps(export, shell.generate(export, enforce_eager=recipe != "W8A8"))
    assert_greedy(gaps, 0.6 if recipe == "W4A4" else 0.15)
