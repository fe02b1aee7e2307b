"""`uncann quantize`"""

import dataclasses
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from uncann.cli import conversion
from uncann.cli import recipe as flags
from uncann.cli.output import JsonFlag, print_json, print_table, progress, warn

if TYPE_CHECKING:
    from uncann.models.quantizing import Quantisation
    from uncann.models.ranks import Ranks

_REQUEST = ("layout", "fmt", "activations", "activation_rounding")
"""The flags that shape a conversion. The others choose codes, which it leaves as they are."""


def _size(count: int) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "bytes")) if count >= pair[0])
    return f"{count / unit:.1f} {name}"


def _some(layers: list[str]) -> str:
    first = layers[0] if layers[0].isprintable() else repr(layers[0])
    return first if len(layers) == 1 else f"{first} and {len(layers) - 1} more"


def _formats(weights: str, activations: str | None) -> str:
    return f"{weights} weights and {activations} activations" if activations else f"{weights} weights"


def _report(done: "Quantisation", out: Path, headline: str, fields: dict[str, Any], *, json: bool) -> None:
    for warning in done.warnings:
        warn(warning)
    if json:
        print_json(
            {"folder": str(out), **done._asdict(), "manifest": done.manifest and done.manifest.record()} | fields
        )
        return
    print(headline)
    sizes = f"{_size(done.bytes_before)} became {_size(done.bytes_after)} ({done.bytes_after / done.bytes_before:.0%})"
    print(f"{sizes}, in {done.shards} shard{'s' if done.shards > 1 else ''}\n")
    rows = [[_some(layers), why] for why, layers in done.unquantised.items()]
    print_table(["Left unquantised", "Why"], rows, labels=2)
    conversion.report_left_out(done.left_out)


def _convert(ctx: Any, model: str, out: Path, ranks: "Ranks") -> None:
    from uncann.models import converting

    given = {name: value for name, value in ctx.params.items() if ctx.get_parameter_source(name).name == "COMMANDLINE"}
    for name in (name for name in given if name not in (*_REQUEST, "model", "out", "overwrite", "json")):
        raise ValueError(f"--{name.replace('_', '-')} is for an unquantised model, but {model} is quantised already")
    source, schemes, recorded, done = converting.convert(
        model,
        out,
        converting.Request(**{name: given[name] for name in _REQUEST if name in given}),
        overwrite=ctx.params["overwrite"],
        progress=partial(progress, description="Converting") if ranks.leads else iter,
        ranks=ranks,
    )
    if ranks.leads:
        lines = [f"Converted {done.layers} layers from {source} to {done.layout}, with the same codes, into {out}"]
        lines += [f"{count} with {_formats(*formats)}" for formats, count in schemes.items()]
        mix = [{"weights": pair[0], "activations": pair[1], "layers": count} for pair, count in schemes.items()]
        fields = {"recipe": recorded and dataclasses.asdict(recorded), "converted_from": source, "schemes": mix}
        _report(done, out, "\n".join(lines), fields, json=ctx.params["json"])


def quantize(
    ctx: typer.Context,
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
    calibration: flags.Calibration = None,
    calibration_tokens: flags.CalibrationTokens = None,
    seed: flags.Seed = 0,
    split_experts: Annotated[
        bool,
        typer.Option("--split-experts", help="Also quantise experts like gpt-oss's. Only uncann loads the output."),
    ] = False,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to quantise.")] = "cpu",
    overwrite: conversion.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Write an MX checkpoint of a decoder-only model, shard by shard. Under torchrun, the ranks share the shards.

    If MODEL is an MX checkpoint already, it is put into --layout with the same codes, and keeps its formats.
    """
    from uncann.models import converting, quantizing
    from uncann.models.calibration.samples import silently
    from uncann.models.layouts import LAYOUTS
    from uncann.models.ranks import launched
    from uncann.runtime.checks import check_choice

    with launched() as ranks:
        check_choice("--layout", layout, LAYOUTS)
        if ranks.each(partial(converting.is_quantised, model)):
            return _convert(ctx, model, out, ranks)
        options = (activations, scale_rule, rounding, activation_rounding, skip)
        recipe = flags.make_recipe(fmt, *options, method, rotate, calibration_tokens, seed)
        done = quantizing.quantize(
            model,
            out,
            recipe,
            layout=layout,
            device=ranks.each(partial(flags.find_device, device)),
            overwrite=overwrite,
            progress=partial(progress, description="Quantising") if ranks.leads else iter,
            ranks=ranks,
            calibration=ranks.each(partial(flags.read_calibration, calibration, method, seed)),
            stages=progress if ranks.leads else silently,
            split_experts=split_experts,
        )
    if ranks.leads:
        formats = _formats(done.recipe.weights, done.recipe.activations)
        headline = f"Quantised {done.layers} layers to {formats}, as {done.layout}, into {out}"
        _report(done, out, headline, {"recipe": dataclasses.asdict(done.recipe)}, json=json)
