"""This machine's kernels against the reference."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from uncann.bench import mhc_checks, mx_checks
from uncann.runtime.checks import FLOATS


class Check(NamedTuple):
    operator: str
    dtype: torch.dtype
    run: Callable[[], None]
    """Raises AssertionError if a kernel is wrong."""


def checks() -> list[Check]:
    by_operator = mx_checks.CHECKS | mhc_checks.CHECKS
    return [Check(name, dtype, partial(check, dtype)) for name, check in by_operator.items() for dtype in FLOATS]
