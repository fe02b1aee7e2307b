"""`npu_grouped_matmul`: a matrix product for each expert, on floats, int8 or MX operands."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.operators import products
from uncann.ascend.operators.adapter import Arguments, allocate, check_tensors, taking
from uncann.ascend.operators.registry import register
from uncann.ascend.rules import FLOATS
from uncann.ascend.rules import grouped_matmul as rules
from uncann.ascend.rules.grouped_matmul import DEPTH, ROWS, UNCUT, Plan

_LISTS = ("bias", "scale", *rules.MISSING[:3], "per_token_scale")
_DIFFERENTIABLE = ("x", "weight", "bias")


def _signature(group_list: str) -> str:
    lists = [", ".join(f"Tensor[]? {name}=None" for name in names) for names in (_LISTS, rules.MISSING[3:])]
    return (
        f"Tensor[] x, Tensor[] weight, *, {lists[0]}, {group_list}? group_list=None, {lists[1]}, int? split_item=0, "
        "int? group_type=None, int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, "
        "int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, "
        "int? per_token_scale_dtype=None"
    )


def _of_expert(tensors: Sequence[Tensor] | None, group: int, rank: int) -> Any:
    """From a list of one tensor for each expert, of this rank, or of one with the experts in front."""
    if not tensors:
        return None
    return tensors[0][group] if tensors[0].ndim > rank else tensors[group]


def _groups(
    plan: Plan, spans: Sequence[slice], x: Sequence[Tensor], weight: Sequence[Tensor], y: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each group's views of these three, which may just as well be their gradients."""
    for group, span in enumerate(spans):
        if plan.cut == DEPTH:
            yield x[0][:, span], weight[0][span], _of_expert(y, group, 2)
        else:
            rows = x[0][span] if plan.cut == ROWS else x[group]
            yield rows, _of_expert(weight, group, 2), y[0][span] if plan.joined else y[group]


def _run(a: Arguments, listed: bool) -> list[Tensor]:
    plan = rules.plan(a, listed=listed)
    spans = rules.spans(plan, a.group_list, a.group_list_type)
    results = allocate(a.x[0], plan.results([span.stop - span.start for span in spans]))
    if plan.cut == ROWS and plan.joined:
        results[0][max((span.stop for span in spans), default=0) :] = 0
    xs = [products.activations(*x) for x in plan.xs]
    for group, (x, values, out) in enumerate(_groups(plan, spans, xs, a.weight, results)):
        if out.numel():
            weight, layout = plan.weights[group % len(plan.weights)]
            weight = weight._replace(values=values, scale=_of_expert(a.scale, group, 3 if layout.fmt else 1))
            token_scale = None
            if a.per_token_scale and not layout.fmt:
                token_scale = a.per_token_scale[0][spans[group]] if plan.cut == ROWS else a.per_token_scale[group]
            products.multiply(x, token_scale, weight, layout, _of_expert(a.bias, group, 1), out)
    return [result.detach() for result in results]


def _fake(a: Arguments, listed: bool) -> list[Tensor]:
    plan, counts = rules.plan(a, listed=listed), []
    check_tensors(a, real=False)
    if plan.cut == ROWS and not plan.joined:
        if listed:
            counts = [span.stop - span.start for span in rules.spans(plan, a.group_list, a.group_list_type)]
        else:
            counts = [torch.library.get_ctx().new_dynamic_size() for _ in range(plan.groups)]
    return [a.x[0].new_empty(shape, dtype=dtype) for shape, dtype in plan.results(counts)]


def _allocate_gradients(a: Arguments) -> list[list[Tensor]]:
    """Like x, weight and bias. A list is empty unless it is wanted.

    A transposed weight gets a transposed gradient, which autograd need not copy to give it to the parameter.
    """

    def room_for(name: str, tensor: Tensor) -> Tensor:
        transposed = name == "weight" and tensor.mT.is_contiguous()
        return tensor.new_empty(tensor.mT.shape).mT.detach() if transposed else tensor.new_empty(tensor.shape)

    lists = zip(_DIFFERENTIABLE, a.wanted, strict=True)
    return [[room_for(name, tensor) for tensor in getattr(a, name)] if wanted else [] for name, wanted in lists]


