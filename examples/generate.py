"""transformers runs a real model on the npu, with its own Ascend code: `uncann run python examples/generate.py`.

Nothing here knows of uncann. The first run downloads the model, which is 270 MB.
"""

import logging
import sys

import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"

logging.disable(logging.WARNING)  # transformers and torchao report on their own start-up
try:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    # On an NPU, transformers' flash attention is the vendor's operator, torch_npu.npu_fusion_attention.
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="flash_attention_2")
except OSError as error:
    print(f"Cannot get {NAME}: {str(error).splitlines()[0]}", file=sys.stderr)
    sys.exit(2)

model.to("npu")
chat = [{"role": "user", "content": QUESTION}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to("npu")
tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
print(f"{NAME} on {model.device}, an {torch.npu.get_device_name()}")
print("Q:", QUESTION)
print("A:", tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))

with torch.no_grad(), torch.profiler.profile() as profile:
    model(**prompt)
for event in profile.key_averages():
    if event.key.startswith("npu::"):
        print(f"One forward pass calls torch_npu.{event.key.removeprefix('npu::')} {event.count} times.")
