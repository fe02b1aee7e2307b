"""The obfuscation calls under the vendor's names."""

import pytest
import torch
import torch_npu
from torch_npu.npu import utils

from tests.obfuscation.stores import MODEL_ID, same_bits, store, swapped  # noqa: F401

OWNERS = [torch_npu, torch_npu.npu, utils, torch.ops.npu]
OPTIONS = {"data_type": torch.bfloat16, "model_obf_seed_id": MODEL_ID}


def test_the_documented_example():
    device = "npu:0"
    x = torch.randn(1024, 3584, dtype=torch.bfloat16, device=device)
    fd = torch_npu.npu.obfuscation_initialize(3584, 0, 1, data_type=torch.bfloat16, thread_num=4, obf_coefficient=1.0)
    param = torch.tensor([3584], device=device)
    y = torch_npu.npu.obfuscation_calculate(fd, x, param, obf_coefficient=1.0)
    assert y.device == x.device and not same_bits(y, x) and same_bits(torch_npu.obfuscation_calculate(fd, y, param), x)
    assert same_bits(torch_npu.npu.obfuscation_finalize(fd), fd)


@pytest.mark.parametrize("owner", OWNERS, ids=lambda owner: owner.__name__)
def test_each_name_takes_an_fd_from_anywhere_and_has_a_gradient(owner):
    fd, x = owner.obfuscation_initialize(64, 1, 2, **OPTIONS), torch.randn(3, 64)
    assert (fd.device.type, fd.dtype, fd.shape) == ("npu", torch.int32, (1,))
    for given, device in ((fd, "npu:1"), (fd.cpu(), "npu:0"), (fd, "cpu")):
        leaf = x.to(device, copy=True).requires_grad_()
        y = owner.obfuscation_calculate(given, leaf, torch.tensor([0]), obf_coefficient=0.6)
        y.backward(y.detach())
        assert y.device == leaf.device and same_bits(y, swapped(x, 1, 2, 0.6)) and same_bits(leaf.grad, x)
    assert same_bits(owner.obfuscation_initialize(0, 0, 3), fd)
    for refused in (lambda: owner.obfuscation_finalize(fd), lambda: owner.obfuscation_initialize(8, 0, 1)):
        with pytest.raises(RuntimeError, match=r"^(fd_to_close|data_type) must .*161002"):
            refused()


@pytest.mark.parametrize("owner", [torch_npu.npu, torch.ops.npu], ids=["functions", "operators"])
@pytest.mark.parametrize(
    "backend", ["aot_eager", *(pytest.param(name, marks=pytest.mark.slow) for name in ("inductor", "uncann"))]
)
def test_compiled(owner, backend):
    def whole_life(x):
        fd = owner.obfuscation_initialize(64, 0, 1, **OPTIONS)
        y = owner.obfuscation_calculate(fd, x * 2, torch.tensor([64], device=x.device))
        owner.obfuscation_finalize(fd)
        return y, fd

    torch.compiler.reset()
    y, fd = torch.compile(whole_life, backend=backend, fullgraph=True)((x := torch.randn(3, 64)).npu())
    assert y.is_npu and fd.is_npu and same_bits(y, swapped(x * 2))
    with pytest.raises(RuntimeError, match="is closed or unknown"):
        owner.obfuscation_finalize(fd)
