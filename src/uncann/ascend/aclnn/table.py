"""The functions of the C interface that are not operators. `bindings/c.py` adds those."""

from collections.abc import Callable
from functools import partial
from typing import Any

from uncann.ascend.aclnn import contexts, elements, executors, messages, runtime, streams, tensors, values, views
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.aclnn.signatures import entry

BASE_HEADER, RUNTIME_HEADER = "acl/acl_base.h", "acl/acl_rt.h"
META_HEADER, ACLNN_HEADER = "aclnn/acl_meta.h", "aclnn/aclnn_base.h"

_Rows = dict[str, Callable[..., object]]

IN_C: _Rows = {
    "aclFloat16 aclFloatToFloat16(float value)": elements.to_float16,
    "float aclFloat16ToFloat(aclFloat16 value)": elements.from_float16,
}
"""The functions that the C library computes itself."""

_BASE: _Rows = {
    **IN_C,
    "size_t aclDataTypeSize(aclDataType dataType)": elements.type_size,
    "const char* aclrtGetSocName()": runtime.soc_name,
}

_COPY = "void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind"
_FILL = "void* devPtr, size_t maxCount, int32_t value, size_t count"

_RUNTIME: _Rows = {
    "aclError aclInit(const char* configPath)": runtime.init,
    "aclError aclFinalize()": runtime.finalize,
    "const char* aclGetRecentErrMsg()": messages.take,
    "aclError aclrtGetRunMode(aclrtRunMode* runMode)": runtime.run_mode,
    # Devices and contexts
    "aclError aclrtGetDeviceCount(uint32_t* count)": contexts.device_count,
    "aclError aclrtSetDevice(int32_t deviceId)": contexts.set_device,
    "aclError aclrtGetDevice(int32_t* deviceId)": contexts.current_device,
    "aclError aclrtResetDevice(int32_t deviceId)": contexts.reset_device,
    "aclError aclrtResetDeviceForce(int32_t deviceId)": partial(contexts.reset_device, force=True),
    "aclError aclrtSynchronizeDevice()": streams.synchronize_device,
    "aclError aclrtSynchronizeDeviceWithTimeout(int32_t timeout)": streams.synchronize_device,
    "aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId)": contexts.create,
    "aclError aclrtDestroyContext(aclrtContext context)": contexts.destroy,
    "aclError aclrtSetCurrentContext(aclrtContext context)": contexts.set_current,
    "aclError aclrtGetCurrentContext(aclrtContext* context)": contexts.current,
    # Streams
    "aclError aclrtCreateStream(aclrtStream* stream)": streams.create,
    "aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t priority, uint32_t flag)": streams.create,
    "aclError aclrtDestroyStream(aclrtStream stream)": streams.destroy,
    "aclError aclrtDestroyStreamForce(aclrtStream stream)": streams.destroy,
    "aclError aclrtSynchronizeStream(aclrtStream stream)": streams.synchronize,
    "aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout)": streams.synchronize,
    "aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status)": streams.query,
    "aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event)": streams.wait_event,
    "aclError aclrtStreamWaitEventWithTimeout(aclrtStream stream, aclrtEvent event, int32_t timeout)": (
        streams.wait_event
    ),
    # Events
    "aclError aclrtCreateEvent(aclrtEvent* event)": streams.create_event,
    "aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t flag)": streams.create_event,
    "aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag)": partial(
        streams.create_event, extended=True
    ),
    "aclError aclrtDestroyEvent(aclrtEvent event)": streams.destroy_event,
    "aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream)": streams.record_event,
    "aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream)": streams.reset_event,
    "aclError aclrtSynchronizeEvent(aclrtEvent event)": streams.synchronize_event,
    "aclError aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t timeout)": streams.synchronize_event,
    "aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status)": streams.recorded_status,
    "aclError aclrtQueryEventWaitStatus(aclrtEvent event, aclrtEventWaitStatus* status)": streams.wait_status,
    "aclError aclrtEventElapsedTime(float* ms, aclrtEvent startEvent, aclrtEvent endEvent)": streams.elapsed_time,
    # Memory
    "aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy policy)": runtime.malloc,
    "aclError aclrtMallocAlign32(void** devPtr, size_t size, aclrtMemMallocPolicy policy)": runtime.malloc,
    "aclError aclrtFree(void* devPtr)": runtime.free,
    "aclError aclrtMallocHost(void** hostPtr, size_t size)": runtime.malloc_host,
    "aclError aclrtFreeHost(void* hostPtr)": runtime.free_host,
    "aclError aclrtGetMemInfo(aclrtMemAttr attr, size_t* free, size_t* total)": runtime.memory_info,
    f"aclError aclrtMemcpy({_COPY})": runtime.memcpy,
    f"aclError aclrtMemcpyAsync({_COPY}, aclrtStream stream)": runtime.memcpy,
    f"aclError aclrtMemset({_FILL})": runtime.memset,
    f"aclError aclrtMemsetAsync({_FILL}, aclrtStream stream)": runtime.memset,
}

