"""Small random models, made without the hub."""

import tokenizers
import torch
import transformers

ARCHITECTURES = ["llama", "mistral", "qwen2", "qwen3"]


def tiny_model(model_type="llama", **settings):
    sizes = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 3, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    special = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(model_type, **sizes | special | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # norms of ones and biases of zeros would hide a mix-up
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def byte_tokenizer(*, adds_start=False):
    alphabet = ["<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    if adds_start:
        core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
