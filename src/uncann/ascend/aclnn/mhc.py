"""The mHC operators of the C interface. A V2 is its V1 with a few more arguments."""

from collections.abc import Iterable
from typing import Any

from uncann.ascend import settings
from uncann.ascend.aclnn.executors import NOTHING, Arguments, Plan, check_format
from uncann.ascend.aclnn.signatures import snake_case
from uncann.ascend.rules import mhc as rules
from uncann.ascend.rules.operands import Operands
from uncann.mhc import post as core_post
from uncann.mhc import pre as core_pre
from uncann.mhc import pre_backward as core_pre_backward

_ROLES = {"hin": "h_in", "gradHin": "grad_h_in", "premix": "pre_mix", "gradPre": "grad_h_pre", "gradOutput": "grad_y"}


class _Call(Operands):
    """The arguments under the rules' names, which are mostly the C names in snake case."""

    def __init__(self, given: Arguments) -> None:
        self.given = given
        super().__init__(given, **{_ROLES.get(name) or snake_case(name): name for name in given})

    def names(self, roles: Iterable[str]) -> list[str]:
        return [self.name(role) for role in roles]

    def views(self, roles: Iterable[str]) -> Any:
        return tuple(None if self[role] is None else self[role].view(self.name(role)) for role in roles)


def pre_sinkhorn(given: Arguments) -> Plan:
    call, inputs = _Call(given), ("x", *rules.PARAMETERS, "pre_mix")
    call.require("x", *rules.PARAMETERS, "h_in", "h_post", "h_res")
    call.require(
        *rules.SAVED, why=" (the five backward-only outputs must be valid tensors even when unused; empty ones will do)"
    )
    outputs = list(rules.plan_pre_sinkhorn(call, settings.chip()))
    check_format(given, *call.names([*inputs, *outputs]))
    if call["x"].empty:
        return NOTHING

    def run() -> None:
        *tensors, pre_mix = call.views(inputs)
        h_in, h_post, h_res, *saved = call.views(outputs)
        options = {"iters": call["num_iters"], "hc_eps": call["hc_eps"], "norm_eps": call["norm_eps"]}
        options["out"] = (h_in, h_post, h_res.unflatten(-1, (call["hc_mult"], -1)), *saved)
        if not saved:
            core_pre.mhc_pre_sinkhorn(*tensors, **options)
        else:
            form: Any = core_pre.mhc_pre_sinkhorn_trace if call["need_backward"] else core_pre.mhc_pre_sinkhorn_mixed
            form(*tensors, pre_mix, **options)

    return Plan(call.names(inputs), call.names(outputs), run)


def pre_sinkhorn_backward(given: Arguments) -> Plan:
    """The kernel runs the iteration again from hcBeforeNorm and invRms. The other saved tensors are only checked."""
    call = _Call(given)
    saved, upstream = ("hc_before_norm", "inv_rms"), ("grad_h_in", "grad_h_post", "grad_h_res", "grad_h_pre")
    inputs = ("x", *rules.PARAMETERS, "pre_mix", *saved, *upstream)
    call.require(*upstream[:3], "x", *rules.PARAMETERS, *rules.SAVED, "grad_x", "grad_phi", "grad_alpha", "grad_bias")
    if call["pre_mix"] is not None and call["grad_h_pre"] is not None:
        call.require("grad_pre_mix")
    outputs = list(rules.plan_pre_sinkhorn_backward(call, settings.chip()))

    def run() -> None:
        *tensors, grad_h_res, grad_h_pre = call.views(inputs)
        x, out = tensors[0], call.views(outputs)
        grad_h_res = grad_h_res.reshape(*x.shape[:-1], x.shape[-2])
        out += () if call["pre_mix"] else (grad_h_res.new_empty(x.shape[:-1]),)
        core_pre_backward.backward_raw(
            (*tensors, grad_h_res, grad_h_pre, None), (rules.FUSED_ITERS, call["hc_eps"], True), out
        )

    return Plan(call.names([*inputs, *rules.SAVED]), call.names(outputs), run)


_POST = ("x", "h_res", "h_out", "h_post")


def post(given: Arguments) -> Plan:
    call = _Call(given)
    call.require("out")
    rules.require_post(call, settings.chip())
    check_format(given, "x", "out")
    rules.plan_post(call, settings.chip())
    if call["x"].empty:
        return NOTHING
    return Plan(
        call.names(_POST),
        ["out"],
        lambda: core_post.mhc_post(*call.views(_POST), out=call["out"].view("out")),
        [("out", "x")],
    )


def post_backward(given: Arguments) -> Plan:
    call, inputs, outputs = _Call(given), (*_POST, "grad_y"), [f"grad_{role}" for role in _POST]
    call.require("grad_y", *outputs)
    rules.require_post(call, settings.chip())
    call.check_not_empty(*inputs)
    check_format(given, *call.names(inputs))
    rules.plan_post_backward(call, settings.chip())
    return Plan(
        call.names(inputs),
        call.names(outputs),
        lambda: core_post.backward_raw(call.views(inputs), (), call.views(outputs)),
    )
