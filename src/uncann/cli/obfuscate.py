"""`uncann obfuscate`"""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from uncann.cli import conversion
from uncann.cli.output import JsonFlag, progress, warn
from uncann.obfuscation import limits

if TYPE_CHECKING:
    from uncann.models.manifest import Manifest

_LEAST_KEYED_WIDTH = 3  # one channel cannot move, and two can only change places


def _key_id(flag: str, text: str | None) -> int | None:
    """Parse a key's id. The error does not repeat the text, in case it is a secret."""
    if text is not None and not (text.isdecimal() and len(text) <= 10 and int(text) <= limits.MAX_KEY_ID):
        raise ValueError(f"{flag} must be a key's id, from 0 to {limits.MAX_KEY_ID}, as `uncann key list` shows it")
    return None if text is None else int(text)


def _warn(manifest: "Manifest") -> None:
    from uncann.mx.formats import BLOCK

    if manifest.coefficient < 0.5:
        warn(f"at a coefficient of {manifest.coefficient:g}, below 0.5, the model may be of some use without its key")
    if manifest.model_key and manifest.width < _LEAST_KEYED_WIDTH:
        warn(f"slices of {manifest.width} move alike under every key, so the model key locks nothing: lower --tp")
    if manifest.model_key and manifest.cmd == 2 and manifest.width % BLOCK:
        warn(f"slices of {manifest.width} are no multiple of {BLOCK}, so --cmd 2 cannot keep quantisers' blocks whole")


def obfuscate(
    model: conversion.Model,
    out: conversion.Out,
    model_key: Annotated[str | None, typer.Option(metavar="ID", help="Shuffle the hidden axis with this key.")] = None,
    data_key: Annotated[str | None, typer.Option(metavar="ID", help="Shuffle the token ids with this key.")] = None,
    tp: Annotated[
        int, typer.Option(min=1, metavar="N", help="Slices of the hidden axis, one for each tensor-parallel rank.")
    ] = 1,
    coefficient: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of the channels that need the key, above 0 and up to 1.")
    ] = 1.0,
    cmd: Annotated[
        int, typer.Option(min=1, max=2, metavar="1|2", help="2 for a model that will be quantised: blocks stay whole.")
    ] = 1,
    keep: Annotated[
        list[int] | None, typer.Option(metavar="TOKEN_ID", help="Leave this id, like the special ones. Repeatable.")
    ] = None,
    overwrite: conversion.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Lock a Llama, Mistral, Qwen2 or Qwen3 checkpoint to a key. This is not encryption."""
    model_id, data_id = _key_id("--model-key", model_key), _key_id("--data-key", data_key)
    if model_id is None and data_id is None:
        raise ValueError("give --model-key, --data-key or both; `uncann key new` makes keys")
    limits.share("--coefficient", coefficient)
    if model_id is None and (tp, coefficient) != (1, 1.0):
        raise ValueError(f"{'--tp' if tp != 1 else '--coefficient'} needs --model-key")
    if data_id is None and keep:
        raise ValueError("--keep needs --data-key")

    from uncann.models import obfuscating

    done = obfuscating.obfuscate(
        model,
        out,
        model_key=model_id,
        data_key=data_id,
        tp=tp,
        cmd=cmd,
        coefficient=coefficient,
        keep=keep or (),
        overwrite=overwrite,
        progress=partial(progress, description="Obfuscating"),
    )
    _warn(done.manifest)
    conversion.report("Obfuscated", out, done, json=json)
