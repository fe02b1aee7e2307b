"""This machine's kernels against the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from uncann.bench import mhc_checks, mx_checks
from uncann.bench.compare import On
from uncann.runtime.checks import FLOATS


class Check(NamedTuple):
    operator: str
    dtype: torch.dtype
    function: Callable[[torch.dtype, On], None]

    def run(self, device: torch.device) -> None:
        """Raises AssertionError if a kernel is wrong on `device`. The reference runs on the CPU."""

        def on(operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
            result = operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), args), **options)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        self.function(self.dtype, on)


def checks() -> list[Check]:
    by_operator = mx_checks.CHECKS | mhc_checks.CHECKS
    return [Check(name, dtype, function) for name, function in by_operator.items() for dtype in FLOATS]
