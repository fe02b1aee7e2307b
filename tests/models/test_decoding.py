"""The short way for one token gives what the modules give, and is taken only where nothing could tell."""

import copy
import functools
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from uncann.models import Recipe, decoding, patch
from uncann.runtime.cpu import threads

IDS = torch.arange(3, 43).view(2, 20)
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 3, "head_dim": 24}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [1]}


def make(model_type="llama", recipe=Recipe("e2m1"), dtype=torch.float32, **settings):  # noqa: B008
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # norms and biases start alike
    return patch(model, recipe)


@torch.no_grad()
def decode(model, mask=None, ids=IDS):
    """The logits of the last four tokens, one at a time."""
    cache, logits = transformers.DynamicCache(config=model.config), []
    for start, stop in ((0, 16), *((index, index + 1) for index in range(16, 20))):
        logits.append(model(ids[:, start:stop], None if mask is None else mask[:, :stop], None, cache).logits)
    return torch.cat(logits[1:], 1)


def the_long_way(model, *args):
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        return decode(model, *args)


def plans(model):
    return decoding._THREAD.plans.get(model.model, (None, None))[1]


def assert_alike(found, expected, tolerance=1e-5):
    """Attention and plain layers sum in another order."""
    assert (found - expected).float().norm() <= tolerance * expected.float().norm()


