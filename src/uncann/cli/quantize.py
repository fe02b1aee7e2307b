"""`uncann quantize`"""

import dataclasses
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from uncann.cli import conversion
from uncann.cli import recipe as flags
from uncann.cli.output import JsonFlag, print_json, print_table, progress, warn

if TYPE_CHECKING:
    from uncann.models.quantizing import Quantisation


def _size(count: int) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "bytes")) if count >= pair[0])
    return f"{count / unit:.1f} {name}"


def _some(layers: list[str]) -> str:
    first = layers[0] if layers[0].isprintable() else repr(layers[0])
    return first if len(layers) == 1 else f"{first} and {len(layers) - 1} more"


def _print(done: "Quantisation", out: Path) -> None:
    activations = f" and {done.recipe.activations} activations" if done.recipe.activations else ""
    print(f"Quantised {done.layers} layers to {done.recipe.weights} weights{activations}, as {done.layout}, into {out}")
    sizes = f"{_size(done.bytes_before)} became {_size(done.bytes_after)} ({done.bytes_after / done.bytes_before:.0%})"
    print(f"{sizes}, in {done.shards} shard{'s' if done.shards > 1 else ''}\n")
    rows = [[_some(layers), why] for why, layers in done.unquantised.items()]
    print_table(["Left unquantised", "Why"], rows, labels=2)
    conversion.report_left_out(done.left_out)


def quantize(
    model: conversion.Model,
    out: conversion.Out,
    fmt: Annotated[
        str, typer.Option(metavar="FORMAT", help="The weights' format: e4m3 (MXFP8) or e2m1 (MXFP4).")
    ] = "e4m3",
    layout: Annotated[
        str, typer.Option(metavar="NAME", help="compressed-tensors (transformers, vLLM, vllm-ascend) or modelslim.")
    ] = "compressed-tensors",
    activations: flags.Activations = "same",
    scale_rule: flags.ScaleRule = "floor",
    rounding: flags.Rounding = "rint",
    activation_rounding: flags.ActivationRounding = "rint",
    skip: flags.Skip = None,
    method: flags.Method = "rtn",
    rotate: flags.Rotate = False,
    calibration_tokens: flags.CalibrationTokens = None,
    seed: flags.Seed = 0,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to quantise.")] = "cpu",
    overwrite: conversion.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Write an MX checkpoint of a decoder-only model, shard by shard. Under torchrun, the ranks share the shards."""
    from uncann.models import quantizing
    from uncann.models.layouts import LAYOUTS
    from uncann.models.ranks import launched
    from uncann.runtime.checks import check_choice

    with launched() as ranks:
        options = (activations, scale_rule, rounding, activation_rounding, skip)
        recipe = flags.make_recipe(fmt, *options, method, rotate, calibration_tokens, seed)
        check_choice("--layout", layout, LAYOUTS)
        done = quantizing.quantize(
            model,
            out,
            recipe,
            layout=layout,
            device=ranks.each(partial(flags.find_device, device)),
            overwrite=overwrite,
            progress=partial(progress, description="Quantising") if ranks.leads else iter,
            ranks=ranks,
        )
    if not ranks.leads:
        return
    for warning in done.warnings:
        warn(warning)
    if json:
        records = {"recipe": dataclasses.asdict(done.recipe), "manifest": done.manifest and done.manifest.record()}
        print_json({"folder": str(out), **done._asdict(), **records})
    else:
        _print(done, out)
