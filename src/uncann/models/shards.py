"""A checkpoint's weights: safetensors only, read a tensor at a time."""

import contextlib
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from uncann.models.reading import CONFIG, read_json
from uncann.obfuscation import paths

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
HARMLESS = re.compile(
    r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids|masked_bias|_extra_state)"
    r"|(model\.)?(v_head|value_head|score|mtp|mtp_layers)\..+"
)
"""Tensors that no language model's logits depend on: buffers that were once saved, and heads for other tasks."""


class HeaderEntry(NamedTuple):
    """What a shard's header says of a tensor."""

    file: str
    dtype: str
    """The dtype's name in safetensors: "BF16", "F8_E4M3", "U8"."""
    shape: tuple[int, ...]


class Shards:
    """A folder's weights. Opening reads the headers alone, and refuses files that are absent, cut short or at odds.

    Attributes:
        entries: Each tensor, by name.
        metadata: Each shard's, by the file's name.
        index: The name of the file that lists the shards, where there are several.
        indexed: Whether it does.
    """

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self.folder, self._single = folder, f"{stem}.safetensors"
        self.entries: dict[str, HeaderEntry] = {}
        self.metadata: dict[str, dict[str, str]] = {}
        self.index = f"{self._single}.index.json"
        self.indexed = not paths.exists(folder / self._single)  # transformers, too, prefers the single file
        listed = self._read_index() if self.indexed else {}
        for file in sorted(set(listed.values())) or [self._single]:
            self._read_header(file)
        for name, file in listed.items():
            if name not in self.entries:
                raise ValueError(f"cannot load {folder / file}: it lacks {name}, which the index says it holds")
        if not self.entries:
            raise ValueError(f"cannot load {folder / self._single}: it holds no tensors")

    def _read_index(self) -> dict[str, str]:
        if not paths.exists(path := self.folder / self.index):
            pickled = sorted(found.name for pattern in _PICKLES for found in self.folder.glob(pattern))
            cause = f", but only {pickled[0]}, and pickled weights are never read" if pickled else ""
            raise ValueError(f"cannot load {self.folder}: it has no {self._single} or {path.name}{cause}")
        listed = read_json(path).get("weight_map")
        if not isinstance(listed, dict) or not listed:
            raise ValueError(f"{path} must have a weight_map from tensors to files")
        for file in listed.values():
            if not isinstance(file, str) or Path(file).name != file or not file.endswith(".safetensors"):
                raise ValueError(f"{path} must name safetensors files in its own folder, got {file!r}")
        return listed

    @contextlib.contextmanager
    def _open(self, file: str) -> Iterator[Any]:
        """Open a shard without a mapping, whose pages would stay in the process beside the tensors made from them."""
        if not paths.has_file(path := self.folder / file):  # safetensors calls every fault a missing file
            raise ValueError(f"cannot load {path}: there is no such file")
        try:
            with safetensors.safe_open(path, "pt", backend="pread") as shard:
                yield shard
        except safetensors.SafetensorError as error:
            with path.open("rb") as raw:
                is_pointer = raw.read(23) == b"version https://git-lfs"
            cause = (
                "it is a Git LFS pointer: run git lfs pull" if is_pointer else f"it is cut short or damaged ({error})"
            )
            raise ValueError(f"cannot load {path}: {cause}") from error

    def _read_header(self, file: str) -> None:
        with self._open(file) as shard:
            self.metadata[file] = shard.metadata() or {}
            for name in shard.offset_keys():
                if name in self.entries:
                    raise ValueError(f"cannot load {self.folder / file}: {name} is in {self.entries[name].file} too")
                header = shard.get_slice(name)
                self.entries[name] = HeaderEntry(file, header.get_dtype(), tuple(header.get_shape()))

    @property
    def files(self) -> list[str]:
        return list(self.metadata)

    @property
    def float_dtype(self) -> torch.dtype:
        """The dtype of the largest tensor that is not quantised."""
        floats = [entry for entry in self.entries.values() if entry.dtype in FLOAT_DTYPES]
        return FLOAT_DTYPES[max(floats, key=lambda entry: math.prod(entry.shape)).dtype] if floats else torch.float32

    @property
    def stored_bits(self) -> float:
        """The mean width of a weight, over the decoder's linear layers that are not quantised."""
        linears = (entry for name, entry in self.entries.items() if name.endswith(("_proj.weight", "_proj")))
        floats = [(math.prod(shape), FLOAT_DTYPES[dtype]) for _, dtype, shape in linears if dtype in FLOAT_DTYPES]
        return 8 * sum(count * dtype.itemsize for count, dtype in floats) / (sum(count for count, _ in floats) or 1)

    def read(self, file: str, among: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """A shard's tensors, largest first, so that the largest temporaries come while little else is held."""
        among = self.entries if among is None else among
        names = [name for name, entry in self.entries.items() if entry.file == file and name in among]
        with self._open(file) as shard:
            for name in sorted(names, key=lambda name: -math.prod(self.entries[name].shape)):
                yield name, shard.get_tensor(name)

    def check_unquantised(self) -> None:
        """Refuse weights that are not floats.

        Codes that have lost their description would be taken for values. Masks and tables may be integers.
        """
        for name, entry in self.entries.items():
            if entry.dtype not in FLOAT_DTYPES and re.search(r"weight|\.codes$|_blocks$", name):
                path = self.folder / entry.file
                raise ValueError(f"model must not be quantised already, but {name} in {path} is {entry.dtype}")

    def check_unused(self, names: Iterable[str]) -> None:
        """Refuse these tensors, for which the configuration has no place, unless they are harmless."""
        if unused := sorted(name for name in names if not HARMLESS.fullmatch(name)):
            # transformers reports some under names of its own
            path = self.folder / self.entries[unused[0]].file if unused[0] in self.entries else self.folder
            raise ValueError(
                f"cannot load {path}: {CONFIG} must describe the whole model, but leaves {len(unused)} of its tensors "
                f"unused, such as {unused[0]}"
            )

    def require_names(self, names: Iterable[str]) -> None:
        if missing := sorted({name for name in names if name not in self.entries}):
            path = self.folder / (self.index if self.indexed else self._single)
            raise ValueError(f"cannot load {path}: it lacks {len(missing)} of its tensors, such as {missing[0]}")

    def require(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Check that these tensors are here, in these shapes."""
        self.require_names(shapes)
        for name, shape in shapes.items():
            if (entry := self.entries[name]).shape != tuple(shape):
                path = self.folder / entry.file
                raise ValueError(f"cannot load {path}: by its config, {name} must be {tuple(shape)}, got {entry.shape}")
