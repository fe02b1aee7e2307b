"""Decoding on the CPU: for one new token a sequence, a quantised model runs a recorded plan, not its modules' code.

transformers' own loop still runs. Each layer but the last notes its arguments and hands its input on, and the last runs
a `DecodingPlan` of them all. That is done only where nothing could tell, which is checked for every token, so a user
may hook or change the model at any time.
"""

import dataclasses
import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from uncann.models import fitness
from uncann.models.modules import RMSNorm, layer_forward

_CACHES = ("DynamicCache", "StaticCache")
_LINEAR_FORWARD = nn.Linear.forward


@dataclasses.dataclass
class _Pass:
    decoder: nn.Module
    layers: list[Any]
    plans: dict[bool, Any] | None = None
    """The plans, by whether attention is our own.

    This is None until the first layer has found that a plan may run.
    """
    masks: list[Any] = dataclasses.field(default_factory=list)


class _Thread(threading.local):
    """This thread's forward pass and plans. A plan has buffers of its own, so threads cannot share one."""

    def __init__(self) -> None:
        self.current: _Pass | None = None
        self.plans: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], Any]] = weakref.WeakKeyDictionary()


_THREAD = _Thread()


class Linear(nn.Linear):
    """The class of a quantised model's head. PyTorch's own reads the weight at a fraction of the memory's speed."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _stream(self, input) if _can_stream(self, input) else nn.Linear.forward(self, input)
        return nn.functional.linear(input, self.weight, self.bias)


def _stream(head: Linear, x: Tensor) -> Tensor:
    from uncann.models.cpu import dense

    return dense.linear(x, head.weight, head.bias)


def _can_stream(head: Linear, x: Tensor) -> bool:
    if not fitness.is_unwatched() or nn.Linear.forward is not _LINEAR_FORWARD:
        return False
    return fitness.is_few_tokens(x) and fitness.is_dense(head, x.shape[-1], x.dtype)


def _begin(decoder: Any, _: Any) -> None:
    """The hook that starts the decoder's forward pass.

    The layers may put off their work only within transformers' forward pass, which calls all, and in order.
    """
    if not torch.compiler.is_compiling():
        is_plain = fitness.is_unwatched() and fitness.is_transformers_own(decoder.forward)
        layers = list(decoder.layers)[: decoder.config.num_hidden_layers] if is_plain else None
        _THREAD.current = _Pass(decoder, layers) if layers else None


def _end(decoder: Any, _: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        current, _THREAD.current = _THREAD.current, None
        if current and current.masks and output is not None:
            raise RuntimeError("the model did not call all its layers: give one a hook, and each will run by itself")


def install(model: nn.Module) -> None:
    """Let a model whose layers have `quantised_layer_forward` decode by a `DecodingPlan`."""
    decoder: Any = model.base_model
    decoder.register_forward_pre_hook(_begin)
    decoder.register_forward_hook(_end, always_call=True)
    if type(head := getattr(model, "lm_head", None)) is nn.Linear:
        head.__class__ = Linear


def _is_ours(layer: Any) -> bool:
    forward = vars(layer).get("forward")
    return getattr(forward, "func", None) is quantised_layer_forward and forward.args[0] is layer


def _plans(current: _Pass, x: Any, cache: Any, tables: Any) -> dict[bool, Any] | None:
    """The plans that have been made for the model as it is now, or None if its modules must run."""
    if not (fitness.is_few_tokens(x) and x.shape[1:-1] == (1,) and type(cache).__name__ in _CACHES):
        return None
    if type(tables) is not tuple or len(tables) != 2 or tables[0].shape != tables[1].shape:
        return None
    if tables[0].shape[:-1] not in ((1, 1), (len(x), 1)) or not tables[0].dtype == tables[1].dtype == x.dtype:
        return None
    if not all(map(_is_ours, current.layers)) or (signature := fitness.signature(current.layers)) is None:
        return None
    signature += (x.shape, x.dtype, head := tables[0].shape[-1], torch.get_num_threads())
    known, plans = _THREAD.plans.get(current.decoder, (None, None))
    if known != signature:
        plans = {} if all(fitness.fits_a_plan(layer, x, head) for layer in current.layers) else None
        _THREAD.plans[current.decoder] = (signature, plans)
    return plans


def _has_plain_attention(step: Any) -> bool:
    """Whether each layer appends to keys and values of its own, and attends to all of them."""
    caches = step.cache.layers
    if len(caches) < len(step.layers) or getattr(step.cache, "offloading", False):
        return False
    if any(mask is not None for mask in step.masks) or step.layers[0].self_attn.config._attn_implementation != "sdpa":
        return False
    home = sys.modules[type(step.layers[0].self_attn).__module__]
    functions = (home.ALL_ATTENTION_FUNCTIONS["sdpa"], step.cache.update, caches[0].update)
    if not all(map(fitness.is_transformers_own, functions)) or any("update" in vars(cache) for cache in caches):
        return False
    in_order = all(layer._modules["self_attn"].layer_idx == index for index, layer in enumerate(step.layers))
    return in_order and {kind.__name__ for kind in set(map(type, caches))} == {"DynamicLayer"}


def _run(current: _Pass, plans: dict[bool, Any], *arguments: Any) -> tuple[Tensor, Tensor]:
    from uncann.models.cpu.plan import DecodingPlan, Step

    step = Step(current.layers, *arguments)

    def run(own_attention: bool) -> Any:
        if own_attention not in plans:
            weights = [*current.decoder.parameters(), *current.decoder.buffers()]
            with torch.inference_mode(False), torch.no_grad():  # its buffers will be written in either mode
                plans[own_attention] = DecodingPlan(step, weights, own_attention=own_attention)
        return plans[own_attention](step)

    return (_has_plain_attention(step) and run(True)) or run(False)


def quantised_layer_forward(layer: Any, next_norm: RMSNorm, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`layer_forward`, or the layer's part in decoding by a plan."""
    current = None if torch.compiler.is_compiling() else _THREAD.current
    if current is not None and not args:
        options = dict(kwargs)
        cache = options.pop("cache" if "cache" in options else "past_key_values", None)  # by transformers' release
        tables, mask = options.pop("position_embeddings", None), options.pop("attention_mask", None)
        if current.plans is None and layer is current.layers[0]:
            current.plans = _plans(current, hidden_states, cache, tables)
        if current.plans is not None and layer is current.layers[len(current.masks)]:
            current.masks.append(mask)
            if len(current.masks) < len(current.layers):
                return hidden_states
            _THREAD.current = None
            y, residual = _run(current, current.plans, hidden_states, tables, cache, current.masks, options)
            return next_norm.add_ahead(y, residual, hooked=False) if next_norm.can_run_ahead() else y + residual
        if current.plans is None:
            _THREAD.current = None
    return layer_forward(layer, next_norm, hidden_states, *args, **kwargs)
