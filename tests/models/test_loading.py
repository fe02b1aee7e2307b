"""`load`, above all on obfuscated folders."""

import copy
import gc
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
import tokenizers
import torch
import transformers

from tests.models.obfuscated import BOTH, KEYS, PROSE, edit_json, greedy, make_store, save_plain
from tests.models.quantised import MOE, save_even
from tests.models.tiny import ARCHITECTURES
from uncann.models import Recipe, load, patch, vocabulary
from uncann.models.obfuscating import obfuscate
from uncann.obfuscation import Obfuscator, keys

# Sums over the hidden axis run in another order, which moves float32 logits of size 1 by a few roundings.
CLOSE = {"rtol": 0, "atol": 2e-5}
IDS = torch.arange(1, 25).view(2, 12)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("loading")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("UNCANN_KEY_DIR", make_store(root / "keys"))
        save_plain(root / "plain")
        obfuscate(root / "plain", root / "both", **BOTH, tp=2)
        obfuscate(root / "plain", root / "model", model_key=1, tp=2, cmd=2)
        yield root


@pytest.fixture(scope="module")
def plain(root):
    return load(root / "plain")


@pytest.fixture(scope="module")
def both(root):
    return load(str(root / "both"))


@torch.no_grad()
def logits(model, tokenizer):
    """Over the tokens in the order of their spellings."""
    order = [id for _, id in sorted(tokenizer.get_vocab().items())]
    return model(tokenizer(PROSE, return_tensors="pt").input_ids).logits[0, :, order]


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, BOTH | {"tp": 4, "coefficient": 0.6}),
        ("mistral", {}, {"data_key": 2}),
        ("qwen2", {"tie_word_embeddings": True}, BOTH | {"cmd": 2}),
        ("qwen3", {}, {"model_key": 1}),
    ],
    ids=ARCHITECTURES,
)
def test_it_works_with_its_keys_and_not_without(root, tmp_path, model_type, settings, options):
    obfuscate(save_plain(tmp_path / "plain", model_type, **settings), tmp_path / "out", **options)
    original, unlocked = load(tmp_path / "plain"), load(tmp_path / "out")
    torch.testing.assert_close(logits(*unlocked), logits(*original), **CLOSE)
    assert greedy(*unlocked) == greedy(*original)
    locked = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (logits(locked, original[1]) - logits(*original)).abs().max() > 1


@pytest.mark.parametrize("kind", ["model", "data"])
def test_an_absent_or_wrong_key_is_refused(root, tmp_path, monkeypatch, kind):
    others = {name: key for name, key in KEYS.items() if not name.startswith(kind)}
    monkeypatch.setenv("UNCANN_KEY_DIR", make_store(tmp_path / "keys", others))
    with pytest.raises(ValueError, match=f"{kind} key {BOTH[f'{kind}_key']} is not registered"):
        load(root / "both")
    keys.new(kind, BOTH[f"{kind}_key"])
    with pytest.raises(ValueError, match=f"{kind} key . must be the one that this model was obfuscated with"):
        load(root / "both")


def test_the_throw_away_key_does_not_stand_in_for_key_0(root, tmp_path):
    folder = shutil.copytree(root / "model", tmp_path / "copy")
    key = json.loads((folder / "obfuscation.json").read_text())["model_key"]
    edit_json(folder / "obfuscation.json", model_key=key | {"id": 0})
    with pytest.raises(ValueError, match="model key 0 must be the one"):
        load(folder)


def test_the_models_process_reads_no_key(root, plain, monkeypatch):
    monkeypatch.setattr(keys, "read", None)
    assert greedy(*load(root / "both")) == greedy(*plain)


def test_a_pass_makes_two_calls_for_all_its_slices(both, monkeypatch):
    calls, call = [], Obfuscator.__call__
    monkeypatch.setattr(Obfuscator, "__call__", lambda self, x: calls.append(x.shape) or call(self, x))
    both[0](IDS)
    assert calls == [(2, 12, 64)] * 2


