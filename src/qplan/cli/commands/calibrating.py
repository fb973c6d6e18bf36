"""`qplan calibrate`."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from qplan.calibration.job import FAMILIES, ROUNDS, CalibrationJob
from qplan.cli import display
from qplan.cli.options import PATH, progress_option
from qplan.cli.refusals import reporting
from qplan.data.formats import FORMATS
from qplan.data.timed import FAMILY_OF
from qplan.errors import QplanError

_LINK_STEPS = (
    "  python run.py keygen KEYS                          # once, unless a bundle's keys are there",
    "  python run.py echo --host NAME --keys KEYS         # on each host",
    "  python run.py links --keys KEYS > results.json     # on the runner; on a host, add --host NAME",
)


@click.command("calibrate")
@click.option("--target", "file", required=True, type=PATH, metavar="FILE", help="`qplan probe` writes one.")
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Default: the target itself.")
@click.option("--device", "names", multiple=True, metavar="NAME", help="Repeatable. Default: all.")
@click.option(
    "--weights",
    multiple=True,
    type=click.Choice([*FORMATS]),
    help="A precision to measure. Repeatable. Default: the target's.",
)
@click.option(
    "--models",
    multiple=True,
    type=click.Choice(FAMILIES),
    help="A kind to measure. Repeatable. Default: all.",
)
@click.option(
    "--under-load", is_flag=True, help="Also time beside competing processes, to learn their effect."
)
@click.option(
    "--meter", metavar="METER", help="For power: rapl, jetson, nvml:N, a hwmon file, or model for none."
)
@click.option(
    "--like", metavar="DEVICE[:ENGINE]", help="Start from its calibration, and run each request once."
)
@click.option("--like-target", type=PATH, metavar="FILE", help="The target that has it. Default: this one.")
@click.option("--kit", type=PATH, metavar="DIR", help="Measure nothing; write a kit to run on the device.")
@click.option("--links", is_flag=True, help="With --kit: one with no models, which times the links to hosts.")
@click.option(
    "--results",
    multiple=True,
    type=PATH,
    metavar="FILE",
    help="Measure nothing; fit what a kit, or `run.py bench --json`, printed. Repeatable.",
)
@progress_option
def calibrate_command(
    file: Path,
    output: Path | None,
    like: str | None,
    like_target: Path | None,
    kit: Path | None,
    links: bool,
    results: tuple[Path, ...],
    **asked: Any,
) -> None:
    """Time small models on the target's devices, and write the fitted rates into the target."""
    from qplan.calibration import steps
    from qplan.calibration.fit import Like, fit
    from qplan.calibration.results import read_results
    from qplan.data.text import visible
    from qplan.target import load_target
    from qplan.target.editing import check_destination, write_calibration

    with reporting(), display.progress() as progress:
        measuring = any(asked.values())
        for wrong, message in (
            (kit and output, "--kit writes no target; drop -o"),
            (
                results and (kit or measuring),
                "--results measures nothing; drop the options that say what to measure",
            ),
            (links and (not kit or like or measuring), "--links goes with --kit DIR, and no other option"),
            (like_target and not like, "--like-target needs --like DEVICE"),
        ):
            if wrong:
                raise QplanError(message)
        target, output = load_target(file), output or file
        start = Like.named(like, load_target(like_target) if like_target else target) if like else None
        job = CalibrationJob(
            () if results or links else steps.chosen(target, asked["names"]),
            [*dict.fromkeys(asked["weights"])] or [target.workload.weights],
            () if links else asked["models"] or (start.families if start else FAMILIES),
            1 if start else ROUNDS,
            asked["under_load"],
            asked["meter"] or "auto",
        )
        if kit:
            notes = steps.export_kit(target, job, kit, progress)
            again = [
                "--target",
                file,
                *["--like", like] * bool(like),
                *["--like-target", like_target] * bool(like_target),
            ]
            lines = [
                f"wrote {kit}; copy it to {'each machine' if links else 'the device'}, and in it run:",
                "  python3 -m venv venv && . venv/bin/activate",
                "  pip install -r requirements.txt",
                *(_LINK_STEPS if links else ["  python run.py > results.json"]),
                f"then here: qplan calibrate {shlex.join(map(str, again))} --results results.json",
            ]
        else:
            check_destination(output)
            measured, notes = {str(path): read_results(path) for path in results}, []
            if not results:
                measured[str(file)], notes = steps.measure_here(target, job, progress)
            found = fit(measured, target, start)
            notes += found.notes
            if not found.entries and not found.links:
                raise QplanError(visible(f"{', '.join(measured)}: nothing was measured: {'; '.join(notes)}"))
            write_calibration(file, output, found.entries, found.links)
            lines = [*_entries(found.entries), *map(_link, found.links), f"wrote {output}"]
    display.echo("\n".join(map(visible, [*(f"note: {note}" for note in notes), *lines])))


def _entries(entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    from qplan.target.schema import ConditionSpec

    for processor in dict.fromkeys(entry["processor"] for entry in entries):
        rows = [["device", "engine", "weights", "for", "rate", "90% within", "learned effects"]]
        for entry in (each for each in entries if each["processor"] == processor):
            names = [entry["device"], entry["backend"], entry["weights"]]
            for name, fitted in ((name, entry[name]) for name in FAMILY_OF if name in entry):
                learned = ", ".join(
                    key for key in fitted.get("gate", ()) if key in ConditionSpec.model_fields
                )
                rate = fitted["bandwidth" if name == "decode" else "flops"]
                rows.append([*names, name, rate, f"{fitted['margin']:.0%}", learned or "none"])
            if power := entry.get("power"):
                rows.append([*names, "power", f"{power['floor']} to {power['full']}", "", ""])
        yield f"fitted to runs on {processor}:"
        yield from (f"  {line}" for line in display.aligned(rows))


def _link(link: Mapping[str, Any]) -> str:
    ends = " to ".join(["the runner", *link["hosts"]][-2:])
    text, each = (
        f"measured the link from {ends}: {link['bandwidth']}, {link['latency']}",
        link.get("exchange"),
    )
    return f"{text}; for a group's exchange, {each['bandwidth']}, {each['latency']}" if each else text
