"""Decoding with vLLM's Ascend plugin on the npu device, beside transformers on the CPU. It needs `make vllm`."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from uncann.ascend import environment
from uncann.bench.npu_device import SMOLLM2_135M
from uncann.bench.ratios import Pair, Ratio

_PROMPT, _NEW_TOKENS = list(range(3, 11)), 32
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_NEAR_TIE = 0.1
"""The gap below which two logits count as tied, in their standard deviations.

The largest are near 4 of those, where bfloat16 steps by 0.03.
"""


def serve(model: str, eager: bool, answers: int) -> None:
    """Generate once for each line that arrives. vLLM logs to standard output, so the tokens have another file."""
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 1 << 26}
    llm = LLM(model, enforce_eager=eager, skip_tokenizer_init=True, enable_prefix_caching=False, **sizes)
    greedy = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, detokenize=False)
    with open(answers, "w") as file:
        for _ in sys.stdin:
            (result,) = llm.generate([{"prompt_token_ids": _PROMPT}], greedy, use_tqdm=False)
            print(list(result.outputs[0].token_ids), file=file, flush=True)


@contextlib.contextmanager
def _engine(folder: str, eager: bool) -> Iterator[Callable[[], list[int]]]:
    reading, writing = os.pipe()
    command = [sys.executable, "-c", f"import {__name__} as module; module.serve('.', {eager}, {writing})"]
    variables = os.environ | environment.variables(None, "cpu", 1) | _PRIVATE
    with open(reading) as answers, tempfile.TemporaryFile("w+", errors="replace") as log:
        files: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "pass_fds": [writing]}
        with subprocess.Popen(command, env=variables, cwd=folder, text=True, **files) as child:
            os.close(writing)

            def generate() -> list[int]:
                print(file=child.stdin, flush=True)
                if not (line := answers.readline()):
                    log.seek(0)
                    raise RuntimeError(f"vLLM stopped:\n{log.read()[-4000:]}")
                return list(json.loads(line))

            yield generate


def _beside_transformers(eager: bool) -> Pair:
    import transformers

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2_135M)).bfloat16().eval()
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with _engine(folder, eager) as generate:
            tokens = generate()
            with torch.no_grad():
                logits = model(torch.tensor([_PROMPT + tokens[:-1]])).logits[0, -_NEW_TOKENS:].float()
            gaps = (logits.amax(-1) - logits[range(_NEW_TOKENS), tokens]) / logits.std(-1)
            assert gaps.max() < _NEAR_TIE, f"vLLM's tokens are not transformers' greedy ones: {gaps}"
            (theirs := partial(model.generate, torch.tensor([_PROMPT]), **options))()
            yield generate, theirs


RATIOS = [
    Ratio(
        f"vllm {mode} SmolLM2-135M 32", "transformers", 3, partial(_beside_transformers, mode == "eager"), "vllm_ascend"
    )
    for mode in ("eager", "graph")
]
