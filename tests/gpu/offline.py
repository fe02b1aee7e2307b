"""Compile the Triton kernels for a GPU that is not there, and report on the machine code.

    python -m tests.gpu.offline 90 benchmark,linear [FOLDER] [--only WORDS] [--candidate N] [--json]

The public functions are called on untouched CPU tensors, and Triton's own launcher specialises each kernel as it would
for real ones. It needs a process of its own for each architecture, without TRITON_INTERPRET. FOLDER gets the assembly,
to read. `counting` says how instructions are counted.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import uncann
from tests.gpu import counting
from tests.mhc import oracle
from tests.mhc.forms import FORMS, TRACE
from tests.support import DTYPES, OPS
from uncann.bench import inputs
from uncann.bench.cases import GPU_CASES
from uncann.bench.compare import leaves
from uncann.bench.mx_checks import MODES
from uncann.runtime import call
from uncann.runtime.gpu.settings import forced


def empty(*shape, dtype=torch.bfloat16, seed=None):
    return torch.empty(shape, dtype=dtype)


def with_gradients(function, *tensors):
    tensors = [t if t is None else t.detach().requires_grad_() for t in tensors]
    if results := [t for t in leaves(function(*tensors)) if t.requires_grad]:
        torch.autograd.backward(results, [torch.empty_like(t) for t in results])


def _workload(case):
    workload = case.workload(torch.bfloat16, torch.device("cpu"))
    return workload.whole_call(workload.ours)


def benchmark():
    """The benchmark's cases, and the gradient of the norm at their shape. Such a selection yields named calls."""
    for case in GPU_CASES:
        if case.tokens > 1:
            yield case.name, _workload(case)
    x = empty(16384, 7168)
    yield "add_rms_norm backward 16384x7168", partial(with_gradients, uncann.add_rms_norm, x, empty(*x.shape), x[0])


def fused():
    uncann.add_rms_norm_mx_quant(empty(16, 512), empty(16, 512), empty(512))


def linear():
    for fmt in ("e2m1", "e4m3"):
        for tokens, rows, width in ((1, 14336, 4096), (1, 4096, 14336), (256, 14336, 4096)):
            weight = uncann.mx_quantize(empty(rows, width), fmt)
            yield f"mx_linear {fmt} {tokens} by {rows}x{width}", partial(uncann.mx_linear, empty(tokens, width), weight)


def rotating():
    x, other = empty(16384, 7168), empty(16384, 7168)
    yield "rotated add_rms_norm_mx_quant e4m3", partial(uncann.add_rms_norm_mx_quant, x, other, x[0], rotate=True)
    yield "rotated swiglu_mx_quant e4m3", partial(uncann.swiglu_mx_quant, x, other, rotate=True)
    yield "rotated mx_quantize e2m1", partial(uncann.mx_quantize, x, "e2m1", rotate=True)
    yield "mx_rotate", partial(uncann.mx_rotate, x)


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
    uncann.mhc_step(*oracle.step_operands((5,), 2, 130), fmt="e2m1")  # no thread holds two neighbours
    for form in [*FORMS, TRACE]:
        if form.name in ("mixed", "unmixed", "step", "sinkhorn", "trace"):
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


def per_element(kernel, assembly, programs, arguments):
    """The launch's instructions for each element, beside the budgets that its bytes give."""
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)]
    largest = max(range(len(tensors)), key=lambda index: tensors[index].nbytes)
    packed = 2 if tensors[largest].itemsize == 1 and any(getattr(a, "bits", 8) == 4 for a in arguments) else 1
    elements = packed * tensors[largest].numel()
    alike = [i for i, t in enumerate(tensors) if (t.shape, t.dtype) == (tensors[largest].shape, tensors[largest].dtype)]
    tiles = [packed * tile for tile in counting.tiles_of_loops(kernel.asm["ttir"], alike)]
    size = sum({id(tensor): tensor.nbytes for tensor in tensors}.values()) / elements
    return counting.count(assembly, tiles, 32 * kernel.metadata.num_warps, programs, elements) | {
        "programs": programs,
        "elements": elements,
        "budget": size * counting.BUDGET,
        "integer_budget": size * counting.INTEGER_BUDGET,
    }


def describe(kernel, source, programs, arguments, folder):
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
        "loads": dict(sorted(Counter(map(counting.bits_moved, loads)).items())),
        # Operations that would change bits unseen by the interpreter: flushing subnormals, approximating, TF32.
        "inexact": sorted(set(re.findall(r"\b[\w.]*\.(?:ftz|approx|full|tf32)\b[\w.]*", kernel.asm["ptx"]))),
        "fused": kernel.asm["ptx"].count("fma.rn.f32"),
        "conversions": sorted(set(re.findall(r"cvt\.rn[\w.]*(?:bf16|e4m3|e5m2)[\w.]*", kernel.asm["ptx"]))),
    } | per_element(kernel, assembly, programs, arguments)


def pretend(architecture):
    """From here on, CPU tensors get Triton's kernels, compiled and not run. Returns the list that gets each launch."""
    target = GPUTarget("cuda", int(architecture), 32)
    absent = SimpleNamespace(get_current_device=int, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    triton.runtime.driver.set_active(absent)
    call.choose_backend = lambda forced, device: "triton"
    inputs.normal = empty
    launches, run = [], triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        launches.append((partial(run, self, *args, grid=grid, warmup=True, **kwargs), self, grid[0], args))

    triton.JITFunction.run = compile_only
    return launches


def report(architecture, selections, folder=None, only=""):
    """Each selection's kernels. One that several calls launch alike is listed under the first."""
    launches, found = pretend(architecture), {}

    def describe_launches(case):
        for compile_kernel, *launch in launches:
            if (kernel := compile_kernel()).hash not in seen:
                seen[kernel.hash] = {"case": case} | describe(kernel, *launch, folder)
        launches.clear()

    for selection in selections.split(","):
        seen = {}
        for case, function in globals()[selection]() or ():
            launches.clear()  # of the calls that made its operands
            if set(only.split()) <= set(case.split()):
                function()
                describe_launches(case)
        describe_launches(selection)
        found[selection] = list(seen.values())
    return found


def table(kernels):
    """In Markdown. Barriers are those of the whole kernel, and then those within each loop over the tiles."""
    lines = [
        "| Case | Kernel | Grid x warps | Instructions | Budget | Integer | Budget | Registers | Spills | Barriers |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for k in kernels:
        figures = [f"{k[name]:.1f}" for name in ("per_element", "budget", "integer_per_element", "integer_budget")]
        barriers = f"{k['barriers']} {k['barriers_in_loops'] or ''}".strip()
        names = [k["case"], k["name"].replace(".gpu", ""), f"{k['programs']} x {k['warps']}"]
        lines.append("| " + " | ".join(map(str, [*names, *figures, k["registers"], k["spills"], barriers])) + " |")
    return "\n".join(lines)


def main(*argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architecture", type=int)
    parser.add_argument("selections")
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--only", default="", metavar="WORDS", help="the named calls that have all of these words")
    parser.add_argument("--candidate", type=int, default=0, metavar="N", help="of each kernel's launch settings")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args(argv or None)
    with forced(lambda settings, _: settings.candidates[given.candidate % len(settings.candidates)]):
        found = report(given.architecture, given.selections, given.folder, given.only)
    print(json.dumps(found, indent=1) if given.json else table(kernel for some in found.values() for kernel in some))


if __name__ == "__main__":
    main()
