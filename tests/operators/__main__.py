"""`scripts/operators`: runs the sweep, and writes the manual's tables unless it was narrowed."""

import re
import sys
from pathlib import Path

import click
from harness import DEVICES, ROOT

from operators import sweep, table
from operators.database import DTYPES, pairs
from operators.results import Results


@click.command()
@click.option("--only", default=".*", help="A regular expression for the operators' whole names.")
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(DTYPES), default=DTYPES)
@click.option("--backend", "backends", multiple=True, type=click.Choice(DEVICES), default=tuple(DEVICES))
@click.option("--samples", type=click.IntRange(1), help="The most samples of each operator. Default: all.")
@click.option(
    "--again",
    type=click.Choice(["changed", "all", "failed", "nothing"]),
    default="changed",
    help="Which kept results to replace. Those that failed always are. `nothing` runs no sample at all.",
)
@click.option("--results", "folder", type=Path, default=ROOT / "build/operators", help="Where they are kept.")
@click.option("--jobs", default=1, help="Processes to run at once.")
def main(only, dtypes, backends, samples, again, folder, jobs):
    results, chosen = Results(folder), [pair for pair in pairs(dtypes) if re.fullmatch(only, pair[0])]
    if not chosen:
        raise click.BadParameter(f"no operator of op_db is named {only} at these types", param_hint="--only")
    if again != "nothing":
        sweep.run(sweep.due(results.records(chosen, backends), samples, again), backends, results, jobs)
    records = results.records(chosen, backends)
    lines = [line for record in records for line in record.complaints]
    count = sum(len(record.verdicts) for record in records)
    click.echo("\n".join([*lines, f"{count} verdicts, {len(lines)} at fault"]))
    if len(records) == len(pairs()) * len(DEVICES):
        table.write(records)
    sys.exit(bool(lines))


main()
