"""`--method gptq` in `eval` and `quantize`, and `eval --plot`."""

import json

import pytest
import torch
import transformers

from tests.cli.test_quantize import torchrun
from tests.models.quantised import MOE, same_bits
from tests.models.test_calibration import packed_layers, small, values_of
from tests.models.tiny import byte_tokenizer
from uncann.models import load
from uncann.models.evaluation import Score
from uncann.models.text import read_text
from uncann.mx.tensor import wrap

GPTQ = ["--fmt", "e2m1", "--method", "gptq", "--calibration-tokens", 256]
SHORT = ["--max-tokens", 60, "--dtype", "bfloat16", "--json"]
slow = [pytest.mark.slow, pytest.mark.ci]


def save(folder, model_type="llama", **settings):
    small(model_type, **{"num_hidden_layers": 1} | settings).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save(tmp_path_factory.mktemp("calibration") / "plain")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(read_text(None)[-200:])
    return tmp_path / "text"


@pytest.mark.parametrize(
    ("model_type", "settings", "flags"),
    [
        ("llama", {}, ["--rotate", "--seed", 3]),
        pytest.param("mixtral", {"num_local_experts": 3}, [], marks=slow),
        pytest.param("gpt2", {}, ["--activations", "none"], marks=slow),
    ],
)
def test_the_checkpoint_scores_as_its_recipe_did(run, tmp_path, model_type, settings, flags):
    plain = save(tmp_path / "plain", model_type, **settings)
    expected = json.loads(run("eval", plain, *GPTQ, *flags, *SHORT)[1])
    status, _, errors = run("quantize", plain, tmp_path / "out", *GPTQ, *flags)
    assert status == 0 and "Writing text" in errors and "Calibrating 1/1" in errors and "nearest" not in errors
    _, output, errors = run("eval", tmp_path / "out", "--baseline", plain, *SHORT)
    assert json.loads(output) == expected and "warning" not in errors


@torch.compiler.set_stance("force_eager")  # compressed-tensors would compile its FP4 packing
def test_transformers_decodes_the_same_weights(run, plain, text, tmp_path):
    done = json.loads(run("quantize", plain, out := tmp_path / "out", *GPTQ, "--calibration", text, "--json")[1])
    assert "--calibration gives only 196 tokens, where 256 would be used" in done["warnings"]
    theirs, ours = transformers.AutoModelForCausalLM.from_pretrained(out), packed_layers(load(out)[0])
    theirs(torch.tensor([[1]]))  # it decodes at the first call
    assert len(ours) == 7
    for name, layer in ours.items():
        assert same_bits(values_of(wrap(layer.codes, layer.scales, "e2m1")), theirs.get_submodule(name).weight.float())


@pytest.mark.parametrize("command", ["eval", "quantize"])
@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", GPTQ, "must hold some text, but is blank"),
        ("Too short", GPTQ, "--calibration must have at least 128 tokens, got 9"),
        ("Text", [], "--calibration needs --method gptq"),
        ("Text", [*GPTQ, "--seed", 1], "--seed is for text that the model writes"),
    ],
)
def test_bad_calibration(run, plain, tmp_path, command, content, flags, message):
    (tmp_path / "text").write_text(content)
    out = [tmp_path / "out"] * (command == "quantize")
    status, output, errors = run(command, plain, *out, *flags, "--calibration", tmp_path / "text")
    assert (status, output, errors.count("\n")) == (2, "", 1) and message in errors, errors
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


def test_it_is_never_calibrated_on_the_scored_text(refusal, plain, text):
    assert "must not hold the text that is scored" in refusal("eval", plain, *GPTQ, "--calibration", text)


def test_the_chart_has_each_format_and_each_kind_of_layer(run, refusal, plain, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    assert "--plot must name an image file" in refusal("eval", plain, "--plot", tmp_path / "chart.txt")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        scores = json.loads(run("eval", plain, "--fmt", "e2m1", *SHORT, "--plot", tmp_path / "chart.svg")[1])
    drawn = (tmp_path / "chart.svg").read_text()
    assert f"e2m1 weights, e2m1 activations: {scores['e2m1']['kl_divergence']:.4f}" in drawn
    assert "mlp.down_proj" in drawn and "self_attn.q_proj" in drawn


def test_the_layers_shares_add_up_with_experts_as_their_mean():
    pytest.importorskip("matplotlib")
    from uncann.models.chart import shares

    errors = {"h.0.attn.q": 2.0, "h.1.attn.q": 1.0, "h.1.mlp.experts.0.up": 1.0, "h.1.mlp.experts.10.up": 3.0}
    assert shares(errors) == {"attn.q": {0: 0.4, 1: 0.1}, "mlp.experts.up": {1: 0.5}}


def test_each_kind_of_layer_has_a_colour_of_its_own():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    from uncann.models.chart import _draw_layers

    errors = {f"h.0.kind{index}": 1.0 for index in range(25)}
    _draw_layers(axes := figure.add_subplot(), "label", Score(1, 0, 1, 4.25, 1, errors))
    assert len({bar.get_facecolor() for bar in axes.patches}) == 25


@pytest.mark.slow
def test_two_ranks_calibrate_as_one_does(run, tmp_path):
    """Each rank has one sample, of one token repeated, so their tokens reach different experts."""
    plain = save(tmp_path / "plain", "qwen3_moe", max_position_embeddings=64, **MOE | {"num_experts": 8})
    (tmp_path / "text").write_text("a" * 64 + "b" * 64)
    flags = [*GPTQ, "--calibration", tmp_path / "text", "--json"]
    alone = json.loads(run("quantize", plain, tmp_path / "one", *flags)[1])
    done = torchrun("quantize", plain, tmp_path / "two", *flags)
    assert done.returncode == 0 and done.stderr.count("Calibrating") == 1, done.stderr
    assert json.loads(done.stdout)["warnings"] == alone["warnings"] and "no token reached" in str(alone["warnings"])
    models = [load(folder)[0] for folder in (plain, tmp_path / "one", tmp_path / "two")]
    ids = byte_tokenizer()(["a" * 8, "b" * 8], return_tensors="pt").input_ids
    exact, one, two = (model(ids).logits.detach().float() for model in models)
    assert (two - exact).norm() < 1.5 * (one - exact).norm()  # sums in another order give other codes, as good
