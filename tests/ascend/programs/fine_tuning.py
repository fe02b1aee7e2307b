"""Fine-tunes a small Llama with transformers' `Trainer`, and again from its first checkpoint. It names no npu."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

folder, cpu_ranks = Path(sys.argv[1]), "WORLD_SIZE" in os.environ and not torch.accelerator.is_available()
texts = (torch.arange(16) * torch.arange(1, 65)[:, None]) % 32


def train(name, checkpoint=None):
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, attention_dropout=0.1, **sizes)
    model, losses = transformers.LlamaForCausalLM(config), []
    model.register_forward_hook(lambda _, inputs, output: losses.append(output.loss.item()))
    arguments = transformers.TrainingArguments(
        folder / name,
        max_steps=20,
        save_steps=10,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        disable_tqdm=True,
        use_cpu=cpu_ranks,  # or else each would train alone
    )
    data = [{"input_ids": text, "labels": text} for text in texts]
    transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
    backend = torch.distributed.get_backend() if torch.distributed.is_initialized() else None
    return {"losses": losses, "device": str(model.device), "backend": backend}


runs = [train("whole"), train("resumed", str(folder / "whole" / "checkpoint-10"))]
(folder / f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(runs))
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
