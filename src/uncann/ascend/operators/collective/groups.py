"""The checks of a group's name and size, and the meeting of its ranks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from uncann.ascend.contract import Operands
from uncann.ascend.device.distributed import links
from uncann.ascend.device.distributed.links import ALONE
from uncann.ascend.device.distributed.meeting import Meeting

_LONGEST_NAME = 127


def check_name(given: Operands, role: str) -> None:
    if not 0 < len(given[role].encode()) <= _LONGEST_NAME:
        raise given.refusal(role, f"must have 1 to {_LONGEST_NAME} bytes", repr(given[role]))


def check_size(given: Operands, name_role: str, size_role: str, sizes: Collection[int]) -> None:
    check_name(given, name_role)
    if given[name_role] == ALONE:
        given.check_option(size_role, (1,), f"for the group {ALONE!r}")
    else:
        given.check_option(size_role, sizes)


def link_of(given: Operands, role: str) -> links.Link:
    if (link := links.find(given[role])) is None:
        raise given.refusal(role, "must be a name from get_hccl_comm_name, of a live group", repr(given[role]))
    return link


def meet(given: Operands, role: str, terms: Mapping[str, Any], members: Sequence[int] | None = None) -> Meeting:
    """A meeting with the group that `role` names. All forms of an operator may meet one another."""
    link = link_of(given, role)
    return Meeting(link, given["forms"][0].name, terms, members)


def check_place(given: Operands, name_role: str, size_role: str, rank_role: str | None = None) -> None:
    """Check that the caller is right about the group's size, and about its own rank."""
    link, name = link_of(given, name_role), given.name(name_role)
    if given[size_role] != link.size:
        raise given.refusal(size_role, f"must be the size of {name}, {link.size}", given[size_role])
    if rank_role and given[rank_role] != link.rank:
        raise given.refusal(rank_role, f"must be this process's rank in {name}, {link.rank}", given[rank_role])
