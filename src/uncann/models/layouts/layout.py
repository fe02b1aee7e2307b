"""`Layout`: how one ecosystem names and describes MX weights. The bytes are the same in all of them."""

import abc
from collections.abc import Collection, Mapping
from pathlib import Path

from uncann.models.recipe import Recipe

SCALES = "weight_scale"


class Layout(abc.ABC):
    name: str
    """As `--layout` spells it."""
    file: str
    """Where it describes the quantisation."""
    stem: str
    """What the shards' names start with."""
    codes: Mapping[str, str]
    """The name of a layer's codes, by their format."""
    ragged: bool
    """Whether a row's last block may be short."""
    float32_biases: bool

    @abc.abstractmethod
    def check_recipe(self, recipe: Recipe) -> None:
        """Refuse formats that it has no words for."""

    @abc.abstractmethod
    def check_layers(self, quantised: Collection[str], left: Collection[str]) -> None:
        """Refuse a choice of layers that its readers cannot load."""

    @abc.abstractmethod
    def write(
        self, folder: Path, recipe: Recipe, quantised: Collection[str], left: Collection[str], tensors: Collection[str]
    ) -> None:
        """Describe these layers and the shards' tensors, in a folder that has the original's configuration."""

    @abc.abstractmethod
    def read(self, folder: Path, layers: Collection[str]) -> dict[str, Recipe]:
        """Those of the linear layers that are quantised, each with the recipe closest to how its readers run it."""
