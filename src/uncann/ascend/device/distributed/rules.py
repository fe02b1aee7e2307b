"""What HCCL refuses of a call that gloo can make."""

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from uncann.ascend import findings, settings
from uncann.ascend.device.distributed.calls import GroupCall
from uncann.ascend.dtypes import torch_name
from uncann.ascend.findings import Kind, Rule
from uncann.runtime.aliasing import extent

_GROUP = "pytorch: torch_npu/csrc/distributed/ProcessGroupHCCL.cpp"

DTYPE = Rule(
    "hccl.dtype",
    Kind.REFUSED,
    "HCCL has no type for E8M0, packed FP4, the fnuz kinds of FP8 or complex numbers: Unsupported data type.",
    "Send the tensor's bytes, as tensor.view(torch.uint8).",
    "pytorch: torch_npu/csrc/distributed/HCCLUtils.cpp",
)
REDUCED_DTYPE = Rule(
    "hccl.reduced_dtype",
    Kind.REFUSED,
    "HCCL reduces int8 to int64, float16, bfloat16 and float32, and the Ascend950 float64 and uint64 too. all_reduce "
    "and reduce also take bool and uint8.",
    "Cast the tensor to float32 or int64 for the call.",
    _GROUP,
)
OPERATION = Rule(
    "hccl.operation",
    Kind.REFUSED,
    "HCCL has no BAND, BOR or BXOR.",
    "For flags, use MIN in place of BAND and MAX in place of BOR. Otherwise all_gather, and combine the parts.",
    _GROUP,
)
CONTIGUOUS = Rule(
    "hccl.contiguous",
    Kind.REFUSED,
    "Tensors must be contiguous. Those in the list of all_gather or reduce_scatter need only be dense.",
    "Pass tensor.contiguous(), and copy the result back if the call writes it.",
    _GROUP,
)
ANY_SOURCE = Rule(
    "hccl.any_source", Kind.REFUSED, "HCCL cannot receive from any rank.", "Give recv or irecv its src.", _GROUP
)

RULES = (DTYPE, REDUCED_DTYPE, OPERATION, CONTIGUOUS, ANY_SOURCE)

_REDUCED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_REDUCED_ON_950 = {torch.float64, torch.uint64}
_WIDENED = {torch.bool, torch.uint8}
_MOVED = {*_REDUCED, *_REDUCED_ON_950, *_WIDENED, torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2}


def _is_contiguous(tensor: Tensor) -> bool:
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim, torch.contiguous_format)
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=channels_last)


def _misfits(call: GroupCall) -> list[Tensor]:
    """A call's tensors whose strides HCCL refuses.

    The side that is a list, or is coalesced, has a weaker rule or none.
    """
    contiguous, dense = {
        "all_gather": (call.read, call.written),
        "reduce_scatter": (call.written, call.read),
        "reduce_scatter_tensor": (call.read, []),
        "gather": (call.read, []),
        "scatter": (call.written, []),
        "all_reduce": (call.read, []) if len(call.read) == 1 else ([], call.read),
    }.get(call.name, (call.written + call.read, []))
    gapped = [tensor for tensor in dense if extent(tensor) != tensor.nbytes]
    return [tensor for tensor in contiguous if not _is_contiguous(tensor)] + gapped


def _reduces(call: GroupCall, dtype: torch.dtype) -> bool:
    if dtype in _REDUCED_ON_950:
        return settings.chip() == settings.ASCEND_950
    return dtype in _REDUCED or (dtype in _WIDENED and call.name in ("all_reduce", "reduce"))


def check(call: GroupCall) -> None:
    """Report what HCCL would refuse of a call. CPU tensors go through gloo on the chip too."""
    tensors = call.written + call.read
    if not tensors or tensors[0].device.type != "npu":
        return
    if call.name == "recv" and call.peer is None:
        findings.found(ANY_SOURCE, "recv was given no src")
    for tensor in _misfits(call)[:1]:
        got = f"shape {list(tensor.shape)} and strides {tensor.stride()}"
        findings.found(CONTIGUOUS, f"{call.name} got a tensor of {got}")
    if (dtype := tensors[0].dtype) not in _MOVED:
        findings.found(DTYPE, f"{call.name} got a tensor of {torch_name(dtype)}")
    elif call.op is not None and not _reduces(call, dtype):
        findings.found(REDUCED_DTYPE, f"HCCL {call.name}: Unsupported data type {torch_name(dtype)}")
    if call.op is not None and call.op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        findings.found(OPERATION, f"Cannot use ReduceOp.{call.op.name} with HCCL")
