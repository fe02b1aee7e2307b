"""llama.cpp as a peer, through `llama-cpp-python`, on the very codes and scales of one of our models."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uncann.mx.formats import BLOCK

NEEDS = "llama_cpp gguf"
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_LINEARS = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"} | {"attn_output": "self_attn.o_proj"}
_LINEARS |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}


def _blocks(layer: Any) -> Tensor:
    """A layer's weight as GGUF's blocks.

    A block of GGUF's is its scale, and 16 bytes that hold value j in the low nibble and j + 16 in the high.
    """
    nibbles = torch.stack([layer.codes & 15, layer.codes >> 4], -1).view(len(layer.codes), -1, 2, BLOCK // 2)
    return torch.cat([layer.scales[..., None], nibbles[:, :, 0] | nibbles[:, :, 1] << 4], -1).flatten(1)


def _write(model: Any, path: Path) -> None:
    import gguf

    config, kinds, writer = model.config, gguf.GGMLQuantizationType, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    embeddings = model.model.embed_tokens.weight.detach().bfloat16()  # and the head, which is tied
    writer.add_tensor("token_embd.weight", embeddings.view(torch.uint8).numpy(), raw_dtype=kinds.BF16)
    writer.add_tensor("output_norm.weight", model.model.norm.weight.detach().float().numpy())
    for index, layer in enumerate(model.model.layers):
        for theirs, ours in _NORMS.items():
            writer.add_tensor(f"blk.{index}.{theirs}.weight", layer.get_submodule(ours).weight.detach().float().numpy())
        for theirs, ours in _LINEARS.items():
            blocks = _blocks(layer.get_submodule(ours))
            if theirs in ("attn_q", "attn_k"):  # it rotates neighbours, where transformers pairs a head's halves
                blocks = blocks.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            writer.add_tensor(f"blk.{index}.{theirs}.weight", blocks.numpy(), raw_dtype=kinds.MXFP4)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


class LlamaCpp:
    """A Llama with MXFP4 layers and a tied head, in memory, on as many threads as PyTorch has."""

    def __init__(self, model: Any, context: int) -> None:
        import llama_cpp

        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        with tempfile.TemporaryDirectory() as folder:
            _write(model, path := Path(folder, "model.gguf"))
            self._model = llama_cpp.Llama(str(path), n_ctx=context, use_mmap=False, verbose=False, **threads)
        self._last_logits, self._size = llama_cpp.llama_get_logits_ith, model.config.vocab_size

    def _continue(self, tokens: list[int]) -> Any:
        self._model.eval(tokens)
        return np.ctypeslib.as_array(self._last_logits(self._model.ctx, -1), (self._size,))

    def read(self, prompt: Tensor) -> Tensor:
        """The last token's logits."""
        self._model.reset()
        return torch.tensor(self._continue(prompt.flatten().tolist()))

    def generate(self, prompt: Tensor, count: int) -> list[int]:
        tokens = [int(self.read(prompt).argmax())]
        while len(tokens) < count:
            tokens.append(int(self._continue(tokens[-1:]).argmax()))
        return tokens
