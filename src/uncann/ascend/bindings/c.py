"""Both phases of every `C` form. The first checks and plans, on tensors without data. The second computes."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from uncann.ascend import settings
from uncann.ascend.aclnn import executors, table, values
from uncann.ascend.aclnn.signatures import Entry, entry
from uncann.ascend.aclnn.tensors import Descriptor
from uncann.ascend.bindings import limits, out_arguments
from uncann.ascend.bindings.planning import Plan, call_of, check_one_device
from uncann.ascend.contract import C, Operands, VendorOperator
from uncann.ascend.contract.forms import TENSOR, TENSOR_LIST
from uncann.ascend.device import state
from uncann.ascend.operators import definitions
from uncann.ascend.status import INVALID, NULL, Refusal

_MAX_CHECKED = 1024
_checked: dict[tuple[Any, ...], tuple[Plan, list[str], list[Any]]] = {}


def _has_own_layout(tensor: Descriptor | None) -> bool:
    return tensor is not None and tensor.private_format and not tensor.tiled


class _TwoPhaseCall:
    """One call's arguments, between its two phases."""

    def __init__(self, form: C, passed: tuple[Any, ...]) -> None:
        self.form, self.chip = form, settings.chip()
        by_name = {p.name: values.resolve(p.name, p.type, v) for p, v in zip(form.parameters, passed, strict=True)}
        tensors = {p.name for p in form.parameters if p.type in (TENSOR, TENSOR_LIST)}
        self.tensors = {role: by_name[name] for role, name in form.names.items() if name in tensors}
        self.options = {role: by_name[name] for role, name in form.names.items() if name not in tensors}
        for parameter in form.parameters:  # a null string stands for the default
            if parameter.type == "const char*" and by_name[parameter.name] is None:
                del self.options[next(role for role, name in form.names.items() if name == parameter.name)]
        self.stand_ins: list[tuple[Descriptor, Descriptor]] = []
        """Each descriptor that stands in for one of the caller's, with the caller's, whose address it follows."""
        self.replaced = {role: self.tensors[role] for role in form.stored if _has_own_layout(self.tensors[role])}
        for role, own in self.replaced.items():
            self.tensors[role] = own.storage(form.names[role])
            self.stand_ins.append((self.tensors[role], own))
        self.outputs = {role: self.tensors[role] for role in form.out_roles}
        self.inputs = {role: found for role, found in self.tensors.items() if role not in self.outputs}

    def _arguments(self, inputs_as: Callable[[Descriptor, str], Any]) -> dict[str, Any]:
        arguments = dict(self.options)
        for role, found in self.tensors.items():
            convert = Descriptor.layout if role in self.outputs else inputs_as
            tensors = [convert(tensor, name) for name, tensor in out_arguments.each(self.form.names[role], found)]
            arguments[role] = tensors if isinstance(found, list) else tensors[0] if tensors else None
        return arguments

    def _plan(self, inputs_as: Callable[[Descriptor, str], Any]) -> tuple[Plan, VendorOperator]:
        call = call_of(self.form, self.chip, self._arguments(inputs_as))
        if unset := [role for role in self.form.names if not hasattr(call, role)]:
            raise Operands(call).refusal(unset[0], "must be a string", "a null pointer", NULL)
        plan = Plan(call, self.tensors)
        out_arguments.check_outputs(self.form.names, self.outputs, plan.outputs, self.form.shape_status)
        return plan, call

    def _layouts(self) -> tuple[Any, ...]:
        """All that the checks of a plan depend on."""
        options = (tuple(value) if isinstance(value, list) else value for value in self.options.values())
        tensors = (
            tuple(tensor.key for tensor in found) if isinstance(found, list) else found and found.key
            for found in self.tensors.values()
        )
        return self.form, self.chip, *self.options, *options, *tensors

    def _check_layouts(self) -> tuple[Plan, list[str], list[Any]]:
        """Check the call. Returns its plan, the outputs that it writes, and the limits that it exceeds."""
        plan, call = self._plan(Descriptor.layout)
        written = [role for role in self.outputs if out_arguments.is_computed(plan.outputs.get(role))]
        used, given = [*self.inputs, *written] if written else [], Operands(call, self.tensors)
        given.check_plain_format(*(role for role in used if role not in (*self.form.private_formats, self.form.tiled)))
        check_one_device(self._named(used))
        exceeded = [(limit, refusal.with_traceback(None)) for limit, refusal in call.exceeded(given)]
        if exceeded and not self.form.lenient:
            raise exceeded[0][1]
        return plan, written, exceeded

    def _named(self, roles: Iterable[str]) -> list[tuple[str, Descriptor]]:
        return [named for role in roles for named in out_arguments.each(self.form.names[role], self.tensors[role])]

    def check(self) -> None:
        if (known := _checked.get(layouts := self._layouts())) is None:
            known = self._check_layouts()
            if len(_checked) >= _MAX_CHECKED:
                _checked.clear()
            if not known[0].varies:
                _checked[layouts] = known
        self.plan, written, exceeded = known
        if exceeded:
            limits.report(call_of(self.form, self.chip, {}), exceeded)
        self.written = self._named(written)
        for name, tensor in self._named(self.inputs) if written else ():
            tensor.check_memory(name, written=False)
        for name, tensor in self.written:
            tensor.check_memory(name, written=True)
        if self.form.tiled and written:
            self._expect_tiles(self.form.tiled)

    def _expect_tiles(self, role: str) -> None:
        for name, tensor in out_arguments.each(self.form.names[role], self.tensors[role]):
            if role in self.outputs:
                plain = tensor.tile_in_place(name)
                self.inputs = {other: plain if found is tensor else found for other, found in self.inputs.items()}
                self.tensors |= self.inputs
                self.stand_ins.append((plain, tensor))
            elif tensor.tensor is None and not tensor.tiled:  # a torch tensor's format is only a label
                raise Refusal(INVALID, f"{name} must be in ACL_FORMAT_FRACTAL_NZ, got {tensor.format_name}")

    def run(self) -> None:
        if all(tensor.empty for _, tensor in self.written):
            return
        plan = self.plan
        for stand_in, own in self.stand_ins:
            stand_in.address = own.address
        for name, tensor in self.written:  # whose addresses may have been set since
            tensor.check_memory(name, written=True)
        if plan.varies:
            plan, call = self._plan(Descriptor.read)
        else:
            call = plan.call(self._arguments(Descriptor.read), self.tensors)
        with state.on_host:
            out_arguments.fill(call, plan.outputs, self.inputs, self.outputs)


