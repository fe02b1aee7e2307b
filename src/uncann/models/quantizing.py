"""Quantising a checkpoint, a tensor at a time. Memory holds one shard of the output, and the model if it calibrates."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.models import layouts, reading, selection, writing
from uncann.models import manifest as manifests
from uncann.models.calibration.calibrator import Calibrator
from uncann.models.calibration.export import Export
from uncann.models.calibration.samples import Progress, silently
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

    def output_files(self) -> dict[str, str]:
        """One for each of the input's, by its name."""
        files, stem = self.shards.files, self.layout.stem
        if len(files) == 1:
            return {files[0]: f"{stem}.safetensors"}
        return {file: f"{stem}-{index:05}-of-{len(files):05}.safetensors" for index, file in enumerate(files, 1)}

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
                yield from ((key, value.clone()) for key, value in self.convert(file, expert, matrix))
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
            yield name, tensor.float() if widen else tensor

    def write_shard(self, file: str, path: Path) -> dict[str, tuple[str, int]]:
        """Returns each tensor's file and size."""
        tensors = dict(item for name, tensor in self.shards.read(file) for item in self.convert(file, name, tensor))
        writing.write_shard(path, tensors, self.shards.metadata[file])
        return {name: (path.name, tensor.nbytes) for name, tensor in tensors.items()}

    def write_rest(self, folder: Path, written: dict[str, tuple[str, int]]) -> list[str]:
        """Returns the names of what was left out."""
        left_out = writing.copy_files(self.shards, folder, reading.companions(self.shards.folder))
        if len(self.shards.files) > 1:
            index = {
                "metadata": {"total_size": sum(size for _, size in written.values())},
                "weight_map": {name: file for name, (file, _) in sorted(written.items())},
            }
            writing.write_json(folder / f"{self.layout.stem}.safetensors.index.json", index)
        self.layout.write(folder, self.chosen.choice, written)
        layouts.write_recipe(folder, self.chosen.choice.recipe)
        return left_out


def _plan(name: str | Path, recipe: Recipe, layout: Layout, device: torch.device) -> _Job:
    layout.check_recipe(recipe)
    layouts.check_unquantised(reading.find_folder(name, layouts.FILES))
    shards = Shards(reading.find_folder(name, reading.TO_CONVERT))
    manifests.check_marks(shards, manifest := manifests.read_manifest(shards.folder))
    reading.check_settings(shards.folder)
    return _Job(shards, selection.select(shards, recipe, layout), layout, device, manifest)


def _size(folder: Path, files: Iterable[str]) -> int:
    return sum((folder / file).stat().st_size for file in files)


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
) -> Quantisation:
    """The arguments are the flags of `uncann quantize`. The ranks share out the shards, and the first owns `out`.

    `calibration` is the text itself, and `stages` shows how calibrating gets on.
    """
    job = ranks.each(lambda: _plan(name, recipe, layouts.LAYOUTS[layout], torch.device(device)))
    source, files = job.shards.folder, job.output_files()
    before = _size(source, files)
    written: dict[str, tuple[str, int]] = {}
    with contextlib.ExitStack() as owning:

        def start() -> Path:
            return owning.enter_context(writing.new_folder(out, source, overwrite=overwrite)) if ranks.leads else out

        def write_share() -> list[dict[str, tuple[str, int]]]:
            return [job.write_shard(file, folder / files[file]) for file in progress(ranks.share(list(files)))]

        def finish() -> tuple[int, list[str]]:
            with owning:
                return (_size(folder, files.values()), job.write_rest(folder, written)) if ranks.leads else (0, [])

        folder = ranks.gather(start)[0]
        if recipe.method == "gptq":  # only now that `out` is known to be writable
            choice, calibrator = job.chosen.choice, Calibrator(None, ranks, stages)
            export = Export(job.shards, choice.quantised, choice.recipe, job.device, calibrator, calibration)
            job = job._replace(calibrated=export)
        for share in ranks.gather(write_share):
            written |= {tensor: place for shard in share for tensor, place in shard.items()}
        after, left_out = ranks.gather(finish)[0]

    unquantised: dict[str, list[str]] = {}
    for layer, reason in sorted(job.chosen.choice.left.items()):
        unquantised.setdefault(reason, []).append(layer)
    counts = (len(job.chosen.choice.quantised), len(files), before, after)
    return Quantisation(layout, job.chosen.choice.recipe, *counts, unquantised, left_out, job.manifest, job.warnings())
