"""Makes a definition's sample through one of its forms."""

import contextlib
import inspect
import os
import zlib
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree

from uncann.ascend import aclnn
from uncann.ascend.aclnn.tensors import bits
from uncann.ascend.bindings import kernels
from uncann.ascend.bindings.planning import Plan, call_of
from uncann.ascend.bindings.torch import overload_of
from uncann.ascend.contract import DType, Holding, Packed, Placeholder, Spec
from uncann.ascend.contract.forms import TENSOR, TENSOR_LIST
from uncann.ascend.dtypes import CONSTANTS, GE_NUMBERS, torch_name

GUARD, UNSET = 64, 0xA5


def samples_of(operator):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(zlib.crc32(operator.__name__.encode()))
        return list(operator.samples())


def on_chip(form, sample):
    return mock.patch.dict(os.environ, UNCANN_CHIP=sample.chip or next(iter(form.chips)))


def on_tensors(function, values):
    return _pytree.tree_map_only(Tensor, function, values, is_leaf=lambda value: isinstance(value, DType | Holding))


def arguments_for(form, sample):
    """By role, with dtypes as the form numbers them. None if the form cannot make this call."""
    arguments = sample.arguments | (sample.in_c if form.in_c else {})
    arguments = {role: value for role, value in arguments.items() if value is not ...}
    inputs = [role for role in arguments if role not in form.operator.outputs]
    if any(role not in form.names for role in inputs) or (sample.chip and sample.chip not in form.chips):
        return None
    for role, value in arguments.items():
        if isinstance(value, DType):
            arguments[role] = (GE_NUMBERS if form.in_c else CONSTANTS)[value.name]
        elif isinstance(value, torch.dtype) and form.in_c:
            arguments[role] = GE_NUMBERS[torch_name(value)]
    if form.in_c:
        nullable = {p.name for p in form.parameters if not p.required and p.type.endswith("*")}
        unset = {role: name for role, name in form.names.items() if role not in {*arguments, *form.out_roles}}
        defaults = {
            role: getattr(form.operator, role, None if name in nullable else ...) for role, name in unset.items()
        }
        defaults |= {role: 0 for role in unset if role in form.operator.missing and defaults[role] is ...}
        is_lacking = (value is ... or (value is None and role in form.required) for role, value in defaults.items())
        return None if any(is_lacking) else defaults | arguments
    if form.register:
        return None
    needed = [a.name for a in overload_of(form)._schema.arguments if not a.has_default_value()]
    have = {form.names.get(role) for role in (*arguments, *form.out_roles)}
    return arguments if have.issuperset(needed) else None


def planned(form, arguments):
    """The call of a `Torch` form, and what its plan says of the outputs."""
    named = {form.names[role]: value for role, value in arguments.items() if role in form.names}
    call = call_of(form, os.environ["UNCANN_CHIP"], kernels.binder(form)((), named))
    return call, Plan(call).outputs


def in_torch(form, arguments):
    """The results by role."""
    results = overload_of(form)(**{form.names[role]: value for role, value in arguments.items() if role in form.names})
    returns = form.returns
    return dict(zip(returns, [results] if len(returns) == 1 else results or (), strict=True))


@contextlib.contextmanager
def outputs_start_as(byte):
    """So that a byte that nothing writes shows. It yields the bytes of the outputs that are then allocated."""
    allocated = []

    def allocate(shape, dtype, device):
        size = torch.Size(shape).numel() * dtype.itemsize
        allocated.append(memory := torch.full((size,), byte, dtype=torch.uint8, device=device))
        return torch.empty(shape, dtype=dtype, device=device).set_(memory.untyped_storage(), 0, shape)

    def allocator(shape, dtype, device):
        return lambda: allocate(shape, dtype, device)

    with mock.patch.object(kernels, "allocator", allocator), mock.patch.object(kernels, "prepared", {}):
        yield allocated


def blank(output):
    """What a C program would bring for this output of a plan."""
    if isinstance(output, list):
        return [blank(spec) for spec in output]
    if not isinstance(output, Spec | Packed | Placeholder):
        return None
    tensor = torch.empty(output.shape, dtype=output.dtype)
    tensor.untyped_storage().fill_(UNSET)
    return Holding(tensor, output.holds) if isinstance(output, Packed) else tensor


