"""What the inference operators share: their inputs and checks."""

from typing import ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, HALVES, Operands, Packed, Spec
from uncann.ascend.contract.checks import has_shape
from uncann.ascend.operators.attention.base import TRIANGLE
from uncann.ascend.operators.attention.layouts import (
    NZ,
    PAGED,
    Extent,
    Geometry,
    Sizes,
    operand_sizes,
    packed_extents,
    rope_width,
    unpack,
)
from uncann.ascend.operators.attention.quantized import SCALES, QuantizedAttention
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import TILING
from uncann.runtime.checks import either

LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD"),
    *("BSH_BNSD", "BSND_BNSD", "BNSD_BSND", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
_TRIANGLES = (TRIANGLE, (1, *TRIANGLE), (1, 1, *TRIANGLE))

_OPTIONAL = (
    *("pse_shift", "query_rope", "key_rope", "learnable_sink", "query_padding_size", "kv_padding_size"),
    *("key_shared_prefix", "value_shared_prefix"),
)
"""The tensors that count as None where they are empty. So do the scales, unless their quantised cache is."""

TREE = 9
"""The sparse mode whose mask is over a sequence's last keys."""

MISSING = ("key_rope_antiquant_scale",)


class InferenceAttention(QuantizedAttention):
    has_decoding_kernel: ClassVar[bool] = True

    input_layout: str = "BSH"
    num_key_value_heads: int = 0
    block_size: int = 0
    softmax_lse_flag: bool = False
    learnable_sink: Tensor | None = None
    pse_shift: Tensor | None = None
    query_padding_size: Tensor | None = None
    kv_padding_size: Tensor | None = None
    key_shared_prefix: Tensor | None = None
    value_shared_prefix: Tensor | None = None
    actual_shared_prefix_len: list[int] | None = None

    def plan_results(self, given: Operands) -> tuple[Spec | Packed, Spec]:
        """Check the arguments. Returns the output, and the log-sum-exp as it is with the flag."""
        self.check_options(given, range(TREE + 1))
        packing = self.check_kinds(given)
        for role in (*_OPTIONAL, *(SCALES if self.has_plain_cache or self.key.numel() else ())):
            if given[role] is not None and not given[role].numel():
                setattr(self, role, None)
        given.check_dtype((torch.bool, torch.int8, torch.uint8), "atten_mask")
        if (layouts := self.input_layout.upper()) not in LAYOUTS:
            raise given.refusal("input_layout", f"must be {either(LAYOUTS)}", repr(self.input_layout))
        self.layout, self.output_layout = layouts.partition("_")[0], layouts.rpartition("_")[2]
        self.is_packed = "T" in self.layout
        paged_layout = "" if self.block_table is None else self._check_paging(given)
        self.cache_layout = paged_layout or self.layout
        query, key, value = operand_sizes(given, self.layout, paged_layout, packing)
        if (stated := self.num_key_value_heads) != key.heads and (stated, query.heads) != (0, key.heads):
            raise given.refusal("num_key_value_heads", f"must be the number of heads in key, {key.heads}", stated)
        self._check_ropes(given, query, key)
        # The 910B has a kernel of its own for this, which takes fewer options.
        may_decode = self.chip == ASCEND_910B and self.has_decoding_kernel and not (self.is_packed or self.rope_width)
        self.is_decoding_on_910b = may_decode and bool(query.tokens == 1)
        self.shared_keys = shared = self._check_prefix(given)
        extents = [extent._replace(keys=shared + extent.keys) for extent in self._extents(given, query, key)]
        self.geometry = g = Geometry(query, key, value, extents)
        is_padded = self._check_padding(given)
        self.mode = self._check_mask(given, is_padded)
        self._check_terms(given)
        self.check_scales(given, g, self.layout, self.reach[1])
        caches = (tensor for _, tensor in given.tensors(("key", "value", "key_rope")))
        has_rows = not paged_layout or (paged_layout != NZ and all(cache.stride(-1) == 1 for cache in caches))
        self.is_read_in_place = self.has_plain_cache and has_rows and not (shared or is_padded or self.mode == TREE)
        return self.plan_output(given, g, self.output_layout), Spec(g.statistic_shape(self.layout, 1), torch.float32)

    def _check_ropes(self, given: Operands, query: Sizes, key: Sizes) -> None:
        if not (self.query.numel() and self.key.numel()):
            self.query_rope = self.key_rope = None
        self.rope_width = rope_width(given, query, key, self.layout, self.cache_layout)
        if self.query_rope is not None:
            given.check_dtype((self.query.dtype,) if self.has_plain_query else HALVES, "query_rope")
            given.check_dtype((self.query_rope.dtype,), "key_rope")
            if self.has_plain_query:
                given.check_dtype((self.query.dtype,), "key")

    def _refuse_with(self, given: Operands, role: str, *others: str) -> None:
        """Refuse a role in a packed layout, or beside any of the others, as both chips do."""
        if self.is_packed:
            raise given.refusal(role, f"must be None in the layout {self.input_layout}", "a tensor", TILING)
        for name, _ in given.tensors(others):
            raise given.refusal(role, f"must be None with {name}", "a tensor", TILING)

    def _check_prefix(self, given: Operands) -> int:
        """Check the shared prefix, and return the number of keys that it has."""
        roles = "key_shared_prefix", "value_shared_prefix"
        if not (found := [role for role in roles if given[role] is not None]):
            return 0
        self._refuse_with(given, found[0], "block_table", "query_rope", "query_padding_size", "kv_padding_size")
        given.require(*roles, why=f" with {given.name(found[0])}")
        given.check_dtype((self.key.dtype,), *roles)
        given.check_rank((self.key.ndim,), *roles)
        tokens = given[roles[0]].shape[self.layout.index("S")]
        for role, cache in zip(roles, (self.key, self.value), strict=True):
            sizes = zip(self.layout, cache.shape, strict=True)
            given.check_shape(role, [{"B": 1, "S": tokens}.get(letter, size) for letter, size in sizes])
        if len(lengths := self.actual_shared_prefix_len or [tokens]) != 1 or not 0 <= lengths[0] <= tokens:
            raise given.refusal("actual_shared_prefix_len", f"must list one length from 0 to {tokens}", lengths)
        return lengths[0]

    def _check_padding(self, given: Operands) -> bool:
        """Check the padding, and return whether any is on the left.

        `reach` becomes the queries and keys that a mask or a bias must cover.
        """
        g = self.geometry
        if not self.query_lengths or g.query.tokens == 1 or not g.extents:
            self.query_padding_size = None
        if not self.key_lengths or not g.extents:
            self.kv_padding_size = None
        roles = [role for role in ("query_padding_size", "kv_padding_size") if given[role] is not None]
        for role in roles:
            self._refuse_with(given, role, "block_table")
            given.check_matches(Spec((1,), torch.int64), role)
        queries, keys = g.longest()
        self.reach = (
            queries if self.is_packed else g.query.tokens,
            keys if self.kv_padding_size is None else g.key.tokens,
        )
        return bool(roles)

    def _check_terms(self, given: Operands) -> None:
        given.check_dtype(FLOATS, "learnable_sink")
        given.check_shape("learnable_sink", (self.heads,))
        if self.pse_shift is None:
            return
        self._refuse_with(given, "pse_shift", "query_rope")
        given.check_dtype((self.query.dtype if self.has_plain_query else torch.float16,), "pse_shift")
        given.check_rank((4,), "pse_shift")
        (batch, heads, rows, columns), (queries, keys) = self.pse_shift.shape, self.reach
        sequences = len(self.geometry.extents)
        if batch not in (1, sequences) or heads != self.heads or 1 != rows < queries or columns < keys:
            expected = f"shape must be [{sequences} or 1, {self.heads}, {queries} or more, {keys} or more]"
            raise given.refusal("pse_shift", expected, list(self.pse_shift.shape))

    def _check_paging(self, given: Operands) -> str:
        """Check a paged cache, and return its layout."""
        given.check_dtype((torch.int32,), "block_table")
        given.check_rank((2,), "block_table")
        is_flat_only = self.chip == ASCEND_910B and self.layout in ("BSH", "BSND") and self.key.ndim != len(NZ)
        given.check_rank((3,) if is_flat_only else (3, 5), "key")
        given.check_rank((self.key.ndim,), "value")
        if self.block_size != (block := self.key.shape[-2]) or block == 0:
            expected = f"must be positive, and the number of tokens in a block of key, {block}"
            raise given.refusal("block_size", expected, self.block_size)
        if not self.key_lengths:
            raise given.refusal("key_lengths", "must list the lengths for a paged cache", self.key_lengths)
        return PAGED[self.key.ndim]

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

    def _check_mask(self, given: Operands, is_padded: bool) -> int:
        """Check the mask, and return the sparse mode that takes effect.

        `mask_dims` becomes those of the 4 that a whole mask lacks.
        """
        self.mask_dims: tuple[int, ...] | None = None
        if self.sparse_mode == TREE and not self.is_decoding_on_910b:
            self._check_tree(given)
            return TREE
        if (mask := self.atten_mask) is None or self.sparse_mode == TREE:
            return 1
        given.check_option("sparse_mode", range(5), "with a mask")
        if self.sparse_mode > 1 and not self.is_decoding_on_910b:
            given.check_shape("atten_mask", *_TRIANGLES)
            return self.sparse_mode
        if self.sparse_mode > 1 and any(has_shape(mask, shape) for shape in _TRIANGLES):
            return 3  # in which one query sees every key
        given.check_rank((2, 4), "atten_mask")
        batch, (queries, keys) = len(self.geometry.extents), self.reach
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
        return 1 if self.is_decoding_on_910b or is_padded else self.sparse_mode

    def _check_tree(self, given: Operands) -> None:
        g = self.geometry
        given.require("atten_mask", why=f" for sparse_mode {TREE}")
        if not self.rope_width and self.cache_layout != NZ:
            raise given.refusal("sparse_mode", f"may be {TREE} only with rope parts or an NZ cache", TREE, TILING)
        if self.is_packed:
            given.check_shape("atten_mask", (sum(extent.queries**2 for extent in g.extents),))
        else:
            given.check_shape("atten_mask", (g.query.batch, g.query.tokens, g.query.tokens))
        if any(0 < extent.keys < extent.queries for extent in g.extents):
            expected = f"must be at least the queries' lengths for sparse_mode {TREE}"
            raise given.refusal("key_lengths", expected, [extent.keys for extent in g.extents], TILING)

    def whole_mask(self) -> Tensor | None:
        """The mask as a `Problem` has it, without its padding. It is None for the triangle."""
        if (mask := self.atten_mask) is None or self.mask_dims is None:
            return None
        for dim in self.mask_dims:
            mask = mask.unsqueeze(dim)
        queries, keys = self.reach
        return mask[..., :queries, :keys]
