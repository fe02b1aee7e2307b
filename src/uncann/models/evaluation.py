"""What a recipe costs a model: perplexity, and distance from the unquantised model's predictions."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uncann.models.modules import MXLinear
from uncann.models.patching import linear_layers, patch
from uncann.models.recipe import Recipe

_ROWS = 64  # of logits at a time: a whole window's would take hundreds of megabytes for each temporary


@dataclass(frozen=True)
class Score:
    perplexity: float
    kl_divergence: float
    """KL(unquantised || this), in nats per token."""
    top1_agreement: float
    """The share of tokens at which both models' likeliest token is the same."""
    bits_per_weight: float
    """Over the decoder's linear layers, with their scales, and with skipped layers as they are stored."""
    tokens: int
    layer_errors: dict[str, float]
    """|quantised output - output| / |output| of each quantised layer on the unquantised model's inputs, worst first."""


class _Candidate:
    """A model, and its running totals against the baseline."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.tokens = 0
        self.totals = torch.zeros(3, dtype=torch.float64)  # negative log-likelihood, divergence, agreements
        self.squares: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def add_window(self, logits: Tensor, baseline: Tensor, targets: Tensor) -> None:
        self.tokens += len(targets)
        for ours, theirs, wanted in zip(logits.split(_ROWS), baseline.split(_ROWS), targets.split(_ROWS), strict=True):
            q, p = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
            divergence = F.kl_div(q, p, reduction="sum", log_target=True)
            agreements = (q.argmax(-1) == p.argmax(-1)).sum()
            self.totals += torch.stack([F.nll_loss(q, wanted, reduction="sum"), divergence, agreements]).cpu()

    def add_layer(self, name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        """A forward hook for the baseline's layer `name`."""
        exact, quantised = output.float(), self.model.get_submodule(name)(*inputs).float()
        self.squares[name] += torch.stack([(quantised - exact).square().sum(), exact.square().sum()]).cpu()

    def score(self, linears: Iterable[str], stored_bits: int) -> Score:
        bits = weights = 0
        for layer in map(self.model.get_submodule, linears):
            count = layer.in_features * layer.out_features
            bits += (
                8 * (layer.codes.nbytes + layer.scales.nbytes) if isinstance(layer, MXLinear) else count * stored_bits
            )
            weights += count
        loss, divergence, agreement = self.totals / self.tokens
        errors = {name: float((error / size).sqrt()) if size else 0.0 for name, (error, size) in self.squares.items()}
        ranked = dict(sorted(errors.items(), key=lambda item: -item[1]))
        return Score(
            float(loss.exp()), float(divergence.clamp(min=0)), float(agreement), bits / weights, self.tokens, ranked
        )


def _twin(model: nn.Module) -> nn.Module:
    """A copy that shares every tensor, so that each recipe adds only its codes to the memory in use."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())})


@torch.no_grad()
def evaluate(
    model: Any, windows: Iterable[Tensor], recipes: Mapping[str, Recipe], *, stored_bits: int, by_layer: bool = False
) -> dict[str, Score]:
    """Score `model` as "baseline", and each recipe under its key, on windows of token ids. The model is not changed."""
    linears = linear_layers(model)
    candidates = {"baseline": _Candidate(_twin(model))}
    candidates |= {key: _Candidate(patch(_twin(model), recipe)) for key, recipe in recipes.items()}
    baseline = candidates["baseline"]
    for candidate, name in itertools.product(candidates.values(), linears if by_layer else ()):
        if isinstance(candidate.model.get_submodule(name), MXLinear):
            baseline.model.get_submodule(name).register_forward_hook(partial(candidate.add_layer, name))

    for window in windows:
        inputs, targets = window[None, :-1].to(model.device), window[1:].to(model.device)
        expected = baseline.model(inputs, use_cache=False).logits[0]
        for candidate in candidates.values():
            logits = expected if candidate is baseline else candidate.model(inputs, use_cache=False).logits[0]
            candidate.add_window(logits, expected, targets)
    return {key: candidate.score(linears, stored_bits) for key, candidate in candidates.items()}
