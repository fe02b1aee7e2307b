"""This machine's kernels against the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from uncann.bench import (
    attention_checks,
    expert_checks,
    gather_checks,
    layer_checks,
    mhc_checks,
    mx_checks,
    product_checks,
)
from uncann.bench.compare import On
from uncann.runtime.checks import FLOATS

_VENDORS = layer_checks.CHECKS | expert_checks.CHECKS | attention_checks.CHECKS
_CPU_ONLY = {*_VENDORS, *gather_checks.CHECKS, *product_checks.CHECKS}


class Check(NamedTuple):
    operator: str
    dtype: torch.dtype
    function: Callable[[torch.dtype, On], None]

    def applies_to(self, device: torch.device) -> bool:
        """Whether this check runs on a device. Some kernels are the CPU's alone."""
        return device.type == "cpu" or self.operator not in _CPU_ONLY

    def run(self, device: torch.device) -> None:
        """Raises AssertionError if a kernel is wrong on `device`. The reference runs on the CPU."""

        def on(operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
            result = operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), args), **options)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        self.function(self.dtype, on)


def checks() -> list[Check]:
    of_floats = mx_checks.CHECKS | product_checks.CHECKS | mhc_checks.CHECKS | _VENDORS
    return [
        Check(name, dtype, function)
        for by_operator, dtypes in ((of_floats, FLOATS), (gather_checks.CHECKS, gather_checks.DTYPES))
        for name, function in by_operator.items()
        for dtype in dtypes
    ]
