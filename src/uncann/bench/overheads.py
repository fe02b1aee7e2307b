"""What a layer over other code costs or saves: each is timed beside the call that it wraps or replaces."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from uncann import ops
from uncann.ascend import aclnn
from uncann.ascend.aclnn.enums import FORMATS
from uncann.ascend.bindings.torch import register
from uncann.ascend.dtypes import GE_NUMBERS
from uncann.bench import billion, decoding, generating, inputs, npu_device, serving, vendor
from uncann.bench.compare import assert_close, assert_close_overall, assert_same_bits
from uncann.bench.ratios import Pair, Ratio
from uncann.obfuscation import Obfuscator, obfuscation_calculate


def _vendors_fused_operator() -> Pair:
    register()
    x, residual = (inputs.normal(4096, 7168, dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
    tensors = (x, residual, inputs.norm_weight(7168, torch.bfloat16))
    theirs = partial(torch.ops.npu.npu_add_rms_norm_dynamic_mx_quant, *tensors, dst_type=torch.float8_e4m3fn)
    ours = partial(ops.add_rms_norm_mx_quant, *tensors)
    (codes, total, scales, _), expected = theirs(), ours()
    assert_same_bits([codes, scales.flatten(-2), total], expected[:2])
    del codes, total, scales, expected
    yield theirs, ours


def _two_phases() -> Pair:
    x, residual = (inputs.normal(4096, 7168, dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
    tensors = (x, residual, inputs.norm_weight(7168, torch.bfloat16))
    result = ops.add_rms_norm_mx_quant(*tensors)
    expected = [
        result.y.codes,
        result.residual,
        result.y.scales.view(4096, -1, 2).view(torch.float8_e8m0fnu),
        result.rstd,
    ]
    aclnn.aclrtSetDevice(0)
    addresses, handles = [], []
    for tensor in (*tensors, *expected):
        address, _ = aclnn.aclrtMalloc(tensor.nbytes, 0)
        number = GE_NUMBERS[str(tensor.dtype).removeprefix("torch.")]
        handles.append(aclnn.aclCreateTensor(tensor.shape, number, None, 0, FORMATS["ND"], tensor.shape, address))
        addresses.append(address)
    for tensor, address in zip(tensors, addresses, strict=False):
        ctypes.memmove(address, tensor.data_ptr(), tensor.nbytes)

    def call() -> None:
        options = (None, 1e-6, 0, "rint", GE_NUMBERS["float8_e4m3fn"], True)
        size, executor, _ = aclnn.aclnnAddRmsNormDynamicMxQuantGetWorkspaceSize(*handles[:3], *options, *handles[3:])
        aclnn.aclnnAddRmsNormDynamicMxQuant(None, size, executor, None)

    call()
    for tensor, address in zip(expected, addresses[3:], strict=True):
        ctypes.memmove((found := torch.empty_like(tensor)).data_ptr(), address, tensor.nbytes)
        assert_same_bits(found, tensor)
    yield call, partial(ops.add_rms_norm_mx_quant, *tensors, out=result)
    for handle, address in zip(handles, addresses, strict=True):
        aclnn.aclDestroyTensor(handle), aclnn.aclrtFree(address)


def _copy() -> Pair:
    src = inputs.normal(4096, 7168, dtype=torch.bfloat16)
    assert_same_bits(dst := ops.copy(torch.zeros_like(src), src), src)
    yield partial(ops.copy, dst, src), partial(dst.copy_, src)


def _obfuscation() -> Pair:
    x = inputs.normal(1024, 3584, dtype=torch.bfloat16)
    with Obfuscator(3584) as shuffle:
        permutation = shuffle(torch.arange(3584.0)).long()
        assert_same_bits(y := shuffle(x), x[:, permutation])
        call = partial(obfuscation_calculate, shuffle.fd, x, torch.tensor([3584]))
        yield call, partial(y.copy_, x)


_inexact: Any = partial(torch.compile, backend="uncann", options={"exact": False}, dynamic=False)
_stock: Any = partial(torch.compile, dynamic=False)


def _against_inductor(function: Callable[..., torch.Tensor], shapes: list[tuple[int, ...]], dtype: torch.dtype) -> Pair:
    """A function under our backend and under Inductor. Ours must be within one rounding of float32."""
    torch.compiler.reset()
    tensors = [inputs.normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    ours, theirs = (partial(compile(function), *tensors) for compile in (_inexact, _stock))
    assert_close(ours(), [exact := function(*(tensor.float() for tensor in tensors))])
    assert_close_overall(theirs(), [exact])
    yield ours, theirs


def _around_a_cat(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.relu(torch.cat([a * 2 + 1, b * b], -1) - 0.5) * 1.5


def _rotary(q: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat([-second, first], -1) * sin


def _compiled_chain() -> Pair:
    def chain(*tensors: torch.Tensor) -> Any:
        y, total, rstd = ops.add_rms_norm(*tensors)
        return ops.mx_quantize(y), total, rstd

    x, residual = (inputs.normal(4096, 7168, dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
    tensors = (x, residual, inputs.norm_weight(7168, torch.bfloat16))
    compiled, fused = (
        partial(torch.compile(chain, backend="uncann"), *tensors),
        partial(ops.add_rms_norm_mx_quant, *tensors),
    )
    assert_same_bits(compiled(), fused())
    yield compiled, fused


def _compiled_model() -> Pair:
    torch.compiler.reset()
    ours, theirs = npu_device.forward_pass("cpu", _inexact), npu_device.forward_pass("cpu", _stock)
    assert_close(ours(), [theirs()], 1e-4)
    yield ours, theirs


OVERHEADS = [
    Ratio("npu_add_rms_norm_dynamic_mx_quant 4096x7168", "add_rms_norm_mx_quant", 1.1, _vendors_fused_operator),
    Ratio("aclnnAddRmsNormDynamicMxQuant 4096x7168", "add_rms_norm_mx_quant, out=", 1.1, _two_phases),
    Ratio("copy 4096x7168", "Tensor.copy_", 1.1, _copy),
    Ratio("obfuscation_calculate 1024x3584", "Tensor.copy_", 10, _obfuscation),
    *npu_device.RATIOS,
    *serving.RATIOS,
    *(
        Ratio(
            f"compile concat {name} 1024x2048",
            "Inductor",
            1 / 1.3,
            partial(_against_inductor, _around_a_cat, [(1024, 2048)] * 2, dtype),
        )
        for name, dtype in (("bfloat16", torch.bfloat16), ("float16", torch.float16))
    ),
    Ratio(
        "compile rotary 32x1024x128",
        "Inductor",
        1 / 1.2,
        partial(_against_inductor, _rotary, [(32, 1024, 128), *[(1024, 128)] * 2], torch.bfloat16),
    ),
    Ratio("compile chain 4096x7168", "add_rms_norm_mx_quant", 1.1, _compiled_chain),
    Ratio("compile forward SmolLM2-135M 256", "Inductor", 1.0, _compiled_model, needs="transformers"),
    Ratio(
        "generate MXFP4 SmolLM2-135M",
        "bfloat16 or float32",
        1 / 1.2,
        partial(generating.packed_and_plain, npu_device.SMOLLM2_135M),
        needs="transformers",
    ),
    Ratio(
        "obfuscated decoding SmolLM2-135M",
        "the plain model",
        1.05,
        partial(decoding.obfuscated_and_plain, npu_device.SMOLLM2_135M),
        needs="transformers",
    ),
    *billion.ratios(),
    *vendor.ratios(),
]
