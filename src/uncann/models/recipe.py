"""`Recipe`: what to quantise in a model, and how."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor

from uncann.mx.formats import FORMATS, SCALE_RULES, FormatName, Rounding, ScaleRule, check_rounding
from uncann.mx.quantize import mx_quantize
from uncann.mx.tensor import MXTensor
from uncann.runtime.checks import check_choice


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
    """

    weights: FormatName
    activations: FormatName | None = None
    scale_rule: ScaleRule = "floor"
    rounding: Rounding = "rint"
    activation_rounding: Rounding = "rint"
    skip: Sequence[str] = ()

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


def matches(pattern: str, layer_name: str) -> bool:
    """Whether an entry of `Recipe.skip` names this layer."""
    return fnmatchcase(f".{layer_name}.", f"*.{pattern}.*")


def skips(recipe: Recipe, layer_name: str) -> bool:
    return any(matches(pattern, layer_name) for pattern in recipe.skip)


def check_skip(recipe: Recipe, layer_names: Collection[str]) -> None:
    for pattern in recipe.skip:
        if not any(matches(pattern, name) for name in layer_names):
            raise ValueError(f"skip must name linear layers, as in 'down_proj' or 'layers.0', got {pattern!r}")


def quantize_weight(weight: Tensor, recipe: Recipe) -> MXTensor:
    return mx_quantize(weight, recipe.weights, scale_rule=recipe.scale_rule, rounding=recipe.rounding)
