"""Makes an operator's real, fake and autograd kernels from a plan, a function and a gradient."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor

from uncann.ascend.operators.registry import register
from uncann.runtime import staging
from uncann.runtime.definition import Spec
from uncann.runtime.transfer import check_stored

Arguments: TypeAlias = SimpleNamespace
"""A call's arguments under the schema's names, with the defaults filled in."""

_allocator = functools.lru_cache(1024)(staging.allocator)


class Gradient(NamedTuple):
    differentiable: Callable[[Arguments], int]
    """How many of the results, from the first on, have a gradient."""
    kept: Sequence[int]
    """The indices of the results that `backward` needs."""
    backward: Callable[[Arguments, Sequence[Any], Sequence[Tensor]], Mapping[str, Tensor]]
    """`backward(arguments, kept, grads)` calls one operator, and returns the gradients by the arguments' names."""
    unread: Collection[str] = ()
    """The tensor arguments that `backward` does not need. They are not saved, and it gets None for them."""


class _Last(torch.autograd.Function):
    """A backward pass under `create_graph=True`, whose results would otherwise pass for constants."""

    @staticmethod
    def forward(ctx: Any, name: str, backward: Callable[[], Any], *sources: Tensor | None) -> Any:
        ctx.operator = name
        return backward()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(f"{ctx.operator} has no second derivative")


def _differentiating(name: str, call: Callable[[Arguments], Any], gradient: Gradient) -> Callable[[Arguments], Any]:
    def forward(ctx: Any, names: tuple[str, ...], *values: Any) -> Any:
        given = dict(zip(names, values, strict=True))
        arguments = Arguments(**given)
        with torch._C._AutoDispatchBelowAutograd():
            output = call(arguments)
        results = (output,) if isinstance(output, Tensor) else output
        ctx.count = gradient.differentiable(arguments)
        ctx.tensors = [key for key in names if isinstance(given[key], Tensor)]
        given.update(dict.fromkeys(gradient.unread))
        kept = [results[index] for index in gradient.kept]
        ctx.numbers = {place: value for place, value in enumerate(kept) if isinstance(value, int)}
        kept = [None if place in ctx.numbers else value for place, value in enumerate(kept)]
        ctx.save_for_backward(*(given.pop(key) for key in ctx.tensors), *kept)
        ctx.names, ctx.options = names, given
        ctx.mark_non_differentiable(*(result for result in results[ctx.count :] if isinstance(result, Tensor)))
        ctx.set_materialize_grads(ctx.count > 1)  # or each of the other results would cost a tensor of zeros
        return output

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * (1 + len(ctx.names))
        saved = ctx.saved_tensors
        arguments = Arguments(**dict(zip(ctx.tensors, saved, strict=False)), **ctx.options)

        def run() -> tuple[Tensor | None, ...]:
            kept = [ctx.numbers.get(place, value) for place, value in enumerate(saved[len(ctx.tensors) :])]
            found = gradient.backward(arguments, kept, grads[: ctx.count])
            return None, *(found.get(key) if key in ctx.tensors else None for key in ctx.names)

        return _Last.apply(name, run, *saved, *grads) if torch.is_grad_enabled() else run()

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)  # `grad_fn` shows this name
    return lambda arguments: function.apply(tuple(vars(arguments)), *vars(arguments).values())


def check_tensors(arguments: Arguments, *, real: bool) -> Tensor:
    """All are on one device, those in lists too, and if `real`, they still have their memory. Returns the first."""
    named = []
    for key, value in vars(arguments).items():
        if isinstance(value, Tensor):
            named.append((key, value))
        elif isinstance(value, list):
            named += ((f"{key}[{index}]", item) for index, item in enumerate(value) if isinstance(item, Tensor))
    first, model = named[0]
    for name, tensor in named:
        if tensor.device != model.device:
            came = f"{first} is on {model.device} and {name} is on {tensor.device}"
            raise RuntimeError(f"Expected all tensors to be on the same device, but {came}")
        if real:
            check_stored(name, tensor)
    return model


def allocate(model: Tensor, specs: Iterable[Spec]) -> list[Tensor]:
    """Uninitialised, on the device of `model`."""
    return [_allocator(tuple(shape), dtype, model.device)() for shape, dtype in specs]


def _standalone(result: Tensor) -> Tensor:
    """Autograd forbids writing to a result that it takes for a view."""
    result = result.contiguous()
    return result.detach() if result._is_view() else result


def taking(schema: str, kernel: Callable[[Arguments], Any]) -> Callable[..., Any]:
    """`kernel`, as the dispatcher calls it."""
    defaults = {argument.name: argument.default_value for argument in torch._C.parse_schema(schema).arguments}
    return lambda *args, **kwargs: kernel(Arguments(**defaults | dict(zip(defaults, args, strict=False)) | kwargs))


def define(
    schema: str,
    plan: Callable[[Arguments], Sequence[Spec | int | None]],
    run: Callable[[Arguments], Sequence[Any]],
    gradient: Gradient | None = None,
    *,
    namespace: str = "npu",
    **options: Any,
) -> None:
    """`plan` makes every check and describes the results. `run` finds that in `arguments.specs`, and computes them.

    `options` are `register`'s. Its `autograd` is for where a `gradient` will not do.
    """
    name = schema.partition("(")[0]

    def returned(results: Sequence[Any]) -> Any:
        return results[0] if len(results) == 1 else tuple(results)

    def real(arguments: Arguments) -> Any:
        check_tensors(arguments, real=True)
        arguments.specs = plan(arguments)
        with torch._C._DisableAutocast():
            results = run(arguments)
        return returned([_standalone(result) if isinstance(result, Tensor) else result for result in results])

    def fake(arguments: Arguments) -> Any:
        model = check_tensors(arguments, real=False)
        return returned(
            [model.new_empty(s.shape, dtype=s.dtype) if isinstance(s, Spec) else s for s in plan(arguments)]
        )

    def call(arguments: Arguments) -> Any:
        return getattr(getattr(torch.ops, namespace), name).default(**vars(arguments))

    if gradient:
        options["autograd"] = taking(schema, _differentiating(name, call, gradient))
    register(schema, taking(schema, real), taking(schema, fake), namespace=namespace, **options)