def test_connections_last_as_long_as_the_model_and_its_copies(root):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    model = load(root / "model")[0]
    twin, expected = copy.deepcopy(model), model(IDS).logits.detach()
    del model
    gc.collect()
    assert torch.equal(twin(IDS).logits, expected) and len(os.listdir("/dev/fd")) > before
    del twin
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= before + 1  # the service's control socket, if this started it


def test_chat_templates_and_padded_batches(plain, both):
    def chat(model, tokenizer):
        chats = [[{"role": "user", "content": text}] for text in ("the mat <tool> é", "dog")]
        prompt = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
        ids = model.generate(**prompt, max_new_tokens=6, do_sample=False)
        return ids, [tokenizer.batch_decode(ids, skip_special_tokens=skip) for skip in (False, True)]

    (ids, texts), (plain_ids, plain_texts) = chat(*both), chat(*plain)
    assert texts == plain_texts and "<tool> é<think></s>" in texts[0][0] and "<think>" in texts[1][0]
    special = torch.isin(plain_ids, torch.tensor([0, 266]))
    assert torch.equal(ids[special], plain_ids[special]) and (ids != plain_ids)[~special].float().mean() > 0.9


def test_streaming_and_stop_strings(plain, both):
    whole = greedy(*plain, count=24)
    text = plain[1].convert_tokens_to_string([token for token in whole if token])  # the padding rows have no spelling
    stop = next(char for char in text[12:] if char.isascii() and char.isprintable())

    def stream(model, tokenizer):
        streamer = transformers.TextIteratorStreamer(tokenizer)
        return greedy(model, tokenizer, count=24, streamer=streamer, stop_strings=stop, tokenizer=tokenizer), [
            *streamer
        ]

    tokens, pieces = stream(*both)
    assert (tokens, pieces) == stream(*plain) and len(tokens) < len(whole) and "".join(pieces).endswith(stop)


def test_ids_in_the_generation_config_keep_their_meaning(root, plain, tmp_path):
    folder = shutil.copytree(root / "plain", tmp_path / "plain")
    first = plain[1].convert_tokens_to_ids(greedy(*plain, count=1)[-1])
    biases = [[[50], 50.0], [[50, 51], 99.0]]
    cases = [
        {"suppress_tokens": [first]},
        {"bad_words_ids": [[first]]},
        {"sequence_bias": biases, "eos_token_id": [51]},
    ]
    for settings in cases:
        (folder / "generation_config.json").write_text(json.dumps(settings))
        kept = obfuscate(folder, tmp_path / "out", **BOTH, overwrite=True).manifest.keep
        assert greedy(*plain) != (tokens := greedy(*load(tmp_path / "out"))) == greedy(*load(folder))
    assert 51 in kept and tokens[-2:] == plain[1].convert_ids_to_tokens([50, 51])


def test_a_unigram_tokenizer_is_renumbered():
    pieces = [("a", -1.0), ("<unk>", 0.0), ("b", -2.0), ("ab", -1.5), ("c", -3.0)]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=1))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.add_tokens(["<think>"])
    before, table = tokenizer.encode("cab<think>ba?"), [4, 2, 5, 1, 3, 0]
    vocabulary.renumber_tokenizer(tokenizer, table)
    assert set(before) == set(range(6)) and tokenizer.encode("cab<think>ba?") == [table[id] for id in before]


def test_it_combines_with_patch(root, plain):
    model, tokenizer = load(root / "both")
    assert greedy(patch(model), tokenizer) == greedy(*plain)
    ours, theirs = (patch(load(root / name)[0], Recipe("e2m1"))(IDS).logits for name in ("model", "plain"))
    torch.testing.assert_close(ours, theirs, **CLOSE)  # under cmd 2, the codes are the same


def test_the_embedding_and_the_head_can_be_resized_replaced_or_wrapped(root, plain):
    model, expected = load(root / "model")[0], plain[0](IDS).logits
    model.resize_token_embeddings(280, mean_resizing=False)
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(model.get_input_embeddings().weight))
    torch.testing.assert_close(model(IDS).logits[..., :272], expected, **CLOSE)
    model.set_output_embeddings(torch.nn.Sequential(model.get_output_embeddings()))
    torch.testing.assert_close(copy.deepcopy(model)(IDS).logits[..., :272], expected, **CLOSE)


