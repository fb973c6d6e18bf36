"""The commands that take a model: `compile` and `plan`."""

import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from qplan.api import compiling
from qplan.api.results import PlanResult, summary_of
from qplan.cli import display
from qplan.cli.commands import explaining
from qplan.cli.options import FOLDER, PATH, planning_options
from qplan.cli.outcome import describe
from qplan.cli.refusals import reporting
from qplan.data.saved import as_saved
from qplan.data.summary import Summary
from qplan.errors import QplanError


@click.command("compile")
@planning_options
@click.option(
    "-o", "--output", type=FOLDER, default="build", metavar="DIR", help="The bundle's folder. Default: build."
)
@click.option("--remeasure", is_flag=True, help="Measure again, whatever the lock file holds.")
@click.option(
    "--build-cache/--no-build-cache", default=True, help="Reuse and keep the work of builds. Default: on."
)
def compile_command(as_json: bool, **options: Any) -> None:
    """Plan MODEL, emit its stages, verify them against PyTorch and write a bundle.

    MODEL is a .pt, .pt2 or .gguf file, a Hugging Face folder or name, or FILE.py:CALLABLE.
    """
    with reporting():
        summary = _call(compiling.compile, options)
    display.echo(json.dumps(as_saved(summary)) if as_json else describe(summary, options["output"]))


@click.command("plan")
@planning_options
@click.option("--explain", is_flag=True, help="Say why, as `qplan explain` does for a bundle.")
@click.option("--report", type=PATH, metavar="FILE.html", help="Write the explanation as a page.")
def plan_command(as_json: bool, explain: bool, report: Path | None, **options: Any) -> None:
    """Decide as `compile` would, but emit nothing. A Hugging Face model needs only its config."""
    with reporting():
        if explain and as_json:
            raise QplanError("--explain: --json prints nothing but JSON, which has the same facts; drop one")
        if report:
            explaining.check_page(report)
        summary = _call(compiling.plan, options)
        if explain:
            explaining.show(summary)
        else:
            display.echo(json.dumps(as_saved(summary)) if as_json else describe(summary, None))
        if report:
            explaining.write_page(summary, report)


def _call(function: Callable[..., PlanResult], options: dict[str, Any]) -> Summary:
    # A model's own code may print.
    with contextlib.redirect_stdout(sys.stderr), display.progress() as progress:
        return summary_of(function(**options, progress=progress))
