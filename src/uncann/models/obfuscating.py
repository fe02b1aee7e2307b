"""Obfuscating a checkpoint and restoring it, shard by shard. Unlike a model that runs, this reads the keys."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from uncann.models import layouts, reading, vocabulary, writing
from uncann.models import manifest as manifests
from uncann.models.loading import describe, read_tokenizer
from uncann.models.manifest import Key, Manifest
from uncann.models.patching import DENSE
from uncann.models.shards import FLOAT_DTYPES, Shards
from uncann.models.skeleton import make_skeleton, stored_shapes
from uncann.models.writing import Progress
from uncann.obfuscation import derivation, keys, paths
from uncann.obfuscation.keys import Kind

Orders: TypeAlias = Mapping[str, Tensor]
"""Permutations by name. One that is absent is the identity."""

# Each kind of tensor, and the order that each of its axes takes.
_LAYER = r"model\.layers\.\d+\."
_READERS, _WRITERS = r"(self_attn\.[qkv]|mlp\.(gate|up))_proj", r"(self_attn\.o|mlp\.down)_proj"
_AXES = {
    r"(model\.embed_tokens|lm_head)\.weight": ("tokens", "outer"),
    rf"{_LAYER}{_READERS}\.weight": ("", "inner"),
    rf"{_LAYER}{_WRITERS}\.(weight|bias)": ("inner", ""),
    rf"({_LAYER}(input|post_attention)_layernorm|model\.norm)\.weight": ("inner", ""),
    rf"{_LAYER}({_READERS}\.bias|self_attn\.[qk]_norm\.weight)": ("", ""),
}
_FREQUENCIES = rf"{_LAYER}self_attn\.rotary_emb\.inv_freq"  # in Llama 2's time these were saved; nothing reads them
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Conversion(NamedTuple):
    manifest: Manifest
    tensors: int
    shards: int
    left_out: list[str]
    """What else the input's folder holds, such as the same weights in another format."""


def rewrite(name: str, tensor: Tensor, orders: Orders) -> Tensor:
    """`tensor[rows][:, columns]`, in one step, which only moves bits."""
    axes = next((axes for pattern, axes in _AXES.items() if re.fullmatch(pattern, name)), ("", ""))
    rows, columns = map(orders.get, axes)
    if columns is None:
        return tensor if rows is None else tensor[rows]
    bits = tensor.view(_INTEGERS[tensor.itemsize])  # on 16-bit floats, `gather` replaces the payloads of NaNs
    moved = bits.gather(1, columns.expand_as(bits)) if rows is None else bits[rows[:, None], columns]
    return moved.view(tensor.dtype)


def _orders(manifest: Manifest, secrets: Mapping[Kind, bytes], vocab_size: int) -> Orders:
    orders = {}
    if key := secrets.get("model"):
        width, cmd = manifest.width, manifest.cmd
        swaps = [derivation.swap(key, width, r, cmd, manifest.coefficient) + r * width for r in range(manifest.tp)]
        orders["outer"] = derivation.shuffle(key, "outer", manifest.hidden_size, cmd)
        orders["inner"] = orders["outer"][np.concatenate(swaps)]
    if key := secrets.get("data"):
        # Row i moves to row t[i]. The rows that pad the embedding past the tokenizer's last id stay.
        table = derivation.tokens(key, manifest.tokens, manifest.keep)
        orders["tokens"] = np.concatenate([np.argsort(table), np.arange(manifest.tokens, vocab_size)])
    return {name: torch.from_numpy(order) for name, order in orders.items()}


def _open_shards(name: str | Path, config: Any, manifest: Manifest | None) -> Shards:
    """Open a model's shards.

    They must hold the architecture's tensors and no others, since any other might index the hidden axis.
    """
    layouts.check_unquantised(reading.find_folder(name, layouts.FILES))
    shards = Shards(reading.find_folder(name, reading.TO_CONVERT))
    manifests.check_marks(shards, manifest)
    shapes = stored_shapes(make_skeleton(shards.folder, config), shards.entries)
    for tensor, entry in shards.entries.items():
        path = shards.folder / entry.file
        if entry.dtype not in FLOAT_DTYPES:
            raise ValueError(f"model must not be quantised already, but {tensor} in {path} is {entry.dtype}")
        known = tensor in shapes and any(re.fullmatch(pattern, tensor) for pattern in _AXES)
        if not (known or re.fullmatch(_FREQUENCIES, tensor)):
            raise ValueError(f"{path} must hold only the tensors of its config's {config.model_type}, got {tensor}")
    shards.require(shapes)
    return shards


