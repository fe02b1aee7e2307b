import pytest

from uncann.ascend import aclnn
from uncann.ascend.aclnn import executors, memory, tensors


@pytest.fixture(autouse=True)
def _on_a_device():
    aclnn.aclrtSetDevice(0)
    aclnn.aclGetRecentErrMsg()
    yield
    for address, allocation in list(memory.live.items()):
        (aclnn.aclrtFreeHost if allocation.on_host else aclnn.aclrtFree)(address)
    tensors.tensors.live.clear()
    executors.executors.live.clear()
