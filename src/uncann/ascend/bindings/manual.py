"""The manual's page for each family of operators, from the definitions. `make manual` writes them."""

import importlib
import inspect
import textwrap
from collections.abc import Collection, Iterator

from uncann.ascend.contract import C, Torch, VendorOperator
from uncann.ascend.contract.forms import TENSOR
from uncann.ascend.operators import definitions
from uncann.ascend.settings import BOTH_CHIPS
from uncann.runtime.checks import either

REPOSITORIES = {
    "op-plugin": "Ascend/op-plugin 517f2e7d",
    "pytorch": "Ascend/pytorch 9e73e708",
    "ops-nn": "hicann/ops-nn e5c3fa93",
    "ops-math": "hicann/ops-math c4193324",
    "ops-transformer": "hicann/ops-transformer c29bc10, unless the source names another commit",
    "ops-cv": "hicann/ops-cv 6ae87653",
    "runtime": "hicann/runtime 681ef761",
    "atb": "hicann/ascend-transformer-boost ddcc8b62",
    "vllm-ascend": "vllm-project/vllm-ascend 182b75ea",
}
"""What a definition's `sources` call each one, and the commit that was read."""

_WIDTH = 120


def family_of(operator: type[VendorOperator]) -> str:
    return operator.__module__.split(".")[-2]


def public_forms(operator: type[VendorOperator]) -> list[Torch | C]:
    return [form for form in operator.forms if isinstance(form, C) or (isinstance(form, Torch) and not form.private)]


def heading(operator: type[VendorOperator]) -> str:
    return public_forms(operator)[0].name.partition(".")[0]


def link(operator: type[VendorOperator]) -> str:
    """The link to an operator's section, relative to docs/."""
    return f"ascend/{family_of(operator)}.md#{heading(operator).lower()}"


def chips_in_words(chips: Collection[str]) -> str:
    return "Both" if len(chips) == len(BOTH_CHIPS) else ", ".join(chips)


def missing_in_words(operator: type[VendorOperator]) -> list[str]:
    """An operator's `missing`, with each role under its name in the first form that has it."""
    names = {role: name for form in reversed(public_forms(operator)) for role, name in form.names.items()}
    items = [f"`{item}`" if item.isidentifier() else item for item in operator.missing]
    parts = [enumerate(item.split("`")) for item in items]
    return ["`".join(names.get(part, part) if index % 2 else part for index, part in item) for item in parts]


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _signature(form: Torch | C) -> str:
    if isinstance(form, C):
        parameters = ", ".join(p.name if p.type == TENSOR else f"{p.type}\0{p.name}" for p in form.parameters)
        text = f"{form.name}({parameters})"
    else:
        owner = "torch_npu" if form.namespace == "npu" else f"torch.ops.{form.namespace}"
        text = f"{owner}.{form.schema.replace(' ', chr(0)).replace(',' + chr(0), ', ')}"
    return _wrapped(text, "    ").replace("\0", " ")


def _gradient(operator: type[VendorOperator]) -> str:
    if any(isinstance(form, Torch) and form.differentiable for form in public_forms(operator)):
        return "yes"
    return "none, and a backward pass through it raises" if operator.backward_raises else "none"


def _facts(operator: type[VendorOperator]) -> Iterator[str]:
    forms = public_forms(operator)
    special = [f"`{form.name}` needs the {either(form.chips)}" for form in forms if form.chips != operator.chips]
    chips = "both" if len(operator.chips) == len(BOTH_CHIPS) else f"the {either(operator.chips)} only"
    yield f"**Chips:** {'; '.join([chips, *special])}. **Gradient:** {_gradient(operator)}."
    if headers := dict.fromkeys(form.headers[0] for form in forms if isinstance(form, C)):
        yield f"**Headers:** {', '.join(f'`{header}`' for header in headers)}."
    if missing := missing_in_words(operator):
        yield f"**Missing from uncann:** {'; '.join(missing)}."
    for limit in operator.limits:
        where = "the chip" if len(limit.chips) == len(BOTH_CHIPS) else f"the {either(limit.chips)}"
        yield f"**Limit of {where}:** {' '.join(str(limit.check.__doc__).split())}"
    sources = (source.partition(": ") for source in operator.sources)
    yield f"**Sources:** {'; '.join(f'{repository}, `{path}`' for repository, _, path in sources)}."


def section(operator: type[VendorOperator]) -> str:
    signatures = "\n".join(["```text", *map(_signature, public_forms(operator)), "```"])
    facts = "\n".join(_wrapped(f"- {fact}", "  ") for fact in _facts(operator))
    return "\n\n".join([f"## {heading(operator)}", signatures, inspect.cleandoc(str(operator.__doc__)), facts])


def pages() -> dict[str, str]:
    """The text of each family's page, by the family's name."""
    found: dict[str, str] = {}
    for operator in filter(public_forms, definitions()):
        family = family_of(operator)
        if family not in found:
            introduction = inspect.cleandoc(
                str(importlib.import_module(operator.__module__.rpartition(".")[0]).__doc__)
            )
            title, _, rest = introduction.partition("\n")
            guide = "This page is generated. [How to read it](../ascend-support.md#reading-an-operators-section)."
            found[family] = "\n\n".join(filter(None, [title, guide, rest.strip()]))
        found[family] += f"\n\n{section(operator)}"
    return {family: f"{text}\n" for family, text in found.items()}
