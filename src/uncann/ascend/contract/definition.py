"""`VendorOperator`: all that is known about one of the vendor's operators. The bindings derive the rest."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from uncann.ascend.contract.forms import Form, snake_case
from uncann.ascend.contract.operands import Operands
from uncann.ascend.contract.outputs import Outputs
from uncann.ascend.contract.samples import Sample
from uncann.ascend.settings import BOTH_CHIPS
from uncann.ascend.status import Refusal


class Limit(NamedTuple):
    """A kind of call that the chip refuses or treats otherwise, but that uncann runs, because a release did."""

    check: Callable[[Any, Operands], None]
    source: str
    chips: Collection[str]
    in_backward: bool
    drops: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.check.__name__


def limit(
    source: str, *, chips: Collection[str] = BOTH_CHIPS, in_backward: bool = False, drops: tuple[str, ...] = ()
) -> Callable[[Callable[[Any, Operands], None]], Limit]:
    """Marks a method `(self, given)` that raises a `Refusal` for a call that the plan let pass.

    Its docstring states the limit in the manual. One that is `in_backward` is about the gradient, and is checked then.
    If the chip then raises nothing, `drops` names the inputs that it leaves without a gradient.
    """
    return lambda check: Limit(check, source, chips, in_backward, drops)


class VendorOperator:
    """The base of every vendor operator. A subclass is a definition, and an instance is one call of it.

    The subclass's annotated attributes are the inputs, with defaults for the forms that lack them. The parameters of
    its `compute` are the outputs. Its docstring, in Markdown, is its section of the manual.
    """

    chips: ClassVar[Collection[str]] = BOTH_CHIPS
    sources: ClassVar[Sequence[str]]
    """Where the vendor defines the operator, as "repository: path".

    `bindings/manual.py` has each repository's commit.
    """
    missing: ClassVar[Sequence[str]] = ()
    """What the vendor has, and uncann lacks. A role here is refused unless it is None, 0, empty or its default.

    Anything else is a mode, in words, for which the plan raises `given.lacks(mode)`.
    """
    in_place: ClassVar[Mapping[str, Collection[str]]] = {}
    """The inputs that each output may be exactly. `compute` then gets that very memory, whatever its strides."""
    on_host: ClassVar[Collection[str]] = ()
    """The inputs that may be CPU tensors beside those of a device. A graph keeps the values that it captured."""

    gradient: ClassVar[Any] = None
    """A method that returns the inputs' gradients by role. It sees none of the attributes that `plan` sets.

    Its parameters say what it needs: `grad_<output>` for each output that has a gradient, and any result by its role.
    Without one, no result requires a gradient.
    """
    unread: ClassVar[Collection[str]] = ()
    """The tensors that `gradient` does not read. They are not saved for it, and are None there."""
    twice_differentiable: ClassVar[bool] = False
    """Whether autograd can differentiate `gradient`. Otherwise a second derivative raises."""
    backward_raises: ClassVar[bool] = False
    """Whether a backward pass raises: for an operator without a gradient whose results, on the chip, require one."""

    # `vendor` fills these in.
    forms: ClassVar[Sequence[Form]]
    inputs: ClassVar[Sequence[str]]
    outputs: ClassVar[Sequence[str]]
    limits: ClassVar[Sequence[Limit]]

    # The bindings set these on a call.
    form: Form
    chip: str
    needed: Collection[str] = ()
    """The inputs that need a gradient. It is set while `gradient` runs."""

    @property
    def given(self) -> Operands:
        """The call's operands, so that refusals in `compute` and `gradient` name the arguments as the plan's do."""
        return Operands(self)

    def plan(self, given: Operands) -> Outputs:
        """Refuse what the chip refuses, and describe the results. It is the fake kernel and C's first phase too.

        It reads shapes, strides, dtypes, `requires_grad` and options, and is run once for each combination of them. It
        may set attributes for `compute`, which must hold no tensor. Sizes may be symbolic.
        """
        raise NotImplementedError

    compute: Callable[..., Mapping[str, int] | None]
    """A method that fills the outputs, which are contiguous and uninitialised, and returns any results that are ints.

    It checks values, such as indices, before it writes. An output that the plan did not ask for is None.
    """

    def has_gradient(self, output: str) -> bool:
        """Whether this call differentiates an output for which `gradient` has a parameter."""
        return True

    @staticmethod
    def samples() -> Iterator[Sample]:
        raise NotImplementedError

    def exceeded(self, given: Operands, *, in_backward: bool = False) -> Iterator[tuple[Limit, Refusal]]:
        """The limits that this call breaks."""
        for candidate in self.limits:
            if self.chip in candidate.chips and candidate.in_backward == in_backward:
                try:
                    candidate.check(self, given)
                except Refusal as refusal:
                    yield candidate, refusal

    @classmethod
    def stem(cls) -> str:
        return snake_case(cls.__name__)


DEFINED: list[type[VendorOperator]] = []
"""The definitions that have been imported."""

_Definition = TypeVar("_Definition", bound=type[VendorOperator])


def vendor(*forms: Form) -> Callable[[_Definition], _Definition]:
    """Makes a subclass of `VendorOperator` a definition, with these forms."""

    def define(operator: _Definition) -> _Definition:
        bases = [base for base in reversed(operator.__mro__) if base not in VendorOperator.__mro__]
        annotations = {name: kind for base in bases for name, kind in inspect.get_annotations(base).items()}
        operator.inputs = [name for name, kind in annotations.items() if "ClassVar" not in str(kind)]
        operator.outputs = list(inspect.signature(operator.compute).parameters)[1:]
        reserved = {*dir(VendorOperator), *inspect.get_annotations(VendorOperator)}
        if taken := {*operator.inputs} & {*operator.outputs} | {*operator.inputs, *operator.outputs} & reserved:
            raise TypeError(f"{operator.__name__} must give each role a name of its own, got {', '.join(taken)}")
        operator.limits = [member for _, member in inspect.getmembers(operator) if isinstance(member, Limit)]
        operator.forms = forms
        for form in forms:
            form.attach(operator)
        DEFINED.append(operator)
        return operator

    return define
