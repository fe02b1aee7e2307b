"""A rule is data: the messages, `--allow` and the manual's list all read it."""

import enum
from collections.abc import Collection
from typing import NamedTuple

from uncann.ascend.settings import BOTH_CHIPS
from uncann.ascend.status import Status


class Kind(enum.StrEnum):
    """What the chip does, which decides what `--strict` does."""

    REFUSED = "refused"
    DIFFERS = "differs"
    FALLBACK = "fallback"
    RACE = "race"


class Rule(NamedTuple):
    name: str
    """The rule's name. It is stable: users pass it to `--allow`."""
    kind: Kind
    says: str
    """What the chip does, as a sentence."""
    cure: str
    """The usual cure, as a sentence."""
    source: str
    """Where the vendor's code shows it, as "repository: path", with the names and commits of `bindings/manual.py`."""
    chips: Collection[str] = BOTH_CHIPS
    status: Status | None = None

    def as_markdown(self) -> str:
        """The rule's entry in the manual."""
        chips = "" if set(self.chips) == set(BOTH_CHIPS) else f", on the {', '.join(self.chips)}"
        heading = f"**`{self.name}`** ({self.kind.value}{chips})"
        return f"- {heading}<br>\n  {self.says}<br>\n  *Cure:* {self.cure}<br>\n  *Source:* `{self.source}`\n"
