"""Finding a Hugging Face checkpoint, in a folder or on the hub, and reading the files beside its weights."""

import codecs
import contextlib
import dataclasses
import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from uncann.obfuscation import paths

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
GENERATION, TEMPLATES = "generation_config.json", "additional_chat_templates"
_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja"]
_PAPERS = ["*.md", "LICENSE*", "NOTICE*"]
_READ_BY_TRANSFORMERS = [GENERATION, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_READ_BY_TRANSFORMERS += ["added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"]
_OPENED_BY_TRANSFORMERS = ["tokenizer.model", "tekken.json", "tiktoken.model"]

MAX_SETTINGS_BYTES = 128 << 20
"""Several times the tokenizer of a vocabulary of 256,000."""

TO_RUN = [*_SETTINGS, "model*.safetensors", "quant_model_weights*.safetensors"]
TO_CONVERT = [*TO_RUN, *_PAPERS]

_Record = TypeVar("_Record")


@contextlib.contextmanager
def blaming(name: str | Path) -> Iterator[None]:
    """A context in which any error becomes a ValueError that names the model or the file.

    transformers and its parsers raise a dozen kinds of error for a damaged file.
    """
    try:
        yield
    except KeyError as error:  # its text is the bare key
        raise ValueError(f"cannot load {name}: {error} is unknown or missing") from error
    except MemoryError:  # which has no text, and may not be the file's fault
        raise
    except Exception as error:
        raise ValueError(f"cannot load {name}: {error}") from error


def find_folder(name: str | Path, files: list[str]) -> Path:
    """A local folder as it is. Of a model on the hub, the files that match these patterns are downloaded.

    A file that is named in full may be absent, but not unreadable.
    """
    if paths.is_folder(Path(name)):
        for file in (file for file in files if "*" not in file):
            paths.has_file(Path(name, file))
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
    if not paths.has_file(path):
        raise FileNotFoundError(f"cannot read {path}: there is no such file")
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


def read_record(
    path: Path, format: str | Mapping[str, Mapping[str, Any]], kind: type[_Record], **parsers: Callable[[str, Any], Any]
) -> _Record | None:
    """One of uncann's own files as the dataclass `kind`, or None if it is absent. Unknown fields are ignored.

    A field that has a parser is what that makes of its name and its value. Several formats come as a mapping, each to
    the values of the fields that it may lack.
    """
    if not paths.exists(path):
        return None
    record, names = read_json(path), [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    formats = {format: {}} if isinstance(format, str) else format
    if (found := record.get("format")) not in list(formats):
        known = " or ".join(map(repr, formats))
        raise ValueError(f"{path} must have the format {known}, got {reprlib.repr(found)}: it may need a newer uncann")
    record = {**formats[str(found)], **record}
    if missing := [name for name in names if name not in record]:
        raise ValueError(f"{path} is damaged: it lacks {missing[0]}")
    try:
        record |= {name: parse(name, record[name]) for name, parse in parsers.items()}
        return kind(*(record[name] for name in names))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _templates(folder: Path) -> list[Path]:
    return [path for path in paths.listing(folder / TEMPLATES) if path.suffix == ".jinja"]


def check_settings(folder: Path, names: Iterable[str] = _READ_BY_TRANSFORMERS) -> None:
    """Check the files that transformers reads for itself.

    It would drop a faulty generation config in silence, put a template's byte-order mark into every prompt, and not say
    which of a tokenizer's files is at fault.
    """
    for path in (*(folder / name for name in _OPENED_BY_TRANSFORMERS), *_templates(folder)):
        paths.has_file(path)
    for path in filter(paths.exists, (folder / name for name in names)):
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
    return sorted(
        path.relative_to(folder)
        for path in (*paths.listing(folder), *_templates(folder))
        if any(fnmatchcase(path.name, pattern) for pattern in _SETTINGS + _PAPERS)
        and not (path.name.startswith(".") or path.name.endswith(".index.json") or paths.is_folder(path))
        and paths.has_file(path)
    )
