"""`qplan eval`."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from qplan.cli import display
from qplan.cli.options import PATH, json_option, progress_option
from qplan.cli.refusals import reporting
from qplan.errors import MismatchError, QplanError

TASKS = ("wikitext", "wikitext-continuation", "gsm8k", "arc-challenge", "arc-likelihood", "jsonl")
_ALIASES = {"perplexity": "wikitext", "continuation": "wikitext-continuation", "arc": "arc-challenge"}
_COUNT, _NUMBER = click.IntRange(1, 2**31), click.IntRange(0, 2**31)
_LINE_PERIOD_S = 10


def _task(context: click.Context, option: click.Parameter, name: str) -> str:
    name = name.lower().replace("_", "-")
    return click.Choice(TASKS).convert(_ALIASES.get(name, name), option, context)


@click.command("eval")
@click.argument("bundle", type=PATH)
@click.option("--task", required=True, callback=_task, metavar="NAME", help=f"{', '.join(TASKS)}.")
@click.option("--data", required=True, type=PATH, metavar="FILE", help="Text, JSON Lines or Parquet.")
@click.option("--limit", type=_COUNT, metavar="N", help="Only this many questions, or windows of text.")
@click.option("--skip", type=_NUMBER, default=0, metavar="N", help="Leave out this many at the start.")
@click.option("--best-of", type=_COUNT, default=1, metavar="N", help="Draw up to N answers, and choose one.")
@click.option("--temperature", type=float, metavar="T", help="Default: 0, or 0.7 with --best-of.")
@click.option("--seed", type=_NUMBER, default=0, metavar="N")
@click.option("--max-new-tokens", type=_COUNT, metavar="N", help="Default: the task's.")
@click.option("--chat/--no-chat", default=None, help="Ask through the chat template. Default: if it has one.")
@click.option(
    "--final-answer", metavar="KIND", help="number, choice, word, line or none. Default: the task's."
)
@click.option("--energy-budget", type=float, metavar="JOULES", help="For each question.")
@click.option("--select", multiple=True, metavar="NAME=VALUE", help="A threshold of the choice. Repeatable.")
@click.option(
    "--window", type=_COUNT, metavar="TOKENS", help="For perplexity. Default: 1024, or the context."
)
@click.option("--meter", default="auto", help="Of energy: auto, model, rapl, jetson, nvml:N or a hwmon file.")
@click.option("--results", type=PATH, metavar="FILE", help="Keep every sample here, as JSON Lines.")
@click.option("--keys", type=PATH, metavar="DIR", help="For a bundle with workers; from `run.py keygen`.")
@json_option
@progress_option
def eval_command(
    bundle: Path,
    data: Path,
    limit: int | None,
    skip: int,
    final_answer: str | None,
    energy_budget: float | None,
    select: tuple[str, ...],
    meter: str,
    results: Path | None,
    keys: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure how often BUNDLE is right, and the energy that it takes.

    After an interruption, the same command goes on where it stopped.
    """
    from qplan.evaluation.rows import Data
    from qplan.evaluation.run import evaluate
    from qplan.evaluation.trials import Method
    from qplan.runtime import Bundle, BundleError, Links
    from qplan.runtime.errors import WrongResultError
    from qplan.runtime.generation.best_of.rules import parse

    with reporting(), _progress() as progress:
        try:
            settings = parse(select, final_answer=final_answer, energy_budget_j=energy_budget)
            method, part = Method(select=settings, **options), slice(skip, limit and skip + limit)
            with Bundle(bundle, links=Links(keys)) as loaded:
                summary = evaluate(loaded, Data.read(data), method, part, meter, results, progress)
        except BundleError as error:
            raise (MismatchError if isinstance(error, WrongResultError) else QplanError)(
                str(error)
            ) from error
    display.echo(json.dumps(summary) if as_json else "\n".join(_lines(summary)))


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """On a terminal, a bar; elsewhere, if asked, a line now and then."""
    if not display.shows_progress():
        yield lambda *_: None
        return
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=1) as bar:
            task = bar.add_task("evaluating", total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    start_s, due_s = time.monotonic(), 0.0

    def show(done: int, total: int) -> None:
        nonlocal due_s
        if (now_s := time.monotonic() - start_s) >= due_s or done == total:
            click.echo(f"[{now_s:5.1f} s] {done} of {total} done", err=True)
            due_s = now_s + _LINE_PERIOD_S

    yield show


def _lines(summary: Mapping[str, Any]) -> Iterator[str]:
    def line(name: str, estimate: Mapping[str, Any], form: str, note: str = "") -> str:
        bounds = estimate["interval"] and f"  ({' to '.join(map(form.format, estimate['interval']))})"
        return f"  {name:<16}{form.format(estimate['value'])}{bounds or ''}  {note}".rstrip()

    score, basis, count = summary["score"], summary["energy_basis"], summary["queries"]
    resumed = f", {summary['resumed']} of them from an earlier run" if summary["resumed"] else ""
    noun = "questions" if "ipw" in summary else f"windows, {summary['tokens']} tokens"
    yield f"{summary['model']} on {summary['task']}: {count} {noun}{resumed}; 95% intervals"
    if "ipw" not in summary:
        yield line("perplexity", score, "{:.2f}")
    else:
        passed = summary["pass_at_k"]
        yield line("accuracy", score, "{:.1%}", "of the chosen answer")
        drawn = f"any right among the {summary['mean_samples']:.3g} samples drawn, on average"
        yield line(f"pass@{passed['k']}", passed, "{:.1%}", drawn if passed["k"] > 1 else "")
    yield line("joules a query", summary["joules_per_query"], "{:.3g}", basis)
    yield f"  {'mean watts':<16}{summary['mean_watts']:.3g}  {basis}"
    if summary.get("ipw") is not None:
        yield f"  {'IPW':<16}{summary['ipw']:.3g}  {basis}: pass@k in percent over mean watts"
    yield f"energy is {basis}: {summary['energy_source']}"
    if summary.get("unanswered"):
        yield f"{summary['unanswered']} chosen texts held no final answer; --max-new-tokens may be too low"
