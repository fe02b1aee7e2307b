"""For each shipped kernel: the self-check that covers it, and bugs which that check must catch.

test_check.py holds the table to the package's kernels, and each check to its kernels. mutate.py plants the bugs.
"""

from typing import NamedTuple


class Covered(NamedTuple):
    kernel: str
    check: str
    bugs: dict[str, str]
    """Text that stands once in the kernel's module, and what a bug has in its place."""

    @property
    def backend(self):
        return "triton" if ".gpu." in self.kernel else "cpu"

    @property
    def file(self):
        return self.kernel.rpartition(".")[0].replace(".", "/") + ".py"


_TABLE = {
    "mx_quantize": {
        "mx.cpu.quantize._rows": {"quantize_tile(seek(x, row, column)": "quantize_tile(seek(x, row, 0)"},
        "mx.cpu.quantize._columns": {" | (limits[at] >> 15))": ")"},
        "mx.gpu.quantize._quantize": {
            "band * scales[1] + column, b,": "band // 2 * scales[1] + column, b,",
            "row = band // blocks * length + within": "row = within",
        },
    },
    "dequantize": {
        "mx.cpu.dequantize._rows": {"source)) <= codec.largest_code": "source)) <= codec.largest_code + 1"},
        "mx.cpu.dequantize._rows_by_table": {"seek(scales, row, column >> 5), seek(y": "seek(scales, row, 0), seek(y"},
        "mx.cpu.dequantize._columns": {"seek(scales, scale_row, column)": "seek(scales, 0, column)"},
        "mx.gpu.quantize._dequantize": {"scales[0] + row * scales[1] + block": "scales[0] + 0 * row + block"},
    },
    "rms_norm, add_rms_norm": {
        "mx.cpu.norm.norm_rows": {"* inverse_width + eps": "* inverse_width"},
        "mx.gpu.norm._norm": {
            " + tl.cast(eps, tl.float32)": "",
            "while (chunk >> level) & 1 == 1:": "while (chunk >> level) & 3 == 1:",
        },
    },
    "swiglu_mx_quant": {
        "mx.cpu.swiglu._swiglu": {"seek(up, row, column), y": "seek(up, row, 0), y"},
        "mx.gpu.swiglu._swiglu": {"1.0 + exp(-a)": "1.0 + exp(a)"},
    },
    "rms_norm_backward": {
        "mx.cpu.norm_backward._backward": {"grad_gamma[at] += g * normed": "grad_gamma[at] = g * normed"},
        "mx.gpu.norm_backward._backward": {"tl.fma(upstream, normed, grad_gamma)": "upstream * normed"},
        "mx.gpu.norm_backward._correlate": {"column < width) * rstd, sums)": "column < width), sums)"},
    },
    "mx_linear": {
        "mx.cpu.linear_streamed._streamed": {
            "(first + min(token, tokens - 1)) * shape.x_stride": "min(token, tokens - 1) * shape.x_stride",
            "if start < width:\n": "if start > width:\n",
        },
        "mx.cpu.linear_tiled._pack": {"(first + token) * shape.x_stride": "token * shape.x_stride"},
        "mx.cpu.linear_tiled._tiled": {
            "band.tokens - token)": "band.tokens - token - 8)",
            "seek(totals, 0, TOTALS + tile * CHUNK)": "seek(totals, 0, TOTALS)",
        },
        "mx.gpu.linear._linear": {
            "total += load_flat(bias": "total -= load_flat(bias",
            "total += product(": "total = product(",
            "(0x7F - CODEC.largest_code) << SHIFT": "(0x7E - CODEC.largest_code) << SHIFT",
        },
        "mx.gpu.linear._reorder": {"_like_weights(v, 1, CODEC)": "_like_weights(v, 2, CODEC)"},
    },
    "mx_rotate, rotate=True": {
        "mx.cpu.rotate._rotate": {"builder.fsub(a, b)": "builder.fsub(b, a)", "(1, 2, 4, 8, 16)": "(16, 8, 4, 2, 1)"},
        "mx.gpu.rotate._rotate": {"tl.fma(pairs, sign, partner)": "tl.fma(partner, sign, pairs)"},
    },
    "mx_linear's other routes": {
        "mx.cpu.linear_integers._pack": {
            "-_OFFSET * reduce_sum": "-11 * reduce_sum",
            "0x7FC00000 if scale": "0 if scale",
        },
        "mx.cpu.linear_integers._multiply": {"seek(scales, index, column >> 5)": "seek(scales, index, 0)"},
        "mx.cpu.linear_amx._decode": {" * weight.decoder.gain": ""},
    },
    "decoding": {
        "models.cpu.pointwise._rotate": {"_rounded(y, b * cos[later])": "b * cos[later]"},
        "models.cpu.pointwise._swiglu": {"seek(up, row, column)": "seek(up, row, 0)"},
        "models.cpu.attention._attend": {
            "muladd(state[blocks + block], fading, total)": "state[blocks + block] + total",
            "item * count + first,": "item * old + first,",
        },
    },
    "sinkhorn": {
        "mhc.cpu.sinkhorn._forward": {
            "gather(z, n * n, logits, first, count)\n        s": "gather(z, n * n, logits, 0, count)\n        s"
        },
        "mhc.cpu.sinkhorn._backward": {"z[row + j] * (g[row + j] - dot)": "z[row + j] * g[row + j]"},
        "mhc.gpu.sinkhorn._sinkhorn": {
            "while k < 2 * iters:": "while k < 2 * iters - 2:",
            "while k > 1:": "while k > 3:",
        },
    },
    "mhc_pre_sinkhorn": {
        "mhc.cpu.pre._pre": {"else 2.0 * opening": "else opening", " + s.norm_eps": ""},
        "mhc.cpu.pre_backward._gates_backward": {
            "dz[gate] *= opening * closing": "dz[gate] *= opening",
            "dz[gate] += correlations[gate]": "dz[gate] = correlations[gate]",
        },
        "mhc.cpu.projection_backward.projection_backward": {
            "muladd(v, -own[n],": "muladd(v, own[n],",
            "sums[row] += seek(extra": "sums[row] -= seek(extra",
        },
        "mhc.gpu.projection._split": {
            "tl.fma(even, even, squares)": "even * even",
            "split[piece], logit": "split[0], logit",
        },
        "mhc.gpu.sweep._sweep": {"part * TILES.share\n": "part * TILES.share + 1\n"},
        "mhc.gpu.coefficients._coefficients": {"tl.load(alpha + KIND)": "tl.load(alpha)", "2.0 * sigmoid": "sigmoid"},
        "mhc.gpu.pre_backward._correlate": {"add_products(sums[i], sources": "add_products(sums[0], sources"},
        "mhc.gpu.pre_backward._gates_backward": {"dot * r * r *": "dot * r *"},
        "mhc.gpu.projection_backward._backward": {"grad_phi += product(": "grad_phi = product("},
    },
    "mhc_post": {
        "mhc.cpu.post.post_tokens": {"sources[i] * h_res[i * n + j]": "sources[i] * h_res[j * n + i]"},
        "mhc.cpu.post._backward": {"for index in range(n * n + n):": "for index in range(n * n):"},
        "mhc.gpu.post._post": {"(token * N + i) * N + j": "(token * N + j) * N + i"},
        "mhc.gpu.post._backward": {"sources[index // N], g[index % N]": "sources[index // N], g[index // N % N]"},
    },
    "mhc_step": {"mhc.cpu.step._step": {"find_coefficients(z, mixed,": "find_coefficients(z, x,"}},
    "npu_swiglu": {
        "ascend.operators.activation.cpu.swiglu._forward": {"seek(x, row, width + column)": "seek(x, row, width)"},
        "ascend.operators.activation.cpu.swiglu._backward": {"a * (1.0 - s)) * seek": "a * s) * seek"},
    },
    "npu_geglu": {
        "ascend.operators.activation.cpu.geglu._forward": {"activated * factor[at]": "activated"},
        "ascend.operators.activation.cpu.geglu._backward": {"below + a * density": "below"},
    },
    "npu_rotary_mul": {
        "ascend.operators.rotary.cpu.rotation.apart": {
            "x[0] * cos[0] + x[1] * sin[1]": "x[0] * cos[0] + x[1] * sin[0]"
        },
        "ascend.operators.rotary.cpu.rotation.neighbours": {"y[at] = interleave(a, b)": "y[at] = interleave(b, a)"},
        "ascend.operators.rotary.cpu.rotation.deinterleaved": {"Block(2 * at.start,": "Block(at.start,"},
        "ascend.operators.rotary.cpu.rotation._sum_products": {
            "sin[at] -= g * b": "sin[at] += g * b",
            "(0.0 - b, a)": "(b, a)",
        },
    },
    "npu_cross_entropy_loss": {
        "ascend.operators.loss.cpu.softmax._measure": {
            "if at.size < LANES:": "if at.size < 0:",
            "range(1, LANES)": "range(1, 2)",
        },
        "ascend.operators.loss.cpu.softmax._shift": {"x[at] - peak - log_sum": "x[at] - peak"},
        "ascend.operators.loss.cpu.softmax._backward": {"total - shares[at] * grad": "total + shares[at] * grad"},
    },
    "npu_moe_token_unpermute": {
        "ascend.operators.moe.cpu.experts._sum_rows": {"[at] * weights[term]": "[at]"},
        "ascend.operators.moe.cpu.experts._correlate": {
            "zeros(), seek(grad, token, 0)": "zeros(), seek(grad, start, 0)"
        },
    },
    "npu_moe_gating_top_k": {"ascend.operators.moe.cpu.experts._select": {"not a <= b and": "not a < b and"}},
    "npu_fusion_attention": {
        "ascend.operators.attention.cpu.flash._flash": {
            "min(token + high, CHUNK)": "min(token + high - 1, CHUNK)",
            "at, v) * masks.scale": "at, v)",
            "run = min(run, page - token)": "run = min(run, page - token + (token > 0))",
        }
    },
    "obfuscation_calculate": {
        "obfuscation.service.tiles.gather": {"_SIZE(VECTOR_BYTES - 1)), _SIZE(": "_SIZE(0)), _SIZE("}
    },
}
COVERED = [Covered(kernel, check, bugs) for check, kernels in _TABLE.items() for kernel, bugs in kernels.items()]
