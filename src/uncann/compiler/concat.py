"""Moves the pointwise consumers of a 16-bit `cat` inside it. Not exact: the parts are no longer rounded on the way.

On the CPU, Inductor lets producers write straight into a cat's buffer, but reads that again for the consumers. With
f(cat(a, b), w) as cat(f(a, w[:k]), f(b, w[k:])), they are producers too. On CUDA it fuses both sides itself.
"""

import operator
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from uncann.compiler import graph
from uncann.compiler.graph import CONVERT, Builder, Decline, FusionRule, aten, calls, is_tensor, value

_MOST_NODES = 512  # the consumers are repeated for each part


def _is_consumer(node: Node, cat: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    pointwise = (torch.Tag.pointwise in tags or calls(node, CONVERT)) and not node.is_impure()
    return pointwise and is_tensor(node) and graph.same_shape(value(node).shape, value(cat).shape)


def _consumers(cat: Node) -> list[Node]:
    """The longest run of a cat's consumers in which only the last is used elsewhere, so that the rest can vanish."""
    members, chosen, awaited, node = [cat], 1, set(cat.users), cat.next
    while awaited and node.op != "root":
        if node in awaited:
            if not _is_consumer(node, cat):
                break
            members.append(node)
            awaited.remove(node)
            # What others fuse with the consumers, such as a reduction, they would otherwise read in a wider dtype.
            narrow = value(node).itemsize <= value(cat).itemsize or all(user.op == "output" for user in node.users)
            if not awaited and narrow and value(node).is_floating_point():
                chosen = len(members)
            awaited.update(node.users)
        node = node.next
    return members[1:chosen]


def _part_of(build: Builder, operand: Node, dim: int, start: Any, end: Any) -> Node:
    """The slice of an operand that meets one part of the cat. `dim` is negative, and so suits any rank."""
    if not is_tensor(operand) or value(operand).ndim < -dim or graph.same_shape([value(operand).shape[dim]], [1]):
        return operand
    return build(aten.slice.Tensor, operand, value(operand).ndim + dim, start, end)


def _apply(cat: Node) -> bool:
    if not calls(cat, aten.cat.default) or value(cat).dtype not in (torch.bfloat16, torch.float16):
        return False
    if not value(cat).is_cpu or not any(_is_consumer(user, cat) for user in cat.users):
        return False
    whole, given = value(cat), graph.arguments(cat)
    dim = given["dim"] % whole.ndim - whole.ndim
    parts = [part for part in given["tensors"] if not graph.same_shape([value(part).numel()], [0])]
    if not parts:
        return False
    if not (consumers := _consumers(cat)):
        raise Decline("the cat, or a value after it, is needed whole by another operator")
    if len(parts) * len(consumers) > _MOST_NODES:
        raise Decline(f"its {len(consumers)} consumers would be repeated for {len(parts)} parts")

    last = consumers[-1]
    if free_unbacked_symbols([whole, value(last)]):
        raise Decline("a size depends on the data")
    # The new cat takes the order in memory of the result that it stands for, so that nothing is copied afterwards.
    order = list(value(last).dim_order())
    build, pieces = Builder(last), []
    start: Any = 0
    for part in parts:
        size = build.size(part, dim)
        end = start + size if isinstance(start, int) and isinstance(size, int) else build(operator.add, start, size)
        own = {cat: part if value(part).dtype == whole.dtype else build(CONVERT, part, whole.dtype)}
        for node in consumers:
            for operand in node.all_input_nodes:
                if operand not in own:
                    own[operand] = _part_of(build, operand, dim, start, end)
            own[node] = build(node.target, *map_arg(node.args, own.get), **map_arg(node.kwargs, own.get))
        pieces.append(build(aten.permute.default, own[last], order))
        start = end
    joined = build(aten.cat.default, pieces, order.index(dim + whole.ndim))
    build.replace({last: build(aten.permute.default, joined, [order.index(d) for d in range(whole.ndim)])})
    return True


RULE = FusionRule("concat", _apply)
