"""Two operators that print or save a tensor without the host's waiting, and so in each replay of a graph."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.device import ordering, private, queues

_counters: dict[Path, Iterator[int]] = defaultdict(itertools.count)


def _in_order(tensors: list[Tensor], use: Callable[[list[Tensor]], None]) -> None:
    copies = [each.to("cpu", non_blocking=True, copy=True, memory_format=torch.contiguous_format) for each in tensors]
    if tensors[0].is_cpu:
        use(copies)
    else:
        ordering.submit(queues.current(tensors[0].device.index), lambda: use(copies))


def _print(tensor: Tensor, *, tensor_name: str | None = None) -> None:
    start, end = (
        "" if tensor_name is None else f"{tensor_name}=",
        f", shape={tuple(tensor.shape)}, dtype={tensor.dtype}",
    )
    _in_order([tensor], lambda copies: print(f"{start}{copies[0]!s}{end}", flush=True))


def _save(given: Any, *, save_path: str | None = None, overwrite: bool = False) -> None:
    """Save tensors in order with the stream's work.

    The file's name gains the npu's index and, unless `overwrite`, a count of the calls. Replays do not count.
    """
    tensors = [given] if isinstance(given, Tensor) else given
    if len(devices := {tensor.device for tensor in tensors}) != 1:
        raise ValueError(f"input must hold tensors, all on one device, got {len(tensors)} on {len(devices)}")
    if save_path is not None and not save_path.rpartition("/")[2]:
        raise ValueError(f"save_path must end in a file's name, got {save_path!r}")
    path = Path(save_path or f"tensor_{datetime.now():%Y%m%d_%H%M%S_%f}")
    device = "" if tensors[0].is_cpu else f"_device_{tensors[0].device.index}"
    path = path.with_name(f"{path.stem}{device}{path.suffix or '.pt'}")
    if not overwrite:
        path = path.with_stem(f"{path.stem}_{next(_counters[path])}")
    _in_order(tensors, lambda copies: torch.save(copies[0] if isinstance(given, Tensor) else copies, path))


def register() -> None:
    library, saving = private.lasting_library("npu", "FRAGMENT"), "*, str? save_path=None, bool overwrite=False"
    operators: list[tuple[str, str, Callable[..., None]]] = [
        ("print_npugraph_tensor", "Tensor input, *, str? tensor_name=None", _print),
        ("save_npugraph_tensor", f"Tensor input, {saving}", _save),
        ("save_npugraph_tensor.tensor_list", f"Tensor[] input, {saving}", _save),
    ]
    for name, arguments, kernel in operators:
        library.define(f"{name}({arguments}) -> ()")
        for key in ("CPU", "PrivateUse1"):
            library.impl(name, kernel, key)
        library.impl(name, lambda *args, **kwargs: None, "Meta")
        packet, _, overload = name.partition(".")
        torch.fx.node.has_side_effect(getattr(getattr(torch.ops.npu, packet), overload or "default"))
