"""The matrices of any model that a recipe can quantise, and the packed layer that takes the place of each.

A matrix goes by the name of the module that multiplies by it, once experts are apart: "model.layers.0.mlp.up_proj",
"transformer.h.0.mlp.c_fc", "model.layers.0.mlp.experts.7.up_proj". That module's one argument is the matrix's input.
"""

import collections
import copy
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from uncann.models import experts
from uncann.models.modules import MXLinear
from uncann.models.recipe import Recipe
from uncann.mx.tensor import MXTensor

_Model = TypeVar("_Model", bound=nn.Module)

HEAD, ROUTER, OUTSIDE = "the head", "a router", "outside the decoder's layers"
NOT_LINEAR, NOT_PLAIN = "not a linear layer", "not a plain linear layer"
TIED, READ = "tied to another layer", "the model reads its weight directly"
_ROLES = {  # the first that is found in a layer's name
    r"(^|\.)(lm_head|embed_out|shared_head\.head)$|^(output|head)$": HEAD,
    r"embed|(^|\.)(wte|wpe)$": "embeddings",
    r"\.(router(\.\w+)?|gate(\.wg|\.linear)?|shared_expert_gate)$": ROUTER,
    r"vision|visual|audio|projector|^(?!.*\.\d+\.)": OUTSIDE,
}
_READ_BY_PARENT = {  # by how the name of the parent's class ends
    "MambaMixer": ("dt_proj",),
    "AltUp": ("prediction_coefs", "correction_coefs"),
    "LongcatFlashTopkRouter": ("classifier",),
    "LSHSelfAttention": ("query_key", "value"),
    "RwkvSelfAttention": ("output",),
    "RwkvFeedForward": ("value",),
}
_GROUPED = "DeepseekV4GroupedLinear"


class MXGroupedLinear(MXLinear):
    """A packed layer whose rows fall into groups, each with an input of its own: `[..., groups, in]`."""

    def forward(self, x: Any) -> Tensor:
        outputs, rows, part = [], self.out_features // x.shape[-2], copy.copy(self)
        for index, inputs in enumerate(x.unbind(-2)):
            mine = slice(index * rows, (index + 1) * rows)
            part._buffers = self._buffers | {"codes": self.codes[mine], "scales": self.scales[mine]}
            outputs.append(MXLinear.forward(part, inputs))
        return torch.stack(outputs, -2)


class Survey(NamedTuple):
    layers: dict[str, Any]
    """Those that a recipe can quantise, or has, in the model's order."""
    left: dict[str, str]
    """The other linear layers and matrices, each with the reason."""
    apart: dict[str, experts.Apart]
    """What must replace the stacked experts, for the model to have all of `layers`."""
    modules: dict[str, nn.Module]
    """All that the model then has."""

    def experts_of(self, layer: str) -> str | None:
        """The module of `apart` that a layer is in."""
        parents = (layer.rsplit(".", depth)[0] for depth in (1, 2))
        return next((name for name in parents if name in self.apart), None)

    def warnings(self) -> Iterator[str]:
        """What a user would expect to be quantised, and is not."""
        for reason in (READ, TIED, NOT_PLAIN):
            if layers := [layer for layer, why in self.left.items() if why == reason]:
                yield f"left unquantised ({reason}): {layers[0]}" + f" and {len(layers) - 1} more" * (len(layers) > 1)


def role(name: str) -> str | None:
    """Why a layer of this name is never quantised, if it is not."""
    return next((found for pattern, found in _ROLES.items() if re.search(pattern, name)), None)


def is_transposed(module: nn.Module | None) -> bool:
    return type(module).__name__ == "Conv1D"


def is_linear(module: nn.Module | None) -> bool:
    return isinstance(module, nn.Linear | MXLinear) or is_transposed(module)


def weight_of(layer: Any) -> Tensor:
    """An unquantised layer's weight, as [out, in]."""
    return layer.weight.detach().T if is_transposed(layer) else layer.weight.detach()


