"""Opening a Hugging Face model from a folder or the hub: safetensors only, and never the model's own code."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from uncann.models.patching import check_architecture

_FILES = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja"]


class Checkpoint(NamedTuple):
    model: Any
    tokenizer: Any
    stored_bits: int
    """The width of a weight in the files, whatever dtype it was loaded as."""


def _folder(name: str, files: list[str]) -> Path:
    if Path(name).is_dir():
        return Path(name)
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


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} must be JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    return config


def _stored_bits(folder: Path) -> int:
    with safetensors.safe_open(min(folder.glob("model*.safetensors")), "pt") as file:
        largest = max(map(file.get_slice, file.keys()), key=lambda tensor: math.prod(tensor.get_shape()))
        return 8 * largest[:1].itemsize


def load_pretrained(name: str, dtype: torch.dtype, device: torch.device) -> Checkpoint:
    """Raises ValueError or OSError, with the cause, for a model that cannot be used."""
    settings = _read_config(_folder(name, ["config.json"]) / "config.json")
    check_architecture(settings.get("model_type"), name)  # before gigabytes are downloaded
    if settings.get("quantization_config"):
        raise ValueError(f"model must not be quantised already, but {name} has a quantization_config")
    folder = _folder(name, _FILES)
    try:
        config = transformers.AutoConfig.for_model(**settings)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:  # transformers and its parsers raise a dozen kinds for a damaged file
        raise ValueError(f"cannot load {name}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"cannot load {name}: it lacks {len(missing)} of its tensors, such as {missing[0]}")
    if misfits := sorted(report["mismatched_keys"]):
        key, stored, expected = misfits[0]
        raise ValueError(f"cannot load {name}: by its config, {key} must be {tuple(expected)}, got {tuple(stored)}")
    return Checkpoint(model.to(device).eval(), tokenizer, _stored_bits(folder))
