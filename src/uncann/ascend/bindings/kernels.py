"""The real and the fake kernel of a `Torch` form. The real one plans once for each layout of its arguments."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from uncann.ascend import findings, settings
from uncann.ascend.aclnn.tensors import Descriptor
from uncann.ascend.bindings import limits, out_arguments
from uncann.ascend.bindings.planning import Plan, call_of, check_one_device
from uncann.ascend.contract import Outputs, Placeholder, Spec, Torch
from uncann.ascend.contract.outputs import Output
from uncann.ascend.device import ledger, rules, state
from uncann.ascend.status import INVALID
from uncann.runtime import hooks
from uncann.runtime.private import in_forward_mode, increment_version
from uncann.runtime.staging import allocator
from uncann.runtime.transfer import check_stored

_MAX_PREPARED = 4096
prepared: dict[tuple[Any, ...], "_Prepared"] = {}


def binder(form: Torch) -> Callable[[tuple[Any, ...], Mapping[str, Any]], dict[str, Any]]:
    """A function from the dispatcher's arguments, which leave out defaults, to all of them by role."""
    roles = {name: role for role, name in reversed(form.names.items()) if role not in form.operator.outputs}
    roles = {
        name: roles.get(name) or next(r for r in form.out_roles if form.names[r] == name) for name in form.defaults
    }
    defaults, in_order = {roles[name]: value for name, value in form.defaults.items()}, list(roles.values())
    in_place = [(role, roles[form.names[role]]) for role in form.out_roles if role not in in_order]

    def bind(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        arguments = defaults.copy()
        arguments.update(zip(in_order, args, strict=False))
        for name in kwargs:
            arguments[roles[name]] = kwargs[name]
        for output, written_in_place in in_place:
            arguments[output] = arguments[written_in_place]
        return arguments

    return bind


def _tensors(form: Torch, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for role, name in form.names.items():
        yield from (named for named in out_arguments.each(name, arguments[role]) if isinstance(named[1], Tensor))


def _first_tensor(form: Torch, arguments: Mapping[str, Any]) -> Tensor:
    """A call's first tensor. All others must be on its device, but for those that may be on the host."""
    on_host = {form.names.get(role) for role in form.operator.on_host}
    named = _tensors(form, arguments)
    return check_one_device((name, tensor) for name, tensor in named if not (name in on_host and tensor.is_cpu))


def _described(form: Torch, arguments: Mapping[str, Any], *, outputs: bool) -> dict[str, Any]:
    """The descriptors of the inputs, or of the outputs that the caller passes in."""

    def describe(value: Any) -> Any:
        if isinstance(value, list):
            return [describe(item) for item in value if isinstance(item, Tensor)]
        return Descriptor.of(value) if isinstance(value, Tensor) else None

    return {role: describe(arguments[role]) for role in form.names if (role in form.out_roles) == outputs}


def _plan(form: Torch, chip: str, arguments: dict[str, Any]) -> Plan:
    plan = Plan(call_of(form, chip, dict(arguments)))
    if form.out_roles:
        out_arguments.check_outputs(form.names, _described(form, arguments, outputs=True), plan.outputs, INVALID)
    return plan


def _maker(output: Output, make: Callable[[Any, torch.dtype], Callable[[], Tensor]]) -> Callable[[], Any]:
    """A function that makes this result, uninitialised unless it is a placeholder."""
    if output is None or isinstance(output, int | torch.SymInt):
        return lambda: output
    if isinstance(output, list):
        makers = [make(*spec) for spec in output]
        return lambda: [maker() for maker in makers]
    empty = make(output.shape, output.dtype)
    is_filled = isinstance(output, Placeholder) and 0 not in output.shape
    return (lambda: empty().zero_()) if is_filled else empty


def _returned(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


class _Prepared:
    """A plan, and the functions that allocate its results."""

    def __init__(self, form: Torch, chip: str, arguments: dict[str, Any]) -> None:
        first = _first_tensor(form, arguments)
        self.plan, make = _plan(form, chip, arguments), functools.partial(allocator, device=first.device)
        outputs: Outputs = self.plan.outputs
        self.computed = [
            (role, _maker(outputs[role] if out_arguments.is_computed(outputs.get(role)) else None, make))
            for role in form.operator.outputs
        ]
        self.others = [
            (role, _maker(outputs.get(role), make))
            for role in form.returns
            if not out_arguments.is_computed(outputs.get(role))
        ]
        call = self.plan.call(dict(arguments))
        self.exceeded = [(limit, refusal.with_traceback(None)) for limit, refusal in call.exceeded(call.given)]
        self.on_cpu = first.is_cpu
        self.any_requires_grad = any(tensor.requires_grad for _, tensor in _tensors(form, arguments))
        self.written = [role for role in form.out_roles if out_arguments.is_computed(outputs.get(role))]
        tensors = {role: arguments[role] for role in form.names if isinstance(arguments[role], Tensor)}
        has_lists = len(tensors) != len(list(_tensors(form, arguments)))
        is_plain = not has_lists and all(isinstance(outputs[role], Spec) for role in self.written)
        self.placements = out_arguments.Placements(tensors, self.written) if self.written and is_plain else None


def _fill_out_arguments(form: Torch, ready: _Prepared, arguments: dict[str, Any]) -> dict[str, Any]:
    own, placements = {role: arguments[role] for role in form.out_roles}, ready.placements
    if placements is None:
        return _check_and_fill(form, ready.plan, arguments) | own
    if (placement := placements.of(arguments)) not in placements.allowed:
        results = _check_and_fill(form, ready.plan, arguments)
        is_direct = all(results[role].data_ptr() == own[role].data_ptr() for role in ready.written)
        if is_direct and len(placements.allowed) < _MAX_PREPARED:
            placements.allowed.add(placement)
        return results | own
    results = {role: own[role] if role in ready.written else make() for role, make in ready.computed}
    is_recorded = ready.any_requires_grad or torch._C._is_any_autocast_enabled()
    with _unrecorded() if is_recorded else contextlib.nullcontext():
        numbers = ready.plan.call(arguments).compute(*results.values())
    increment_version([own[role] for role in ready.written])
    return results | dict(numbers or {}) | own


def _check_and_fill(form: Torch, plan: Plan, arguments: dict[str, Any]) -> dict[str, Any]:
    inputs, outputs = (_described(form, arguments, outputs=outputs) for outputs in (False, True))
    own = {role: arguments[role] for role in form.out_roles}
    for role in filter(lambda role: out_arguments.is_computed(plan.outputs.get(role)), outputs):
        for name, tensor in out_arguments.each(form.names[role], outputs[role]):
            tensor.check_memory(name, written=True)
    results = out_arguments.fill(plan.call(arguments), plan.outputs, inputs, outputs)
    increment_version([tensor for found in own.values() for _, tensor in out_arguments.each("", found)])
    return results


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


def _refuse_tangents(form: Torch, arguments: Mapping[str, Any]) -> None:
    """Refuse forward-mode tangents, which would be dropped, or carried through only the steps in plain PyTorch."""
    for name, tensor in _tensors(form, arguments):
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{form.name} has no forward-mode derivative for {name}")


def real_kernel(form: Torch) -> Callable[..., Any]:
    """A form's kernel. It sees only CPU or CUDA tensors: the npu hands it host views, which keep `requires_grad`."""
    bind, names, returns, chip_now = binder(form), form.names, form.returns, settings.chip
    any_autocast = torch._C._is_any_autocast_enabled

    def layout(role: str, tensor: Tensor) -> tuple[Any, ...]:
        check_stored(names[role], tensor)
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu or tensor.device, tensor.requires_grad

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments, chip = bind(args, kwargs), chip_now()
        if in_forward_mode():
            _refuse_tangents(form, arguments)
        parts = [form, chip]
        for role, value in arguments.items():
            if isinstance(value, Tensor):
                value = layout(role, value)
            elif type(value) is list:
                value = tuple([layout(role, item) if isinstance(item, Tensor) else item for item in value])
            parts.append(value)
        if (ready := prepared.get(key := tuple(parts))) is None:
            ready = _Prepared(form, chip, arguments)
            if not ready.plan.varies:
                if len(prepared) >= _MAX_PREPARED:
                    prepared.clear()
                prepared[key] = ready

        if ready.on_cpu and hooks.run_on_host and not state.is_on_host():
            findings.found(rules.CPU_TENSORS, f"{form.name} was given CPU tensors")
        if ready.exceeded:
            limits.report(call_of(form, chip, {}), ready.exceeded)
        try:
            if form.out_roles:
                results = _fill_out_arguments(form, ready, arguments)
                results |= {role: make() for role, make in ready.others if results.get(role) is None}
                return _returned([results[role] for role in returns])
            call, results = ready.plan.call(arguments), {role: make() for role, make in ready.computed}
            if ready.any_requires_grad or any_autocast():
                with _unrecorded():
                    numbers = call.compute(*results.values())
            else:
                numbers = call.compute(*results.values())
        except RuntimeError as error:
            if state.is_on_host() and not state.on_host.depth:  # the fast path passes a Python kernel's errors on
                ledger.check_host(state.current(), error)
            raise
        for role, make in ready.others:
            results[role] = make()
        if numbers:
            results.update(numbers)
        return _returned([results[role] for role in returns])

    return kernel


def fake_kernel(form: Torch) -> Callable[..., Any]:
    bind = binder(form)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        first = _first_tensor(form, arguments := bind(args, kwargs))
        outputs = _plan(form, settings.chip(), arguments).outputs

        def make(shape: Any, dtype: torch.dtype) -> Callable[[], Tensor]:
            return lambda: first.new_empty(shape, dtype=dtype)

        return _returned(
            [arguments[role] if role in form.out_roles else _maker(outputs.get(role), make)() for role in form.returns]
        )

    return kernel
