"""What whole processes cost: the runner's memory, its start, and a compile."""

import dataclasses
import hashlib
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import bundles
import exports
import peers
from bundles import Bundle
from models import Model
from options import Options
from race import race, turns
from report import MIB, Result, fastest, mib, ratio, spread, table
from shell import HERE, THREADS, run, seconds_to_output, usage

from sections import Measure

_PROMPT = "The capital of France is"


def memory(options: Options, model: Model) -> Measure:
    field = [
        (precision, bundle, _runner(options.work, bundle))
        for precision in options.precisions
        for bundle in bundles.decoders(options, model, precision)
    ]
    length, count = 1900, 16
    request = [
        "--ids",
        ",".join(map(str, model.prompt(length, 0))),
        "--max-new-tokens",
        count,
        "--ignore-eos",
    ]

    def measure() -> Iterator[Result]:
        rows, raw = [], {}
        for precision, bundle, runner in field:
            peak = usage(*runner, "generate", *request).peak_bytes
            weights, cache = bundle.weight_bytes("decode"), bundle.cache_bytes(length + count)
            rows.append([precision, bundle.name, *map(mib, (peak, weights, cache))])
            rows[-1].append(f"**{mib(peak - weights - cache)}**")
            raw[f"{bundle.name} {precision}"] = {
                "peak_bytes": peak,
                "weight_bytes": weights,
                "cache_bytes": cache,
            }
        title = f"{model.label}: `run.py generate` after {length} tokens, in MiB"
        header = [
            "weights",
            "",
            "peak resident",
            "one copy of the weights",
            "cache in use",
            "the rest (target 150)",
        ]
        yield Result(f"memory-{model.label}", table(title, header, rows), raw)

    return measure


def start(options: Options, model: Model) -> Measure:
    ours = {
        bundle.name: [*_runner(options.work, bundle), "generate", "--prompt", _PROMPT, "--max-new-tokens", 1]
        for bundle in bundles.decoders(options, model, "int8")
    }
    job = [peers.python(options.work), HERE / "jobs/first_token_ort_genai.py"]
    theirs = {
        f"onnxruntime-genai {precision}{'' if optimise else ' (graph not optimised)'}": [
            *(*job, exports.ort_genai(model, precision), _PROMPT, THREADS, optimise)
        ]
        for precision in exports.ORT_PRECISIONS
        for optimise in (True, False)
    }
    commands = ours | theirs

    def measure() -> Iterator[Result]:
        """The round that warms up fills the page cache, and any cache of compiled models."""
        rates = race(
            commands, lambda name, _: 1 / seconds_to_output(*commands[name]), options.rounds, [theirs]
        )
        best = fastest(rates, theirs)
        rows = [
            [
                name,
                spread([1 / rate for rate in found]),
                f"**{ratio(rates[best], found)}**" if name in ours else "",
            ]
            for name, found in rates.items()
        ]
        title = f"{model.label}: from a new process to the first token's text; qplan at int8, without torch"
        header = ["", "seconds", f"time / that of {best} (target: 1 at most)"]
        yield Result(f"start-{model.label}", table(title, header, rows), {"starts_per_s": rates})

    return measure


def compiling(options: Options, model: Model) -> Measure:
    output = model.folder / "unfinished/timed"
    commands = {
        "qplan compile": [
            *bundles.QPLAN,
            "compile",
            model.source,
            "--no-build-cache",
            "--lock",
            model.folder / "timed.lock",
            *bundles.target(model, "ort"),
            "-o",
            output,
        ],
        "onnxruntime-genai's builder": exports.ort_builder(model, "fp32", output),
    }

    def play(name: str, index: int) -> dict[str, float]:
        output.parent.mkdir(exist_ok=True)
        shutil.rmtree(output, ignore_errors=True)
        return dataclasses.asdict(usage(*commands[name]))

    def measure() -> Iterator[Result]:
        rounds = [turns(commands, index, play) for index in range(options.fewer_rounds(4))]
        shutil.rmtree(output)
        seconds = [[result[name]["seconds"] for result in rounds] for name in commands]
        peaks = [max(result[name]["peak_bytes"] for result in rounds) for name in commands]
        rows = [
            [
                "seconds",
                *(f"{statistics.median(s):.1f}" for s in seconds),
                f"**{ratio(*seconds)}**",
                "1.5× at most",
            ],
            [
                "peak MiB",
                *map(mib, peaks),
                f"{peaks[0] / peaks[1]:.2f}",
                f"under {mib(2 * model.fp32_bytes + 1024 * MIB)}",
            ],
        ]
        title = f"{model.label} to ONNX at fp32; qplan's figures include its verification"
        yield Result(f"compile-{model.label}", table(title, ["", *commands, "ratio", "target"], rows), rounds)

    return measure


def _runner(work: Path, bundle: Bundle) -> list[object]:
    """Its `run.py`, in an environment that has its requirements and nothing else."""
    requirements = bundle.path / "requirements.txt"
    folder = work / "devices" / hashlib.sha256(requirements.read_bytes()).hexdigest()[:8]
    if not (folder / "installed").exists():
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/python", "-m", "pip", "install", "-r", requirements)
        (folder / "installed").touch()
    return [folder / "bin/python", bundle.path / "run.py"]
