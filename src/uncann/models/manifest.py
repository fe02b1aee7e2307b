"""`obfuscation.json`: how a checkpoint was obfuscated, and with which keys. Every later release must read this."""

import dataclasses
import json
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uncann.models.reading import read_record
from uncann.models.shards import Shards
from uncann.obfuscation import limits
from uncann.obfuscation.derivation import FORMAT
from uncann.obfuscation.keys import Kind

FILE = "obfuscation.json"
MARK = "obfuscation"
"""The entry in each shard's metadata that tells of the manifest, should that be lost."""


@dataclass(frozen=True)
class Key:
    """A key's name in the store, and its fingerprint."""

    id: int
    check: str


@dataclass(frozen=True)
class Manifest:
    hidden_size: int
    tp: int
    cmd: int
    coefficient: float
    tokens: int
    """The data key shuffles the ids below this, but for those in `keep`."""
    keep: list[int]
    model_key: Key | None
    data_key: Key | None

    def __post_init__(self) -> None:
        limits.whole("hidden_size", self.hidden_size, 1, limits.MAX_HIDDEN_SIZE * (limits.MAX_RANK + 1))
        limits.whole("tp", self.tp, 1, limits.MAX_RANK + 1)
        limits.whole("cmd", self.cmd, 1, 2)
        limits.share("coefficient", self.coefficient)
        limits.whole("tokens", self.tokens, 1 if self.data_key else 0, limits.MAX_VOCABULARY)
        if not isinstance(self.keep, list) or len(self.keep) > limits.MAX_IDS:
            raise ValueError(f"keep must be a list of at most {limits.MAX_IDS} ids, got {reprlib.repr(self.keep)}")
        for token in self.keep:
            limits.whole("each of keep", token, 0, self.tokens - 1)
        if not self.keys:
            raise ValueError("model_key or data_key must be given, got neither")
        if self.model_key and (self.hidden_size % self.tp or self.width > limits.MAX_HIDDEN_SIZE):
            slices = f"equal slices of at most {limits.MAX_HIDDEN_SIZE}"
            raise ValueError(f"tp must cut the hidden size, {self.hidden_size}, into {slices}, got {self.tp}")

    @property
    def width(self) -> int:
        """The width of one slice of the hidden axis."""
        return self.hidden_size // self.tp

    @property
    def keys(self) -> dict[Kind, Key]:
        both: dict[Kind, Key | None] = {"model": self.model_key, "data": self.data_key}
        return {kind: key for kind, key in both.items() if key}

    def check_key(self, kind: Kind, check: str) -> None:
        if check != (key := self.keys[kind]).check:
            raise ValueError(
                f"{kind} key {key.id} must be the one that this model was obfuscated with, whose check is "
                f"{key.check}, but it is unregistered or another, with the check {check}: see `uncann key list`"
            )

    def check_fits(self, config: Any) -> None:
        if self.hidden_size != config.hidden_size or self.tokens > config.vocab_size:
            raise ValueError(
                f"{FILE} must be this model's, whose hidden size is {config.hidden_size} with {config.vocab_size} "
                f"tokens, but it is for {self.hidden_size} with {self.tokens}"
            )

    def record(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    def write(self, folder: Path) -> None:
        fields = (f'  "{name}": {json.dumps(value)}' for name, value in self.record().items())
        (folder / FILE).write_text("{\n" + ",\n".join(fields) + "\n}\n", encoding="utf-8")


def _key(name: str, value: Any) -> Key | None:
    if value is None:
        return None
    if not isinstance(value, dict) or not re.fullmatch("[0-9a-f]{32}", str(value.get("check"))):
        raise ValueError(f"{name} must be null, or an id and a check of 32 hex digits, got {reprlib.repr(value)}")
    return Key(limits.whole(f"{name}'s id", value.get("id"), 0, limits.MAX_KEY_ID), value["check"])


def read_manifest(folder: Path) -> Manifest | None:
    return read_record(folder / FILE, FORMAT, Manifest, model_key=_key, data_key=_key)


def check_marks(shards: Shards, manifest: Manifest | None) -> None:
    """Refuse obfuscated weights without their manifest. Taken for plain ones, they would load, and talk nonsense."""
    if manifest is None and any(MARK in metadata for metadata in shards.metadata.values()):
        raise ValueError(f"{shards.folder} has obfuscated weights, but their {FILE} is missing")
