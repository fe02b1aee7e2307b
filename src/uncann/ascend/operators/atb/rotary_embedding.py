"""Rotates a query and a key in place, by the rows of a table that their positions name."""

import math
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    HALVES,
    Operands,
    Outputs,
    Sample,
    Torch,
    VendorOperator,
    like,
    normal,
    vendor,
)
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.operators.cache import layouts, paged
from uncann.ascend.operators.rotary import rotation
from uncann.ascend.status import INVALID


@vendor(
    Torch(
        "_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, "
        "Tensor cos_sin_cache, bool is_neox_style) -> ()",
        namespace="atb",
        returns=(),
        **paged.in_place(query="query", key="key"),
    )
)
class RotaryEmbedding(VendorOperator):
    """Gives each head of `query` and `key` the [rotary embedding](rotary.md) of its token's position, in place.

    They are float16 or bfloat16, and [T, N * head_size] or [B, S, N, head_size], each with its own N. `positions` has T
    entries. Row `p` of `cos_sin_cache` holds the `head_size / 2` cosines of position `p`, and then its sines.
    `is_neox_style` chooses the mode `half`, and otherwise it is `interleave`.

    The vendor keeps the first table that a process passes, and ignores all later ones. uncann reads each call's own.

    ```python
    query, key = torch.randn(3, 64).half().npu(), torch.randn(3, 32).half().npu()
    angles = torch.rand(8, 16)
    table = torch.cat([angles.cos(), angles.sin()], 1).half().npu()
    torch_npu._npu_rotary_embedding(torch.tensor([0, 5, 2]).npu(), query, key, 32, table, True)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/atb/RopeAtb.cpp",
        "op-plugin: test/test_custom_ops/test_atb_rope.py",
        "atb: src/ops/ops_infer/rope",
    )
    in_place: ClassVar = {"new_query": ("query",), "new_key": ("key",)}

    positions: Tensor
    query: Tensor
    key: Tensor
    head_size: int
    cos_sin_cache: Tensor
    is_neox_style: bool

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(layouts.INDICES, "positions")
        given.check_dtype(HALVES, "query")
        given.check_dtype((self.query.dtype,), "key")
        given.check_dtype(FLOATS, "cos_sin_cache")
        if self.head_size < 2 or self.head_size % 2:
            raise given.refusal("head_size", "must be even and positive", self.head_size)
        given.check_rank((2,), "cos_sin_cache")
        given.check_shape("cos_sin_cache", (self.cos_sin_cache.shape[0], self.head_size))
        given.check_rank((2, 4), "query", "key")
        for role in ("query", "key"):
            shape, tokens = given[role].shape, self.positions.numel()
            if math.prod(shape[: 2 if len(shape) == 4 else 1]) != tokens or shape[-1] % self.head_size:
                raise given.refusal(
                    role, f"must hold {tokens} tokens, in heads of {self.head_size}", f"shape {list(shape)}"
                )
        return {"new_query": like(self.query), "new_key": like(self.key)}

    def compute(self, new_query: Tensor, new_key: Tensor) -> None:
        check_indices("positions", self.positions, len(self.cos_sin_cache))
        halves = self.cos_sin_cache.index_select(0, self.positions.flatten())[:, None].chunk(2, -1)
        cos, sin = (torch.stack([half, half], -2 if self.is_neox_style else -1).flatten(-2) for half in halves)
        for old, new in ((self.query, new_query), (self.key, new_key)):
            if old.numel():
                x = old.reshape(len(cos), -1, self.head_size)
                span = self.head_size // 2 if self.is_neox_style else 1
                rotation.rotate(x, cos, sin, span, "plain", rotated := x.new_empty(x.shape))
                new.copy_(rotated.view(new.shape))

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"query": normal(2, 16), "key": normal(2, 8), "cos_sin_cache": normal(4, 8), "head_size": 8}
        yield Sample(common, positions=torch.tensor([3, 0]), is_neox_style=True)
        yield Sample(common, positions=torch.tensor([4, 0]), is_neox_style=False, refused=(INVALID, "positions"))
