"""Puts the device, the operators and the constants behind the vendor's names."""

import os
import sys
from types import ModuleType
from typing import Any

import torch

from uncann.ascend import catalogue, device, dtypes, environment, missing, settings, triton, vllm
from uncann.ascend.bindings.torch import follow_strictness, register
from uncann.ascend.compiling import bridge
from uncann.ascend.device import flat, module, sharing, state
from uncann.ascend.findings import report
from uncann.ascend.importing import after_import
from uncann.ascend.operators.format import labels
from uncann.ascend.operators.obfuscation import functions as obfuscation
from uncann.compiler import hooks as compiler_hooks
from uncann.runtime import hooks as runtime_hooks


class _Namespace(torch._ops._OpNamespace):
    """`torch.ops.npu` and its kin."""

    __module__ = "torch._ops"  # FX finds an operator again by this

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(missing.explain(f"torch.ops.{self.name}.{name}")) from None


def _check_findings_settings() -> None:
    settings.strict()
    if allowed := settings.allowed():
        catalogue.check_allowed("UNCANN_ALLOW", allowed)
    if path := os.environ.get("UNCANN_REPORT"):
        os.environ["UNCANN_REPORT"] = report.start("UNCANN_REPORT", path, afresh=False)


_QUANTIZED = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]


def _add_methods() -> None:
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]
    if torch.device("npu").type == "npu":
        others = {"for_tensor": False, "for_module": False, "for_packed_sequence": False}
        torch.utils.generate_methods_for_privateuse1_backend(for_storage=True, unsupported_dtype=_QUANTIZED, **others)
        sharing.install()


def fill_torch_npu(package: ModuleType) -> None:
    _check_findings_settings()
    npu = device.create()
    state.show_visible()
    for name, part in module.PARTS.items():
        sys.modules[name] = sys.modules[name.replace("torch.", "torch_npu.", 1)] = part
    _add_methods()
    vars(torch.version)["cann"] = settings.CANN_VERSION
    for form in register():
        namespace, name = getattr(torch.ops, form.namespace), form.name.partition(".")[0]
        namespace.__class__ = _Namespace
        if form.namespace in ("npu", "atb") and not form.private:
            setattr(package, name, getattr(namespace, name))
    for owner in (package, npu, npu.utils):
        vars(owner).update(obfuscation.FUNCTIONS)
    vars(package).update(labels.NAMES | dtypes.CONSTANTS, unsupported_dtype=_QUANTIZED)
    vars(package).update(get_storage_size=flat.get_storage_size, npu_change_data_ptr=flat.npu_change_data_ptr)
    vars(package).update(__getattr__=missing.attribute_hook("torch_npu", loads_modules=True))
    compiler_hooks.spelling_modules.append("uncann.ascend.compiling.spellings")
    if runtime_hooks.run_on_host:  # where "npu" is only a name, PyTorch compiles as ever
        bridge.install()
    if registry := sys.modules.get("torch._dynamo.backends.registry"):  # which may have read the entry points already
        registry._discover_entrypoint_backends.cache_clear()
    after_import("triton", triton.install)
    vllm.prepare()
    sys.meta_path.append(missing.ModuleFinder)
    environment.on_change.append(follow_strictness)
    environment.announce_change()
