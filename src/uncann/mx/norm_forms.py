"""The four norm operators, as forms of one kernel on each backend."""

from collections.abc import Callable

from uncann.runtime.definition import Run


def norm_forms(prepare: Callable[..., Run]) -> tuple[Callable[..., Run], ...]:
    """The launchers of `rms_norm`, `add_rms_norm`, `rms_norm_mx_quant` and `add_rms_norm_mx_quant`.

    `prepare` takes x, residual, gamma and beta; y, total, codes, scales and rstd; eps; and the quantiser's options, if
    any. What a form lacks is None.
    """
    return (
        lambda x, gamma, y, *rest: prepare(x, None, gamma, None, y, None, None, None, *rest),
        lambda x, residual, gamma, y, total, *rest: prepare(x, residual, gamma, None, y, total, None, None, *rest),
        lambda x, gamma, beta, *rest: prepare(x, None, gamma, beta, None, None, *rest),
        lambda x, residual, gamma, beta, *rest: prepare(x, residual, gamma, beta, None, *rest),
    )
