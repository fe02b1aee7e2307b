"""Tells Dynamo, once it is imported, what it knows only of CUDA: a tensor's `is_cuda`, and `autocast`."""

from typing import Any

import torch

from uncann.ascend.importing import after_import

_VARIABLES = "torch._dynamo.variables"


def answer(attribute: str, kind: str) -> None:
    """In compiled code, make this attribute of a tensor say whether its device is of this kind."""

    def teach(variables: Any) -> None:
        def get(tensor: Any, _: Any) -> Any:
            return tensor.device and variables.ConstantVariable.create(tensor.device.type == kind)

        setattr(variables.TensorVariable, f"method_attr_{attribute}", get)

    after_import(_VARIABLES, teach)


def trace_into(autocast: type) -> None:
    """Let Dynamo trace the npu's `autocast`, whose `__new__` then gives it a `torch.autocast`."""

    def teach(variables: Any) -> None:
        # As it loads, it lists whatever is `torch.cuda.amp.autocast` as CUDA's. `transfer_to_npu` puts ours there.
        variables.torch.supported_ctx_manager_classes.pop(autocast, None)
        # It calls `isinstance` on the result of `__new__`, whose type it does not know in torch 2.11.
        variables.ctx_manager.AutocastModeVariable.python_type = lambda _: torch.autocast

    after_import(_VARIABLES, teach)