def _backward(a: Arguments, listed: bool) -> list[Tensor]:
    """For each group: grad_x = grad @ weight.T, grad_weight = x.T @ grad, and grad_bias = the sum of grad's rows."""
    plan = rules.plan(a, listed=listed)
    spans = rules.spans(plan, a.group_list, a.group_list_type)
    shapes = [tuple(spec.shape) for spec in plan.results([span.stop - span.start for span in spans])]
    if (came := [grad.shape for grad in a.grads]) != shapes:
        raise RuntimeError(f"grads must have the shapes of the results, {shapes}, got {came}")
    grad_x, grad_weight, grad_bias = _allocate_gradients(a)
    unused = slice(max((span.stop for span in spans), default=0), None)
    if grad_x and plan.cut != UNCUT:
        grad_x[0][unused if plan.cut == ROWS else (..., unused)] = 0
    if grad_weight and plan.cut == DEPTH:
        grad_weight[0][unused] = 0

    sources = _groups(plan, spans, a.x, a.weight, a.grads)
    targets = _groups(plan, spans, grad_x or a.x, grad_weight or a.weight, a.grads)
    for group, ((x, weight, grad), (to_x, to_weight, _)) in enumerate(zip(sources, targets, strict=True)):
        grad = grad.flatten(0, -2)
        if grad_x:
            products.multiply_floats(grad, weight.mT, None, to_x.flatten(0, -2))
        if grad_weight:
            products.multiply_floats(x.flatten(0, -2).mT, grad, None, to_weight)
        if grad_bias:
            _of_expert(grad_bias, group, 1).copy_(grad.sum(0, dtype=torch.float32))
    return [*grad_x, *grad_weight, *grad_bias]


def _fake_backward(a: Arguments, listed: bool) -> list[Tensor]:
    return [gradient for gradients in _allocate_gradients(a) for gradient in gradients]


def _overload(name: str, listed: bool) -> Any:
    return getattr(getattr(torch.ops.npu, name), "List" if listed else "default")


class _GroupedMatmul(torch.autograd.Function):
    """`tensors` repeats x, weight and bias, since autograd does not look into lists."""

    @staticmethod
    def forward(ctx: Any, a: Arguments, listed: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.listed, ctx.counts = listed, [len(getattr(a, name) or ()) for name in _DIFFERENTIABLE]
        ctx.options = {name: value for name, value in vars(a).items() if name not in _DIFFERENTIABLE}
        ctx.save_for_backward(None if listed else ctx.options.pop("group_list"), *tensors)
        return tuple(_below_autograd(a, listed))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{rules.NAME} has no second derivative, so create_graph must be False")
        group_list, *saved = ctx.saved_tensors
        tensors, needs = iter(saved), iter(ctx.needs_input_grad[2:])
        x, weight, bias = ([next(tensors) for _ in range(count)] for count in ctx.counts)
        wanted = [any([next(needs) for _ in range(count)]) for count in ctx.counts]
        options = {"group_list": group_list, "bias": bias or None} | ctx.options
        found = iter(_overload(f"_{rules.NAME}_backward", ctx.listed)(grads, wanted, x, weight, **options))
        given = [is_wanted for is_wanted, count in zip(wanted, ctx.counts, strict=True) for _ in range(count)]
        return None, None, *(next(found) if is_given else None for is_given in given)


def _below_autograd(a: Arguments, listed: bool) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return _overload(rules.NAME, listed)(**vars(a))


def _autograd(a: Arguments, listed: bool) -> list[Tensor]:
    tensors = [tensor for name in _DIFFERENTIABLE for tensor in getattr(a, name) or ()]
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors) and tensors[0].dtype in FLOATS:
        return list(_GroupedMatmul.apply(a, listed, *tensors))
    return _below_autograd(a, listed)


def _define(name: str, first: str, real: Any, fake: Any, autograd: Any = None, note: str = "") -> None:
    """Both overloads. `first` is the schema of any arguments before x."""

    def checked(a: Arguments, listed: bool) -> list[Tensor]:
        check_tensors(a, real=True)
        with torch._C._DisableAutocast():
            return real(a, listed)

    for listed, overload, group_list in ((False, "", "Tensor"), (True, ".List", "int[]")):
        schema = f"{name}{overload}({first}{_signature(group_list)}) -> Tensor[]"
        kernels = [kernel and taking(schema, partial(kernel, listed=listed)) for kernel in (checked, fake, autograd)]
        register(schema, *kernels[:2], autograd=kernels[2], note=note)


_define(
    rules.NAME,
    "",
    _run,
    _fake,
    _autograd,
    note="Floats, which have the gradient; int8; and MX on the 950. Missing: `offset`, `act_type`, the `antiquant_` "
    "and `activation_` arguments, an int32 result, int4, FP8 without MX scales, and `group_type=2` with `bias`, "
    "quantised operands or several tensors",
)
_define(f"_{rules.NAME}_backward", "Tensor[] grads, bool[] wanted, ", _backward, _fake_backward)
