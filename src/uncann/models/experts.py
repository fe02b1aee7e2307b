"""Stacked experts, taken apart: each expert gets linear layers of its own, as MX checkpoints store them.

transformers holds a layer's experts in a few parameters, in one of several orders. The modules here stand in for its
own, and their linear layers are views of the same memory until they are quantised.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

_Model = TypeVar("_Model", bound=nn.Module)
PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
"""The usual stacks, and the layers that each holds for one expert."""


class Order(NamedTuple):
    """How one parameter holds the experts' weights, or their biases."""

    experts: int
    parts: tuple[str, ...]
    """What it holds of each expert, such as "gate_proj.weight" and "up_proj.weight"."""
    transposed: bool = False
    """Whether a matrix is [in, out]."""
    interleaved: bool = False
    """Whether the parts take turns, output by output. Otherwise one follows the other."""

    def upright(self, stack: Tensor) -> Tensor:
        """The parameter as [experts, out, in], or as [experts, out] for biases."""
        stack = stack if len(stack) == self.experts else stack.unflatten(0, (self.experts, -1))
        return stack.mT if self.transposed else stack

    def names(self) -> list[str]:
        return [f"{expert}.{part}" for expert in range(self.experts) for part in self.parts]

    def cut(self, upright: Tensor) -> dict[str, Tensor]:
        """Views, by their names within the experts' module. Only rows are moved, so it suits codes and scales too."""
        count = len(self.parts)
        parts = [upright[:, index::count] for index in range(count)] if self.interleaved else upright.chunk(count, 1)
        views = itertools.chain.from_iterable(zip(*(part.unbind() for part in parts), strict=True))
        return dict(zip(self.names(), views, strict=True))


def linear_of(weight: nn.Parameter, bias: nn.Parameter | None = None) -> nn.Linear:
    """A linear layer around these. Its constructor would make and initialise others, for thousands of experts."""
    linear = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(linear)
    linear.out_features, linear.in_features = weight.shape
    linear.register_parameter("weight", weight)
    linear.register_parameter("bias", bias)
    return linear


def _without_stacks(module: nn.Module) -> Any:
    """A copy that keeps the settings, the methods and the parts that the experts share."""
    rules = copy.copy(module)
    rules._parameters = {}
    rules._modules = {name: part for name, part in module._modules.items() if name != "mlp"}
    return rules


class Expert(nn.Module):
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def __init__(self, rules: Any) -> None:
        super().__init__()
        vars(self)["rules"] = rules  # shared by all the experts, and a part of none
        self.config = getattr(rules, "config", None)

    def activations(self, x: Any) -> Tensor:
        """The input of `down_proj`."""
        rules: Any = self.rules
        if "gate_proj" not in self._modules:
            return rules.act_fn(self.up_proj(x))
        gate, up = self.gate_proj(x), self.up_proj(x)
        if getattr(type(rules), "_apply_gate", _default_apply_gate).__name__ == _default_apply_gate.__name__:
            return _default_apply_gate(rules, gate, up)
        is_concatenated = getattr(rules, "is_concatenated", True)
        return rules._apply_gate(
            torch.cat([gate, up], -1) if is_concatenated else torch.stack([gate, up], -1).flatten(-2)
        )

    def forward(self, x: Any) -> Tensor:
        return self.down_proj(self.activations(x))


def _default_apply_gate(rules: Any, gate: Tensor, up: Tensor) -> Tensor:
    """transformers' function of this name, without joining its operands first."""
    return rules.act_fn(gate) * up


class Apart(nn.ModuleList):
    """A list of experts, or of one layer of each. Modules that they share, such as a norm, follow under their names."""

    def __init__(self, stacked: Any, count: int) -> None:
        super().__init__()
        self.num_experts = count
        vars(self)["rules"] = _without_stacks(stacked)

    def __len__(self) -> int:
        return self.num_experts

    def __iter__(self) -> Iterator[nn.Module]:
        return itertools.islice(super().__iter__(), self.num_experts)


class Experts(Apart):
    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`sum(weights[t, k] * experts[chosen[t, k]](x[t]) for k)`, for each token t.

        An index past the last expert adds nothing.
        """
        rules: Any = self.rules
        rows, has_norm = x.reshape(-1, x.shape[-1]), getattr(rules, "has_post_expert_norm", False)
        total = torch.zeros_like(rows)
        for expert in chosen.unique().tolist():
            if expert < self.num_experts:
                tokens, slots = torch.where(chosen == expert)
                y = self[expert](rows[tokens])
                y = rules._apply_post_expert_norm(y, chosen[tokens, slots]) if has_norm else y
                total.index_add_(0, tokens, (y * weights[tokens, slots, None]).to(total.dtype))
        return total.view(x.shape)


class ScaledExperts(Apart):
    """Llama 4's experts. Each is given every token, times its score, which is zero unless the token chose it."""

    def forward(self, x: Tensor) -> Tensor:
        inputs = x.view(self.num_experts, -1, x.shape[-1])
        outputs = torch.zeros_like(inputs)
        for index, expert in enumerate(self):
            if len(tokens := inputs[index].any(-1).nonzero()[:, 0]):  # they have no biases, so zeros give zeros
                outputs[index, tokens] = expert(inputs[index, tokens]).to(x.dtype)
        return outputs.view(x.shape)


