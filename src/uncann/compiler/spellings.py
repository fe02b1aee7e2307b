"""The links of a chain, whichever operator computes them. The Ascend layer adds the vendor's to these tables.

A link's *spellings* are the operators that compute it, ours and the vendor's. Each table maps such an operator's name
to a function of its node and its arguments, which may raise `Decline`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch.fx import Node

from uncann.compiler.graph import Builder, Decline, arguments, operator_name, value

Present: TypeAlias = Callable[..., Sequence[Node | None]]
"""A function from a `Builder` and our operator's results to the spelling's results, in its order and layout."""

_Link = TypeVar("_Link")
_Table: TypeAlias = dict[str, Callable[[Node, dict[str, Any]], _Link]]


def as_they_are(build: Builder, *results: Node | None) -> Sequence[Node | None]:
    return results


class Quantizer(NamedTuple):
    x: Node
    options: tuple[Any, ...]
    """fmt, scale_rule, rounding, and perhaps rotate."""
    present: Present = as_they_are
    """Turns the codes and the scales into this spelling's results."""


class Norm(NamedTuple):
    """A norm, whose first result is y."""

    x: Node
    residual: Node | None
    gamma: Node
    eps: float
    present: Present = as_they_are
    """Turns y, the sum if there is a residual, and rstd into this spelling's results."""


class Pre(NamedTuple):
    """An mHC pre, whose first result is h_in."""

    x: Node
    parameters: tuple[Node, ...]
    options: tuple[int, float, float]
    present: Present = as_they_are
    """Turns h_in, h_post and h_res into this spelling's results."""


def require_last_axis(x: Node, axis: int) -> None:
    if axis not in (-1, value(x).ndim - 1):
        raise Decline(f"the blocks run along axis {axis}, not the last")


def _mx_quantize(node: Node, given: dict[str, Any]) -> Quantizer:
    require_last_axis(given["x"], given["axis"])
    return Quantizer(given["x"], (given["fmt"], given["scale_rule"], given["rounding"], given["rotate"]))


def _norm(node: Node, given: dict[str, Any]) -> Norm:
    return Norm(given["x"], given.get("residual"), given["gamma"], given["eps"])


def _pre(node: Node, given: dict[str, Any]) -> Pre:
    x, phi, alpha, bias, *options = given.values()
    return Pre(x, (phi, alpha, bias), tuple(options))


def _training(node: Node, given: dict[str, Any]) -> Pre:
    raise Decline("pre records a gradient")


QUANTIZERS: _Table[Quantizer] = {"uncann.mx_quantize": _mx_quantize}
NORMS: _Table[Norm] = {"uncann.rms_norm": _norm, "uncann.add_rms_norm": _norm}
PRES: _Table[Pre] = {"uncann.mhc_pre_sinkhorn": _pre, "uncann.mhc_pre_sinkhorn_training": _training}
POSTS: _Table[tuple[Any, ...]] = {"uncann.mhc_post": lambda node, given: tuple(given.values())}
"""The spellings of mHC's post. Each gives x, h_res, h_out and h_post."""

SETTINGS: list[Callable[[], object]] = []
"""Functions that give whatever else the tables' answers depend on, for the cache's key."""


def is_listed(table: _Table[_Link], node: Any) -> bool:
    """Whether `table` has the operator that `node` calls."""
    return operator_name(node) in table


def read(table: _Table[_Link], node: Any) -> _Link:
    return table[str(operator_name(node))](node, arguments(node))
