"""Cuts evenly spaced windows from a text, and keeps fp32 PyTorch's log-probabilities for every position.

Usage: `reference_logits.py MODEL TEXT WINDOWS TOKENS TARGET`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

source, text, target = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[5])
windows, tokens = int(sys.argv[3]), int(sys.argv[4])
ids = transformers.AutoTokenizer.from_pretrained(source)(text.read_text(encoding="utf-8"))["input_ids"]
if len(ids) < windows * tokens:
    sys.exit(f"{text}: it has {len(ids)} tokens, and {windows * tokens} are needed; give a longer text")
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
target.mkdir()
for index in range(windows):
    window = ids[index * (len(ids) // windows) :][:tokens]
    with torch.no_grad():
        expected = model(torch.tensor([window])).logits[0].log_softmax(-1)
    np.savez(target / f"{index}.npz", ids=window, log_probabilities=expected.numpy())
