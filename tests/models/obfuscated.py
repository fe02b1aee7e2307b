"""Small checkpoints to obfuscate, and keys to do it with."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers

from tests.models.tiny import tiny_model

PROSE = "the cat sat on the mat, and then the dog sat on the cat"
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}<think></s>{% endfor %}"
KEYS = {"model-1": bytes(range(32)), "data-2": bytes(range(32, 64)), "model-3": bytes(32), "data-3": bytes(32)}
BOTH = {"model_key": 1, "data_key": 2}


def make_store(folder, keys=KEYS):
    folder.mkdir(mode=0o700)
    for name, key in keys.items():
        (folder / f"{name}.key").touch(0o600)
        (folder / f"{name}.key").write_bytes(key)
    return str(folder)


def chat_tokenizer():
    """With merges, and as in Qwen's, added tokens past the vocabulary's end, of which some are not special."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([PROSE], vocab_size=264, special_tokens=["<s>"], show_progress=False)
    core = tokenizers.Tokenizer.from_str(core.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", pad_token="<s>")
    tokenizer.add_tokens(["<think>", "<tool>"])
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def save_plain(folder, model_type="llama", dtype=torch.float32, shard="60KB", **settings):
    torch.manual_seed(0)
    model = tiny_model(model_type, **{"vocab_size": 272, "num_hidden_layers": 2} | settings)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    chat_tokenizer().save_pretrained(folder)
    return folder


def tensors(folder):
    shards = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def greedy(model, tokenizer, /, text="the cat", count=8, **options):
    """As tokens' spellings, which are the same under any numbering."""
    prompt = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    ids = model.generate(**prompt, max_new_tokens=count, do_sample=False, **options)[0]
    return tokenizer.convert_ids_to_tokens(ids.tolist())
