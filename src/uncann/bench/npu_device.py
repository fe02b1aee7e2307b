"""What the npu device costs, beside the CPU. It gets a process of its own: it cannot be removed, and slows the CPU."""

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uncann.ascend import environment
from uncann.ascend.findings import log
from uncann.bench.compare import assert_close
from uncann.bench.ratios import Pair, Ratio

SMOLLM2_135M = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
_TINY_LLAMA = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
_TINY_LLAMA |= {"num_attention_heads": 4}

_SMALL_CALLS = 5000
"""The calls of each small operator in one sample, beside which a trip through the pipe is nothing."""

_Work = Callable[[], Tensor]
"""A piece of work. It returns a few numbers, on the CPU, by which the two sides are compared."""


def _llama(sizes: Mapping[str, Any], device: str) -> Any:
    import transformers

    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).to(device)


def forward_pass(device: str, compile: Callable[[Any], Any] = lambda model: model) -> _Work:
    """A forward pass of 256 tokens, through random float32 weights."""
    model, tokens = compile(_llama(SMOLLM2_135M, device).eval()), torch.arange(256, device=device)[None]
    return torch.no_grad()(lambda: model(tokens, use_cache=False).logits[0, -1, :8].cpu())


def _decoding(device: str) -> _Work:
    model, prompt = _llama(SMOLLM2_135M, device).eval(), torch.arange(8, device=device)[None]
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].float().cpu()


def _training(device: str, dtype: torch.dtype = torch.float32) -> _Work:
    """A step of training, whose loss is cast to `dtype`. A cast to float64 is a finding."""
    model, tokens = _llama(_TINY_LLAMA, device), torch.arange(32, device=device).view(2, 16)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> Tensor:
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().to(dtype).cpu()[None]

    return step


def _small(operator: Callable[[Tensor], Tensor], device: str) -> _Work:
    x = torch.linspace(-1, 1, 64, device=device).view(8, 8)

    def calls() -> Tensor:
        for _ in range(_SMALL_CALLS):
            y = operator(x)
        return y[0].float().cpu()

    return calls


_WORK: dict[str, Callable[[str], _Work]] = {
    "add": partial(_small, lambda x: x + x),
    "scale": partial(_small, lambda x: x * 2),
    "mm": partial(_small, lambda x: x @ x),
    "cast": partial(_small, Tensor.bfloat16),
    "step": _training,
    "step with a finding": partial(_training, dtype=torch.float64),
    "decode": _decoding,
    "forward": forward_pass,
}


def serve(name: str, threads: int) -> None:
    """Do the work once for each line that arrives."""
    logging.disable(logging.WARNING)  # torchao and transformers report on their own start-up
    torch.set_num_threads(threads)
    work = _WORK[name]("npu")
    for _ in sys.stdin:
        print(*work().tolist(), flush=True)
    log.take()  # so that no finding is printed among the figures


@contextlib.contextmanager
def _on_npu(name: str, **settings: str) -> Iterator[_Work]:
    quiet = "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)"  # Ctrl-C reaches this child too
    serving = f"import {__name__} as module; module.serve({name!r}, {torch.get_num_threads()})"
    variables = os.environ | environment.variables(None, "cpu", 1) | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1"} | settings
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", f"{quiet}; {serving}"], env=variables, **pipes) as child:

        def work() -> Tensor:
            assert child.stdin and child.stdout
            print(file=child.stdin, flush=True)
            return torch.tensor(list(map(float, child.stdout.readline().split())))

        yield work


def _beside_the_cpu(name: str, **settings: str) -> Pair:
    with _on_npu(name, **settings) as on_npu:
        on_cpu = _WORK[name]("cpu")
        assert_close(on_npu(), [on_cpu()])
        yield on_npu, on_cpu


def _with_and_without_a_finding() -> Pair:
    with _on_npu("step with a finding") as recording, _on_npu("step") as without:
        assert_close(recording(), [without()])
        yield recording, without


def _of_a_model(title: str, name: str, target: float | None, **settings: str) -> Ratio:
    return Ratio(f"npu {title}", "the CPU", target, partial(_beside_the_cpu, name, **settings), needs="transformers")


RATIOS = [
    *(
        Ratio(f"npu {name} 8x8", "the CPU", 2.5, partial(_beside_the_cpu, name))
        for name in ("add", "scale", "mm", "cast")
    ),
    _of_a_model("step tiny-Llama", "step", 1.5),
    _of_a_model("step tiny-Llama without the fast path", "step", None, UNCANN_NATIVE="0"),
    _of_a_model("step tiny-Llama strict", "step", 3, UNCANN_STRICT="1"),
    Ratio("npu step tiny-Llama with a finding", "one without", 1.05, _with_and_without_a_finding, "transformers"),
    _of_a_model("decode SmolLM2-135M 16", "decode", 1.2),
    _of_a_model("forward SmolLM2-135M 256", "forward", 1.5),
]
