"""Compiles the CPU kernels for an instruction set that this machine need not have. Nothing is run.

    python -m tests.runtime.cpu.cross neon FOLDER [CASE...]

FOLDER gets the assembly of each variant. Without a CASE all are compiled, and a kernel that none reaches is an error.
It needs a process of its own for each instruction set.
"""

import importlib
import os
import sys
from pathlib import Path

import llvmlite.binding as llvm
import torch

import uncann

_AVX2 = "+avx,+avx2,+f16c,+fma"
TARGETS = {
    "avx2": ("x86_64-unknown-linux-gnu", "haswell", _AVX2),
    "avx512": ("x86_64-unknown-linux-gnu", "skylake-avx512", f"{_AVX2},+avx512f,+avx512bw"),
    "zen4": ("x86_64-unknown-linux-gnu", "znver4", f"{_AVX2},+avx512f,+avx512bw,+avx512vbmi,+avx512vnni,+avx512bf16"),
    "neon": ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}


def _floats(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def _backward(outputs):
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])


def _packed(fmt):
    codes = torch.zeros(64, 32, dtype=torch.uint8) if fmt == "e2m1" else torch.zeros(64, 64).to(torch.float8_e4m3fn)
    return uncann.MXTensor(codes, torch.zeros(64, 2, dtype=torch.uint8), fmt)


def dequantize():
    _packed("e2m1").dequantize(torch.bfloat16)


def linear():
    for fmt in ("e4m3", "e2m1"):
        for tokens in (1, 256):
            for dtype in (torch.float32, torch.bfloat16):
                uncann.mx_linear(torch.ones(tokens, 64, dtype=dtype), _packed(fmt))


def other_products():
    from uncann.mx.cpu import linear

    fp4, y = _packed("e2m1"), torch.ones(64, 64, dtype=torch.bfloat16)
    linear.of_integers(fp4.codes, fp4.scales, fp4.codes, fp4.scales, None, y, "e2m1", "e2m1")
    linear.of_floats(y, fp4.codes, fp4.scales, None, y, "e2m1", route="amx", pairs=False)


def decoding():
    from uncann.models.cpu import attention, dense, pointwise

    x = torch.ones(1, 4, 64, dtype=torch.bfloat16)
    pointwise.rotate(x, x[:, 0], x[:, 0]), pointwise.swiglu(x, x), dense.linear(x, x[0], None)
    attention.Attention(x, x, x, 1.0, x)


def quantize():
    x = torch.ones(64, 64, dtype=torch.bfloat16)
    for axis in (1, 0):
        uncann.mx_quantize(x, axis=axis).dequantize(x.dtype)
    for dtype in (torch.float16, torch.float32):
        uncann.mx_quantize(x.to(dtype)).dequantize(dtype)
    uncann.swiglu_mx_quant(x, x)


def rotate():
    for dtype in (torch.bfloat16, torch.float32):
        uncann.mx_rotate(torch.ones(4, 64, dtype=dtype))


def norm():
    for dtype in (torch.bfloat16, torch.float16):
        x = torch.ones(4, 64, dtype=dtype)
        uncann.add_rms_norm_mx_quant(x, x, x[0])
    _backward(uncann.add_rms_norm(_floats(4, 64), _floats(4, 64), _floats(64))[:2])


def mhc():
    x, gates = _floats(64, 4, 64), [_floats(*shape, dtype=torch.float32) for shape in ((24, 256), (3,), (24,))]
    h_in, h_post, h_res = uncann.mhc_pre_sinkhorn(x, *gates)
    _backward([uncann.mhc_post(x, h_res, h_in, h_post)])
    _backward([uncann.sinkhorn(_floats(64, 4, 4, dtype=torch.float32))])
    with torch.no_grad():
        uncann.mhc_step(x, h_res, h_in, h_post, *gates, _floats(64), fmt="e4m3")


def layers():
    from uncann.ascend.operators.activation.cpu import geglu, swiglu
    from uncann.ascend.operators.loss.cpu import softmax
    from uncann.ascend.operators.moe.cpu import experts
    from uncann.ascend.operators.rotary.cpu import rotation

    x, column, rows = torch.ones(4, 64, dtype=torch.bfloat16), torch.ones(4, 1), torch.zeros(4, 1, dtype=torch.int64)
    half, whole = x.new_empty(4, 32), x.new_empty(4, 64)
    swiglu.swiglu(x, 1, half)
    swiglu.swiglu_backward(half, x, 1, whole)
    geglu.geglu(x, 1, "tanh", True, half, half)
    geglu.geglu_backward(half, x, half, 1, "tanh", True, whole)
    softmax.log_softmax(x, rows, torch.ones(64), whole)
    softmax.softmax_less_shares(x, column, column, torch.ones(64), whole)
    for span, form in ((32, "plain"), (1, "plain"), (32, "deinterleaved")):
        rotation.rotate(x, x, x, span, form, whole)
    rotation.table_gradients(x, x, x.shape, 32)
    experts.spread(x, rows, column, whole)
    experts.correlate(x, x, rows)
    experts.top_k(column, 1)


def attention():
    from uncann.ascend.operators.attention.cpu.flash import _prepared

    _prepared((torch.bfloat16,) * 12, 1, 128, (1.0, 1.0), 1)


CASES = {
    case.__name__: case
    for case in (dequantize, linear, other_products, decoding, quantize, rotate, norm, mhc, layers, attention)
}


def main(target, folder, *cases):
    triple, os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"] = TARGETS[target]
    llvm.get_process_triple = lambda: triple  # Numba asks too, so its own passes are the target's
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()

    from uncann.runtime.cpu import entry, job
    from uncann.runtime.cpu.kernel import Kernel

    variants, kernels, make, machine = {}, set(), Kernel.__init__, entry._machine()
    machine.set_asm_verbosity(True)  # comments then say which loop each block is in
    entry.assembly = machine.emit_assembly

    def register(kernel, body):
        make(kernel, body)
        kernels.add(kernel._name)

    def write(kernel, items, *arguments, **costs):
        known = variants.setdefault(kernel._name, [])
        if (variant := job.describe(arguments, kernel._takes_weights)[0]) not in known:
            known.append(variant)
            name = kernel._name.removeprefix("uncann.").replace(".cpu.", ".")
            Path(folder, f"{name}-{len(known)}.s").write_text(kernel.assembly(*arguments))
        return lambda *tensors: None

    Kernel.__init__, Kernel.prepare = register, write
    Path(folder).mkdir(parents=True, exist_ok=True)
    for case in cases or CASES:
        CASES[case]()
    if not cases:
        for path in (root := Path(uncann.__file__).parent).glob("*/**/cpu/[!_]*.py"):
            importlib.import_module(".".join(["uncann", *path.relative_to(root).with_suffix("").parts]))
        assert kernels == set(variants), f"no case reaches {sorted(kernels - set(variants))}"


if __name__ == "__main__":
    main(*sys.argv[1:])
