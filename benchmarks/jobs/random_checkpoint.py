"""Writes random bf16 weights for the Llama config in a folder, one block to a file, and adds a tokenizer.

Usage: `random_checkpoint.py FOLDER TOKENIZER`. With a tokenizer, a compile calibrates as for a real model.
"""

import json
import re
import sys
from itertools import groupby
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

folder = Path(sys.argv[1])
config = transformers.AutoConfig.from_pretrained(folder)
with torch.device("meta"):
    blanks = transformers.AutoModelForCausalLM.from_config(config).state_dict()
torch.manual_seed(0)
RUN = 2**20
pool = torch.randn(32 * RUN)  # drawing every weight afresh would take minutes


def random(name: str, shape: torch.Size) -> torch.Tensor:
    """Scaled so that each block adds a little to the residual stream, as a trained one does."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    scale = 1.0 if "embed" in name else shape[1] ** -0.5
    scale *= (2 * config.num_hidden_layers) ** -0.5 if re.search("o_proj|down_proj", name) else 1
    weight = torch.empty(shape, dtype=torch.bfloat16)
    for run in weight.view(-1).split(RUN):
        run.copy_(pool[int(torch.randint(len(pool) - RUN, ())) :][: len(run)] * scale)
    return weight


files = {}
for index, (_, names) in enumerate(groupby(blanks, lambda name: name.split(".")[:3])):
    tensors = {name: random(name, blanks[name].shape) for name in names}
    files |= dict.fromkeys(tensors, file := f"model-{index:05}.safetensors")
    save_file(tensors, folder / file, {"format": "pt"})
transformers.AutoTokenizer.from_pretrained(sys.argv[2]).save_pretrained(folder)
(folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
