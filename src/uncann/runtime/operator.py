"""`Operator`: the one way to register an operator with its checks, reference, kernels and gradient."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from uncann.runtime import hooks
from uncann.runtime.call import Call
from uncann.runtime.definition import Definition, Gradient, Tensors
from uncann.runtime.private import in_forward_mode, increment_version, is_batched, observed

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_MAX_PREPARED_CALLS = 1024

# `Library.impl` adds a fifth of the time per call that `torch.library.custom_op` does.
_LIBRARY = torch.library.Library("uncann", "FRAGMENT")
_OPERATORS: "weakref.WeakSet[Operator]" = weakref.WeakSet()


def forget_prepared_calls(backend: str) -> None:
    """Have a backend prepare each call anew, after a change to its settings."""
    for operator in _OPERATORS:
        operator._calls = {key: call for key, call in operator._calls.items() if call.backend != backend}


def _as_sequence(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result


class Operator:
    """Registers `torch.ops.uncann.<name>`, and `<name>_out`, which takes the outputs as further arguments."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._required = len(definition.options.split(",")) if definition.options else 0
        self._calls: dict[tuple[Any, ...], Call] = {}
        _OPERATORS.add(self)
        self._functional = self._register_functional()
        self._mutating = self._register_mutating()
        self._record: Any = definition.gradient and self._autograd_function(definition.gradient).apply

    def __call__(self, tensors: Tensors, options: tuple[Any, ...], out: Tensors | None = None) -> Sequence[Tensor]:
        """Call the operator. Where nothing could tell, this skips the dispatcher, which costs more than a row does."""
        if not torch.compiler.is_compiling() and not observed():
            enabled, recorded = torch.is_grad_enabled(), False
            for t in tensors if out is None else tensors + out:
                if type(t) in PLAIN_TENSORS:
                    if enabled and t.requires_grad:
                        recorded = True
                elif t is not None:
                    break
            else:
                if not recorded or (out is None and (not self._record or torch.is_inference_mode_enabled())):
                    return self._run(tensors, options, out)
                if out is None:
                    return self._record(*tensors, *self.definition.with_flags(options))
        options = self.definition.with_flags(options)
        for t in (*tensors, *(out or ())):  # Dynamo 2.11 cannot add a named tuple to a tuple
            if t is not None and type(t) not in PLAIN_TENSORS and hasattr(t, "device_mesh"):
                from uncann.runtime import sharding

                return sharding.call(self, self.definition, tensors, options, out)
        if not torch.compiler.is_compiling():
            self.definition.check(tensors, options, out)  # the dispatcher's own complaints would be RuntimeErrors
            self._refuse_tangents(tensors)
        if out is not None:
            self.definition.check_needs_no_gradient(tensors, out)
            self._mutating(*tensors, *options[: self._required], *out, *options[self._required :])
            return out
        return _as_sequence(self._functional(*tensors, *options))

    def differentiable(self, tensors: Tensors, options: tuple[Any, ...]) -> Sequence[Tensor]:
        """Call a backward operator. Under `create_graph=True` its reference runs, which autograd can differentiate."""
        if torch.is_grad_enabled():
            return self.definition.reference(*tensors, *options)
        if torch.compiler.is_compiling() or not any(t is not None and is_batched(t) for t in tensors):
            return self(tensors, options)
        return _as_sequence(self._functional(*tensors, *options))  # the dispatcher loops over the batch

    def fill(self, tensors: Tensors, options: tuple[Any, ...], out: Tensors) -> None:
        """Fill `out` for another operator's kernel, which knows that the tensors have memory and overlap as allowed."""
        self._run(tensors, options, out, vouched=True)

    def _run(
        self, tensors: Tensors, options: tuple[Any, ...], out: Tensors | None, vouched: bool = False
    ) -> Sequence[Tensor]:
        """Find or prepare the `Call` for these layouts, and run it. Every path to a kernel leads through here.

        With `vouched`, the caller has checked the tensors' memory and overlap.
        """
        given = tensors if out is None else tensors + out
        forced = os.environ.get("UNCANN_BACKEND")
        try:
            layout = [
                (t.shape, t.stride(), t.dtype, t.is_cpu or t.device, t.is_neg()) if t is not None else t for t in given
            ]
            key = (forced, options, *map(type, options), *layout)  # with the types, or `True` would pass for `1`
            call = self._calls.get(key)
        except (RuntimeError, TypeError):  # a tensor without strides, or an option that cannot be hashed
            self.definition.check(tensors, options, out)
            raise
        if call is None:
            if hooks.run_on_host and isinstance(tensors[0], Tensor) and tensors[0].device.type == "npu":
                return self._run_on_host(hooks.run_on_host, tensors, options, out)
            if len(self._calls) >= _MAX_PREPARED_CALLS:
                self._calls.clear()
            call = self._calls[key] = Call(self.definition, tensors, options, out, forced)
        if vouched:
            call.run(*[tensor for tensor in given if tensor is not None])
            return ()
        return call(given, out)

    def _run_on_host(self, on_host: Any, tensors: Tensors, options: tuple[Any, ...], out: Tensors | None) -> Any:
        definition, count = self.definition, len(tensors)
        definition.check(tensors, options, out)
        names, given = [*definition.inputs, *definition.outputs], tensors + (out or ())

        def run(*views: Tensor) -> Sequence[Tensor]:
            return self._run(views[:count], options, views[count:] or None)

        results = on_host(definition.name, names, len(given) - count, run, *given)
        increment_version(out or [])
        return results

    def _refuse_tangents(self, tensors: Tensors) -> None:
        """Refuse forward-mode tangents, which the dispatcher would drop in silence."""
        if in_forward_mode() and (gradient := self.definition.gradient):
            for name, tensor in self.definition.named(tensors, None):
                if name in gradient.inputs and forward_ad.unpack_dual(tensor).tangent is not None:
                    raise NotImplementedError(f"{self.definition.name} has no forward-mode derivative for {name}")

    def _autograd_function(self, gradient: Gradient) -> Any:
        """The `autograd.Function` of `register_autograd`, without its two trips through the dispatcher."""
        count = len(self.definition.inputs)

        def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
            results = tuple(self._run(args[:count], args[count:], None))
            gradient.setup_context(ctx, args, results[0] if len(results) == 1 else results)
            return results

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradient.backward)}
        return type(self.definition.name, (torch.autograd.Function,), methods)  # `grad_fn` shows this name

    def _register_functional(self) -> Any:
        definition, count = self.definition, len(self.definition.inputs)

        def returned(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
            return results[0] if len(results) == 1 else tuple(results)

        def real(*args: Any) -> Any:
            return returned(self._run(args[:count], args[count:], None))

        def fake(*args: Any) -> Any:
            specs = definition.check(args[:count], args[count:], None)
            return returned([args[0].new_empty(shape, dtype=dtype) for shape, dtype in specs])

        results = ", ".join(["Tensor"] * len(definition.outputs))
        return self._register(definition.name, [], f"({results})", real, fake)

    def _register_mutating(self) -> Any:
        definition, count = self.definition, len(self.definition.inputs)
        first, stop = count + self._required, count + self._required + len(definition.outputs)

        def split(args: tuple[Any, ...]) -> tuple[Tensors, tuple[Any, ...], Tensors]:
            return args[:count], (*args[count:first], *args[stop:]), args[first:stop]

        def real(*args: Any) -> None:
            tensors, options, out = split(args)
            definition.check_needs_no_gradient(tensors, out)
            self._run(tensors, options, out)

        def fake(*args: Any) -> None:
            definition.check(*split(args))

        mutated = [f"Tensor(a{index}!) {name.replace('.', '_')}" for index, name in enumerate(definition.outputs)]
        return self._register(f"{definition.name}_out", mutated, "()", real, fake)

    def _register(self, name: str, mutated: list[str], results: str, real: Any, fake: Any) -> Any:
        flags = [f"bool {flag}=False" for flag in self.definition.flags]
        arguments = ", ".join(filter(None, [self.definition.tensors, self.definition.options, *mutated, *flags]))
        _LIBRARY.define(f"{name}({arguments}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Negative")  # `Call` sees to negated views
        torch.library.register_fake(f"uncann::{name}", fake, lib=_LIBRARY)
        if (gradient := self.definition.gradient) and not mutated:
            torch.library.register_autograd(
                f"uncann::{name}", gradient.backward, setup_context=gradient.setup_context, lib=_LIBRARY
            )
        else:
            _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return getattr(torch.ops.uncann, name).default
