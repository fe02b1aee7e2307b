"""What vLLM's Ascend plugin finds on an Ascend host beside torch_npu. It is added as the plugin is imported."""

import importlib.machinery
import os
import sys
from types import ModuleType

from uncann.ascend import missing, settings, vision
from uncann.ascend.device import lazy_zeros, ledger, rules
from uncann.ascend.importing import after_import
from uncann.runtime import hooks

_FAMILIES = {settings.ASCEND_950: "A5", settings.ASCEND_910B: "A2"}
_LINEAR_ATTENTION = "causal_conv1d_fn causal_conv1d_update chunk_kda_fwd recurrent_gated_delta_rule recurrent_kda"


def _name_the_chip(build_info: ModuleType) -> None:
    """Put the chosen chip into the plugin's record of its build, since its workers refuse any other.

    With no kernel compiled, the build suits both chips.
    """
    vars(build_info)["__device_type__"] = _FAMILIES[settings.chip()]


def _add_fla_npu() -> None:
    """Add `fla_npu`, which the plugin imports for every model.

    It is added for the plugin alone: other projects would call its functions if they found them.
    """
    for name in ("fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"):
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(__path__=[], __spec__=importlib.machinery.ModuleSpec(name, None, is_package=True))
        if parent := name.rpartition(".")[0]:
            setattr(sys.modules[parent], name.rpartition(".")[2], module)
    reason = "models with linear attention need the package fla_npu, which runs only on an NPU"
    vars(module).update({each: missing.unimplemented(f"{name}.{each}", reason) for each in _LINEAR_ATTENTION.split()})


def _limit_memory() -> None:
    """Limit the devices' memory, since vLLM fills a device with its cache.

    The devices share half of the host, and take it as the cache fills.
    """
    if not settings.memory():
        share = min(settings.host_memory() // 2 // settings.devices(), rules.CHIP_MEMORY[settings.chip()])
        os.environ["UNCANN_MEMORY"] = str(share)
        ledger.set_limits()
    lazy_zeros.install()


def _welcome(plugin: ModuleType) -> None:
    _add_fla_npu()
    if hooks.run_on_host:
        _limit_memory()


def prepare() -> None:
    after_import("vllm_ascend", _welcome)
    after_import("vllm_ascend._build_info", _name_the_chip)
    vision.allow_import()
