"""Compiling a function, and seeing which operators it then runs."""

from collections import Counter

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

from uncann.compiler import fusion

NAMESPACES = ("uncann::", "npu::", "cann_ops_transformer::", "_C_ascend::")


def executed(function, *args):
    """Its results, and the outermost of our operators and the vendor's that ran."""
    function(*args)
    with torch.profiler.profile() as profile:
        results = function(*args)

    def ours(event):
        return event.name.startswith(NAMESPACES)

    def nested(event):
        return event.cpu_parent is not None and (ours(event.cpu_parent) or nested(event.cpu_parent))

    return results, Counter(
        event.name.partition("::")[2] for event in profile.events() if ours(event) and not nested(event)
    )


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "uncann", "fullgraph": True} | settings)


def rewritten(function, rules=fusion.ALL, dynamic=False):
    """The pass on Inductor's decompositions, and then eager: no C++ to wait for. Returns the list of findings too."""
    matches = []

    def apply(module, inputs):
        fusion.FusionPass(rules, [], matches)(module.graph)
        module.recompile()
        return module

    backend = aot_autograd(fw_compiler=apply, decompositions=select_decomp_table())
    return compiled(function, backend=backend, dynamic=dynamic), matches