def _write(shards: Shards, folder: Path, orders: Orders, mark: dict[str, str], progress: Progress) -> list[str]:
    """Write the rewritten shards and the files beside them. Returns the names of what was left out."""
    copied = [file for file in reading.companions(shards.folder) if file.name != manifests.FILE]
    if shards.indexed:
        copied.append(Path(reading.INDEX))
    left_out = writing.copy_files(shards, folder, copied)
    for file in progress(shards.files):
        metadata = {key: value for key, value in shards.metadata[file].items() if key != manifests.MARK} | mark
        tensors = {name: rewrite(name, tensor, orders) for name, tensor in shards.read(file)}
        writing.write_shard(folder / file, tensors, metadata)
        del tensors
    return [name for name in left_out if name != manifests.FILE]


def _vocabulary(folder: Path, config: Any, keep: Sequence[int]) -> tuple[int, list[int]]:
    """How many ids the data key covers, and which of them stay."""
    tokenizer, generation = read_tokenizer(folder, config), folder / reading.GENERATION
    size = min(len(tokenizer), config.vocab_size)
    if outside := [id for id in keep if not 0 <= id < size]:
        raise ValueError(f"keep must be token ids from 0 to {size - 1}, got {outside[0]}")
    configs = [config.to_dict(), reading.read_json(generation) if paths.exists(generation) else {}]
    kept = sorted(id for id in {*vocabulary.special_ids(tokenizer, configs), *keep} if 0 <= id < size)
    if size - len(kept) < 2:  # transformers makes up such a tokenizer where the files are missing
        raise ValueError(f"a data key needs tokens to shuffle, but the tokenizer of {folder} has only special ones")
    return size, kept


def obfuscate(
    name: str | Path,
    out: Path,
    *,
    model_key: int | None = None,
    data_key: int | None = None,
    tp: int = 1,
    cmd: int = 1,
    coefficient: float = 1.0,
    keep: Sequence[int] = (),
    overwrite: bool = False,
    progress: Progress = iter,
) -> Conversion:
    """Write a checkpoint that is locked to these keys. The arguments are the flags of `uncann obfuscate`."""
    ids: dict[Kind, int | None] = {"model": model_key, "data": data_key}
    secrets = {kind: keys.read(kind, id) for kind, id in ids.items() if id is not None}
    named = {kind: Key(id, derivation.check(secrets[kind])) for kind, id in ids.items() if id is not None}
    config, earlier, _ = describe(name, DENSE)
    if earlier:
        raise ValueError(f"model must not be obfuscated already, but {name} has an {manifests.FILE}: restore it first")
    shards = _open_shards(name, config, None)
    reading.check_settings(shards.folder)
    size, kept = _vocabulary(shards.folder, config, keep) if "data" in named else (0, [])
    manifest = Manifest(config.hidden_size, tp, cmd, coefficient, size, kept, named.get("model"), named.get("data"))
    orders = _orders(manifest, secrets, config.vocab_size)
    with writing.new_folder(out, shards.folder, overwrite=overwrite) as folder:
        manifest.write(folder)
        left_out = _write(shards, folder, orders, {manifests.MARK: derivation.FORMAT}, progress)
    return Conversion(manifest, len(shards.entries), len(shards.files), left_out)


def restore(name: str | Path, out: Path, *, overwrite: bool = False, progress: Progress = iter) -> Conversion:
    """The inverse of `obfuscate`, to the bit."""
    config, manifest, _ = describe(name, DENSE)
    if not manifest:
        raise ValueError(f"model must be obfuscated, but {name} has no {manifests.FILE}")
    secrets = {kind: keys.read(kind, key.id) for kind, key in manifest.keys.items()}
    for kind, secret in secrets.items():
        manifest.check_key(kind, derivation.check(secret))
    shards = _open_shards(name, config, manifest)
    inverses = {axis: order.argsort() for axis, order in _orders(manifest, secrets, config.vocab_size).items()}
    with writing.new_folder(out, shards.folder, overwrite=overwrite, unlocks=True) as folder:
        left_out = _write(shards, folder, inverses, {}, progress)
    return Conversion(manifest, len(shards.entries), len(shards.files), left_out)
