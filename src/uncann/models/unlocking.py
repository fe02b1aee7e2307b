"""Running an obfuscated model: the key service carries its hidden states between the two orders of its weights.

The embedding and the head are stored in an outer order, and the decoder in an inner one. The operator takes either to
the other, so it runs twice in a forward pass, whatever the depth. This process sees no key, only their checks.
"""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from uncann.models.manifest import Manifest
from uncann.obfuscation import Obfuscator


class _AcrossRanks(torch.autograd.Function):
    """The permutation of the whole hidden axis, of which each rank makes its slices.

    Every rank holds the same `x`, and so the same gradient, whose backward pass is this same permutation.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, crossing: "Crossing") -> Tensor:
        ctx.crossing, group = crossing, crossing.group
        ours = crossing.connection(x.chunk(group.size(), -1)[group.rank()])
        parts = [torch.empty_like(ours) for _ in range(group.size())]
        dist.all_gather(parts, ours, group)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _AcrossRanks.apply(grads[0], ctx.crossing), None


def _claim(module: Any) -> bool:
    """Mark a module as hooked, and return False if it or a part of it was already.

    A mark tells, since the compiler cannot compare hooks.
    """
    if any(hasattr(part, "_has_crossing") for part in module.modules()):
        return False
    module._has_crossing = True
    return True


class Crossing:
    """The operator over the whole hidden axis, from this process's slices and those of the group's other ranks."""

    def __init__(self, connection: Obfuscator, group: Any = None) -> None:
        self.connection, self.group = connection, group

    def __call__(self, x: Tensor) -> Tensor:
        return self.connection(x) if self.group is None else _AcrossRanks.apply(x, self)

    def attach(self, model: Any) -> None:
        """Hook a model. The connection closes when the model and its copies are collected."""
        self._hook_ends(model)
        model.register_forward_pre_hook(self._hook_ends)

    def _hook_ends(self, model: Any, *_: Any) -> None:
        """Hook the embedding and the head.

        This runs before each pass too: `resize_token_embeddings` makes a new head, which would talk nonsense.
        """
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if _claim(embedding):
            embedding.register_forward_hook(self._after_embedding)
        if _claim(head):
            head.register_forward_pre_hook(self._before_head)

    def _after_embedding(self, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return self(output)

    def _before_head(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return self(*inputs)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a process group cannot be copied, and a connection need not be


def _open(manifest: Manifest, width: int, rank: int = 0, slices: int = 1) -> Obfuscator:
    ids = {f"{kind}_key": key.id for kind, key in manifest.keys.items()}
    connection = Obfuscator(width, rank, manifest.cmd, coefficient=manifest.coefficient, slices=slices, **ids)
    try:
        for kind in manifest.keys:
            manifest.check_key(kind, connection.checks[kind])
    except ValueError:
        connection.close()
        raise
    return connection


def open_crossing(manifest: Manifest | None, group: Any) -> Crossing | None:
    """Open a model's `Crossing`, or return None without a model key.

    The ranks of a group take equal runs of the slices.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed process group or None, got {type(group).__name__}")
    if not (manifest and manifest.model_key):
        if group is not None:
            raise ValueError("group must be None for a model without a model key, which has no slices to share")
        return None
    size, rank = (1, 0) if group is None else (group.size(), group.rank())
    if manifest.tp % size:
        raise ValueError(
            f"group's size must divide the tp that the model was obfuscated for, {manifest.tp}, got {size}"
        )
    share = manifest.tp // size
    return Crossing(_open(manifest, manifest.width, rank * share, share), group)


def token_table(manifest: Manifest | None) -> list[int] | None:
    """What each id is encoded as, or None without a data key."""
    if not (manifest and manifest.data_key):
        return None
    with _open(manifest, 1) as connection:
        return connection.encode(range(manifest.tokens), manifest.tokens, manifest.keep)
