"""The Autograd kernel of a `Torch` form. Where nothing needs a gradient, it goes straight to the real one."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from uncann.ascend import findings, settings
from uncann.ascend.bindings import limits
from uncann.ascend.bindings.kernels import binder
from uncann.ascend.bindings.planning import call_of
from uncann.ascend.contract import Operands, Torch, VendorOperator
from uncann.ascend.device import rules
from uncann.runtime.private import in_forward_mode

_C: Any = torch._C
_BACKENDS = (_C.DispatchKey.CPU, _C.DispatchKey.CUDA)


class _NoSecondDerivative(torch.autograd.Function):
    """A backward pass under `create_graph=True`, whose results would otherwise pass for constants."""

    @staticmethod
    def forward(ctx: Any, name: str, backward: Callable[[], Any], *sources: Tensor | None) -> Any:
        ctx.operator = name
        return backward()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(f"{ctx.operator} has no second derivative")


class _Flat:
    """Values by role, taken apart into their tensors and the rest. Autograd does not look into lists."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.rest, self.places = dict(values), list[tuple[str, int | None]]()
        for role, value in values.items():
            if isinstance(value, Tensor):
                self.rest[role] = None
                self.places.append((role, None))
            elif isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
                self.rest[role] = [None] * len(value)
                self.places += [(role, index) for index in range(len(value))]

    def tensors(self, values: Mapping[str, Any]) -> list[Any]:
        """The tensors among `values`, in the order of `places`. A role that is left out gives None."""
        found = [(values.get(role), index) for role, index in self.places]
        return [value if value is None or index is None else value[index] for value, index in found]

    def values(self, tensors: Sequence[Any]) -> dict[str, Any]:
        values = {role: list(value) if isinstance(value, list) else value for role, value in self.rest.items()}
        for (role, index), tensor in zip(self.places, tensors, strict=True):
            if index is None:
                values[role] = tensor
            else:
                values[role][index] = tensor
        return values


def _adapted(form: Torch, chip: str, arguments: Mapping[str, Any]) -> VendorOperator:
    call = call_of(form, chip, dict(arguments))
    if form.adapt:
        form.adapt(call, Operands(call))
    return call


def _is_float(result: Any) -> bool:
    first = result[0] if isinstance(result, list) and result else result
    return isinstance(first, Tensor) and first.is_floating_point()


