"""Reading a Hugging Face checkpoint from a folder or the hub: safetensors only, a tensor at a time."""

import codecs
import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors
import torch
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from torch import Tensor

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
GENERATION = "generation_config.json"
FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja"]
_PAPERS = ["*.md", "LICENSE*", "NOTICE*"]
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
_READ_BY_TRANSFORMERS = [GENERATION, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_READ_BY_TRANSFORMERS += ["added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"]

MAX_SETTINGS_BYTES = 128 << 20
"""Several times the tokenizer of a vocabulary of 256,000."""

TO_RUN = [*_SETTINGS, "model*.safetensors", "quant_model_weights*.safetensors"]
TO_CONVERT = [*TO_RUN, *_PAPERS]


@contextlib.contextmanager
def blaming(name: str | Path) -> Iterator[None]:
    """transformers and its parsers raise a dozen kinds of error for a damaged file."""
    try:
        yield
    except KeyError as error:  # its text is the bare key
        raise ValueError(f"cannot load {name}: {error} is unknown or missing") from error
    except Exception as error:
        raise ValueError(f"cannot load {name}: {error}") from error


def find_folder(name: str | Path, files: list[str]) -> Path:
    """A local folder as it is. Of a model on the hub, the files that match these patterns are downloaded."""
    if Path(name).is_dir():
        return Path(name)
    name = str(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except HFValidationError as error:
        raise ValueError(f"model must be a folder or a name on the Hugging Face hub, got {name!r}") from error
    except LocalEntryNotFoundError as error:
        raise ValueError(
            f"cannot reach the Hugging Face hub for {name!r}, which is no folder and not cached"
        ) from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        raise ValueError(f"model {name!r} is no folder, and the Hugging Face hub refused it (HTTP {status})") from error


def _read_settings(path: Path) -> bytes:
    with path.open("rb") as file:
        if len(data := file.read(MAX_SETTINGS_BYTES + 1)) > MAX_SETTINGS_BYTES:
            raise ValueError(f"{path} must be at most {MAX_SETTINGS_BYTES >> 20} MiB, but is larger")
    return data


def read_json(path: Path) -> dict[str, Any]:
    data = _read_settings(path)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} must be JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value


def check_settings(folder: Path) -> None:
    """The files that transformers reads for itself.

    It would drop a faulty generation config in silence, put a template's byte-order mark into every prompt, and not say
    which of a tokenizer's files is at fault.
    """
    for path in filter(Path.exists, (folder / name for name in _READ_BY_TRANSFORMERS)):
        if (data := _read_settings(path)).startswith(codecs.BOM_UTF8):
            raise ValueError(
                f"{path} must have no byte-order mark, which transformers misreads: save it as plain UTF-8"
            )
        try:
            data.decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} must be UTF-8, but has the byte {data[error.start]:#04x}") from error
        if path.suffix == ".json":
            read_json(path)


def companions(folder: Path) -> list[Path]:
    """What goes with the weights: the configuration, the tokenizer, chat templates, the model card and the licence.

    They are chosen by name, so that a second copy of the weights in another format never travels along.
    """
    files = [*folder.iterdir(), *folder.glob("additional_chat_templates/*.jinja")]
    return sorted(
        path.relative_to(folder)
        for path in files
        if path.is_file()
        and any(fnmatchcase(path.name, pattern) for pattern in _SETTINGS + _PAPERS)
        and not (path.name.startswith(".") or path.name.endswith(".index.json"))
    )


class Entry(NamedTuple):
    """What a shard's header says of a tensor."""

    file: str
    dtype: str
    """As safetensors spells it: "BF16", "F8_E4M3", "U8"."""
    shape: tuple[int, ...]


class Shards:
    """A folder's weights. Opening reads the headers alone, and refuses files that are absent, cut short or at odds.

    Attributes:
        entries: Each tensor, by name.
        metadata: Each shard's, by the file's name.
        indexed: Whether an index lists the shards.
    """

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self.folder, self._single = folder, f"{stem}.safetensors"
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, dict[str, str]] = {}
        self.indexed = not (folder / self._single).exists()  # transformers, too, prefers the single file
        listed = self._read_index() if self.indexed else {}
        for file in sorted(set(listed.values())) or [self._single]:
            self._read_header(file)
        for name, file in listed.items():
            if name not in self.entries:
                raise ValueError(f"cannot load {folder / file}: it lacks {name}, which the index says it holds")
        if not self.entries:
            raise ValueError(f"cannot load {folder / self._single}: it holds no tensors")

    def _read_index(self) -> dict[str, str]:
        if not (path := self.folder / f"{self._single}.index.json").exists():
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
        """Without a mapping, whose pages would stay in the process beside the tensors that were made from them."""
        if not (path := self.folder / file).is_file():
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
                self.entries[name] = Entry(file, header.get_dtype(), tuple(header.get_shape()))

    @property
    def files(self) -> list[str]:
        return list(self.metadata)

    @property
    def float_dtype(self) -> torch.dtype:
        """That of the largest tensor that is not quantised."""
        floats = [entry for entry in self.entries.values() if entry.dtype in FLOAT_DTYPES]
        return FLOAT_DTYPES[max(floats, key=lambda entry: math.prod(entry.shape)).dtype] if floats else torch.float32

    @property
    def stored_bits(self) -> int:
        return 8 * self.float_dtype.itemsize

    def read(self, file: str) -> Iterator[tuple[str, Tensor]]:
        """A shard's tensors, largest first, so that the largest temporaries come while little else is held."""
        names = [name for name, entry in self.entries.items() if entry.file == file]
        with self._open(file) as shard:
            for name in sorted(names, key=lambda name: -math.prod(self.entries[name].shape)):
                yield name, shard.get_tensor(name)

    def check_unquantised(self) -> None:
        """Codes that have lost their description would be taken for values. Masks and tables may be integers."""
        for name, entry in self.entries.items():
            if entry.dtype not in FLOAT_DTYPES and re.search(r"weight|\.codes$|_blocks$", name):
                path = self.folder / entry.file
                raise ValueError(f"model must not be quantised already, but {name} in {path} is {entry.dtype}")

    def require_names(self, names: Iterable[str]) -> None:
        if missing := sorted(set(names) - set(self.entries)):
            path = self.folder / (f"{self._single}.index.json" if self.indexed else self._single)
            raise ValueError(f"cannot load {path}: it lacks {len(missing)} of its tensors, such as {missing[0]}")

    def require(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """These tensors must be here, in these shapes."""
        self.require_names(shapes)
        for name, shape in shapes.items():
            if (entry := self.entries[name]).shape != tuple(shape):
                path = self.folder / entry.file
                raise ValueError(f"cannot load {path}: by its config, {name} must be {tuple(shape)}, got {entry.shape}")
