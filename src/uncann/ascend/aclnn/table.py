"""Every function of the C interface. The Python functions, pyACL, the headers and the C library all come from here.

A further operator is a row of `_OPERATORS`, and an adapter that turns its arguments into a `Plan`.
"""

from collections.abc import Callable
from functools import partial

from uncann.ascend.aclnn import executors, messages, mhc, mx, obfuscation, runtime, tensors
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.aclnn.signatures import TENSOR, Entry, entry, parameters_of, snake_case

RUNTIME_HEADER, META_HEADER = "acl/acl.h", "aclnn/acl_meta.h"


def _destroyer(name: str, handles: Handles) -> Callable[[int], object]:
    return lambda handle: handles.get(name, handle, remove=True)


_RUNTIME: dict[str, Callable[..., object]] = {
    "aclError aclInit(const char* configPath)": runtime.init,
    "aclError aclFinalize()": runtime.finalize,
    "const char* aclGetRecentErrMsg()": messages.take,
    "const char* aclrtGetSocName()": runtime.soc_name,
    "aclError aclrtSetDevice(int32_t deviceId)": runtime.set_device,
    "aclError aclrtResetDevice(int32_t deviceId)": runtime.reset_device,
    "aclError aclrtSynchronizeDevice()": runtime.require_device,
    "aclError aclrtCreateStream(aclrtStream* stream)": runtime.create_stream,
    "aclError aclrtDestroyStream(aclrtStream stream)": runtime.destroy_stream,
    "aclError aclrtSynchronizeStream(aclrtStream stream)": runtime.check_stream,
    "aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy policy)": runtime.malloc,
    "aclError aclrtFree(void* devPtr)": runtime.free,
    "aclError aclrtMallocHost(void** hostPtr, size_t size)": runtime.malloc_host,
    "aclError aclrtFreeHost(void* hostPtr)": runtime.free_host,
    "aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind)": (
        runtime.memcpy
    ),
    "aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count)": runtime.memset,
}

_META: dict[str, Callable[..., object]] = {
    "aclTensor* aclCreateTensor(const int64_t viewDims[viewDimsNum], uint64_t viewDimsNum, aclDataType dataType, "
    "const int64_t stride[viewDimsNum], int64_t offset, aclFormat format, const int64_t storageDims[storageDimsNum], "
    "uint64_t storageDimsNum, void* tensorData)": tensors.create_tensor,
    "aclScalar* aclCreateScalar(void* value, aclDataType dataType)": tensors.create_scalar,
    "aclIntArray* aclCreateIntArray(const int64_t value[size], uint64_t size)": tensors.create_int_array,
    "aclTensorList* aclCreateTensorList(const aclTensor* const value[size], uint64_t size)": tensors.create_tensor_list,
    "aclnnStatus aclDestroyTensor(const aclTensor* tensor)": _destroyer("tensor", tensors.tensors),
    "aclnnStatus aclDestroyScalar(const aclScalar* scalar)": _destroyer("scalar", tensors.scalars),
    "aclnnStatus aclDestroyIntArray(const aclIntArray* array)": _destroyer("array", tensors.int_arrays),
    "aclnnStatus aclDestroyTensorList(const aclTensorList* array)": tensors.destroy_tensor_list,
    "aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor)": executors.set_repeatable,
    "aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor)": executors.destroy,
    "aclnnStatus aclSetTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr)": (
        executors.set_tensor_address
    ),
}

_PRE = "int64_t hcMult, int64_t numIters, double hcEps, double normEps, bool needBackward"
_SAVED = "hPre, hcBeforeNorm, invRms, sumOut, normOut"
_UPSTREAM = f"gradHin, gradHPost, gradHRes, x, phi, alpha, bias, {_SAVED}"
_GRADIENTS = "gradX, gradPhi, gradAlpha, gradBias"

# A parameter without a type is a tensor.
_OPERATORS = {
    "AddRmsNormDynamicMxQuant": (
        "x1, x2, gamma, beta, double epsilon, int64_t scaleAlg, const char* roundMode, int64_t dstType, "
        "bool outputRstd, yOut, xOut, mxscaleOut, rstdOut",
        mx.add_rms_norm_dynamic_mx_quant,
    ),
    "MhcPreSinkhorn": (f"x, phi, alpha, bias, {_PRE}, hin, hPost, hRes, {_SAVED}", mhc.pre_sinkhorn),
    "MhcPreSinkhornV2": (
        f"x, phi, alpha, bias, premix, {_PRE}, bool enableHf32, hin, hPost, hRes, {_SAVED}",
        mhc.pre_sinkhorn,
    ),
    "MhcPreSinkhornBackward": (f"{_UPSTREAM}, double hcEps, {_GRADIENTS}", mhc.pre_sinkhorn_backward),
    "MhcPreSinkhornBackwardV2": (
        f"{_UPSTREAM}, preMix, gradPre, double hcEps, bool enableHf32, {_GRADIENTS}, gradPreMix",
        mhc.pre_sinkhorn_backward,
    ),
    "MhcPost": ("x, hRes, hOut, hPost, out", mhc.post),
    "MhcPostBackward": ("gradOutput, x, hRes, hOut, hPost, gradX, gradHRes, gradHOut, gradHPost", mhc.post_backward),
    "ObfuscationSetupV2": (
        "int32_t fdToClose, int32_t dataType, int32_t hiddenSize, int32_t tpRank, int32_t modelObfSeedId, "
        "int32_t dataObfSeedId, int32_t cmd, int32_t threadNum, float obfCoefficient, fd",
        obfuscation.setup,
    ),
    "ObfuscationCalculateV2": (
        "int32_t fd, x, int32_t param, int32_t cmd, float obfCoefficient, y",
        obfuscation.calculate,
    ),
}


def _phases(stem: str, text: str, adapter: Callable[[executors.Arguments], executors.Plan]) -> list[Entry]:
    name, header = f"aclnn{stem}", f"aclnnop/aclnn_{snake_case(stem)}.h"
    text = ", ".join(part if " " in part else f"{TENSOR} {part}" for part in text.split(", "))
    names, slots = ([p.name for p in parameters_of(text) if kind in (None, p.type)] for kind in (None, TENSOR))
    first = f"aclnnStatus {name}GetWorkspaceSize({text}, uint64_t* workspaceSize, aclOpExecutor** executor)"
    second = f"aclnnStatus {name}(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream)"
    return [
        entry(header, first, partial(executors.prepare, name, adapter, names, slots)),
        entry(header, second, partial(executors.launch, name)),
    ]


ENTRIES = [
    *(entry(RUNTIME_HEADER, *row) for row in _RUNTIME.items()),
    *(entry(META_HEADER, *row) for row in _META.items()),
    *(phase for stem, row in _OPERATORS.items() for phase in _phases(stem, *row)),
]
