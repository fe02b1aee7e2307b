"""Triton kernels inside `torch.compile`. PyTorch keeps a launch as a node of the graph, as it does on a GPU."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch.utils import _triton
from triton.runtime.jit import MockTensor

from uncann.ascend.device.private import hide_code_from_dynamo
from uncann.ascend.importing import after_import
from uncann.ascend.triton.kernel import Kernel, is_on_npu


def _let_dynamo_know_kernels() -> None:
    """Tell Dynamo alone that Triton has a device. Libraries that ask would go on to choose kernels for a GPU."""
    stock = _triton.has_triton

    @functools.wraps(stock)
    def has_triton() -> bool:
        return sys._getframe(1).f_globals.get("__name__") == "torch._dynamo.variables.builder" or stock()

    vars(has_triton).update(cache_clear=stock.cache_clear)
    _triton.has_triton = has_triton  # type: ignore[assignment]


def _example(argument: Any) -> Any:
    """An example that has the argument's type for Triton, which makes a constant of the integer 1."""
    if isinstance(argument, torch.Tensor):
        return MockTensor(argument.dtype)
    return {torch.SymInt: 2, torch.SymFloat: 2.0, torch.SymBool: True}.get(type(argument), argument)


def _written(function: Any, arguments: dict[str, Any], warm_up: Callable[..., Kernel]) -> set[str]:
    """The parameters that any valid configuration of a kernel writes."""
    examples = {name: _example(each) for name, each in arguments.items()}
    if not isinstance(function, triton.runtime.Autotuner):
        return warm_up(function, **examples).written()
    names: set[str] = set()
    for config in function.configs:
        with contextlib.suppress(triton.compiler.errors.CompileTimeAssertionFailure):
            names |= _written(function.fn, arguments | config.kwargs, warm_up)
    return names


def _teach_nodes(warm_up: Callable[..., Kernel], nodes: Any) -> None:
    """Tell PyTorch which tensors a kernel writes.

    It looks for the stores in the kernel's MLIR, and without that takes every tensor to be written.
    """
    stock, table = nodes.get_mutated_tensors, nodes.kernel_side_table

    def get_mutated_tensors(kernel_idx: int, constant_args_idx: int, kwargs: dict[str, Any], *others: Any) -> list[str]:
        if not is_on_npu(list(kwargs.values())):
            return stock(kernel_idx, constant_args_idx, kwargs, *others)
        names = _written(table.get_kernel(kernel_idx), kwargs | table.get_constant_args(constant_args_idx), warm_up)
        return [name for name, each in kwargs.items() if name in names and isinstance(each, torch.Tensor)]

    nodes.get_mutated_tensors = get_mutated_tensors
    for node in (nodes.triton_kernel_wrapper_mutation, nodes.triton_kernel_wrapper_functional):
        node.fallthrough(torch.DispatchKey.AutogradPrivateUse1)
        node.fallthrough(torch.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]


def install(run: Callable[..., Kernel]) -> None:
    """Let `torch.compile` trace launches. `run` is `JITFunction.run` under our driver."""
    _let_dynamo_know_kernels()
    warm_up = functools.partial(run, grid=(1,), warmup=True)
    after_import("torch._higher_order_ops.triton_kernel_wrap", functools.partial(_teach_nodes, warm_up))
    for function in (triton.JITFunction.run, triton.runtime.Autotuner.run, Kernel.launch):
        hide_code_from_dynamo(function.__code__)
