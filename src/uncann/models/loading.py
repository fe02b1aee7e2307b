"""`load`: a Hugging Face model from a folder or the hub, plain or obfuscated. The model's own code is never run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from uncann.models import manifest as manifests
from uncann.models import unlocking, vocabulary
from uncann.models.patching import check_architecture
from uncann.models.reading import CONFIG, TO_RUN, Shards, find_folder, read_json
from uncann.runtime.checks import FLOATS, check_choice


class Checkpoint(NamedTuple):
    model: Any
    tokenizer: Any
    stored_bits: int
    """The width of a weight in the files, whatever dtype it was loaded as."""


@contextlib.contextmanager
def blaming(name: str | Path) -> Iterator[None]:
    """transformers and its parsers raise a dozen kinds of error for a damaged file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot load {name}: {error}") from error


def describe(name: str | Path) -> tuple[Any, manifests.Manifest | None]:
    """A model's config and manifest, so that it can be refused before gigabytes are downloaded."""
    folder = find_folder(name, [CONFIG, manifests.FILE])
    settings = read_json(folder / CONFIG)
    check_architecture(settings.get("model_type"), str(name))
    if settings.get("quantization_config"):
        raise ValueError(f"model must not be quantised already, but {name} has a quantization_config")
    with blaming(name):
        config = transformers.AutoConfig.for_model(**settings)
    if manifest := manifests.read_manifest(folder):
        manifest.check_fits(config)
    return config, manifest


def read_tokenizer(folder: Path, config: Any) -> Any:
    with blaming(f"the tokenizer of {folder}"):
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _read_model(name: str | Path, folder: Path, config: Any, dtype: torch.dtype | None) -> Any:
    with blaming(name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"cannot load {name}: it lacks {len(missing)} of its tensors, such as {missing[0]}")
    if misfits := sorted(report["mismatched_keys"]):
        key, stored, expected = misfits[0]
        raise ValueError(f"cannot load {name}: by its config, {key} must be {tuple(expected)}, got {tuple(stored)}")
    return model


def load_pretrained(name: str | Path, dtype: torch.dtype | None, device: torch.device, group: Any = None) -> Checkpoint:
    """`load`, with what `uncann eval` needs besides."""
    config, manifest = describe(name)
    crossing, table = unlocking.open_crossing(manifest, group), unlocking.token_table(manifest)
    shards = Shards(find_folder(name, TO_RUN))
    manifests.check_marks(shards, manifest)
    tokenizer, model = read_tokenizer(shards.folder, config), _read_model(name, shards.folder, config, dtype)
    if crossing:
        crossing.attach(model)
    if table:
        vocabulary.renumber_tokenizer(tokenizer, table)
        vocabulary.renumber_generation(model.generation_config, table)
    return Checkpoint(model.to(device).eval(), tokenizer, shards.stored_bits)


def load(
    name_or_folder: str | Path,
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    group: Any = None,
) -> tuple[Any, Any]:
    """A Llama, Mistral, Qwen2 or Qwen3 and its tokenizer, ready for `generate`.

    An obfuscated model is connected to the key service, and is refused unless that holds its keys. With a data key,
    the tokenizer takes and gives the model's shuffled ids.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder, with safetensors weights.
        dtype: bfloat16, float16 or float32. By default, the checkpoint's own.
        device: Where to run the model.
        group: A `torch.distributed` process group, whose ranks share an obfuscated model's slices. They must all run
            the same inputs. By default this process transforms every slice.

    Raises:
        ValueError, OSError: With the cause, for a model that cannot be used.
    """
    if not isinstance(name_or_folder, str | Path):
        raise TypeError(f"name_or_folder must be a str or a Path, got {type(name_or_folder).__name__}")
    if dtype is not None:
        check_choice("dtype", dtype, FLOATS)
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be one of PyTorch's, such as 'cpu' or 'cuda:0', got {device!r}") from error
    model, tokenizer, _ = load_pretrained(name_or_folder, dtype, place, group)
    return model, tokenizer
