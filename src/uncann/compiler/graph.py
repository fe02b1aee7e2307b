"""Reading and rewriting a graph of ATen operators, whose nodes carry fake values."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten: Any = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default)


class Decline(Exception):
    """A chain nearly matches a rule. The message says why it is left alone."""


class FusionRule(NamedTuple):
    name: str
    apply: Callable[[Node], bool]
    """Rewrites the chain at this node and returns True, or returns False if there is none, or raises `Decline`."""


def value(node: Node) -> Any:
    return node.meta["val"]


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def operator_name(node: Any) -> str | None:
    """The name of a node's operator, such as "uncann.rms_norm", by which a rule can know one that is not registered."""
    target = getattr(node, "target", None)
    return f"{target.namespace}.{target._opname}" if isinstance(target, torch._ops.OpOverload) else None


def arguments(node: Any) -> dict[str, Any]:
    """A node's arguments by name, with the defaults."""
    schema = node.target._schema.arguments
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | node.kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are equal for every input, so that the compiled graph needs no further guard."""
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def producer(node: Any) -> tuple[Node | None, int | None]:
    """The operator that made `node` as one of several results, and the result's index."""
    return (node.args[0], node.args[1]) if calls(node, operator.getitem) else (None, None)


def results(node: Node, index: int) -> list[Node]:
    return [user for user in node.users if user.args[1] == index]


def require_unshared(what: str, nodes: Collection[Node], *others: Node) -> None:
    """Decline unless only `nodes` themselves and `others` use `nodes`, which are about to vanish."""
    for node in nodes:
        for user in node.users:
            if user not in nodes and user not in others:
                raise Decline(f"{what} is also used by {'the output' if user.op == 'output' else user.name}")


def _inputs_of(roots: Sequence[Node], seen: set[Node]) -> Iterator[Node]:
    """Each node that is not `seen`, after its inputs."""
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((source, False) for source in reversed(node.all_input_nodes))]


def require_independent(inputs: Sequence[Any], replaced: Collection[Node]) -> None:
    """Decline if an input comes of a `replaced` node: one operator cannot take what comes of its own results."""
    if any(node in replaced for node in _inputs_of([node for node in inputs if isinstance(node, Node)], set())):
        raise Decline("a later operand is computed from an earlier result of the chain")


class Builder:
    """Adds nodes before `anchor`, each with its fake value."""

    def __init__(self, anchor: Node) -> None:
        self._anchor, self._graph = anchor, anchor.graph
        self._mode: Any = detect_fake_mode(value(anchor))

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self._graph.inserting_before(self._anchor):
            node = self._graph.call_function(target, args, kwargs)
        fake_args, fake_kwargs = map_arg((args, kwargs), value)
        with self._mode, torch.no_grad():
            node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def several(self, target: Any, *args: Any) -> list[Node]:
        node = self(target, *args)
        return [self(operator.getitem, node, index) for index in range(len(value(node)))]

    def size(self, node: Node, dim: int) -> Any:
        size = value(node).shape[dim]
        return size if isinstance(size, int) else self(aten.sym_size.int, node, dim % value(node).ndim)

    def sizes(self, node: Node) -> list[Any]:
        return [self.size(node, dim) for dim in range(value(node).ndim)]

    def replace(self, new: Mapping[Node, Sequence[Node | None] | Node], vanishing: Collection[Node] = ()) -> None:
        """Replace each key of `new` by its value.

        An operator of several results has a node for each, and those that are None must be unused, or `vanishing`.
        """
        for old, fresh in new.items():
            if isinstance(fresh, Node):
                old.replace_all_uses_with(fresh)
                continue
            for user in list(old.users):
                if (result := fresh[user.args[1]]) is not None:  # type: ignore[index]
                    user.replace_all_uses_with(result)
        _sort(self._graph)
        _erase_unused([*vanishing, *new, *(user for old in new for user in old.users)])


def _sort(graph: Graph) -> None:
    """Move what each node needs before it, and nothing else. A result may now be made after a node that uses it."""
    seen: set[Node] = set()
    for node in list(graph.nodes):
        for needed in _inputs_of([node], seen):
            if needed is not node:
                node.prepend(needed)


def _erase_unused(nodes: list[Node]) -> None:
    """Erase those of these nodes that are unused, and what only they used."""
    while nodes:
        node = nodes.pop()
        if not (node._erased or node.users or node.is_impure()):
            nodes += node.all_input_nodes
            node.graph.erase_node(node)


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)
