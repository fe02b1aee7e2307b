"""Launch settings as data: each kernel's candidates, and the table of those that won on a GPU.

The table is JSON: `{GPU's name: {kernel's name: {shape class: {field: value}}}}`. `make gpu-tune` writes it.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
import triton

from uncann.runtime.gpu.launch import INTERPRETED, power_of_two
from uncann.runtime.operator import forget_prepared_calls

Candidate = TypeVar("Candidate", bound=NamedTuple)
Winners: TypeAlias = dict[str, dict[str, dict[str, dict[str, int]]]]

PACKAGED_WINNERS = Path(__file__).with_name("winners.json")


class Gpu(NamedTuple):
    """What a launch is planned for."""

    name: str
    architecture: int
    """The compute capability, such as 90. It is 0 where the interpreter is to take large tiles of its own."""
    multiprocessors: int

    @property
    def shared_bytes(self) -> int:
        """A multiprocessor's shared memory, less 2 KiB for sums across warps."""
        return (225 if self.architecture // 10 in (9, 10) else 97) << 10

    def stages(self, wanted: int, stage_bytes: int, taken: int = 0) -> int:
        """As many as fit in shared memory, beside the bytes `taken`. All but one of a loop's stages need a buffer."""
        return min(wanted, 1 + (self.shared_bytes - taken) // stage_bytes)


class Settings(Generic[Candidate]):
    """A kernel's candidates: named tuples of integers, of which the first is the default."""

    def __init__(self, name: str, *candidates: Candidate) -> None:
        self.name, self.candidates = name, candidates

    def choose(self, gpu: Gpu, shape_class: str) -> Candidate:
        """The winner. One that is no longer a candidate is passed over, since no test vouches for it."""
        if _forced.pick:
            picked: Candidate = _forced.pick(self, shape_class)
            return picked
        winner = _cached_winners(winners_path()).get(gpu.name, {}).get(self.name, {}).get(shape_class)
        return next((candidate for candidate in self.candidates if candidate._asdict() == winner), self.candidates[0])


def shape_class(rows: int, width: int, *variant: object) -> str:
    """The name of the shapes that share a winner, such as "bfloat16 e4m3 many x 8192"."""
    batch = "few" if rows <= 16 else "some" if rows <= 1024 else "many"
    return " ".join([*(str(word).removeprefix("torch.") for word in variant), f"{batch} x {power_of_two(width)}"])


def winners_path() -> Path:
    return Path(os.environ.get("UNCANN_GPU_WINNERS") or PACKAGED_WINNERS)


def read_winners(path: Path) -> Winners:
    """The table in a file, checked."""

    def is_table(value: object, depth: int) -> bool:
        if not depth:
            return type(value) is int
        return isinstance(value, dict) and all(is_table(inner, depth - 1) for inner in value.values())

    expected = f"{path} must be a table of launch settings from `make gpu-tune`, or {{}} for the defaults"
    try:
        winners: Winners = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{expected}, but it cannot be read: {error}") from None
    if not is_table(winners, 4):
        raise ValueError(f"{expected}, but it is not {{GPU: {{kernel: {{shape class: {{field: integer}}}}}}}}")
    return winners


_cached_winners = functools.cache(read_winners)


class _Forced(NamedTuple):
    pick: Callable[[Settings[Any], str], Any] | None = None
    large_tiles: bool = False


_forced = _Forced()


@contextlib.contextmanager
def forced(pick: Callable[[Settings[Any], str], Any] | None = None, large_tiles: bool = False) -> Iterator[None]:
    """Prepare all calls anew, with the candidate `pick(settings, shape_class)` in place of the winner.

    The interpreter's time goes by the tile and hardly by the element, so tests of large tensors ask for `large_tiles`.
    """
    global _forced
    before, _forced = _forced, _Forced(pick, large_tiles)
    forget_prepared_calls("triton")
    try:
        yield
    finally:
        _forced = before
        forget_prepared_calls("triton")


def gpu_of(device: torch.device) -> Gpu:
    """CPU tensors are interpreted, or only compiled for, as if on an H100."""
    if INTERPRETED:
        return Gpu("interpreter", 0 if _forced.large_tiles else 90, 132)
    if device.type != "cuda":
        return Gpu("absent", triton.runtime.driver.active.get_current_target().arch, 132)
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.name, 10 * found.major + found.minor, found.multi_processor_count)
