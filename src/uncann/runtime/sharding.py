"""An operator on DTensors: choose a `Split` for each dimension of the mesh, and call it on the local tensors.

This happens above the dispatcher, in steps that autograd and `torch.compile` follow. So the backward operators need no
rules, and a sum across processes is taken in float32 whatever the result's dtype, which a strategy of PyTorch's own
kind could not arrange. It loads at the first call with a DTensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from uncann.runtime.definition import Definition, Spec, Tensors
from uncann.runtime.private import increment_version
from uncann.runtime.splits import Split


def _check_shard(name: str, tensor: DTensor) -> None:
    """Check that this process's shard has the size that `torch.chunk` would give it.

    `DTensor.from_local` takes any shard on trust, and a collective would then put its values in the wrong places.
    """
    mesh, expected = tensor.device_mesh, list(tensor.shape)
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            size, rank = expected[placement.dim], mesh.get_local_rank(axis)
            chunk = -(-size // mesh.size(axis))
            expected[placement.dim] = min(max(size - rank * chunk, 0), chunk)
        elif not (placement.is_replicate() or placement.is_partial()):
            return
    if (came := tuple(tensor._local_tensor.shape)) != tuple(expected):
        raise ValueError(
            f"{name} must be cut as torch.chunk cuts, which leaves this process {tuple(expected)} of "
            f"{tuple(tensor.shape)}, got a shard of shape {came}"
        )


def _common_mesh(named: Sequence[tuple[str, Any]]) -> DeviceMesh:
    first, mesh = next((name, tensor.device_mesh) for name, tensor in named if isinstance(tensor, DTensor))
    for name, tensor in named:
        if not isinstance(tensor, DTensor):
            raise TypeError(f"{name} must be a DTensor, like {first}, got {type(tensor).__name__}")
        if tensor.device_mesh != mesh:
            raise ValueError(f"{name} must be on the mesh of {first}, {mesh}, got {tensor.device_mesh}")
        if not torch.compiler.is_compiling():
            _check_shard(name, tensor)
    return mesh


def _choose(splits: Sequence[Split], inputs: Sequence[tuple[str, Any]], mesh: DeviceMesh) -> list[Split | None]:
    """A split for each dimension of the mesh: the first that most inputs already have, if any has one."""
    chosen: list[Split | None] = []
    parts = [1] * len(splits)
    for axis in range(mesh.ndim):
        best, most = None, 0
        for index, split in enumerate(splits):
            if split.units is None or split.units % (parts[index] * mesh.size(axis)) == 0:
                dims = [(split.dim_of(name), tensor.placements[axis]) for name, tensor in inputs]
                count = sum(type(placement) is Shard and placement.dim == dim for dim, placement in dims)
                if count > most:
                    best, most = index, count
        if best is not None:
            parts[best] *= mesh.size(axis)
        chosen.append(None if best is None else splits[best])
    return chosen


def _placements(name: str, chosen: Sequence[Split | None], without: Placement) -> tuple[Placement, ...]:
    """A tensor's placement on each dimension of the mesh.

    `without` is for the splits whose dimension the tensor lacks.
    """
    return tuple(
        Replicate() if split is None else without if (dim := split.dim_of(name)) is None else Shard(dim)
        for split in chosen
    )


class _WithGradient(torch.autograd.Function):
    """The identity. Its backward pass turns None into zeros, since `redistribute`'s fails on None in torch 2.13."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _to_local(definition: Definition, name: str, tensor: Any, chosen: Sequence[Split | None]) -> Tensor:
    """This process's part of an input.

    Where processes share an input, each has a partial sum of its gradient. Undoing `redistribute` adds those up.
    """
    placements, of_gradient = _placements(name, chosen, Replicate()), _placements(name, chosen, Partial())
    if tensor.requires_grad and not (definition.gradient and name in definition.gradient.inputs):
        tensor = tensor.detach()
    if placements != of_gradient and tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.float()
    elif placements == tensor.placements:
        return tensor.to_local()
    local = tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)
    return _WithGradient.apply(local) if local.requires_grad else local


def _from_local(local: Tensor, spec: Spec, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    strides, step = [], 1
    for size in reversed(spec.shape):
        strides.append(step)
        step = step * max(size, 1)
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(spec.shape), stride=tuple(strides[::-1]))


def call(
    operator: Callable[..., Sequence[Tensor]],
    definition: Definition,
    tensors: Tensors,
    options: tuple[Any, ...],
    out: Tensors | None,
) -> Sequence[Tensor]:
    specs = definition.check(tensors, options, out)
    mesh = _common_mesh(definition.named(tensors, out))
    splits = definition.splits(*tensors, *options) if definition.splits else []
    chosen = _choose(splits, definition.named(tensors, None), mesh)
    final = [_placements(name, chosen, Replicate()) for name in definition.outputs]
    if out is not None:
        definition.check_needs_no_gradient(tensors, out)
        for name, tensor, placements in zip(definition.outputs, out, final, strict=True):
            if tensor.placements != placements:
                raise ValueError(f"{name} must have the result's placements, {placements}, got {tensor.placements}")
    named = zip(definition.inputs, tensors, strict=True)
    local = tuple(None if tensor is None else _to_local(definition, name, tensor, chosen) for name, tensor in named)

    unsummed = _placements(definition.outputs[0], chosen, Partial())
    if unsummed != final[0]:
        assert definition.partial_sum is not None
        is_first = all(mesh.get_local_rank(axis) == 0 for axis in range(mesh.ndim) if unsummed[axis].is_partial())
        total = _from_local(definition.partial_sum(is_first, *local, *options), specs[0], mesh, unsummed)
        total = total.redistribute(placements=final[0])
        return [total.to(specs[0].dtype) if out is None else out[0].copy_(total)]
    results = operator(local, options, None if out is None else tuple(tensor.to_local() for tensor in out))
    if out is not None:
        increment_version(out)
        return out
    outputs = zip(results, specs, final, strict=True)
    return [_from_local(result, spec, mesh, placements) for result, spec, placements in outputs]
