"""Writes random models of two layers to the working folder. Their heads have the sizes that the chips' kernels need."""

import tokenizers
import torch
import transformers

alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
by_bytes = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
by_bytes.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
by_bytes.decoder = tokenizers.decoders.ByteLevel()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_bytes, eos_token="<end>")

COMMON = {"vocab_size": 320, "num_hidden_layers": 2, "intermediate_size": 256, "eos_token_id": tokenizer.eos_token_id}
QWEN = COMMON | {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}
CONFIGS = {
    "qwen3": transformers.Qwen3Config(**QWEN),
    "qwen3-moe": transformers.Qwen3MoeConfig(**QWEN, **EXPERTS, num_experts=8),
    "deepseek-v3": transformers.DeepseekV3Config(
        **COMMON,
        **EXPERTS,
        hidden_size=1024,
        num_attention_heads=4,
        num_key_value_heads=4,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        num_nextn_predict_layers=0,
    ),
}


@torch.no_grad()
def route_by_token(model, experts=8):
    """A near tie between two experts would change a token wholly, in any two programs that round differently.

    So the first channels hold each token's own ranking of the experts, no layer writes to them, and routers read them.
    """
    embedding = model.get_input_embeddings().weight
    embedding.normal_(std=0.3)
    embedding[:, :experts] = -(1 + torch.rand(len(embedding), experts).argsort()) / 2
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter[..., :experts, :] = 0
        elif name.endswith("mlp.gate.weight"):
            parameter.zero_()[:, :experts] = 3 * torch.eye(experts)[torch.randperm(experts)]


for name, config in CONFIGS.items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # With the default weights, a token would hardly depend on those before it, and wrong attention would pass.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    route_by_token(model)
    model.bfloat16().save_pretrained(name)
    tokenizer.save_pretrained(name)
