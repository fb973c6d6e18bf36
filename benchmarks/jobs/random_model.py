"""Saves a random bf16 model for the config in a folder, as it would be published, and adds a tokenizer.

Usage: `random_model.py FOLDER TOKENIZER`. It builds the model in memory, so that transformers initialises
gates, decays and routers, and names the experts' tensors.
"""

import re
import sys

import torch
import transformers

folder = sys.argv[1]
config = transformers.AutoConfig.from_pretrained(folder)
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
for name, weight in model.named_parameters():
    if re.search("o_proj|out_proj|down_proj", name):  # so that a block adds a little, as a trained one does
        weight *= (2 * config.num_hidden_layers) ** -0.5
model.save_pretrained(folder)
transformers.AutoTokenizer.from_pretrained(sys.argv[2]).save_pretrained(folder)
