"""torchair's backends.

They compile as `backend="uncann"` does, unless the program asks for the graph as it was traced.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import pattern_matcher
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from uncann.ascend.compiling import bridge, lowering, running
from uncann.ascend.compiling.torchair.config import FLAT_NAMES, IGNORED_FLAT_NAMES, CompilerConfig, set_flat
from uncann.compiler import fusion
from uncann.compiler.backend import Backend

_replacements = pattern_matcher.PatternMatcherPass()


def _checked(config: CompilerConfig | None) -> CompilerConfig:
    if config is not None and not isinstance(config, CompilerConfig):
        raise TypeError(f"compiler_config must be a CompilerConfig, got {type(config).__name__}")
    return CompilerConfig() if config is None else config


def _replace(module: GraphModule, inputs: Any) -> None:
    if _replacements.apply(module):
        pattern_matcher.stable_topological_sort(module.graph)
        module.recompile()


def _run_pass(custom: Any, module: GraphModule, inputs: Any, config: CompilerConfig) -> None:
    """Run a user's pass, and give the nodes that it adds the fake values that later steps need."""
    if callable(custom):
        custom(module, inputs, config)
        module.graph.lint()
        module.recompile()
        with torch.no_grad(), enable_python_dispatcher():
            FakeTensorProp(module, V.fake_mode).propagate(*inputs)


def _compile_aten_graph(config: CompilerConfig, module: GraphModule, inputs: Any) -> running.NodeByNode:
    mode = torch._guards.detect_fake_mode(inputs) or torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    with V.set_fake_mode(mode):
        _run_pass(config.post_grad_custom_pre_pass.value, module, inputs, config)
        if config.experimental_config.pattern_fusion_pass:
            _replace(module, inputs)
            fusion.FusionPass(fusion.EXACT, [])(module.graph)
        _run_pass(config.post_grad_custom_post_pass.value, module, inputs, config)
    return running.NodeByNode(module)


def get_compiler(compiler_config: CompilerConfig | None = None) -> Callable[..., Any]:
    """A compiler for AOTAutograd's graphs. It runs the passes, and then calls each operator as eager would."""
    return functools.partial(_compile_aten_graph, _checked(compiler_config))


def _partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    lowering.keep_draws(joint.graph)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _npu_backend(
    module: GraphModule,
    inputs: Any,
    *,
    compiler_config: CompilerConfig,
    decompositions: Mapping[Any, Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    config, options = compiler_config, options or {}
    set_flat(config, options)
    # A custom pass looks for the operators that the program called, which Inductor would first take apart.
    if config.debug.run_eagerly or config.post_grad_custom_pre_pass or config.post_grad_custom_post_pass:
        if bridge.holds_npu(module):
            bridge.guard_current_device()
        traced = aot_autograd(
            fw_compiler=get_compiler(config),
            decompositions=dict(decompositions),
            partition_fn=_partition,
            keep_inference_input_mutations=True,
        )
        with torch._inductor.config.patch(fallback_random=True):  # or a draw that nothing uses would be dropped
            return traced(module, inputs)
    fuses = config.experimental_config.pattern_fusion_pass
    prepare = _replace if fuses and _replacements.patterns else None
    backend = Backend(rules=fusion.EXACT if fuses else (), prepare=prepare, decompositions=decompositions)
    inductors = {key: value for key, value in options.items() if key not in {*FLAT_NAMES, *IGNORED_FLAT_NAMES}}
    return backend(module, inputs, mode=mode, options=inductors)


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: Mapping[Any, Any] | None = None
) -> Callable[..., Any]:
    config = _checked(compiler_config)
    return functools.partial(_npu_backend, compiler_config=config, decompositions=custom_decompositions or {})


def npugraph_ex(module: GraphModule, inputs: Any, *, mode: Any = None, options: Mapping[str, Any] | None = None) -> Any:
    set_flat(config := CompilerConfig(), options or {})
    return _npu_backend(module, inputs, compiler_config=config, decompositions={})


def register_replacement(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Iterable[Any],
    trace_fn: Callable[..., Any] = pattern_matcher.fwd_only,
    extra_check: Callable[..., bool] = lambda match: True,
    search_fn_pattern: Any = None,
    scalar_workaround: Any = None,
    skip_duplicates: bool = False,
    **options: Any,
) -> None:
    """Register a rule for these backends, in the compilations that follow.

    `options` are those of Inductor's function.
    """
    options |= {"search_fn_pattern": search_fn_pattern, "scalar_workaround": scalar_workaround}
    options["skip_duplicates"] = skip_duplicates
    pattern_matcher.register_replacement(
        search_fn, replace_fn, list(example_inputs), trace_fn, _replacements, extra_check, **options
    )
