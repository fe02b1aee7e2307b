"""The forms of an operator: its signatures in PyTorch and in C. A form's parameter fills a *role* of the definition."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from uncann.ascend.status import INVALID, NO_KERNEL, Status

if TYPE_CHECKING:
    from uncann.ascend.contract.definition import VendorOperator

TENSOR, TENSOR_LIST = "const aclTensor*", "const aclTensorList*"


def snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()


class Parameter(NamedTuple):
    name: str
    type: str
    """The type, as the schema or the prototype has it."""
    required: bool
    """Whether None, or a null pointer, is refused before the plan is asked."""


class Form:
    """One signature of an operator. `Torch` and `C` are the two kinds.

    A parameter fills the role of its own name in snake case, less an ending "Optional" or, for an output, "Out".
    `renamed` gives the parameter of any other role. One that fills an input and an output is written in place.

    Args:
        chips: The chips that have this form, where they differ from the definition's.
        adapt: `adapt(call, given)` rewrites the call's attributes from this form's conventions to the definition's.
            It sees tensors without data too. In a `Torch` form, it leaves alone those that have a gradient.
    """

    in_c: bool
    chip_status = NO_KERNEL
    operator: type["VendorOperator"]
    names: dict[str, str]
    """The parameter of each role that this form has, in the order of the parameters."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        chips: Collection[str] | None,
        adapt: Callable[[Any, Any], None] | None,
        renamed: Mapping[str, str],
    ) -> None:
        self.name, self.parameters, self.adapt = name, parameters, adapt
        self._chips, self._renamed = chips, renamed

    def __repr__(self) -> str:
        return self.name

    @property
    def chips(self) -> Collection[str]:
        return self._chips or self.operator.chips

    def attach(self, operator: type["VendorOperator"]) -> None:
        """Match the parameters with the definition's roles. A mistake shows as the definition is imported."""
        self.operator, self.names = operator, {}
        inputs = {*operator.inputs, *operator.missing}
        for name in (parameter.name for parameter in self.parameters):
            stem = snake_case(name).removesuffix("_optional")
            roles = [role for role, renamed in self._renamed.items() if renamed == name]
            roles = roles or [stem if stem in inputs or stem in operator.outputs else stem.removesuffix("_out")]
            for role in roles:
                if role in self.names or not (role in inputs or role in operator.outputs):
                    raise TypeError(f"{self.name}'s {name} needs a role of its own in {operator.__name__}, got {role}")
                self.names[role] = name
        lacking = [role for role in operator.inputs if role not in self.names and not hasattr(operator, role)]
        if lacking := lacking + [role for role in self._renamed if role not in self.names]:
            raise TypeError(f"{self.name} has no parameter for {', '.join(lacking)}")
        required = {parameter.name for parameter in self.parameters if parameter.required}
        self.required = [role for role, name in self.names.items() if name in required]
        self.out_roles = [role for role in self.names if role in operator.outputs]
        """The outputs that the caller passes in."""


