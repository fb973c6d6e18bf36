"""Prefill and decode at fp32: qplan's bundles against onnxruntime-genai and OpenVINO GenAI.

    python benchmarks/generation.py [--model NAME] [--rounds N]

The contestants take turns in short rounds, in a new order each time, and every ratio is taken within a round,
so that the machine's drift cancels. Run nothing else meanwhile.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import peers
from huggingface_hub import snapshot_download

HERE = Path(__file__).resolve().parent
ALONE = ("ort", "ov", "tvm")
# With the same boundaries, these give each back end every layer once: the work of the three unsplit bundles.
ROTATIONS = ("ort,ov,tvm", "ov,tvm,ort", "tvm,ort,ov")
PHASES = ("prefill", "decode")
SETTLE_S = 0.15  # for the last contestant's threads to stop spinning

Rates = dict[str, float]  # tokens a second, by contestant


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--work", type=Path, default=HERE / "work", help="keeps the peers and the exports")
    parser.add_argument("--reuse", action="store_true", help="do not compile the bundles again")
    arguments = parser.parse_args()

    model = Path(arguments.model)
    if not model.is_dir():
        model = Path(
            snapshot_download(arguments.model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
        )
    work = arguments.work.resolve() / Path(arguments.model).name
    commands = prepare(model, work, arguments.reuse)
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            for name, command in commands.items()
        }
        for length in arguments.prompt_tokens:
            rounds = [
                race(workers, length, arguments.new_tokens, vocabulary, seed)
                for seed in range(arguments.rounds + 1)
            ]
            report(length, rounds[1:])  # the first round warms up


def prepare(model: Path, work: Path, reuse: bool) -> dict[str, list[str]]:
    python = peers.install(work.parent)
    ort, ov = peers.export(python, model, work)
    for name in (*ALONE, *ROTATIONS):
        if not (reuse and (work / name).exists()):
            split = name if name not in ROTATIONS[1:] else with_boundaries_of(work / ROTATIONS[0], name)
            options = [
                "--target",
                HERE.parent / "examples/three-engines.yaml",
                "--split",
                split,
                "-o",
                work / name,
            ]
            subprocess.run(
                [sys.executable, "-m", "qplan", "compile", model, *options], check=True, stdout=sys.stderr
            )
    threads = len(os.sched_getaffinity(0))
    commands = {
        **{
            f"qplan {split}": [sys.executable, "bundle", work / split, threads]
            for split in (*ALONE, *ROTATIONS)
        },
        "onnxruntime-genai": [python, "onnxruntime_genai", ort, threads],
        "OpenVINO GenAI paged": [python, "openvino_genai", ov, threads, "PA"],
        "OpenVINO GenAI stateful": [python, "openvino_genai", ov, threads, "SDPA"],
    }
    return {
        name: [str(first), str(HERE / "contestant.py"), *map(str, rest)]
        for name, (first, *rest) in commands.items()
    }


def race(
    workers: dict[str, subprocess.Popen[str]], length: int, new_tokens: int, vocabulary: int, seed: int
) -> dict[str, dict]:
    generator = random.Random(f"{length} {seed}")
    prompt = [
        generator.randrange(vocabulary) for _ in range(length)
    ]  # new each round, so no prefix is reused
    results = {}
    for name in generator.sample(list(workers), len(workers)):
        time.sleep(SETTLE_S)
        print(json.dumps([prompt, new_tokens]), file=workers[name].stdin, flush=True)
        results[name] = json.loads(workers[name].stdout.readline())
    return results


def with_boundaries_of(bundle: Path, devices: str) -> str:
    stages = json.loads((bundle / "manifest.json").read_text())["plan"]["decode"]
    counts = [stage["layers"][1] - stage["layers"][0] for stage in stages]
    return ",".join(f"{device}:{count}" for device, count in zip(devices.split(","), counts, strict=True))


def report(length: int, rounds: list[dict[str, dict]]) -> None:
    names = sorted(rounds[0])
    rates = {phase: [{name: r[name][phase] for name in names} for r in rounds] for phase in PHASES}
    medians = {
        phase: {name: statistics.median(r[name] for r in rates[phase]) for name in names} for phase in PHASES
    }
    print(f"\n{length} prompt tokens, median of {len(rounds)} rounds\n")
    print("| tokens/s | prefill | decode | rounds with the tokens of qplan ort |\n|---|---|---|---|")
    for name in names:
        same = sum(r[name]["ids"] == r["qplan ort"]["ids"] for r in rounds)
        print(f"| {name} | {medians['prefill'][name]:.0f} | {medians['decode'][name]:.1f} | {same} |")

    def fastest(*prefixes: str) -> Callable[[str, Rates], float]:
        return lambda phase, r: r[
            max((n for n in names if n.startswith(prefixes)), key=medians[phase].__getitem__)
        ]

    def mean_of(*splits: str) -> Callable[[str, Rates], float]:
        return lambda _, r: statistics.harmonic_mean([r[f"qplan {split}"] for split in splits])

    print("\n| ratio: median (quartiles) | prefill | decode |\n|---|---|---|")
    for label, ours, theirs in (
        ("ONNX / onnxruntime-genai", mean_of("ort"), fastest("onnxruntime")),
        ("OpenVINO / OpenVINO GenAI", mean_of("ov"), fastest("OpenVINO")),
        ("TVM / the faster of the two", mean_of("tvm"), fastest("onnxruntime", "OpenVINO")),
        ("three stages, each rotation / unsplit", mean_of(*ROTATIONS), mean_of(*ALONE)),
        (f"three stages, {ROTATIONS[0]} only / unsplit", mean_of(ROTATIONS[0]), mean_of(*ALONE)),
    ):
        cells = []
        for phase in PHASES:
            low, median, high = statistics.quantiles(
                [ours(phase, r) / theirs(phase, r) for r in rates[phase]], n=4
            )
            cells.append(f"{median:.2f} ({low:.2f}–{high:.2f})")
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
