"""`Recipe.rotate` as compressed-tensors' `transform_config`, which is llm-compressor's QuIP "v" in blocks of 32.

What is said of vLLM 0.35 and vllm-ascend 0.35 was read from their sources.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.models.fusion import experts_of
from uncann.models.layouts import readers
from uncann.models.layouts.layout import Choice, expect
from uncann.models.layouts.targets import Targets
from uncann.mx.formats import BLOCK

_GROUP = "v"
_FOLDED = ("weight_input", "weight_output")
"""A transform at these places was applied to the weights before they were stored, and needs nothing at run time."""


def hadamard() -> Tensor:
    """Sylvester's matrix as it is stored, in ones and minus ones. Its readers divide by sqrt(32)."""
    return torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)])


def matrix_name(layer: str, group: str = _GROUP) -> str:
    return f"{layer}.{group}_input.weight"


def is_needed(choice: Choice) -> bool:
    return any(recipe.rotate for recipe in choice.by_recipe())


def describe(choice: Choice) -> dict[str, Any]:
    plain = [layer for layer in choice.quantised if not choice.recipe_of(layer).rotate]
    layers = {"targets": ["Linear"], "ignore": [*readers.ignored(choice), *readers.all_names(choice, plain)]}
    steps = [{"location": "input", "inverse": False}, {"location": "weight_input", "inverse": True}]
    scheme = {"type": "hadamard", "head_dim": BLOCK, "randomize": False, "requires_grad": False}
    scheme |= {"precision": "torch.float32", "apply": [step | layers for step in steps]}
    return {"config_groups": {_GROUP: scheme}}


def warnings(choice: Choice) -> Iterator[str]:
    if not is_needed(choice):
        return
    yield (
        "transformers and vllm-ascend do not apply transform_config, and so cannot run rotated weights, "
        "which transformers will load all the same: use uncann, or vLLM without tensor parallelism"
    )
    layers = [layer for layer in choice.quantised if choice.recipe_of(layer).rotate]
    if expert := next(filter(experts_of, layers), None):
        yield f"vLLM does not rotate the inputs of experts, such as {expert}, and so cannot run the output"
    for reader in choice.readers[:1]:
        if biased := next((layer for layer in layers if reader.place(f"{layer}.bias")), None):
            yield f"vLLM cannot run a rotated layer that has a bias, such as {biased}"


def rotations(config: Any, layers: Collection[str]) -> dict[str, str]:
    """Those of these linear layers whose inputs are rotated, each with its matrix's name."""
    matrices: dict[str, str] = {}
    for group, scheme in config["config_groups"].items():
        for step in (step for step in scheme.get("apply", ()) if step["location"] not in _FOLDED):
            subject = f"transform_config's {group!r} acts at run time, so its"
            expect(f"{subject} location", step["location"], "input")
            expect(f"{subject} type", scheme["type"], "hadamard")
            expect(f"{subject} head_dim", scheme.get("head_dim"), BLOCK)
            for option in ("randomize", "requires_grad"):
                expect(f"{subject} {option}", scheme.get(option, False), False)
            # "inverse" makes no difference, as the matrix is symmetric and orthogonal.
            targets, ignored = Targets(step["targets"]), Targets(step.get("ignore") or ())
            for layer in (layer for layer in layers if targets.closeness(layer) and not ignored.closeness(layer)):
                if layer in matrices:
                    raise ValueError(f"transform_config must rotate a layer's input once, but does so twice in {layer}")
                matrices[layer] = matrix_name(layer, group)
    return matrices
