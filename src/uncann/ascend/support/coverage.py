"""How many of the operators that the vendor documents uncann has, and which it lacks."""

import functools
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uncann.ascend.support import presence

LEFT_OUT = {
    "npu_matmul_compress_dequant": "Only the 310P has it, and the format of its compressed weights is not published",
}
"""The operators that real projects call and that have no published definition, each with what is lacking."""

_DEPRECATED = "Deprecated by the vendor"

_SECTION = """\
uncann has {present} of the {documented} operators that op-plugin documents, which is {share:.0%}.
Without those that the vendor has deprecated, it has {current_present} of {current}, which is {current_share:.0%}.
An operator is documented if it has a schema, and a page or a docstring, at the commit given below. Some operators in
the table above have neither page nor docstring, and are not counted.

| Subject | uncann has | Absent |
|---|--:|---|
{groups}

Real projects call the following, but no definition of them is published:

| Operator | Why it is left out |
|---|---|
{left_out}"""


@functools.cache
def _groups() -> dict[str, list[str]]:
    listed = tomllib.loads(Path(__file__).with_name("documented.toml").read_text(encoding="utf-8"))
    return {subject: names.split() for subject, names in listed.items()}


def documented() -> list[str]:
    return [name for names in _groups().values() for name in names]


def has(operator: str) -> bool:
    return presence.ask(f"torch_npu.{operator}").status == presence.PRESENT


def measure() -> dict[str, Any]:
    groups = [
        {"subject": subject, "documented": len(names), "absent": [name for name in names if not has(name)]}
        for subject, names in _groups().items()
    ]
    total, present = len(documented()), sum(map(has, documented()))
    return {"documented": total, "present": present, "share": present / total, "groups": groups, "left_out": LEFT_OUT}


def _rows(groups: list[dict[str, Any]]) -> Iterator[str]:
    for group in groups:
        absent, total = group["absent"], group["documented"]
        yield f"| {group['subject']} | {total - len(absent)} of {total} | {', '.join(f'`{name}`' for name in absent)} |"


def as_markdown(found: dict[str, Any]) -> str:
    groups = [group for group in found["groups"] if group["subject"] != _DEPRECATED]
    current = sum(group["documented"] for group in groups)
    present = current - sum(len(group["absent"]) for group in groups)
    tables = {
        "groups": "\n".join(_rows(found["groups"])),
        "left_out": "\n".join(f"| `{name}` | {reason} |" for name, reason in found["left_out"].items()),
    }
    return _SECTION.format(**found | tables, current=current, current_present=present, current_share=present / current)
