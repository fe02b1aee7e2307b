"""The two phases of every operator. The first checks and plans, and reads no data. The second computes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from uncann.ascend.aclnn import runtime
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.aclnn.tensors import Descriptor, tensors
from uncann.ascend.status import INVALID, Refusal, Status
from uncann.runtime.aliasing import same_elements, share_memory

Arguments: TypeAlias = dict[str, Any]
"""By their names in C. A tensor is a `Descriptor`, or None for a null pointer."""


class Plan(NamedTuple):
    """What an adapter makes of arguments that pass its checks."""

    read: Collection[str]
    written: Collection[str]
    run: Callable[[], object]
    in_place: Collection[tuple[str, str]] = ()
    """Pairs of an output and an input that it may be exactly."""


NOTHING = Plan((), (), lambda: None)


@dataclass
class _Executor:
    operator: str
    slots: list[Descriptor | None]
    plan: Plan
    used: dict[str, Descriptor]
    repeatable: bool = False


executors: Handles[_Executor] = Handles("an executor", "launched or destroyed")


def _descriptor(name: str, value: Any) -> Descriptor | None:
    if isinstance(value, torch.Tensor):
        return Descriptor.of(name, value)
    return None if value is None or (isinstance(value, int) and not value) else tensors.get(name, value)


def check_format(given: Arguments, *names: str) -> None:
    for name in names:
        if given.get(name) is not None and given[name].private_format:
            raise Refusal(INVALID, f"{name} must have a plain format, such as ACL_FORMAT_ND, got ACL_FORMAT_FRACTAL_NZ")


def prepare(
    operator: str, adapter: Callable[[Arguments], Plan], names: Sequence[str], slots: Collection[str], *values: Any
) -> tuple[int, int]:
    """The size of the workspace, and an executor. `slots` names the tensors."""
    given: Arguments = {
        name: _descriptor(name, value) if name in slots else value for name, value in zip(names, values, strict=True)
    }
    plan = adapter(given)
    used = [name for name in (*plan.read, *plan.written) if given.get(name) is not None]
    check_format(given, *used)
    for name in used:
        given[name].check_memory(name, written=name in plan.written)
    occupied = {name: given[name] for name in used if not given[name].empty}
    return 0, executors.add(_Executor(operator, [given[name] for name in slots], plan, occupied))


def _check_buffers(plan: Plan, used: dict[str, Descriptor]) -> None:
    """Before anything is written. A kernel does not see them all: some are only checked, and some filled by a copy."""
    spans = {name: tensor.span(name) for name, tensor in used.items()}
    for output in filter(spans.__contains__, plan.written):
        start, end = spans.pop(output)
        for other, (other_start, other_end) in spans.items():
            if start < other_end and other_start < end:
                pair = used[output].footprint(output), used[other].footprint(other)
                if not ((output, other) in plan.in_place and same_elements(*pair)) and share_memory(*pair):
                    raise Refusal(INVALID, f"{output} must not overlap {other}, but they share memory")


def launch(operator: str, workspace: int, size: int, handle: int, stream: int) -> None:
    """No workspace is used. A mistake in the handles leaves the executor as it was; any other uses it up."""
    executor = executors.get("executor", handle)
    if executor.operator != operator:
        raise Refusal(INVALID, f"executor must come from {operator}GetWorkspaceSize, got one of {executor.operator}")
    runtime.check_stream(stream)
    if not executor.repeatable:
        executors.get("executor", handle, remove=True)  # of two threads, one wins
    _check_buffers(executor.plan, executor.used)
    with torch.no_grad():
        executor.plan.run()


def set_repeatable(handle: int) -> None:
    executors.get("executor", handle, null=Status.ACLNN_ERR_INNER_NULLPTR).repeatable = True


def destroy(handle: int) -> None:
    executors.get("executor", handle, remove=True, null=Status.ACLNN_ERR_INNER_NULLPTR)


def set_tensor_address(handle: int, index: int, tensor: int, address: int) -> None:
    """The index runs over the inputs and then the outputs, and may count the null ones or not."""
    slots = executors.get("executor", handle, null=Status.ACLNN_ERR_INNER_NULLPTR).slots
    wanted = tensors.get("tensor", tensor, null=Status.ACLNN_ERR_INNER_NULLPTR)
    countings = (slots, [slot for slot in slots if slot is not None])
    if not any(0 <= index < len(counted) and counted[index] is wanted for counted in countings):
        places = [place for place, slot in enumerate(slots) if slot is wanted]
        expected = f"the tensor's place among the operator's, {places[0]}" if places else "that of one of its tensors"
        raise Refusal(INVALID, f"index must be {expected}, got {index}{'' if places else ' and another tensor'}")
    wanted.address = address
