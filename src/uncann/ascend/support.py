"""The list of what is emulated, read from the code. It is docs/ascend-support.md."""

import importlib
from collections.abc import Iterable
from typing import Any

import torch  # noqa: F401 (first: under `uncann run`, it imports the modules below)

from uncann.ascend import dtypes, packages, settings
from uncann.ascend.aclnn.entries import FUNCTIONS
from uncann.ascend.device import module

_MODULES = (
    "torch_npu.profiler",
    "torch_npu.contrib",
    "torch_npu._C._distributed_c10d",
    "torch_npu.testing.testcase",
    "torch_npu.testing.common_utils",
    "cann_ops_transformer.ops",
    "acl",
    "acl.rt",
    "torchair",
)


def _public(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("_"))


def inventory() -> dict[str, Any]:
    """It imports the vendor's packages, so the user must have opted in."""
    npu = module.build("cpu", settings.devices())
    operators = [
        {"name": f"{op.namespace}.{op.name}", "chips": list(op.chips), "gradient": op.differentiable, "note": op.note}
        for op in sorted(packages.operators(), key=lambda op: (op.namespace != "npu", op.namespace, op.name))
    ]
    names = {"torch_npu": dtypes.CONSTANTS, **{owner.__name__: vars(owner) for owner in (npu, npu.amp, npu.random)}}
    names |= {name: importlib.import_module(name).__all__ for name in _MODULES}
    names["uncann.ascend.aclnn"] = FUNCTIONS
    return {"operators": operators, "names": {owner: _public(members) for owner, members in names.items()}}


def as_markdown(found: dict[str, Any]) -> str:
    def chips(names: list[str]) -> str:
        return "Both" if len(names) == len(settings.BOTH_CHIPS) else ", ".join(names)

    lines = [
        "# What uncann supports of the vendor's interfaces",
        "",
        "`uncann supported` prints this page. Any other name raises an error that says so; `hasattr` is false for it.",
        "",
        "## Operators",
        "",
        "Each is in `torch.ops`. Those that start with `npu.` are also in `torch_npu`.",
        "",
        "| Operator | Chips | Gradient | Notes |",
        "|---|---|---|---|",
        *(
            f"| `{op['name']}` | {chips(op['chips'])} | {'Yes' if op['gradient'] else 'No'} | {op['note']} |"
            for op in found["operators"]
        ),
        "",
        "## Other names",
        "",
        "`torch_npu.npu` is `torch.npu`. The names in `uncann.ascend.aclnn` are also [the C library's](aclnn.md).",
        "",
        "| In | Names |",
        "|---|---|",
        *(f"| `{owner}` | {', '.join(f'`{name}`' for name in names)} |" for owner, names in found["names"].items()),
    ]
    return "\n".join(lines)
