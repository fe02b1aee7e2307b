"""`generate` with MXFP4 weights, and with unquantised ones."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from uncann import ops
from uncann.bench.compare import assert_close
from uncann.bench.ratios import Pair
from uncann.bench.timing import fastest

_PROMPT, _NEW_TOKENS = 16, 32


def _fastest(models: Iterable[Any], prompt: torch.Tensor) -> Callable[[], Any]:
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    return fastest([partial(model.generate, prompt, **options) for model in models])


def packed_and_plain(sizes: dict[str, Any]) -> Pair:
    """`generate` on a Llama with MXFP4 weights, and on the same one unquantised.

    Each side runs in whichever of bfloat16 and float32 is faster for it here. The activations are not quantised.
    """
    import transformers

    from uncann.models import Recipe, patch

    torch.manual_seed(0)
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
    packed, prompt = patch(copy.deepcopy(plain), Recipe("e2m1")), torch.arange(3, 3 + _PROMPT)[None]
    with torch.no_grad():
        for layer in plain.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                ops.mx_quantize(layer.weight, "e2m1").dequantize(out=layer.weight.data)
        assert_close(packed(prompt).logits[0], [plain(prompt).logits[0]], 1e-4)  # sums run in another order
    ours, theirs = (_fastest([model, copy.deepcopy(model).bfloat16()], prompt) for model in (packed, plain))
    yield ours, theirs
