"""The list of what is emulated, read from the code. It is docs/ascend-support.md."""

import importlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch  # noqa: F401 (first, for the reason that `uncann.runtime` gives)

from uncann.ascend import dtypes
from uncann.ascend.aclnn.entries import FUNCTIONS
from uncann.ascend.bindings import manual
from uncann.ascend.bindings.torch import register
from uncann.ascend.contract import C, Torch
from uncann.ascend.device import module
from uncann.ascend.operators import definitions
from uncann.ascend.support import coverage

_MODULES = (
    "torch_npu.optim",
    "torch_npu.profiler",
    "torch_npu.profiler.profiler",
    "torch_npu.contrib",
    "torch_npu.utils",
    "torch_npu.utils.collect_env",
    "torch_npu.multiprocessing.reductions",
    "torch_npu.distributed",
    "torch_npu.distributed.fsdp",
    "torch_npu._C._distributed_c10d",
    "torch_npu.testing.testcase",
    "torch_npu.testing.common_utils",
    "torch_npu.testing.common_distributed",
    "torch_npu.testing.decorator",
    "cann_ops_transformer.ops",
    "acl",
    "acl.rt",
    "torchair",
)

_PAGE = """\
# What uncann supports of the vendor's interfaces

`uncann supported` prints this page. A name that is not on it raises an error that says so, and `hasattr` is
false for it.
`uncann supported PATH` [checks a project](ascend.md#will-my-project-run) against it.

## Operators

Each is in `torch.ops`. Those that start with `npu.` are also in `torch_npu`. Where some modes are missing, the
operator's section lists them.

| Operator | Chips | Gradient | In C | All modes |
|---|---|---|---|---|
{operators}

## Absent operators

{coverage}

## Operators in C

Each function also has a first phase, whose name ends in `GetWorkspaceSize`. [aclnn](aclnn.md) says how to call them.

| Section | Functions |
|---|---|
{c_operators}

## Reading an operator's section

A section starts with the operator's schemas in PyTorch, and then its parameters in C. A C parameter that is shown
without a type is a tensor. To run an example, import `torch` and `torch_npu` first, and use `uncann run`.

- **Missing from uncann** lists what the vendor has and uncann lacks. Using one raises `NotImplementedError`, and gives
  status 561000 in C.
- A **limit** is something that the chip refuses or does otherwise. uncann's PyTorch operators run such a call and
  record a [finding](findings.md), which `--strict` raises. So do the C functions of pre + Sinkhorn, post,
  obfuscation and `aclnnAddRmsNormDynamicMxQuant`. The other C functions refuse it.
- Where the **gradient** is "none", the results do not require one. On an NPU they do, and a backward pass warns that it
  stops there. `--strict` does the same.
- The **sources** are where the vendor defines the operator, in these repositories.

| Name | Repository and commit |
|---|---|
{repositories}

## Other names

`torch_npu.npu` is `torch.npu`. The names in `uncann.ascend.aclnn` are also [the C library's](aclnn.md).

{names}"""


def _public(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("_"))


def _described(form: Torch) -> dict[str, Any]:
    operator, missing = form.operator, manual.missing_in_words(form.operator)
    return {
        "name": f"{form.namespace}.{form.name}",
        "chips": list(form.chips),
        "gradient": form.differentiable,
        "note": f"Missing: {'; '.join(missing)}" if missing else "",
        "c": [other.name for other in operator.forms if isinstance(other, C)],
        "section": manual.link(operator),
    }


def inventory() -> dict[str, Any]:
    """Everything that is emulated. This imports the vendor's packages, so the user must have opted in."""
    owners = [module.PARTS[f"torch.npu{name}"] for name in ("", ".amp", ".memory", ".random", ".utils")]
    listed = [form for form in register() if not (form.private or form.name.startswith("_") or "." in form.name)]
    listed.sort(key=lambda form: (form.namespace != "npu", form.namespace, form.name))
    names = {"torch_npu": dtypes.CONSTANTS, **{owner.__name__: vars(owner) for owner in owners}}
    names |= {name: importlib.import_module(name).__all__ for name in _MODULES}
    names["uncann.ascend.aclnn"] = FUNCTIONS
    return {
        "operators": list(map(_described, listed)),
        "names": {owner: _public(members) for owner, members in names.items()},
        "coverage": coverage.measure(),
    }


def _operator_rows(found: dict[str, Any]) -> Iterator[str]:
    for operator in found["operators"]:
        name, chips = f"[`{operator['name']}`]({operator['section']})", manual.chips_in_words(operator["chips"])
        gradient, complete = ("Yes" if flag else "No" for flag in (operator["gradient"], not operator["note"]))
        yield f"| {name} | {chips} | {gradient} | {'Yes' if operator['c'] else 'No'} | {complete} |"


def _c_rows() -> Iterator[str]:
    for operator in definitions():
        if names := [f"`{form.name}`" for form in operator.forms if isinstance(form, C)]:
            yield f"| [`{manual.heading(operator)}`]({manual.link(operator)}) | {', '.join(names)} |"


def as_markdown(found: dict[str, Any]) -> str:
    phases = {form.name for operator in definitions() for form in operator.forms}
    others = {
        owner: ", ".join(f"`{name}`" for name in names if name.removesuffix("GetWorkspaceSize") not in phases)
        for owner, names in found["names"].items()
    }
    return _PAGE.format(
        operators="\n".join(_operator_rows(found)),
        coverage=coverage.as_markdown(found["coverage"]),
        c_operators="\n".join(_c_rows()),
        repositories="\n".join(f"| {name} | {read} |" for name, read in manual.REPOSITORIES.items()),
        names="\n".join(f"- **`{owner}`:** {names}" for owner, names in others.items() if names),
    )
