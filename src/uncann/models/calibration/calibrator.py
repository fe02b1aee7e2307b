"""`Calibrator`: what `patch`, `eval` and `quantize` calibrate through."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.models.calibration.forward import ForwardPass, check_fits
from uncann.models.calibration.samples import Progress, from_text, silently, written_by
from uncann.models.calibration.smoothing import Smoothing, choose_smoothing, is_smoothed
from uncann.models.calibration.twin import make_twin, on_text_alone, run_probe
from uncann.models.ranks import ALONE, Ranks
from uncann.models.recipe import Recipe
from uncann.mx.tensor import MXTensor


def fallback_warnings(fallbacks: Mapping[str, str]) -> list[str]:
    """One line for each reason."""
    layers: dict[str, list[str]] = {}
    for layer, reason in fallbacks.items():
        layers.setdefault(reason, []).append(layer)
    return [
        f"rounded to nearest, as {reason}: {', '.join(names[:3])}" + f" and {len(names) - 3} more" * (len(names) > 3)
        for reason, names in layers.items()
    ]


class Calibrated(NamedTuple):
    weights: dict[str, MXTensor]
    """By the layers' names. They are right only once the model's norms have the smoothing."""
    smoothing: Smoothing
    warnings: list[str]


class Calibrator:
    """It serves one model, whose recipes share one text: `samples`, or else what the model writes for the first."""

    def __init__(self, samples: Tensor | None = None, ranks: Ranks = ALONE, progress: Progress = silently) -> None:
        self.samples, self.ranks, self.progress = samples, ranks, progress

    def read(self, model: Any, tokenizer: Any, text: str, recipe: Recipe) -> list[str]:
        """Take the samples from a user's text. Returns warnings."""
        self.samples = from_text(model, tokenizer, text, recipe)
        if (count := self.samples.numel()) + len(self.samples) > recipe.calibration_tokens:  # samples are cut evenly
            return []
        return [f"--calibration gives only {count} tokens, where {recipe.calibration_tokens} would be used"]

    def quantise(self, model: Any, layers: Mapping[str, Any], recipe: Recipe) -> Calibrated:
        """Calibrate these linear layers of the model, which is not changed."""
        smoothing = Smoothing({}, {})
        if not layers:
            return Calibrated({}, smoothing, [])
        for name, layer in layers.items():
            if not all(bound.isfinite() for bound in layer.weight.aminmax()):
                raise ValueError(f"cannot calibrate the model: {name}.weight holds a NaN or an Inf")
        twin, parts = make_twin(model, layers)
        names = [part for names in parts.values() for part in names]
        check_fits(twin, names, recipe.calibration_tokens if self.samples is None else self.samples.numel(), self.ranks)
        with torch.autocast(twin.device.type, enabled=False), torch.inference_mode(False), torch.no_grad():
            with on_text_alone(f"the method gptq cannot calibrate {type(model).__name__}"):
                run_probe(twin)
            if self.samples is None:
                self.samples = written_by(twin, recipe, self.ranks, self.progress)
            if is_smoothed(recipe):
                whole = [name for name in layers if parts[name] == [name]]
                choose = partial(choose_smoothing, twin, whole, self.samples)
                smoothing = self.ranks.gather(lambda: choose() if self.ranks.leads else smoothing)[0]
                smoothing.apply_to_norms(twin)
            forward = ForwardPass(twin, names, recipe, self.ranks, smoothing)
            forward.run(self.samples, self.progress)
        weights = {name: MXTensor.cat([forward.weights.pop(part) for part in parts[name]]) for name in layers}
        return Calibrated(weights, smoothing, fallback_warnings(forward.fallbacks))
