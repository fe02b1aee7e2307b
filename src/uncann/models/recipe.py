"""`Recipe`: what to quantise in a model, and how."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, get_args

import torch
from torch import Tensor

from uncann.mx.formats import BLOCK, FORMATS, SCALE_RULES, FormatName, Rounding, ScaleRule, check_rounding
from uncann.mx.quantize import mx_quantize
from uncann.mx.tensor import MXTensor
from uncann.runtime.checks import check_choice

Method = Literal["rtn", "gptq"]

METHODS: tuple[Method, ...] = get_args(Method)
CALIBRATION_TOKENS = 8192
MIN_CALIBRATION_TOKENS = 128


@dataclass(frozen=True)
class Recipe:
    """How to quantise the linear layers of a model's decoder. Embeddings, norms and the head stay as they are.

    Attributes:
        weights: The weights' format.
        activations: The format of those layers' inputs, or None to quantise the weights alone.
        scale_rule: For weights and activations alike.
        rounding: For the weights.
        activation_rounding: For the activations.
        skip: Layers to leave alone, inputs included. Each is a run of whole dotted parts of a layer's name, and may
            hold shell wildcards: "down_proj", "layers.0", "layers.[12].mlp".
        method: "rtn" rounds each weight on its own. "gptq" runs the model on some text, and lets the weights that are
            still to be rounded make up for the error of those that have been.
        rotate: Multiply each block of 32, of a layer's input and of its weight's rows, by the Hadamard matrix over
            sqrt(32). The product is the same, and an outlier is spread over its block.
        calibration_tokens: How much text "gptq" runs, at most.
        seed: For the text that the model writes itself, where it is given none.
    """

    weights: FormatName
    activations: FormatName | None = None
    scale_rule: ScaleRule = "floor"
    rounding: Rounding = "rint"
    activation_rounding: Rounding = "rint"
    skip: Sequence[str] = ()
    method: Method = "rtn"
    rotate: bool = False
    calibration_tokens: int = CALIBRATION_TOKENS
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("weights", self.weights, FORMATS)
        check_choice("scale_rule", self.scale_rule, SCALE_RULES)
        check_rounding("rounding", self.rounding, self.weights)
        if self.activations is not None:
            check_choice("activations", self.activations, FORMATS)
            check_rounding("activation_rounding", self.activation_rounding, self.activations)
        elif self.activation_rounding != "rint":
            raise ValueError(f"activation_rounding={self.activation_rounding!r} needs activations, which is None")
        if not isinstance(self.skip, (tuple, list)) or not all(isinstance(pattern, str) for pattern in self.skip):
            raise TypeError(f"skip must be a tuple or list of layer names, got {self.skip!r}")
        object.__setattr__(self, "skip", tuple(self.skip))
        check_choice("method", self.method, METHODS)
        if not isinstance(self.rotate, bool):
            raise TypeError(f"rotate must be True or False, got {self.rotate!r}")
        for name, least, most in (("calibration_tokens", MIN_CALIBRATION_TOKENS, 2**24), ("seed", 0, 2**32 - 1)):
            if type(value := getattr(self, name)) is not int:
                raise TypeError(f"{name} must be an int, got {value!r}")
            if not least <= value <= most:
                raise ValueError(f"{name} must be from {least} to {most}, got {value}")
            if self.method != "gptq" and value != getattr(Recipe, name):
                raise ValueError(f"{name}={value} needs the method 'gptq', got {self.method!r}")
        if self.method == "gptq" and self.rounding != "rint":
            raise ValueError(f"rounding must be 'rint' for the method 'gptq', got {self.rounding!r}")


def matches(pattern: str, layer_name: str) -> bool:
    """Whether an entry of `Recipe.skip` names this layer."""
    return fnmatchcase(f".{layer_name}.", f"*.{pattern}.*")


def skips(recipe: Recipe, layer_name: str) -> bool:
    return any(matches(pattern, layer_name) for pattern in recipe.skip)


def check_skip(recipe: Recipe, layer_names: Collection[str]) -> None:
    for pattern in recipe.skip:
        if not any(matches(pattern, name) for name in layer_names):
            raise ValueError(f"skip must name linear layers, as in 'down_proj' or 'layers.0', got {pattern!r}")


def rotated(x: Tensor) -> Tensor:
    """x @ H for each block of the last dimension, in float32. H is symmetric and orthogonal, so this undoes itself."""
    if x.shape[-1] % BLOCK:
        raise ValueError(f"rotate needs layers whose width is a multiple of {BLOCK}, got {x.shape[-1]}")
    y = x.float().unflatten(-1, (-1, BLOCK))
    for _ in range(BLOCK.bit_length() - 1):  # Sylvester's matrix, as one stage of adds for each bit of an index
        even, odd = y[..., 0::2], y[..., 1::2]
        y = torch.cat([even + odd, even - odd], -1)
    return y.flatten(-2) * BLOCK**-0.5


def quantize_weight(weight: Tensor, recipe: Recipe) -> MXTensor:
    """Quantise a weight with each value rounded on its own, whatever the recipe's method."""
    weight = rotated(weight.detach()) if recipe.rotate else weight
    return mx_quantize(weight, recipe.weights, scale_rule=recipe.scale_rule, rounding=recipe.rounding)
