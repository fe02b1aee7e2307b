"""Smoothing: moving a channel's size between a layer's input and its weight, so that FP4 activations lose less.

The rounding error of a block of inputs grows with sum(x_i^2), and reaches the output through sum(w_i^2), where w_i is
the norm of the weight's column. With x_i / s_i and w_i s_i, the product of the two sums is least for s_i^2 = x_i / w_i
(Cauchy-Schwarz). That is SmoothQuant (Xiao et al., 2022) at a strength of 0.5.

Each s_i is rounded to a power of two. So the unquantised model computes the same bits, a norm's new weight is exact in
the checkpoint's dtype, and the scales can be read back from a checkpoint and its baseline without being stored.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uncann.models import matrices
from uncann.models.calibration.links import Link, find_links, is_norm, norm_parameters
from uncann.models.calibration.solving import token_shares
from uncann.models.calibration.twin import make_twin, run_decoder
from uncann.models.modules import MXLinear
from uncann.models.recipe import Recipe
from uncann.mx.formats import FORMATS
from uncann.mx.tensor import wrap

_TOKENS = 2048  # a mean square from these is far finer than the factor of 16 in it between two scales
_FLOOR = 1e-4  # of the mean over the channels, so that a dead channel gets a finite scale
_MOST_EXPONENT = 5


class Smoothing(NamedTuple):
    """The scales s, as float32 on the CPU, by the names of modules."""

    inputs: dict[str, Tensor]
    """These layers get x / s, and their columns are multiplied by s."""
    outputs: dict[str, Tensor]
    """These norms and layers give y / s."""

    def add(self, link: Link, scales: Tensor) -> None:
        self.outputs[link.source] = scales.cpu()
        self.inputs.update(dict.fromkeys(link.readers, scales[link.channels].cpu()))

    def weight(self, layer: str, weight: Tensor) -> Tensor:
        """What a linear layer's weight, [out, in], becomes."""
        if layer in self.inputs:
            weight = weight * self.inputs[layer].to(weight.device)
        return weight / self.outputs[layer].to(weight.device)[:, None] if layer in self.outputs else weight

    def parameters(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """What the norms' parameters become, by name."""
        for name, scales in self.outputs.items():
            if is_norm(module := model.get_submodule(name)):
                for key, old in norm_parameters(module).items():
                    yield f"{name}.{key}", (old.detach() / scales.to(old.device)).to(old.dtype)

    def apply_to_norms(self, model: nn.Module) -> None:
        """The norms get new parameters, since the old ones may be shared with another model."""
        for name, values in list(self.parameters(model)):
            path, _, key = name.rpartition(".")
            held: Any = model.get_submodule(path)._parameters
            held[key] = nn.Parameter(values, held[key].requires_grad)

    def run(self, name: str, layer: nn.Module, x: Tensor) -> Tensor:
        """What a smoothed layer gives for the unsmoothed model's input, in that model's scale and in float32."""
        if name in self.inputs:
            x = (x / self.inputs[name].to(x.device)).to(x.dtype)
        return layer(x).float() * self.outputs[name].to(x.device) if name in self.outputs else layer(x).float()


def is_smoothed(recipe: Recipe) -> bool:
    """With finer activations the weights' error counts most, and smoothing makes that larger."""
    return recipe.method == "gptq" and recipe.activations is not None and FORMATS[recipe.activations].bits == 4


def _input_squares(twin: Any, layers: Collection[str], samples: Tensor) -> dict[str, Tensor]:
    """The sum of squares of each channel of these layers' inputs, with tokens weighted as in the Hessian."""
    squares = {}

    def record(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].reshape(-1, inputs[0].shape[-1])
        squares[name] = (x * token_shares(x)).square().sum(0)

    with ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(twin.get_submodule(name).register_forward_pre_hook(partial(record, name)))
        run_decoder(twin, samples[:: -(-samples.numel() // _TOKENS)])
    return squares


def _powers_of_two(scales: Tensor) -> Tensor:
    """The nearest, within the limit. A scale that is 0 / 0 becomes 1."""
    return scales.log2().nan_to_num(0, 0, 0).round().clamp(-_MOST_EXPONENT, _MOST_EXPONENT).exp2()


def _scales(twin: Any, link: Link, inputs: Tensor) -> Tensor:
    source = twin.get_submodule(link.source)
    weights: Any = sum(twin.get_submodule(name).weight.float().square().sum(0) for name in link.readers)
    x, w = (inputs.new_zeros(len(source.weight)).index_add(0, link.channels, sums) for sums in (inputs, weights))
    # s = (x^2 / w^2)^(1/4), around 1
    scales = ((x + _FLOOR * x.mean()) / (w + _FLOOR * w.mean())) ** 0.25
    scales = _powers_of_two(scales / scales.median())
    for old in norm_parameters(source).values() if is_norm(source) else ():
        new = old / scales  # a checkpoint may be in float16, where it must neither overflow nor lose bits
        scales = torch.where(new.abs().clamp(2.0**-14, 2.0**15) == new.abs(), scales, torch.where(old == 0, scales, 1))
    return scales.where(source.weight.reshape(len(scales), -1).any(1), 1)  # a zero would not show its scale


def choose_smoothing(twin: Any, layers: Collection[str], samples: Tensor) -> Smoothing:
    """For these layers, from one run of a part of the samples. The model is not changed."""
    links, smoothing = find_links(twin, layers), Smoothing({}, {})
    squares = _input_squares(twin, [link.readers[0] for link in links], samples) if links else {}
    for link in links:
        smoothing.add(link, _scales(twin, link, squares[link.readers[0]]))
    return smoothing


@torch.no_grad()
def recover_smoothing(model: Any, baseline: Any) -> Smoothing:
    """The smoothing that a calibrated model has, from the sizes of its norms and rows beside those of its baseline."""
    packed = {name: layer for name, layer in model.named_modules() if isinstance(layer, MXLinear)}
    smoothing = Smoothing({}, {})
    if not any(is_smoothed(layer.recipe) for layer in packed.values()):
        return smoothing
    twin, parts = make_twin(baseline, packed.keys() & matrices.survey(baseline).layers.keys())
    for link in find_links(twin, [name for name in parts if parts[name] == [name]]):
        old = twin.get_submodule(link.source).weight
        if layer := packed.get(link.source):  # quantising and rotating keep a row's length to a few percent
            new = wrap(layer.codes, layer.scales, layer.fmt).dequantize()
            scales = smoothing.weight(link.source, old.float()).norm(dim=1) / new.norm(dim=1)
        else:
            scales = old.float() / model.get_submodule(link.source).weight.float()
        smoothing.add(link, _powers_of_two(scales))
    return smoothing
