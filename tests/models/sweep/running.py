"""Runs a tiny model through `load`, `patch` and `eval`, against transformers' own model with rounded weights."""

import copy
import warnings
from typing import NamedTuple

import pytest
import torch

import uncann
from tests.models.sweep import tiny
from tests.models.tiny import byte_tokenizer
from uncann.models import Recipe, contest, evaluation, load, matrices, patch
from uncann.models.modules import MXLinear
from uncann.models.quantizing import quantize

FP4, BOTH = Recipe("e2m1"), Recipe("e2m1", "e2m1")


class Run(NamedTuple):
    share: float
    """Of the decoder's matrices' weights, how much `patch` packed."""
    left: tuple[str, ...]
    """Why linear layers that a user would expect to be packed are not."""
    unscored: str
    """What `eval` says of a model that it refuses."""


def _rounded(name, owner, weight):
    """In blocks along the axis that the input meets. It shares nothing with uncann's account of the orders."""
    kind = type(owner).__name__
    if kind == "DbrxExpertGLU" and name.endswith("w2"):
        return uncann.mx_quantize(weight, "e2m1", axis=0).dequantize()
    transposed = kind in ("Conv1D", "Llama4TextExperts") or getattr(owner, "is_transposed", False)
    return uncann.mx_quantize(weight, "e2m1", axis=-2 if transposed else -1).dequantize()


def with_rounded_weights(plain, patched):
    """The plain model, in which each matrix that the patched one no longer holds has its dequantised values."""
    model, kept = copy.deepcopy(plain), dict(patched.named_parameters(remove_duplicate=False))
    for name, weight in model.named_parameters():
        if name not in kept and not name.endswith("bias"):
            weight.data = _rounded(name, model.get_submodule(name.rpartition(".")[0]), weight.data)
    return model


def patched(model, recipe):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return patch(copy.deepcopy(model), recipe)


def _distance(ours, theirs):
    return float((ours - theirs).nan_to_num(0).norm() / theirs.nan_to_num(0, 0, 0).norm())


@torch.no_grad()
def _steps(model):
    """The logits of three greedy tokens, through the cache."""
    ids, options = torch.arange(3, 11)[None], {"return_dict_in_generate": True, "output_logits": True}
    model = getattr(model, "thinker", model)
    return torch.stack(model.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False, **options).logits)


def _check_patch(plain, ours):
    theirs = with_rounded_weights(plain, ours)
    if (expected := tiny.logits(theirs)) is None:
        return
    # The same float32 products, summed in another order. A matrix that is missed or misread costs over 1e-3.
    assert (error := _distance(tiny.logits(ours), expected)) < 1e-4, f"the logits differ by {error:.3g}"
    try:
        expected = _steps(theirs)
    except Exception:  # the tiny model does not generate from text alone, even in transformers
        return
    assert (error := _distance(_steps(ours), expected)) < 1e-4, f"the generated logits differ by {error:.3g}"


def _check_checkpoint(folder, plain, recipe, layout):
    done = quantize(folder, out := folder.with_name(f"run-{layout}"), recipe, layout=layout, split_experts=True)
    assert not any("stacked" in why for why in done.unquantised), done.unquantised
    loaded, expected = load(out, dtype=plain.dtype)[0], patched(plain, done.recipe)
    ours, theirs = loaded.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())[:3]
    for name, tensor in theirs.items():
        torch.testing.assert_close(ours[name], tensor, rtol=0, atol=0, equal_nan=True, msg=name)
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(expected), rtol=0, atol=0)


def _why_unscored(folder):
    setting = contest.Setting(torch.float32, torch.device("cpu"), "The cat sat on the mat.", 16, None)
    try:
        entered = contest.of_recipes(str(folder), {"e2m1": BOTH}, setting)
    except ValueError as error:
        if why := next((why for why in ("from text alone", "not causal") if why in str(error)), None):
            return why
        raise
    scores = evaluation.compare(
        entered.baseline, entered.models, entered.windows, stored_bits=entered.stored_bits, by_layer=True
    )
    assert scores["e2m1"].kl_divergence > 0 and 4.25 <= scores["e2m1"].bits_per_weight < 5, scores["e2m1"]
    assert max(scores["e2m1"].layer_errors.values()) < 0.9  # unrelated outputs would be 1.41 apart
    return ""


def run(model_type, root, layouts=("compressed-tensors",), dtype=torch.float32):
    """Its folders are made in `root`. Whatever goes wrong is a failed assertion."""
    tiny.tiny_decoder(model_type).save_pretrained(folder := root / model_type)
    byte_tokenizer().save_pretrained(folder)
    plain = load(folder, dtype=dtype)[0]
    if not matrices.survey(plain).layers:
        with pytest.raises(ValueError, match="must have linear layers"):
            patch(plain, FP4)
        return Run(0.0, (matrices.TIED,), "")
    ours = patched(plain, FP4)
    if dtype == torch.float32:
        _check_patch(plain, ours)
    for layout in layouts:
        _check_checkpoint(folder, plain, BOTH, layout)
    left, decoder = matrices.survey(plain).left, matrices.decoder_prefixes(plain)
    inside = {name for name, why in left.items() if why not in (matrices.HEAD, matrices.OUTSIDE, "embeddings")}
    kept = (
        weight
        for name, weight in ours.named_parameters()
        if name.removesuffix(".weight") in inside and name.startswith(decoder)
    )
    floats = sum(weight.numel() for weight in kept)
    packed = sum(part.in_features * part.out_features for part in ours.modules() if isinstance(part, MXLinear))
    reasons = tuple(why for why in (matrices.READ, matrices.TIED, matrices.NOT_PLAIN) if why in left.values())
    return Run(packed / (packed + floats), reasons, _why_unscored(folder))