def in_tiles(tensor):
    """The bytes of FRACTAL_NZ: strips that are 32 bytes across, in turn, with rows padded to a multiple of 16."""
    stored = tensor if tensor.stride(-1) == 1 else tensor.mT
    strips = stored.view(torch.uint8).split(32, -1)
    return torch.stack([F.pad(strip, (0, -strip.shape[-1] % 32, 0, -strip.shape[-2] % 16)) for strip in strips], -3)


class Buffer:
    """A tensor's storage in memory from aclrtMalloc, between two guard bands, and its descriptor."""

    def __init__(self, value, tiled=False):
        self.like, name = value if isinstance(value, Holding) else (value, torch_name(value.dtype))
        like, band = self.like, torch.full((GUARD,), UNSET, dtype=torch.uint8)
        own = in_tiles(like).flatten() if tiled else torch.empty(0, dtype=torch.uint8).set_(like.untyped_storage())
        self.before = torch.cat([band, own, band])
        self.address, _ = aclnn.aclrtMalloc(size := len(self.before), 0)
        assert aclnn.aclrtMemcpy(self.address, size, self.before.data_ptr(), size, 1) == 0
        each = 8 * like.itemsize // bits(name)  # of the vendor's elements in one of PyTorch's
        shape, strides = list(like.shape), [stride * each for stride in like.stride()]
        if each > 1:
            packed = max(dim for dim in range(like.ndim) if like.stride(dim) == 1)
            shape[packed], strides[packed] = shape[packed] * each, 1
        place = (0, 29) if tiled else (like.storage_offset() * each, 2)
        self.handle = aclnn.aclCreateTensor(shape, GE_NUMBERS[name], strides, *place, shape, self.address + GUARD)
        assert self.handle, aclnn.aclGetRecentErrMsg()

    def bytes(self):
        now = torch.empty_like(self.before)
        assert aclnn.aclrtMemcpy(now.data_ptr(), len(now), self.address, len(now), 2) == 0
        assert (now[:GUARD] == UNSET).all() and (now[-GUARD:] == UNSET).all()
        return now

    def unchanged(self):
        return torch.equal(self.bytes(), self.before)

    def read(self):
        like = self.like
        own = self.bytes()[GUARD:-GUARD].clone().untyped_storage()
        return torch.empty(0, dtype=like.dtype).set_(own, like.storage_offset(), like.shape, like.stride())


def in_c(form, arguments):
    """Both phases, through handles. Returns the status, the message, and the buffers by role."""
    aclnn.aclrtSetDevice(0)
    by_name = {name: arguments.get(role) for role, name in reversed(form.names.items()) if role in form.out_roles}
    by_name |= {name: arguments[role] for role, name in form.names.items() if role not in form.out_roles}
    buffers, passed = {}, {}
    for name, kind, _ in form.parameters:
        passed[name] = value = by_name[name]
        tiled = name == form.names.get(form.tiled) and form.tiled not in form.out_roles
        if value is not None and kind == TENSOR:
            buffers[name] = Buffer(value, tiled)
            passed[name] = buffers[name].handle
        elif value is not None and kind == TENSOR_LIST:
            buffers[name] = [Buffer(item, tiled) for item in value]
            passed[name] = aclnn.aclCreateTensorList([buffer.handle for buffer in buffers[name]])
        elif value is not None and kind == "const aclIntArray*":
            passed[name] = aclnn.aclCreateIntArray(value)
        elif value is not None and kind == "const aclBoolArray*":
            passed[name] = aclnn.aclCreateBoolArray(value)
    first = getattr(aclnn, f"{form.name}GetWorkspaceSize")
    size, executor, status = first(*(passed[name] for name in inspect.signature(first).parameters))
    status = status or getattr(aclnn, form.name)(None, size, executor, None)
    found = {role: buffers[name] for role, name in form.names.items() if name in buffers}
    return status, aclnn.aclGetRecentErrMsg(), found
