"""`generate --best-of`: its options, and what it says beside the answer."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..bundle import Bundle
from ..errors import BundleError
from ..generation.best_of import TEMPERATURE
from ..generation.sequence import Completion
from ..tasks.causal_lm import Prompt

_STOPPED = {"all drawn": "", "confident": ", which were convincing", "energy": ", within the energy budget"}
_SHOWN_CHARACTERS = 100


def add_options(command: argparse.ArgumentParser, positive: Callable[[str], int]) -> None:
    group = command.add_argument_group("best of N")
    add = group.add_argument
    add("--best-of", type=positive, metavar="N", help="draw up to N answers, and give the best")
    add(
        "--final-answer", metavar="KIND", help="let them vote on a short answer: number, choice, word or line"
    )
    add("--energy-budget", type=float, metavar="JOULES", help="for each prompt")
    add("--select", action="append", default=[], metavar="NAME=VALUE", help="set a threshold; repeatable")
    add("--explain", action="store_true", help="say why each candidate was dropped")
    add_meter(group)


def add_meter(command: "argparse._ActionsContainer") -> None:
    command.add_argument(
        "--meter", default="auto", help="of energy: auto, model, rapl, jetson, nvml:N or a hwmon file"
    )


def temperature(arguments: argparse.Namespace) -> float:
    if arguments.temperature is not None:
        return arguments.temperature
    return TEMPERATURE if (arguments.best_of or 1) > 1 else 0.0


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    named = {"final_answer": arguments.final_answer, "energy_budget_j": arguments.energy_budget}
    if not arguments.best_of:
        given = arguments.select or arguments.explain or arguments.meter != "auto"
        if given or any(value is not None for value in named.values()):
            raise BundleError(
                "--final-answer, --energy-budget, --select, --explain and --meter need --best-of"
            )
        return {}
    if arguments.samples > 1:
        raise BundleError("--samples gives every answer, and --best-of chooses one; give one of the two")
    from ..generation.best_of.rules import parse  # a plain `generate` starts sooner without

    return parse(arguments.select, **named)


def choose(
    bundle: Bundle,
    prompts: Sequence[Prompt],
    arguments: argparse.Namespace,
    select: dict[str, Any],
    options: dict[str, Any],
) -> tuple[list[Completion], list[dict[str, Any]]]:
    """The answer to each prompt, and the report of its choice."""
    chosen = [bundle.best_of(each, arguments.best_of, select, arguments.meter, **options) for each in prompts]
    for each in () if arguments.explain else chosen:
        del each.report["candidates"]
    return [each.completion for each in chosen], [each.report for each in chosen]


def notes(report: dict[str, Any]) -> Iterator[str]:
    for each in report.get("candidates", ()):
        text = json.dumps(each["text"][:_SHOWN_CHARACTERS], ensure_ascii=False)  # on one line, escapes shown
        fate = "chosen" if each["stage"] == "chosen" else f"dropped by {each['stage']}"
        final = "" if each["final_answer"] is None else f", answer {each['final_answer']}"
        name = f"candidate {each['index']} ({each['tokens']} tokens{final})"
        yield f"{name}: {fate}: {each['reason']}\n  {text}"
    yield (
        f"chose candidate {report['chosen']} of {report['drawn']}{_STOPPED[report['stopped']]}:"
        f" {report['tokens']} tokens in all, and {report['energy_j']:.3g} J,"
        f" {report['energy_basis']} ({report['energy_source']})"
    )
