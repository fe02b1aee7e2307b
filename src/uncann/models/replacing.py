"""What an output may take the place of: nothing, an empty folder or, when asked, a checkpoint and no more."""

import contextlib
import filecmp
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from uncann.models.reading import CONFIG, TEMPLATES, companions, read_json
from uncann.obfuscation import keys, paths

_STEMS = r"(model|pytorch_model|tf_model|flax_model|consolidated|quant_model_weights?)"
_WEIGHTS = re.compile(rf"{_STEMS}(\.(fp16|bf16|fp32))?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)")
_INDEX = re.compile(rf"{_STEMS}\.(safetensors|bin|h5|msgpack)\.index(\.(fp16|bf16|fp32))?\.json")
_OURS = ("mx_recipe.json", "obfuscation.json")
# As transformers, its Trainer, the hub, the other quantisers and uncann name them.
_PARTS = re.compile(
    "|".join(
        [
            r"((generation|tokenizer|processor|preprocessor|video_preprocessor|quantization|quantize)_)?config\.json",
            r"(tokenizer|special_tokens_map|added_tokens|vocab|chat_template|tekken)\.json",
            r"(merges|vocab)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model(\.v\d+)?",
            rf"chat_template\.jinja|{TEMPLATES}(/[^/]+\.jinja)?",
            r"quant_model_description\.json|\.gitattributes|\.DS_Store",
            r"\.cache/huggingface(/(\.gitignore(\.lock)?|CACHEDIR\.TAG|(download|upload|trees)(/.+)?))?",
            *map(re.escape, _OURS),
            _WEIGHTS.pattern,
            _INDEX.pattern,
        ]
    )
)
# These come with other tools' checkpoints. In one of ours, a user wrote any that we did not copy.
_PAPERS = re.compile(
    r"(README|USE_POLICY)\.md|(LICENSE|NOTICE)(-[A-Z]+)?(\.txt|\.md)?|recipe\.yaml|(params|configuration)\.json"
    r"|training_args\.bin|(trainer_state|all_results|train_results|eval_results)\.json"
    r"|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
)
_MARK = "user.uncann.sha256"


def _files(folder: Path) -> Iterator[Path]:
    """A folder's files at any depth, with links and empty folders, and hidden ones last. No link is followed."""
    for path in sorted(paths.listing(folder), key=lambda path: path.name.startswith(".")):
        yield from _files(path) if not path.is_symlink() and path.is_dir() and paths.listing(path) else [path]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _shards(folder: Path) -> set[str]:
    """The names of a folder's files of weights. Under an index they may be any."""
    names = {path.name for path in paths.listing(folder)}
    listed: set[str] = set()
    for index in filter(_INDEX.fullmatch, names):
        with contextlib.suppress(ValueError, OSError, KeyError, AttributeError):  # a damaged one vouches for no file
            listed.update(map(str, read_json(folder / index)["weight_map"].values()))
    return {name for name in names if name in listed or _WEIGHTS.fullmatch(name)}


def mark_copies(folder: Path) -> None:
    """Record which papers and notes came with a new checkpoint, where the file system has extended attributes.

    The configuration's mark tells that the others were made.
    """
    shards = _shards(folder)
    for path in paths.listing(folder):
        is_copy = path.name not in shards and not _PARTS.fullmatch(path.name)
        if sys.platform == "linux" and (is_copy or path.name == CONFIG):
            with contextlib.suppress(OSError):
                os.setxattr(path, _MARK, _digest(path))


def _mark(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return os.getxattr(path, _MARK) if sys.platform == "linux" else None
    return None


def _is_copy(folder: Path, name: Path, source: Path) -> bool:
    """Whether the input has the same file, or it is unchanged since uncann or `hf download` put it here."""
    path, receipt = folder / name, folder / ".cache/huggingface/download" / f"{name}.metadata"
    if path.is_symlink() or not path.is_file():
        return False
    if os.path.isfile(receipt) and path.stat().st_mtime <= receipt.stat().st_mtime:
        return True
    if name in companions(source) and filecmp.cmp(path, source / name, shallow=False):
        return True
    return (mark := _mark(path)) is not None and mark == _digest(path)


def foreign_file(folder: Path, source: Path) -> Path | None:
    """The first file in `folder` that is no part of a checkpoint."""
    shards, names = _shards(folder), (path.relative_to(folder) for path in _files(folder))
    known = [_PARTS] if _mark(folder / CONFIG) else [_PARTS, _PAPERS]
    unknown = (name for name in names if str(name) not in shards and not any(p.fullmatch(str(name)) for p in known))
    return next((folder / name for name in unknown if not _is_copy(folder, name, source)), None)


def _lack(folder: Path) -> str | None:
    """What a folder lacks to be a checkpoint, or None if it is one."""
    if not os.path.lexists(folder / CONFIG):
        return f"no {CONFIG}"
    if not _shards(folder):
        return "no weights"
    if any(paths.exists(folder / name) for name in _OURS):
        return None
    return None if read_json(folder / CONFIG).keys() & {"model_type", "architectures"} else f"no model's {CONFIG}"


def _check_checkpoint(out: Path, source: Path) -> None:
    lost, lack = foreign_file(out, source), _lack(out)
    if lost or lack:
        cause, lost = f"has {lack}" if lack else "holds more", lost or next(_files(out))
        raise ValueError(f"--overwrite replaces only a checkpoint, but {out} {cause}: {lost} would be lost")


def holds(folder: Path, path: Path) -> bool:
    return os.path.exists(path) and paths.real(path).is_relative_to(paths.real(folder))


def holds_input(folder: Path, source: Path) -> bool:
    """Whether a folder holds the input, or what the input's links lead to."""
    return any(holds(folder, path) for path in (source, *filter(Path.is_symlink, paths.listing(source))))


def holds_working_directory(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):  # it has been deleted
        return holds(folder, Path.cwd())
    return False


def check_destination(out: Path, source: Path, *, overwrite: bool) -> Path:
    """Check that `out` is new or empty, or with `overwrite` a checkpoint. Returns its whole path, without links."""
    if not paths.exists(target := paths.destination(out)):
        return target
    if not target.is_dir():
        raise ValueError(f"the output must be a folder, but {out} is a file")
    if os.path.ismount(target):
        raise ValueError(f"the output cannot be the mount point {out}: name a folder inside it")
    if holds_input(target, source):
        raise ValueError(f"the output must not be the input or hold it, got {out}")
    if paths.listing(target):
        if not overwrite:
            raise ValueError(f"{out} exists and is not empty: choose another folder, or pass --overwrite")
        if holds(target, store := keys.directory()):
            raise ValueError(f"the output must not hold the key store, {store}, got {out}")
        _check_checkpoint(out if paths.exists(out) else target, source)
        if holds_working_directory(target):
            raise ValueError(f"--overwrite cannot replace {target}, which holds the working directory: cd out of it")
    paths.check_writable(target)
    return target
