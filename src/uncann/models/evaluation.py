"""What a recipe costs a model: perplexity, and distance from the unquantised model's predictions."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uncann.models import matrices
from uncann.models.calibration.smoothing import Smoothing, recover_smoothing
from uncann.models.modules import MXLinear
from uncann.models.patching import linear_layers, patch
from uncann.models.ranks import ALONE, Ranks
from uncann.models.recipe import Recipe

_ROWS = 64  # of logits at a time: a whole window's would take hundreds of megabytes for each temporary


@dataclass(frozen=True)
class Score:
    perplexity: float
    kl_divergence: float
    """KL(unquantised || this), in nats per token. Without a baseline, this and the next are NaN."""
    top1_agreement: float
    """The share of tokens at which both models' likeliest token is the same."""
    bits_per_weight: float
    """The mean over the decoder's linear layers, with their scales, and with skipped layers as they are stored."""
    tokens: int
    layer_errors: dict[str, float]
    """|quantised output - output| / |output| of each quantised layer on the unquantised model's inputs, worst first.

    An expert that no token reached is left out.
    """


class _Candidate:
    """A model, and its running totals against the baseline."""

    def __init__(self, key: str, model: Any) -> None:
        self.key, self.model = key, model
        self.totals = torch.zeros(4, dtype=torch.float64)  # tokens, negative log-likelihood, divergence, agreements
        self.squares: dict[str, Tensor] = {}  # of each layer's error and of its output, and its calls
        self.smoothing = Smoothing({}, {})

    def add_window(self, logits: Tensor, baseline: Tensor, targets: Tensor) -> None:
        self.totals[0] += len(targets)
        for ours, theirs, wanted in zip(logits.split(_ROWS), baseline.split(_ROWS), targets.split(_ROWS), strict=True):
            q, p = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
            divergence = F.kl_div(q, p, reduction="sum", log_target=True)
            agreements = (q.argmax(-1) == p.argmax(-1)).sum()
            self.totals[1:] += torch.stack([F.nll_loss(q, wanted, reduction="sum"), divergence, agreements]).cpu()

    def check_finite(self) -> None:
        """Refuse a model whose outputs are not finite.

        Rows of NaNs have the same `argmax`, so they would agree, and a NaN has no place in a ranking.
        """
        if not self.totals.isfinite().all():
            what = "logits"
        elif self.squares and not torch.stack([*self.squares.values()]).isfinite().all():
            what = "outputs of " + next(name for name, sums in self.squares.items() if not sums.isfinite().all())
        else:
            return
        dtype = str(self.model.dtype).removeprefix("torch.")
        advice = ": try --dtype float32" if dtype == "float16" else ""
        raise ValueError(f"the {self.key} model's {what} must be finite, but overflow or are NaN in {dtype}{advice}")

    def add_layer(self, name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        """A forward hook for the baseline's layer `name`."""
        exact, quantised = output.float(), self.smoothing.run(name, self.model.get_submodule(name), *inputs)
        self.squares[name][:2] += torch.stack([(quantised - exact).square().sum(), exact.square().sum()]).cpu()
        self.squares[name][2] += 1

    def pool(self, ranks: Ranks) -> None:
        """Add up what the ranks have each seen of the text."""
        parts = [self.totals, *self.squares.values()]  # in one exchange, as experts make them tens of thousands
        pooled = torch.tensor(ranks.gather(torch.cat(parts).tolist), dtype=torch.float64).sum(0)
        for part, sums in zip(parts, pooled.split([len(part) for part in parts]), strict=True):
            part.copy_(sums)

    def score(self, linears: Iterable[str], stored_bits: float, *, compared: bool) -> Score:
        bits = weights = 0.0
        for layer in map(self.model.get_submodule, linears):
            count = layer.in_features * layer.out_features
            packed = isinstance(layer, MXLinear)
            bits += 8 * (layer.codes.nbytes + layer.scales.nbytes) if packed else count * stored_bits
            weights += count
        _, loss, divergence, agreement = self.totals / self.totals[0]
        distance = (float(divergence.clamp(min=0)), float(agreement)) if compared else (math.nan, math.nan)
        reached = {name: sums for name, sums in self.squares.items() if sums[2]}
        errors = {name: float((error / size).sqrt()) if error else 0.0 for name, (error, size, _) in reached.items()}
        ranked = dict(sorted(errors.items(), key=lambda item: -item[1]))
        return Score(float(loss.exp()), *distance, bits / weights, int(self.totals[0]), ranked)


def variants(model: Any, recipes: Mapping[str, Recipe], apply: Callable[[Any, Recipe], Any] = patch) -> dict[str, Any]:
    """The model under each recipe. It is not changed, and each adds only its codes to the memory in use."""
    models = {key: matrices.twin(model) for key in recipes}
    for key, recipe in recipes.items():
        apply(models[key], recipe)
    return models


@torch.no_grad()
def compare(
    model: Any | None,
    others: Mapping[str, Any],
    windows: Iterable[Tensor],
    *,
    stored_bits: float | Mapping[str, float],
    by_layer: bool = False,
    ranks: Ranks = ALONE,
) -> dict[str, Score]:
    """Score `model`, if there is one, as "baseline", and the others under their keys, on each rank's windows.

    `stored_bits` is the width of an unquantised weight, for all of them or by key.
    """
    candidates = {} if model is None else {"baseline": _Candidate("baseline", matrices.unfold(matrices.twin(model)))}
    candidates |= {key: _Candidate(key, other) for key, other in others.items()}
    first = next(iter(candidates.values()))
    linears = linear_layers(first.model)
    compared = [candidates[key] for key in others] if by_layer and model is not None else []
    for candidate in compared:
        candidate.smoothing = recover_smoothing(candidate.model, model)
    for candidate, name in itertools.product(compared, linears):
        if isinstance(candidate.model.get_submodule(name), MXLinear):
            candidate.squares[name] = torch.zeros(3, dtype=torch.float64)
            first.model.get_submodule(name).register_forward_hook(partial(candidate.add_layer, name))

    def run() -> None:
        for window in windows:
            inputs, targets = window[None, :-1].to(first.model.device), window[1:].to(first.model.device)
            expected = first.model(inputs, use_cache=False).logits[0]
            for candidate in candidates.values():
                logits = expected if candidate is first else candidate.model(inputs, use_cache=False).logits[0]
                candidate.add_window(logits, expected, targets)
                candidate.check_finite()

    ranks.each(run)
    for candidate in candidates.values():
        candidate.pool(ranks)
    bits = stored_bits if isinstance(stored_bits, Mapping) else dict.fromkeys(candidates, stored_bits)
    return {key: found.score(linears, bits[key], compared=model is not None) for key, found in candidates.items()}
