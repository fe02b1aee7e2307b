"""What the rules did to a graph."""

from typing import NamedTuple


class Match(NamedTuple):
    """A chain that a rule fused, or nearly did."""

    rule: str
    node: str
    """The node's name in the graph that Inductor lowers."""
    reason: str | None
    """Why the rule did not fire, or None if it did."""


Finding = Match  # its name in earlier releases


class Report(NamedTuple):
    """What `explain` returns. Printing it gives a line for each match."""

    fired: list[Match]
    declined: list[Match]

    def __str__(self) -> str:
        lines = [f"fused     {found.rule} at {found.node}" for found in self.fired]
        lines += [f"not fused {found.rule} at {found.node}: {found.reason}" for found in self.declined]
        return "\n".join(lines) or "No rule matched, or came close."
