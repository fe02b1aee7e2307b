"""Permuting rows through the key service."""

from collections.abc import Iterator

from torch import Tensor

from uncann.ascend.contract import MAX_RANK, C, Operands, Outputs, Sample, VendorOperator, like, vendor
from uncann.ascend.operators.obfuscation.functions import in_torch
from uncann.obfuscation import limits
from uncann.obfuscation.client import checks, connection
from uncann.runtime.transfer import move_bits


@vendor(
    in_torch("obfuscation_calculate", differentiable=True),
    C("ObfuscationCalculateV2(int32_t fd, x, int32_t param, int32_t cmd, float obfCoefficient, y)", lenient=True),
)
class ObfuscationCalculate(VendorOperator):
    """`y` is `x`, permuted along its last dimension by the connection's key. A second call undoes it.

    `x` is float32, float16, bfloat16 or int8. `param` is 0 or the width. In C, `y` may be exactly `x`. In PyTorch,
    `y` has a gradient for `x`.

    ```python
    fd, x = torch_npu.obfuscation_initialize(64, 0, 1, data_type=torch.float32), torch.randn(4, 64).npu()
    y = torch_npu.obfuscation_calculate(fd, x, torch.tensor([64]).npu())
    torch_npu.obfuscation_finalize(fd)
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/ObfuscationCalculateKernelNpuOpApi.cpp",)
    in_place = {"y": ("x",)}

    fd: int
    x: Tensor
    param: int
    cmd: int = 1
    obf_coefficient: float

    def plan(self, given: Operands) -> Outputs:
        given.varies = True  # with which connections are open
        given.check_dtype(checks.DATA_TYPES, "x")
        given.check_dtype((self.x.dtype,), "y")
        given.check_rank((1, MAX_RANK), "x")
        width = connection.find("fd", self.fd).settings.width
        given.check_shape("x", (*self.x.shape[:-1], width))
        given.check_shape("y", self.x.shape)
        given.check_option("param", (0, width))
        given.check_option("cmd", (1,))
        self.share = limits.share(given.name("obf_coefficient"), self.obf_coefficient)
        return {"y": like(self.x)}

    def compute(self, y: Tensor) -> None:
        move_bits(y, connection.find("fd", self.fd).permute(self.x, self.share), False)

    @staticmethod
    def samples() -> Iterator[Sample]:
        """No samples: a call needs an open connection."""
        return iter(())
