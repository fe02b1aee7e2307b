"""The quantised operands and result of inference: their checks, and the scales that each mode takes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, HALVES, Operands, Packed, Spec
from uncann.ascend.dtypes import torch_name
from uncann.ascend.operators.attention.base import Attention
from uncann.ascend.operators.attention.layouts import Geometry, Sizes, as_bnsd
from uncann.ascend.operators.attention.storage import KeyPlace, movable
from uncann.ascend.operators.matmul.trans_quant_param import unpack_scales
from uncann.ascend.operators.quant import codes
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.runtime.checks import either

_PLAIN = tuple(map(torch_name, FLOATS))
_INTEGERS, _E4M3, _E8M0 = ("int8", "int4"), "float8_e4m3fn", "float8_e8m0fnu"
_BYTES = {ASCEND_910B: ("int8",), ASCEND_950: ("int8", _E4M3, "float8_e5m2", "hifloat8")}
_CACHES = {ASCEND_910B: _INTEGERS, ASCEND_950: (*_BYTES[ASCEND_950], *codes.NIBBLES)}
_QUERIES = {ASCEND_910B: ("int8",), ASCEND_950: ("int8", _E4M3, "hifloat8")}

# The vendor's numbers for what has a scale of its own.
_CHANNEL, _TOKEN, _HEAD, _TOKEN_AND_HEAD, _SLOT, _SLOT_AND_HEAD, _CHANNEL_GROUP = range(7)
_TOKEN_GROUP = 8
_GROUP, _TILE = 32, 16
MX_PAIR = 2 * _GROUP
"""The values that a pair of MXFP8 scales covers. The scales come two at a time."""

_PER_TENSOR = ("dequant_scale1", "quant_scale1", "dequant_scale2")
_OF_CACHES = tuple(f"{side}antiquant_{part}" for side in ("", "key_", "value_") for part in ("scale", "offset"))
SCALES = (*_PER_TENSOR, *_OF_CACHES, "dequant_scale_query", "quant_scale2", "quant_offset2")


def _number(scale: Tensor) -> Tensor:
    """A scale as a number, from a float32 or from the word that the chip's matrix unit takes."""
    return (scale if scale.is_floating_point() else unpack_scales(scale)).reshape(())


