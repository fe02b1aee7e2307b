"""`uncann supported`"""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from uncann.cli.output import JsonFlag, print_json, warn


def _scan(paths: list[Path], json: bool) -> None:
    from uncann.ascend.findings.report import printable
    from uncann.ascend.support import project

    found = project.scan(paths)
    for skipped in found["skipped"]:
        warn(printable(f"skipped {skipped['file']}: {skipped['reason']}"))
    if json:
        print_json(found)
    else:
        print(project.as_text(found))
    if found["missing"]:
        raise typer.Exit(1)


def supported(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH]...", readable=False, help="A project's folders, Python files or notebooks."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """List the vendor's names that `uncann run` provides, or those that a project uses.

    A project's source is read, and never run. The exit status is 1 if it uses a name that uncann lacks.
    """
    from uncann import ascend

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # nothing is run, so nothing is shadowed
        ascend.install()
    if paths:
        _scan(paths, json)
        return
    from uncann.ascend.support import page

    found = page.inventory()
    if json:
        print_json(found)
    else:
        print(page.as_markdown(found))