_VIEW = (
    "const int64_t viewDims[viewDimsNum], uint64_t viewDimsNum, aclDataType dataType, "
    "const int64_t stride[viewDimsNum], int64_t offset, aclFormat format, const int64_t storageDims[storageDimsNum], "
    "uint64_t storageDimsNum"
)


def _destroyer(destroy: Callable[[int], object]) -> Callable[[int], object]:
    """Make a destructor that, like `free`, takes a null pointer."""
    return lambda handle: values.is_null(handle) or destroy(handle)


def _remover(name: str, handles: Handles[Any]) -> Callable[[int], object]:
    return _destroyer(partial(handles.get, name, remove=True))


def _size(name: str, handles: Handles[Any], handle: int) -> int:
    return len(handles.get(name, handle))


_META: _Rows = {
    f"aclTensor* aclCreateTensor({_VIEW}, void* tensorData)": tensors.create_tensor,
    f"aclnnStatus aclInitTensor(aclTensor* tensor, {_VIEW}, void* tensorDataAddr)": views.describe_anew,
    "aclnnStatus aclDestroyTensor(const aclTensor* tensor)": _remover("tensor", tensors.tensors),
    "aclnnStatus aclGetViewShape(const aclTensor* tensor, int64_t** viewDims, uint64_t* viewDimsNum)": views.shape,
    "aclnnStatus aclGetViewStrides(const aclTensor* tensor, int64_t** stridesValue, uint64_t* stridesNum)": (
        views.strides
    ),
    "aclnnStatus aclGetViewOffset(const aclTensor* tensor, int64_t* offset)": views.offset,
    "aclnnStatus aclGetFormat(const aclTensor* tensor, aclFormat* format)": views.format_of,
    "aclnnStatus aclGetDataType(const aclTensor* tensor, aclDataType* dataType)": views.data_type,
    "aclnnStatus aclGetRawTensorAddr(const aclTensor* tensor, void** addr)": views.address,
    "aclnnStatus aclSetRawTensorAddr(aclTensor* tensor, void* addr)": views.set_address,
    "aclScalar* aclCreateScalar(void* value, aclDataType dataType)": values.create_scalar,
    "aclnnStatus aclDestroyScalar(const aclScalar* scalar)": _remover("scalar", values.scalars),
    "aclTensorList* aclCreateTensorList(const aclTensor* const value[size], uint64_t size)": tensors.create_tensor_list,
    "aclnnStatus aclDestroyTensorList(const aclTensorList* array)": _destroyer(tensors.destroy_tensor_list),
    "aclnnStatus aclGetTensorListSize(const aclTensorList* tensorList, uint64_t* size)": partial(
        _size, "tensorList", tensors.tensor_lists
    ),
    "aclScalarList* aclCreateScalarList(const aclScalar* const value[size], uint64_t size)": values.create_scalar_list,
    "aclnnStatus aclDestroyScalarList(const aclScalarList* array)": _destroyer(values.destroy_scalar_list),
    "aclnnStatus aclGetScalarListSize(const aclScalarList* scalarList, uint64_t* size)": partial(
        _size, "scalarList", values.scalar_lists
    ),
    "aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor)": executors.set_repeatable,
    "aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor)": executors.destroy,
}
for _kind, _element in (("IntArray", "int64_t"), ("FloatArray", "float"), ("BoolArray", "bool")):
    _arrays = values.ARRAYS[f"const acl{_kind}*"]
    _META |= {
        f"acl{_kind}* aclCreate{_kind}(const {_element} value[size], uint64_t size)": partial(
            values.create_array, _arrays
        ),
        f"aclnnStatus aclDestroy{_kind}(const acl{_kind}* array)": _remover("array", _arrays),
        f"aclnnStatus aclGet{_kind}Size(const acl{_kind}* array, uint64_t* size)": partial(_size, "array", _arrays),
    }
for _kind, _among in (("", "slots"), ("Input", "inputs"), ("Output", "outputs")):
    _META |= {
        f"aclnnStatus aclSet{_kind}TensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr)": (
            partial(executors.set_tensor_address, _among)
        ),
        f"aclnnStatus aclSetDynamic{_kind}TensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex, "
        "aclTensorList* tensors, void* addr)": partial(executors.set_list_address, _among),
    }

_ACLNN: _Rows = {
    "aclnnStatus aclnnInit(const char* configPath)": runtime.check_config,
    "aclnnStatus aclnnFinalize()": lambda: None,  # it unloads the vendor's kernels
}

_BY_HEADER = {BASE_HEADER: _BASE, RUNTIME_HEADER: _RUNTIME, META_HEADER: _META, ACLNN_HEADER: _ACLNN}
ENTRIES = [entry([header], *row) for header, rows in _BY_HEADER.items() for row in rows.items()]
