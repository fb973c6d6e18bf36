"""Compares the predictions of a default compile, with no calibration, with the bundle's own `run.py bench`.

Run nothing else meanwhile. It exits with status 1 if a compile's prediction misses the tolerance.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.planning.tables import show

MODELS = (
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
)
PRECISIONS = ("fp32", "fp16", "int8", "int4")
_FIGURES = {"first token": "first_token_s", "per token": "per_token_s"}
_HEADER = ("model", "weights", "figure", "bench, ms (range)", "`compile`", "error", "`plan`", "error")


def _json_of(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, *map(str, arguments), "--json"]
    if (done := subprocess.run(command, stdout=subprocess.PIPE, check=False)).returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def measure(model: str, weights: str, work: Path, benches: int) -> dict[str, Any]:
    """`plan` comes first, when there is no lock file, so it shows what the probe alone predicts."""
    bundle, lock = work / "bundle", work / "qplan.lock"
    lock.unlink(missing_ok=True)
    options = model, "--weights", weights, "--lock", lock
    planned = _json_of("-m", "qplan", "plan", *options)["prediction"]
    compiled = _json_of("-m", "qplan", "compile", *options, "--remeasure", "-o", bundle)["prediction"]
    if compiled["basis"] != "trial":
        sys.exit(f"{model} at {weights}: the machine was too busy for the engine trial; run this again")
    runs = [_json_of(bundle / "run.py", "bench") for _ in range(benches)]
    shutil.rmtree(bundle)
    return {"model": model, "weights": weights, "plan": planned, "compile": compiled, "benches": runs}


def error_of(record: dict[str, Any], command: str, key: str) -> float:
    return record[command][key] / median(run[key] for run in record["benches"]) - 1


def rows_of(record: dict[str, Any]) -> Iterator[list[str]]:
    for label, key in _FIGURES.items():
        times_ms = [1e3 * run[key] for run in record["benches"]]
        row = [Path(record["model"]).name, record["weights"], label]
        row.append(f"{median(times_ms):.4g} ({min(times_ms):.4g} to {max(times_ms):.4g})")
        for command in ("compile", "plan"):
            row += [f"{1e3 * record[command][key]:.4g}", f"{error_of(record, command, key):+.0%}"]
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--benches", type=int, default=3, help="their median counts")
    parser.add_argument("--tolerance", type=float, default=0.25)
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    records = []
    for model in given.models:
        for weights in given.precisions:
            records.append(measure(model, weights, given.work, given.benches))
            (given.work / "defaults.json").write_text(json.dumps(records))
    show("Predictions with no calibration", _HEADER, (row for each in records for row in rows_of(each)))
    errors = [abs(error_of(each, "compile", key)) for each in records for key in _FIGURES.values()]
    within = sum(error <= given.tolerance for error in errors)
    print(
        f"\n{within} of {len(errors)} are within {given.tolerance:.0%}; the worst errs by {max(errors):.0%}"
    )
    sys.exit(within < len(errors))


if __name__ == "__main__":
    main()
