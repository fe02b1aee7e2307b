"""What the training operator and its backward pass share: their inputs, checks and limits."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Sample, Spec, limit, normal
from uncann.ascend.operators.attention import dropout, terms
from uncann.ascend.operators.attention.base import TRIANGLE, Attention, triangle
from uncann.ascend.operators.attention.layouts import (
    Extent,
    Geometry,
    as_bnsd,
    operand_sizes,
    packed_extents,
    rope_width,
)
from uncann.ascend.operators.attention.problem import Problem
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID, TILING
from uncann.runtime.checks import either

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")

_WHOLE_MASK_MODES = (0, 1, 5)

_REPEATS = 8
"""How many times each of the softmax's statistics is stored."""

_ALIBI_ROWS = 1024
"""The rows of a compressed ALiBi bias, which has only its last ones."""

_FURTHEST_START = 2**61
"""The largest start index, with which ALiBi's distances still fit in int64."""

_PREFIX_MASK = (3072, 2048)
"""The shape of sparse mode 6's mask: the triangle, over a rectangle."""

MISSING = ("d_scale_q", "d_scale_k", "d_scale_v")

ADAPTER = "op-plugin: op_plugin/ops/opapi/FlashAttentionKernelNpuOpApi.cpp"
_CHECKS = "ops-transformer: attention/flash_attention_score/op_host/op_api/aclnn_flash_attention_score.cpp"
_TILING = "ops-transformer: attention/flash_attention_score/op_host/flash_attention_score_tiling_general.cpp"


