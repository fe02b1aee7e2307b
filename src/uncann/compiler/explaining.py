"""`explain`: which rules fire on a model, and why others nearly do."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from uncann.compiler.dynamo import own_code
from uncann.compiler.report import Match, Report


def explain(
    model: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Compile `model` as `backend="uncann"` would, call it once, and report which chains were fused and which were not.

    It bypasses the caches, in which a hit would leave nothing to report.

    Args:
        model: A module or a function that has not been compiled.
        *args: The arguments to call it with.
        options: As for `torch.compile`: Inductor's options, and "exact", which is True by default. With False, the
            rules that change the rounding run too.
        **kwargs: The keyword arguments to call it with.

    Returns:
        A report to print. Its lists `fired` and `declined` hold the `rule`, the `node` and the `reason` of each match.

    Raises:
        TypeError: If `model` cannot be called.
    """
    from uncann.compiler.backend import Backend  # which imports Inductor, slowly

    def call() -> Any:
        return model(*args, **kwargs)

    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
    matches: list[Match] = []
    torch.compile(own_code(call), backend=Backend(matches=matches), options=dict(options or {}))()
    return Report([found for found in matches if not found.reason], [found for found in matches if found.reason])
