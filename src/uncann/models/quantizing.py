"""Quantising a checkpoint, a tensor at a time. Memory holds one shard of the output, and the model if it calibrates."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.models import layouts, reading, selection, writing
from uncann.models import manifest as manifests
from uncann.models.calibration.calibrator import Calibrator
from uncann.models.calibration.export import Export
from uncann.models.calibration.samples import Progress, silently
from uncann.models.exporting import Converter, Output
from uncann.models.layouts.layout import Layout
from uncann.models.ranks import ALONE, Ranks
from uncann.models.recipe import Recipe, quantize_weight
from uncann.models.selection import Selection
from uncann.models.shards import Shards
from uncann.mx.formats import NAN_SCALE


class Quantisation(NamedTuple):
    layout: str
    recipe: Recipe
    layers: int
    shards: int
    bytes_before: int
    bytes_after: int
    unquantised: dict[str, list[str]]
    """Layers, by the reason."""
    left_out: list[str]
    """What else the input's folder holds, such as the same weights in another format."""
    manifest: manifests.Manifest | None
    warnings: list[str]
    """What a reader of the output will refuse, or run otherwise than the recipe says."""


class _Job(NamedTuple):
    shards: Shards
    chosen: Selection
    layout: Layout
    device: torch.device
    manifest: manifests.Manifest | None
    calibrated: Export | None = None

    def warnings(self) -> list[str]:
        warnings = [*self.chosen.warnings, *(self.calibrated.warnings if self.calibrated else ())]
        if not (self.manifest and self.manifest.model_key and self.manifest.cmd != 2):
            return warnings
        moved = "the model was obfuscated without --cmd 2, so its blocks and its accuracy are not the plain model's"
        return [moved, *warnings]

    def convert(self, file: str, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        (layer, _, part), choice = name.rpartition("."), self.chosen.choice
        if name in self.chosen.stacks:
            for expert, matrix in self.chosen.stacks[name].split(tensor):
                yield from ((key, value.clone()) for key, value in self.convert(file, expert, matrix.contiguous()))
        elif layer in choice.quantised and part == "weight":
            tensor = tensor.T if layer in self.chosen.transposed else tensor
            weight = self.calibrated.weight(layer, tensor) if self.calibrated else None
            if weight is None:
                weight = quantize_weight(tensor.to(self.device), choice.recipe).to("cpu")
            if (weight.scales == NAN_SCALE).any():
                raise ValueError(f"cannot quantise {self.shards.folder / file}: {name} holds a NaN or an Inf")
            yield from self.layout.tensors(layer, weight, choice.recipe)
        else:
            widen = self.layout.float32_biases and layer in choice.quantised and part == "bias"
            tensor = self.calibrated.other(name, tensor) if self.calibrated else tensor
            yield name, tensor.float() if widen else tensor

    def tensors(self, file: str) -> Iterator[tuple[str, Tensor]]:
        return (item for name, tensor in self.shards.read(file) for item in self.convert(file, name, tensor))


def _plan(name: str | Path, recipe: Recipe, layout: Layout, device: torch.device, split_experts: bool) -> _Job:
    layout.check_recipe(recipe)
    layouts.check_unquantised(reading.find_folder(name, layouts.FILES))
    shards = Shards(reading.find_folder(name, reading.TO_CONVERT))
    manifests.check_marks(shards, manifest := manifests.read_manifest(shards.folder))
    reading.check_settings(shards.folder)
    chosen = selection.select(shards, recipe, layout, split_experts=split_experts)
    return _Job(shards, chosen, layout, device, manifest)


def quantize(
    name: str | Path,
    out: Path,
    recipe: Recipe,
    *,
    layout: str = "compressed-tensors",
    device: str | torch.device = "cpu",
    overwrite: bool = False,
    progress: writing.Progress = iter,
    ranks: Ranks = ALONE,
    calibration: str | None = None,
    stages: Progress = silently,
    split_experts: bool = False,
) -> Quantisation:
    """The arguments are the flags of `uncann quantize`. The ranks share out the shards, and the first owns `out`.

    `calibration` is the text itself, and `stages` shows how calibrating gets on.
    """
    job = ranks.each(lambda: _plan(name, recipe, layouts.LAYOUTS[layout], torch.device(device), split_experts))
    choice = job.chosen.choice

    def calibrate() -> Converter:
        nonlocal job
        if recipe.method == "gptq":
            calibrator = Calibrator(None, ranks, stages)
            export = Export(job.shards, choice.quantised, choice.recipe, job.device, calibrator, calibration)
            job = job._replace(calibrated=export)
        return job.tensors

    output = Output(job.shards, job.layout, choice, choice.recipe)
    shards, before, after, left_out = output.write(out, calibrate, overwrite=overwrite, progress=progress, ranks=ranks)
    counts = (len(choice.quantised), shards, before, after)
    return Quantisation(layout, choice.recipe, *counts, choice.by_reason(), left_out, job.manifest, job.warnings())
