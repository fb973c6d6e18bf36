"""KL divergence from fp32 PyTorch, and agreement on the likeliest token, on the same windows of one text."""

import hashlib
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import bundles
import exports
import numpy as np
import variants
from models import Model
from options import Options
from race import EngineVariant, started
from report import Result, mib, ratio, table
from shell import HERE, run

from sections import Measure

TOKENS = 512
Scores = dict[str, list[float]]  # "kl" and "top1", each with one mean for each window


def quality(options: Options, model: Model) -> Measure:
    """It has no clock in it, so all its work is done beforehand."""
    results = {}
    for precision in (p for p in options.precisions if p in ("int8", "int4")):
        peer, theirs = llama_scores(options, model, precision)
        ours = [bundle.contestant() for bundle in bundles.decoders(options, model, precision)]
        windows = reference(model, options.text, options.windows)
        results[precision] = [(peer, theirs), *((c, score(c, windows)) for c in ours)]

    def measure() -> Iterator[Result]:
        rows = []
        for precision, scored in results.items():
            peer, theirs = scored[0]
            for contestant, scores in scored:
                kl, top1 = statistics.mean(scores["kl"]), statistics.mean(scores["top1"])
                rows.append(
                    [precision, contestant.name, mib(contestant.weight_bytes), f"{kl:.5f}", f"{top1:.1%}"]
                )
                rows[-1] += (
                    [
                        f"**{kl / statistics.mean(theirs['kl']):.2f}**",
                        ratio(scores["kl"], theirs["kl"]),
                        f"{contestant.weight_bytes / peer.weight_bytes:.2f}",
                    ]
                    if contestant.ours
                    else [""] * 3
                )
        title = f"{model.label}: {options.windows} windows of {TOKENS} tokens from {options.text.name}"
        header = [
            "weights",
            "",
            "MiB",
            "KL, nats",
            "top-1",
            "KL / llama.cpp's (target: 1 at most)",
            "by window",
        ]
        raw = {precision: {c.name: scores for c, scores in scored} for precision, scored in results.items()}
        yield Result(f"quality-{model.label}", table(title, [*header, "our size / its size"], rows), raw)

    return measure


def llama(model: Model, kind: str) -> EngineVariant:
    """Without flash attention, which can sum in fp16 and so would add to its error."""
    peer = next(c for c in variants.llama(model, kind, TOKENS) if not c.settings["flash"])
    return replace(peer, name=f"llama.cpp {kind}")


def llama_scores(options: Options, model: Model, precision: str) -> tuple[EngineVariant, Scores]:
    peer = llama(model, exports.GGUF_TYPES[precision])
    return peer, kept_score(model, peer, reference(model, options.text, options.windows))


def kept_score(model: Model, peer: EngineVariant, windows: Path) -> Scores:
    """A peer's file does not change, so it is scored once."""
    name = f"{windows.name}-{Path(peer.settings['path']).stem}.json"
    path = model.made(name, lambda path: path.write_text(json.dumps(score(peer, windows))))
    return json.loads(path.read_text())


def reference(model: Model, text: Path, windows: int) -> Path:
    job = [sys.executable, HERE / "jobs/reference_logits.py", model.source, text, windows, TOKENS]
    digest = hashlib.sha256(text.read_bytes()).hexdigest()[:8]
    return model.made(f"reference-{digest}-{windows}", lambda path: run(*job, path))


def score(contestant: EngineVariant, windows: Path) -> Scores:
    scores: Scores = {"kl": [], "top1": []}
    with started([contestant]) as workers, tempfile.TemporaryDirectory() as folder:
        for path in sorted(windows.glob("*.npz")):
            window = np.load(path)
            workers[contestant.name].call("logits", window["ids"].tolist(), f"{folder}/logits.npy")
            expected, found = window["log_probabilities"], np.load(f"{folder}/logits.npy")
            found -= found.max(-1, keepdims=True)
            found -= np.log(np.exp(found).sum(-1, keepdims=True))
            scores["kl"].append(float((np.exp(expected) * (expected - found)).sum(-1).mean()))
            scores["top1"].append(float((found.argmax(-1) == expected.argmax(-1)).mean()))
    return scores
