"""The backend and its options. Triton imports this while it loads, so it needs no torch and little of Triton."""

from types import SimpleNamespace
from typing import Any

from triton.backends.compiler import BaseBackend

TARGET = "npu"

_TUNING = """
    add_auto_scheduling allow_fp8e4nv auto_blockify_size auto_tile_and_bind_subblock auto_vectorize_v2_max_fused_ops_num
    bisheng_options cluster_dims compile_mode compile_on_910_95 disable_auto_inject_block_sync disable_fma
    disable_size_align_for_cast disable_tightly_coupled_buffer_reuse enable_auto_bind_sub_block enable_auto_vectorize_v2
    enable_bishengir_simt_optimization enable_cce_vf_auto_sync enable_cce_vf_remove_membar enable_drop_unit_dims
    enable_flatten enable_fp_fusion enable_graph_optimize enable_hivm_auto_cv_balance enable_mask_fallback_conversion
    enable_mixed_cv enable_nd2nz_on_vector enable_persistent enable_select_analysis enable_simt_reorder_instruction
    enable_sync_block_lock enable_ubuf_saving enable_vf_fusion enable_warp_specialization extern_libs force_simt_only
    force_simt_template has_auto_blockify_blacklist_op hfusion_enable_multiple_consumer_fusion inject_barrier_all
    inject_block_all kernel_name launch_cooperative_grid limit_auto_multi_buffer_of_local_buffer
    limit_auto_multi_buffer_only_for_local_buffer llvm_version mix_mode multibuffer num_buffers_warp_spec
    num_consumer_groups num_ctas num_stages num_warps optimize_dynamic_offset optimize_epilogue parallel_mode
    prevec_max_fused_ops_num reg_dec_producer reg_inc_consumer set_workspace_multibuffer shared_mem_dynamic_size
    simt_stack_limit stream sync_solver tile_mix_cube_loop tile_mix_vector_loop unit_flag use_bytecode vf_merge_level
    warp_size
"""
"""The launch options of Triton-Ascend that tell its compiler how to schedule a kernel, and leave its meaning alone."""

_FOR_THE_FRONT_END = {
    "debug": False,
    "sanitize_overflow": False,
    "backend_name": TARGET,
    "supported_fp8_dtypes": ("fp8e4nv", "fp8e5"),
    "deprecated_fp8_dot_operand_dtypes": (),
    "default_dot_input_precision": "ieee",
    "allowed_dot_input_precisions": ("ieee",),
    "max_num_imprecise_acc_default": 0,
}


class NPUBackend(BaseBackend):
    @staticmethod
    def supports_target(target: Any) -> bool:
        return bool(target.backend == TARGET)

    def hash(self) -> str:
        return f"uncann-{self.target.arch}"

    def parse_options(self, options: dict[str, Any]) -> Any:
        """A launch's options. Triton refuses a keyword that is neither a parameter nor an attribute of the result."""
        known = dict.fromkeys([*_TUNING.split(), "instrumentation_mode"]) | _FOR_THE_FRONT_END
        given = {name: options[name] for name in known.keys() & options.keys()}
        return _Options(**known | given | {"arch": self.target.arch})

    def add_stages(self, stages: Any, options: Any, language: Any = None) -> None:
        raise NotImplementedError("uncann runs Triton kernels without compiling them, so it has no stages")

    def load_dialects(self, context: Any) -> None:
        """Do nothing: nothing is built in MLIR."""

    def get_module_map(self) -> dict[str, Any]:
        from uncann.ascend.triton.cann import libdevice

        return {"triton.language.extra.libdevice": libdevice}


class _Options(SimpleNamespace):
    def hash(self) -> str:
        return repr(self)
