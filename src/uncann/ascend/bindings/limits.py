"""The definitions' limits, as rules that give findings."""

from collections.abc import Iterable, Iterator

from uncann.ascend import findings
from uncann.ascend.bindings.manual import heading, public_forms
from uncann.ascend.contract import VendorOperator
from uncann.ascend.contract.definition import Limit
from uncann.ascend.findings import Kind, Rule
from uncann.ascend.operators import definitions
from uncann.ascend.status import Refusal

NO_AUTOGRAD_KERNEL = (
    "npu::{}: an autograd kernel was not registered to the Autograd key(s) but we are trying to backprop through it"
)
"""How PyTorch's warning starts, which the vendor gives too."""


def rule_of(operator: type[VendorOperator], limit: Limit) -> Rule:
    name = heading(operator) if public_forms(operator) else operator.forms[0].name
    cure = "Change the call as the message says."
    if limit.drops:
        cure = "Write the backward pass in a torch.autograd.Function, or detach these inputs."
    says, kind = " ".join(str(limit.check.__doc__).split()), Kind.DIFFERS if limit.drops else Kind.REFUSED
    return Rule(f"{name}.{limit.name}", kind, says, cure, limit.source, limit.chips)


def rules() -> Iterator[Rule]:
    return (rule_of(operator, limit) for operator in definitions() for limit in operator.limits)


def report(call: VendorOperator, exceeded: Iterable[tuple[Limit, Refusal]]) -> set[str]:
    """Report the exceeded limits as findings. Under `--strict`, returns the inputs that the chip gives no gradient."""
    dropped, name = set[str](), call.form.name
    for limit, refusal in exceeded:
        message = f"{name}: {refusal.message}"
        status, warning = (None, NO_AUTOGRAD_KERNEL.format(name)) if limit.drops else (refusal.status, None)
        if findings.found(rule_of(type(call), limit), message, status=status, warning=warning):
            dropped.update(limit.drops)
    return dropped
