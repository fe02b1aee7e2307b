"""Opening and closing a connection to the key service."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, VendorOperator, like, vendor
from uncann.ascend.operators.obfuscation.functions import in_torch
from uncann.obfuscation import limits
from uncann.obfuscation.client import checks, connection

_SETTINGS = ("hidden_size", "tp_rank", "cmd", "model_obf_seed_id", "data_obf_seed_id", "thread_num")


@vendor(
    in_torch("obfuscation_initialize"),
    in_torch("obfuscation_finalize"),
    C(
        "ObfuscationSetupV2(int32_t fdToClose, int32_t dataType, int32_t hiddenSize, int32_t tpRank, "
        "int32_t modelObfSeedId, int32_t dataObfSeedId, int32_t cmd, int32_t threadNum, float obfCoefficient, fd)",
        lenient=True,
    ),
)
class ObfuscationSetup(VendorOperator):
    """A `cmd` of 1 or 2 opens a connection for rows of `hidden_size`, and gives its number in `fd`, an int32 tensor.

    `obfuscation_finalize` closes it, and so does a `cmd` of 3 or 16. In C, it is the launch that opens or closes.

    ```python
    fd = torch_npu.obfuscation_initialize(64, 0, 1, data_type=torch.float32)
    torch_npu.obfuscation_finalize(fd)
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/ObfuscationInitializeKernelNpuOpApi.cpp",)

    fd_to_close: int = 0
    data_type: int = 0
    hidden_size: int = 0
    tp_rank: int = 0
    model_obf_seed_id: int = 0
    data_obf_seed_id: int = 0
    cmd: int = 3
    thread_num: int = 4
    obf_coefficient: float = 1.0

    def plan(self, given: Operands) -> Outputs:
        given.varies = True  # with which connections are open
        given.check_dtype((torch.int32,), "fd")
        if given["fd"].numel() != 1:
            raise given.refusal("fd", "must have one element", f"shape {tuple(given['fd'].shape)}")
        given.check_option("cmd", (1, 2, *checks.RELEASES))
        if self.cmd in checks.RELEASES:
            connection.find(given.name("fd_to_close"), self.fd_to_close)
        else:
            given.check_option("data_type", sorted(checks.DATA_TYPES.values()))
            limits.share(given.name("obf_coefficient"), self.obf_coefficient)
            names = dict(zip(limits.Settings._fields, map(given.name, _SETTINGS), strict=False))
            self.settings = limits.Settings(*(given[role] for role in _SETTINGS)).checked(**names)
        return {"fd": like(given["fd"])}

    def compute(self, fd: Tensor) -> None:
        if self.cmd in checks.RELEASES:
            connection.find(self.given.name("fd_to_close"), self.fd_to_close, remove=True).close()
        fd.fill_(self.fd_to_close if self.cmd in checks.RELEASES else connection.connect(self.settings))

    @staticmethod
    def samples() -> Iterator[Sample]:
        """No samples: a call changes which connections are open, so it cannot be repeated."""
        return iter(())
