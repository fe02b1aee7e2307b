"""RMSNorm as `F.rms_norm` and Hugging Face write it, with the add before it. Not exact: ours rounds only once."""

from typing import Any

import torch
from torch.fx import Node

from uncann.compiler import graph
from uncann.compiler.graph import CONVERT, Builder, Decline, FusionRule, aten, calls, is_tensor, value
from uncann.compiler.plain import MatchedChain, source_of
from uncann.compiler.spellings import PRES, QUANTIZERS, is_listed
from uncann.runtime.checks import FLOATS

# Alone, our kernel beats Inductor's loop from about here on (Zen 3). Below, the call costs more than it saves.
_LEAST_ELEMENTS = 1 << 19

_MUL, _ADDS = aten.mul.Tensor, (aten.add.Tensor, aten.add.Scalar)


def _user(node: Node, *targets: Any) -> Any:
    return next((user for user in node.users if calls(user, *targets)), None)


def _other(node: Node, known: Node) -> Any:
    return node.args[node.args[0] is known]


def _match_statistic(root: Node, chain: MatchedChain) -> tuple[Node, Any] | None:
    """The x and eps of rsqrt(mean(x^2) + eps), if `root` is that."""
    shifted = chain.take(root.args[0], *_ADDS)
    mean = shifted and chain.take(shifted.args[0], aten.mean.dim)
    square = mean and chain.take(mean.args[0], aten.pow.Tensor_Scalar, _MUL)
    if not square or (calls(square, _MUL) and square.args[0] is not square.args[1]):
        return None
    x, given = square.args[0], graph.arguments(mean)
    if not calls(square, _MUL) and square.args[1] != 2:
        raise Decline(f"the exponent is {square.args[1]}, not 2")
    if list(given["dim"] or ()) not in ([-1], [value(x).ndim - 1]) or not given["keepdim"]:
        raise Decline(f"the mean is over the dimensions {given['dim']}, not the last alone")
    if not isinstance(eps := shifted.args[1], int | float) or graph.arguments(shifted)["alpha"] != 1:
        raise Decline("epsilon is not a constant; under dynamic=True a float argument becomes a tensor")
    return x, float(eps)


def _feeds_a_rule(y: Node, x: Node) -> bool:
    users = [user for node in (y, *(user for user in y.users if calls(user, *graph.RESHAPES))) for user in node.users]
    return any(is_listed(QUANTIZERS, user) for user in users) or is_listed(PRES, graph.producer(x)[0])


def _operands_of_sum(x: Node) -> tuple[Any, ...]:
    """The two tensors that `x` is the plain sum of, or else `x` alone."""
    if calls(x, aten.add.Tensor) and graph.arguments(x)["alpha"] == 1 and all(map(is_tensor, x.args)):
        parts = [value(part) for part in x.args]  # type: ignore[arg-type]
        if all(part.dtype == value(x).dtype and graph.same_shape(part.shape, value(x).shape) for part in parts):
            return tuple(x.args)
    return (x,)


def _apply(root: Node) -> bool:
    chain = MatchedChain()
    if not calls(root, aten.rsqrt.default) or not (found := _match_statistic(root, chain)):
        return False
    wide, eps = found
    if not (normed := _user(root, _MUL)):
        return False
    rounded = _user(normed, CONVERT) or normed
    if not (weighted := _user(rounded, _MUL)):
        raise Decline("the norm has no weight")
    x: Any = wide.args[0] if calls(wide, CONVERT) and value(wide).dtype == torch.float32 else wide
    dtype, gamma = value(x).dtype, _other(weighted, rounded)
    y = weighted if value(weighted).dtype == dtype else _user(weighted, CONVERT)
    if source_of(_other(normed, root), dtype) is not x:
        return False
    if y is None or value(y).dtype != dtype:
        raise Decline(f"the result is not cast back to {dtype}")
    if not is_tensor(gamma) or not graph.same_shape(value(gamma).shape, value(x).shape[-1:]):
        raise Decline("the weight is not one number for each column")
    if value(gamma).dtype not in FLOATS or not value(x).ndim:
        raise Decline(f"the weight is {value(gamma).dtype}, of shape {tuple(value(gamma).shape)}")
    chain.nodes += [root, normed, rounded, weighted]
    chain.require_dtypes(dtype)
    graph.require_unshared("an intermediate value", [node for node in chain.nodes if node is not y], y)
    count = value(x).numel()
    large = value(x).is_cpu and (count if isinstance(count, int) else count.node.hint or 0) >= _LEAST_ELEMENTS
    if not (large or _feeds_a_rule(y, x)):
        raise Decline("with no quantiser behind it, it is known to be faster only on the CPU, for large tensors")

    operands, build = _operands_of_sum(x), Builder(y)
    graph.require_independent([gamma], [x] if len(operands) == 2 else [])
    operator = torch.ops.uncann.add_rms_norm if len(operands) == 2 else torch.ops.uncann.rms_norm
    fused, *total, _ = build.several(operator.default, *operands, source_of(gamma, dtype), eps)
    build.replace({y: fused} | dict(zip([x], total, strict=False)))
    return True


RULE = FusionRule("plain RMSNorm", _apply)
