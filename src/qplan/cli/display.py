"""Writes to the terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import click

PROGRESS = "qplan.progress"  # the key under which --progress is kept in click's context
_ASCII = str.maketrans("█▚▓▒░▞●○◆◇■□·─│└┤┬–×→…≈", "#%=+:&*oD^#0.-|+++-x>.~")


def echo(text: str) -> None:
    """In what the output can encode."""
    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(_ASCII)
    click.echo(text.encode(encoding, "replace").decode(encoding))


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def shows_progress() -> bool:
    context = click.get_current_context(silent=True)
    wanted = context.meta.get(PROGRESS) if context else None
    return sys.stderr.isatty() if wanted is None else wanted


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """On a terminal, a spinner and a clock for each step; elsewhere, if asked, a line as each begins."""
    stream, start = sys.stderr, time.monotonic()
    if not shows_progress():
        yield lambda _: None
        return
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
            for task in display.tasks:
                display.update(task.id, completed=1, description=task.fields["step"])

        def begin(step: str) -> None:
            last = display.tasks[-1] if display.tasks else None
            if last and step.startswith(f"{last.fields['step']} ("):  # the same step, with an estimate
                display.update(last.id, description=step)
            else:
                finish_steps()
                display.add_task(step, total=1, step=step)

        yield begin
        finish_steps()
