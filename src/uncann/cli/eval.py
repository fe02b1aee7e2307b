"""`uncann eval`"""

import dataclasses
import itertools
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from uncann.cli import recipe as flags
from uncann.cli.conversion import Model
from uncann.cli.output import JsonFlag, print_json, print_table, progress, warn

if TYPE_CHECKING:
    from uncann.models import Recipe
    from uncann.models.contest import Contest
    from uncann.models.evaluation import Score

_RECIPE_FLAGS = ["fmt", "activations", "scale_rule", "rounding", "activation_rounding", "skip"]
_RECIPE_FLAGS += ["method", "rotate", "calibration", "calibration_tokens", "seed"]


def _recipe_flag(ctx: Any) -> str | None:
    """The first of them on the command line, even if it only repeats the default."""
    given = (name for name in _RECIPE_FLAGS if ctx.get_parameter_source(name).name == "COMMANDLINE")
    return next((f"--{name.replace('_', '-')}" for name in given), None)


def _worst_layers(score: "Score", count: int) -> list[tuple[str, float]]:
    return list(itertools.islice(score.layer_errors.items(), count))


def _record(key: str, score: "Score", recipe: "Recipe | None", layers: int) -> dict[str, Any]:
    record = dataclasses.asdict(score)
    del record["layer_errors"]
    if key != "baseline":
        record["recipe"] = recipe and dataclasses.asdict(recipe)
        record["layers"] = [{"name": name, "relative_error": error} for name, error in _worst_layers(score, layers)]
    return record


def _activations(key: str, recipes: "dict[str, Recipe]") -> str:
    if key in recipes:
        return recipes[key].activations or "-"
    return "-" if key == "baseline" else "mixed"


def _agreement(share: float) -> str:
    """Only full agreement rounds to 100%."""
    return f"{share if share == 1 else min(share, 0.999):.1%}"


def _print(scores: "dict[str, Score]", recipes: "dict[str, Recipe]", layers: int) -> None:
    rows = [
        [
            key,
            _activations(key, recipes),
            f"{score.bits_per_weight:.2f}",
            f"{score.perplexity:.2f}",
            "-" if math.isnan(score.top1_agreement) else f"{score.kl_divergence:.4f}",
            "-" if math.isnan(score.top1_agreement) else _agreement(score.top1_agreement),
        ]
        for key, score in scores.items()
    ]
    print_table(
        ["Weights", "Activations", "Bits/weight", "Perplexity", "KL divergence", "Top-1 agreement"], rows, labels=2
    )
    for key in [key for key in scores if key != "baseline"] if layers else ():
        print()
        worst = [[name, f"{error:.1%}"] for name, error in _worst_layers(scores[key], layers)]
        print_table([f"Layers that lose most in {key}", "Output error"], worst)


def _label(key: str, recipe: "Recipe | None") -> str:
    if recipe is None:
        return f"{key} weights"
    parts = [f"{key} weights", recipe.activations and f"{recipe.activations} activations"]
    return ", ".join(filter(None, [*parts, "gptq" * (recipe.method == "gptq"), "rotated" * recipe.rotate]))


def _check_chart(path: Path) -> None:
    from uncann.bench.plot import check_destination
    from uncann.obfuscation import paths

    target = paths.destination(path)
    check_destination(path)
    paths.check_writable(target)


def evaluate(
    ctx: typer.Context,
    model: Model,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text. Default: prose that ships with uncann.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="For an MX checkpoint: the unquantised model to compare with.")
    ] = None,
    fmt: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FORMAT", help="The weights' format: e4m3, e5m2, e2m1 or e1m2. Repeatable. Default: e4m3 and e2m1."
        ),
    ] = None,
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
    layers: Annotated[int, typer.Option(min=0, metavar="N", help="List the N layers that lose most.")] = 0,
    context: Annotated[
        int, typer.Option(min=2, metavar="N", help="Tokens in a window, if the model takes that many.")
    ] = 1024,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Predict only the text's first N tokens.")
    ] = None,
    dtype: Annotated[
        str, typer.Option(metavar="NAME", help="What to run the model in: float32, bfloat16 or float16.")
    ] = "float32",
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to run the model.")] = "cpu",
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also draw the divergences and the layers' errors: .png, .svg or .pdf."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Report what each MX format does to a causal language model, or score an MX checkpoint.

    Under torchrun, the ranks share the text, and the calibration.
    """
    import torch

    from uncann.models.ranks import launched
    from uncann.models.text import read_text
    from uncann.runtime.checks import check_choice

    options = (activations, scale_rule, rounding, activation_rounding, skip, method, rotate, calibration_tokens, seed)

    by_layer = "--layers" if layers else "--plot" if plot else None

    def prepare() -> "Callable[[], Contest]":
        recipes = {name: flags.make_recipe(name, *options) for name in fmt or ("e4m3", "e2m1")}
        check_choice("--dtype", dtype, ("float32", "bfloat16", "float16"))
        prose, place = read_text(text), flags.find_device(device)
        calibration_text = flags.read_calibration(calibration, method, seed)
        if plot and ranks.leads:
            _check_chart(plot)

        import transformers

        from uncann.models import contest
        from uncann.models.calibration.calibrator import Calibrator
        from uncann.models.calibration.samples import silently
        from uncann.models.loading import describe

        if not (sys.stderr.isatty() and ranks.leads):
            transformers.logging.disable_progress_bar()
        setting = contest.Setting(getattr(torch, dtype), place, prose, context, max_tokens, calibration_text)
        if not describe(model).layout:
            if baseline is not None:
                raise ValueError(f"--baseline is for an MX checkpoint, but {model} is not quantised")
            calibrator = Calibrator(None, ranks, progress if ranks.leads else silently)
            return partial(contest.of_recipes, model, recipes, setting, calibrator)
        if flag := _recipe_flag(ctx):
            raise ValueError(f"{flag} is for an unquantised model, but {model} is quantised already")
        return partial(ranks.each, partial(contest.of_checkpoint, model, baseline, setting, by_layer=by_layer))

    with launched() as ranks:
        field = ranks.each(prepare)()

        from uncann.models.evaluation import compare

        share = ranks.share(field.windows)
        windows = progress(share, "Evaluating") if ranks.leads else share
        scores = compare(
            field.baseline, field.models, windows, stored_bits=field.stored_bits, by_layer=bool(by_layer), ranks=ranks
        )
    if not ranks.leads:
        return
    for warning in field.warnings:
        warn(warning)
    title = f"{model}: {next(iter(scores.values())).tokens} tokens, in windows of {field.context}, in {dtype}"
    if json:
        print_json({key: _record(key, score, field.recipes.get(key), layers) for key, score in scores.items()})
    else:
        print(f"{title}\n")
        _print(scores, field.recipes, layers)
    if plot:
        from uncann.models import chart

        chart.plot({_label(key, field.recipes.get(key)): scores[key] for key in field.models}, title, plot)
