"""What defines an operator, and the checks that follow from the definition alone."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from uncann.runtime.checks import check_tensor
from uncann.runtime.splits import Split

Tensors: TypeAlias = tuple[Any, ...]
"""An operator's tensor arguments or its outputs, in order. An optional argument may be None."""

Run: TypeAlias = Callable[..., None]
"""A prepared kernel. It takes the inputs that are not None and then the outputs, and fills the outputs."""


class Spec(NamedTuple):
    """The shape and dtype of an output."""

    shape: Sequence[int]
    dtype: torch.dtype


class Gradient(NamedTuple):
    """The inputs that get a gradient, and the two functions of `torch.library.register_autograd`."""

    inputs: Collection[str]
    setup_context: Callable[..., None]
    backward: Callable[..., Any]


def kernels_in(package: str, launcher: str) -> dict[str, str]:
    """`Definition.kernels`, for a "module:function" that is in both the package's `cpu` and `gpu` folders."""
    return {"cpu": f"{package}.cpu.{launcher}", "triton": f"{package}.gpu.{launcher}"}


@dataclass(frozen=True, kw_only=True)
class Definition:
    """All that is known about one of uncann's own operators. `Operator` registers it, and derives the rest."""

    name: str
    tensors: str
    """The schema of the tensor arguments, which come first."""
    options: str
    """The schema of the other arguments."""
    flags: Sequence[str] = ()
    """Further options, which are bools and False unless given. They end both schemas, even after the outputs."""
    outputs: Sequence[str]
    """Each output's name in error messages, such as "out.y.codes"."""
    plan: Callable[..., Sequence[Spec]]
    """`plan(*tensors, *options)` checks every argument and describes the outputs. It is the fake kernel too."""
    reference: Callable[..., Sequence[Tensor]]
    """`reference(*tensors, *options)` returns the outputs, in plain PyTorch."""
    kernels: Mapping[str, str]
    """Each backend's launcher, as "module:function", which is imported when first needed.

    `function(*tensors, *outputs, *options)` returns a `Run` for any tensors of these shapes, strides and dtypes, and
    keeps none of them. The first tensor is never empty.
    """
    in_place: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The inputs that each output may overwrite, if it has exactly their elements."""
    gradient: Gradient | None = None
    """The operator's derivative. Without one, no output requires a gradient."""
    splits: Callable[..., Sequence[Split]] | None = None
    """`splits(*tensors, *options)` lists the ways to shard a call on DTensors. Without any, they are gathered."""
    partial_sum: Callable[..., Tensor] | None = None
    """`partial_sum(is_first, *tensors, *options)` is one process's part of the only output, in float32.

    It is needed for a split along a dimension that the operator sums over.
    """

    @property
    def inputs(self) -> list[str]:
        """The names of the tensor arguments."""
        return [argument.split()[1] for argument in self.tensors.split(",")]

    @functools.cached_property
    def arguments(self) -> list[str]:
        """The names of all arguments, in the schema's order."""
        options = [option.split()[1] for option in self.options.split(",") if option]
        return [*self.inputs, *options, *self.flags]

    def needs_gradient(self, ctx: Any, name: str) -> bool:
        """`ctx.needs_input_grad`, by the input's name."""
        return ctx.needs_input_grad[self.arguments.index(name)]

    def gradients(self, **by_name: Tensor | None) -> tuple[Tensor | None, ...]:
        """What a backward function returns: each gradient in its argument's place, and None for the others."""
        return tuple(map(by_name.get, self.arguments))

    def with_flags(self, options: tuple[Any, ...]) -> tuple[Any, ...]:
        """The options, with the flags that were left out. The dispatcher drops those that have their default."""
        if not self.flags:
            return options
        return (*options, *[False] * (len(self.options.split(",")) + len(self.flags) - len(options)))

    def named(self, tensors: Tensors, out: Tensors | None) -> list[tuple[str, Tensor]]:
        """The tensors that are given, inputs first, with their names."""
        pairs = zip([*self.inputs, *self.outputs], [*tensors, *(out or ())], strict=False)
        return [(name, tensor) for name, tensor in pairs if tensor is not None]

    def check(self, tensors: Tensors, options: tuple[Any, ...], out: Tensors | None) -> Sequence[Spec]:
        """Every check that depends on shapes, dtypes, devices and options alone."""
        specs = self.plan(*tensors, *self.with_flags(options))
        if out is not None:
            for name, tensor, spec in zip(self.outputs, out, specs, strict=True):
                check_tensor(name, tensor, (spec.dtype,), spec.shape, tensors[0].device)
        return specs

    def check_needs_no_gradient(self, tensors: Tensors, out: Tensors) -> None:
        if torch.is_grad_enabled():
            for name, tensor in self.named(tensors, out):
                if tensor.requires_grad and (name in self.outputs or (self.gradient and name in self.gradient.inputs)):
                    raise ValueError(f"out= cannot record a gradient, but {name} requires one")
