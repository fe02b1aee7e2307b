"""`npu_moe_gating_top_k`."""

from torch import Tensor

from uncann.ascend import layers
from uncann.ascend.operators.adapter import Arguments, define
from uncann.ascend.rules import check_unused, refuse_missing
from uncann.ascend.rules import moe as rules
from uncann.runtime.definition import Spec

_NAME = "npu_moe_gating_top_k"


def _plan(a: Arguments) -> list[Spec]:
    check_unused(_NAME, a, "input_ids", "tid2eid", "renorm")
    if a.norm_type not in (0, 1):
        refuse_missing(_NAME, f"norm_type={a.norm_type}")
    return rules.plan_gating(a.x, a.k, a.bias, a.k_group, a.group_count, a.group_select_mode)


def _choose(scores: Tensor, a: Arguments) -> Tensor:
    if a.k_group == a.group_count:
        return layers.top_k(scores, a.k)[1]
    size = scores.shape[1] // a.group_count
    groups = scores.unflatten(1, (a.group_count, size))
    merits = layers.top_k(groups, 2)[0].sum(2) if a.group_select_mode else groups.amax(2)
    kept = layers.top_k(merits, a.k_group)[1].sort().values
    _, places = layers.top_k(groups.gather(1, kept[..., None].expand(-1, -1, size)).flatten(1), a.k)
    return kept.gather(1, places // size) * size + places % size


def _gate(a: Arguments) -> list[Tensor]:
    x = a.x.contiguous().float()
    scores = x.sigmoid() if a.norm_type else x.softmax(1)
    ids = _choose(scores if a.bias is None else scores + a.bias.float(), a)
    weights = scores.gather(1, ids)
    if a.norm_type:
        weights /= weights.sum(1, keepdim=True) + a.eps
    return [(weights * a.routed_scaling_factor).to(a.x.dtype), ids.int(), scores]


define(
    f"{_NAME}(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, Tensor? tid2eid=None, int k_group=1, "
    "int group_count=1, int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False, "
    "float routed_scaling_factor=1.0, float eps=1e-20) -> (Tensor, Tensor, Tensor)",
    _plan,
    _gate,
    note="Missing: `input_ids`, `tid2eid`, `renorm`, and `norm_type` above 1",
)
