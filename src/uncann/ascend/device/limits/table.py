"""The facts in `data/`, which are read when the first operator is called.

A line of `op*.txt` is about some tensor arguments of some overloads, and the file's name is the repository of its
source. It lists a dtype if either the aclnn function's page or its code does, so only what both lack is refused. "="
repeats the column before it, and "-" stands for no limit. Where the adapter in op-plugin deals with a dtype itself, the
line lists that too, and where it may cast the argument or take it to the CPU, there is no line. `fallbacks.txt` has the
overloads for which the vendor registers no kernel.
"""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from uncann.ascend import settings

_DATA = Path(__file__).with_name("data")

DTYPES = {
    "bool": (torch.bool, 11),
    "u8": (torch.uint8, 0),
    "i8": (torch.int8, 1),
    "i16": (torch.int16, 2),
    "i32": (torch.int32, 3),
    "i64": (torch.int64, 4),
    "u16": (torch.uint16, 27),
    "u32": (torch.uint32, 28),
    "u64": (torch.uint64, 29),
    "e4m3": (torch.float8_e4m3fn, 24),
    "e5m2": (torch.float8_e5m2, 23),
    "f16": (torch.float16, 5),
    "bf16": (torch.bfloat16, 15),
    "f32": (torch.float32, 6),
    "f64": (torch.float64, 7),
    "c32": (torch.complex32, 8),
    "c64": (torch.complex64, 9),
    "c128": (torch.complex128, 10),
}
"""The dtypes by their names in the data, each with its number as a `c10::ScalarType`.

No other dtype is ever refused.
"""

CHECKED_DTYPES = tuple(dtype for dtype, _ in DTYPES.values())


class ArgumentLimit(NamedTuple):
    """What an overload takes for some of its tensor arguments."""

    arguments: tuple[str, ...]
    refused: Mapping[str, frozenset[torch.dtype]]
    """The dtypes that each chip refuses."""
    promotes: bool
    """Whether another operand may promote a refused dtype to one that is taken."""
    max_rank: int | None
    source: str

    @property
    def ever_refused(self) -> frozenset[torch.dtype]:
        """The dtypes that either chip refuses."""
        return frozenset().union(*self.refused.values())

    def takes(self, chip: str) -> list[torch.dtype]:
        return [dtype for dtype in CHECKED_DTYPES if dtype not in self.refused[chip]]


def operator_of(overload: str) -> str:
    """The name that an operator's overloads share, with those that work in place."""
    name = overload.partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def _rows(name: str) -> Iterator[list[str]]:
    lines = (_DATA / f"{name}.txt").read_text("ascii").splitlines()
    return (line.split(" | ") for line in lines if not line.startswith("#"))


@functools.cache
def _columns() -> dict[str, list[list[str]]]:
    found: dict[str, list[list[str]]] = {}
    for repository in ("ops-math", "ops-nn", "ops-cv", "op-plugin"):
        for overloads, *columns in _rows(repository):
            for overload in overloads.split():
                found.setdefault(overload, []).append([*columns, repository])
    return found


@functools.cache
def _refused(taken: str) -> frozenset[torch.dtype]:
    return frozenset(() if taken == "-" else set(CHECKED_DTYPES) - {DTYPES[name][0] for name in taken.split()})


def overloads() -> list[str]:
    """The overloads that have a limit, such as "abs" and "abs.out"."""
    return sorted(_columns(), key=lambda overload: (operator_of(overload).strip("_"), overload))


def limits_of(overload: str) -> list[ArgumentLimit]:
    return [
        ArgumentLimit(
            arguments=tuple(arguments.split()),
            refused={
                settings.ASCEND_910B: _refused(older),
                settings.ASCEND_950: _refused(older if newer == "=" else newer),
            },
            promotes=tested == "promoted",
            max_rank=None if rank == "-" else int(rank),
            source=f"{repository}: {', '.join(paths.split())}",
        )
        for arguments, older, newer, tested, rank, paths, repository in _columns().get(overload, ())
    ]


@functools.cache
def fallbacks() -> dict[str, str]:
    """For each overload that falls back to the CPU, the one that the vendor's warning names."""
    return {overload: row[0] for row in _rows("fallbacks") for overload in " ".join(row).split()}
