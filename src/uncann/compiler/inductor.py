"""The one call of Inductor."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from uncann.compiler import hooks

Prepare = Callable[[GraphModule, Any], None]
"""A function that edits one of AOTAutograd's graphs, and is also given the example inputs."""


def compile_graph(
    module: GraphModule,
    inputs: Any,
    settings: Mapping[str, Any],
    decompositions: Mapping[Any, Any] | None = None,
    prepare: Prepare | None = None,
) -> Any:
    """Compile a graph from Dynamo. `decompositions` add to Inductor's, and `prepare` sees the program's own devices."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table

    arguments: dict[str, Any] = {"config_patches": dict(settings)}
    if decompositions:
        arguments["decompositions"] = select_decomp_table() | dict(decompositions)
    if hooks.adapt_to_npu:
        arguments = hooks.adapt_to_npu(module, arguments)
    if prepare:
        inner = arguments.get("inner_compile", compile_fx_inner)

        def prepared(graph: GraphModule, examples: Any, **options: Any) -> Any:
            prepare(graph, examples)
            return inner(graph, examples, **options)

        arguments["inner_compile"] = prepared
    if len(arguments) == 1:
        return compile_fx(module, inputs, **arguments)
    # AOTAutograd's cache covers none of these arguments. A donated buffer would be a write that no node shows.
    with torch._functorch.config.patch(
        enable_autograd_cache=False, enable_remote_autograd_cache=False, donated_buffer=False
    ):
        return compile_fx(module, inputs, **arguments)
