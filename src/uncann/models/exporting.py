"""Writing an MX checkpoint in a layout, a shard at a time, with the ranks sharing out the shards."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from torch import Tensor

from uncann.models import layouts, reading, writing
from uncann.models.layouts.layout import Choice, Layout
from uncann.models.ranks import Ranks
from uncann.models.recipe import Recipe
from uncann.models.shards import Shards

Converter: TypeAlias = Callable[[str], Iterable[tuple[str, Tensor]]]
"""What becomes of one of the input's shards, by its name."""


class Written(NamedTuple):
    shards: int
    bytes_before: int
    bytes_after: int
    left_out: list[str]
    """What else the input's folder holds, such as the same weights in another format."""


def _size(folder: Path, files: Iterable[str]) -> int:
    return sum((folder / file).stat().st_size for file in files)


class Output(NamedTuple):
    source: Shards
    layout: Layout
    choice: Choice
    recorded: Recipe | None

    def _files(self) -> dict[str, str]:
        """The name of the output's shard for each of the input's."""
        files, stem = self.source.files, self.layout.stem
        if len(files) == 1:
            return {files[0]: f"{stem}.safetensors"}
        return {file: f"{stem}-{index:05}-of-{len(files):05}.safetensors" for index, file in enumerate(files, 1)}

    def _write_shard(self, convert: Converter, file: str, path: Path) -> dict[str, tuple[str, int]]:
        """Convert and write one shard. Returns each tensor's file and size."""
        writing.write_shard(path, tensors := dict(convert(file)), self.source.metadata[file])
        return {name: (path.name, tensor.nbytes) for name, tensor in tensors.items()}

    def _write_rest(self, folder: Path, written: dict[str, tuple[str, int]]) -> list[str]:
        """Write the files beside the shards.

        Returns the names of what was left out. The input's own description of its quantisation is outdated.
        """
        outdated = {*layouts.FILES, layouts.RECIPE} - {reading.CONFIG}
        files = [file for file in reading.companions(self.source.folder) if str(file) not in outdated]
        left_out = [name for name in writing.copy_files(self.source, folder, files) if name not in outdated]
        if (settings := reading.read_json(folder / reading.CONFIG)).pop("quantization_config", None):
            writing.write_json(folder / reading.CONFIG, settings)
        if len(self.source.files) > 1:
            index = {
                "metadata": {"total_size": sum(size for _, size in written.values())},
                "weight_map": {name: file for name, (file, _) in sorted(written.items())},
            }
            writing.write_json(folder / f"{self.layout.stem}.safetensors.index.json", index)
        self.layout.write(folder, self.choice, written)
        if self.recorded:
            layouts.write_recipe(folder, self.recorded)
        return left_out

    def write(
        self, out: Path, prepare: Callable[[], Converter], *, overwrite: bool, progress: writing.Progress, ranks: Ranks
    ) -> Written:
        """Write all of `out`, or nothing. The first rank owns it.

        Every rank calls `prepare`, once `out` is known to be writable.
        """
        source, files = self.source.folder, self._files()
        before = _size(source, files)
        written: dict[str, tuple[str, int]] = {}
        with contextlib.ExitStack() as owning:

            def start() -> Path:
                draft = writing.new_folder(out, source, overwrite=overwrite)
                return owning.enter_context(draft) if ranks.leads else out

            def write_share() -> list[dict[str, tuple[str, int]]]:
                share = progress(ranks.share(list(files)))
                return [self._write_shard(convert, file, folder / files[file]) for file in share]

            def finish() -> tuple[int, list[str]]:
                with owning:
                    if not ranks.leads:
                        return 0, []
                    return _size(folder, files.values()), self._write_rest(folder, written)

            folder, convert = ranks.gather(start)[0], prepare()
            for share in ranks.gather(write_share):
                written |= {tensor: place for shard in share for tensor, place in shard.items()}
            return Written(len(files), before, *ranks.gather(finish)[0])
