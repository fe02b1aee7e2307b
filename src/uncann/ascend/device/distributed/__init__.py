"""`torch.distributed`'s backend "hccl": a process group of our own, or where "npu" is only a name, a name too."""

from typing import Any

import torch
import torch.distributed as dist

_NATIVE = {"cpu": "gloo", "cuda": "nccl"}


def rename_backends(names: dict[str, str]) -> None:
    """Translate the names of backends, which all pass through `Backend`, alone or as in "cpu:gloo,npu:hccl"."""
    parse = dist.Backend.__new__

    def renamed(cls: type, name: Any) -> Any:
        if isinstance(name, str):
            pairs = (":".join(names.get(word, word) for word in pair.split(":")) for pair in name.lower().split(","))
            name = ",".join(dict.fromkeys(pairs))
        return parse(cls, name)

    dist.Backend.__new__ = staticmethod(renamed)  # type: ignore[method-assign]


def install() -> None:
    # Not at the top: streams import `work` from this package, and the group needs them.
    from uncann.ascend.device.distributed import functions, links
    from uncann.ascend.device.distributed.group import ProcessGroupHCCL

    if (kind := torch.device("npu").type) == "npu":
        dist.Backend.register_backend("hccl", ProcessGroupHCCL.create, extended_api=True, devices=["npu"])
    else:
        dist.Backend.HCCL = _NATIVE[kind]  # type: ignore[attr-defined]
        rename_backends({"npu": kind, "hccl": _NATIVE[kind]})
        links.name_native_groups(kind)
        if kind == "cuda" and dist.is_nccl_available():  # which takes only its own options
            native = dist.ProcessGroupNCCL.Options
            ProcessGroupHCCL.Options = type("Options", (native,), {"hccl_config": {}})  # type: ignore[misc, assignment]
    vars(dist).update(
        is_hccl_available=functions.is_hccl_available, reinit_process_group=functions.reinit_process_group
    )