class SharedExperts(Apart):
    """Inkling's experts. Every token passes every expert, and its score scales the input of `down_proj`."""

    def forward(self, x: Tensor, gammas: Tensor) -> Tensor:
        experts: Any = self
        scores = gammas.reshape(*x.shape[:-1], self.num_experts, 1).unbind(-2)
        outputs = [one.down_proj(one.activations(x) * score) for one, score in zip(experts, scores, strict=True)]
        return torch.stack(outputs).float().sum(0).to(x.dtype)


class ParallelLinears(Apart):
    """JetMoE's experts. This is one layer of each, and is given the tokens sorted by expert."""

    def forward(self, x: Tensor, sizes: list[int]) -> Tensor:
        return torch.cat([linear(rows) for linear, rows in zip(self, x.split(sizes), strict=True)])


def _usual_orders(module: Any, *, transposed: bool) -> dict[str, Order]:
    count, interleaved, found = len(module.down_proj), not getattr(module, "is_concatenated", True), {}
    for name, parts in PARTS.items():
        for stack, kind in ((name, "weight"), (f"{name}_bias", "bias")):
            if module._parameters.get(stack) is not None:
                names = tuple(f"{part}.{kind}" for part in parts)
                found[stack] = Order(count, names, transposed and kind == "weight", interleaved)
    return found


def _plan(module: Any) -> tuple[type[Apart], dict[str, Order]] | None:
    """What stands in for a module, and the order of each of its stacks. None, unless it is one of stacked experts."""
    kind = type(module).__name__
    if kind == "DbrxExperts":
        stacks = {"mlp.w1": "gate_proj", "mlp.v1": "up_proj", "mlp.w2": "down_proj"}
        return Experts, {
            name: Order(module.num_experts, (f"{part}.weight",), part == "down_proj") for name, part in stacks.items()
        }
    if kind == "JetMoeParallelExperts":
        return ParallelLinears, {"weight": Order(module.num_experts, ("weight",))}
    if getattr(module._parameters.get("down_proj"), "ndim", None) != 3:
        return None
    if kind == "InklingSharedExperts":
        return SharedExperts, {name: Order(len(module.down_proj), (f"{name}.weight",)) for name in module._parameters}
    if kind == "Llama4TextExperts":
        return ScaledExperts, _usual_orders(module, transposed=True)
    if kind == "LongcatFlashExperts" or hasattr(module, "is_transposed"):  # transformers' interface for experts
        found = _usual_orders(module, transposed=getattr(module, "is_transposed", False))
        return (Experts, found) if found.keys() == dict(module.named_parameters(recurse=False)).keys() else None
    return None


def orders(model: nn.Module) -> dict[str, tuple[str, Order]]:
    """Each stack among a model's parameters, by name, with the name of the experts' module."""
    plans = {name: plan[1] for name, module in model.named_modules() if (plan := _plan(module))}
    return {f"{name}.{stack}": (name, order) for name, found in plans.items() for stack, order in found.items()}


def _take_apart(stacked: Any, kind: type[Apart], stacks: dict[str, Order]) -> Apart:
    parameters: dict[str, nn.Parameter] = {}
    for name, order in stacks.items():
        stack = stacked.get_parameter(name)
        views = order.cut(order.upright(stack.detach()))
        parameters |= {part: nn.Parameter(view, stack.requires_grad) for part, view in views.items()}
    apart = kind(stacked, order.experts)
    rules: Any = apart.rules
    if hasattr(stacked, "mlp"):  # DBRX
        rules.act_fn = stacked.mlp.activation_fn
    for index in range(len(apart)):
        apart.add_module(str(index), Expert(rules))
    for name, weight in parameters.items():
        if name.endswith(".weight"):
            layer = name.removesuffix(".weight")
            apart.set_submodule(layer, linear_of(weight, parameters.get(f"{layer}.bias")))
    for name, shared in rules.named_children():
        if shared.state_dict():
            apart.add_module(name, shared)
    return apart.train(stacked.training)


def separated(model: nn.Module) -> dict[str, Apart]:
    """What is to replace each module of stacked experts, by name, in the same memory. The model is not changed."""
    return {name: _take_apart(module, *plan) for name, module in model.named_modules() if (plan := _plan(module))}


def separate(model: _Model) -> _Model:
    for name, experts in separated(model).items():
        model.set_submodule(name, experts)
    return model
