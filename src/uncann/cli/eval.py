"""`uncann eval`"""

import dataclasses
import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from uncann.cli import recipe as flags
from uncann.cli.output import JsonFlag, print_json, print_table, progress

if TYPE_CHECKING:
    import torch

    from uncann.models import Recipe
    from uncann.models.evaluation import Score


def _device(name: str) -> "torch.device":
    import torch

    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # which of them depends on the device's type
        raise ValueError(
            f"--device must be one that PyTorch can use here, got {name!r}: {str(error).splitlines()[0]}"
        ) from error
    return device


def _worst_layers(score: "Score", count: int) -> list[tuple[str, float]]:
    return list(itertools.islice(score.layer_errors.items(), count))


def _record(score: "Score", recipe: "Recipe | None", layers: int) -> dict[str, Any]:
    record = dataclasses.asdict(score)
    del record["layer_errors"]
    if recipe:
        record["recipe"] = dataclasses.asdict(recipe)
        record["layers"] = [{"name": name, "relative_error": error} for name, error in _worst_layers(score, layers)]
    return record


def _print(scores: "dict[str, Score]", recipes: "dict[str, Recipe]", layers: int) -> None:
    rows = [
        [
            key,
            (recipes[key].activations if key in recipes else None) or "-",
            f"{score.bits_per_weight:.2f}",
            f"{score.perplexity:.2f}",
            f"{score.kl_divergence:.4f}",
            f"{score.top1_agreement:.1%}",
        ]
        for key, score in scores.items()
    ]
    print_table(
        ["Weights", "Activations", "Bits/weight", "Perplexity", "KL divergence", "Top-1 agreement"], rows, labels=2
    )
    for key in recipes if layers else ():
        print()
        worst = [[name, f"{error:.1%}"] for name, error in _worst_layers(scores[key], layers)]
        print_table([f"Layers that lose most in {key}", "Output error"], worst)


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")],
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text. Default: prose that ships with uncann.")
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
    json: JsonFlag = False,
) -> None:
    """Report what each MX format does to a Llama, Mistral, Qwen2 or Qwen3 model, plain or obfuscated."""
    import torch

    from uncann.models.text import read_text, token_windows
    from uncann.runtime.checks import check_choice

    options = (activations, scale_rule, rounding, activation_rounding, skip)
    recipes = {name: flags.make_recipe(name, *options) for name in fmt or ("e4m3", "e2m1")}
    check_choice("--dtype", dtype, ("float32", "bfloat16", "float16"))
    prose, place = read_text(text), _device(device)

    import transformers

    from uncann.models import evaluation
    from uncann.models.loading import load_pretrained

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    checkpoint = load_pretrained(model, getattr(torch, dtype), place)
    context = min(context, checkpoint.model.config.max_position_embeddings)
    windows = token_windows(checkpoint.tokenizer, prose, context, max_tokens)
    if (largest := max(int(window.max()) for window in windows)) >= (size := checkpoint.model.config.vocab_size):
        raise ValueError(f"the model has {size} tokens, but its tokenizer gave the id {largest}")
    scores = evaluation.evaluate(
        checkpoint.model,
        progress(windows, "Evaluating"),
        recipes,
        stored_bits=checkpoint.stored_bits,
        by_layer=layers > 0,
    )
    if json:
        print_json({key: _record(score, recipes.get(key), layers) for key, score in scores.items()})
    else:
        print(f"{model}: {scores['baseline'].tokens} tokens, in windows of {context}, in {dtype}\n")
        _print(scores, recipes, layers)