def test_gradients_pass_both_calls(root):
    def gradient(name):
        model = load(root / name)[0]
        model(IDS, labels=IDS).loss.backward()
        return model.get_input_embeddings().weight.grad.sort().values

    torch.testing.assert_close(gradient("model"), gradient("plain"), **CLOSE)


def test_dtypes(root, plain):
    assert plain[0].dtype == torch.float32 and not plain[0].training
    assert load(root / "both", dtype=torch.bfloat16)[0](IDS).logits.dtype == torch.bfloat16


def test_a_mixture_of_experts_keeps_the_checkpoints_dtype(tmp_path):
    assert load(save_even(tmp_path, "qwen3_moe", num_hidden_layers=1, **MOE))[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "value"),
    [("dtype", torch.int8), ("dtype", "float32"), ("device", "warp"), ("device", "cuda:99"), ("group", 2)],
)
def test_bad_arguments_are_named(root, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        load(root / "both", **{name: value})


@pytest.mark.slow
def test_it_compiles_whole(both):
    with torch.no_grad():
        compiled = torch.compile(both[0], backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(IDS, use_cache=False).logits, both[0](IDS).logits, **CLOSE)


RANK = """
import sys, pytest, torch, torch.distributed as dist
from uncann.models import load
from uncann.obfuscation import Obfuscator

def run(folder, **options):
    model, tokenizer = load(f"{sys.argv[1]}/{folder}", **options)
    ids = tokenizer("the cat sat", return_tensors="pt").input_ids
    output = model(ids, labels=ids)
    output.loss.backward()
    return output.logits, model.get_input_embeddings().weight.grad, model.generate(ids, max_new_tokens=8)

dist.init_process_group("gloo")
opened, initialise = [], Obfuscator.__init__
Obfuscator.__init__ = lambda self, *args, **options: opened.append(args[:2]) or initialise(self, *args, **options)
rank = dist.get_rank()
for folder, first_slice in {"tp2": (32, rank), "tp4": (16, 2 * rank)}.items():
    alone = run(folder)
    opened.clear()
    assert all(map(torch.equal, run(folder, group=dist.group.WORLD), alone))
    assert opened == [first_slice, (1, 0)], opened
for folder, message in {"tp1": "group's size must divide", "data": "group must be None"}.items():
    with pytest.raises(ValueError, match=message):
        run(folder, group=dist.group.WORLD)
dist.destroy_process_group()
print("agreed")
"""


@pytest.mark.slow
def test_two_ranks_under_torchrun_agree_with_one_process(root, tmp_path):
    for tp in (1, 2, 4):
        obfuscate(root / "plain", tmp_path / f"tp{tp}", **BOTH, tp=tp)
    obfuscate(root / "plain", tmp_path / "data", data_key=2)
    (tmp_path / "rank.py").write_text(RANK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", tmp_path / "rank.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.count("agreed") == 2 and done.returncode == 0, done.stderr


@pytest.mark.slow
def test_with_a_daemon_that_dies_a_pass_raises_and_loading_again_works(root, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    monkeypatch.setenv("UNCANN_KEY_SOCKET", "socket")
    with subprocess.Popen([sys.executable, "-m", "uncann", "key", "serve"], stdout=subprocess.DEVNULL) as daemon:
        try:
            while not os.path.exists("socket") and daemon.poll() is None:
                time.sleep(0.2)
            with monkeypatch.context() as client:
                client.setenv("UNCANN_KEY_DIR", str(tmp_path / "none"))
                model, tokenizer = load(root / "both")
            assert greedy(model, tokenizer) == greedy(*plain)
        finally:
            daemon.kill()
    with pytest.raises(ConnectionError):
        model(IDS)
    monkeypatch.delenv("UNCANN_KEY_SOCKET")
    assert greedy(*load(root / "both")) == greedy(*plain)