@pytest.mark.parametrize(
    ("model_type", "recipe", "settings", "own_attention"),
    [
        ("llama", Recipe("e2m1"), {"attention_bias": True, "mlp_bias": True}, True),
        ("llama", Recipe("e4m3", skip=["k_proj", "layers.1"]), {"attention_bias": True}, True),
        ("llama", Recipe("e2m1", "e4m3", skip=["up_proj"]), {}, True),
        ("llama", Recipe("e2m1"), {"attn_implementation": "eager"}, False),
        ("qwen2", Recipe("e2m1"), {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, False),
        ("qwen3", Recipe("e2m1", "e2m1"), {}, True),
        ("qwen3_moe", Recipe("e2m1"), MOE, True),
        ("mistral", Recipe("e2m1"), {"sliding_window": 7}, False),
    ],
)
def test_the_short_way_gives_what_the_modules_do(model_type, recipe, settings, own_attention):
    model = make(model_type, recipe, **settings)
    assert_alike(decode(model), the_long_way(model))
    assert list(plans(model)) == [own_attention]


def test_with_padding_it_gives_the_modules_bits():
    """Attention is then transformers' own. Rotary and SwiGLU round where it does."""
    model, mask = make(dtype=torch.bfloat16), torch.ones_like(IDS).index_fill_(1, torch.tensor([0, 1]), 0)
    assert torch.equal(decode(model, mask), the_long_way(model, mask)) and list(plans(model)) == [False]


@pytest.mark.parametrize("activations", [None, "e4m3"])
def test_a_rotated_model_is_near_the_plain_one_either_way(activations):
    sizes = {"dtype": torch.bfloat16, "intermediate_size": 96, "initializer_range": 0.02}
    model = make(recipe=Recipe("e4m3", activations, skip=["layers.1.mlp.up_proj"], rotate=True), **sizes)
    mask = torch.ones_like(IDS).index_fill_(1, torch.tensor([0, 1]), 0)
    found = decode(model, mask)
    assert torch.equal(found, the_long_way(model, mask)) and list(plans(model)) == [False]
    # E4M3 moves each product by 3 to 4%, and there are a dozen in a row. A missing rotation moves it by all of itself.
    assert_alike(found, decode(make(recipe=None, **sizes), mask), 0.2)
    model.model.layers[1].mlp.gate_proj.rotate = False
    assert torch.equal(decode(model, mask), the_long_way(model, mask))


def test_a_token_is_one_call_for_the_layers_and_one_for_the_head(monkeypatch, set_threads):
    set_threads(2)
    model, calls, run = make(hidden_size=512, intermediate_size=1024), [], threads.run_parallel
    expected = decode(model)
    monkeypatch.setattr(threads, "run_parallel", lambda *args: (calls.append(args), run(*args)))
    assert torch.equal(decode(model), expected) and len(calls) == 4
    monkeypatch.setattr(threads, "_forked", True)  # without OpenMP, launch by launch
    assert torch.equal(decode(model), expected)
    set_threads(1)
    assert torch.equal(decode(model), expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate(options):
    model, options = make(), {"max_new_tokens": 6, "do_sample": False, "disable_compile": True} | options
    with torch.inference_mode():
        found = model.generate(IDS[:1], **options)
    assert plans(model) and torch.equal(found, model.generate(IDS[:1], **options))
    model.model.layers[0].register_forward_hook(lambda *_: None)
    assert torch.equal(found, model.generate(IDS[:1], **options))


@pytest.mark.parametrize("name", ["layers.2", "layers.1.self_attn", "layers.0.mlp.act_fn", "layers.1.mlp.up_proj"])
def test_a_hook_that_comes_later_sees_every_call(name):
    model, seen = make(), []
    decode(model)
    model.model.get_submodule(name).register_forward_pre_hook(lambda *_: seen.append(1))
    decode(model)
    assert len(seen) == 5


def test_hidden_states_are_each_layers_own():
    model = make()
    decode(model)
    out = model.generate(IDS[:1], max_new_tokens=2, output_hidden_states=True, return_dict_in_generate=True)
    assert len({float(state.sum()) for state in out.hidden_states[-1]}) == 4


def halve_rotary(model, monkeypatch):
    home = transformers.models.llama.modeling_llama
    halved = functools.wraps(home.apply_rotary_pos_emb)(lambda q, k, *_: (q / 2, k))
    monkeypatch.setattr(home, "apply_rotary_pos_emb", halved)


def replace_attention(model, monkeypatch):
    sdpa = (functions := transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS)["sdpa"]
    halved = functools.wraps(sdpa)(lambda attn, query, *args, **kwargs: sdpa(attn, query / 2, *args, **kwargs))
    monkeypatch.setitem(functions._global_mapping, "sdpa", halved)


def replace_update(model, monkeypatch):
    update = transformers.DynamicCache.update
    monkeypatch.setattr(
        transformers.DynamicCache, "update", lambda cache, key, *a, **k: update(cache, key / 2, *a, **k)
    )


class Skipped(torch.nn.Module):
    def forward(self, x, **_):
        return x


CHANGES = {
    "in place": lambda model, _: model.model.layers[1].mlp.up_proj.scales.add_(1),
    "data": lambda model, _: setattr(model.model.layers[1].input_layernorm.weight, "data", torch.ones(128)[::2]),
    "state": lambda model, _: model.load_state_dict(make(initializer_range=0.1).state_dict(), assign=True),
    "module": lambda model, _: setattr(model.model.layers[2].mlp, "act_fn", torch.nn.GELU().eval()),
    "forward": lambda model, _: setattr(model.model.layers[0].mlp, "forward", torch.neg),
    "layers": lambda model, _: setattr(model.config, "num_hidden_layers", 2),
    "scaling": lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "rotary": halve_rotary,
    "attention": replace_attention,
    "cache": replace_update,
    "layer": lambda model, _: model.model.layers.__setitem__(2, Skipped()),
    "head": lambda model, patch: patch.setattr(torch.nn.Linear, "forward", lambda head, x: -x @ head.weight.T),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_counts_at_once(change, monkeypatch):
    before = decode(model := make())
    change(model, monkeypatch)
    assert_alike(after := decode(model), the_long_way(model))
    assert (after - before).norm() > 0.01 * before.norm()


def test_a_weight_that_has_lost_its_memory_is_refused():
    decode(model := make())
    cache = transformers.DynamicCache()
    with torch.no_grad():
        model(IDS, None, None, cache)
        model.model.layers[1].mlp.down_proj.codes.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed or shrunk"):
            model(IDS[:, :1], None, None, cache)


def test_a_layer_that_is_called_alone_does_its_own_work():
    model, x = make(), torch.randn(1, 1, 64)
    tables = model.model.rotary_emb(x, torch.zeros(1, 1, dtype=torch.long))
    with torch.no_grad():
        assert not torch.equal(model.model.layers[0](x, position_embeddings=tables), x)


def test_copies_and_threads_have_buffers_of_their_own():
    expected = [decode(model := make(), None, IDS + shift) for shift in range(2)]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(decode(twin), expected[0]) and plans(twin)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda shift: decode(model, None, IDS + shift), [0, 1] * 4)
        assert all(map(torch.equal, found, expected * 4))


def test_a_plan_keeps_neither_the_model_nor_its_weights_alive():
    decode(model := make())
    linear = model.model.layers[0].mlp.up_proj
    codes, decoder = weakref.ref(linear.codes.untyped_storage()), weakref.ref(model.model)
    linear.codes = linear.codes.clone()
    assert codes() is None
    del model, linear
    gc.collect()
    assert decoder() is None


def test_a_layer_that_is_compiled_in_place_runs():
    expected = decode(model := make())
    model.model.layers[1].compile(backend="eager")
    assert_alike(decode(model), expected)


def test_the_decoder_and_the_head_can_still_be_inspected_copied_and_scripted():
    model, x = make(), torch.ones(1, 64)
    assert "input_ids" in inspect.signature(model.model.forward).parameters
    (twin := copy.copy(model.lm_head))._parameters = {"weight": torch.nn.Parameter(torch.ones(2, 64)), "bias": None}
    with torch.no_grad():
        assert twin(x).tolist() == [[64, 64]]
        torch.testing.assert_close(torch.jit.script(model.lm_head)(x), model.lm_head(x))


def test_the_head_keeps_its_gradient():
    model = make()
    model.lm_head(torch.ones(1, 64)).sum().backward()
    assert torch.equal(model.lm_head.weight.grad, torch.ones(96, 64))
