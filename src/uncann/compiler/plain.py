"""What the rules for plain PyTorch share: following a value through the casts that a decomposition puts round it."""

from typing import Any

import torch
from torch.fx import Node

from uncann.compiler.graph import CONVERT, Decline, calls, value
from uncann.runtime.checks import FLOATS


class MatchedChain:
    """The nodes of a match so far."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def uncast(self, node: Any) -> Any:
        while calls(node, CONVERT):
            self.nodes.append(node)
            node = node.args[0]
        return node

    def take(self, node: Any, *targets: Any) -> Any:
        """The call of one of `targets` that `node` is, casts aside. Otherwise None, and the chain is as it was."""
        before = len(self.nodes)
        if calls(found := self.uncast(node), *targets):
            self.nodes.append(found)
            return found
        del self.nodes[before:]
        return None

    def require_dtypes(self, dtype: torch.dtype) -> None:
        """Decline a chain with any dtype but `dtype` and float32, in which the fused operator computes.

        Any other cast has another purpose.
        """
        for found in (dtype, *(value(node).dtype for node in self.nodes)):
            if found not in (dtype, torch.float32) or found not in FLOATS:
                raise Decline(f"it computes in {found}")


def source_of(node: Any, dtype: torch.dtype) -> Any:
    """`node`, or what it is the float32 copy of, if that has `dtype`."""
    widened = calls(node, CONVERT) and value(node).dtype == torch.float32 and value(node.args[0]).dtype == dtype
    return node.args[0] if widened else node
