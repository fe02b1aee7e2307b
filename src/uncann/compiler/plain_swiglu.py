"""`silu(a) * b`, and then MX quantise. Not exact: ours does not round silu(a). Alone, Inductor's loop is as good."""

from typing import Any

import torch
from torch.fx import Node

from uncann.compiler import graph
from uncann.compiler.graph import Builder, Decline, FusionRule, aten, is_tensor, value
from uncann.compiler.norm_quant import before_reshapes, require_same_rows, reshaped_as
from uncann.compiler.plain import MatchedChain, source_of
from uncann.compiler.spellings import QUANTIZERS, is_listed, read


def _gate_of(node: Any, chain: MatchedChain) -> Any:
    """`a`, if `node` is a * sigmoid(a) or a / (exp(-a) + 1)."""
    if product := chain.take(node, aten.mul.Tensor):
        for a, other in (product.args, product.args[::-1]):
            if (sigmoid := chain.take(other, aten.sigmoid.default)) and sigmoid.args[0] is a:
                return a
    elif quotient := chain.take(node, aten.div.Tensor):
        total = chain.take(quotient.args[1], aten.add.Tensor)
        power = total and total.args[1] == 1 and not total.kwargs and chain.take(total.args[0], aten.exp.default)
        negated = power and chain.take(power.args[0], aten.neg.default)
        if negated and negated.args[0] is quotient.args[0]:
            return quotient.args[0]
    return None


def _apply(node: Node) -> bool:
    if not is_listed(QUANTIZERS, node):
        return False
    y, between = before_reshapes(node.args[0])
    for place in (0, 1):
        chain = MatchedChain()
        if (product := chain.take(y, aten.mul.Tensor)) and (gate := _gate_of(product.args[place], chain)):
            break
    else:
        return False
    quantizer, dtype = read(QUANTIZERS, node), value(y).dtype
    operands = [source_of(operand, dtype) for operand in (gate, product.args[1 - place])]
    if not all(is_tensor(t) and graph.same_shape(value(t).shape, value(y).shape) for t in operands):
        raise Decline("an operand is broadcast")
    if any(value(operand).dtype != dtype for operand in operands):
        raise Decline(f"an operand is not {dtype}, as the product is")
    chain.require_dtypes(dtype)
    require_same_rows(y, quantizer.x)
    graph.require_unshared("the activation", [*between, *chain.nodes], node)

    build = Builder(node)
    parts = build.several(torch.ops.uncann.swiglu_mx_quant.default, *operands, *quantizer.options)
    build.replace({node: quantizer.present(build, *reshaped_as(build, between, *parts))})
    return True


RULE = FusionRule("plain SwiGLU + quantise", _apply)
