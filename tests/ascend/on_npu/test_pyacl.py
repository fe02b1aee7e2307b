"""pyACL, and aclnn on the npu device's tensors."""

import acl
import numpy as np
import pytest
import torch

import uncann
from tests.ascend.aclnn import calls
from uncann.ascend import aclnn


def test_a_round_trip():
    sent, received = np.arange(4), np.zeros(4, int)
    assert acl.init() == acl.rt.set_device(0) == 0 and acl.get_soc_name() == torch.npu.get_device_name()
    (stream, first), (pointer, second) = acl.rt.create_stream(), acl.rt.malloc(32, 0)
    assert first == second == acl.rt.memcpy(pointer, 32, sent.ctypes.data, 32, 1) == 0
    assert acl.rt.memcpy(received.ctypes.data, 32, pointer, 32, 2) == acl.rt.synchronize_stream(stream) == 0
    assert (received == sent).all() and acl.rt.free(pointer) == acl.rt.destroy_stream(stream) == acl.finalize() == 0
    assert acl.rt.free(pointer) == 107000 and "has been freed" in acl.get_recent_err_msg()
    with pytest.raises(AttributeError, match=r"does not implement acl\.mdl"):
        acl.mdl  # noqa: B018


@pytest.mark.parametrize("by_pointer", [False, True])
def test_npu_tensors(by_pointer):
    host = calls.post()
    given = tensors = {name: t.npu() for name, t in host.items()}
    if by_pointer:
        numbers = {torch.bfloat16: 27, torch.float32: 0}
        given = {
            name: aclnn.aclCreateTensor(t.shape, numbers[t.dtype], t.stride(), 0, 2, t.shape, t.data_ptr())
            for name, t in tensors.items()
        }
    executor, status, message = calls.plan("MhcPost", given)
    assert status == 0, message
    assert aclnn.aclnnMhcPost(None, 0, executor, torch.npu.Stream().npu_stream) == 0
    assert torch.equal(tensors["out"].cpu(), uncann.mhc_post(*(host[name] for name in ("x", "hRes", "hOut", "hPost"))))
