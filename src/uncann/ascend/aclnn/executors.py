"""Executors: what an operator's first phase makes, and its second launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from uncann.ascend.aclnn import races, streams
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.aclnn.tensors import Descriptor, tensor_lists, tensors
from uncann.ascend.device import capture, steps
from uncann.ascend.status import INVALID, Refusal, Status

Slot: TypeAlias = Descriptor | list[Descriptor] | None
"""A tensor parameter's value."""

_NULL = Status.ACLNN_ERR_INNER_NULLPTR


@dataclass
class Executor:
    operator: str
    slots: Sequence[Slot]
    """All tensor parameters, in order. One that is written in place is among both the `inputs` and the `outputs`."""
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    run: Callable[[], None]
    repeatable: bool = False


executors: Handles[Executor] = Handles("an executor", "launched or destroyed")
add = executors.add


def launch(operator: str, workspace: int, size: int, handle: int, stream: int) -> None:
    """An operator's second phase, which uses no workspace.

    A mistake in the handles leaves the executor as it was; any other uses it up.
    """
    executor = executors.get("executor", handle)
    if executor.operator != operator:
        raise Refusal(INVALID, f"executor must come from {operator}GetWorkspaceSize, got one of {executor.operator}")
    streams.check(stream)
    if not executor.repeatable:
        executors.get("executor", handle, remove=True)  # of two threads, one wins
    if recorder := capture.recorder():
        recorder.add(_for_later(executor))
    else:
        executor.run()
        races.launched(operator, executor.inputs, executor.outputs, stream)


def _for_later(executor: Executor) -> steps.Step:
    """A launch as a step to run later, on the addresses that its tensors have now."""
    found = [tensor for slot in executor.slots for tensor in (slot if isinstance(slot, list) else [slot]) if tensor]
    addresses = {tensor: tensor.address for tensor in found}

    def run() -> None:
        latest = {tensor: tensor.address for tensor in found}
        try:
            for tensor, address in addresses.items():
                tensor.address = address
            executor.run()
        finally:
            for tensor, address in latest.items():
                tensor.address = address

    return steps.by_address(executor.operator, run, addresses.values())


def set_repeatable(handle: int) -> None:
    executors.get("executor", handle, null=_NULL).repeatable = True


def destroy(handle: int) -> None:
    executors.get("executor", handle, remove=True, null=_NULL)


def _check_index(name: str, index: int, slots: Sequence[object], wanted: object) -> None:
    """Check an index among an executor's tensors. It may count the null ones or not."""
    countings = (slots, [slot for slot in slots if slot is not None])
    if not any(0 <= index < len(counted) and counted[index] == wanted for counted in countings):
        places = [place for place, slot in enumerate(slots) if slot == wanted]
        expected = f"the tensor's place among the operator's, {places[0]}" if places else "that of one of its tensors"
        raise Refusal(INVALID, f"{name} must be {expected}, got {index}{'' if places else ' and another tensor'}")


def set_tensor_address(among: str, handle: int, index: int, tensor: int, address: int) -> None:
    """Give one of an executor's tensors another address.

    `among` is the executor's field that the index runs over. Each tensor of a list counts.
    """
    slots = getattr(executors.get("executor", handle, null=_NULL), among)
    wanted = tensors.get("tensor", tensor, null=_NULL)
    _check_index("index", index, [t for slot in slots for t in (slot if isinstance(slot, list) else [slot])], wanted)
    wanted.address = address


def set_list_address(among: str, handle: int, index: int, place: int, members: int, address: int) -> None:
    """Give another address to the tensor at `place` in one of an executor's lists. Here a list counts as one."""
    slots = getattr(executors.get("executor", handle, null=_NULL), among)
    wanted = [tensors.get("tensors", member) for member in tensor_lists.get("tensors", members, null=_NULL)]
    _check_index("irIndex", index, slots, wanted)
    if not 0 <= place < len(wanted):
        raise Refusal(INVALID, f"relativeIndex must be below the list's size, {len(wanted)}, got {place}")
    wanted[place].address = address