class Torch(Form):
    """`torch.ops.<namespace>.<name>`, from the vendor's schema. Those of "npu" are in `torch_npu` too.

    Args:
        returns: The roles of the results. The default is the outputs, in the order that `compute` takes them.
        private: Whether it is our own, which neither `torch_npu` nor the manual shows.
        redirect: `redirect(call)` may name a private operator with the same parameters, which a tracer records instead.
        composite: A function of other operators, which stands for all of this form's kernels.
        register: `register(library)` defines it, for an operator that the core registers in the same way.
        differentiable: What the manual says of its gradient, where `composite` or `register` decides that.
        respell: `respell(args, kwargs)` returns both as the schema has them, for a call of this very overload from
            Python. It keeps a spelling working that a release took, and that the vendor's schema does not.
    """

    in_c = False

    def __init__(
        self,
        schema: str,
        *,
        namespace: str = "npu",
        returns: Sequence[str] | None = None,
        private: bool = False,
        redirect: Callable[[Any], str | None] | None = None,
        composite: Callable[..., Any] | None = None,
        register: Callable[[torch.library.Library], None] | None = None,
        differentiable: bool | None = None,
        respell: Callable[[tuple[Any, ...], dict[str, Any]], tuple[tuple[Any, ...], dict[str, Any]]] | None = None,
        chips: Collection[str] | None = None,
        adapt: Callable[[Any, Any], None] | None = None,
        **renamed: str,
    ) -> None:
        arguments = torch._C.parse_schema(schema).arguments
        parameters = [Parameter(a.name, str(a.type), str(a.type) == "Tensor") for a in arguments]
        super().__init__(schema.partition("(")[0], parameters, chips, adapt, renamed)
        self.schema, self.namespace, self.private = schema, namespace, private
        self.redirect, self.composite, self.register, self._returns = redirect, composite, register, returns
        self.defaults = {a.name: a.default_value for a in arguments}
        self._differentiable, self.respell = differentiable, respell

    @property
    def differentiable(self) -> bool:
        return (
            bool(self.operator.gradient and not self.out_roles)
            if self._differentiable is None
            else self._differentiable
        )

    @property
    def returns(self) -> Sequence[str]:
        return self.operator.outputs if self._returns is None else self._returns


class C(Form):
    """The two phases `aclnn<Stem>GetWorkspaceSize` and `aclnn<Stem>`, from the prototype "Stem(parameters)".

    The prototype leaves out `workspaceSize` and `executor`, with which every first phase ends.

    A parameter without a type is a tensor. A pointer may be null if its name ends in "Optional", or "?" follows it.
    "aclTensor*" leaves the `const` out of the header, for programs that repeat the vendor's declaration.

    Args:
        headers: The files of `aclnnop/` that declare it. The default is the one that is named after the stem.
        shape_status: The status for an output of the wrong shape.
        chip_status: The status for a call on a chip that lacks the form.
        private_formats: The roles whose tensors may have a format such as `ACL_FORMAT_FRACTAL_NZ`.
        tiled: The role that must be in a FRACTAL_NZ format. An output that is written in place is given that format.
        stored: The roles whose tensors, in a private format other than FRACTAL_NZ, are seen as their `storageDims`.
        lenient: Whether a release ran it without the definition's limits. Otherwise, breaking one is refused.
        companions: Plain functions of the same header, by prototype, as in `aclnn/table.py`.
    """

    in_c = True

    def __init__(
        self,
        prototype: str,
        *,
        headers: Sequence[str] = (),
        shape_status: Status = INVALID,
        chip_status: Status = NO_KERNEL,
        private_formats: Collection[str] = (),
        tiled: str | None = None,
        stored: Collection[str] = (),
        lenient: bool = False,
        companions: Mapping[str, Callable[..., Any]] | None = None,
        chips: Collection[str] | None = None,
        adapt: Callable[[Any, Any], None] | None = None,
        **renamed: str,
    ) -> None:
        stem, _, text = prototype.removesuffix(")").partition("(")
        parameters, self.mutable = [], set[str]()
        for part in text.split(", "):
            kind, _, name = part.removesuffix("?").rpartition(" ")
            if kind == "aclTensor*":
                kind, self.mutable = "", self.mutable | {name}
            is_handle = not kind or kind.startswith("const acl")
            parameters.append(Parameter(name, kind or TENSOR, is_handle and not part.endswith(("?", "Optional"))))
        super().__init__(f"aclnn{stem}", parameters, chips, adapt, renamed)
        self.headers = [f"aclnnop/{header}" for header in headers or [f"aclnn_{snake_case(stem)}.h"]]
        self.shape_status, self.private_formats, self.lenient = shape_status, private_formats, lenient
        self.companions, self.tiled, self.chip_status = companions or {}, tiled, chip_status
        self.stored = stored
