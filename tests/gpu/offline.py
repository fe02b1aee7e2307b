"""Compile the Triton kernels for a GPU that is not there, and report on the machine code.

    python -m tests.gpu.offline 90 benchmark,other_paths [FOLDER]

The public functions are called on untouched CPU tensors, and Triton's own launcher specialises each kernel as it would
for real ones. It needs a process of its own for each architecture, without TRITON_INTERPRET. FOLDER gets the assembly,
to read.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import uncann
from tests.mhc.forms import FORMS, TRACE
from tests.support import DTYPES, OPS
from uncann.bench import inputs
from uncann.bench.cases import GPU_CASES
from uncann.bench.compare import leaves
from uncann.bench.mx_checks import MODES
from uncann.runtime import call


def empty(*shape, dtype=torch.bfloat16, seed=None):
    return torch.empty(shape, dtype=dtype)


def with_gradients(function, *tensors):
    tensors = [t if t is None else t.detach().requires_grad_() for t in tensors]
    if results := [t for t in leaves(function(*tensors)) if t.requires_grad]:
        torch.autograd.backward(results, [torch.empty_like(t) for t in results])


def benchmark():
    """The benchmark's cases, and the gradient of the norm at their shape."""
    for case in GPU_CASES:
        if case.tokens > 1:
            workload = case.workload(torch.bfloat16, torch.device("cpu"))
            workload.whole_call(workload.ours)()
    with_gradients(uncann.add_rms_norm, empty(16384, 7168), empty(16384, 7168), empty(7168))


def fused():
    uncann.add_rms_norm_mx_quant(empty(16, 512), empty(16, 512), empty(512))


def linear():
    for fmt, tokens in (("e2m1", 1), ("e4m3", 256)):
        uncann.mx_linear(empty(tokens, 4096), uncann.mx_quantize(empty(14336, 4096), fmt))


def rotating():
    x = empty(16384, 7168)
    uncann.add_rms_norm_mx_quant(x, x, x[0], rotate=True), uncann.swiglu_mx_quant(x, x, rotate=True)
    uncann.mx_quantize(x, "e2m1", rotate=True), uncann.mx_rotate(x)


def other_kernels():
    """Those that the benchmark does not reach."""
    long = empty(16, 20000)
    with_gradients(uncann.rms_norm, long, long[0])
    with_gradients(uncann.sinkhorn, empty(16, 4, 4))


def other_paths():
    """The remaining branches. Sizes of 1 arrive in a kernel as constants."""
    x = empty(1, 1, dtype=torch.float32)
    uncann.mx_quantize(x, "e5m2", axis=0).dequantize(torch.float16)
    uncann.mx_quantize(empty(40, 6), "e1m2", rounding="floor", axis=0).dequantize()
    long = empty(1, 20001, dtype=torch.float16)
    uncann.add_rms_norm_mx_quant(long, long, long[0], long[0])
    uncann.mx_quantize(empty(32, 1, dtype=torch.float32), axis=0, rotate=True)
    with_gradients(uncann.rms_norm, x, x[0])
    for form in [*FORMS, TRACE]:
        if form.name in ("mixed", "unmixed", "sinkhorn", "trace"):
            with_gradients(form.function, *form.operands((1,), 3, 1, torch.float16))


def every_mx_shape():
    for index, mode in enumerate(MODES):
        for axis in (0, 1):
            uncann.mx_quantize(empty(33, 70, dtype=DTYPES[index % 3]), **mode, axis=axis).dequantize(DTYPES[index % 3])
    for index, shape in enumerate([(1, 1), (3, 130), (64, 576), (16, 4096), (16, 16384), (1, 32768)]):
        for op in OPS:
            with_gradients(op, *op.arguments(shape, DTYPES[index % 3]))


def every_mhc_shape():
    for n, (tokens, width) in enumerate(
        [(1, 1), (5, 16), (33, 70), (64, 4096), (1, 130), (2, 64), (9, 33), (2048, 512)], 1
    ):
        for form in [*FORMS, TRACE]:
            with_gradients(form.function, *form.operands((tokens,), n, width, DTYPES[n % 3]))


def describe(kernel, source, folder):
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([tools / "cuobjdump", "-res-usage", file.name], text=True)
        assembly = subprocess.check_output([tools / "nvdisasm", "-c", file.name], text=True)
    name = f"{source.fn.__module__.removeprefix('uncann.')}.{source.fn.__name__}"
    if folder:
        for suffix, text in (("sass", assembly), ("ttgir", kernel.asm["ttgir"])):
            Path(folder, f"{name}.{kernel.hash[:6]}.{suffix}").write_text(text)
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d )?([\w.]+)", assembly)
    loads = [word for word in instructions if word.startswith(("LDG.", "LDGSTS"))]
    return {
        "name": name,
        "id": kernel.hash[:6],
        "warps": kernel.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spills": sum(word.startswith(("STL", "LDL")) for word in instructions),
        "shared": kernel.metadata.shared,
        "instructions": len(instructions),
        "barriers": sum(word.startswith("BAR") for word in instructions),
        "loads": {bits: count for bits in (8, 16, 32, 64, 128) if (count := sum(width(w) == bits for w in loads))},
        # Operations that would change bits unseen by the interpreter: flushing subnormals, approximating, TF32.
        "inexact": sorted(set(re.findall(r"\b[\w.]*\.(?:ftz|approx|full|tf32)\b[\w.]*", kernel.asm["ptx"]))),
        "fused": kernel.asm["ptx"].count("fma.rn.f32"),
        "conversions": sorted(set(re.findall(r"cvt\.rn[\w.]*(?:bf16|e4m3|e5m2)[\w.]*", kernel.asm["ptx"]))),
    }


def width(load):
    found = re.search(r"\.[US]?(8|16|64|128)\b", load)
    return int(found[1]) if found else 32


def main(architecture, selections, folder=None):
    target = GPUTarget("cuda", int(architecture), 32)
    absent = SimpleNamespace(get_current_device=int, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    triton.runtime.driver.set_active(absent)
    call.choose_backend = lambda forced, device: "triton"
    inputs.normal = empty
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel, self

    triton.JITFunction.run = compile_only
    report = {}
    for selection in selections.split(","):
        globals()[selection]()
        report[selection] = [describe(*pair, folder) for pair in compiled.values()]
        compiled.clear()
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
