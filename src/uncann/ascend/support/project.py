"""Which of the vendor's names a project uses, where, and which uncann lacks. The user must have opted in."""

import contextlib
import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from uncann.ascend.findings.report import printable
from uncann.ascend.support import coverage, files, presence, sites
from uncann.ascend.support.presence import MISSING, PRESENT, UNCHECKED

PROBED = "probed"

_HEADINGS = {
    PRESENT: "uncann has these",
    UNCHECKED: "These could not be checked",
    PROBED: "uncann lacks these, which the program only probes for",
    MISSING: "uncann lacks these",
}
_FAULTS = {MISSING: "uncann lacks its argument {}", "unknown": "it has no parameter {}"}


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would search each growing syntax tree again and again, doubling the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def _read(path: Path, skip: files.Skip) -> tuple[files.Cells, list[sites.Site]]:
    source = files.read(path, skip)
    return source.cells, sites.find(source.tree) if sites.may_have_sites(source.text) else []


def _sites_in(paths: Sequence[Path], skip: files.Skip) -> Iterator[tuple[Path, files.Cells, list[sites.Site]]]:
    for path in files.find(paths, skip):
        try:
            cells, found = _read(path, skip)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            skip(path, files.cause(error))
            continue
        if found and files.has_own("acl", path):  # a common name for access control lists
            found = [site for site in found if sites.root_of(site.meaning.name) != "acl"]
        yield path, cells, sorted(found, key=lambda site: site.line)


def _is_the_vendors(meaning: sites.Meaning) -> bool:
    """Whether a name is the vendor's.

    A variable that nothing binds is taken for a star import's if uncann has it, or if it is an operator's name.
    """
    if not meaning.guessed:
        return True
    variable = ".".join(meaning.name.split(".")[: meaning.guessed])
    owner, _, name = variable.rpartition(".")
    if owner == "torch_npu" and (name.startswith("npu_") or name in coverage.documented()):
        return True
    answer = presence.ask(variable)
    return answer.status == PRESENT or answer.note == presence.REFUSES


def _entry(name: str, status: str, note: str, places: list[dict[str, Any]]) -> dict[str, Any]:
    if status == MISSING:
        note = note or coverage.LEFT_OUT.get(name.removeprefix("torch_npu."), "")
        status = PROBED if all(place["probe"] for place in places) else status
    return {"name": name, "status": status, "note": note, "sites": places}


def scan(paths: Sequence[Path]) -> dict[str, Any]:
    skipped: list[dict[str, str]] = []
    used: dict[tuple[str, str, str], list[dict[str, Any]]] = defaultdict(list)
    arguments, count = [], 0
    for path, cells, found in _sites_in(paths, lambda path, why: skipped.append({"file": str(path), "reason": why})):
        count += 1
        for site in found:
            meaning, line, *_, call = site
            if not _is_the_vendors(meaning):
                continue
            answer, place = presence.ask(meaning.name), {"file": str(path), **files.place(cells, line)}
            name = sites.canonical(answer.name)
            if answer.name.count(".") >= meaning.assigned:
                probe = site.survives(name, exists=answer.note == presence.REFUSES)
                used[name, answer.status, answer.note].append(place | {"probe": probe})
            for argument, status in presence.faults(answer.value, call) if call else ():
                arguments.append({"name": name, "argument": argument, "status": status, **place})
    names = [_entry(*key, used[key]) for key in sorted(used)]
    missing = [entry["name"] for entry in names if entry["status"] == MISSING]
    return {"files": count, "missing": missing, "names": names, "arguments": arguments, "skipped": skipped}


def _where(place: dict[str, Any]) -> str:
    cell = f":cell {place['cell']}" if "cell" in place else ""
    return f"{place['file']}{cell}:{place['line']}" + (" (probe)" if place.get("probe", False) else "")


def _lines(found: dict[str, Any]) -> Iterator[str]:
    """The report's lines. What stops the program comes last, where a terminal shows it."""
    for status, heading in _HEADINGS.items():
        if entries := [entry for entry in found["names"] if entry["status"] == status]:
            yield f"{heading}:"
            for entry in entries:
                yield f"  {entry['name']}" + (f": {entry['note']}" if entry["note"] else "")
                yield from dict.fromkeys(f"    {_where(place)}" for place in entry["sites"])
            yield ""
    if found["arguments"]:
        yield "These calls may be refused:"
        for fault in found["arguments"]:
            yield f"  {_where(fault)}: {fault['name']}: {_FAULTS[fault['status']].format(fault['argument'])}"
        yield ""
    counts = Counter(entry["status"] for entry in found["names"])
    shown = ", ".join(f"{counts[status]} {status}" for status in _HEADINGS if counts[status] or status == MISSING)
    skipped = f" Skipped: {len(found['skipped'])}." if found["skipped"] else ""
    yield f"Files read: {found['files']}.{skipped} The vendor's names: {shown}."


def as_text(found: dict[str, Any]) -> str:
    return "\n".join(map(printable, _lines(found)))
