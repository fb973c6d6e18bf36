"""Exports an image classifier or a masked language model with each engine's own converter, at fixed shapes.

Usage: `export_plain.py MODEL TARGET`.
"""

import sys
from pathlib import Path

import numpy as np
import openvino as ov
import torch
import transformers

TOKENS = 128


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True))).logits


source, target = sys.argv[1], Path(sys.argv[2])
config, random = transformers.AutoConfig.from_pretrained(source), np.random.default_rng(0)
if hasattr(config, "vocab_size"):
    model = transformers.AutoModelForMaskedLM.from_pretrained(source, dtype=torch.float32)
    ids = random.integers(0, config.vocab_size, (1, TOKENS))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
else:
    model = transformers.AutoModelForImageClassification.from_pretrained(source, dtype=torch.float32)
    inputs = {"pixel_values": random.standard_normal((1, 3, 224, 224), np.float32)}

module, tensors = Logits(model, list(inputs)).eval(), tuple(map(torch.from_numpy, inputs.values()))
target.mkdir()
np.savez(target / "inputs.npz", **inputs)
with torch.no_grad():
    np.save(target / "logits.npy", module(*tensors).numpy())
    torch.onnx.export(module, tensors, target / "model.onnx", input_names=list(inputs))
    converted = ov.convert_model(torch.export.export(module, tensors))
converted.reshape({index: list(tensor.shape) for index, tensor in enumerate(tensors)})
ov.save_model(converted, target / "model.xml", compress_to_fp16=False)
