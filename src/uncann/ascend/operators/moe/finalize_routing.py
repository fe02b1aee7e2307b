"""Summing the experts' results for each token, with their biases and the shared experts' results."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, normal, vendor
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.operators.moe import sums
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, NULL, TILING

_PADDED, _BY_TOKEN = (1, 3), (2, 3)
_RANGES = ("zero_expert_range", "copy_expert_range", "constant_expert_range")
_CONSTANTS = ("alpha1", "alpha2", "v")

_C_INPUTS = "expandedX, expandedRowIdx, x1Optional, x2Optional, biasOptional, scalesOptional, expertIdxOptional"
_C_SPECIAL = (
    "xOptional, alpha1Optional, alpha2Optional, vOptional, int64_t dropPadMode, const aclIntArray* zeroExpertRange?, "
    "const aclIntArray* copyExpertRange?, const aclIntArray* constantExpertRange?"
)
_TORCH_ROLES: dict[str, Any] = {
    "expanded_x": "expanded_permuted_rows",
    "x1": "skip1",
    "x2": "skip2",
    "expanded_row_idx": "expanded_src_to_dst_row",
    "expert_idx": "export_for_source_row",
}


class _Terms(NamedTuple):
    """Token `t` gets `weights[t, j] * values[rows[t, j]]` for each `j` whose row is not -1."""

    values: Tensor
    rows: Tensor
    weights: Tensor


def _sum_terms(parts: list[_Terms], out: Tensor) -> None:
    """Add the terms as one weighted sum over all the values, which is rounded once."""
    if len(parts) == 1:
        sums.sum_kept(*parts[0], out)
        return
    rows, start = [], 0
    for part in parts:
        rows.append(torch.where(part.rows < 0, -1, part.rows + start))
        start += len(part.values)
    values, weights = torch.cat([part.values for part in parts]), torch.cat([part.weights for part in parts], 1)
    sums.sum_kept(values, torch.cat(rows, 1), weights, out)


@vendor(
    Torch(
        "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, Tensor? bias, "
        "Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? export_for_source_row, int? drop_pad_mode=0, "
        "int? k=1) -> Tensor",
        **_TORCH_ROLES,
    ),
    C(
        "MoeFinalizeRouting(expandedX, x1, x2Optional, bias, scales, expandedRowIdx, expandedExpertIdx, out)",
        shape_status=TILING,
        expert_idx="expandedExpertIdx",
    ),
    C(f"MoeFinalizeRoutingV2({_C_INPUTS}, int64_t dropPadMode, out)", shape_status=TILING),
    C(f"MoeFinalizeRoutingV3({_C_INPUTS}, {_C_SPECIAL}, out)", shape_status=TILING),
    C(f"MoeFinalizeRoutingV4({_C_INPUTS}, {_C_SPECIAL}, int64_t k, out)", shape_status=TILING),
)
class MoeFinalizeRouting(VendorOperator):
    """`y[t] = skip1[t] + skip2[t] + sum(scales[t, j] * (rows[index[t, j]] + bias[experts[t, j]]))`.

    In the order of the arguments, `rows` has the experts' results, `skip1` and `skip2` are `[T, H]`, `bias` is
    `[E, H]`, `scales` is `[T, k]`, the int32 `index` is `[T * k]`, and the int32 `experts` is `[T, k]`. All but `rows`
    and `index` may be None, but `skip2` needs `skip1`, and `bias` needs `experts`. Without `scales`, each copy weighs
    1, and `k` says how many a token has. The sum is in float32, and is rounded once to the dtype of `rows`, which the
    other floats share. `scales` may be float32 beside bfloat16, and of any float dtype on the 950.

    | `drop_pad_mode` | `rows` | `index[t, j]` is at | A dropped copy has |
    |---|---|---|---|
    | 0 | `[T * k, H]`, or fewer | `j * T + t`, as from `npu_moe_init_routing` | An index past the last row |
    | 1 | `[E, capacity, H]` | The same | -1 |
    | 2 | As for 0 | `t * k + j`, as from `npu_moe_init_routing_v2` | As for 0 |
    | 3 | As for 1 | The same | -1 |

    A dropped copy adds nothing on the 950. On the 910B, one that has -1 still adds its weighted bias.

    From V3 on, C takes the tokens `x` `[T, H]` and three ranges `[start, end)` of experts that need no row. A zero
    expert adds nothing, a copy expert's result is `x[t]`, and that of the i-th constant expert is
    `alpha1[i] * x[t] + alpha2[i] * v[i]`. The ranges have no effect without `x` and the experts' ids.

    ```python
    x, experts = torch.randn(4, 16).npu(), torch.randint(8, (4, 2)).int().npu()
    rows, index, _, _ = torch_npu.npu_moe_init_routing_v2(x, experts, expert_num=8, expert_tokens_num_flag=True)
    y = torch_npu.npu_moe_finalize_routing(rows, None, None, None, None, index, None, drop_pad_mode=2, k=2)
    assert torch.equal(y, 2 * x)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeFinalizeRoutingV2KernelNpuOpApi.cpp",
        "ops-transformer: moe/moe_finalize_routing_v2/docs at 11af889a",
        "ops-transformer: moe/moe_finalize_routing_v2/tests/assets/golden.py at 056a4d60",
        "ops-transformer: moe/moe_finalize_routing_v2/op_host of November 2025",
    )

    expanded_x: Tensor
    expanded_row_idx: Tensor
    x1: Tensor | None = None
    x2: Tensor | None = None
    bias: Tensor | None = None
    scales: Tensor | None = None
    expert_idx: Tensor | None = None
    drop_pad_mode: int | None = 0
    k: int | None = 1
    x: Tensor | None = None
    alpha1: Tensor | None = None
    alpha2: Tensor | None = None
    v: Tensor | None = None
    zero_expert_range: list[int] | None = None
    copy_expert_range: list[int] | None = None
    constant_expert_range: list[int] | None = None

    def _tokens_and_choices(self, given: Operands) -> tuple[int, int]:
        k = 1 if self.k is None else self.k
        if self.scales is None:
            if k < 1:
                raise given.refusal("k", "must be positive", k, TILING)
            return self.expanded_row_idx.numel() // k, k
        if k > 1 and k != self.scales.shape[1]:
            raise given.refusal("k", f"must be 1 or the {self.scales.shape[1]} columns of scales", k, TILING)
        return self.scales.shape[0], self.scales.shape[1]

    def _special_experts(self, given: Operands, width: int) -> list[range]:
        """The zero, copy and constant experts."""
        ranges = []
        for role in _RANGES:
            if len(bounds := given[role] or [0, 0]) != 2:
                raise given.refusal(role, "must be [start, end]", list(bounds), TILING)
            ranges.append(range(*bounds) if self.x is not None and self.expert_idx is not None else range(0))
        for (role, one), (other_role, other) in combinations(zip(_RANGES, ranges, strict=True), 2):
            if max(one.start, other.start) < min(one.stop, other.stop):
                raise given.refusal(role, f"must not overlap {given.name(other_role)}", given[role], TILING)
        if ranges[2]:
            given.require(*_CONSTANTS, why=f" with {given.name(_RANGES[2])}")
            for role in _CONSTANTS:
                given.check_shape(role, (ranges[2].stop - ranges[2].start, width), status=TILING)
        return ranges

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "expanded_x")
        given.check_dtype((dtype := self.expanded_x.dtype,), "x1", "x2", "bias", "x", *_CONSTANTS)
        mixed = (dtype, torch.float32) if dtype == torch.bfloat16 else (dtype,)
        given.check_dtype(FLOATS if self.chip in ONLY_950 else mixed, "scales")
        given.check_dtype((torch.int32,), "expanded_row_idx", "expert_idx")
        if self.drop_pad_mode is not None:
            given.check_option("drop_pad_mode", range(4), status=TILING)
        if self.x2 is not None:
            given.require("x1", why=f" with {given.name('x2')}")
        if self.bias is not None:
            given.require("expert_idx", why=" with bias")
        given.check_rank((3 if self.drop_pad_mode in _PADDED else 2,), "expanded_x", status=TILING)
        given.check_rank((2,), "scales", "bias", status=TILING)
        (tokens, k), width = self._tokens_and_choices(given), self.expanded_x.shape[-1]
        given.check_shape("expanded_row_idx", (tokens * k,), status=TILING)
        given.check_shape("expert_idx", (tokens, k), status=TILING)
        for role in ("x1", "x2", "x"):
            given.check_shape(role, (tokens, width), status=TILING)
        if self.bias is not None:
            given.check_shape("bias", (self.bias.shape[0], width), status=TILING)
        self.choices, self.special = k, self._special_experts(given, width)
        return {"out": Spec((tokens, width), dtype)}

    def _rows(self, tokens: int, count: int) -> Tensor:
        """Each copy's row among `count`, or -1, as `[T, k]`."""
        index, padded = self.expanded_row_idx.long(), self.drop_pad_mode in _PADDED
        bound = count if padded else max(count, len(index))
        check_indices(
            self.given.name("expanded_row_idx"), index.masked_fill(index == -1, 0) if padded else index, bound
        )
        index = index.masked_fill(index >= count, -1)
        by_token = self.drop_pad_mode in _BY_TOKEN
        return index.view(tokens, self.choices) if by_token else index.view(self.choices, tokens).T

    def _special_terms(self, routed: _Terms, experts: Tensor) -> tuple[list[_Terms], Tensor]:
        """The results of all kinds of experts, and the copies that add nothing."""
        assert self.x is not None
        zero, copied, constant = ((experts >= each.start) & (experts < each.stop) for each in self.special)
        idle, weights = zero | (routed.rows < 0), routed.weights
        places = torch.arange(experts.numel(), device=experts.device).view_as(experts)
        parts = [
            routed._replace(rows=routed.rows.masked_fill(zero | copied | constant, -1)),
            _Terms(self.x, (places // self.choices).masked_fill_(idle | ~copied, -1), weights),
        ]
        if constants := self.special[2]:
            which = (experts - constants.start).masked_fill_(~constant, 0)
            alpha1, alpha2, v = (self.given[role][which] for role in _CONSTANTS)
            values = (alpha1 * self.x[:, None] + alpha2 * v).flatten(0, 1)
            parts.append(_Terms(values, places.masked_fill(idle | ~constant, -1), weights))
        return parts, idle

    def compute(self, out: Tensor) -> None:
        values = self.expanded_x.flatten(0, -2)
        rows = self._rows(len(out), len(values))
        weights = torch.ones_like(rows, dtype=torch.float32) if self.scales is None else self.scales.float()
        parts, idle = [_Terms(values, rows, weights)], rows < 0
        if self.expert_idx is not None and any(self.special):
            parts, idle = self._special_terms(parts[0], self.expert_idx.long())
        if self.expert_idx is not None and self.bias is not None:
            experts = self.expert_idx.long()
            if self.chip not in ONLY_950 and self.drop_pad_mode in _PADDED:
                idle = idle & (rows >= 0)
            check_indices(self.given.name("expert_idx"), experts.masked_fill(idle, 0), len(self.bias))
            parts.append(_Terms(self.bias, experts.masked_fill(idle, -1), weights))
        own = torch.arange(len(out), device=out.device)[:, None]
        shared = [_Terms(x, own, weights.new_ones(own.shape)) for x in (self.x1, self.x2) if x is not None]
        _sum_terms(shared + parts, out)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common: dict[str, Any] = {
            "expanded_x": normal(6, 4),
            "expanded_row_idx": torch.randperm(6).int(),
            "x1": normal(3, 4),
        }
        common |= {"x2": None, "bias": normal(2, 4), "scales": normal(3, 2)}
        common |= {"expert_idx": torch.randint(2, (3, 2)).int()}
        yield Sample(common)
        yield Sample(common, drop_pad_mode=1, refused=(TILING, "expanded_x"))
        yield Sample(common, bias=torch.zeros(2, 4), refused=(INVALID, "bias"))
        yield Sample(common, expert_idx=None, refused=(NULL, "expert_idx"))
