"""Findings as text, and the JSON file that gathers those of all processes."""

import fcntl
import json
import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from uncann.ascend import settings

Entry: TypeAlias = dict[str, Any]

_VERSION = 1


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """The entries, merged to one for each rule at a line on a chip, in the order of the program's text."""
    found: dict[tuple[Any, ...], Entry] = {}
    for entry in entries:
        first = found.setdefault((entry["file"], entry["line"], entry["rule"], entry["chip"]), entry | {"count": 0})
        first["count"] += entry["count"]
    return [found[key] for key in sorted(found)]


def _printable(text: str) -> str:
    """Text that is safe to print. A file's name or a line of it may hold what a terminal would obey."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)


def _explanation(entry: Entry) -> list[str]:
    notes = [f"On the {entry['chip']}: {entry['on_the_chip']}", f"Cure: {entry['cure']}"]
    return [textwrap.fill(note, 116, subsequent_indent="  ", break_on_hyphens=False) for note in notes]


def _place(entry: Entry) -> str:
    file = os.path.relpath(entry["file"]) if entry["file"].startswith(os.getcwd() + os.sep) else entry["file"]
    return file.replace("\n", "\\n") + (f":{entry['line']}" if entry["line"] else "")


def heading(entries: Sequence[Entry]) -> str:
    count = len(merged(entries))
    advice = "" if settings.strict() else " --strict makes the program meet them."
    return f"{count} finding{'' if count == 1 else 's'} of what would go otherwise on an NPU.{advice}"


def as_text(entries: Iterable[Entry]) -> str:
    """Findings as a compiler words them: the place, the kind and the rule; the line; what the chip does; the cure."""
    paragraphs = []
    for entry in merged(entries):
        times = f" ({entry['count']} times)" if entry["count"] > 1 else ""
        status = f" (status {entry['status']})" if entry["status"] else ""
        code = [f"  {entry['code']}"] if entry["code"] else []
        body = textwrap.indent("\n".join([*code, f"{entry['message']}{status}.", *_explanation(entry)]), "  ")
        paragraphs.append(f"{_place(entry)}: {entry['kind']}: {entry['rule']}{times}\n{body}")
    return _printable("\n\n".join(paragraphs))


def as_error(entry: Entry) -> str:
    last = f"Found at {_place(entry)} by uncann's rule {entry['rule']}, which --allow turns off"
    return _printable("\n".join([f"{entry['message']}.", *_explanation(entry), last]))


def _dump(entries: Iterable[Entry]) -> str:
    return json.dumps({"version": _VERSION, "findings": merged(entries)}, indent=2) + "\n"


def _entries_in(text: bytes) -> list[Entry]:
    """The entries of a report. Raises a ValueError for any other file."""
    try:
        found = json.loads(text or _dump([]))
        return merged(found["findings"]) if found["version"] == _VERSION else merged(found)
    except (ValueError, TypeError, KeyError):
        raise ValueError("it holds something other than a report of findings") from None


def _update(path: Path, entries: Sequence[Entry], *, afresh: bool = False) -> None:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a plain file")
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        earlier = _entries_in(file.read(64 << 20))
        file.truncate(0)
        file.write(_dump([*([] if afresh else earlier), *entries]).encode())


def start(name: str, path: str | os.PathLike[str], *, afresh: bool) -> str:
    """Make sure now that the report can be written. Returns its whole path, since a process may change its folder."""
    try:
        _update(whole := Path(path).absolute(), [], afresh=afresh)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{name} must be a report that can be written, got {os.fspath(path)!r}: {cause}") from None
    return str(whole)


def add(entries: Sequence[Entry]) -> None:
    """Add entries to the report, if one was asked for."""
    if entries and (path := os.environ.get("UNCANN_REPORT")):
        try:
            _update(Path(path), entries)
        except (OSError, ValueError) as error:
            print(_printable(f"uncann: cannot add to the report {path!r}: {error}"), file=sys.stderr)
