"""RMSNorm, with or without an add before it, and then MX quantise. Exact."""

from typing import Any

import torch
from torch.fx import Node

from uncann.compiler import graph
from uncann.compiler.graph import Builder, Decline, FusionRule, aten, calls, value
from uncann.compiler.spellings import NORMS, QUANTIZERS, is_listed, read


def before_reshapes(x: Any) -> tuple[Any, list[Node]]:
    """The node that `x` is a reshape of, and the reshapes between the two."""
    between = []
    while calls(x, *graph.RESHAPES):
        between.append(x)
        x = x.args[0]
    return x, between


def require_same_rows(source: Node, x: Node) -> None:
    if not graph.same_shape(value(source).shape[-1:], value(x).shape[-1:]):
        raise Decline("a reshape before the quantiser changes the last dimension")


def reshaped_as(build: Builder, between: list[Node], *parts: Node) -> list[Node]:
    """Codes and scales, with the leading dimensions that the last reshape gave."""
    if not between:
        return list(parts)
    leading: Any = between[0].args[1]
    return [build(aten.reshape.default, part, [*leading[:-1], build.size(part, -1)]) for part in parts]


def _apply(node: Node) -> bool:
    if not is_listed(QUANTIZERS, node):
        return False
    y, between = before_reshapes(node.args[0])
    source, index = graph.producer(y)
    if source is None or index != 0 or not is_listed(NORMS, source):
        return False
    quantizer, norm = read(QUANTIZERS, node), read(NORMS, source)
    require_same_rows(y, quantizer.x)
    vanishing = [*between, *graph.results(source, 0)]
    graph.require_unshared("the normalised value", vanishing, node)

    build, ops, rest = Builder(node), torch.ops.uncann, (norm.gamma, None, norm.eps, *quantizer.options)
    if norm.residual is None:
        codes, scales, *others = build.several(ops.rms_norm_mx_quant.default, norm.x, *rest)
    else:
        total, codes, scales, rstd = build.several(ops.add_rms_norm_mx_quant.default, norm.x, norm.residual, *rest)
        others = [total, rstd]
    quantized = quantizer.present(build, *reshaped_as(build, between, codes, scales))
    build.replace({node: quantized, source: norm.present(build, None, *others)}, vanishing)
    return True


RULE = FusionRule("norm + quantise", _apply)
