"""What the rotation costs: the fused norm and decoding, each beside the same without it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from uncann import ops
from uncann.bench import inputs, machine
from uncann.bench.billion import SIZES, check_logits, llama
from uncann.bench.compare import assert_same_bits, leaves
from uncann.bench.npu_device import SMOLLM2_135M
from uncann.bench.ratios import Pair, Ratio
from uncann.mx import reference
from uncann.mx.formats import FormatName

_NORM_TARGET, _DECODING_TARGET = 1.1, 1.05
_CHECKED = slice(None, None, 61)
_NEW_TOKENS = 32


def _norm(fmt: FormatName, tokens: int, hidden: int, device: torch.device) -> Pair:
    with device:
        x, residual = (inputs.normal(tokens, hidden, dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
        gamma = inputs.norm_weight(hidden, x.dtype)
    plain = partial(ops.add_rms_norm_mx_quant, x, residual, gamma, fmt=fmt)
    options = (None, 1e-6, fmt, "floor", "rint")
    for rotate in (False, True):
        expected = reference.add_rms_norm_mx_quant(x[_CHECKED], residual[_CHECKED], gamma, *options, rotate)
        assert_same_bits([tensor[_CHECKED] for tensor in leaves(plain(rotate=rotate))], expected)
    yield partial(plain, rotate=True), plain


@torch.no_grad()
def _generating(sizes: dict[str, Any], activations: FormatName | None, *, rotate: bool) -> Callable[[], Any]:
    """Decoding, once a token's logits are those that the modules give, which a hook makes the model run."""
    from uncann.models import Recipe, patch

    model = patch(llama(torch.bfloat16, sizes), Recipe("e2m1", activations, rotate=rotate))
    token = torch.tensor([[3]])
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        expected = model(token).logits.float()
    check_logits(model(token).logits.float(), expected)
    model.generation_config.eos_token_id = None
    return partial(model.generate, token, max_new_tokens=_NEW_TOKENS, do_sample=False, pad_token_id=0)


def _decoding(sizes: dict[str, Any], activations: FormatName | None) -> Pair:
    yield _generating(sizes, activations, rotate=True), _generating(sizes, activations, rotate=False)


def ratios(device: torch.device) -> list[Ratio]:
    """The targets are a CPU's."""
    on_cpu, found = not machine.is_gpu(device), []
    formats: dict[str, FormatName] = {"MXFP8": "e4m3", "MXFP4": "e2m1"}
    for tokens, hidden in ((4096, 7168), (64, 4096), (1, 4096)) if on_cpu else ((16384, 7168),):
        for name, fmt in formats.items():
            pair, target = partial(_norm, fmt, tokens, hidden, device), _NORM_TARGET if on_cpu else None
            found.append(Ratio(f"rotated norm {name} {tokens}x{hidden}", "unrotated", target, pair))
    schemes: dict[str, FormatName | None] = {"W4": None, "W4A4": "e2m1"}
    for model, sizes in {"SmolLM2-135M": SMOLLM2_135M, "Llama-1B": SIZES}.items() if on_cpu else ():
        for name, activations in schemes.items():
            pair = partial(_decoding, sizes, activations)
            found.append(Ratio(f"rotated tokens {name} {model}", "unrotated", _DECODING_TARGET, pair, "transformers"))
    return [ratio for ratio in found if ratio.available]