class TrainingAttention(Attention):
    pse: Tensor | None = None
    padding_mask: Tensor | None = None
    sink: Tensor | None = None
    keep_prob: float = 1.0
    seed: int = 0
    offset: int = 0
    softmax_layout: str = ""
    pse_type: int = 1
    dropout_mask: Tensor | None = None
    prefix: list[int] | None = None
    packed_prefix: list[int] | None = None
    """`prefix`, in the C forms that take only TND. A sample that has a `prefix` is therefore not made through them."""
    q_start_idx: list[int] | None = None
    kv_start_idx: list[int] | None = None
    # These matter only in modes that are missing, or only to the chip's scheduling.
    out_dtype: int = 0
    gen_mask_parallel: bool = True
    sync: bool = False

    def plan_forward(self, given: Operands) -> tuple[Spec, Spec]:
        """Check the forward pass's arguments. Returns its output, and each of its two statistics."""
        self.layout = layout = self.input_layout.upper()
        self.check_operands(given, (torch.bool, torch.uint8))
        self._check_options(given)
        query, key, value = operand_sizes(given, layout)
        if layout == "TND":
            self.geometry = Geometry(query, key, value, packed_extents(given, query, key))
            sizes = len(self.geometry.extents), *self.geometry.longest()
        else:
            self.geometry = Geometry(query, key, value, [Extent(0, query.tokens, 0, key.tokens)] * query.batch)
            sizes = query.batch, query.tokens, key.tokens
        self._check_mask(given, *sizes)
        if self.pse is not None:
            self._check_pse(given, *sizes)
        self._check_dropout(given)
        self._check_ropes(given)
        given.check_dtype((torch.float32,), "sink")
        given.check_shape("sink", (self.heads,))
        out = Spec(self.geometry.output_shape(layout), self.query.dtype)
        return out, Spec(self.geometry.statistic_shape(layout, _REPEATS), torch.float32)

    def _check_options(self, given: Operands) -> None:
        if self.layout not in _LAYOUTS:
            raise given.refusal("input_layout", f"must be {either(_LAYOUTS)}", repr(self.input_layout))
        given.check_option("softmax_layout", ("", "TND") if self.layout == "TND" else ("",))
        given.check_option("pse_type", range(4))
        if not 0 < self.keep_prob <= 1:
            raise given.refusal("keep_prob", "must be above 0 and at most 1", self.keep_prob)
        if self.padding_mask is not None:
            raise given.refusal("padding_mask", "must be None, as the vendor does not support it", "a tensor")
        for role in ("query_lengths", "key_lengths"):
            if given[role] and self.layout != "TND":
                raise given.refusal(role, "must be None unless the layout is TND", given[role])
        if self.atten_mask is not None:
            self._check_sparse_mode(given)
        if self.pse_type != 1 and self.pse is None and self.chip == ASCEND_910B:
            raise given.refusal("pse_type", f"must be 1 without {given.name('pse')}", self.pse_type, TILING)

    def _check_sparse_mode(self, given: Operands) -> None:
        given.check_option("sparse_mode", (0, 1, 2, 3, 4, 6, 7, 8) if self.layout == "TND" else range(7))

    def _check_mask(self, given: Operands, batch: int, *scores: int) -> None:
        if self.sparse_mode in _WHOLE_MASK_MODES:
            shapes = scores, (1, 1, *scores), (batch, 1, *scores), (batch, self.heads, *scores)
            given.check_shape("atten_mask", *shapes)
        else:
            shape = _PREFIX_MASK if self.sparse_mode == 6 else TRIANGLE
            given.check_shape("atten_mask", shape, (1, 1, *shape))
        if self.atten_mask is not None and self.sparse_mode in (5, 6):
            role = "packed_prefix" if given.has("packed_prefix") else "prefix"
            lengths, extents = given[role] or [], self.geometry.extents
            if len(lengths) < batch or any(not 0 <= n <= own.keys for n, own in zip(lengths, extents, strict=False)):
                expected = f"must list {batch} lengths, from 0 to each sequence's number of keys"
                raise given.refusal(role, expected, given[role], TILING)

    def pse_kind(self) -> str:
        """The kind of `pse`: "slopes", "flat", "compressed" or "whole".

        It needs no plan, so that `gradient` can ask.
        """
        assert self.pse is not None
        layout, shape = self.input_layout.upper(), self.pse.shape
        if self.pse_type > 1:
            return "slopes"
        if layout == "TND" and len(shape) == 1:
            return "flat"
        if len(shape) != 4 or shape[2] != _ALIBI_ROWS:
            return "whole"
        if layout == "TND":
            longest = max(stop - start for start, stop in pairwise([0, *(self.query_lengths or ())]))
            return "whole" if longest == _ALIBI_ROWS else "compressed"
        return "compressed" if self.query.shape[layout.index("S")] > _ALIBI_ROWS else "whole"

    def _check_pse(self, given: Operands, batch: int, queries: int, keys: int) -> None:
        heads, kind = self.heads, self.pse_kind()
        given.check_dtype((torch.float32 if kind == "slopes" else self.query.dtype,), "pse")
        if kind == "slopes":
            given.check_shape("pse", (heads,), (batch, heads))
            for role in ("q_start_idx", "kv_start_idx"):
                if given[role] and abs(given[role][0]) > _FURTHEST_START:
                    raise given.refusal(role, f"must be from {-_FURTHEST_START} to {_FURTHEST_START}", given[role])
        elif kind == "flat":
            given.check_shape("pse", (heads * sum(own.keys for own in self.geometry.extents),), (self._scores(),))
        else:
            heights = (_ALIBI_ROWS,) if kind == "compressed" else (queries, 1)
            given.check_shape("pse", *((size, heads, rows, keys) for size in (batch, 1) for rows in heights))

    def _scores(self) -> int:
        return self.heads * sum(extent.queries * extent.keys for extent in self.geometry.extents)

    def _check_dropout(self, given: Operands) -> None:
        if self.keep_prob == 1:
            return
        if given.in_c and not given.has("seed"):
            given.require("dropout_mask", why=f" with {given.name('keep_prob')} below 1")
        given.check_dtype((torch.uint8,), "dropout_mask")
        if self.dropout_mask is not None and 8 * (size := self.dropout_mask.numel()) < self._scores():
            expected = f"must have a bit for each of {self._scores()} scores"
            raise given.refusal("dropout_mask", expected, f"{size} bytes")

    def _check_ropes(self, given: Operands) -> None:
        self.rope_width = rope_width(given, self.geometry.query, self.geometry.key, self.layout, self.layout)
        if self.rope_width:
            given.check_dtype((self.query.dtype,), "query_rope", "key_rope")
            if self.chip == ASCEND_910B:
                given.check_option("input_layout", ("TND",), f"with {given.name('query_rope')} on the {self.chip}")

    def problem(self, seed: int, offset: int) -> Problem:
        """The call as a `Problem`, in which query and key include their rope parts."""
        mask, segments = self.atten_mask, self.segments(self.geometry.extents, self.sparse_mode)
        query, key, value = self.views(self.query, self.key, self.value)
        if self.query_rope is not None and self.key_rope is not None and self.rope_width:
            query_rope, key_rope = self.views(self.query_rope, self.key_rope)
            query, key = self.joined(query, query_rope), self.joined(key, key_rope)
        p = Problem(query, key, value, self.scale, segments, keep=self.keep_prob, bits=self.dropout_mask)
        p = p._replace(seed=dropout.hash_key(seed, offset), bias_scale=None if self.pse_type == 1 else 1.0)
        if mask is not None and self.sparse_mode in _WHOLE_MASK_MODES:
            p = p._replace(mask=mask[None, None] if mask.ndim == 2 else mask)
        elif mask is not None and self.sparse_mode == 6:
            lengths = self.packed_prefix or self.prefix or []
            wider = [own._replace(high=max(own.high, n - 1)) for own, n in zip(segments, lengths, strict=False)]
            p = p._replace(segments=wider, terms=(terms.prefix(lengths, segments, query.device),))
        return p if self.pse is None else self._with_pse(p, self.pse)

    def _with_pse(self, p: Problem, pse: Tensor) -> Problem:
        if (kind := self.pse_kind()) == "whole":
            return p._replace(bias=pse)
        if kind == "flat":
            term = terms.flat(pse, self.heads, p.segments, p.bias_factor)
        elif kind == "compressed":
            term = terms.compressed(pse, p.segments, p.bias_factor)
        else:
            shift = (self.kv_start_idx or [0])[0] - (self.q_start_idx or [0])[0]
            shifts = [0 if index and self.sparse_mode == 8 else shift for index in range(len(p.segments))]
            term = terms.alibi(pse, shifts, rooted=self.pse_type == 3)
        return p._replace(terms=(*p.terms, term))

    def joined(self, *views: Tensor) -> Tensor:
        """The tensors, joined along the head size. Packed sequences go on sharing their tokens."""
        whole = torch.cat([view[:1] if self.layout == "TND" else view for view in views], -1)
        return whole.expand(len(views[0]), -1, -1, -1)

    def views(self, *tensors: Tensor) -> list[Tensor]:
        """The tensors as BNSD views.

        They have the heads of query, key and value, in that order.
        """
        g = self.geometry
        heads = g.query.heads, g.key.heads, g.key.heads
        return [as_bnsd(tensor, self.layout, n, len(g.extents)) for tensor, n in zip(tensors, heads, strict=False)]

    def blocks(self, statistic: Tensor) -> list[tuple[Tensor, slice]]:
        """A statistic as `[B, N, S, 8]` views, each with its queries. By default TND stores one for each sequence."""
        if self.layout != "TND":
            return [(statistic, slice(None))]
        if self.softmax_layout:
            return [(statistic[None].transpose(1, 2), slice(None))]
        ends = [extent.first_query + extent.queries for extent in self.geometry.extents]
        return [
            (statistic[start:stop].view(1, self.heads, stop - start, _REPEATS), slice(start, stop))
            for start, stop in zip([0, *ends], [*ends, len(statistic)], strict=True)
        ]

    @limit(_CHECKS)
    def head_size(self, given: Operands) -> None:
        """The head size is at most 768."""
        if (width := self.geometry.query.width) > 768:
            raise given.refusal("query", "must have a head size of at most 768", width)

    @limit(_CHECKS)
    def value_head_size(self, given: Operands) -> None:
        """The value's head size is at most the key's."""
        if (width := self.geometry.value.width) > (most := self.geometry.key.width):
            raise given.refusal("value", f"must have a head size of at most that of {given.name('key')}, {most}", width)

    @limit(ADAPTER)
    def sparse_mode_of_layout(self, given: Operands) -> None:
        """Even without a mask, `sparse_mode` 5 is not for TND, and 7 and 8 are only for TND."""
        self._check_sparse_mode(given)

    @limit(_TILING)
    def packed_pse(self, given: Operands) -> None:
        """With TND, `pse` is flat or has 1024 rows. It is not padded to the longest sequence."""
        if self.layout != "TND" or self.pse is None or self.pse_kind() != "whole":
            return
        extents = self.geometry.extents
        flat = sum(extent.keys for extent in extents), sum(extent.queries * extent.keys for extent in extents)
        if len(self.pse) not in (self.heads * size for size in flat):
            raise given.refusal(
                "pse", "must be flat or have 1024 rows for TND", f"shape {list(self.pse.shape)}", TILING
            )


