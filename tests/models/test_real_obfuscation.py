"""SmolLM2, from the hub, through the workflow of docs/obfuscation.md."""

import contextlib
import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers

from tests.models.obfuscated import greedy, make_store, tensors
from uncann.cli import main
from uncann.models import load, patch
from uncann.models.evaluation import compare
from uncann.models.reading import TO_RUN, find_folder
from uncann.models.text import read_text, token_windows

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time", "Water boils at"]


def example(language):
    page = (Path(__file__).parents[2] / "docs" / "obfuscation.md").read_text(encoding="utf-8")
    return re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("workflow")
    with pytest.MonkeyPatch.context() as monkeypatch, contextlib.chdir(root):
        monkeypatch.setenv("UNCANN_KEY_DIR", make_store(root / "keys", {}))
        for line in example("sh").splitlines():
            assert main(shlex.split(line)[1:]) == 0, line
        yield root


@pytest.fixture(scope="module")
def original():
    return load(NAME, dtype=torch.float32)


def perplexity(model, tokenizer):
    return compare(model, {}, token_windows(tokenizer, read_text(None), 1024), stored_bits=16)["baseline"].perplexity


def test_the_example_streams_the_answer(root, capsys):
    exec(example("py"), {})
    assert capsys.readouterr().out.strip() == "The capital of France is Paris."


def test_greedy_tokens_are_the_originals_also_when_patched(root, original):
    model, tokenizer = load(root / "locked", dtype=torch.float32)
    expected = [greedy(*original, prompt, 32) for prompt in PROMPTS]
    assert [greedy(model, tokenizer, prompt, 32) for prompt in PROMPTS] == expected
    assert greedy(patch(model), tokenizer, PROMPTS[0], 32) == expected[0]


def test_perplexity_with_the_keys_and_without(root, original):
    locked = transformers.AutoModelForCausalLM.from_pretrained(root / "locked", dtype=torch.float32)
    before, unlocked = perplexity(*original), perplexity(*load(root / "locked", dtype=torch.float32))
    without = perplexity(locked, transformers.AutoTokenizer.from_pretrained(root / "locked"))
    print(f"perplexity: original {before:.5f}, with the keys {unlocked:.5f}, without {without:.2g}")
    assert unlocked == pytest.approx(before, rel=1e-4) and without > 1000 * before


def test_every_tensor_is_restored(root):
    before, after = tensors(find_folder(NAME, TO_RUN)), tensors(root / "unlocked")
    assert before.keys() == after.keys() and len(before) == 272
    assert all(torch.equal(before[name].view(torch.uint8), after[name].view(torch.uint8)) for name in before)
