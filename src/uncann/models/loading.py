"""`load`: a Hugging Face model from a folder or the hub, plain, MX or obfuscated. Its own code is never run."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from uncann.models import architecture, layouts, packed, unlocking, vocabulary
from uncann.models import manifest as manifests
from uncann.models.layouts.layout import Source
from uncann.models.naming import Naming
from uncann.models.reading import CONFIG, INDEX, TO_RUN, blaming, check_settings, find_folder, read_json
from uncann.models.shards import Shards
from uncann.runtime.checks import FLOATS, check_choice

_building = threading.RLock()
"""transformers sets PyTorch's default dtype while it builds a model. Two threads at once would leave it changed."""
os.register_at_fork(after_in_child=_building._at_fork_reinit)  # type: ignore[attr-defined]


class Checkpoint(NamedTuple):
    model: Any
    tokenizer: Any
    shards: Shards


class Description(NamedTuple):
    config: Any
    manifest: manifests.Manifest | None
    layout: Source | None


def describe(name: str | Path, among: Mapping[str, str] | None = None) -> Description:
    """Describe a model from its small files, so that it can be refused before gigabytes are downloaded."""
    folder = find_folder(name, [*layouts.FILES, manifests.FILE])
    settings = read_json(folder / CONFIG)
    layout = layouts.find_layout(folder)
    architecture.check_architecture(settings.get("model_type"), str(name), among)
    settings.pop("quantization_config", None)
    config = architecture.read_config(folder, settings)
    if manifest := manifests.read_manifest(folder):
        manifest.check_fits(config)
    return Description(config, manifest, layout)


@contextlib.contextmanager
def _opening(name: str | Path, folder: Path) -> Iterator[None]:
    """A context in which an error of transformers names the file at fault.

    For some models transformers reads the config and the index again, and then fails on a byte-order mark.
    """
    try:
        with blaming(name):
            yield
    except ValueError:
        check_settings(folder, [CONFIG, INDEX])
        raise


def read_tokenizer(folder: Path, config: Any) -> Any:
    with _opening(f"the tokenizer of {folder}", folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        tokenizer("")  # some damaged settings show only in use
    return tokenizer


def _read_model(name: str | Path, shards: Shards, config: Any, dtype: torch.dtype | None, *, whole: bool) -> Any:
    shards.check_unquantised()
    if shards.indexed and "metadata" not in read_json(shards.folder / INDEX):
        raise ValueError(f'{shards.folder / INDEX} must have "metadata", which transformers needs: {{}} will do')
    with blaming(shards.folder / CONFIG):  # for a setting that cannot be built
        naming = Naming(config)
    if naming.stacks:  # transformers would fail to stack the experts, and name none of them
        naming.require(shards)
    packed.read_generation(shards.folder)  # transformers would not say that a bad value is in this file
    with _opening(name, shards.folder):
        # Not the class's own method, which in Qwen2.5-Omni also unpickles a file of voices.
        model, report = transformers.PreTrainedModel.from_pretrained.__func__(
            type(naming.model),
            shards.folder,
            config=naming.model_config,
            dtype=dtype or "auto",
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"cannot load {name}: it lacks {len(missing)} of its tensors, such as {missing[0]}")
    if misfits := sorted(report["mismatched_keys"]):
        key, stored, expected = misfits[0]
        raise ValueError(f"cannot load {name}: by its config, {key} must be {tuple(expected)}, got {tuple(stored)}")
    if whole and report["unexpected_keys"]:
        shards.check_unused(naming.unused(shards.entries))
    return model


def load_pretrained(
    name: str | Path, dtype: torch.dtype | None, device: torch.device, group: Any = None, *, whole: bool = False
) -> Checkpoint:
    """`load`, with what `uncann eval` needs besides. With `whole`, the configuration must leave no tensor unused."""
    config, manifest, layout = describe(name)
    crossing, table = unlocking.open_crossing(manifest, group), unlocking.token_table(manifest)
    shards = Shards(find_folder(name, TO_RUN), layout.stem if layout else "model")
    manifests.check_marks(shards, manifest)
    check_settings(shards.folder)
    tokenizer = read_tokenizer(shards.folder, config)
    with _building:
        if layout:
            model = packed.read_model(shards, layout, config, dtype, device)
        else:
            model = _read_model(name, shards, config, dtype, whole=whole)
    if crossing:
        crossing.attach(model)
    if table:
        vocabulary.renumber_tokenizer(tokenizer, table)
        vocabulary.renumber_generation(model.generation_config, table)
    return Checkpoint(model.to(device).eval(), tokenizer, shards)


def load(
    name_or_folder: str | Path,
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    group: Any = None,
) -> tuple[Any, Any]:
    """A causal language model of transformers and its tokenizer, ready for `generate`.

    An MX checkpoint comes back patched, and its weights stay packed throughout. It may be of compressed-tensors,
    msModelSlim, gpt-oss, DeepSeek-V4, Quark or ModelOpt.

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
        torch.empty(0, device=(place := torch.device(device)))
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # which depends on the device's type
        raise ValueError(f"device must be one that PyTorch can use here, such as 'cpu', got {device!r}") from error
    model, tokenizer, _ = load_pretrained(name_or_folder, dtype, place, group)
    return model, tokenizer
