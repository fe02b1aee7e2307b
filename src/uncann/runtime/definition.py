"""What defines an operator, and the checks that follow from the definition alone."""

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
    name: str
    tensors: str
    """The schema of the tensor arguments, which come first."""
    options: str
    """The schema of the other arguments."""
    flags: Sequence[str] = ()
    """Further options, which are bools and False unless given. They end both schemas, even after the outputs."""
    outputs: Sequence[str]
    """What messages call each output, such as "out.y.codes"."""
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
    """The inputs that each output may be exactly."""
    gradient: Gradient | None = None
    """The operator's derivative. Without one, no output requires a gradient."""
    splits: Callable[..., Sequence[Split]] | None = None
    """`splits(*tensors, *options)` lists the ways to share out a call on DTensors. Without any, they are gathered."""
    term: Callable[..., Tensor] | None = None
    """For a split that the only output lacks: `term(is_first, *tensors, *options)` is a process's term, in float32."""

    @property
    def inputs(self) -> list[str]:
        return [argument.split()[1] for argument in self.tensors.split(",")]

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
