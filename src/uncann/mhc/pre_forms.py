"""The operators of pre + Sinkhorn and of the head, as forms of one launcher on each backend."""

from collections.abc import Callable

from uncann.runtime.definition import Run
from uncann.runtime.forms import form_of


def pre_forms(prepare: Callable[..., Run]) -> tuple[Callable[..., Run], ...]:
    """The launchers of `mhc_pre_sinkhorn` and its mixed, training and trace forms, `mhc_head` and its training form.

    `prepare` gets only the operands that a form has.
    """
    inputs, options = "x phi alpha bias", "iters hc_eps norm_eps"
    return (
        form_of(prepare, inputs, "h_in h_post h_res", options),
        form_of(prepare, f"{inputs} pre_mix", "h_in h_post h_res h_pre", options),
        form_of(prepare, f"{inputs} pre_mix", "h_in h_post h_res h_pre m r", options),
        form_of(prepare, f"{inputs} pre_mix", "h_in h_post h_res h_pre m r step_sums step_norms", options),
        form_of(prepare, inputs, "h_in", "hc_eps norm_eps"),
        form_of(prepare, inputs, "h_in m r", "hc_eps norm_eps"),
    )
