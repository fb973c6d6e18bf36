"""What compiling a model of real size costs, as Markdown tables.

`cost` compiles SmolLM2-1.7B at int4, then makes llama.cpp's Q4_K_M with an importance matrix from the same
text. `large` compiles random weights of Llama-3.1-8B's shape at int4, for this machine and for two Raspberry
Pis, and generates. It needs 50 GiB of disk. Each exits with 1 if it misses its target.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from bundles import QPLAN
from huggingface_hub import constants
from models import Model
from plan_from_config import config
from report import mib, table
from shell import ENVIRONMENT, HERE, THREADS, Usage, note, run, usage

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GIB = 2**30
TWO_PIS = """
hosts: {second: {address: "127.0.0.1:7101"}}
devices:
  pi1: {preset: raspberry-pi-5, memory: 4 GiB}
  pi2: {preset: raspberry-pi-5, memory: 4 GiB, host: second}
links:
  - {between: [pi1, pi2], bandwidth: 1 Gbit/s, latency: 0.3 ms}
"""
_HEADER = ["", "seconds", "CPU seconds", "peak MiB"]


def cost(work: Path, tools: Path, converter: Path) -> bool:
    source = Model(MODEL, work).source
    text = HERE.parent / "passes/inputs/sample_text.txt"
    half, matrix, small = (work / f"{name}.gguf" for name in ("f16", "imatrix", "q4"))
    ours = _compile(work, MODEL, "1.7b")
    theirs = {
        "convert_hf_to_gguf.py": usage(
            sys.executable, converter, source, "--outtype", "f16", "--outfile", half
        ),
        "llama-imatrix": usage(tools / "llama-imatrix", "-m", half, "-f", text, "-o", matrix, "-t", THREADS),
        "llama-quantize": usage(
            tools / "llama-quantize", "--imatrix", matrix, half, small, "Q4_K_M", THREADS
        ),
    }
    ratio = ours.cpu_seconds / sum(each.cpu_seconds for each in theirs.values())
    rows = [_row(name, used) for name, used in {"qplan compile": ours, **theirs}.items()]
    print(table(f"{MODEL} at int4: {ratio:.2f} times llama.cpp's CPU seconds (target 1.5)", _HEADER, rows))
    return ratio <= 1.5 and ours.peak_bytes < 4 * GIB


def large(work: Path) -> bool:
    source = work / "random-8b"
    if not (source / "model.safetensors.index.json").exists():
        note("writing the checkpoint")
        source.mkdir(exist_ok=True)
        (source / "config.json").write_text(json.dumps(config("Llama-3.1-8B")))
        run(sys.executable, HERE / "jobs/random_checkpoint.py", source, MODEL)
    (work / "two-pis.yaml").write_text(TWO_PIS)
    request = ["generate", "--prompt", "Once upon a time", "--max-new-tokens", 8, "--ignore-eos"]
    used = {
        "compile for this machine": _compile(work, source, "8b"),
        "generate 8 tokens": usage(sys.executable, work / "8b/run.py", *request),
        "then compile for two Pis": _compile(work, source, "8b-pis", "--target", work / "two-pis.yaml"),
    }
    runner = [sys.executable, work / "8b-pis/run.py"]
    with subprocess.Popen([*runner, "worker", "--host", "second"], stdout=sys.stderr) as worker:
        try:
            used["generate 8 tokens on the Pis' twins (the runner's share)"] = usage(
                *runner, *request, "--wait", 60
            )
        finally:
            worker.terminate()
    rows = [_row(name, each) for name, each in used.items()]
    print(table("Random weights of Llama-3.1-8B's shape at int4 (target: under 8192 MiB)", _HEADER, rows))
    return max(each.peak_bytes for each in used.values()) < 8 * GIB


def _compile(work: Path, source: object, name: str, *options: object) -> Usage:
    note(f"compiling {work / name}")
    return usage(*QPLAN, "compile", source, "--weights", "int4", "-o", work / name, *options)


def _row(name: str, used: Usage) -> list[str]:
    return [name, f"{used.seconds:.0f}", f"{used.cpu_seconds:.0f}", mib(used.peak_bytes)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="a folder for checkpoints and bundles")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("large")
    peer = commands.add_parser("cost")
    peer.add_argument("tools", type=Path, help="the folder that holds llama-imatrix and llama-quantize")
    peer.add_argument("converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    given = parser.parse_args()
    paths = [path.resolve() for path in (given.tools, given.converter)] if given.command == "cost" else []
    (work := given.work.resolve()).mkdir(parents=True, exist_ok=True)
    # An empty build cache and no lock file, as on a first compile. Downloaded models stay where they are.
    os.chdir(work)
    shutil.rmtree(work / "benchmark-cache", ignore_errors=True)
    (work / "qplan.lock").unlink(missing_ok=True)
    ENVIRONMENT.update(XDG_CACHE_HOME=str(work / "benchmark-cache"), HF_HOME=constants.HF_HOME)
    return int(not (cost(work, *paths) if paths else large(work)))


if __name__ == "__main__":
    sys.exit(main())
