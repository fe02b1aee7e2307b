"""`load`, `patch` and `eval` take every architecture, as docs/architectures.md has it."""

from pathlib import Path

import pytest
import torch

from tests.models.sweep.page import SWEPT
from tests.models.sweep.running import run
from tests.models.sweep.tiny import has_decoder

PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"
ALWAYS = {
    "gpt2": "its layers are transposed",
    "gpt_oss": "its experts are transposed and interleaved, with biases",
    "mixtral": "its experts are renamed and merged",
    "mamba": "it reads a layer's weight",
}
IN_CI = {
    "deepseek_v4": "it has hyper-connections and a grouped layer",
    "llama4": "each expert is given every token, beside a tower",
    "dbrx": "its experts are flattened",
    "jetmoe": "its attention has experts",
    "step3p7": "transformers joins its stacks of gates and ups",
    "inkling2_text": "transformers reorders the rows of its stacks",
    "ergo": "its experts have no gate, and share a norm",
    "longcat_flash": "some of its experts do nothing",
    "inkling_mm_model": "its shared experts are stacked, and transformers splits one of their stacks",
    "hrm_text": "transformers splits its layers",
    "minimax_m3_vl": "transformers merges its layers",
    "ernie4_5_vl_moe": "its experts go to two stacks",
    "gpt_neox": "its head is renamed",
    "rwkv": "it rescales its weights in place",
    "zamba": "its layers are tied",
    "bart": "it is half of an encoder-decoder",
    "blip": "it needs a picture",
    "paligemma": "it is not causal",
}


def case(model_type):
    marks = [] if model_type in ALWAYS else [pytest.mark.slow, *[pytest.mark.ci] * (model_type in IN_CI)]
    return pytest.param(model_type, marks=marks)


@pytest.mark.parametrize("model_type", [case(name) for name in SWEPT])
def test_a_model_runs_as_its_dequantised_weights_do(model_type, tmp_path):
    ours = PAGE.read_text(encoding="utf-8").partition("## Exports in transformers")[0]
    assert (f"`{model_type}`" in ours) == has_decoder(model_type)
    if has_decoder(model_type):
        found = run(model_type, tmp_path)
        rows = "".join(row.lower() for row in ours.splitlines() if row.startswith("|") and f"`{model_type}`" in row)
        assert all(why in rows for why in (*found.left, found.unscored))
        assert found.share > 0.75 or rows


@pytest.mark.parametrize("model_type", ["gpt2", "aria_text", "deepseek_v4"])
@pytest.mark.slow
@pytest.mark.ci
def test_in_bfloat16_and_the_other_layout_load_gives_what_patch_gives(model_type, tmp_path):
    assert run(model_type, tmp_path, ["modelslim"], torch.bfloat16).share > 0.75
