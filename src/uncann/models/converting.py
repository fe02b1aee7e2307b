"""An MX checkpoint of any layout that uncann reads, in one that it writes. No code changes, and no scale's value."""

import collections
import copy
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.models import architecture, layouts, packed, reading, selection, writing
from uncann.models import manifest as manifests
from uncann.models.experts import Order
from uncann.models.exporting import Output
from uncann.models.layouts.layout import Layout
from uncann.models.naming import Naming
from uncann.models.quantizing import Quantisation
from uncann.models.ranks import ALONE, Ranks
from uncann.models.recipe import Recipe
from uncann.models.rehearsal import CANNOT_LOAD
from uncann.models.shards import Shards
from uncann.models.stored import Stored
from uncann.mx.formats import FORMATS, FormatName
from uncann.mx.tensor import MXTensor, wrap
from uncann.runtime.checks import check_choice

_COMPACT = torch.contiguous_format


class Request(NamedTuple):
    """The flags of `uncann quantize` that mean something for weights that are quantised already."""

    layout: str = "compressed-tensors"
    fmt: str | None = None
    """What the weights must be in."""
    activations: str | None = None
    """A format, "same" or "none". By default they stay as they are."""
    activation_rounding: str | None = None


class LayoutChange(NamedTuple):
    source: str
    """The input's layout."""
    schemes: dict[tuple[FormatName, FormatName | None], int]
    """How many layers have each pair of formats, of weights and of activations."""
    recorded: Recipe | None
    done: Quantisation


def is_quantised(name: str | Path) -> bool:
    return layouts.find_layout(reading.find_folder(name, layouts.FILES)) is not None


def _recipe(stored: Stored, recipe: Recipe, layout: Layout, request: Request) -> Recipe:
    """The output's recipe. A recorded one is kept. Without one, activations are quantised as the readers do it."""
    if request.fmt not in (None, recipe.weights):
        raise ValueError(
            f"--fmt cannot change weights that are quantised already: {stored.shards.folder} has {recipe.weights} "
            f"ones, got {request.fmt!r}"
        )
    words: dict[str | None, Any] = {None: recipe.activations, "same": recipe.weights, "none": None}
    activations = words.get(request.activations, request.activations)
    if not stored.recorded:
        if request.activation_rounding:
            raise ValueError(
                f"--activation-rounding needs a recorded recipe to change, but {stored.shards.folder} has no "
                f"{layouts.RECIPE}: the output's activations will be rounded as its readers do"
            )
        return dataclasses.replace(layout.as_run(recipe.weights, activations), rotate=recipe.rotate)
    kept = recipe.activation_rounding if activations == recipe.activations else "rint"
    rounding: Any = request.activation_rounding or kept
    return dataclasses.replace(recipe, activations=activations, activation_rounding=rounding)


def _recipes(stored: Stored, layout: Layout, request: Request) -> dict[Recipe, Recipe]:
    """What each of the input's recipes becomes."""
    found = dict.fromkeys(layer.recipe for layer in stored.layers.values())
    changed = {recipe: _recipe(stored, recipe, layout, request) for recipe in found}
    if stored.source is layout and all(old == new for old, new in changed.items()):
        raise ValueError(
            f"--layout or --activations must change a model that is quantised already, "
            f"but {stored.shards.folder / layout.file} has those that were asked for"
        )
    for recipe in changed.values():
        layout.check_recipe(recipe)
    for name, layer in stored.layers.items():
        if reason := layout.misfit(name, layer.shape[-1], changed[layer.recipe]):
            raise ValueError(f"--layout {layout.name} cannot take {name} as it is quantised: it has {reason}")
    return changed


def _orders(stored: Stored, naming: Naming | None) -> dict[str, Order]:
    """The stacks of packed experts, and of their biases. The layouts hold each expert's layers on their own."""
    orders = {}
    for stack in stored.layers if stored.source.stacked else ():
        for name in (name for name in (stack, f"{stack}_bias") if name in stored.outline.entries):
            place = naming.place(name) if naming else None
            if not (naming and place and place.parameters[0] in naming.stacks):
                raise ValueError(
                    f"cannot convert {stored.shards.folder}: the order of the experts in {name} is unknown"
                )
            orders[name] = naming.stacks[place.parameters[0]][1]
    return orders


def _only_uncann_places(layers: Iterable[str], found: architecture.Architecture) -> bool:
    """Whether some of these layers are experts that transformers knows only in their stacks."""
    names = (f"{layer}.weight" for layer in layers)
    unknown = (name for name in names if not any(reader.place(name) for reader in found.readers))
    return found.naming is not None and any(map(found.naming.place, unknown))


