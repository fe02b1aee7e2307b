"""`uncann restore`"""

from functools import partial

from uncann.cli import conversion
from uncann.cli.output import JsonFlag, progress


def restore(
    model: conversion.Model, out: conversion.Out, overwrite: conversion.Overwrite = False, json: JsonFlag = False
) -> None:
    """Give back the checkpoint that was obfuscated, bit for bit. This needs its keys."""
    from uncann.models import obfuscating

    done = obfuscating.restore(model, out, overwrite=overwrite, progress=partial(progress, description="Restoring"))
    conversion.report("Restored", out, done, json=json)
