"""The vendor's operators as links of the compiler's chains.

The operators' fake kernels have made the chip's checks by then.
"""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from uncann.ascend import settings
from uncann.ascend.dtypes import dtype_name
from uncann.ascend.operators.quant.mx_options import MX_FORMATS, MXOptions
from uncann.compiler import graph, spellings
from uncann.compiler.graph import Builder, Decline, aten, value
from uncann.compiler.spellings import Norm, Pre, Quantizer
from uncann.mx.formats import BLOCK, FORMATS


def _dynamic_mx_quant(node: Node, given: dict[str, Any]) -> Quantizer:
    x, fmt = given["input"], MX_FORMATS[str(dtype_name(given["dst_type"]))]
    spellings.require_last_axis(x, given["axis"])
    if given["block_size"] != BLOCK or given["scale_alg"] == 2 or given["max_low_bound"]:
        raise Decline("the fused operators have no other block_size, no scale_alg=2 and no max_low_bound")
    blocks = -(-int(value(x).shape[-1]) // BLOCK)  # a model's width is fixed, so this guard costs nothing

    def present(build: Builder, codes: Node, scales: Node) -> Sequence[Node]:
        padded = build(aten.constant_pad_nd.default, scales, [0, 1]) if blocks % 2 else scales
        pairs = build(aten.reshape.default, padded, [*build.sizes(scales)[:-1], (blocks + 1) // 2, 2])
        return codes if FORMATS[fmt].bits == 4 else build(aten.view.dtype, codes, FORMATS[fmt].dtype), pairs

    return Quantizer(x, MXOptions.of(fmt, given["round_mode"], given["scale_alg"]), present)


def _one_dimension(gamma: Node) -> Node:
    if value(gamma).ndim != 1:
        raise Decline("gamma spans several dimensions")
    return gamma


def _rms_norm(node: Node, given: dict[str, Any]) -> Norm:
    return Norm(given["self"], None, _one_dimension(given["gamma"]), given["epsilon"])


def _add_rms_norm(node: Node, given: dict[str, Any]) -> Norm:
    if settings.chip() == settings.ASCEND_910B:
        raise Decline("the Ascend910B's npu_add_rms_norm rounds where the fused operator does not")
    operands = (given["x1"], given["x2"], _one_dimension(given["gamma"]), given["epsilon"])
    return Norm(*operands, lambda build, y, total, rstd: (y, rstd, total))


def _transformers_pre(node: Node, given: dict[str, Any]) -> Pre:
    if given["outFlag"] or given["pre_mix"] is not None:
        raise Decline("pre has outFlag or pre_mix")
    for index in range(3, 8):
        graph.require_unshared("a backward-only output of pre", graph.results(node, index))

    def present(build: Builder, h_in: None, h_post: Node, h_res: Node) -> Sequence[Node | None]:
        flat = build(aten.reshape.default, h_res, [*build.sizes(h_res)[:-2], given["hcMult"] ** 2])
        return h_in, h_post, flat, *[None] * 5

    options = (given["numIters"], given["hcEps"], given["normEps"])
    return Pre(given["x"], (given["phi"], given["alpha"], given["bias"]), options, present)


def _vllms_pre(node: Node, given: dict[str, Any]) -> Pre:
    x, phi, alpha, bias, _, iters, norm_eps, hc_eps = given.values()
    return Pre(x, (phi, alpha, bias), (iters, hc_eps, norm_eps))


def _post(node: Node, given: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(given.values())


def _vllms_post(node: Node, given: dict[str, Any]) -> tuple[Any, ...]:
    h_out, x, h_post, h_res = given.values()
    return x, h_res, h_out, h_post


spellings.QUANTIZERS["npu.npu_dynamic_mx_quant"] = _dynamic_mx_quant
spellings.NORMS.update({"npu.npu_rms_norm": _rms_norm, "npu.npu_add_rms_norm": _add_rms_norm})
spellings.PRES.update(
    {"cann_ops_transformer.mhc_pre_sinkhorn": _transformers_pre, "_C_ascend.npu_hc_pre_v2": _vllms_pre}
)
spellings.POSTS.update(
    {"npu.npu_mhc_post": _post, "cann_ops_transformer.mhc_post": _post, "_C_ascend.npu_hc_post": _vllms_post}
)
spellings.SETTINGS.append(settings.chip)
