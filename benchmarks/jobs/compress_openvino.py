"""Narrows an fp32 export as `optimum-cli export openvino --weight-format` does, without tracing it again.

Usage: `compress_openvino.py SOURCE TARGET PRECISION`.
"""

import json
import shutil
import sys
from pathlib import Path

import nncf
import openvino as ov

source, target, precision = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
shutil.copytree(source, target, ignore=shutil.ignore_patterns("openvino_model.*"))
model = ov.Core().read_model(source / "openvino_model.xml")
if precision == "int8":
    model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
elif precision == "int4":
    config = json.loads((source / "config.json").read_text())
    widths = [config[key] for key in ("hidden_size", "intermediate_size", "n_embd") if config.get(key)]
    group = next(size for size in (128, 64, 32, -1) if all(width % size == 0 for width in widths))
    model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=group)
ov.save_model(model, target / "openvino_model.xml", compress_to_fp16=precision == "fp16")
