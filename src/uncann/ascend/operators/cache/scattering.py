"""What the operators that copy tokens to paged caches share."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, VendorOperator, normal
from uncann.ascend.operators.cache import compression, layouts, paged

COMPRESSION = "Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None"
COMPRESSION_IN_C = "compressLensOptional, compressSeqOffsetOptional, seqLensOptional"


class Scattering(VendorOperator):
    in_place: ClassVar = {"new_key_cache": ("key_cache",), "new_value_cache": ("value_cache",)}

    key: Tensor
    key_cache: Tensor
    slot_mapping: Tensor
    compress_lens: Tensor | None = None
    compress_seq_offsets: Tensor | None = None
    seq_lens: Tensor | None = None

    def plan_writes(self, given: Operands, roles: Sequence[str], choices: Sequence[str], mode: str = "") -> Outputs:
        """Plan the writes.

        Each of `roles` goes to its cache, which has one of the layouts `choices`. `mode` is a compression.
        """
        given.check_dtype(layouts.INDICES, "slot_mapping")
        given.check_rank((3, 4 if tuple(choices) == ("ND",) else 3), "key")
        if not mode and self.key.ndim == 4:
            mode = "Alibi" if self.compress_seq_offsets is None else "Rope"
        for role in roles:
            layouts.check_elements(given, role, f"{role}_cache", () if mode else layouts.FP4)
            given.check_rank((self.key.ndim,), role)
            given.check_shape(role, (*self.key.shape[:-1], given[role].shape[-1]))
        if mode:
            self._check_compression(given, mode)
        else:
            given.check_shape("slot_mapping", self.key.shape[:1])
        widths = {f"{role}_cache": math.prod(given[role].shape[-1 if mode else 1 :]) for role in roles}
        self.compression, self.layouts = mode, layouts.fitting(given, widths, choices)
        return {f"new_{role}": paged.updated(given, role) for role in widths}

    def _check_compression(self, given: Operands, mode: str) -> None:
        roles = ["compress_lens", *(() if mode == "Alibi" else ("compress_seq_offsets",))]
        given.require(*roles, "seq_lens", why=" to compress")
        given.check_dtype((self.slot_mapping.dtype,), *roles, "seq_lens")
        given.check_rank((1,), "seq_lens")
        if self.key.ndim == 4:
            given.check_shape("seq_lens", self.key.shape[:1])
        batch, heads = given["seq_lens"].shape[0], self.key.shape[-2]
        for role in ("slot_mapping", *roles):
            given.check_shape(role, (batch, heads), (batch * heads,))

    def write(self, *writes: tuple[Tensor, Tensor, Tensor]) -> None:
        """Make the writes. Each is given as the tokens, their cache, and the output that updates it."""
        kept = compression.Compression(self.given, self.compression) if self.compression else None
        layout = layouts.chosen(self.layouts, self.key_cache)
        sizes = self.key_cache.shape[0], self.key_cache.shape[1 if layout == "ND" else -2]
        slots = paged.Slots(self.form.names["slot_mapping"], kept.slots if kept else self.slot_mapping, *sizes)
        for tokens, old, new in writes:
            pages = layouts.pages_of(paged.start_from(old, new), layout)
            slots.write(pages, kept.rows(tokens).view(new.dtype) if kept else tokens)


def sample_tokens() -> dict[str, Any]:
    """Three keys, of which one is padding, and an ND cache."""
    return {"key": normal(3, 2, 16), "key_cache": normal(2, 4, 2, 16), "slot_mapping": torch.tensor([5, -1, 0]).int()}


def sample_compression() -> dict[str, Any]:
    """One sequence of three tokens, with two heads."""
    numbers = {"slot_mapping": [[4, 0]], "compress_lens": [[2, 1]], "compress_seq_offsets": [1, -1], "seq_lens": [3]}
    indices = {role: torch.tensor(values) for role, values in numbers.items()}
    return {"key": normal(1, 3, 2, 8), "key_cache": normal(2, 4, 1, 8), **indices}
