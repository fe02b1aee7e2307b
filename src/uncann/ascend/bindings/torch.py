"""Registers every `Torch` form with PyTorch. That needs no npu device: the operators take CPU and CUDA tensors too."""

import functools
from typing import Any

import torch

from uncann.ascend import settings
from uncann.ascend.bindings import gradients, kernels
from uncann.ascend.contract import Torch
from uncann.ascend.device import signatures
from uncann.ascend.device.private import hide_code_from_dynamo, lasting_library
from uncann.ascend.operators import definitions

_TAGS = [torch.Tag.pt2_compliant_tag]

_without_derivative: list[tuple[Torch, Any]] = []


@functools.cache
def library(namespace: str) -> torch.library.Library:
    return lasting_library(namespace, "FRAGMENT")


def overload_of(form: Torch) -> Any:
    name, _, overload = form.name.partition(".")
    return getattr(getattr(getattr(torch.ops, form.namespace), name), overload or "default")


def _accept_other_spellings(overload: Any, respell: Any) -> None:
    """Pass an overload's calls through `respell`. A schema has no aliases, so this sits in front of the dispatcher."""
    dispatch = overload._op

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = respell(args, kwargs)
        return dispatch(*args, **kwargs)

    overload._op = call
    for function in (call, respell):
        hide_code_from_dynamo(function.__code__)


def _register(form: Torch) -> None:
    lib, operator = library(form.namespace), form.operator
    if form.register:
        form.register(lib)
        return
    lib.define(form.schema, tags=_TAGS)
    if form.respell:
        _accept_other_spellings(overload_of(form), form.respell)
    if form.composite:
        lib.impl(form.name, form.composite, "CompositeImplicitAutograd")
        return
    if on_host := [form.names[role] for role in operator.on_host if role in form.names]:
        signatures.host_data[overload_of(form)] = frozenset(on_host)
    real, fake = kernels.real_kernel(form), kernels.fake_kernel(form)
    for key in ("CPU", "CUDA"):
        lib.impl(form.name, real, key)
    torch.library.register_fake(f"{form.namespace}::{form.name}", fake, lib=lib)
    autograd = gradients.autograd_kernel(form, overload_of(form), real)
    if form.redirect or ((operator.gradient or operator.backward_raises) and not form.out_roles):
        lib.impl(form.name, autograd, "Autograd", with_keyset=True)
    else:
        lib.impl(form.name, torch.library.fallthrough_kernel, "Autograd")
        if not form.out_roles and form.namespace == "npu":
            _without_derivative.append((form, autograd))
    for kernel in (real, fake, autograd):
        hide_code_from_dynamo(kernel.__code__)


def follow_strictness() -> None:
    """Under `--strict`, make the results of an operator without a derivative require a gradient, as the vendor's do."""
    while settings.strict() and _without_derivative:
        form, autograd = _without_derivative.pop()
        library(form.namespace).impl(form.name, autograd, "AutogradPrivateUse1", with_keyset=True)


def _register_refusal() -> None:
    def fake(grads: list[torch.Tensor], name: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        return grads[0].new_empty(shape, dtype=dtype)

    lib = library("npu")
    lib.define("_no_derivative(Tensor[] grads, str name, SymInt[] shape, ScalarType dtype) -> Tensor", tags=_TAGS)
    lib.impl("_no_derivative", gradients.refuse_derivative, "CompositeExplicitAutograd")
    lib.impl("_no_derivative", torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake("npu::_no_derivative", fake, lib=lib)


@functools.cache
def register() -> list[Torch]:
    """Register every `Torch` form, and return them. A further call does nothing."""
    _register_refusal()
    forms = [form for operator in definitions() for form in operator.forms if isinstance(form, Torch)]
    for form in forms:
        _register(form)
    return forms
