"""The text that a model is evaluated or calibrated on."""

import unicodedata
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uncann.obfuscation import paths

MAX_TEXT_BYTES = 8 << 20
"""Two million tokens or so. Tokenizers take about a hundred times a text's size in memory."""


def read_text(path: Path | None) -> str:
    """A UTF-8 file, or the prose that ships with the package. It is normalised to NFC and "\\n", and stripped."""
    if path is not None and not paths.exists(path):  # it may be a pipe
        raise FileNotFoundError(f"cannot read {path}: there is no such file")
    source = resources.files("uncann.models") / "prose.txt" if path is None else path
    try:
        with source.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} must be UTF-8 text, but has the byte {error.object[error.start]:#04x}; save it as UTF-8"
        ) from error
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} must be at most {MAX_TEXT_BYTES >> 20} MiB; use a part of it")
    if "\0" in text:
        raise ValueError(f"{path} must be UTF-8 text, but has NUL bytes, as UTF-16 does; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} must hold some text, but is blank")
    return unicodedata.normalize("NFC", text.strip())


def token_windows(tokenizer: Any, text: str, context: int, max_tokens: int | None = None) -> list[Tensor]:
    """Runs of at most `context` tokens. All but the first of each are to be predicted, and none of the text twice.

    Each starts with the tokenizer's start token if it uses one, and otherwise with the last token of the run before.
    """
    tokens = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    if tokenizer.bos_token_id in tokenizer("")["input_ids"]:
        start, rest = [tokenizer.bos_token_id], tokens[:max_tokens]
        runs = [start + rest[first : first + context - 1] for first in range(0, len(rest), context - 1)]
    else:
        tokens = tokens[: max_tokens and max_tokens + 1]
        runs = [tokens[first : first + context] for first in range(0, len(tokens) - 1, context - 1)]
    if not runs:
        raise ValueError(f"the text must have at least 2 tokens, but the model's tokenizer makes {len(tokens)} of it")
    return [torch.tensor(run) for run in runs]
