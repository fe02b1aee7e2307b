"""The manual's tables of the rules for PyTorch's own operators."""

from collections.abc import Iterable, Iterator

from uncann.ascend import settings
from uncann.ascend.device.limits import rules, table

_CHIPS = (settings.ASCEND_910B, settings.ASCEND_950)


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    heads = list(heads)
    for row in (heads, ["---"] * len(heads), *rows):
        yield f"| {' | '.join(row)} |"
    yield ""


def _dtypes(limits: list[tuple[str, table.ArgumentLimit]], chip: str) -> str:
    """The dtypes that an operator takes, as a cell. Arguments and overloads are named only where their lists differ."""
    groups: dict[str, dict[str, dict[str, None]]] = {}
    for overload, limit in limits:
        if limit.ever_refused:
            taken = " ".join(name for name, (dtype, _) in table.DTYPES.items() if dtype not in limit.refused[chip])
            for argument in limit.arguments:
                groups.setdefault(taken, {}).setdefault(argument, {})[overload] = None
    if len(groups) < 2:
        return next(iter(groups), "any")
    cells = []
    for taken, arguments in groups.items():
        names = ", ".join(f"`{name}`" for name in arguments)
        if any(name in others for others in groups.values() if others is not arguments for name in arguments):
            overloads = dict.fromkeys(overload for found in arguments.values() for overload in found)
            names += f" of {', '.join(f'`{overload}`' for overload in overloads)}"
        cells.append(f"{names}: {taken}")
    return "<br>".join(cells)


def _operators() -> Iterator[list[str]]:
    operators: dict[str, list[tuple[str, table.ArgumentLimit]]] = {}
    for overload in table.overloads():
        operators.setdefault(table.operator_of(overload), []).extend((overload, x) for x in table.limits_of(overload))
    for operator, limits in operators.items():
        older, newer = (_dtypes(limits, chip) for chip in _CHIPS)
        rank = max(limit.max_rank or 0 for _, limit in limits)
        folders = dict.fromkeys(limit.source.partition(", ")[0].split("/op_")[0] for _, limit in limits)
        yield [f"`{operator}`", older, "The same" if newer == older else newer, str(rank or ""), "; ".join(folders)]


def lines() -> Iterator[str]:
    """The tables as Markdown, under headings of the third level."""
    yield from ("### Rules for many operators", "")
    yield from (rule.as_markdown() for rule in rules.GENERAL)
    yield from ("### Dtypes and ranks", "")
    yield "The rule `aten.OPERATOR.dtype` refuses a dtype that neither the aclnn function's page nor its code lists."
    yield "Here u, i, f and c stand for uint, int, float and complex, and e4m3 and e5m2 are the two kinds of float8."
    yield from ("A number under Rank is the limit that `aten.rank` applies.", "")
    yield from _table(("Operator", *_CHIPS, "Rank", "Source"), _operators())
    yield from ("### Operators that fall back to the CPU", "")
    yield "Each has the rule `aten.OPERATOR.fallback`. Where overloads are named, the operator's others have kernels."
    yield from (f"The source is {rules.for_fallback('').source}, which lists no kernel for them.", "")
    limited = {table.operator_of(overload) for overload in table.overloads()}
    names = {name if table.operator_of(name) in limited else table.operator_of(name) for name in table.fallbacks()}
    yield ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.strip("_"), name))) + "."
