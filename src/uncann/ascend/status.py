"""The vendor's status codes, and the error that carries one."""

import enum


class Status(enum.IntEnum):
    ACLNN_ERR_PARAM_NULLPTR = 161001
    ACLNN_ERR_PARAM_INVALID = 161002
    ACLNN_ERR_INNER_TILING_ERROR = 561002
    ACLNN_ERR_INNER_FIND_KERNEL_ERROR = 561003
    ACLNN_ERR_INNER_NULLPTR = 561103


NULL = Status.ACLNN_ERR_PARAM_NULLPTR
INVALID = Status.ACLNN_ERR_PARAM_INVALID
TILING = Status.ACLNN_ERR_INNER_TILING_ERROR
NO_KERNEL = Status.ACLNN_ERR_INNER_FIND_KERNEL_ERROR


class Refusal(RuntimeError):
    """What the chosen chip would not run. The message names the argument, what was expected and what came."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message

    def __str__(self) -> str:
        return f"{self.message} (error code is {self.status.value}, {self.status.name})"
