"""How the inference operators compute. Plain operands are read where they lie, and others a sequence at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import checks
from uncann.ascend.operators.attention.base import UNBOUNDED, attend, blank_softmax
from uncann.ascend.operators.attention.inference import TREE, InferenceAttention
from uncann.ascend.operators.attention.layouts import NZ, as_bnsd
from uncann.ascend.operators.attention.problem import Problem, Segment, Softmax
from uncann.ascend.operators.attention.quantized import MX_PAIR
from uncann.ascend.operators.attention.storage import KeyPlace, movable


class Serving(InferenceAttention):
    def fill(self, attention_out: Tensor, softmax_lse: Tensor | None = None) -> None:
        if self.block_table is not None:
            counts = [-(-extent.keys // self.block_size) for extent in self.geometry.extents]
            checks.check_block_table(self.given.name("block_table"), self.block_table, counts, len(self.key))
        segments, sink = self._segments(), None if self.learnable_sink is None else self.learnable_sink.float()
        is_an_operand = attention_out.data_ptr() in (t.data_ptr() for t in (self.query, self.key, self.value))
        out = attention_out
        if self.quant_scale2 is not None:
            out = out.new_empty(out.shape, dtype=torch.float32)
        elif is_an_operand or not out.is_contiguous():
            out = out.new_empty(out.shape)
        if self.is_read_in_place:
            largest, total = attend(self._problem(segments), out, self.output_layout, sink)
        else:
            largest, total = self._one_by_one(segments, out, sink)
        if self.quant_scale2 is not None:
            self.quantize(attention_out, out, as_bnsd(out, self.output_layout, self.heads, 1), total == 0)
        elif out is not attention_out:
            attention_out.copy_(out)
        if softmax_lse is not None:
            rows = softmax_lse[None].transpose(1, 2) if self.is_packed else softmax_lse
            torch.add(total.log(), largest, out=rows).masked_fill_(total == 0, torch.inf)

    def _segments(self) -> list[Segment]:
        segments = self.segments(self.geometry.extents, 1 if self.mode == TREE else self.mode)
        is_flat_and_paged = self.layout == "BSH" and self.block_table is not None
        if self.is_decoding_on_910b and is_flat_and_paged and self.atten_mask is None:
            window = self.pre_tokens if self.pre_tokens > 0 else UNBOUNDED
            segments = [segment._replace(low=max(segment.keys - window, 0)) for segment in segments]
        if self.query_padding_size is not None:
            end = self._end("query_padding_size", self.geometry.query.tokens, max(s.queries for s in segments))
            segments = [segment._replace(first_query=end - segment.queries) for segment in segments]
        if self.kv_padding_size is not None:
            # One query whose keys would start before the first gives zeros.
            most = 0 if self.geometry.query.tokens == 1 else max(segment.keys for segment in segments)
            end = self._end("kv_padding_size", self.geometry.key.tokens, most)
            segments = [s._replace(first_key=end - s.keys) if s.keys <= end else s._replace(keys=0) for s in segments]
        return segments

    def _end(self, role: str, tokens: int, longest: int) -> int:
        """Where sequences end that are padded on the left."""
        if (end := tokens - max(padding := int(getattr(self, role)), 0)) < longest and longest:
            raise self.given.refusal(
                role, f"must be at most {tokens - longest}, to leave room for {longest} tokens", padding
            )
        return end

    def _view(self, tensor: Tensor, role: str) -> Tensor:
        """A tensor as `[B, N, S, D]`. A cache in the NZ layout keeps two dimensions for `D`."""
        g = self.geometry
        layout, heads = (self.layout, self.heads) if role == "query" else (self.cache_layout, g.key.heads)
        return tensor.transpose(2, 3) if layout == NZ else as_bnsd(tensor, layout, heads, len(g.extents))

    def _problem(self, segments: list[Segment]) -> Problem:
        query, key, value = (self._view(getattr(self, role), role) for role in ("query", "key", "value"))
        p = Problem(query, key, value, self.scale, segments, self.whole_mask(), self._bias(), self.block_table)
        if self.query_rope is not None and self.key_rope is not None:
            p = p._replace(query_rope=self._view(self.query_rope, "query"), key_rope=self._view(self.key_rope, "key"))
        return p._replace(bias_scale=1.0)

    def _bias(self) -> Tensor | None:
        queries, keys = self.reach
        return None if self.pse_shift is None else self.pse_shift[..., :queries, :keys]

    def _one_by_one(self, segments: list[Segment], out: Tensor, sink: Tensor | None) -> Softmax:
        query = self._view(self.query, "query")[: 1 if self.is_packed else None]
        rope = None if self.query_rope is None else self._view(self.query_rope, "query")[: len(query)]
        query = self.dequantized_query(query, rope, self.layout)
        softmax, by_head = (
            blank_softmax(out, query.shape[:3], sink),
            as_bnsd(out.zero_(), self.output_layout, self.heads, 1),
        )
        for sequence, p in self._sequences(segments, query):
            own, row = segments[sequence], 0 if self.is_packed else sequence
            rows = slice(row, row + 1), slice(None), slice(own.first_query, own.first_query + own.queries)
            softmax.largest[rows], softmax.total[rows] = attend(p, by_head[rows], "BNSD", sink)
        return softmax

    def _sequences(self, segments: list[Segment], query: Tensor) -> Iterator[tuple[int, Problem]]:
        """Each sequence that has queries and keys, as a problem of just its tokens."""
        mask, bias, table = self.whole_mask(), self._bias(), self.block_table
        groups = flags = 0  # of the sequences before: MXFP8's pairs of scales, and the flags of a packed tree mask
        for sequence, own in enumerate(segments):
            if own.queries and own.keys:
                pages = None if table is None else table[sequence, : -(-own.keys // self.block_size)]
                place = KeyPlace(sequence, own.first_key, own.keys, pages, 0 if self.is_packed else own.first_key)
                key, value = (self._cache(side, place, groups) for side in ("key", "value"))
                queries = query[
                    0 if self.is_packed else sequence, None, :, own.first_query : own.first_query + own.queries
                ]
                masked = self._tree(sequence, own, flags) if self.mode == TREE else self._part(mask, sequence, own)
                alone = [own._replace(first_query=0, first_key=0)]
                p = Problem(queries, key, value, self.scale, alone, masked, self._part(bias, sequence, own))
                yield sequence, p._replace(bias_scale=1.0)
            groups, flags = groups - (-own.keys // MX_PAIR), flags + own.queries**2

    def _cache(self, side: str, place: KeyPlace, groups: int) -> Tensor:
        """One sequence's keys with their rope part, or its values, after the shared prefix: `[1, N, keys, D]`."""
        own = place._replace(keys=place.keys - self.shared_keys)
        stored = own.read(self._view(movable(getattr(self, side)), side)).flatten(2)
        if (prefix := getattr(self, f"{side}_shared_prefix")) is not None:
            stored = torch.cat([self._view(movable(prefix), side)[0, :, : self.shared_keys], stored], 1)
        rope = (
            None if side == "value" or self.key_rope is None else own.read(self._view(self.key_rope, side)).flatten(2)
        )
        return self.dequantized_cache(side, stored, rope, place, groups)[None]

    def _part(self, tensor: Tensor | None, sequence: int, own: Segment) -> Tensor | None:
        """One sequence's part of a mask or a bias, which covers the padding on the left too."""
        if tensor is None:
            return None
        row, column = (0, 0) if self.is_packed else (own.first_query if tensor.shape[2] > 1 else 0, own.first_key)
        return tensor[sequence % len(tensor), None, :, row : row + own.queries, column : column + own.keys]

    def _tree(self, sequence: int, own: Segment, flags: int) -> Tensor:
        """One sequence's tree mask, which is over the last keys: the queries' own."""
        mask, count = self.given["atten_mask"], own.queries
        square = mask[flags : flags + count**2].view(count, count) if mask.ndim == 1 else mask[sequence, :count, :count]
        return torch.cat([square.new_zeros(count, own.keys - count), square], 1)[None, None]
