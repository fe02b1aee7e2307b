"""judge.py MODEL SEQUENCES_AS_JSON: how far each generated token is from the reference's greedy choice.

The reference is fed the generated tokens, so that one near tie does not spoil those after it. It is transformers in
float32, or `uncann.models.load` for an MX checkpoint.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

from uncann.models import load

name, sequences = sys.argv[1], json.loads(sys.argv[2])
if Path(name, "mx_recipe.json").exists():
    model, _ = load(name)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

gaps = []
for prompt, tokens in sequences:
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].float()
    gaps += ((logits.amax(-1) - logits[range(len(tokens)), tokens]) / logits.std(-1)).tolist()
print(json.dumps(gaps))
