"""Calibrating a model's layers, one after the other, within a single forward pass.

The batch holds all the samples. A linear layer that is called therefore has its input for every token, as the quantised
layers before it have left it. It is quantised there and then, and returns its quantised output. Nothing else needs to
be known of the architecture, and nothing is run twice.
"""

import os
import re
import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uncann.models.calibration.samples import Progress
from uncann.models.calibration.smoothing import Smoothing
from uncann.models.calibration.solving import ROWS, Factors, Hessian, factorise, solve, token_shares
from uncann.models.calibration.twin import routed, run_decoder, working_dtype
from uncann.models.modules import activation_options
from uncann.models.ranks import Ranks
from uncann.models.recipe import Recipe, quantize_weight, rotated
from uncann.mx.quantize import mx_quantize
from uncann.mx.rotate import mx_rotate
from uncann.mx.tensor import MXTensor, wrap

UNREACHED, SINGULAR = "no token reached it", "its Hessian is singular"


def block_of(name: str) -> str:
    """The decoder layer that holds a linear layer."""
    return re.sub(r"(\.\d+)\..*", r"\1", name)


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_fits(twin: Any, names: Collection[str], tokens: int, ranks: Ranks) -> None:
    """Refuse a text whose activations cannot fit, before the model spends hours on writing it.

    This is a lower bound: a layer that is not an expert holds its input and its output for all of a rank's tokens.
    """
    width = max((sum(twin.get_submodule(name).weight.shape) for name in set(names) - routed(twin)), default=0)
    needed, memory = tokens // ranks.size * width * working_dtype(twin.device).itemsize, _memory_of(twin.device)
    if needed > memory:
        raise ValueError(
            f"calibration_tokens must be few enough for the {memory / 2**30:.1f} GiB of {twin.device}, "
            f"got {tokens}, which need over {needed / 2**30:.1f} GiB in one layer"
        )


class _Input(NamedTuple):
    """The input of the layer before, which the next may share."""

    tensor: "weakref.ref[Tensor]"
    version: int
    factors: Factors | str


class ForwardPass:
    """After `run`, `weights` has every layer's codes, and `fallbacks` says why some were rounded plainly."""

    def __init__(self, twin: Any, names: Sequence[str], recipe: Recipe, ranks: Ranks, smoothing: Smoothing) -> None:
        """The twin's norms must have the smoothing already. The weights get it as they are quantised."""
        self.smoothing = smoothing
        self.twin, self.recipe, self.ranks, self.dtype = twin, recipe, ranks, working_dtype(twin.device)
        self.layers: Mapping[str, nn.Linear] = {name: twin.get_submodule(name) for name in names}
        self.weights: dict[str, MXTensor] = {}
        self.fallbacks: dict[str, str] = {}
        self._waiting: dict[str, list[Tensor]] = {}
        self._last: _Input | None = None
        self._routed = routed(twin)
        self._blocks = set(map(block_of, names))

    def run(self, samples: Tensor, progress: Progress) -> None:
        self._has_text = self.ranks.rank < len(samples)  # a rank without any still takes its share of the rows
        own = samples[self.ranks.rank :: self.ranks.size] if self._has_text else samples[:1]
        self._ticks = iter(progress(range(len(self._blocks)), "Calibrating"))
        for name, layer in self.layers.items():
            layer.forward = partial(self._forward, name)  # type: ignore[method-assign]
        run_decoder(self.twin, own)
        self._finish_waiting(None)
        for name, layer in self.layers.items():
            del layer.forward  # a cycle, which would keep the twin in memory
            if name not in self.weights:
                self._quantise(name, UNREACHED)
        for _ in self._ticks:
            pass

    def _as_given(self, x: Tensor) -> Tensor:
        """What is left of an input once the layer has quantised it, without the rotation."""
        if not (options := activation_options(self.recipe)):
            return x
        decoded = mx_quantize(x, **options).dequantize(x.dtype)
        return mx_rotate(decoded) if self.recipe.rotate else decoded

    def _factors(self, x: Tensor) -> Factors | str:
        """From every rank's tokens, or why there are none.

        They are summed before the rotation, where an outlier's rounding error stays in its own row and column.
        """
        hessian = Hessian(x)
        if tokens := len(x) * self._has_text:
            shares = token_shares(x).to(self.dtype)
            for rows, share in zip(x.split(ROWS), shares.split(ROWS), strict=True):
                hessian.add(self._as_given(rows) * share)
        if not (tokens := int(self.ranks.total(torch.tensor(tokens)))):
            return UNREACHED
        return factorise(self.ranks.total(hessian.total), tokens, self.recipe) or SINGULAR

    def _quantise(self, name: str, factors: Factors | str) -> None:
        """The ranks share out the rows."""
        weight = self.smoothing.weight(name, self.layers[name].weight.detach())
        if not isinstance(factors, str):
            rows = weight.tensor_split(self.ranks.size)[self.ranks.rank]
            found = solve(rows, factors, self.recipe)
            shares = self.ranks.gather(lambda: found and [part.cpu() for part in found])
            if all(shares):
                codes, scales = (
                    torch.cat(parts).to(weight.device) for parts in zip(*filter(None, shares), strict=True)
                )
                self.weights[name] = wrap(codes, scales, self.recipe.weights)
                return
        self.weights[name] = quantize_weight(weight, self.recipe)
        self.fallbacks[name] = factors if isinstance(factors, str) else SINGULAR

    def _finish_waiting(self, following: str | None) -> None:
        """Quantise the experts that any rank's tokens have reached. Here all ranks are at the same layer again."""
        places = self.ranks.gather(lambda: (following, list(self._waiting)))
        if any(place != following for place, _ in places):
            raise ValueError("the model must call the same layers for any text to be calibrated under torchrun")
        for name in sorted({name for _, waiting in places for name in waiting}):
            weight = self.layers[name].weight
            x = torch.cat(self._waiting.pop(name, [weight.new_empty(0, weight.shape[1], dtype=self.dtype)]))
            self._quantise(name, self._factors(x))

    def _forward(self, name: str, x: Tensor) -> Tensor:
        """Another rank's tokens may reach other experts, so an expert waits, and gives its plain output meanwhile."""
        if (block := block_of(name)) in self._blocks:
            self._blocks.remove(block)
            next(self._ticks, None)
        layer, rows = self.layers[name], x.to(self.dtype).reshape(-1, x.shape[-1])
        bias = None if layer.bias is None else layer.bias.to(self.dtype)
        if name in self._routed:
            if name not in self.weights:
                self._waiting.setdefault(name, []).append(rows.clone())
            return F.linear(rows.view(x.shape), layer.weight.to(self.dtype), bias)
        if name not in self.weights:
            self._finish_waiting(name)
            if not (self._last and self._last.tensor() is x and self._last.version == x._version):
                self._last = None  # before the next are made
                self._last = _Input(weakref.ref(x), x._version, self._factors(rows))
            self._quantise(name, self._last.factors)
        decoded = self.weights[name].dequantize()
        weight = (rotated(decoded) if self.recipe.rotate else decoded).to(self.dtype)
        y = rows.new_empty(len(rows), len(weight))
        for part, out in zip(rows.split(ROWS), y.split(ROWS), strict=True):
            out.copy_(F.linear(self._as_given(part), weight, bias))
        return y.view(*x.shape[:-1], len(weight))
