"""A checkpoint against its configuration: the classes that can load it, and whether it has all that they need."""

import collections
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from uncann.models.fusion import EXPERT
from uncann.models.naming import Naming
from uncann.models.patching import ARCHITECTURES
from uncann.models.reading import CONFIG, blaming
from uncann.models.rehearsal import CANNOT_LOAD, Reader, auto_classes, model_classes
from uncann.models.shards import Shards


class Architecture(NamedTuple):
    readers: list[Reader]
    """The one that uses most of the checkpoint is first."""
    dtype: torch.dtype
    warnings: list[str]
    naming: Naming | None = None
    """Of the model that `load` makes, if transformers can build it."""


def check_experts(shards: Shards) -> None:
    """Check that each of a layer's experts has the tensors that the others have."""
    parts, counts = collections.defaultdict(set), collections.Counter[str]()
    for found in filter(None, map(EXPERT.fullmatch, shards.entries)):
        parts[found[1]].add(found[3])
        counts[found[1]] = max(counts[found[1]], min(int(found[2]), len(shards.entries)) + 1)
    names = [f"{layer}.{index}.{part}" for layer in parts for index in range(counts[layer]) for part in parts[layer]]
    shards.require_names(names)


def _kind(name: str) -> str:
    return re.sub(r"\d+", "", name)


def find_flaws(shards: Shards, reader: Reader, names: list[str]) -> list[str]:
    """What the input lacks, given that it is written under these names.

    A gap among tensors of one kind is damage. A kind that is absent may be a model with code of its own.
    """
    missing, kinds = reader.missing(names), set(map(_kind, reader.fed_by(names)))
    parameters = dict(reader.model.named_parameters())
    shards.require_names(name for name in missing if name in parameters and _kind(name) in kinds)
    flaws = [f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}"] if missing else []
    for name, entry in shards.entries.items():
        place = reader.place(name)
        if place and not place.converter and entry.shape != (shape := tuple(reader.state[place.parameters[0]].shape)):
            flaws.append(f"by its config, {name} must be {shape}, but is {entry.shape}")
    return [f"{CANNOT_LOAD}, nor the input: {flaw}" for flaw in flaws[:1]]


def _untagged(record: dict[str, Any]) -> Any:
    """Decode a JSON object that may stand for a float.

    JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`.
    """
    return float(record["__float__"]) if record.keys() == {"__float__"} else record


def read_config(folder: Path, settings: dict[str, Any]) -> Any:
    """The configuration of a decoder-only model, whose type transformers must know."""
    with blaming(folder / CONFIG):
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings), object_hook=_untagged))
    if config.is_encoder_decoder:
        raise ValueError(f"model must be decoder-only, but {folder / CONFIG} is an encoder-decoder's")
    return config


def context_limit(config: Any) -> int | None:
    """The most tokens that the model takes at once. Recurrent models, and those with ALiBi, may have no limit."""
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    if not (limit := next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)):
        return None
    is_offset = "roberta" in text.model_type or text.model_type in ("camembert", "data2vec-text", "xmod")
    return limit - text.pad_token_id - 1 if is_offset else limit  # their positions start after the padding's


def check_architecture(model_type: Any, name: str, among: Mapping[str, str] | None = None) -> None:
    """Check that a model generates text with transformers' own code, and is one of `among` if that is given."""
    got = f"{name} (model_type {model_type!r})"
    if among is not None and not (isinstance(model_type, str) and model_type in among):
        raise ValueError(f"model must be one of {', '.join(among.values())}, got {got}")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"model must be one that transformers knows, as a model's own code is never run, got {got}")
    if not auto_classes(transformers.CONFIG_MAPPING[model_type]):
        raise ValueError(f"model must be one that generates text, got {got}")


def examine(shards: Shards, settings: dict[str, Any]) -> Architecture:
    model_type = settings.get("model_type")
    unchecked = "so the layers were chosen by their names alone, and whether the output loads was not checked"
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        return Architecture([], shards.float_dtype, [f"transformers does not know this architecture, {unchecked}"])
    config = read_config(shards.folder, settings)
    naming = None
    if model_type in ARCHITECTURES:
        with blaming(shards.folder / CONFIG):
            naming = Naming(config)
        naming.require(shards)
    used, fault = {}, "it has no class that generates text with it"
    for model_class in model_classes(config):
        try:
            reader = Reader(model_class, config)
            used[reader] = sum(reader.place(name) is not None for name in shards.entries)
        except Exception as error:  # a model's own code raises what it likes, as for a package that it needs
            fault = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    readers = sorted(used, key=used.__getitem__, reverse=True)
    warnings = [] if readers else [f"transformers cannot build this model ({fault}), {unchecked}"]
    if naming is None and any(type(reader.model) is model_classes(config)[0] for reader in readers):
        naming = Naming(config)
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else shards.float_dtype
    return Architecture(readers, dtype, warnings, naming)
