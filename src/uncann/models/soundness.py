"""What would make a model's scores mislead, and can be seen before it runs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.models.calibration.smoothing import Smoothing, recover_smoothing
from uncann.models.calibration.twin import on_text_alone
from uncann.models.loading import Checkpoint
from uncann.models.matrices import twin, unfold
from uncann.models.modules import MXLinear
from uncann.models.patching import ARCHITECTURES
from uncann.models.recipe import quantize_weight, rotated
from uncann.models.shards import FLOAT_DTYPES, Shards
from uncann.mx.formats import NAN_SCALE
from uncann.mx.tensor import wrap

_E4M3_NAN = 0x7F  # with either sign. The format has no Inf, and FP4 has neither
_BEHAVIOUR = ["rope_parameters", "rms_norm_eps", "hidden_act", "sliding_window", "num_experts_per_tok"]
_BEHAVIOUR += ["norm_topk_prob"]
_SAMPLE_ROWS, _PROBE = 32, 8
_CHUNK = 1 << 22  # values compared at a time, so that the temporaries are small


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.detach().aminmax())


def _check_stored(shards: Shards, parameter: str, dtype: torch.dtype) -> None:
    """Reads the files again, to tell a value that they hold from one that was too large for `dtype`."""
    for file in shards.files:
        for name, tensor in shards.read(file):
            if shards.entries[name].dtype in FLOAT_DTYPES and not _is_finite(tensor):
                raise ValueError(f"cannot evaluate {shards.folder / file}: {name} holds a NaN or an Inf")
    too_small = str(dtype).removeprefix("torch.")
    raise ValueError(f"cannot evaluate {shards.folder}: {parameter} holds a value too large for --dtype {too_small}")


def check_finite(checkpoint: Checkpoint) -> None:
    """Every weight, whether or not the text reaches it."""
    model, _, shards = checkpoint
    for name, parameter in model.named_parameters():
        if not _is_finite(parameter):
            _check_stored(shards, name, parameter.dtype)
    for name, layer in model.named_modules():
        if isinstance(layer, MXLinear):
            if (layer.scales.view(torch.uint8) == NAN_SCALE).any():
                raise ValueError(f"cannot evaluate {shards.folder}: {name}.weight_scale holds a NaN")
            if layer.fmt == "e4m3" and (layer.codes & _E4M3_NAN).max() == _E4M3_NAN:
                raise ValueError(f"cannot evaluate {shards.folder}: {name}.weight holds a NaN")


def check_tokens(checkpoint: Checkpoint, windows: list[Tensor]) -> None:
    """A run of unknown tokens is easy to predict, and says nothing of the text."""
    model, tokenizer, shards = checkpoint
    if not (size := getattr(model.config.get_text_config(), "vocab_size", None)):
        raise ValueError(f"cannot evaluate {shards.folder}: it does not predict from text alone, and has no vocab_size")
    if (largest := max(int(window.max()) for window in windows)) >= size:
        raise ValueError(f"the model has {size} tokens, but its tokenizer gave the id {largest}")
    targets = torch.cat([window[1:] for window in windows]).tolist()
    if 2 * (unknown := targets.count(tokenizer.unk_token_id)) > len(targets):
        raise ValueError(
            f"the tokenizer of {shards.folder} must know most of the text, but {unknown} of its {len(targets)} tokens "
            f"are {tokenizer.unk_token}"
        )


@torch.no_grad()
def check_predicts(checkpoint: Checkpoint, window: Tensor) -> None:
    """A perplexity needs logits for each token from the text alone, which do not depend on the tokens that follow."""
    model, _, shards = checkpoint
    if model.config.model_type in ARCHITECTURES:
        return
    model, ids = twin(model), window[None, :_PROBE].to(model.device)
    other = torch.cat([ids[:, :-1], (ids[:, -1:] - 1).abs()], 1)
    with on_text_alone(f"cannot evaluate {shards.folder}"):
        first, second = (model(tokens, use_cache=False).logits.float() for tokens in (ids, other))
    if first.shape[:-1] != ids.shape:
        raise ValueError(f"cannot evaluate {shards.folder}: it does not predict each token from text alone")
    earlier, last = ((first - second)[:, part].abs().max() for part in (slice(-1), -1))
    rounding = 64 * torch.finfo(model.dtype).eps * first.abs().max()  # experts see other batches, and sum otherwise
    if earlier > rounding and earlier > 1e-3 * last:
        raise ValueError(
            f"cannot evaluate {shards.folder}: it is not causal, as a token changes the logits of those before it"
        )


def head_warnings(checkpoint: Checkpoint) -> Iterator[str]:
    """Warn of a stored head that the configuration calls tied.

    Like transformers, we run the stored head. A reader that goes by the configuration runs another model.
    """
    model, _, shards = checkpoint
    head = model.get_output_embeddings()
    embeddings: Any = model.get_input_embeddings() if head else None
    is_plain = isinstance(head, torch.nn.Linear) and isinstance(embeddings, torch.nn.Embedding)
    tied = getattr(model.config, "tie_word_embeddings", False) and is_plain
    if tied and not torch.equal(head.weight, embeddings.weight):
        yield (
            f"{shards.folder} has tie_word_embeddings, but its lm_head.weight differs from its embeddings: these "
            "figures are for the stored head, so set tie_word_embeddings to false for every reader to use it"
        )


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two tensors agree to bfloat16's precision and float16's smallest step, as either may have 16 bits."""
    pairs = zip(ours.flatten().split(_CHUNK), theirs.flatten().split(_CHUNK), strict=True)
    return all(torch.allclose(a, b, rtol=2**-7, atol=2**-24) for a, b in pairs)


def _is_quantised_from(layer: MXLinear, weight: Tensor) -> bool:
    """Whether its first rows are about as near to `weight` as quantising leaves them. Other methods differ a little.

    Calibration moves some further, to make up for the others. They are still nearer than zeros would be.
    """
    rows = weight.detach()[:_SAMPLE_ROWS].float()
    stored = wrap(layer.codes[: len(rows)], layer.scales[: len(rows)], layer.fmt, -1).dequantize()
    exact = rotated(rows) if layer.recipe.rotate else rows
    plainly = (quantize_weight(rows, layer.recipe).dequantize() - exact).norm()
    return bool((stored - exact).norm() <= (exact.norm() if layer.recipe.method == "gptq" else 2 * plainly))


def baseline_warnings(model: Any, baseline: Any, *, same_order: bool) -> Iterator[str]:
    """Warn of a baseline that is another model. It is not refused, as a user may want a fine-tuning measured too."""
    differences = [name for name in _BEHAVIOUR if getattr(model.config, name, 0) != getattr(baseline.config, name, 0)]
    theirs = dict(unfold(twin(baseline)).named_parameters(remove_duplicate=False)) if same_order else {}
    smoothing = recover_smoothing(model, baseline) if same_order else Smoothing({}, {})
    theirs |= smoothing.parameters(baseline)
    differences += [
        name for name, ours in unfold(twin(model)).named_parameters() if not _is_close(ours, theirs.get(name, ours))
    ]
    for name, layer in model.named_modules():
        is_compared = isinstance(layer, MXLinear) and f"{name}.weight" in theirs
        if is_compared and not _is_quantised_from(layer, smoothing.weight(name, theirs[f"{name}.weight"])):
            differences.append(f"{name}.weight")
    if differences:
        yield f"--baseline has another {differences[0]}, so the figures show more than what quantising costs"
