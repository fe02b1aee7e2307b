"""vllm-ascend's own pair of mHC operators, which are for inference."""

from uncann.ascend import settings
from uncann.ascend.operators.adapter import Arguments, define
from uncann.ascend.operators.mhc_post import post
from uncann.ascend.rules import mhc as rules
from uncann.ascend.rules.operands import Operands
from uncann.mhc.pre import mhc_pre_sinkhorn
from uncann.runtime.definition import Spec

_PRE_NAMES = {"phi": "hc_fn", "alpha": "hc_scale", "bias": "hc_base", "num_iters": "hc_sinkhorn_iters"}
_POST_NAMES = {"x": "residual", "h_res": "comb", "h_out": "x", "h_post": "post"}


def _plan_post(a: Arguments) -> list[Spec]:
    given = Operands(vars(a), **_POST_NAMES)
    given.require("h_res")
    return [*rules.plan_post(given, settings.chip(), ranks=(4,)).values()]


define(
    "npu_hc_pre_v2(Tensor x, Tensor hc_fn, Tensor hc_scale, Tensor hc_base, int hc_mult, int hc_sinkhorn_iters, "
    "float norm_eps, float hc_eps) -> (Tensor, Tensor, Tensor)",
    lambda a: [*rules.plan_vllm_pre(Operands(vars(a), **_PRE_NAMES)).values()],
    lambda a: mhc_pre_sinkhorn(
        a.x, a.hc_fn, a.hc_scale, a.hc_base, iters=a.hc_sinkhorn_iters, hc_eps=a.hc_eps, norm_eps=a.norm_eps
    ),
    namespace="_C_ascend",
    note="The projection is float32, never HF32",
)
define(
    "npu_hc_post(Tensor x, Tensor residual, Tensor post, Tensor comb) -> Tensor",
    _plan_post,
    lambda a: post(a.residual, a.comb, a.x, a.post),
    namespace="_C_ascend",
)
