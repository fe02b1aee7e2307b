"""The functions that the vendor adds to those of `torch.distributed`."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from uncann.ascend.device.distributed import checks, work
from uncann.ascend.device.distributed.group import ProcessGroupHCCL


def is_hccl_available() -> bool:
    return hasattr(dist.Backend, "HCCL")


def reinit_process_group(group: Any = None, rebuild_link: bool = True) -> Any:
    """Connect the group's ranks anew, which all call this. Links are never suspended here, so none needs resuming."""
    if not rebuild_link:
        return None
    dist.get_backend(group)  # which refuses what is not a group of this rank
    group = dist.group.WORLD if group is None else group
    if isinstance(group, ProcessGroupHCCL):
        work.settle()
        group.connect()
    elif dist.get_backend(group) == "nccl":
        raise NotImplementedError('reinit_process_group cannot rebuild links where "hccl" is a name for "nccl"')
    return group


def _takes_part(call: str, group: Any, *tensors: Tensor) -> bool:
    """Whether this rank makes the call. The vendor skips it with a warning outside the group, and for other devices."""
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn(f"{call} does nothing on a rank that is not in the group", stacklevel=3)
    elif any(tensor.device.type != torch.device("npu").type for tensor in tensors):
        warnings.warn(f"{call} does nothing unless output and input are npu tensors", stacklevel=3)
    else:
        return True
    return False


def _shares(call: str, name: str, whole: Tensor, sizes: Sequence[int] | None, own: Tensor, group: Any) -> list[Tensor]:
    """`whole` as a view for each rank. This rank's must be as large as `own`."""
    shares = list(whole.detach().split(checks.splits(call, name, sizes or [], whole, dist.get_world_size(group))))
    checks.elements(call, "input" if name == "output" else "output", own, shares[dist.get_rank(group)].numel())
    return shares


def reduce_scatter_tensor_uneven(
    output: Tensor,
    input: Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Reduce `input`, and leave `input_split_sizes[rank]` of its rows in each rank's `output`."""
    if not _takes_part(call := "reduce_scatter_tensor_uneven", group, output, input):
        return None
    return dist.reduce_scatter(
        output, _shares(call, "input", input, input_split_sizes, output, group), op, group, async_op
    )


def all_gather_into_tensor_uneven(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Fill `output_split_sizes[rank]` rows of `output` with each rank's `input`."""
    if not _takes_part(call := "all_gather_into_tensor_uneven", group, output, input):
        return None
    return dist.all_gather(_shares(call, "output", output, output_split_sizes, input, group), input, group, async_op)
