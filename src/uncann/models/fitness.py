"""Whether kernels may stand for a model's modules: nothing watches those, and they are what the kernels expect."""

import itertools
import os
import sys
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from uncann.models.modules import MXLinear, RMSNorm, mlp_forward
from uncann.runtime.checks import FLOATS
from uncann.runtime.operator import PLAIN_TENSORS
from uncann.runtime.private import observed

_MOST_TOKENS = 8  # beyond that, a product's arithmetic counts for more than its weight's bytes
_PLAIN = frozenset(PLAIN_TENSORS)
_SETTINGS = ("fmt", "quantizer", "rotate", "variance_epsilon", "scaling", "layer_idx")
_WATCHERS = itemgetter("_forward_hooks", "_forward_pre_hooks", "training")
_TENSORS, _flat = itemgetter("_parameters", "_buffers"), itertools.chain.from_iterable


def is_unwatched() -> bool:
    """Whether no gradient, compiler, mode or setting has a say in what runs."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or observed():
        return False
    return os.environ.get("UNCANN_BACKEND", "") in ("", "cpu")


def is_readable(t: Any) -> bool:
    """Whether a kernel can read a tensor as it lies in memory."""
    if type(t) not in _PLAIN or not t.is_cpu or t.layout != torch.strided or t.is_nested or t.is_neg():
        return False
    return t.is_contiguous() and 0 < t.nbytes <= t.untyped_storage().nbytes() - t.storage_offset() * t.itemsize


def is_few_tokens(x: Any) -> bool:
    return is_readable(x) and x.dtype in FLOATS and x.ndim > 0 and x.numel() <= _MOST_TOKENS * x.shape[-1]


def is_dense(linear: Any, width: int, dtype: torch.dtype) -> bool:
    weight, bias = linear.weight, linear.bias
    if not is_readable(weight) or weight.dtype != dtype or weight.shape[1:] != (width,):
        return False
    return bias is None or (is_readable(bias) and bias.dtype == dtype and bias.shape == weight.shape[:1])


def is_transformers_own(function: Any) -> bool:
    """Whether a function is transformers' own.

    This goes by the globals of its code, since `functools.wraps` gives a user's function the other's name and module.

    transformers wraps some of its functions with its `kernels` package, and makes objects of others.
    """
    home = function.__globals__.get("__name__", "") if hasattr(function, "__globals__") else type(function).__module__
    return home.startswith(("transformers.", "kernels."))


def _parts(layer: Any) -> list[Any]:
    """The modules whose code a plan stands for. Experts run as they are."""
    attn, mlp = layer._modules["self_attn"], layer._modules["mlp"]
    if "experts" in mlp._modules:
        return [*(part for part in layer._modules.values() if part is not mlp), *attn._modules.values()]
    return [*layer._modules.values(), *attn._modules.values(), *mlp._modules.values()]


def _rotary(layer: Any) -> Any:
    return getattr(sys.modules[type(layer._modules["self_attn"]).__module__], "apply_rotary_pos_emb", None)


def signature(layers: Sequence[Any]) -> list[Any] | None:
    """All that a plan depends on, or None if a hook would miss its call.

    This runs for every token, so its loops are `map`'s, which cost far less than Python's.
    """
    try:
        parts = [*layers, *_flat(map(_parts, layers))]
    except (KeyError, AttributeError):  # a part has been taken out
        return None
    kinds = list(map(type, parts))
    owns: list[Any] = list(map(vars, parts))
    if modules._global_forward_hooks or modules._global_forward_pre_hooks or any(_flat(map(_WATCHERS, owns))):
        return None
    if any(map(dict.get, owns, itertools.repeat("_compiled_call_impl"))):
        return None
    tensors = [t for t in _flat(map(dict.values, _flat(map(_TENSORS, owns)))) if t is not None]
    if not _PLAIN.issuperset(map(type, tensors)):
        return None
    forwards = list(map(dict.get, owns, itertools.repeat("forward")))
    found: list[Any] = [_rotary(layers[0]), *kinds, *map(attrgetter("forward"), dict.fromkeys(kinds))]
    found += (getattr(forward, "func", True) if forward else None for forward in forwards)
    for setting in _SETTINGS:
        found += map(dict.get, owns, itertools.repeat(setting))
    try:
        found += (*map(Tensor.data_ptr, tensors), *map(Tensor.is_contiguous, tensors))
        return [*found, *map(attrgetter("nbytes"), tensors), *map(attrgetter("dtype"), tensors)]
    except RuntimeError:  # a sparse one
        return None


def _sizes_agree(shapes: dict[str, tuple[int, ...]], hidden: int, head: int) -> bool:
    queries, keys, inner = (shapes.get(f"{name}_proj", (0,))[0] for name in ("q", "k", "up"))
    wanted = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    wanted |= {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)} if inner else {}
    heads_agree = head % 2 == 0 and queries > 0 and keys > 0 and keys % head == 0 and queries % keys == 0
    return heads_agree and shapes == {f"{name}_proj": shape for name, shape in wanted.items()}


def fits_a_plan(layer: Any, x: Tensor, head: int) -> bool:
    """Whether a layer's parts are those that a plan stands for, with sizes that agree and readable tensors."""
    attn, mlp, parts = layer.self_attn, layer.mlp, _parts(layer)
    wholes: list[Any] = [part for part in (attn, mlp, getattr(mlp, "act_fn", None)) if part in parts]
    own_code = [_rotary(layer), *(type(part).forward for part in wholes)]
    if not all(map(is_transformers_own, own_code)) or attn.head_dim != head:
        return False
    if mlp in parts and type(mlp.act_fn).__name__ != "SiLUActivation":
        return False
    linears = {name: part for whole in wholes for name, part in whole.named_children() if name.endswith("_proj")}
    for part in parts:
        if "forward" in vars(part) and getattr(part.forward, "func", None) is not mlp_forward:
            return False
        if part not in wholes and type(part) not in ((MXLinear, nn.Linear) if part in linears.values() else (RMSNorm,)):
            return False
        if not all(is_readable(t) for t in (*part.parameters(False), *part.buffers(False)) if t.numel()):
            return False
    shapes: dict[str, tuple[int, ...]] = {}
    for name, part in linears.items():
        if type(part) is MXLinear and part.like_output.dtype == x.dtype:
            shapes[name] = (len(part.codes), part.in_features)
        elif type(part) is nn.Linear and is_dense(part, part.in_features, x.dtype):
            shapes[name] = tuple(part.weight.shape)
        else:
            return False
    return _sizes_agree(shapes, x.shape[-1], head)
