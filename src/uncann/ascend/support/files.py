"""Finds a project's Python files and parses them. Nothing in them is run or imported."""

import ast
import json
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

Skip = Callable[[Path, str], None]
"""A function that is told of each path that was left unread, and why."""

Cells = Sequence[tuple[int, int]]
"""For a notebook, the number of its tree's lines before each cell, and the cell's number."""

_MOST_MIB = {".py": 8, ".ipynb": 128}  # a syntax tree is some hundred times its source; a notebook is mostly outputs
_OTHERS_FOLDERS = {"__pycache__", "node_modules", "site-packages", "dist-packages"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")

_PROSE = ("markdown", "raw")
_TIMED = re.compile(r"^([ \t]*)%time(?:it)?[ \t]+(?=[^-\s])", re.MULTILINE)
_MAGIC = re.compile(r"^([ \t]*)(?:(?:\w+ *= *)?[%!](?!=).*|\?*[\w.]+\?+|\?+[\w.]+)$", re.MULTILINE)
_OTHER_LANGUAGE = re.compile(r"\s*%%(?!time|capture|prun|(write)?file .*\.py\b)")


class SourceFile(NamedTuple):
    tree: ast.Module
    text: bytes
    cells: Cells = ()


def place(cells: Cells, line: int) -> dict[str, int]:
    for before, cell in reversed(cells):
        if line > before:
            return {"cell": cell, "line": line - before}
    return {"line": line}


def cause(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.msg} (line {error.lineno})" if error.lineno else str(error.msg)
    if isinstance(error, RecursionError | MemoryError):
        return "it is too large, or nested too deeply"
    return getattr(error, "strerror", None) or str(error)


def _is_the_projects(folder: Path) -> bool:
    return folder.name not in _OTHERS_FOLDERS and not any(os.path.lexists(folder / m) for m in _ENVIRONMENT_MARKS)


def _below(top: Path, given: Sequence[Path], skip: Skip) -> Iterator[Path]:
    """The files below a folder. A link to a folder is not followed: it may lead back, or to a disk of data."""
    waiting = [top]
    while waiting:
        folder, inner = waiting.pop(), []
        try:
            paths = [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
        except OSError as error:
            skip(folder, cause(error))
            continue
        for path in paths:
            if not os.path.isdir(path):
                yield from [path] if path.suffix.lower() in _MOST_MIB else []
            elif _is_the_projects(path) and not os.path.islink(path):
                inner.append(path)
            elif _is_the_projects(path) and not any(map(path.resolve().is_relative_to, given)):
                skip(path, "it is a link to a folder, which is read only if you name it")
        waiting += reversed(inner)


def find(paths: Sequence[Path], skip: Skip) -> Iterator[Path]:
    """The files to read, each once. A file or a folder that is named is taken whatever its name ends in."""
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise ValueError(f"cannot read {path}: {cause(error)}") from None
    given, seen = [path.resolve() for path in paths], set()
    for top in paths:
        for path in _below(top, given, skip) if top.is_dir() else [top]:
            if (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                yield path


def _parse(text: bytes | str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # such as of an invalid escape in a string
        return ast.parse(text)


def _parse_cell(text: str) -> ast.Module:
    try:
        return _parse(text)
    except SyntaxError:
        return _parse(_MAGIC.sub(r"\1pass", _TIMED.sub(r"\1", text)))


def _notebook(path: Path, data: bytes, skip: Skip) -> SourceFile:
    """A notebook's cells of Python, as one module."""
    try:
        cells = enumerate(json.loads(data)["cells"], 1)
        texts = {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] not in _PROSE}
    except (KeyError, TypeError):
        raise ValueError("it is not a notebook of format 4") from None
    body, starts, lines = [], [], 0
    for number, text in texts.items():
        try:
            body += [] if _OTHER_LANGUAGE.match(text) else ast.increment_lineno(_parse_cell(text), lines).body
        except (SyntaxError, ValueError) as error:
            skip(path, f"cell {number} only: {cause(error)}")
        starts.append((lines, number))
        lines += len(text.splitlines())
    return SourceFile(ast.Module(body, []), "\n".join(texts.values()).encode(errors="replace"), starts)


def read(path: Path, skip: Skip) -> SourceFile:
    status, most = path.stat(), _MOST_MIB.get(path.suffix.lower(), _MOST_MIB[".py"])
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for its writer
        raise ValueError("it is not a regular file")
    if status.st_size > most << 20:
        raise ValueError(f"it is larger than {most} MiB")
    data = path.read_bytes()
    return _notebook(path, data, skip) if path.suffix.lower() == ".ipynb" else SourceFile(_parse(data), data)


def has_own(module: str, path: Path) -> bool:
    """Whether the project has a module of this name, beside the file or beside the package that the file is in."""
    folders = path.absolute().parents
    top = next((folder for folder in folders if not os.path.exists(folder / "__init__.py")), folders[-1])
    return os.path.exists(top / f"{module}.py") or os.path.exists(top / module / "__init__.py")
