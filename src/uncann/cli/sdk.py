"""`uncann sdk`"""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def sdk(folder: Annotated[Path, typer.Argument(metavar="DIR", help="New, empty, or an earlier SDK.")]) -> None:
    """Write the headers and libraries that C and C++ aclnn programs build against."""
    from uncann.ascend.aclnn.sdk import write

    print(f"source {shlex.quote(str(write(folder) / 'set_env.sh'))}")
