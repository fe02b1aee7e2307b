"""What the inference operator and its query for a workspace share: their inputs and checks."""

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, Operands, Spec
from uncann.ascend.contract.checks import has_shape
from uncann.ascend.operators.attention.base import TRIANGLE, Attention
from uncann.ascend.operators.attention.layouts import (
    Extent,
    Geometry,
    Sizes,
    operand_sizes,
    packed_extents,
    rope_width,
    unpack,
)
from uncann.ascend.settings import ASCEND_910B
from uncann.runtime.checks import either

_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD"),
    *("BSH_BNSD", "BSND_BNSD", "BNSD_BSND", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
_TRIANGLES = (TRIANGLE, (1, *TRIANGLE), (1, 1, *TRIANGLE))

_NZ_CACHE = "a paged `key` in the NZ layout, of rank 5"
MISSING = (
    *("pse_shift", "dequant_scale1", "quant_scale1", "dequant_scale2", "quant_scale2", "quant_offset2"),
    *("antiquant_scale", "antiquant_offset", "antiquant_mode", "key_antiquant_scale", "key_antiquant_offset"),
    *("key_antiquant_mode", "value_antiquant_scale", "value_antiquant_offset", "value_antiquant_mode"),
    *("query_padding_size", "kv_padding_size", "key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len"),
    *("key_rope_antiquant_scale", "dequant_scale_query", "query_quant_mode", _NZ_CACHE),
    *(
        "query_dtype",
        "key_dtype",
        "value_dtype",
        "query_rope_dtype",
        "key_rope_dtype",
        "key_shared_prefix_dtype",
        "value_shared_prefix_dtype",
        "dequant_scale_query_dtype",
        "dequant_scale_key_dtype",
        "dequant_scale_value_dtype",
        "dequant_scale_key_rope_dtype",
        "out_dtype",
    ),
)


class InferenceAttention(Attention):
    input_layout: str = "BSH"
    num_key_value_heads: int = 0
    block_table: Tensor | None = None
    block_size: int = 0
    softmax_lse_flag: bool = False
    learnable_sink: Tensor | None = None

    def plan_results(self, given: Operands) -> tuple[Spec, Spec]:
        """Check the arguments. Returns the output, and the log-sum-exp as it is with the flag."""
        self.check_operands(given, (torch.bool, torch.int8, torch.uint8))
        if (layouts := self.input_layout.upper()) not in _LAYOUTS:
            raise given.refusal("input_layout", f"must be {either(_LAYOUTS)}", repr(self.input_layout))
        self.layout, self.output_layout = layouts.partition("_")[0], layouts.rpartition("_")[2]
        self.is_packed = "T" in self.layout
        paged_layout = "" if self.block_table is None else self._check_paging(given)
        self.cache_layout = paged_layout or self.layout
        query, key, value = operand_sizes(given, self.layout, paged_layout)
        if (stated := self.num_key_value_heads) != key.heads and (stated, query.heads) != (0, key.heads):
            raise given.refusal("num_key_value_heads", f"must be the number of heads in key, {key.heads}", stated)
        self.rope_width = rope_width(given, query, key, self.layout, self.cache_layout)
        if self.rope_width:
            given.check_dtype((self.query.dtype,), "query_rope", "key_rope")
        given.check_dtype(FLOATS, "learnable_sink")
        given.check_shape("learnable_sink", (self.heads,))
        # The 910B has a kernel of its own for this, which takes fewer options.
        self.is_decoding_on_910b = (
            self.chip == ASCEND_910B and not (self.is_packed or self.rope_width) and bool(query.tokens == 1)
        )
        self.geometry = Geometry(query, key, value, self._extents(given, query, key))
        self.mode = self._check_mask(given)
        out = Spec(self.geometry.output_shape(self.output_layout), self.query.dtype)
        return out, Spec(self.geometry.statistic_shape(self.layout, 1), torch.float32)

    def _check_paging(self, given: Operands) -> str:
        """Returns the cache's layout, which has a block in place of each sequence."""
        given.check_dtype((torch.int32,), "block_table")
        given.check_rank((2,), "block_table")
        if self.key.ndim == 5:
            raise given.lacks(_NZ_CACHE)
        is_flat_only = self.chip == ASCEND_910B and self.layout in ("BSH", "BSND")
        given.check_rank((3,) if is_flat_only else (3, 4), "key")
        given.check_rank((self.key.ndim,), "value")
        if self.block_size != (block := self.key.shape[-2]) or block == 0:
            expected = f"must be positive, and the number of tokens in a block of key, {block}"
            raise given.refusal("block_size", expected, self.block_size)
        if not self.key_lengths:
            raise given.refusal("key_lengths", "must list the lengths for a paged cache", self.key_lengths)
        return "BSH" if self.key.ndim == 3 else "BNSD"

    def _lengths(self, given: Operands, role: str, sequences: int, longest: int) -> list[int]:
        """The length of each sequence. Unless the queries are packed, one serves all, and further ones are not read."""
        if not (lengths := given[role]):
            return [longest] * sequences
        if not self.is_packed:
            lengths = list(lengths) * sequences if len(lengths) == 1 else lengths[:sequences]
            if role == "query_lengths" and longest == 1:  # callers pass the keys' lengths here too
                lengths = [min(length, 1) for length in lengths]
        if len(lengths) != sequences or any(not 0 <= length <= longest for length in lengths):
            shared = "" if self.is_packed else ", or one for all"
            raise given.refusal(role, f"must list {sequences} lengths from 0 to {longest}{shared}", given[role])
        return list(lengths)

    def _extents(self, given: Operands, query: Sizes, key: Sizes) -> list[Extent]:
        table = self.block_table
        if self.is_packed and table is None:
            return packed_extents(given, query, key)
        if self.is_packed:
            queries = unpack(given, "query_lengths", query.tokens)
        elif self.is_decoding_on_910b:
            queries = [(0, 1)] * query.batch
        else:
            queries = [(0, length) for length in self._lengths(given, "query_lengths", query.batch, query.tokens)]
        if table is not None and table.shape[0] != len(queries):
            raise given.refusal("block_table", f"must have a row for each of {len(queries)} sequences", table.shape[0])
        keys = self._lengths(given, "key_lengths", len(queries), key.tokens * (1 if table is None else table.shape[1]))
        return [Extent(*own, 0, length) for own, length in zip(queries, keys, strict=True)]

    def _check_mask(self, given: Operands) -> int:
        """Returns the sparse mode that takes effect. `mask_dims` becomes those of the 4 that a whole mask lacks."""
        self.mask_dims: tuple[int, ...] | None = None
        if (mask := self.atten_mask) is None:
            return 1
        given.check_option("sparse_mode", range(5), "with a mask")
        if self.sparse_mode > 1 and not self.is_decoding_on_910b:
            given.check_shape("atten_mask", *_TRIANGLES)
            return self.sparse_mode
        if self.sparse_mode > 1 and any(has_shape(mask, shape) for shape in _TRIANGLES):
            return 3  # in which one query sees every key
        given.check_rank((2, 4), "atten_mask")
        g, (queries, keys) = self.geometry, self.geometry.longest()
        batch, queries = len(g.extents), queries if self.is_packed else g.query.tokens
        is_per_sequence = mask.ndim == 2 and self.is_decoding_on_910b
        self.mask_dims = (1, 2) if is_per_sequence else {2: (0, 1), 3: (1,), 4: ()}[mask.ndim]
        sizes = iter(mask.shape)
        own_batch, own_heads, rows, columns = (1 if dim in self.mask_dims else next(sizes) for dim in range(4))
        # Further rows are padding, unless they could be taken for one row for each sequence.
        is_ambiguous = mask.ndim == 2 and queries == 1 and rows != 1
        broadcasts = own_batch in (1, batch) and own_heads in (1, self.heads)
        if is_ambiguous or not broadcasts or rows < queries or columns < keys:
            scores = f"{queries} or more, {keys} or more"
            flat = f"{batch if self.is_decoding_on_910b else 1}, {keys} or more" if queries == 1 else scores
            expected = f"shape must be [{batch} or 1, 1, {scores}], [{batch} or 1, {scores}] or [{flat}]"
            raise given.refusal("atten_mask", expected, list(mask.shape))
        return 1 if self.is_decoding_on_910b else self.sparse_mode

    def whole_mask(self) -> Tensor | None:
        """The mask as a `Problem` has it, without its padding. It is None for the triangle."""
        if (mask := self.atten_mask) is None or self.mask_dims is None:
            return None
        for dim in self.mask_dims:
            mask = mask.unsqueeze(dim)
        queries, keys = self.geometry.longest()
        return mask[..., :queries, :keys]
