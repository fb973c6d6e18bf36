"""Takes the measurements, and writes each set as JSON under `raw/`."""

import contextlib
import json
import math
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from qplan.runtime import Bundle
from qplan.runtime.calibration import results, timing
from qplan.runtime.calibration.competitors import Competitor, competing
from qplan.runtime.telemetry.condition import read_condition

ROUNDS = 5
_REFERENCE_RUN = {"prompt_tokens": 64, "new_tokens": 4}
# But for the single busy process, training has none of these.
_LOADS: Mapping[str, list[Competitor]] = {
    "none": [],
    "0.7 computing": [Competitor(duty=0.7)],
    "1 computing": [Competitor()],
    "2 computing": [Competitor()] * 2,
    "1.4 streaming": [Competitor(True, 0.7)] * 2,
}
_PEAK = """
import sys
from pathlib import Path
from qplan.runtime import Bundle, inputs
bundle = Bundle(sys.argv[1])
if decoder := bundle.manifest.decoder:
    ids = [index * 7919 % decoder.vocabulary for index in range(decoder.max_context - 4)]
    bundle.generate(ids, max_new_tokens=4, ignore_eos=True, speculation=False)
else:
    for _ in range(2):
        bundle.infer(inputs.sample(bundle.manifest, inputs.typical_sizes(bundle.manifest)))
print(Path("/proc/self/status").read_text())
"""


def _keep(work: Path, name: str, data: object) -> None:
    (work / "raw").mkdir(exist_ok=True)
    (work / "raw" / f"{name}.json").write_text(json.dumps(data))


def _opened(folder: Path, threads: int | None) -> Bundle:
    """No engine's files depend on the number of threads."""
    bundle = Bundle(folder)
    stages = [replace(stage, threads=threads) for stage in bundle.manifest.stages]
    bundle.manifest = replace(bundle.manifest, stages=stages)
    return bundle


def _timer(work: Path) -> Callable[..., dict[str, Any]]:
    """Follows each run with the reference's, which is the same throughout."""
    reference = Bundle(work / "bundles/reference")
    timing.time_request(reference, _REFERENCE_RUN)

    def timer(bundle: Bundle, run: Mapping[str, Any], meter: Any = None) -> dict[str, Any]:
        sample = timing.take_sample(bundle, run, meter)
        return {
            **sample,
            "at": time.time(),
            "reference": timing.time_request(reference, _REFERENCE_RUN)["seconds"],
        }

    return timer


def time_kits(work: Path, names: Sequence[str], mode: str) -> None:
    """Together, with the product's own code. On one thread it takes one round, as a transfer does."""
    kits = {name: json.loads((work / "bundles" / name / "entries.json").read_text()) for name in names}
    for name, entries in kits.items():
        for run in (run for entry in entries for run in entry["runs"]):
            run["model"] = f"{name}/{run['model']}"
    rounds, threads = (1, 1) if mode == "one-thread" else (ROUNDS, None)
    settings = {"rounds": rounds, "under_load": mode == "loaded", "meter": "model"}
    every = [entry for entries in kits.values() for entry in entries]
    timing.measure(work / "bundles", every, settings, _timer(work), partial(_opened, threads=threads))
    for name, entries in kits.items():
        _keep(work, f"{name}.{mode}", results("kit", entries=entries))


def time_plans(work: Path, name: str, mode: str) -> None:
    """A model's plans take turns, in a new order each round. The other modes take the unsplit int8 ones."""
    timer, earlier = _timer(work), work / "raw" / f"{name}.{mode}.json"
    samples = json.loads(earlier.read_text()) if earlier.exists() else []  # a second run adds rounds
    plans = json.loads((work / "bundles" / name / "runs.json").read_text())
    plans = {key: runs for key, runs in plans.items() if (work / "bundles" / name / key).exists()}
    if mode != "quiet":
        plans = {
            key: runs for key, runs in plans.items() if key in ("int8.onnx", "int8.openvino", "int8.tvm")
        }
    bundles = {
        key: _opened(work / "bundles" / name / key, 1 if mode == "one-thread" else None) for key in plans
    }
    for key, runs in plans.items():
        timing.time_request(bundles[key], runs[-1])
    turns = [(key, run) for key, runs in plans.items() for run in (runs[:1] if mode == "loaded" else runs)]
    for index in range(ROUNDS if mode == "quiet" and not samples else 3):
        for load, competitors in _LOADS.items() if mode == "loaded" else [("none", [])]:
            with competing(competitors) if competitors else contextlib.nullcontext():
                condition, take = read_condition(), timing.take_sample if competitors else timer
                for key, run in random.Random(index).sample(turns, len(turns)):
                    names = {"plan": key, "length": run["length"], "load": load}
                    samples.append({**names, **take(bundles[key], run), "condition": condition})
    _keep(work, f"{name}.{mode}", samples)


def peak_memory(work: Path, name: str) -> None:
    """Each plan in a new process, with its context filled. The machine may be busy meanwhile."""
    found = {}
    for folder in sorted((work / "bundles" / name).glob("*/manifest.json")):
        command = [sys.executable, "-c", _PEAK, folder.parent]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        fields = (line.split() for line in lines if line.startswith(("VmHWM", "Rss")))
        found[folder.parent.name] = {key.rstrip(":"): 1024 * int(size) for key, size, _ in fields}
    _keep(work, f"{name}.memory", found)


def quality(work: Path, name: str) -> None:
    """Bits for each byte of a text, which compares models whose tokenizers differ."""
    text, found = (files("qplan.passes.inputs") / "sample_text.txt").read_text()[:1600], {}
    for folder in sorted((work / "bundles" / name).glob("*.tvm")):
        bundle = Bundle(folder)
        ids = bundle.encode(text)
        logits = bundle.infer(input_ids=[ids])["logits"][0, :-1]
        logits = logits - logits.max(axis=1, keepdims=True)
        nats = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[1:]]
        found[folder.stem] = float(nats.sum()) / math.log(2) / len(text.encode())
    _keep(work, f"{name}.quality", found)
