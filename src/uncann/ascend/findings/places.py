"""Where in the user's program a call was made."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


NOWHERE = Place("(outside Python code)", 0)

_UNCANN = f"{Path(__file__).parents[2]}{os.sep}"
_STANDARD_LIBRARY = os.path.dirname(contextlib.__file__)


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    """Whether a file is the user's. Other packages count as that, since the cure is then theirs to make."""
    if file.startswith("<"):
        return not file.startswith(("<frozen", "<eval_with_key"))
    if file.startswith(_STANDARD_LIBRARY + os.sep) and "-packages" not in file:
        return False
    torch = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _UNCANN)
    return not (file.startswith((_UNCANN, torch + os.sep)) or f"{os.sep}torchinductor_" in file)


def here() -> Place:
    """The innermost frame outside torch, uncann and Python's own library."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(file := frame.f_code.co_filename):
            return Place(file, frame.f_lineno)
        frame = frame.f_back
    return NOWHERE
