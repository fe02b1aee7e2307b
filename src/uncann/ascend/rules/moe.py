"""The rules of the operators that route tokens to experts and back."""

from collections.abc import Sequence

import torch

from uncann.ascend.rules import FLOATS, Operand, check_between, check_dtype, check_operand, check_option, check_shape
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime.definition import Spec

ID_DTYPES = (torch.int32, torch.int64)

MAX_EXPERTS = 1 << 16
"""Our own limit, as each expert gets a count."""


def count_copies(name: str, ids: Operand, tokens: Operand) -> int:
    """`ids` holds one expert for each token, or a row of them."""
    check_shape(name, ids, (tokens.shape[0], *ids.shape[1:]))
    return ids.shape[0] * (ids.shape[1] if len(ids.shape) == 2 else 1)


def plan_permute(tokens: Operand, indices: Operand) -> list[Spec]:
    check_operand("tokens", tokens, FLOATS, 2)
    check_operand("indices", indices, ID_DTYPES, 1, 2)
    copies = count_copies("indices", indices, tokens)
    return [Spec((copies, tokens.shape[1]), tokens.dtype), Spec((copies,), torch.int32)]


def plan_unpermute(permuted: Operand, sorted_indices: Operand, probs: Operand | None) -> Spec:
    check_operand("permuted_tokens", permuted, FLOATS, 2)
    check_operand("sorted_indices", sorted_indices, ID_DTYPES, 1)
    if probs is not None:
        check_operand("probs", probs, FLOATS, 2)
        check_shape("sorted_indices", sorted_indices, (probs.shape[0] * probs.shape[1],))
    return Spec(((sorted_indices if probs is None else probs).shape[0], permuted.shape[1]), permuted.dtype)


def plan_gating(
    x: Operand, k: int, bias: Operand | None, k_group: int, group_count: int, group_select_mode: int
) -> list[Spec]:
    """The weights, the ids and the scores."""
    check_operand("x", x, FLOATS, 2)
    tokens, experts = x.shape
    if bias is not None:
        check_dtype("bias", bias, FLOATS)
        check_shape("bias", bias, (experts,))
    if group_count < 1 or experts % group_count:
        raise Refusal(INVALID, f"group_count must divide the {experts} experts, got {group_count}")
    check_between("k_group", k_group, 1, group_count)
    check_between("k", k, 1, k_group * (experts // group_count))
    check_option("group_select_mode", group_select_mode, (0, 1))
    if experts == group_count:
        check_option("group_select_mode", group_select_mode, (0,), "for groups of one expert")
    return [Spec((tokens, k), x.dtype), Spec((tokens, k), torch.int32), Spec(x.shape, torch.float32)]


def active_experts(expert_num: int, bounds: Sequence[int]) -> range | None:
    """None if the call does not say how many experts there are."""
    check_between("expert_num", expert_num, -1, MAX_EXPERTS)
    if not bounds:
        return range(expert_num) if expert_num > 0 else None
    most = expert_num if expert_num > 0 else MAX_EXPERTS
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= most:
        expected = f"[start, end] with 0 <= start < end <= {most}"
        raise Refusal(INVALID, f"active_expert_range must be {expected}, got {list(bounds)}")
    return range(*bounds)


def plan_counts(experts: range | None, expert_num: int, kind: int, wanted: bool) -> Spec:
    check_option("expert_tokens_num_type", kind, (0, 1, 2))
    if wanted and experts is None:
        raise Refusal(INVALID, f"expert_num must be positive with expert_tokens_num_flag, got {expert_num}")
    count = len(experts or ())
    return Spec((max(expert_num, count), 2) if kind == 2 else (count,), torch.int64)
