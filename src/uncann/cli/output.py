"""How commands print: results on standard output, progress and warnings on standard error.

rich is imported where it is used, because it would be a third of the time of `uncann --help`.
"""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_Item = TypeVar("_Item")


def progress(items: Sequence[_Item], description: str) -> Iterator[_Item]:
    """Yield the items, with a progress bar. It is redrawn only between items: a thread would disturb timings."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=len(items))
        for done, item in enumerate(items, 1):
            bar.refresh()
            if not console.is_terminal:
                console.print(f"{description} {done}/{len(items)}", highlight=False)
            yield item
            bar.advance(task)


def warn(message: str) -> None:
    print("uncann: warning:", message, file=sys.stderr)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, labels: int = 1) -> None:
    """Print a table.

    The first `labels` columns are aligned left. Cells are plain text, and are never cut to fit a terminal.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < labels else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2))


def _finite(value: Any) -> Any:
    """A value with None in place of each NaN and Inf, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
