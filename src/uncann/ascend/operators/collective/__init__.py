"""# Operators fused with a collective

These operators exchange data within a process group of the backend `"hccl"`, and every rank of the group calls them.
They take the group's name, which is `group._get_backend(torch.device("npu")).get_hccl_comm_name(rank)`. W is the
group's size. [Distributed Ascend programs](../ascend-distributed.md#fused-operators) has a whole program, and says what
happens when ranks disagree.

The name `"alone"` is uncann's own. It stands for a group of one rank that needs no `torch.distributed`, and the
examples here use it. The vendor has no such name, and only `npu_mm_all_reduce_base` takes a real group of one.

The C functions take the same names, so they work in a Python process that has the group. uncann has no `hccl.h` with
which a C program could start one.

A call computes and communicates in turn, and returns when it is done. Arguments that choose the chip's way to
communicate, such as `comm_mode` and `comm_alg`, change no result here.
"""
