"""What the build cache saves: whole `qplan compile` commands, timed, as a Markdown table.

Each case has an empty cache of its own, and three stages on ONNX Runtime, whose first build is the quickest.
"""

import argparse
import hashlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import constants
from shell import ENVIRONMENT, BenchmarkError, run

CASES = ("HuggingFaceTB/SmolLM2-135M-Instruct:fp32", "HuggingFaceTB/SmolLM2-135M-Instruct:int4")
CASES += ("microsoft/resnet-50:fp32",)
DEVICE = "{backend: onnx, peak_flops: 100 GFLOP/s, bandwidth: 20 GB/s, memory: 8 GiB}"
ROUNDS = 3  # of the unchanged builds


def measure(model: str, weights: str, work: Path) -> list[str]:
    ENVIRONMENT.update(HF_HOME=constants.HF_HOME, XDG_CACHE_HOME=str(work / "cache"))
    (work / "target.yaml").write_text("devices:\n" + "".join(f"  {name}: {DEVICE}\n" for name in "abc"))

    def build(output: str, split: str = "a:4,b:4,c") -> tuple[float, list[str]]:
        options = ["--target", work / "target.yaml", "--weights", weights, "--split", split, "--json"]
        start = time.perf_counter()
        printed = run(sys.executable, "-m", "qplan", "compile", model, *options, "-o", work / output)
        return time.perf_counter() - start, json.loads(printed)["reused"]

    def identity(output: str) -> str:
        return hashlib.sha256((work / output / "manifest.json").read_bytes()).hexdigest()

    first, _ = build("first")
    again = [[build(folder) for folder in ("first", f"copy{index}")] for index in range(ROUNDS)]
    if any(reused != ["bundle"] for pair in again for _, reused in pair) or identity("copy0") != identity(
        "first"
    ):
        raise BenchmarkError(f"{model}: an unchanged build did not come from the cache")
    moved, reused = build("first", "a:3,b:5,c")
    times = [
        *(statistics.median(seconds for seconds, _ in column) for column in zip(*again, strict=True)),
        moved,
    ]
    shares = [f"{seconds:.2f} s ({seconds / first:.1%})" for seconds in times]
    return [f"{Path(model).name}, {weights}", f"{first:.1f} s", *shares, ", ".join(reused)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=CASES, metavar="MODEL:WEIGHTS", help="download them first"
    )
    cases = parser.parse_args().cases
    print("| model | first | unchanged | unchanged, new folder | one boundary moved | which reuses |")
    print("|---|---|---|---|---|---|")
    for case in cases:
        model, _, weights = case.rpartition(":")
        with tempfile.TemporaryDirectory(prefix="qplan-rebuilds-") as work:
            try:
                print(f"| {' | '.join(measure(model, weights, Path(work)))} |", flush=True)
            except BenchmarkError as error:
                print(f"error: {error}", file=sys.stderr)
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
