"""`qplan calibrate`."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from qplan.cli import display
from qplan.cli.options import PATH, progress_option
from qplan.cli.refusals import reporting
from qplan.data.target import Precision
from qplan.errors import QplanError


@click.command("calibrate")
@click.option("--target", "file", required=True, type=PATH, metavar="FILE", help="`qplan probe` writes one.")
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Default: the target itself.")
@click.option("--device", "names", multiple=True, metavar="NAME", help="Repeatable. Default: all.")
@click.option(
    "--weights",
    multiple=True,
    type=click.Choice(get_args(Precision)),
    help="A precision to measure. Repeatable. Default: the target's.",
)
@click.option("--kit", type=PATH, metavar="DIR", help="Measure nothing; write a kit to run on the device.")
@click.option("--results", type=PATH, metavar="FILE", help="Measure nothing; fit what a kit printed.")
@progress_option
def calibrate_command(
    file: Path,
    output: Path | None,
    names: tuple[str, ...],
    weights: tuple[Precision, ...],
    kit: Path | None,
    results: Path | None,
) -> None:
    """Time small models on the target's devices, and write the fitted rates into the target."""
    from qplan.calibration import steps
    from qplan.calibration.results import fitted, read_results
    from qplan.report.document import visible
    from qplan.target import load_target
    from qplan.target.editing import check_destination, write_calibration

    with reporting(), display.progress() as progress:
        if (kit and output) or (results and (kit or names or weights)):
            raise QplanError(
                "--kit writes no target, and --results takes a whole kit's; drop the other options"
            )
        target, output = load_target(file), output or file
        precisions = [*dict.fromkeys(weights)] or [target.workload.weights]
        if kit:
            notes = steps.export_kit(target, steps.chosen(target, names), precisions, kit, progress)
            lines = [
                f"wrote {kit}; copy it to the device, and in it run:",
                "  pip install -r requirements.txt && python run.py > results.json",
                f"then here: qplan calibrate --target {shlex.quote(str(file))} --results results.json",
            ]
        else:
            check_destination(output)
            if results:
                found, notes = read_results(results), []
            else:
                found, notes = steps.measure_here(target, steps.chosen(target, names), precisions, progress)
            entries, failures = fitted(found, target, str(results or file))
            notes += failures
            if not entries:
                raise QplanError(visible(f"{results or file}: nothing was measured: {'; '.join(notes)}"))
            write_calibration(file, output, entries)
            lines = [f"fitted to runs on {found.processor}:", *_table(entries), f"wrote {output}"]
    display.echo("\n".join(map(visible, [*(f"note: {note}" for note in notes), *lines])))


def _table(entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    rows = [["device", "engine", "weights", "prefill", "90% within", "decode", "90% within"]]
    for entry in entries:
        rows.append([entry["device"], entry["backend"], entry["weights"]])
        for phase, rate in (("prefill", "flops"), ("decode", "bandwidth")):
            rows[-1] += [entry[phase][rate], f"{entry[phase]['margin']:.0%}"]
    return (f"  {line}" for line in display.aligned(rows))
