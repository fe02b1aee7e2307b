"""What must be known about an operator to call it on the host, and the part of that which the fast path is told."""

import functools
from typing import Any, NamedTuple

import torch

from uncann.ascend.device import generators, native, private, promotion
from uncann.ascend.device.limits.calls import checks_of

# As on any device, these arguments may be CPU tensors of any size.
_ON_HOST = {"indices", "input_lengths", "target_lengths", "batch_sizes"}
_WITH_HOST_ARGUMENTS = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
_WITH_HOST_ARGUMENTS |= {"_ctc_loss", "_ctc_loss_backward", "_pack_padded_sequence_backward"}

host_data: dict[Any, frozenset[str]] = {}
"""The arguments of each vendor overload that may be CPU tensors.

These are copied as the call is made, also into a graph.
"""

# These read only the shape, dtype and device of their first argument.
_WITHOUT_READING = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
_WITHOUT_READING |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "resize_", "resize_as_"}

# The values of an option with which a call stays common: false, and the strided layout.
_COMMON_OPTIONS = {"pin_memory": 1, "non_blocking": 1, "layout": 1}


class Signature(NamedTuple):
    """What must be known about a function to call it on the host."""

    name: str
    arguments: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()
    anywhere: frozenset[str] = frozenset()
    """The arguments that may be on another device."""
    strict_tensors: frozenset[str] = frozenset()
    """The tensor arguments that C++ may give a number for, and Python may not."""
    sees_requires_grad: bool = False
    counts_its_writes: bool = False
    """Whether it is the kernel, and not the dispatcher, that tells autograd of a write."""
    unread: str | None = None
    """An argument whose memory may have been freed."""
    is_factory: bool = False
    is_random: bool = False
    op: Any = None
    """The operator, if the function is one. A graph asks its schema and its fake kernel what it returns."""


@functools.cache
def signature_of(op: Any) -> Signature:
    arguments, base = op._schema.arguments, op._opname
    names = tuple(argument.name for argument in arguments)
    tensors = {argument.name for argument in arguments if str(argument.type) in ("Tensor", "Optional[Tensor]")}
    written = {argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write}
    if "batch_norm" in base:  # whose schemas do not say so
        written |= {"running_mean", "running_var"}
    anywhere = names if base in ("copy_", "_foreach_copy_") else _ON_HOST if base in _WITH_HOST_ARGUMENTS else ()
    return Signature(
        name=str(op),
        arguments=names,
        written=frozenset(written),
        anywhere=host_data.get(op, frozenset(anywhere)),
        strict_tensors=frozenset(() if private.takes_numbers_as_tensors(op) else tensors),
        sees_requires_grad=op.namespace != "aten",
        counts_its_writes=base.startswith("_foreach_"),
        unread="self" if base in _WITHOUT_READING else None,
        is_factory={"size", "device", "dtype"}.issubset(names),
        is_random=generators.is_random(op),
        op=op,
    )


@functools.cache
def hand_to_fast_path(op: Any) -> None:
    """Let the fast path make an operator's later calls.

    Python makes the first, so an operator whose results cannot be relabelled never gets here.
    """
    signature = signature_of(op)
    if not private.is_lasting(op.namespace) or signature.is_random or op._opname == "_efficientzerotensor":
        return
    if (limits := checks_of(op)).falls_back_as:  # every call is a finding
        return

    def described(name: str) -> native.Argument:
        flags = native.WRITTEN if name in signature.written else 0
        if name in signature.anywhere or (name == "self" and op is torch.ops.aten._to_copy.default):
            flags |= native.MAY_BE_ON_HOST
        if name == "size" and signature.is_factory:
            flags |= native.SIZES
        if op in promotion.TAKE_MIXED_FLOATS and name in signature.strict_tensors - {"bias"}:  # which may be None
            flags |= native.OF_FIRST_DTYPE
        return limits.for_fast_path(name, native.Argument(flags, _COMMON_OPTIONS.get(name, native.ANY)))

    arguments = list(map(described, signature.arguments))
    native.allow(
        op, arguments, keeps_requires_grad=signature.sees_requires_grad, counts_writes=signature.counts_its_writes
    )
