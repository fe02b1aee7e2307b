"""The flags that spell a `Recipe`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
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


def make_recipe(
    fmt: Any, activations: Any, scale_rule: Any, rounding: Any, activation_rounding: Any, skip: list[str] | None
) -> "Recipe":
    from uncann.models import Recipe
    from uncann.mx.formats import FORMATS
    from uncann.runtime.checks import check_choice

    check_choice("--fmt", fmt, FORMATS)
    check_choice("--activations", activations, [*FORMATS, "same", "none"])
    activations = {"same": fmt, "none": None}.get(activations, activations)
    return Recipe(fmt, activations, scale_rule, rounding, activation_rounding, skip or ())
