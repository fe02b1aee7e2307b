"""generate.py MODEL ENGINE_OPTIONS_AS_JSON RESULT: greedy tokens from vLLM, for prompts of three lengths."""

import json
import sys
from pathlib import Path

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    # This one is longer than a batch, so that it is read in chunks.
    "Once upon a time, in a small village by the sea, there lived an old fisherman who mended his nets each morning "
    "and told the children of the great storm, of the whale that followed his boat, and of the",
]
SMALL = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**26}

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    model, options, result = sys.argv[1:]
    llm = LLM(model, dtype="bfloat16", **SMALL | json.loads(options))
    outputs = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    Path(result).write_text(json.dumps([[each.prompt_token_ids, list(each.outputs[0].token_ids)] for each in outputs]))
