"""`load`: a Hugging Face model from a folder or the hub, plain, MX or obfuscated. Its own code is never run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from uncann.models import experts, layouts, packed, unlocking, vocabulary
from uncann.models import manifest as manifests
from uncann.models.layouts.layout import Layout
from uncann.models.patching import ARCHITECTURES, DENSE, check_architecture
from uncann.models.reading import CONFIG, TO_RUN, Shards, blaming, check_settings, find_folder, read_json
from uncann.models.skeleton import make_skeleton, stored_shapes
from uncann.runtime.checks import FLOATS, check_choice


class Checkpoint(NamedTuple):
    model: Any
    tokenizer: Any
    stored_bits: int
    """The width of a weight in the files, whatever dtype it was loaded as."""


def inspect(
    name: str | Path, among: Mapping[str, str] = ARCHITECTURES
) -> tuple[Any, manifests.Manifest | None, Layout | None]:
    """A model's config, manifest and MX layout, so that it can be refused before gigabytes are downloaded."""
    folder = find_folder(name, [*layouts.FILES, manifests.FILE])
    settings = read_json(folder / CONFIG)
    layout = layouts.find_layout(folder)
    check_architecture(settings.get("model_type"), str(name), among)
    settings.pop("quantization_config", None)
    with blaming(name):
        config = transformers.AutoConfig.for_model(**settings)
    if manifest := manifests.read_manifest(folder):
        manifest.check_fits(config)
    return config, manifest, layout


def describe(name: str | Path) -> tuple[Any, manifests.Manifest | None]:
    """The config and manifest of a model that must be neither quantised nor a mixture of experts."""
    config, manifest, layout = inspect(name, DENSE)
    if layout:
        raise ValueError(f"model must not be quantised already, but the {layout.file} of {name} says that it is")
    return config, manifest


def read_tokenizer(folder: Path, config: Any) -> Any:
    with blaming(f"the tokenizer of {folder}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        tokenizer("")  # some damaged settings show only in use
    return tokenizer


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
    config, manifest, layout = inspect(name)
    crossing, table = unlocking.open_crossing(manifest, group), unlocking.token_table(manifest)
    shards = Shards(find_folder(name, TO_RUN), layout.stem if layout else "model")
    manifests.check_marks(shards, manifest)
    check_settings(shards.folder)
    tokenizer = read_tokenizer(shards.folder, config)
    if layout:
        model = packed.read_model(shards, layout, config, dtype, device)
    else:
        shards.check_unquantised()
        if config.model_type not in DENSE:  # transformers would fail to stack the experts, and name none of them
            skeleton = experts.as_stored(make_skeleton(shards.folder, config), shards.entries)
            shards.require(stored_shapes(skeleton, shards.entries))
        model = _read_model(name, shards.folder, config, dtype)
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
    """A Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE and its tokenizer, ready for `generate`.

    An MX checkpoint, of compressed-tensors or msModelSlim, comes back patched, and its weights stay packed throughout.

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