def _function(form: Torch) -> Any:
    operator = form.operator
    wanted = list(inspect.signature(operator.gradient).parameters)[1:] if operator.gradient else []
    kept = [role for role in wanted if role in form.returns]
    sources = [role for role in form.returns if f"grad_{role}" in wanted or not operator.gradient]

    def forward(ctx: Any, record: dict[str, Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        """Run the call in `record`, and leave there the results that are not tensors."""
        arguments, ctx.inputs, ctx.chip = record["arguments"], record["inputs"], settings.chip()
        returned = record["run"]()
        results = dict(zip(form.returns, returned if len(form.returns) > 1 else [returned], strict=True))
        record["results"] = ctx.results = _Flat(results)
        call, outputs = _adapted(form, ctx.chip, arguments), ctx.results.tensors(results)
        ctx.sources = [role for role in sources if _is_float(results[role]) and call.has_gradient(role)]
        places = zip(ctx.results.places, outputs, strict=True)
        ctx.mark_non_differentiable(*(tensor for (role, _), tensor in places if role not in ctx.sources))
        # Zeros for a result that was not used, unless they would be made for the results without a gradient alone.
        ctx.set_materialize_grads(len(outputs) == 1 or sum(role in ctx.sources for role, _ in ctx.results.places) > 1)
        # An empty result, through which a second derivative would reach the inputs that are not saved.
        link = [outputs[0].new_empty(0, dtype=torch.float32)] if operator.unread and ctx.sources else []
        if operator.gradient:
            read = {role: value for role, value in arguments.items() if role not in operator.unread}
            ctx.save_for_backward(*ctx.inputs.tensors(read), *ctx.results.tensors({r: results[r] for r in kept}), *link)
        else:
            ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in tensors]
        return *outputs, *link

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed, count = ctx.needs_input_grad[1:], len(ctx.inputs.places)
        grads = grads[: len(ctx.results.places)]
        upstream = {f"grad_{role}": grad for role, grad in ctx.results.values(grads).items() if role in ctx.sources}
        if all(grad is None for grad in grads):
            return (None,) * (1 + count)
        if not (operator.gradient or operator.backward_raises):
            message, warning = f"a backward pass reached {form.name}", limits.NO_AUTOGRAD_KERNEL.format(form.name)
            findings.found(rules.NO_DERIVATIVE, message, warning=warning)
            return (None,) * (1 + count)
        if not operator.gradient:
            refuse = functools.partial(torch.ops.npu._no_derivative, [g for g in grads if g is not None], form.name)
            return None, *(refuse(*ctx.layouts[place]) if needs else None for place, needs in enumerate(needed))
        saved = ctx.saved_tensors
        call = _adapted(form, ctx.chip, ctx.inputs.values(saved[:count]))
        call.needed = {role for (role, _), needs in zip(ctx.inputs.places, needed, strict=True) if needs}
        if operator.limits:
            call.needed = {*call.needed} - limits.report(call, call.exceeded(call.given, in_backward=True))
        if not call.needed:
            return (None,) * (1 + count)
        known = ctx.results.values(saved[count : count + len(grads)])

        def run() -> tuple[Tensor | None, ...]:
            found = call.gradient(*(upstream.get(name) if name not in kept else known[name] for name in wanted))
            return None, *ctx.inputs.tensors({role: found.get(role) for role in call.needed})

        if torch.is_grad_enabled() and not operator.twice_differentiable:
            return _NoSecondDerivative.apply(form.name, run, *saved, *grads)
        return run()

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(form.name.partition(".")[0], (torch.autograd.Function,), methods)  # `grad_fn` shows this name


def autograd_kernel(form: Torch, overload: Any, real: Callable[..., Any]) -> Callable[..., Any]:
    """The Autograd kernel of a form. It takes the dispatcher's key set first."""
    bind, function = binder(form), _function(form)
    differentiates = form.operator.gradient is not None or form.operator.backward_raises
    is_next: dict[int, bool] = {}  # for each key set, whether the real kernel comes next

    def below(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (direct := is_next.get(bits := keys.raw_repr())) is None:
            direct = is_next[bits] = (keys & _C._after_autograd_keyset).highestPriorityTypeId() in _BACKENDS
        if direct:
            return real(*args, **kwargs)
        with _C._AutoDispatchBelowAutograd():
            return overload.redispatch(keys & _C._after_autograd_keyset, *args, **kwargs)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not _C._any_requires_grad(*args, **kwargs) and not in_forward_mode():
            return below(keys, args, kwargs)
        arguments = bind(args, kwargs)
        if form.redirect and (name := form.redirect(call_of(form, settings.chip(), dict(arguments)))):
            return getattr(getattr(torch.ops, form.namespace), name)(*args, **kwargs)
        if not (differentiates or settings.strict()) or not (torch.is_grad_enabled() or in_forward_mode()):
            return below(keys, args, kwargs)
        inputs = _Flat(arguments)
        record = {"arguments": arguments, "inputs": inputs, "run": lambda: below(keys, args, kwargs)}
        tensors = function.apply(record, *inputs.tensors(arguments))
        flat: Any = record["results"]
        results = list(flat.values(tensors[: len(flat.places)]).values())
        return results[0] if len(results) == 1 else tuple(results)

    return kernel


def refuse_derivative(grads: Sequence[Tensor], name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The operator `npu::_no_derivative`: raises unless every gradient is zero.

    Zeros pass because a compiler traces every backward pass, and gives unused results zeros.
    """
    if any(grad.any() for grad in grads):
        raise RuntimeError(f"derivative for npu::{name} is not implemented: the vendor's operator has none")
    return grads[0].new_zeros(shape, dtype=dtype)
