"""The copy of a model that calibration runs. It shares the weights that are to be quantised."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uncann.models import experts, matrices

_PROBE_TOKENS = 8


def working_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the device multiplies it natively.

    It does not depend on the model's dtype, so that `eval` and `quantize` arrive at the same codes.
    """
    if device.type == "cpu":
        is_native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    else:
        is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float32


def _forward(layer: nn.Linear, dtype: torch.dtype, x: Tensor) -> Tensor:
    return F.linear(
        x.to(dtype).contiguous(), layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    )


class _Groups(nn.ModuleList):
    """A grouped layer as the linear layers that it is, each with an input of its own."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([layer(part) for layer, part in zip(self, x.unbind(-2), strict=True)], -2)


def routed(model: nn.Module) -> set[str]:
    """The names of all that lies within an expert, and so is given only some of the tokens."""
    modules = dict(model.named_modules())
    lists = (name for name, part in modules.items() if isinstance(part, experts.Apart) or name.endswith(".experts"))
    return {part for name in lists for part, _ in modules[name].named_modules(prefix=name)}


class _Finished(Exception):
    """The head is reached. Its logits would take more memory than all the rest."""


def run_decoder(twin: Any, ids: Tensor) -> Tensor:
    """The head's input for these samples, or the model's first output if it has no head."""
    found = []

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        found.append(inputs[0])
        raise _Finished

    head = twin.get_output_embeddings()
    with head.register_forward_pre_hook(stop) if head is not None else nullcontext(), suppress(_Finished):
        found.append(twin(ids.to(twin.device), use_cache=False)[0])
    return found[0]


def run_probe(twin: Any) -> Tensor:
    """`run_decoder`, on a few arbitrary tokens."""
    return run_decoder(twin, torch.arange(_PROBE_TOKENS)[None] + 1)


@contextmanager
def on_text_alone(refusal: str) -> Iterator[None]:
    """A model that also needs an image or a sound raises what it likes without one. That becomes a ValueError."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise ValueError(f"{refusal}: it does not predict from text alone ({cause})") from error


def make_twin(model: Any, names: Collection[str]) -> tuple[Any, dict[str, list[str]]]:
    """The model in the working dtype, and the linear layers in it that hold the rows of each of these."""
    twin, dtype = matrices.unfold(matrices.twin(model)).eval(), working_dtype(model.device)
    parts = {name: [name] for name in names}
    for name in names:
        if groups := getattr(layer := twin.get_submodule(name), "n_groups", None):
            weights = (nn.Parameter(rows, requires_grad=False) for rows in layer.weight.detach().chunk(groups))
            twin.set_submodule(name, _Groups(map(experts.linear_of, weights)))
            parts[name] = [f"{name}.{group}" for group in range(groups)]
    layers, converted = {twin.get_submodule(part) for part in itertools.chain(*parts.values())}, {}
    exact = ["freq", *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]  # such as rotary frequencies
    for name, module in twin.named_modules():
        if module in layers:
            module.forward = partial(_forward, module, dtype)
            continue
        for held in (module._parameters, module._buffers):
            for key, tensor in held.items():
                if tensor is not None and tensor.is_floating_point():
                    if tensor not in converted:
                        is_exact = any(part in f"{name}.{key}" for part in exact)
                        converted[tensor] = tensor.detach().to(torch.float32 if is_exact else dtype)
                    held[key] = converted[tensor]
    if (head := twin.get_output_embeddings()) is not None:
        # Given a slice of each sample, and a weight without a gradient, PyTorch copies the weight for each sample.
        head.register_forward_pre_hook(lambda _, inputs: tuple(map(Tensor.contiguous, inputs)))
    return twin, parts
