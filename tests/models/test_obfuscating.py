"""The conversion, both ways, and the stored format."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.models.obfuscated import BOTH, KEYS, contents, edit_json, greedy, make_store, save_plain, tensors
from tests.support import run_python
from uncann import mx_quantize
from uncann.models import load
from uncann.models.manifest import read_manifest
from uncann.models.obfuscating import obfuscate, restore
from uncann.obfuscation import derivation

STORED = Path(__file__).parents[1] / "data" / "obfuscated-v1"


@pytest.fixture(autouse=True)
def _store(tmp_path, monkeypatch):
    monkeypatch.setenv("UNCANN_KEY_DIR", make_store(tmp_path / "keys"))


def test_each_tensor_takes_the_documented_order(tmp_path):
    plain = save_plain(tmp_path / "plain", attention_bias=True, mlp_bias=True)
    manifest = obfuscate(plain, tmp_path / "out", **BOTH, tp=2, coefficient=0.5, keep=[9]).manifest
    assert (manifest.tokens, manifest.keep) == (267, [0, 9, 266])
    key = KEYS["model-1"]
    outer = derivation.shuffle(key, "outer", 64, 1)
    inner = outer[np.concatenate([derivation.swap(key, 32, rank, 1, 0.5) + 32 * rank for rank in (0, 1)])]
    moved = [*derivation.tokens(KEYS["data-2"], 267, manifest.keep), *range(267, 272)]
    after = tensors(tmp_path / "out")
    for name, before in tensors(plain).items():
        module, kind = name.split(".")[-2:]
        if module in ("embed_tokens", "lm_head"):
            assert torch.equal(after[name][moved], before[:, outer]), name
        elif module in ("o_proj", "down_proj") or module.endswith("norm"):
            assert torch.equal(after[name], before[inner]), name
        else:
            assert torch.equal(after[name], before[:, inner] if kind == "weight" else before), name


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, BOTH | {"tp": 2, "cmd": 2}), (torch.float16, {"model_key": 1}), (torch.float32, {"data_key": 2})],
)
def test_restoring_gives_back_every_byte_of_every_file(tmp_path, dtype, options):
    plain = save_plain(tmp_path / "plain", "qwen3", dtype)
    for path in plain.glob("*.safetensors"):  # any bits at all, NaNs with payloads among them
        shard = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
        for tensor in shard.values():
            tensor.view(torch.uint8).random_(256)
        safetensors.torch.save_file(shard, path, {"format": "pt"})
    before = contents(plain)
    assert obfuscate(plain, tmp_path / "out", **options).shards > 1
    restore(tmp_path / "out", tmp_path / "back")
    assert contents(tmp_path / "back") == before == contents(plain)
    assert not any(
        key in data for key in (KEYS["model-1"], KEYS["data-2"]) for data in contents(tmp_path / "out").values()
    )


def test_with_cmd_2_quantising_commutes_with_obfuscating(tmp_path, monkeypatch):
    monkeypatch.setenv("UNCANN_BACKEND", "reference")
    plain = save_plain(tmp_path / "plain", hidden_size=128)

    def values(folder):
        weight = tensors(folder)["model.layers.0.mlp.up_proj.weight"]
        return mx_quantize(weight, "e2m1").dequantize().sort().values

    for cmd in (1, 2):
        obfuscate(plain, tmp_path / str(cmd), model_key=1, tp=2, cmd=cmd)
        assert torch.equal(values(tmp_path / str(cmd)), values(plain)) == (cmd == 2)


def test_tensors_as_other_writers_save_them(tmp_path):
    """A tied pair under the head's name alone, rotary frequencies, and no metadata."""
    plain = save_plain(tmp_path / "plain", shard="1GB", tie_word_embeddings=True)
    expected = greedy(*load(plain))
    weights = {name.replace("model.embed_tokens", "lm_head"): value.clone() for name, value in tensors(plain).items()}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.rand(8)
    safetensors.torch.save_file(weights, plain / "model.safetensors")
    obfuscate(plain, tmp_path / "out", **BOTH)
    assert greedy(*load(tmp_path / "out")) == expected


def test_a_checkpoint_from_the_first_release_runs_and_restores(tmp_path):
    assert greedy(*load(STORED, dtype=torch.float32)) == ["the", "Ġ", "cat", "Ã", "s", "ĵ", "ĭ", "&", "[", "[", "z"]
    restore(STORED, tmp_path / "back")
    weights = b"".join(t.view(torch.uint8).numpy().tobytes() for _, t in sorted(tensors(tmp_path / "back").items()))
    assert hashlib.sha256(weights).hexdigest() == "1773013c0a56b3a4fc09e00b9833e4827fa2623a9fafd8e65542784de0d51ff4"


def test_a_manifest_survives_an_editor_and_new_fields(tmp_path):
    record = json.loads((STORED / "obfuscation.json").read_text()) | {"note": "é"}
    text = json.dumps(record, indent=4, ensure_ascii=False)
    (tmp_path / "obfuscation.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_manifest(tmp_path) == read_manifest(STORED)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "obf-v2"}, "newer uncann"),
        ({"tp": 0}, "tp must be"),
        ({"tp": 3}, "equal slices"),
        ({"cmd": True}, "cmd must be"),
        ({"coefficient": "1"}, "coefficient must be"),
        ({"coefficient": float("nan")}, "coefficient must be"),
        ({"tokens": 2**40}, "tokens must be"),
        ({"tokens": 300}, "must be this model's"),
        ({"hidden_size": 64}, "must be this model's"),
        ({"keep": [-1]}, "each of keep"),
        ({"keep": None}, "keep must be a list"),
        ({"model_key": 1}, "model_key must be null, or"),
        ({"data_key": {"id": "../2", "check": "0" * 32}}, "data_key's id"),
        ({"model_key": None, "data_key": None}, "got neither"),
    ],
)
def test_a_damaged_manifest_is_refused(tmp_path, changes, message):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    edit_json(folder / "obfuscation.json", **changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_weights_that_lost_their_manifest_are_not_taken_for_plain(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "copy", ignore=shutil.ignore_patterns("obfuscation.json"))
    for call in (load, lambda folder: obfuscate(folder, tmp_path / "out", **BOTH)):
        with pytest.raises(ValueError, match=r"their obfuscation\.json is missing"):
            call(folder)


MEASURE = """
import re, sys
from pathlib import Path
from uncann.models.obfuscating import obfuscate

def read(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

for name in ("small", "large"):  # the first loads every library
    before = read("VmRSS")
    obfuscate(Path(sys.argv[1], name), Path(sys.argv[1], name + "-out"), model_key=1, data_key=2)
print(read("VmHWM") - before)
"""


@pytest.mark.slow
def test_conversion_holds_about_one_shard(tmp_path):
    save_plain(tmp_path / "small")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16}
    shards = list(save_plain(tmp_path / "large", shard="200MB", **sizes).glob("*.safetensors"))
    assert len(shards) >= 4
    grown = int(run_python(MEASURE, tmp_path)) / max(path.stat().st_size for path in shards)
    print(f"{grown:.2f} shards")
    assert 0.5 < grown < 1.5
