"""`Operands`: the checks by role, which name an argument as its caller knows it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from uncann.ascend import dtypes
from uncann.ascend.contract import checks
from uncann.ascend.contract.outputs import UNKNOWN
from uncann.ascend.status import INVALID, NULL, Refusal, Status
from uncann.runtime.checks import either
from uncann.runtime.definition import Spec

if TYPE_CHECKING:
    from uncann.ascend.contract.definition import VendorOperator

_Meaning = TypeVar("_Meaning")
_C_DTYPES = {number: name for name, number in dtypes.GE_NUMBERS.items()}


class Operands:
    """A call's arguments by role. An output is among them where the caller passes it in, as C does.

    A role that is None, or that the form lacks, passes every check of a tensor, so one plan serves all forms. A list of
    tensors is checked one by one.

    Args:
        described: C's descriptor of each tensor, or a list of them, by role.
    """

    def __init__(self, call: "VendorOperator", described: Mapping[str, Any] | None = None) -> None:
        self._call, self._described = call, described or {}
        self.in_c, self.chip = call.form.in_c, call.chip
        self.varies = False
        """Whether the plan depends on more than layouts and options, so that it must be made for each call."""

    def __getitem__(self, role: str) -> Any:
        return getattr(self._call, role, None)

    def name(self, role: str) -> str:
        return self._call.form.names.get(role, role)

    def has(self, role: str) -> bool:
        """Whether the form has a parameter for this role."""
        return role in self._call.form.names

    def tensors(self, roles: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """The tensors of these roles that are given, with their names."""
        for role in roles:
            if isinstance(value := self[role], list):
                yield from ((f"{self.name(role)}[{i}]", t) for i, t in enumerate(value) if isinstance(t, Tensor))
            elif isinstance(value, Tensor):
                yield self.name(role), value

    def element_type(self, role: str) -> str:
        """The name of a tensor's dtype, or of the first in a list. In C, it may be one that PyTorch lacks."""
        found = self._described.get(role) or self[role]
        found = found[0] if isinstance(found, list) else found
        return dtypes.torch_name(found.dtype) if isinstance(found, Tensor) else found.type_name

    def format_of(self, role: str) -> int | None:
        """The `aclFormat` of a tensor that C passed."""
        return found.format if (found := self._described.get(role)) else None

    def values(self, role: str) -> Any:
        """A tensor's values as a list, for results whose sizes depend on them. None where it has no data yet."""
        self.varies, tensor = True, self[role]
        return None if tensor.is_meta or isinstance(tensor, FakeTensor) else tensor.tolist()

    def unknown_size(self) -> Any:
        """A result's size, when `values` gave None."""
        return UNKNOWN if self.in_c else torch.library.get_ctx().new_dynamic_size()

    def refusal(self, role: str, expected: str, got: Any, status: Status = INVALID) -> Refusal:
        return Refusal(status, f"{self.name(role)} {expected}, got {got}")

    def lacks(self, mode: str, got: Any = None) -> NotImplementedError:
        """The error for a mode in the definition's `missing`. Roles in backticks take the caller's names."""
        words = [self.name(part) if index % 2 else part for index, part in enumerate(mode.split("`"))]
        ending = "" if got is None else f", got {got}"
        return NotImplementedError(f"uncann's {self._call.form.name} does not support {''.join(words)}{ending}")

    def require(self, *roles: str, why: str = "") -> None:
        for role in filter(self.has, roles):
            if self[role] is None:
                kind = next(p.type for p in self._call.form.parameters if p.name == self.name(role))
                what = "a tensor" if "Tensor" in kind and "List" not in kind else "given"
                raise self.refusal(role, f"must be {what}{why}", None, NULL)

    def check_not_empty(self, *roles: str) -> None:
        for named in self.tensors(roles):
            checks.check_not_empty(*named)

    def check_dtype(self, allowed: Collection[torch.dtype], *roles: str, status: Status = INVALID) -> None:
        for role in roles:
            for name, tensor in self.tensors([role]):
                got = self.element_type(role) if role in self._described and name == self.name(role) else None
                checks.check_dtype(name, tensor, allowed, got=got, status=status)

    def check_rank(self, ranks: Sequence[int], *roles: str, status: Status = INVALID) -> None:
        """Refuse any other rank. `ranks` holds the one rank, or the least and the most."""
        for named in self.tensors(roles):
            checks.check_rank(*named, *ranks, status=status)

    def check_shape(self, role: str, *shapes: Sequence[int], status: Status = INVALID) -> None:
        """Refuse a tensor that has none of these shapes."""
        for named in self.tensors([role]):
            checks.check_shape(*named, *shapes, status=status)

    def check_shapes(self, **shapes: Sequence[int]) -> None:
        for role, shape in shapes.items():
            self.check_shape(role, shape)

    def check_same_shape(self, first: str, *roles: str) -> None:
        for name, tensor in self.tensors(roles):
            if not checks.has_shape(tensor, shape := self[first].shape):
                expected = f"the same as {self.name(first)} shape, {list(shape)}"
                raise Refusal(INVALID, f"{name} shape must be {expected}, got {list(tensor.shape)}")

    def check_matches(self, spec: Spec, *roles: str) -> None:
        for role in roles:
            self.check_dtype((spec.dtype,), role)
            self.check_shape(role, spec.shape)

    def check_plain_format(self, *roles: str) -> None:
        """Refuse a tensor in a private format.

        C's binding does this after the plan. A plan calls it where the vendor checks formats earlier.
        """
        for role in roles:
            found = self._described.get(role)
            for descriptor in found if isinstance(found, list) else [found]:
                if descriptor is not None and descriptor.private_format:
                    raise self.refusal(role, "must have a plain format, such as ACL_FORMAT_ND", descriptor.format_name)

    def check_option(self, role: str, choices: Collection[Any], case: str = "", *, status: Status = INVALID) -> None:
        """Refuse a value that is not among the choices. `case` says when these are the choices, as in "for FP8"."""
        checks.check_option(self.name(role), self[role], choices, case, status=status)

    def check_between(self, role: str, least: float, most: float, *, status: Status = INVALID) -> None:
        if not least <= self[role] <= most:
            raise self.refusal(role, f"must be from {least} to {most}", self[role], status)

    def check_axis(self, role: str, of: str) -> None:
        checks.check_axis(self.name(role), self[role], self[of])

    def dtype_name(self, role: str) -> str | None:
        """What a dtype argument means. C numbers dtypes in one way, and torch_npu in two. A default may be a name."""
        value = self[role]
        if isinstance(value, int):
            return _C_DTYPES.get(value) if self.in_c else dtypes.dtype_name(value)
        return None if value is None else dtypes.torch_name(value)

    def choose_dtype(self, role: str, choices: Mapping[str, _Meaning], *, status: Status = INVALID) -> _Meaning:
        """What `choices`, whose keys name dtypes, holds for a dtype argument."""
        if (name := self.dtype_name(role)) is None or name not in choices:
            numbers = dtypes.GE_NUMBERS if self.in_c else dtypes.CONSTANTS
            expected = either(f"{choice} ({numbers[choice]})" if choice in numbers else choice for choice in choices)
            got = f"{name} ({self[role]})" if name and isinstance(self[role], int) else self[role]
            raise self.refusal(role, f"must be {expected}", got, status)
        return choices[name]
