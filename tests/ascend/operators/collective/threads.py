"""Ranks as threads of this process, on real links over the loopback. ../../programs/fused.py has them as processes."""

import functools
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from uncann.ascend.device.distributed import links
from uncann.ascend.device.distributed.wire import Wire


def _together(function, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return [pool.submit(function, rank) for rank in ranks]


class _Member:
    def __init__(self, store, size, label, rank):
        self.wire, self.name = Wire(store, rank, size, timedelta(seconds=60)), f"{label} {rank} of {size}"
        links.named[self.name] = self

    def link(self):
        return links.Link(self.wire.rank, self.wire.size, self.wire.send_recv, torch.device("cpu"))


@functools.cache
def _group(size, label):
    return [each.result() for each in _together(functools.partial(_Member, dist.HashStore(), size, label), range(size))]


def names(size, label="rank"):
    """What each rank calls the group."""
    return [member.name for member in _group(size, label)]


def on_ranks(size, function, ranks=None):
    """Each rank's result of `function(rank, group's name)`."""
    group = names(size)
    return [each.result() for each in _together(lambda rank: function(rank, group[rank]), ranks or range(size))]


def errors_on_ranks(size, function):
    group = names(size)
    return [str(each.exception()) for each in _together(lambda rank: function(rank, group[rank]), range(size))]