def _first_phase(form: C, *passed: Any) -> tuple[int, int]:
    """`aclnn<Stem>GetWorkspaceSize`: returns the size of the workspace, and an executor."""
    call = _TwoPhaseCall(form, passed)
    call.check()
    written = {form.names[role] for role in call.outputs}
    slots = {form.names[role]: found for role, found in (call.tensors | call.replaced).items()}
    inputs = {form.names[role]: call.replaced.get(role, found) for role, found in call.inputs.items()}
    outputs = [found for name, found in slots.items() if name in written]
    return 0, executors.add(executors.Executor(form.name, [*slots.values()], [*inputs.values()], outputs, call.run))


def _entries(form: C) -> Iterator[Entry]:
    declared = (f"{'aclTensor*' if p.name in form.mutable else p.type} {p.name}" for p in form.parameters)
    name, parameters = form.name, ", ".join(declared)
    first = f"aclnnStatus {name}GetWorkspaceSize({parameters}, uint64_t* workspaceSize, aclOpExecutor** executor)"
    second = f"aclnnStatus {name}(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream)"
    yield entry(form.headers, first, functools.partial(_first_phase, form))
    yield entry(form.headers, second, functools.partial(executors.launch, name))
    yield from (entry(form.headers, *companion) for companion in form.companions.items())


@functools.cache
def entries() -> list[Entry]:
    """Every function of the C interface: the runtime's, and then the operators'."""
    forms = [form for operator in definitions() for form in operator.forms if isinstance(form, C)]
    return [*table.ENTRIES, *(phase for form in forms for phase in _entries(form))]
