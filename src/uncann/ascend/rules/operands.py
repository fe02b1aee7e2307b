"""The checks by role, for an operator whose arguments have other names in each interface."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from uncann.ascend import rules
from uncann.ascend.status import INVALID, Refusal, Status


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

    def _tensors(self, roles: Iterable[str]) -> list[tuple[str, rules.Operand]]:
        return [(self.name(role), tensor) for role in roles if (tensor := self[role]) is not None]

    def refusal(self, role: str, expected: str, came: Any, status: Status = INVALID) -> Refusal:
        return Refusal(status, f"{self.name(role)} {expected}, got {came}")

    def require(self, *roles: str, why: str = "") -> None:
        rules.check_given(why, **{self.name(role): self[role] for role in roles})

    def check_not_empty(self, *roles: str) -> None:
        for named in self._tensors(roles):
            rules.check_not_empty(*named)

    def check_dtype(self, dtypes: Sequence[torch.dtype], *roles: str) -> None:
        for named in self._tensors(roles):
            rules.check_dtype(*named, dtypes)

    def check_rank(self, ranks: Sequence[int], *roles: str) -> None:
        """`ranks` is one, or the least and the most."""
        for named in self._tensors(roles):
            rules.check_rank(*named, *ranks)

    def check_shape(self, role: str, *shapes: Sequence[int]) -> None:
        for named in self._tensors([role]):
            rules.check_shape(*named, *shapes)

    def check_shapes(self, **shapes: Sequence[int]) -> None:
        for role, shape in shapes.items():
            self.check_shape(role, shape)

    def check_same_shape(self, model: str, *roles: str) -> None:
        for name, tensor in self._tensors(roles):
            if not rules.has_shape(tensor, shape := self[model].shape):
                expected = f"the same as {self.name(model)} shape, {list(shape)}"
                raise Refusal(INVALID, f"{name} shape must be {expected}, got {list(tensor.shape)}")

    def check_option(self, role: str, choices: Sequence[Any]) -> None:
        rules.check_option(self.name(role), self[role], choices)