def forward_samples() -> Iterator[Sample]:
    """The forward pass's samples. The backward pass's are these, with what the forward pass would have left."""

    def operands(layout: str, *shapes: tuple[int, ...]) -> dict[str, Any]:
        tensors = {role: normal(*shape) for role, shape in zip(("query", "key", "value"), shapes, strict=True)}
        return tensors | {"heads": 2, "input_layout": layout, "scale": 0.3}

    plain = operands("BNSD", (2, 2, 3, 8), (2, 1, 5, 8), (2, 1, 5, 4))
    packed = operands("TND", (6, 2, 8), (7, 1, 8), (7, 1, 8)) | {"query_lengths": [2, 5], "key_lengths": [3, 7]}
    yield Sample(plain, atten_mask=normal(3, 5) > 0.5, pse=normal(1, 2, 1, 5), next_tokens=1, prefix=[0])
    yield Sample(plain, sink=torch.randn(2), keep_prob=0.75, seed=3, offset=1)
    yield Sample(packed)
    yield Sample(
        packed,
        atten_mask=triangle(),
        sparse_mode=3,
        sink=torch.randn(2),
        softmax_layout="TND",
        in_c={"softmax_layout": "same_as_input"},
    )
    # These have a seed, so that only one C form makes them.
    seeded = {"seed": 0}
    yield Sample(operands("BSH", *[(1, 2, 2 * 776)] * 3) | seeded, exceeds="head_size")
    yield Sample(plain | seeded, value=normal(2, 1, 5, 9), exceeds="value_head_size")
    yield Sample(plain | seeded, sparse_mode=7, exceeds="sparse_mode_of_layout")
    yield Sample(packed | seeded, pse=normal(2, 2, 3, 4), exceeds="packed_pse")
    yield Sample(packed | seeded, key_lengths=[3, 8], refused=(INVALID, "key_lengths"))
    ropes = {"query_rope": normal(6, 2, 4), "key_rope": normal(7, 1, 4)}
    yield Sample(packed | seeded | ropes, pse=torch.rand(2), pse_type=3, q_start_idx=[1], differentiable=False)
    bits = torch.randint(256, (16,), dtype=torch.uint8)
    yield Sample(plain | seeded, keep_prob=0.5, dropout_mask=bits)
    yield Sample(plain | seeded, keep_prob=0.5, dropout_mask=bits[:7], refused=(INVALID, "dropout_mask"))
