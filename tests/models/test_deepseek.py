"""A small random DeepSeek-V4, patched, against itself. In float32, within 1e-4 of the largest entry."""

import copy

import pytest
import torch
import transformers

from uncann.bench.compare import assert_close
from uncann.models import Recipe, patch

TOKENS = torch.arange(2 * 21).view(2, 21) * 7 % 100


def tiny_deepseek(**settings):
    sizes = {"vocab_size": 100, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16, "sliding_window": 8}
    sizes |= {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_topk": 8,
    }
    config = transformers.AutoConfig.for_model(
        "deepseek_v4", **sizes | settings, initializer_range=0.1, eos_token_id=None
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # scales of one and biases of zero would hide a mix-up
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
        for name, table in model.named_buffers():
            if name.endswith(
                "tid2eid"
            ):  # zeros would send a token to one expert twice, and leave the router no gradient
                table.copy_(torch.rand(len(table), 4).argsort()[:, :2])
    return model


@pytest.mark.parametrize("settings", [{}, {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "rms_norm_eps": 0.01}])
def test_logits_and_gradients(settings):
    original = tiny_deepseek(**settings)
    patched = patch(copy.deepcopy(original))
    assert list(patched.state_dict()) == list(original.state_dict())
    ours, theirs = (model(TOKENS, labels=TOKENS, output_hidden_states=True) for model in (patched, original))
    assert_close([ours.logits, *ours.hidden_states], [theirs.logits, *theirs.hidden_states], 1e-4)
    (ours.loss + theirs.loss).backward()
    for mine, other in zip(patched.parameters(), original.parameters(), strict=True):
        assert (mine.grad is None) == (other.grad is None)
        if other.grad is not None:
            assert_close(mine.grad, other.grad, 1e-4)


def test_our_operators_run():
    model = patch(patch(tiny_deepseek()))
    with torch.profiler.profile() as profile, torch.no_grad():
        model(TOKENS)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert [counts[f"uncann::mhc_{name}"] for name in ("pre_sinkhorn", "post", "head")] == [8, 8, 1]


def test_generation_checkpointing_and_saving(tmp_path):
    original = tiny_deepseek()
    patched = patch(copy.deepcopy(original))
    assert torch.equal(
        *(model.generate(TOKENS[:1], max_new_tokens=6, do_sample=False) for model in (patched, original))
    )
    patched.save_pretrained(tmp_path)
    torch.testing.assert_close(
        type(original).from_pretrained(tmp_path).state_dict(), original.state_dict(), rtol=0, atol=0
    )
    found = []
    for enable in (patched.train, patched.gradient_checkpointing_enable):
        enable()
        found.append(torch.autograd.grad(patched(TOKENS, labels=TOKENS).loss, patched.model.layers[1].ffn_hc.fn))
    assert_close(*found)


def test_a_bfloat16_checkpoint_keeps_float32_connections(tmp_path):
    original = tiny_deepseek()
    original.save_pretrained(tmp_path)
    narrow = type(original).from_pretrained(tmp_path, dtype=torch.bfloat16)
    with torch.no_grad():
        exact, theirs, ours = original(TOKENS).logits, narrow(TOKENS).logits, patch(narrow)(TOKENS).logits
    # The median, since a rounding can send a token to another expert.
    assert ours.dtype == theirs.dtype and (ours - exact).abs().median() < 1.25 * (theirs - exact).abs().median()


def test_a_refusal_leaves_the_model_alone():
    model = tiny_deepseek()
    before = repr(model)
    with pytest.raises(ValueError, match="skip must name linear layers"):
        patch(model, Recipe("e4m3", skip=["dwon_proj"]))
    model.model.layers[-1].ffn_hc.forward = print
    with pytest.raises(ValueError, match=r"layers\.3\.ffn_hc must have its own forward"):
        patch(model, Recipe("e4m3"))
    assert repr(model) == before and "forward" not in vars(model.model.layers[0])
    with pytest.raises(ValueError, match=r"hc_mult must be from 1 to 8, got 9"):
        patch(tiny_deepseek(hc_mult=9))


def test_a_layer_takes_its_arguments_by_position():
    model, calls = patch(tiny_deepseek()), []
    layer = model.model.layers[0]
    layer.register_forward_hook(lambda _, args, kwargs, output: calls.append((args, kwargs, output)), with_kwargs=True)
    model(TOKENS, use_cache=False)
    args, kwargs, output = calls[0]
    names = ("input_ids", "attention_mask", "position_ids", "cache", "position_embeddings")
    assert torch.equal(layer(*args, *(kwargs[name] for name in names)), output)
