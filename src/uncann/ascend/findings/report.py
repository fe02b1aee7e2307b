"""Findings as text, and the JSON file that gathers those of all processes."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import sys
import textwrap
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from uncann.ascend import settings

Entry: TypeAlias = dict[str, Any]

_VERSION = 1

_IRREPLACEABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.ENAMETOOLONG)
"""A file that can only be written in place: its folder is closed, or it is mounted into a container on its own."""

_writing = threading.RLock()  # the lock on the file is the whole process's
os.register_at_fork(after_in_child=_writing._at_fork_reinit)  # type: ignore[attr-defined]


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """The entries, merged to one for each rule at a line on a chip, in the order of the program's text."""
    found: dict[tuple[Any, ...], Entry] = {}
    for entry in entries:
        first = found.setdefault((entry["file"], entry["line"], entry["rule"], entry["chip"]), entry | {"count": 0})
        first["count"] += entry["count"]
    return [found[key] for key in sorted(found)]


def printable(line: str) -> str:
    """A line that is safe to print. A file's name or text may hold a line break or a terminal's escape sequence."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _explanation(entry: Entry) -> list[str]:
    notes = [f"On the {entry['chip']}: {entry['on_the_chip']}", f"Cure: {entry['cure']}"]
    return [textwrap.fill(note, 116, subsequent_indent="  ", break_on_hyphens=False) for note in notes]


def _place(entry: Entry) -> str:
    file = entry["file"]
    with contextlib.suppress(FileNotFoundError):  # the working directory has been deleted
        file = file.removeprefix(os.getcwd() + os.sep)
    return file.replace("\n", "\\n") + (f":{entry['line']}" if entry["line"] else "")


def heading(entries: Sequence[Entry]) -> str:
    count = len(merged(entries))
    advice = "" if settings.strict() else " To run it as an NPU would, add --strict."
    return f"{count} finding{'' if count == 1 else 's'}. An NPU would not run this program the same way.{advice}"


def as_text(entries: Iterable[Entry]) -> str:
    """Findings as a compiler words them: the place, the kind and the rule; the line; what the chip does; the cure."""
    paragraphs = []
    for entry in merged(entries):
        times = f" ({entry['count']} times)" if entry["count"] > 1 else ""
        status = f" (status {entry['status']})" if entry["status"] else ""
        code = [f"  {entry['code']}"] if entry["code"] else []
        body = textwrap.indent("\n".join([*code, f"{entry['message']}{status}.", *_explanation(entry)]), "  ")
        paragraphs.append(f"{_place(entry)}: {entry['kind']}: {entry['rule']}{times}\n{body}")
    return _printable_lines("\n\n".join(paragraphs))


def as_error(entry: Entry) -> str:
    last = f"Found at {_place(entry)} by uncann's rule {entry['rule']}, which --allow turns off"
    return _printable_lines("\n".join([f"{entry['message']}.", *_explanation(entry), last]))


def _dump(entries: Iterable[Entry]) -> bytes:
    """A report with a line for each entry. `indent` would take JSON's slow encoder, for every entry that is added."""
    lines = ",".join(f"\n  {json.dumps(entry)}" for entry in merged(entries))
    return f'{{"version": {_VERSION}, "findings": [{lines}\n]}}\n'.encode()


def _extended(text: bytes, entries: Sequence[Entry], *, afresh: bool) -> bytes:
    """A report with these entries too, or if `afresh` with these alone. Raises a ValueError for any other file."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        if (found := json.loads(text or _dump([])))["version"] == _VERSION:
            earlier = merged(found["findings"])
            return _dump(entries if afresh else [*earlier, *entries])
    raise ValueError("it holds something other than a report of findings")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """The report, once no other process is writing it. Unlike `flock`'s, this lock does not pass to a forked child."""
    while True:
        with path.open("a+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or the last holder has replaced it
                file.seek(0)
                yield file
                return


def _replace(path: Path, text: bytes) -> None:
    """Replace a file in one step, so that a kill or a full disk leaves the earlier one whole."""
    (draft := path.with_name(f".{path.name}.partial")).unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            shutil.copymode(path, draft)
            file.write(text)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def _update(path: Path, entries: Sequence[Entry], *, afresh: bool = False) -> None:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a plain file")
    with _writing, _locked(path := Path(os.path.realpath(path))) as file:
        text = _extended(file.read(64 << 20), entries, afresh=afresh)
        try:
            _replace(path, text)
        except OSError as error:
            if error.errno not in _IRREPLACEABLE:
                raise
            file.truncate(0)
            file.write(text)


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
            print(_printable_lines(f"uncann: cannot add to the report {path!r}: {error}"), file=sys.stderr)
