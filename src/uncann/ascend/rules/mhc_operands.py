"""The checks that the mHC and attention rules are made of, in the wording that the vendor's tests match."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from uncann.ascend.rules import Operand
from uncann.ascend.status import INVALID, NULL, Refusal, Status
from uncann.runtime.checks import either


def _spelled(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").upper()


class Operands:
    """A call's arguments by role. A role that is missing or None passes every check but `require`.

    So one rule serves a caller that brings its outputs and one that does not.

    Args:
        given: The arguments, under the names that the caller knows and that messages use.
        roles: For each role that goes by another name there, that name.
    """

    def __init__(self, given: Mapping[str, Any], **roles: str) -> None:
        self._given, self._roles = given, roles

    def name(self, role: str) -> str:
        return self._roles.get(role, role)

    def __getitem__(self, role: str) -> Any:
        return self._given.get(self.name(role))

    def _tensors(self, roles: Iterable[str]) -> list[tuple[str, Operand]]:
        return [(role, tensor) for role in roles if (tensor := self[role]) is not None]

    def refusal(self, role: str, expected: str, came: Any, status: Status = INVALID) -> Refusal:
        return Refusal(status, f"{self.name(role)} {expected}, got {came}")

    def require(self, *roles: str, why: str = "") -> None:
        for role in roles:
            if self[role] is None:
                raise self.refusal(role, f"must be a tensor{why}", None, NULL)

    def check_not_empty(self, *roles: str) -> None:
        for role, tensor in self._tensors(roles):
            if 0 in tensor.shape:
                raise self.refusal(role, "must not be empty", f"shape {list(tensor.shape)}")

    def check_dtype(self, dtypes: Sequence[torch.dtype], *roles: str) -> None:
        for role, tensor in self._tensors(roles):
            if tensor.dtype not in dtypes:
                raise self.refusal(role, f"dtype must be {either(map(_spelled, dtypes))}", _spelled(tensor.dtype))

    def check_rank(self, ranks: Sequence[int], *roles: str) -> None:
        for role, tensor in self._tensors(roles):
            if len(tensor.shape) not in ranks:
                raise self.refusal(role, f"dim must be {either(ranks)}", f"shape {list(tensor.shape)}")

    def check_shape(self, role: str, *shapes: Sequence[int]) -> None:
        """Any of `shapes` will do."""
        if (tensor := self[role]) is not None and not any(_same(tensor.shape, shape) for shape in shapes):
            raise self.refusal(role, f"shape must be {either(map(list, shapes))}", list(tensor.shape))

    def check_shapes(self, **shapes: Sequence[int]) -> None:
        for role, shape in shapes.items():
            self.check_shape(role, shape)

    def check_same_shape(self, model: str, *roles: str) -> None:
        shape = self[model].shape
        for role, tensor in self._tensors(roles):
            if not _same(tensor.shape, shape):
                expected = f"shape must be the same as {self.name(model)} shape, {list(shape)}"
                raise self.refusal(role, expected, list(tensor.shape))

    def check_choice(self, role: str, choices: Sequence[Any]) -> None:
        if self[role] not in choices:
            expected = (
                f"from {choices[0]} to {choices[-1]}" if isinstance(choices, range) else either(map(repr, choices))
            )
            raise self.refusal(role, f"must be {expected}", repr(self[role]))


def _same(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Ranks first: comparing sizes of unrelated dimensions would make `torch.compile` guard on them."""
    return len(shape) == len(other) and tuple(shape) == tuple(other)
