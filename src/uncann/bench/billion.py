"""A Llama of a billion random weights in MXFP4: reading a prompt and decoding, beside transformers and llama.cpp."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uncann import ops
from uncann.bench import llama_cpp_peer
from uncann.bench.machine import HAS_BFLOAT16
from uncann.bench.ratios import Pair, Ratio
from uncann.bench.timing import fastest

SIZES = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
_PROMPT, _NEW_TOKENS = 512, 64
# Rounding to bfloat16, or llama.cpp's to int8, moves the logits by a few hundredths. A mix-up would by more than 1.
_TOLERANCE = 0.1


@torch.no_grad()
def llama(dtype: torch.dtype, sizes: dict[str, Any] = SIZES) -> Any:
    """A Llama whose linear layers hold MXFP4 values.

    Drawing a billion numbers is slow, so the layers overlap in one draw.
    """
    import transformers

    config = transformers.LlamaConfig(**sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    count = config.vocab_size * config.hidden_size + len(list(model.parameters()))
    draw = 0.02 * torch.randn(count, generator=torch.Generator().manual_seed(0))
    for index, (name, weight) in enumerate(model.named_parameters()):
        values = draw[index : index + weight.numel()].view(weight.shape) if weight.ndim == 2 else torch.ones(1)
        weight.copy_(ops.mx_quantize(values, "e2m1").dequantize() if "_proj" in name else values.bfloat16())
    return model.eval()


def _packed() -> Any:
    from uncann.models import Recipe, patch

    return patch(llama(torch.bfloat16), Recipe("e2m1"))


def _prompt(count: int) -> Tensor:
    return torch.arange(3, 3 + count)[None]


@torch.no_grad()
def _read(model: Any, count: int = _PROMPT) -> Tensor:
    return model(_prompt(count), logits_to_keep=1).logits[0, -1].float()


def check_logits(ours: Tensor, theirs: Tensor) -> None:
    if not (error := (ours - theirs).norm() / theirs.norm()) < _TOLERANCE:
        raise AssertionError(f"the logits differ by {error:.3f} of their norm")


def _generating(model: Any, expected: Tensor) -> Callable[[], Any]:
    """A call that decodes. `expected` are the logits after 8 tokens, which it must reach one token at a time."""
    with torch.no_grad():
        check_logits(model(_prompt(8)[:, 7:], None, None, model(_prompt(7))[1]).logits[0, -1].float(), expected)
    model.generation_config.eos_token_id = None  # as for llama.cpp, no token ends the text
    return partial(model.generate, _prompt(1), max_new_tokens=_NEW_TOKENS, do_sample=False, pad_token_id=0)


def _prompt_beside_transformers() -> Pair:
    ours, theirs = _packed(), fastest([partial(_read, llama(dtype)) for dtype in (torch.bfloat16, torch.float32)])
    check_logits(_read(ours), theirs())
    yield partial(_read, ours), theirs


def _prompt_beside_llama_cpp() -> Pair:
    theirs = partial(llama_cpp_peer.LlamaCpp(ours := _packed(), _PROMPT).read, _prompt(_PROMPT))
    check_logits(_read(ours), theirs())
    yield partial(_read, ours), theirs


def _decoding_beside_llama_cpp() -> Pair:
    theirs = llama_cpp_peer.LlamaCpp(ours := _packed(), _PROMPT)
    yield _generating(ours, theirs.read(_prompt(8))), partial(theirs.generate, _prompt(1), _NEW_TOKENS)


def _decoding_beside_reading() -> Pair:
    ours = _packed()
    floats = torch.ones(sum(tensor.nbytes for tensor in (*ours.parameters(), *ours.buffers())) // 4)
    yield _generating(ours, _read(ours, 8)), lambda: [floats.sum() for _ in range(_NEW_TOKENS)]


def ratios() -> list[Ratio]:
    prompt, decode = f"prompt MXFP4 Llama-1B {_PROMPT}", f"decode MXFP4 Llama-1B {_NEW_TOKENS}"
    both = f"transformers {llama_cpp_peer.NEEDS}"
    return [
        Ratio(prompt, "bfloat16 or float32", 1 / 0.9, _prompt_beside_transformers, "transformers"),
        Ratio(f"{prompt} llama.cpp", "llama.cpp", 1.0 if HAS_BFLOAT16 else None, _prompt_beside_llama_cpp, both),
        Ratio(decode, "a sum of as many bytes", 1 / 0.8, _decoding_beside_reading, "transformers"),
        Ratio(f"{decode} llama.cpp", "llama.cpp", 1 / 1.1, _decoding_beside_llama_cpp, both),
    ]
