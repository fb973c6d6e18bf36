"""`qplan diff`."""

import json
from collections.abc import Iterator
from pathlib import Path

import click

from qplan.cli import display
from qplan.cli.options import PATH, json_option
from qplan.cli.refusals import reporting
from qplan.errors import QplanError, ThresholdError
from qplan.report.diff.changes import DiffFindings


@click.command("diff")
@click.argument("old", type=PATH)
@click.argument("new", type=PATH)
@click.option(
    "--threshold",
    "thresholds",
    multiple=True,
    metavar="[NAME=]LIMIT",
    help="How much worse a figure may get: 10%, latency=2ms, memory=off. Repeatable. By default: latency,"
    " energy and memory 5%, kl and error 0.01, top1 1%, workload and basis 0 (they may not differ)."
    " first_token, per_token and throughput follow latency where that is a share. Also: power, placement.",
)
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@json_option
def diff_command(old: Path, new: Path, thresholds: tuple[str, ...], markdown: bool, as_json: bool) -> None:
    """Say what changed between two bundles, and exit with 5 if it got worse past a threshold.

    OLD and NEW are each a bundle, its manifest.json, or a file from `qplan plan --json`.
    """
    from qplan.api.comparing import diff
    from qplan.report.diff.thresholds import split
    from qplan.report.diff.wording import verdict

    with reporting():
        if markdown and as_json:
            raise QplanError("--markdown: --json prints nothing but JSON; drop one")
        result = diff(old, new, split(thresholds))
        if as_json:
            click.echo(json.dumps(result.as_dict()))
        elif markdown:
            click.echo(result.as_markdown().encode(), nl=False)  # UTF-8, whatever the runner's locale
        else:
            display.echo("\n".join(_lines(result)))
        if not result.passed:
            raise ThresholdError(
                f"{verdict(result)}; accept the new side as the baseline, or set --threshold"
            )


def _lines(result: DiffFindings) -> Iterator[str]:
    from qplan.data.text import visible
    from qplan.report.diff.wording import remarks, tables, verdict

    for title, rows in tables(result, visible, "~"):
        yield f"{title.lower()}:"
        yield from (f"  {line}" for line in display.aligned(rows))
    yield from remarks(result)
    yield f"{'passed' if result.passed else 'failed'}: {verdict(result)}"
