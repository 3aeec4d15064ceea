"""Writes what transformers computes, for test_logits.py. It runs in the reference environment.

Usage: transformers_side.py OUTPUT.npz real FOLDER MESSAGES_JSON
       transformers_side.py OUTPUT.npz random FOLDER CONFIG_JSON
"""

import json
import sys

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

output, kind, folder, given = sys.argv[1:]
torch.manual_seed(0)
torch.set_grad_enabled(False)
if kind == "real":
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # AutoTokenizer would build GPT-2's own splitter, and drop the rule for digits that the
    # checkpoint's tokenizer.json has.
    tokens = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        json.loads(given), add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )["input_ids"]
else:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(given)))
    for parameter in model.parameters():  # Biases start at 0 and norms at 1, which hides faults.
        parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder, max_shard_size="40KB")
    tokens = torch.randint(0, 100, (1, 150))
np.savez(output, tokens=tokens[0].numpy(), logits=model.eval()(tokens).logits[0].numpy())