class _Job:
    def __init__(self, name: str | Path, request: Request) -> None:
        if request.activations is not None:
            check_choice("--activations", request.activations, [*FORMATS, "same", "none"])
        self.layout, folder = layouts.LAYOUTS[request.layout], reading.find_folder(name, reading.TO_CONVERT)
        if not (source := layouts.find_layout(folder)):
            raise ValueError(f"model must be an MX checkpoint, but {folder} is not quantised")
        shards, self.manifest = Shards(folder, source.stem), manifests.read_manifest(folder)
        manifests.check_marks(shards, self.manifest)
        reading.check_settings(folder)
        self.stored = stored = Stored(shards, source)
        changed = _recipes(stored, self.layout, request)

        settings = reading.read_json(folder / reading.CONFIG)
        settings.pop("quantization_config", None)
        found = architecture.examine(stored.outline, settings)
        architecture.check_experts(stored.outline)
        if found.naming:
            packed.check_tensors(stored, found.naming)
        self.orders = _orders(stored, found.naming)
        outline, recipes = self._apart({name: changed[layer.recipe] for name, layer in stored.layers.items()})
        self.choice, warnings = selection.as_given(outline, recipes, self.layout, found)
        self.warnings = [*found.warnings, *warnings]
        if self.orders:
            self.warnings.append(
                f"{CANNOT_LOAD}, nor can vLLM or vllm-ascend, as they take gpt-oss's experts only in its own layout"
            )
        elif self.layout.read_by_transformers and _only_uncann_places(recipes, found):
            self.warnings.append(selection.apart_warning(self.layout))

    def _apart(self, recipes: dict[str, Recipe]) -> tuple[Shards, dict[str, Recipe]]:
        """The outline and the recipes, with the experts' layers in the place of their stacks."""
        outline = copy.copy(self.stored.outline)
        outline.entries, recipes = dict(outline.entries), dict(recipes)
        for stack in self.orders:
            entry, recipe = outline.entries.pop(stack), recipes.pop(stack, None)
            shape = self.stored.layers[stack].shape if recipe else entry.shape
            for name, view in self._cut(stack, torch.empty(shape, device="meta")).items():
                outline.entries[name] = entry._replace(shape=tuple(view.shape))
                recipes |= {name.removesuffix(".weight"): recipe} if recipe else {}
        return outline, recipes

    def _cut(self, stack: str, tensor: Tensor) -> dict[str, Tensor]:
        views = self.orders[stack].cut(tensor).items()
        return {f"{stack.rpartition('.')[0]}.{name}": view.clone(memory_format=_COMPACT) for name, view in views}

    def _convert(self, name: str, tensor: Tensor | MXTensor) -> Iterator[tuple[str, Tensor]]:
        (layer, _, part), choice = name.rpartition("."), self.choice
        if name in self.orders and isinstance(tensor, MXTensor):
            codes, scales = self._cut(name, tensor.codes), self._cut(name, tensor.scales)
            for key in codes:
                yield from self._convert(key.removesuffix(".weight"), wrap(codes[key], scales[key], tensor.fmt))
        elif isinstance(tensor, MXTensor):
            yield from self.layout.tensors(name, tensor, choice.recipe_of(name))
        elif name in self.orders:
            for key, bias in self._cut(name, tensor).items():
                yield from self._convert(key, bias)
        elif part == "bias" and layer in choice.quantised:  # the layouts differ in its dtype, which must lose nothing
            cast = tensor.to(torch.float32 if self.layout.float32_biases else choice.dtype)
            yield name, cast if torch.equal(cast.to(tensor.dtype), tensor) else tensor
        else:
            yield name, tensor

    def tensors(self, file: str) -> Iterator[tuple[str, Tensor]]:
        return (item for name, tensor in self.stored.read(file) for item in self._convert(name, tensor))


def convert(
    name: str | Path,
    out: Path,
    request: Request,
    *,
    overwrite: bool = False,
    progress: writing.Progress = iter,
    ranks: Ranks = ALONE,
) -> LayoutChange:
    """Write an MX checkpoint in another layout, with one shard in memory at a time."""
    job = ranks.each(lambda: _Job(name, request))
    choice, recorded = job.choice, job.choice.recipe if job.stored.recorded else None
    output = Output(job.stored.shards, job.layout, choice, recorded)
    shards, before, after, left_out = output.write(
        out, lambda: job.tensors, overwrite=overwrite, progress=progress, ranks=ranks
    )
    schemes = collections.Counter((recipe.weights, recipe.activations) for recipe in choice.given.values())
    counts = (len(choice.quantised), shards, before, after)
    done = Quantisation(
        request.layout, choice.recipe, *counts, choice.by_reason(), left_out, job.manifest, job.warnings
    )
    return LayoutChange(job.stored.source.name, dict(schemes), recorded, done)
