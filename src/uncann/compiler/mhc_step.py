"""mHC's post, pre and RMSNorm, with or without MX quantise. Exact."""

from typing import Any

import torch
from torch.fx import Node

from uncann.compiler import graph
from uncann.compiler.graph import Builder, Decline, FusionRule, value
from uncann.compiler.spellings import NORMS, POSTS, PRES, Norm, is_listed, read


def _read_norm(node: Node) -> tuple[Norm, tuple[str, ...]]:
    """The norm, and the options of the quantiser that has been fused with it, if one has."""
    if is_listed(NORMS, node):
        return read(NORMS, node), ()
    x, gamma, beta, eps, *options, rotate = graph.arguments(node).values()
    if beta is not None:
        raise Decline("the norm has a beta")
    if rotate:
        raise Decline("the quantiser rotates")
    return Norm(x, None, gamma, eps), tuple(options)


def _apply(node: Node) -> bool:
    if not (is_listed(NORMS, node) or graph.operator_name(node) == "uncann.rms_norm_mx_quant"):
        return False
    source, index = graph.producer(node.args[0])
    if source is None or index != 0 or not is_listed(PRES, source) or not is_listed(POSTS, source.args[0]):
        return False
    (norm, quantizer), pre = _read_norm(node), read(PRES, source)
    mixing, vanishing = read(POSTS, pre.x), graph.results(source, 0)
    if norm.residual is not None:
        raise Decline("the norm adds a residual")
    if value(pre.x).device.type not in ("cpu", "npu"):
        raise Decline("on this device the step runs the same kernels as the separate calls")
    graph.require_unshared("h_in", vanishing, node)
    graph.require_unshared("the norm's rstd", graph.results(node, 2 if quantizer else 1))
    graph.require_independent([*pre.parameters, norm.gamma], [pre.x, source])

    ops: Any = torch.ops.uncann
    build, step = Builder(node), ops.mhc_step_mx_quant if quantizer else ops.mhc_step
    options = (*pre.options, norm.eps, *quantizer)
    streams, *y, h_post, h_res = build.several(step.default, *mixing, *pre.parameters, norm.gamma, *options)
    new: Any = {node: norm.present(build, *y, None), source: pre.present(build, None, h_post, h_res), pre.x: streams}
    build.replace(new, vanishing)
    return True


RULE = FusionRule("mHC step", _apply)
