"""The rotary embedding that looks its angles up by position, with several positions a token for images and video."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.operators.rotary.rotation import rotate, span_of
from uncann.ascend.status import INVALID, TILING

_SECTIONS = ([16, 24, 24], [8, 12, 12], [24, 20, 20], [11, 11, 10], [16, 16, 16, 16])
_CACHE_MODES = ("default", "interleave")
_ALIGNMENT = 64  # bytes

_C_INPUTS = (
    "positions, queryIn, keyIn, cosSinCache, const aclIntArray* mropeSection?, int64_t headSize, bool isNeoxStyle"
)
_C_OUTPUTS = "aclTensor* queryOut, aclTensor* keyOut"


def _from_c(call: "RopeWithSinCosCache", given: Operands) -> None:
    call.rotary_mode = "half" if call.is_neox_style else "interleave"
    given.check_option("cache_mode_number", (0, 1))
    call.cache_mode = _CACHE_MODES[call.cache_mode_number]


_C_ROLES: dict[str, Any] = {"query": "queryIn", "key": "keyIn", "adapt": _from_c}


@vendor(
    Torch(
        "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *, "
        "int[]? mrope_section=None, str? rotary_mode='half', str? cache_mode='default') -> (Tensor, Tensor)"
    ),
    C(f"RopeWithSinCosCache({_C_INPUTS}, {_C_OUTPUTS})", **_C_ROLES),
    C(
        f"RopeWithSinCosCacheV2({_C_INPUTS}, int64_t cacheMode, {_C_OUTPUTS})",
        cache_mode_number="cacheMode",
        **_C_ROLES,
    ),
)
class RopeWithSinCosCache(VendorOperator):
    """Rotates `query` and `key`, each `[T, N * D]` with an N of its own, by the angles of their tokens' `positions`.

    Row `p` of `cos_sin_cache` `[P, R]` holds the cosines of position `p`, one for each pair, and then the sines. The
    first R elements of a head are rotated, in the mode `half` or `interleave`, and the rest are copied. All three
    tensors have one dtype, none is empty, and R and `head_size` are multiples of 64 bytes.

    `positions` is int64 or int32 `[T]`, if `mrope_section` is None or starts with 0. Otherwise it has a row for each
    section, and the sections say how many of the `R / 2` pairs follow each row. They must be `[16, 24, 24]`,
    `[8, 12, 12]`, `[24, 20, 20]`, `[11, 11, 10]` or `[16, 16, 16, 16]`.

    | `cache_mode` | In C | Pair `i` follows |
    |---|---|---|
    | `default` | 0 | The row of the section that it falls in, when they are laid end to end |
    | `interleave` | 1 | Row `i % 3` while that row's section lasts, and row 0 after it. It needs three sections |

    ```python
    angles = torch.arange(8.0)[:, None] * torch.rand(8)
    cache, x = torch.cat([angles.cos(), angles.sin()], 1).npu(), torch.randn(2, 32).npu()
    query, key = torch_npu.npu_mrope(torch.tensor([0, 5]).npu(), x, x, cache, 16)
    assert torch.equal(query[0], x[0])
    ```
    """

    sources = (
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_mrope.md",
        "op-plugin: test/test_custom_ops/test_npu_mrope.py",
        "ops-transformer: posembedding/rope_with_sin_cos_cache/op_host at 207543b8",
        "ops-transformer: posembedding/rope_with_sin_cos_cache/op_kernel at 80634115",
    )

    positions: Tensor
    query: Tensor
    key: Tensor
    cos_sin_cache: Tensor
    head_size: int
    mrope_section: list[int] | None = None
    rotary_mode: str | None = "half"
    cache_mode: str | None = "default"
    is_neox_style: bool = True
    cache_mode_number: int = 0

    def _rows_of_pairs(self, given: Operands) -> list[int] | None:
        """The row of `positions` that each pair follows, if there are several."""
        tokens, width = self.query.shape[0], self.cos_sin_cache.shape[1]
        sections = [0, 0, 0] if self.mrope_section is None else list(self.mrope_section)
        if len(sections) not in (3, 4) or min(sections) < 0:
            raise given.refusal("mrope_section", "must be 3 or 4 sizes, none negative", sections)
        if not sections[0]:
            given.check_shape("positions", (tokens,))
            return None
        given.check_shape("positions", (len(sections), tokens))
        if 2 * sum(sections) != width:
            raise given.refusal("mrope_section", f"must add up to half of the cache's {width} columns", sections)
        if sections not in _SECTIONS:
            raise given.refusal("mrope_section", f"must be one of {', '.join(map(str, _SECTIONS))}", sections)
        if self.cache_mode != "interleave":
            return [row for row, size in enumerate(sections) for _ in range(size)]
        if len(sections) != 3:
            raise given.refusal("cache_mode", "must not interleave four sections", self.cache_mode, TILING)
        return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(sum(sections))]

    def _check_widths(self, given: Operands) -> None:
        step, width = _ALIGNMENT // self.query.dtype.itemsize, self.cos_sin_cache.shape[1]
        if self.head_size <= 0:
            raise given.refusal("head_size", "must be positive", self.head_size)
        if self.head_size % step:
            raise given.refusal("head_size", f"must be a multiple of {step}", self.head_size, TILING)
        if width % step or width > self.head_size:
            expected = f"must have a multiple of {step} columns, and at most {self.head_size}"
            raise given.refusal("cos_sin_cache", expected, width, TILING)
        for role in ("query", "key"):
            if (columns := given[role].shape[1]) % self.head_size:
                raise given.refusal(role, f"must have a multiple of {self.head_size} columns", columns, TILING)

    def plan(self, given: Operands) -> Outputs:
        for role, modes in (("rotary_mode", ("half", "interleave")), ("cache_mode", _CACHE_MODES)):
            if given[role] not in (None, *modes):  # in the words that the vendor's tests expect
                raise given.refusal(role, f"only support {' or '.join(modes)}", repr(given[role]))
        given.check_dtype((torch.int64, torch.int32), "positions")
        given.check_dtype(FLOATS, "query")
        given.check_dtype((self.query.dtype,), "key", "cos_sin_cache")
        given.check_rank((2,), "query", "key", "cos_sin_cache")
        given.check_not_empty("query", "key", "cos_sin_cache")
        given.check_shape("key", (self.query.shape[0], self.key.shape[1]))
        self.rows_of_pairs = self._rows_of_pairs(given)
        self._check_widths(given)
        return {"query_out": like(self.query), "key_out": like(self.key)}

    def _tables(self, span: int) -> tuple[Tensor, ...]:
        """The cosine and the sine for each rotated element, as `[T, 1, R]`."""
        cache, tokens = self.cos_sin_cache, len(self.query)
        if self.rows_of_pairs is None:
            found = cache.index_select(0, self.positions)
        else:
            found = cache.gather(0, self.positions.long().T[:, self.rows_of_pairs * 2])
        return found.view(tokens, 2, -1, 1, span).expand(-1, -1, -1, 2, -1).reshape(tokens, 2, -1).split(1, 1)

    def compute(self, query_out: Tensor, key_out: Tensor) -> None:
        check_indices(self.given.name("positions"), self.positions, len(self.cos_sin_cache))
        width = self.cos_sin_cache.shape[1]
        cos, sin = self._tables(span := span_of(self.rotary_mode or "half", width))
        for rows, out in ((self.query, query_out), (self.key, key_out)):
            x, y = rows.unflatten(1, (-1, self.head_size)), out.unflatten(1, (-1, self.head_size))
            rotate(x[..., :width], cos, sin, span, "plain", y[..., :width])
            if width < self.head_size:
                y[..., width:] = x[..., width:]

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"query": normal(2, 128), "key": normal(2, 64), "cos_sin_cache": normal(5, 64), "head_size": 64}
        common |= {"positions": torch.tensor([4, 1])}
        three = {"positions": torch.randint(5, (3, 2)), "mrope_section": [11, 11, 10]}
        yield Sample(common, cos_sin_cache=normal(5, 32))
        yield Sample(common | three, cache_mode="interleave", in_c={"cache_mode": ..., "cache_mode_number": 1})
        yield Sample(common | three, mrope_section=[12, 10, 10], refused=(INVALID, "mrope_section"))
        yield Sample(common, positions=three["positions"], refused=(INVALID, "positions"))
        yield Sample(common, head_size=32, refused=(TILING, "cos_sin_cache"))
