"""`uncann quantize --split-experts`, for experts that other tools take only in their stacks."""

import json

import pytest
import torch

from tests.models.obfuscated import tensors
from tests.models.quantised import same_bits
from tests.models.sweep.tiny import tiny_decoder
from tests.models.tiny import byte_tokenizer, tiny_model
from uncann.models import load

FP4, SHORT = ["--fmt", "e2m1"], ["--max-tokens", 40, "--json"]
GPTQ = ["--method", "gptq", "--calibration-tokens", 128]
APART = "transformers cannot load the output, as it looks for this model's experts only in their stacks"
slow = pytest.mark.slow


def save(folder, model_type):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 64}
    model = tiny_model(model_type, **sizes) if model_type == "gpt_oss" else tiny_decoder(model_type)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.2)
    model.bfloat16().save_pretrained(folder, max_shard_size="60KB")
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return save(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss")


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("gpt_oss", []),
        pytest.param("gpt_oss", [*GPTQ, "--rotate"], marks=[slow, pytest.mark.ci]),
        pytest.param("gpt_oss", ["--skip", "experts.1"], marks=slow),
        pytest.param("dbrx", GPTQ, marks=slow),
        pytest.param("jetmoe", GPTQ, marks=slow),
    ],
)
def test_the_checkpoint_scores_as_the_model_does(run, tmp_path, model_type, flags):
    plain, out = save(tmp_path / "plain", model_type), tmp_path / "out"
    done = json.loads(run("quantize", plain, out, *FP4, *flags, "--split-experts", "--json")[1])
    assert done["warnings"][0].startswith(APART)
    expected = json.loads(run("eval", plain, *FP4, *flags, *SHORT)[1])
    assert json.loads(run("eval", out, "--baseline", plain, *SHORT)[1]) == expected


def test_without_it_the_stacks_are_copied_and_recorded_as_skipped(run, gpt_oss, tmp_path):
    done = json.loads(run("quantize", gpt_oss, tmp_path / "out", *FP4, "--json")[1])
    stacks = done["unquantised"]["stacked experts, which need --split-experts"]
    assert stacks == [f"model.layers.0.mlp.experts.{name}" for name in ("down_proj", "gate_up_proj")]
    assert done["recipe"]["skip"] == ["model.layers.0.mlp.experts"] and "--split-experts" in done["warnings"][0]
    assert all(same_bits(tensors(tmp_path / "out")[name], tensors(gpt_oss)[name]) for name in stacks)


def test_experts_that_are_skipped_stay_stacked_for_every_reader(run, gpt_oss, tmp_path):
    done = json.loads(run("quantize", gpt_oss, tmp_path / "out", "--skip", "experts", "--split-experts", "--json")[1])
    assert done["warnings"] == [] and "model.layers.0.mlp.experts.down_proj" in tensors(tmp_path / "out")


def test_a_conversion_keeps_the_codes_and_the_warning(run, gpt_oss, tmp_path):
    slim, out = tmp_path / "slim", tmp_path / "out"
    assert "vllm-ascend may not load" in run("quantize", gpt_oss, slim, "--layout", "modelslim", "--split-experts")[2]
    assert APART in run("quantize", slim, out)[2]
    before, after = (load(folder)[0].state_dict() for folder in (slim, out))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
