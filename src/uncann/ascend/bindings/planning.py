"""What every binding does with a call's arguments before anything is computed."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.utils import _pytree

from uncann.ascend.contract import Operands, Outputs, VendorOperator
from uncann.ascend.contract.forms import Form
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime.checks import either


def call_of(form: Form, chip: str, arguments: dict[str, Any]) -> VendorOperator:
    """Make a call of a form. `arguments`, which are by role, becomes its `__dict__`."""
    call = object.__new__(form.operator)
    call.__dict__, call.form, call.chip = arguments, form, chip
    return call


def check_one_device(named: Iterable[tuple[str, Any]]) -> Any:
    """Refuse tensors or descriptors, given with their names, that are on several devices.

    Returns the first, if there is one.
    """
    first: Any
    first_name, first = next(rest := iter(named), ("", None))
    for name, tensor in rest:
        if tensor.device != first.device:
            got = f"{first_name} is on {first.device} and {name} is on {tensor.device}"
            raise Refusal(INVALID, f"Expected all tensors to be on the same device, but {got}")
    return first


def _is_used(value: Any, default: Any) -> bool:
    return bool(value.numel()) if isinstance(value, Tensor) else bool(value) and value != default


def _refuse_missing(call: VendorOperator, given: Operands) -> None:
    for role in filter(given.has, call.missing):
        if _is_used(value := given[role], getattr(type(call), role, None)):
            raise given.lacks(f"`{role}`={value}" if isinstance(value, int | float) else f"`{role}`")


class Plan:
    """A call that has passed its checks. Unless `given.varies`, it holds for any other with the same layouts."""

    def __init__(self, call: VendorOperator, described: Mapping[str, Any] | None = None) -> None:
        self.form, self.chip = form, chip = call.form, call.chip
        given = Operands(call, described)
        given.require(*form.required)
        if chip not in form.chips:
            raise Refusal(form.chip_status, f"{form.name} needs {either(form.chips)}, but the chip is {chip}")
        if form.adapt:
            form.adapt(call, given)
        _refuse_missing(call, given)
        before = dict(vars(call))
        self.outputs: Outputs = call.plan(given)
        self.varies = given.varies
        self._derived = {name: value for name, value in vars(call).items() if before.get(name, self) is not value}
        if any(isinstance(leaf, Tensor) for leaf in _pytree.tree_leaves(self._derived)):
            raise TypeError(f"the plan of {type(call).__name__} must keep no tensor: it serves later calls")

    def call(self, arguments: dict[str, Any], described: Mapping[str, Any] | None = None) -> VendorOperator:
        """A call on other tensors of the same layouts, with the attributes that the plan would have set."""
        call = call_of(self.form, self.chip, arguments)
        if self.form.adapt:
            self.form.adapt(call, Operands(call, described))
        arguments.update(self._derived)
        return call