class QuantizedAttention(Attention):
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None
    antiquant_mode: int = 0
    key_antiquant_scale: Tensor | None = None
    key_antiquant_offset: Tensor | None = None
    key_antiquant_mode: int = 0
    value_antiquant_scale: Tensor | None = None
    value_antiquant_offset: Tensor | None = None
    value_antiquant_mode: int = 0
    dequant_scale_query: Tensor | None = None
    query_quant_mode: int = 0
    dequant_scale1: Tensor | None = None
    quant_scale1: Tensor | None = None
    dequant_scale2: Tensor | None = None
    quant_scale2: Tensor | None = None
    quant_offset2: Tensor | None = None
    block_table: Tensor | None = None
    query_dtype: int | None = None
    key_dtype: int | None = None
    value_dtype: int | None = None
    out_dtype: int | None = None
    # The tensors' own dtypes and the modes say all that these could.
    query_rope_dtype: int | None = None
    key_rope_dtype: int | None = None
    key_shared_prefix_dtype: int | None = None
    value_shared_prefix_dtype: int | None = None
    dequant_scale_query_dtype: int | None = None
    dequant_scale_key_dtype: int | None = None
    dequant_scale_value_dtype: int | None = None
    dequant_scale_key_rope_dtype: int | None = None

    def check_kinds(self, given: Operands) -> int:
        """Find what the operands hold. Returns how many values an element of key or value has."""
        self.query_kind = self._kind(given, "query", (*_PLAIN, *_QUERIES[self.chip]))
        self.has_plain_query = self.query_kind in _PLAIN
        other_kinds = _CACHES[self.chip] if self.has_plain_query else ()
        self.cache_kind = self._kind(given, "key", (self.query_kind, *other_kinds))
        self._kind(given, "value", (self.cache_kind,))
        given.check_dtype((self.key.dtype,), "value")
        self.has_plain_cache = self.cache_kind in _PLAIN
        return 2 * self.key.itemsize if self.cache_kind in codes.NIBBLES else 1

    def _kind(self, given: Operands, role: str, choices: Sequence[str]) -> str:
        """What a role's elements are. A dtype argument renames bytes, and int32 holds int4."""
        is_renamed = given[role].itemsize == 1 and given[f"{role}_dtype"] is not None
        kind = given.dtype_name(f"{role}_dtype") if is_renamed else given.element_type(role)
        if (found := "int4" if kind == "int32" else kind) is None or found not in choices:
            raise given.refusal(role, f"dtype must be {either(map(str.upper, choices))}", str(kind).upper())
        return found

    def check_scales(self, given: Operands, g: Geometry, layout: str, columns: int) -> None:
        """Check the scales. One for each token must cover `columns` tokens."""
        is_per_tensor = self.query_kind == "int8" and self.dequant_scale_query is None and given.has("dequant_scale1")
        unused = [
            *(_OF_CACHES if self.has_plain_cache or is_per_tensor else ()),
            *(() if is_per_tensor else _PER_TENSOR[::2]),
        ]
        for role in (*unused, *(["dequant_scale_query"] if self.has_plain_query else [])):
            if given[role] is not None:
                raise given.refusal(role, f"must be None for {self.query_kind} over {self.cache_kind}", "a tensor")
        given.check_dtype((torch.float32,), "quant_scale1")
        self.cache_modes = dict[str, int]()
        if is_per_tensor:
            given.require(*_PER_TENSOR, why=" for an int8 query")
            given.check_dtype((torch.float32, torch.uint64, torch.int64), *_PER_TENSOR)
            for role in _PER_TENSOR:
                if given[role].numel() != 1:
                    raise given.refusal(role, "must hold one number", f"shape {list(given[role].shape)}")
        elif not self.has_plain_cache:
            if not self.has_plain_query:
                self._check_query_scale(given, g, layout)
            self._check_cache_scales(given, g, columns)

    def _check_query_scale(self, given: Operands, g: Geometry, layout: str) -> None:
        role, (_, heads, tokens, width) = "dequant_scale_query", g.query
        if self.dequant_scale_query is None:
            raise given.refusal("query", f"dtype must be FLOAT16 or BFLOAT16 without {role}", self.query_kind.upper())
        is_mx = self.query_kind == _E4M3 and layout == "TND" and width % MX_PAIR == 0
        query_modes = (_TOKEN_AND_HEAD, _CHANNEL_GROUP) if is_mx else (_TOKEN_AND_HEAD,)
        given.check_option("query_quant_mode", query_modes, "for this query")
        if self.query_quant_mode == _TOKEN_AND_HEAD:
            given.check_dtype((torch.float32,), role)
            given.check_shape(role, g.query.shape(layout.replace("H", "N").removesuffix("D")))
        else:
            given.check_dtype((torch.float8_e8m0fnu, torch.uint8), role)
            pairs, shared = (width // MX_PAIR, 2), g.key.heads
            given.check_shape(role, (tokens, heads, *pairs), (shared, tokens, heads // shared, *pairs))

    def _check_cache_scales(self, given: Operands, g: Geometry, columns: int) -> None:
        """Check the cache's scales. The separate ones take precedence over the one that holds both."""
        is_joint = self.key_antiquant_scale is None and given.has("antiquant_scale")
        is_joint &= self.antiquant_scale is not None or not given.has("key_antiquant_scale")
        for side, sizes in (("key", g.key), ("value", g.value)):
            scale, offset, number = (
                f"{'' if is_joint else f'{side}_'}antiquant_{part}" for part in ("scale", "offset", "mode")
            )
            if given[scale] is None:
                raise given.refusal(scale, f"must be a tensor for {self.cache_kind} in {given.name(side)}", None)
            given.check_option(
                number, (_CHANNEL, _TOKEN) if is_joint else self._modes(side), f"for {self.cache_kind} here"
            )
            mode = given[number]
            if mode == _TOKEN_AND_HEAD and not self.has_plain_query and self.block_table is not None:
                mode = _SLOT_AND_HEAD
            given.check_dtype((torch.float8_e8m0fnu, torch.uint8) if mode >= _CHANNEL_GROUP else FLOATS, scale)
            if is_joint and given[scale].shape[:1] != (2,):
                raise given.refusal(scale, "must have a first dimension of 2", f"shape {list(given[scale].shape)}")
            if mode >= _CHANNEL_GROUP and not self.has_plain_query:
                given.check_shape(scale, self._mx_shape(given, side, sizes, g))
            else:
                _check_scale_shape(given, scale, is_joint, mode, sizes, len(g.extents), columns)
            if given[offset] is not None and (self.cache_kind not in _INTEGERS or not self.has_plain_query):
                raise given.refusal(offset, f"must be None for {self.query_kind} over {self.cache_kind}", "a tensor")
            given.check_dtype(FLOATS, offset)
            given.check_same_shape(scale, offset)
            self.cache_modes[side] = mode

    def _modes(self, side: str) -> Sequence[int]:
        if self.query_quant_mode == _CHANNEL_GROUP and not self.has_plain_query:
            return (_CHANNEL_GROUP if side == "key" else _TOKEN_GROUP,)
        if self.cache_kind.startswith("float4"):
            return (_CHANNEL_GROUP,)
        return range(_SLOT if self.block_table is None else _CHANNEL_GROUP)

    def _mx_shape(self, given: Operands, side: str, sizes: Sizes, g: Geometry) -> tuple[int, ...]:
        blocks, heads, tokens, width = sizes
        if self.block_table is None and side == "key":
            return tokens, heads, width // MX_PAIR, 2
        if self.block_table is None:
            return sum(-(-extent.keys // MX_PAIR) for extent in g.extents), heads, width, 2
        if tokens % MX_PAIR or width % MX_PAIR or self.key.ndim == 3:
            expected = f"must have rank 4 or 5, and blocks and heads that are multiples of {MX_PAIR}, for MXFP8"
            raise given.refusal(side, expected, f"shape {list(given[side].shape)}")
        if self.key.ndim == 4:
            return (blocks, heads, *((tokens, width // MX_PAIR) if side == "key" else (tokens // MX_PAIR, width)), 2)
        across, along = (tokens, width) if side == "key" else (width, tokens)
        return blocks, heads, across // _TILE, along // MX_PAIR, _TILE, 2

    def plan_output(self, given: Operands, g: Geometry, layout: str) -> Spec | Packed:
        """The output's spec. Where the caller passes the output in, its dtype may stand for `out_dtype`."""
        if self.quant_scale2 is not None:
            choices = _BYTES[self.chip]
            scale_dtypes = (torch.float32, torch.bfloat16) if self.query_kind == "bfloat16" else (torch.float32,)
            given.check_dtype(scale_dtypes, "quant_scale2")
            if (count := self.quant_scale2.numel()) != 1 and count != self.heads * g.value.width:
                raise given.refusal("quant_scale2", f"must hold 1 or {self.heads * g.value.width} numbers", count)
            given.check_matches(Spec(self.quant_scale2.shape, self.quant_scale2.dtype), "quant_offset2")
        elif self.quant_offset2 is not None:
            raise given.refusal("quant_offset2", f"must be None without {given.name('quant_scale2')}", "a tensor")
        elif self.has_plain_query:
            return Spec(g.output_shape(layout), self.query.dtype)
        else:
            first = torch.float16 if self.query_rope is None else self.query_rope.dtype
            choices = tuple(map(torch_name, (first, *HALVES)))
        passed = None if given["attention_out"] is None else given.element_type("attention_out")
        self.out_kind = passed if passed is not None and passed in choices else choices[0]
        if self.out_dtype is not None:
            self.out_kind = given.choose_dtype("out_dtype", {choice: choice for choice in choices})
        return codes.described(given, g.output_shape(layout), self.out_kind)

    def dequantized_query(self, query: Tensor, rope: Tensor | None, layout: str) -> Tensor:
        """The query's values, with its rope part. Both are `[B, N, S, D]`, or `[1, N, T, D]` if they are packed."""
        values = query if self.has_plain_query else codes.decode(query, self.query_kind)
        scale = self.dequant_scale_query
        if scale is not None and self.query_quant_mode == _CHANNEL_GROUP:
            scale = codes.decode(scale, _E8M0).flatten(-2)
            by_head = scale.transpose(0, 1) if scale.ndim == 3 else scale.transpose(1, 2).flatten(0, 1)
            values.unflatten(3, (-1, _GROUP)).mul_(by_head[..., None])
        values = values if rope is None else torch.cat([values, rope], 3)
        if scale is not None and self.query_quant_mode == _TOKEN_AND_HEAD:
            values.mul_(as_bnsd(scale[..., None], layout.replace("H", "ND"), self.heads, 1))
        return values if self.dequant_scale1 is None else values.mul_(_number(self.dequant_scale1))

    def dequantized_cache(self, side: str, stored: Tensor, rope: Tensor | None, place: KeyPlace, before: int) -> Tensor:
        """`(stored + offset) * scale`, `[N, keys, D]`. In MXFP8, earlier sequences have `before` pairs of scales."""
        values = stored if self.has_plain_cache else codes.decode(stored, self.cache_kind)
        mode = self.cache_modes.get(side)
        scale, offset = (getattr(self, f"{side}_antiquant_{part}") for part in ("scale", "offset"))
        if mode is not None and self.key_antiquant_scale is None:
            scale, offset = (
                None if t is None else t[int(side == "value")] for t in (self.antiquant_scale, self.antiquant_offset)
            )
        if mode == _TOKEN_GROUP:
            values.mul_(_token_groups(scale, place, before))
        elif mode == _CHANNEL_GROUP:
            values.unflatten(2, (-1, _GROUP)).mul_(_channel_groups(scale, place, self.has_plain_query))
        values = values if rope is None else torch.cat([values, rope], 2)
        if mode is not None and mode < _CHANNEL_GROUP:
            if offset is not None:
                values.add_(_spread(offset, mode, len(values), place))
            values.mul_(_spread(scale, mode, len(values), place))
        if side == "value" and self.quant_scale1 is not None and self.dequant_scale2 is not None:
            values.mul_(_number(self.quant_scale1) * _number(self.dequant_scale2))
        return values

    def quantize(self, out: Tensor, wide: Tensor, by_head: Tensor, unseen: Tensor) -> None:
        """`out = round(wide * quant_scale2 + quant_offset2)`, but 0 in the rows that are `unseen`.

        `by_head` is a `[B, N, S, D]` view of `wide`, which is overwritten.
        """
        for step, term in ((by_head.mul_, self.quant_scale2), (by_head.add_, self.quant_offset2)):
            if term is not None:
                step(term.reshape(self.heads if term.numel() > 1 else 1, 1, -1))
        by_head.masked_fill_(unseen, 0)
        codes.round_into(out, wide, self.out_kind)


def _check_scale_shape(
    given: Operands, role: str, is_joint: bool, mode: int, sizes: Sizes, batch: int, columns: int
) -> None:
    shape, (blocks, heads, tokens, width) = tuple(given[role].shape[is_joint:]), sizes
    if mode == _CHANNEL:
        if math.prod(shape) != 1 and (math.prod(shape) != heads * width or given["query"].itemsize == 1):
            expected = f"must hold one number for a tensor, or else {heads * width} if the query is not quantised"
            raise given.refusal(role, expected, f"shape {list(given[role].shape)}")
        return
    length = shape[-2 if mode == _CHANNEL_GROUP else -1] if len(shape) > 1 else columns
    length = torch.sym_max(length, columns)
    shapes: dict[int, list[tuple[int, ...]]] = {
        _TOKEN: [(batch, length), (1, batch, length)],
        _HEAD: [(heads,)],
        _TOKEN_AND_HEAD: [(batch, heads, length)],
        _SLOT: [(blocks, tokens)],
        _SLOT_AND_HEAD: [(blocks, heads, tokens)],
        _CHANNEL_GROUP: [(1, batch, heads, length, width // _GROUP)],
    }
    if mode == _CHANNEL_GROUP and width % _GROUP:
        raise given.refusal("key", f"must have a head size that is a multiple of {_GROUP}, for 4-bit floats", width)
    given.check_shape(role, *((2, *own) if is_joint else own for own in shapes[mode]))


def _spread(scale: Tensor, mode: int, heads: int, place: KeyPlace) -> Tensor:
    """One sequence's scales or offsets, which broadcast to `[N, keys, D]`."""
    if mode in (_CHANNEL, _HEAD):
        return scale.reshape(heads if scale.numel() > 1 else 1, 1, -1)
    if mode in (_TOKEN, _SLOT):
        scale = scale.flatten(0, -2)[:, None]
    return (place if mode >= _SLOT else place.in_rows()).read(scale[..., None])


def _channel_groups(scale: Tensor, place: KeyPlace, is_by_sequence: bool) -> Tensor:
    """One sequence's scales for groups of channels, as `[N, keys, D / 32, 1]`."""
    scale = movable(scale)
    if is_by_sequence:
        own = place.in_rows().read(scale[0])
    elif place.pages is None:
        own = place._replace(sequence=0).read(scale.transpose(0, 1)[None])
    elif scale.ndim == 5:
        own = place.read(scale)
    else:
        own = place.read(scale.transpose(3, 4)).flatten(1, 2)[:, : place.keys]
    return codes.decode(own, _E8M0).flatten(2)[..., None]


def _token_groups(scale: Tensor, place: KeyPlace, before: int) -> Tensor:
    """One sequence's scales for groups of tokens, as `[N, keys, D]`."""
    scale, pairs = movable(scale), place._replace(keys=-(-place.keys // MX_PAIR))
    if place.pages is None:
        own = pairs._replace(sequence=0, first=before).read(scale.transpose(0, 1)[None])
    else:
        own = pairs.read(scale if scale.ndim == 5 else scale.transpose(2, 3)).flatten(2, -2)
    return codes.decode(own.mT, _E8M0).flatten(1, 2).repeat_interleave(_GROUP, 1)[:, : place.keys]
