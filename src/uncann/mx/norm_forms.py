"""The four norm operators, as forms of one kernel on each backend."""

from collections.abc import Callable

from uncann.runtime.definition import Run
from uncann.runtime.forms import form_of


def norm_forms(prepare: Callable[..., Run]) -> tuple[Callable[..., Run], ...]:
    """The launchers of `rms_norm`, `add_rms_norm`, `rms_norm_mx_quant` and `add_rms_norm_mx_quant`.

    `prepare` gets only the operands that a form has.
    """
    quantising = "eps fmt scale_rule rounding rotate"
    return (
        form_of(prepare, "x gamma", "y rstd", "eps"),
        form_of(prepare, "x residual gamma", "y total rstd", "eps"),
        form_of(prepare, "x gamma beta", "codes scales rstd", quantising),
        form_of(prepare, "x residual gamma beta", "total codes scales rstd", quantising),
    )
