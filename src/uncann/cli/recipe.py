"""The flags that spell a `Recipe`, and where to apply it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    import torch

    from uncann.models import Recipe

Activations = Annotated[
    str,
    typer.Option(
        metavar="FORMAT", help="The activations' format, 'same' for the weights', or 'none' for weights alone."
    ),
]
ScaleRule = Annotated[str, typer.Option(metavar="RULE", help="floor, rceil or even.")]
Rounding = Annotated[str, typer.Option(metavar="MODE", help="For weights: rint or, with FP4, round or floor.")]
ActivationRounding = Annotated[str, typer.Option(metavar="MODE", help="The same, for activations.")]
Skip = Annotated[
    list[str] | None,
    typer.Option(metavar="LAYERS", help="Leave layers unquantised, as in down_proj or layers.0. Repeatable."),
]
Method = Annotated[
    str, typer.Option(metavar="NAME", help="rtn rounds each weight on its own; gptq calibrates on some text.")
]
Rotate = Annotated[
    bool, typer.Option("--rotate", help="Apply a Hadamard rotation to each block of weights and activations.")
]
Calibration = Annotated[
    Path | None, typer.Option(metavar="FILE", help="For gptq: UTF-8 text. Default: text that the model writes.")
]
CalibrationTokens = Annotated[
    int | None, typer.Option(metavar="N", help="For gptq: how many tokens to calibrate on. Default: 8192.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="For gptq: the seed of the text that the model writes.")]


def make_recipe(
    fmt: Any,
    activations: Any,
    scale_rule: Any,
    rounding: Any,
    activation_rounding: Any,
    skip: list[str] | None,
    method: Any = "rtn",
    rotate: bool = False,
    calibration_tokens: int | None = None,
    seed: int = 0,
) -> "Recipe":
    from uncann.models.recipe import CALIBRATION_TOKENS, METHODS, Recipe
    from uncann.mx.formats import FORMATS
    from uncann.runtime.checks import check_choice

    check_choice("--fmt", fmt, FORMATS)
    check_choice("--activations", activations, [*FORMATS, "same", "none"])
    check_choice("--method", method, METHODS)
    tokens = CALIBRATION_TOKENS if calibration_tokens is None else calibration_tokens
    activations = {"same": fmt, "none": None}.get(activations, activations)
    return Recipe(fmt, activations, scale_rule, rounding, activation_rounding, skip or (), method, rotate, tokens, seed)


def read_calibration(path: Path | None, method: str, seed: int) -> str | None:
    from uncann.models.text import read_text

    if path is not None and method != "gptq":
        raise ValueError(f"--calibration needs --method gptq, got {method!r}")
    if path is not None and seed:
        raise ValueError("--seed is for text that the model writes, but --calibration gives it one")
    return None if path is None else read_text(path)


def find_device(name: str) -> "torch.device":
    """The device of this name. Under torchrun, "cuda" is the GPU with the process's local rank."""
    import torch

    place = f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" and "LOCAL_RANK" in os.environ else name
    try:
        device = torch.device(place)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # which of them depends on the device's type
        cause = str(error).partition("\n")[0]
        raise ValueError(f"--device must be one that PyTorch can use here, got {name!r}: {cause}") from error
    return device
