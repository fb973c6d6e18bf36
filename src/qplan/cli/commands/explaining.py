"""`qplan explain`, and the same for a plan that has no bundle."""

import json
import shutil
import sys
from pathlib import Path

import click

from qplan.cli import display
from qplan.cli.options import PATH, json_option
from qplan.cli.refusals import reporting
from qplan.data.saved import as_saved
from qplan.data.summary import Summary
from qplan.errors import QplanError

_COLUMNS = (48, 120)


@click.command("explain")
@click.argument("bundle", type=PATH)
@json_option
def explain_command(bundle: Path, as_json: bool) -> None:
    """Say why BUNDLE has the plan that it has.

    It reads only manifest.json, which may be named in the folder's place, as may a file from `plan --json`.
    """
    from qplan.report.reading import read_summary

    with reporting():
        summary = read_summary(bundle)
    if as_json:
        click.echo(json.dumps(as_saved(summary)))
    else:
        show(summary)


def show(summary: Summary) -> None:
    from qplan.report import as_text

    width = min(max(shutil.get_terminal_size((100, 24)).columns, _COLUMNS[0]), _COLUMNS[1])
    display.echo(as_text(summary, width, sys.stdout.isatty()))


def check_page(file: Path) -> None:
    """Before the planning. A page replaces its file, so a slip must not name a model or a target."""
    try:
        if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
            raise QplanError(f"{file}: --report writes a page; name a file that ends in .html")
        if not file.parent.is_dir():
            raise QplanError(f"{file}: there is no folder {file.parent}; name a file in one that exists")
    except OSError as error:
        raise _unwritable(file, error) from error


def write_page(summary: Summary, file: Path) -> None:
    from qplan.report import as_page

    try:
        file.write_text(as_page(summary), encoding="utf-8")
    except OSError as error:
        raise _unwritable(file, error) from error
    click.echo(f"wrote {file}", err=True)


def _unwritable(file: Path, error: OSError) -> QplanError:
    return QplanError(f"{file}: {error.strerror}; give --report another file")
