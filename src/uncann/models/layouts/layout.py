"""How one ecosystem names and describes MX weights: a `Source` is read, and a `Layout` is written too.

The bytes are the same in all of them.
"""

import abc
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from uncann.models.reading import CONFIG
from uncann.models.recipe import Recipe
from uncann.mx.formats import BLOCK
from uncann.mx.tensor import MXTensor
from uncann.runtime.checks import either

if TYPE_CHECKING:
    from uncann.models.rehearsal import Reader

SCALES = "weight_scale"


def expect(name: str, found: Any, *allowed: Any) -> None:
    """Refuse a field of a description that is none of these."""
    if found not in allowed:
        raise ValueError(f"{name} must be {either(map(repr, allowed))}, got {reprlib.repr(found)}")


class Scheme(NamedTuple):
    """How a checkpoint says that a layer is quantised."""

    recipe: Recipe
    """The closest to how the checkpoint's readers run it."""
    block: tuple[int, int] = (1, BLOCK)
    """The rows and columns that share a stored scale. Where they are more than an MX block, the scale is repeated."""


class Choice(NamedTuple):
    """The layers of a checkpoint that is about to be written."""

    recipe: Recipe
    quantised: Mapping[str, int]
    """Layers, each with its width."""
    left: Mapping[str, str]
    """The other matrices, each with the reason."""
    fused: Sequence[Sequence[str]]
    """Groups of layers that vLLM runs as one,"""
    merged: Sequence[Sequence[str]]
    """and those that transformers does."""
    stacked: Collection[str]
    """The modules whose experts stay in their stacks."""
    readers: Sequence["Reader"]
    dtype: torch.dtype
    """The dtype that transformers runs the model in, unless it is told another."""
    given: Mapping[str, Recipe] = MappingProxyType({})
    """Each layer's own recipe, if they come quantised from another checkpoint, whose formats may be mixed."""

    def recipe_of(self, layer: str) -> Recipe:
        return self.given.get(layer, self.recipe)

    def by_recipe(self) -> dict[Recipe, list[str]]:
        layers: dict[Recipe, list[str]] = {}
        for layer in sorted(self.quantised):
            layers.setdefault(self.recipe_of(layer), []).append(layer)
        return layers

    def by_reason(self) -> dict[str, list[str]]:
        layers: dict[str, list[str]] = {}
        for layer, reason in sorted(self.left.items()):
            layers.setdefault(reason, []).append(layer)
        return layers

    @property
    def remedy(self) -> str:
        """The end of a message about a group that is split."""
        return ", which the input does not quantise alike" if self.given else ": --skip both or neither"

    def split(self, groups: Iterable[Sequence[str]]) -> Iterator[tuple[str, str]]:
        """A layer that is quantised and one that is not, or is in other formats, of each group that has both."""
        for group in groups:
            kinds = {layer: self.recipe_of(layer) if layer in self.quantised else None for layer in group}
            if first := next(filter(kinds.get, group), None):
                yield from [(first, layer) for layer in group if kinds[layer] != kinds[first]][:1]

    def stacked_experts(self) -> list[str]:
        """The stacked experts, under the names by which vLLM asks whether they are quantised."""
        return [f"{name}.0.{part}" for name in self.stacked for part in ("gate_proj", "up_proj", "down_proj")]


class Source(abc.ABC):
    name: str
    """As reports give it, and as `--layout` takes a layout."""
    file = CONFIG
    """The file that describes the quantisation."""
    stem = "model"
    """What the shards' names start with."""
    codes: Mapping[str, str] = MappingProxyType({"e4m3": "weight", "e2m1": "weight"})
    """The name of a layer's codes, by their format."""
    scales: Sequence[str] = (SCALES,)
    """The names that its scales may have."""
    code_dtypes: Mapping[str, Sequence[str]] = MappingProxyType({"e4m3": ("F8_E4M3",), "e2m1": ("U8",)})
    scale_dtypes: Sequence[str] = ("U8", "F8_E8M0")
    stacked = False
    """Whether it holds stacks of experts, as `*_blocks` and `*_scales`, in place of linear layers."""

    @abc.abstractmethod
    def read(self, folder: Path, layers: Collection[str]) -> dict[str, Scheme]:
        """The scheme of each of these layers that is described as quantised. Raises for what uncann cannot run."""

    def rotations(self, folder: Path, layers: Collection[str]) -> dict[str, str]:
        """Those of these linear layers whose inputs are rotated, each with the name that its matrix would have."""
        return {}


class Layout(Source):
    read_by_transformers: bool
    float32_biases: bool

    def tensors(self, layer: str, weight: MXTensor, recipe: Recipe) -> Iterator[tuple[str, Tensor]]:
        """What is stored of a quantised layer, but for its bias."""
        yield f"{layer}.{self.codes[weight.fmt]}", weight.codes
        yield f"{layer}.{SCALES}", weight.scales

    @abc.abstractmethod
    def as_run(self, weights: Any, activations: Any) -> Recipe:
        """The recipe of these formats whose scale rule and rounding for activations are closest to its readers'."""

    @abc.abstractmethod
    def check_recipe(self, recipe: Recipe) -> None:
        """Refuse formats that this layout cannot describe."""

    @abc.abstractmethod
    def misfit(self, layer: str, width: int, recipe: Recipe) -> str | None:
        """Why the layout's readers could not load this layer quantised, or None if they could."""

    @abc.abstractmethod
    def check_choice(self, choice: Choice) -> list[str]:
        """Warnings of what the layout's readers will refuse, or run otherwise than the recipe says.

        Raises if the output would be no use.
        """

    @abc.abstractmethod
    def write(self, folder: Path, choice: Choice, tensors: Collection[str]) -> None:
        """Describe these layers and the shards' tensors, in a folder that has the original's configuration."""
