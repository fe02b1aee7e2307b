"""`torchair.CompilerConfig`. Most options steer the vendor's graph engine, and there is none here."""

import os
from collections.abc import Mapping
from typing import Any


class Option:
    """A setting. As in torchair, `value` spells a number as a string, and true and false as "1" and "0"."""

    def __init__(self, default: Any) -> None:
        self.default = self._value = default

    @property
    def value(self) -> Any:
        if isinstance(self._value, bool):
            return str(int(self._value))
        return str(self._value) if isinstance(self._value, int | float) else self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value = value

    def __bool__(self) -> bool:
        return bool(self._value)

    def __eq__(self, other: object) -> bool:
        return self._value == (other._value if isinstance(other, Option) else other)

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return repr(self._value)

    def __str__(self) -> str:
        return str(self._value)


class _Group:
    """A group of options and of further groups. It also takes names that torchair lacks, at any depth."""

    def __init__(self, **defaults: Any) -> None:
        vars(self).update({name: d if isinstance(d, _Group) else Option(d) for name, d in defaults.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Group())

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(option := vars(self).get(name), Option):
            option.value = value._value if isinstance(value, Option) else value
        else:
            vars(self)[name] = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Group) and vars(self) == vars(other)

    __hash__ = object.__hash__


def _with_plain(group: _Group, **attributes: Any) -> _Group:
    """Add options to a group that are read directly, without `value`."""
    vars(group).update(attributes)
    return group


def _off(*names: str) -> dict[str, bool]:
    return dict.fromkeys(names, False)


def _debug() -> _Group:
    aclgraph = _Group(
        **_off("disable_reinplace_inplaceable_ops_pass", "disable_reinplace_input_mutated_ops_pass"),
        **_off("disable_mempool_reuse_in_same_fx", "enable_output_clone"),
        static_capture_size_limit=64,
        clone_input=True,
        remove_cat_ops=True,
    )
    return _Group(
        graph_dump=_with_plain(_Group(type=None), path=None),
        data_dump=_with_plain(_Group(type=None), path=None, filter=None),
        fx_summary=_Group(type=None, skip_compile=True),
        aclgraph=aclgraph,
        **_off("run_eagerly", "deadlock_check"),
    )


def _experimental() -> _Group:
    aclgraph = _Group(
        **_off("_aclnn_static_shape_kernel", "_super_kernel_optimize"),
        **dict.fromkeys(("_aclnn_static_shape_kernel_build_dir", "_aclnn_static_shape_kernel_sym_value_range")),
        **dict.fromkeys(("_super_kernel_optimize_options", "_super_kernel_debug_options")),
        _aclnn_static_shape_kernel_sym_index=0,
    )
    return _Group(
        **_off("cc_parallel_enable", "memory_efficiency", "frozen_parameter", "npu_fx_pass", "enable_ref_data"),
        **_off("aot_config_enable_joint_graph", "tiling_schedule_optimize"),
        **dict.fromkeys(("keep_inference_input_mutations", "enable_view_optimize", "remove_noop_ops"), True),
        pattern_fusion_pass=True,
        static_model_ops_lower_limit=None,
        jit_compile="auto",
        aot_config_output_loss_index=0,
        topology_sorting_strategy="DFS",
        aclgraph=aclgraph,
    )


class CompilerConfig(_Group):
    """torchair's settings.

    Only the two custom passes, `debug.run_eagerly` and `experimental_config.pattern_fusion_pass` have an effect.
    """

    def __init__(self) -> None:
        here = f"{os.curdir}/"
        exporting = _Group(**_off("enable_record_nn_module_stack", "auto_atc_config_generated", "enable_lite_export"))
        export = _Group(export_mode=False, export_path_dir=here, experimental=exporting)
        dump = _Group(
            **_off("enable_dump", "quant_dumpable"),
            dump_path=here,
            dump_mode="all",
            dump_step="",
            dump_layer="",
            dump_data="tensor",
            dump_config_path=None,
            data_dump_stage="optimized",
        )
        engine = _Group(
            **dict.fromkeys(("oo_constant_folding", "oo_dead_code_elimination", "aicore_num", "optimization_switch")),
            enable_single_stream=False,
            oo_level="O3",
            export_compile_stat="2",
        )
        super().__init__(
            mode="max-autotune",
            post_grad_custom_pre_pass=None,
            post_grad_custom_post_pass=None,
            debug=_debug(),
            experimental_config=_experimental(),
            aoe_config=_Group(aoe_mode=None, work_path=here, aoe_config_file=None),
            export=_with_plain(export, export_name=None, weight_name=None, inputs_name=None),
            dump_config=dump,
            fusion_config=_Group(fusion_switch_file=None),
            inference_config=_Group(dynamic_gears_merge_policy="zip"),
            ge_config=engine,
            aclgraph_config=_with_plain(_Group(), use_custom_pool=None),
        )


FLAT_NAMES = {
    "force_eager": "debug.run_eagerly",
    "pattern_fusion_pass": "experimental_config.pattern_fusion_pass",
    "post_grad_custom_pre_pass": "post_grad_custom_pre_pass",
    "post_grad_custom_post_pass": "post_grad_custom_post_pass",
}
"""The keys of `torch.compile`'s `options` that have an effect, and the option that each sets."""

IGNORED_FLAT_NAMES = {
    "static_kernel_compile",
    "inplace_pass",
    "input_inplace_pass",
    "remove_noop_ops",
    "remove_cat_ops",
}
IGNORED_FLAT_NAMES |= {"super_kernel_optimize", "super_kernel_optimize_options", "super_kernel_debug_options"}
IGNORED_FLAT_NAMES |= {"clone_input", "clone_output", "frozen_parameter", "capture_limit", "use_graph_pool"}
IGNORED_FLAT_NAMES |= {"reuse_graph_pool_in_same_fx", "dump_tensor_data", "data_dump_stage", "data_dump_dir"}
IGNORED_FLAT_NAMES |= {"_vllm_aclnn_static_kernel_sym_index", "_vllm_aclnn_static_kernel_sym_range"}


def set_flat(config: CompilerConfig, options: Mapping[str, Any]) -> None:
    for key in options.keys() & FLAT_NAMES.keys():
        group, _, name = FLAT_NAMES[key].rpartition(".")
        setattr(getattr(config, group) if group else config, name, options[key])
