"""The instruction set that kernels are compiled for: the host's, unless Numba's settings name another."""

import llvmlite.binding as llvm
from numba.core import codegen, config

TRIPLE: str = llvm.get_process_triple()
CPU: str = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

X86 = TRIPLE.startswith("x86_64")
ARM = TRIPLE.startswith(("aarch64", "arm64"))


def _has(*features: str) -> bool:
    return {f"+{feature}" for feature in features} <= set(FEATURES.split(","))


BYTE_LANES = 64 if _has("avx512bw") else 32 if _has("avx2") else 16
"""How many bytes one integer instruction works on."""

REGISTER_LANES = 16 if _has("avx512f") else 8 if _has("avx") else 4
"""How many float32 values one register holds."""

REGISTERS = 32 if ARM or REGISTER_LANES == 16 else 16

# Without these instructions LLVM would call `__extendhfsf2`, which no loaded library need provide.
CONVERTS_FLOAT16 = _has("f16c") or ARM

MATRIX_UNITS = _has("amx-bf16")
"""Whether the CPU has AMX. No kernel here uses it, but PyTorch's bfloat16 product does."""

BFLOAT16_DOTS = _has("avx512bf16", "avx512vbmi") and not MATRIX_UNITS
"""Whether a dot product of bfloat16 pairs is as fast as a multiply-add, as from Zen 4 on. Intel's was not measured."""

BYTE_PRODUCTS = BYTE_LANES == 4 * REGISTER_LANES > 16
"""Whether a whole register of bytes is multiplied at once."""

INT8_DOTS = BYTE_PRODUCTS and _has("avx512vnni" if REGISTER_LANES == 16 else "avxvnni")
"""Whether that instruction also adds the products to 32-bit sums (VNNI)."""
