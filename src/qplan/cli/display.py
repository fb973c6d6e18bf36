"""What the command prints for people."""

import contextlib
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from qplan.data.units import format_bytes, format_joules, format_seconds, format_watts


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """On a terminal, a spinner and a clock for each step; elsewhere, a line as each begins."""
    stream, start = sys.stderr, time.monotonic()
    if not stream.isatty():
        yield lambda step: print(f"[{time.monotonic() - start:5.1f} s] {step}", file=stream, flush=True)
        return

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (
        SpinnerColumn(finished_text="✓"),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(file=stream)) as display:

        def finish_steps() -> None:
            for task in display.task_ids:
                display.update(task, completed=1)

        def begin(step: str) -> None:
            finish_steps()
            display.add_task(step, total=1)

        yield begin
        finish_steps()


def describe(summary: Mapping[str, Any], output: Path | None) -> str:
    layers, prediction, workload = summary["layers"], summary["prediction"], summary["workload"]
    lines = [f"{summary['model']}: {len(layers)} layers, {workload['weights']}"]
    for stage in next(iter(summary["plan"].values())):
        start, stop = stage["layers"]
        names = " .. ".join(dict.fromkeys(layers[index]["name"] for index in (start, stop - 1)))
        lines.append(f"  {stage['device']} ({stage['backend']}): layers {start} to {stop - 1}, {names}")

    decoder = "prompt_tokens" in workload
    request = (
        f"{workload['prompt_tokens']} prompt and {workload['new_tokens']} new tokens"
        if decoder
        else " ".join(workload["inputs"])
    )
    lines.append(f"predicted, not measured ({prediction['basis']}), for {request}:")
    times = [
        ("latency", "latency_s"),
        *([("first token", "first_token_s"), ("per token", "per_token_s")] if decoder else []),
    ]
    lines.append("  " + ", ".join(f"{label} {format_seconds(prediction[key])}" for label, key in times))
    lines.append(
        f"  energy {format_joules(prediction['energy_j'])}"
        f" ({format_joules(prediction['energy_above_idle_j'])} above idle),"
        f" power {format_watts(prediction['power_w'])}"
    )
    lines.append(
        "  memory "
        + ", ".join(f"{name} {format_bytes(size)}" for name, size in prediction["memory_bytes"].items())
    )
    lines += [f"note: {note}" for note in (*summary["notes"], *summary["assumptions"])]
    if output is not None:
        checked, runner = summary["verification"], shlex.quote(str(output / "run.py"))
        lines.append(
            f"verified against {checked['reference']} on {checked['checked']}:"
            f" largest error {checked['error']:.1e} of the largest value"
        )
        lines.append(
            f"wrote {output}; next: python {runner} {'generate --help' if decoder else 'infer --help'}"
        )
    return "\n".join(lines)
