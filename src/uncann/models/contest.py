"""What `uncann eval` compares: a model with its recipes, or an MX checkpoint with its baseline."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.models import architecture, matrices, soundness
from uncann.models.calibration.calibrator import Calibrator
from uncann.models.calibration.samples import check_unseen
from uncann.models.evaluation import variants
from uncann.models.loading import Checkpoint, describe, load_pretrained
from uncann.models.modules import MXLinear
from uncann.models.patching import apply_recipe
from uncann.models.recipe import Recipe
from uncann.models.text import token_windows

_SIZES = ["model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
_SIZES += ["num_attention_heads", "num_key_value_heads", "head_dim"]
_SIZES += ["num_experts", "moe_intermediate_size", "mlp_only_layers", "decoder_sparse_step"]


class Setting(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    text: str
    context: int
    max_tokens: int | None
    calibration: str | None = None
    """The text to calibrate on, if the model is not to write its own."""


class Contest(NamedTuple):
    baseline: Any | None
    models: dict[str, Any]
    recipes: dict[str, Recipe]
    """A checkpoint whose layers differ in their formats has none."""
    stored_bits: dict[str, float]
    """The bits of a weight in the unquantised layers, for "baseline" and for each model."""
    context: int
    windows: list[Tensor]
    warnings: list[str]
    """What the reader of the scores must be told."""


def _load(name: str, setting: Setting) -> Checkpoint:
    soundness.check_finite(checkpoint := load_pretrained(name, setting.dtype, setting.device, whole=True))
    return checkpoint


def _stored_bits(checkpoint: Checkpoint) -> float:
    """The bits of a weight as it is stored.

    Where no layer is named as Llama's are, the largest tensor stands for them.
    """
    return checkpoint.shards.stored_bits or 8 * checkpoint.shards.float_dtype.itemsize


def _cut(checkpoint: Checkpoint, setting: Setting) -> tuple[int, list[Tensor]]:
    context = min(setting.context, architecture.context_limit(checkpoint.model.config) or setting.context)
    windows = token_windows(checkpoint.tokenizer, setting.text, context, setting.max_tokens)
    soundness.check_tokens(checkpoint, windows)
    soundness.check_predicts(checkpoint, windows[0])
    return context, windows


def of_recipes(
    name: str, recipes: Mapping[str, Recipe], setting: Setting, calibrator: Calibrator | None = None
) -> Contest:
    """Compare a model with itself under each recipe.

    All the calibrator's ranks must call it. The recipes may differ only in their formats.
    """
    shared = calibrator or Calibrator()

    def prepare() -> tuple[Checkpoint, int, list[Tensor], list[str]]:
        plain = _load(name, setting)
        (context, windows), warnings = _cut(plain, setting), [*soundness.head_warnings(plain)]
        warnings += matrices.survey(plain.model).warnings()
        if setting.calibration is not None:
            warnings += shared.read(plain.model, plain.tokenizer, setting.calibration, next(iter(recipes.values())))
        if shared.samples is not None:
            check_unseen(shared.samples, windows)
        return plain, context, windows, warnings

    plain, context, windows, warnings = shared.ranks.each(prepare)
    models = variants(plain.model, recipes, lambda model, recipe: warnings.extend(apply_recipe(model, recipe, shared)))
    for key, model in models.items():
        if not any(isinstance(module, MXLinear) for module in model.modules()):
            cause = "--skip leaves them all alone" if recipes[key].skip else "its decoder has none"
            raise ValueError(f"{name} has no layer to quantise, as {cause}")
    bits = dict.fromkeys(["baseline", *models], _stored_bits(plain))
    return Contest(plain.model, models, dict(recipes), bits, context, windows, list(dict.fromkeys(warnings)))


def _size(config: Any, name: str) -> Any:
    return getattr(config if name == "model_type" else config.get_text_config(), name, None)


def _check_baseline(name: str, baseline: str, *, by_layer: str | None) -> None:
    (config, manifest, _), (other, other_manifest, layout) = describe(name), describe(baseline)
    if layout:
        raise ValueError(f"--baseline must not be quantised, but the {layout.file} of {baseline} says that it is")
    for size in _SIZES:
        if (expected := _size(config, size)) != (found := _size(other, size)):
            raise ValueError(f"--baseline must be the same model, with {size} {expected}, but {baseline} has {found}")
    if by_layer and manifest != other_manifest:
        raise ValueError(
            f"{by_layer} needs a --baseline that is obfuscated as the model is, so that their channels match"
        )


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    layers = matrices.survey(model).layers.items()
    return {name: tuple(layer.weight.shape)[:: -1 if matrices.is_transposed(layer) else 1] for name, layer in layers}


def of_checkpoint(name: str, baseline: str | None, setting: Setting, *, by_layer: str | None) -> Contest:
    """Score an MX checkpoint, beside its baseline if it has one.

    `by_layer` is the flag that asks for each layer's error, if one does.
    """
    if baseline is not None:
        _check_baseline(name, baseline, by_layer=by_layer)
    elif by_layer:
        raise ValueError(f"{by_layer} needs --baseline, to compare each layer's output with")
    packed = _load(name, setting)
    found = {module.recipe for module in packed.model.modules() if isinstance(module, MXLinear)}
    key = "+".join(sorted({recipe.weights for recipe in found}))
    context, windows = _cut(packed, setting)
    recipes = {key: found.pop()} if len(found) == 1 else {}
    bits, warnings = {key: _stored_bits(packed)}, [*soundness.head_warnings(packed)]
    if baseline is None:
        return Contest(None, {key: packed.model}, recipes, bits, context, windows, warnings)
    plain = _load(baseline, setting)
    if plain.tokenizer.get_vocab() != packed.tokenizer.get_vocab():
        raise ValueError(f"--baseline must number its tokens as {name} does, but has another tokenizer or data key")
    if (shapes := _shapes(packed.model)) != _shapes(plain.model):
        layer = min(shapes.items() ^ _shapes(plain.model).items())[0]
        raise ValueError(f"--baseline must be the same model, but {baseline} differs from {name} in {layer}")
    same_order = describe(name).manifest == describe(baseline).manifest
    warnings += [
        *soundness.head_warnings(plain),
        *soundness.baseline_warnings(packed.model, plain.model, same_order=same_order),
    ]
    bits["baseline"] = _stored_bits(plain)
    return Contest(plain.model, {key: packed.model}, recipes, bits, context, windows, warnings)