def hindrance(name: str, modules: Mapping[str, nn.Module]) -> str | None:
    """Why a packed layer cannot stand for this linear layer, if it cannot."""
    (path, _, last), kind = name.rpartition("."), type(modules[name])
    parent: Any = modules[path]
    is_plain = kind.forward is nn.Linear.forward or kind.__name__ in ("Conv1D", "FalconLinear", _GROUPED)
    if not is_plain and not issubclass(kind, MXLinear):
        return NOT_PLAIN
    if any(last in names and type(parent).__name__.endswith(ending) for ending, names in _READ_BY_PARENT.items()):
        return READ
    is_sliced = getattr(parent, "slow_but_exact", False) and parent.pretraining_tp > 1  # Bloom
    return READ if is_sliced and last in ("dense", "dense_4h_to_h") else None


def decoder_prefixes(model: Any) -> tuple[str, ...]:
    """What the names in the language model start with. It is the whole model, unless that has towers."""
    text = model.config.get_text_config()
    models = ((name, part) for name, part in model.named_modules() if hasattr(part, "base_model_prefix"))
    names = [name for name, part in models if getattr(part, "config", None) is text]
    return tuple(f"{name}." for name in names) if names and "" not in names else ("",)


def _modules(model: nn.Module, apart: Mapping[str, nn.Module], name: str = "") -> dict[str, nn.Module]:
    # Not a nested function that calls itself: that is a cycle, and would keep the weights until the next collection.
    found = {name: (module := apart.get(name, model))}
    for key, child in module._modules.items():
        if child is not None:
            found |= _modules(child, apart, f"{name}.{key}" if name else key)
    return found


def _tied(model: nn.Module) -> Collection[str]:
    """Parameters with several names. In a model without weights they are only declared to be."""
    owners = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[parameter].append(name)
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    return {*declared, *declared.values(), *(name for names in owners.values() if len(names) > 1 for name in names)}


def survey(model: Any) -> Survey:
    """Find the matrices that can be quantised, and why the others cannot. The model is not changed."""
    modules = _modules(model, apart := experts.separated(model))
    head, decoders, tied = model.get_output_embeddings(), decoder_prefixes(model), _tied(model)
    shared = {module for stack, (module, _) in experts.orders(model).items() if stack in tied}
    found = Survey({}, {}, apart, modules)
    layers, left = found.layers, found.left
    for name, module in modules.items():
        if not is_linear(module):
            matrices = (key for key, weight in module.named_parameters(name, recurse=False) if weight.ndim > 1)
            left |= {key: role(key) or NOT_LINEAR for key in (key.removesuffix(".weight") for key in matrices)}
            continue
        reasons = [HEAD if module is head else role(name), None if name.startswith(decoders) else OUTSIDE]
        reasons += [
            hindrance(name, modules),
            TIED if f"{name}.weight" in tied or found.experts_of(name) in shared else None,
        ]
        if reason := next(filter(None, reasons), None):
            left[name] = reason
        else:
            layers[name] = module
    return found


def twin(model: _Model) -> _Model:
    """A copy that shares the tensors, so that each recipe adds only its codes to the memory in use.

    Weights that the model handles itself are copied, as RWKV rescales its own in place.
    """
    modules = dict(model.named_modules())
    own = {
        id(part.weight)
        for name, part in modules.items()
        if isinstance(part, nn.Linear) and hindrance(name, modules) == READ
    }
    tensors = itertools.chain(model.parameters(), model.buffers())
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors if id(tensor) not in own})


def unfold(model: _Model) -> _Model:
    """Make each matrix that can be quantised the weight of an `nn.Linear`, in place and in the same memory."""
    for name, module in list(experts.separate(model).named_modules()):
        if is_transposed(module):
            weight = nn.Parameter(weight_of(module), module.weight.requires_grad)
            model.set_submodule(name, experts.linear_of(weight, module.bias).train(module.training))
    return model


def packed(layer: Any, weight: MXTensor, recipe: Recipe) -> MXLinear:
    """The module to put in `layer`'s place. `weight` is [out, in], and already rotated if the recipe rotates."""
    kind = MXGroupedLinear if type(layer).__name__ == _GROUPED else MXLinear
    return kind(weight, layer.bias, layer.weight.dtype, recipe).train(layer.training)


def decoded(weight: MXTensor, recipe: Recipe) -> Tensor:
    """The float32 matrix that a packed layer multiplies by, with any rotation undone."""
    alone = dataclasses.replace(recipe, activations=None, activation_rounding="rint")
    identity = torch.eye(weight.shape[1], device=weight.device)
    return MXLinear(weight, None, torch.float32, alone)(identity).T.contiguous()
