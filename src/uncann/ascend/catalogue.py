"""Every rule that can give a finding. `--allow` is checked against this list, and the manual's is made from it."""

import difflib
import fnmatch
from collections.abc import Iterable

from uncann.ascend.bindings import limits
from uncann.ascend.device import rules as runtime
from uncann.ascend.device.distributed import rules as hccl
from uncann.ascend.device.limits import manual as aten_manual
from uncann.ascend.device.limits import rules as aten
from uncann.ascend.device.races import rules as races
from uncann.ascend.findings import Rule

_ATEN = "PyTorch's own operators"
_INTRODUCTION = """# Rules of findings

This page is generated. It lists every rule that can give a [finding](../findings.md), with its kind and what the
chip does. A rule holds on both chips unless it names one. The sources are in
[these repositories](../ascend-support.md#reading-an-operators-section).
"""


def groups() -> dict[str, Iterable[Rule]]:
    """The rules, by the heading that the manual gives them."""
    return {
        "The runtime": runtime.RULES,
        "HCCL": hccl.RULES,
        "Races": races.RULES,
        "The vendor's operators": limits.rules(),
        _ATEN: aten.every(),
    }


def check_allowed(name: str, patterns: Iterable[str]) -> None:
    known = [rule.name for rules in groups().values() for rule in rules]
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(rule, pattern) for rule in known):
            nearest = difflib.get_close_matches(pattern, known, 1, 0)[0]
            raise ValueError(f"{name} must name a rule, got {pattern!r}. Did you mean {nearest!r}?")


def page() -> str:
    lines = [_INTRODUCTION]
    for heading, rules in groups().items():
        lines += [f"## {heading}", "", *(aten_manual.lines() if heading == _ATEN else map(Rule.as_markdown, rules))]
    return "\n".join(lines) + "\n"
