"""The three step operators, as forms of one launcher on each backend."""

from collections.abc import Callable
from typing import Any

from uncann.runtime.definition import Run
from uncann.runtime.staging import dense, rows, streams

OUTPUT_NEEDS = (streams, rows, rows, rows, dense, dense, dense, dense, rows, rows)
"""Of the mixed streams, y, codes, scales, h_post, h_res, m, r, h_in and rstd."""


def step_forms(prepare: Callable[..., Run]) -> tuple[Callable[..., Run], ...]:
    """The launchers of `mhc_step`, `mhc_step_training` and `mhc_step_mx_quant`.

    `prepare(inputs, outputs, options)` gets all ten outputs, with None for those that a form lacks.
    """

    def plain(*args: Any) -> Run:
        mixed, y, h_post, h_res = args[8:12]
        return prepare(args[:8], (mixed, y, None, None, h_post, h_res, None, None, None, None), args[12:])

    def training(*args: Any) -> Run:
        mixed, y, *rest = args[8:16]
        return prepare(args[:8], (mixed, y, None, None, *rest), args[16:])

    def quantised(*args: Any) -> Run:
        mixed, codes, scales, h_post, h_res = args[8:13]
        return prepare(args[:8], (mixed, None, codes, scales, h_post, h_res, None, None, None, None), args[13:])

    return plain, training, quantised
