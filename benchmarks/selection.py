"""Ways to choose among sampled answers, compared on the same stored samples, as Markdown tables.

Each run adds questions to those in --work for as long as its --set allows; 0 minutes only makes the tables.
Every third question is kept for setting thresholds, and is not reported.
"""

import argparse
import dataclasses
import itertools
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from report import table
from shell import HERE, note

from qplan.errors import QplanError
from qplan.evaluation import intervals
from qplan.evaluation.journal import Journal, open_journal
from qplan.evaluation.questions import READERS, Question
from qplan.evaluation.rows import Data
from qplan.evaluation.run import identity
from qplan.evaluation.trials import Method, candidates_of
from qplan.runtime import Bundle, BundleError
from qplan.runtime.generation.best_of.candidates import SampledAnswer, votes
from qplan.runtime.generation.best_of.cascade import rank
from qplan.runtime.generation.best_of.rules import Rules
from qplan.runtime.generation.best_of.stopping import is_convincing, next_wave

PUBLISHED = Rules(entropy_keep=0.7, verify_keep=0.6, margin_nats=1.2, early_stop=False)
STAGES_OFF = {"entropy_keep": 1.0, "verify_keep": 1.0, "margin_nats": math.inf}
MOST_LOSS = 0.01  # of accuracy, for stopping early


@dataclasses.dataclass(frozen=True)
class Stored:
    question: Question
    greedy: SampledAnswer
    samples: Sequence[SampledAnswer]


# From a question's samples: the chance of being right, and the tokens drawn for it.
Way = Callable[[Stored], tuple[float, int]]


def draw(
    bundle: Bundle, questions: Sequence[Question], method: Method, journal: Journal, minutes: float
) -> None:
    """Several questions share the batch, so that no long answer decodes alone. Those begun are finished."""
    todo = [(index, question) for index, question in enumerate(questions) if index not in journal.records]
    batch, running = bundle.batch(2 * method.best_of, draft=False, reuse=True), {}
    deadline_s = time.process_time() + 60 * minutes
    while running or (todo and time.process_time() < deadline_s):
        if todo and len(batch) < method.best_of and time.process_time() < deadline_s:
            index, question = todo.pop(0)
            both = (dataclasses.replace(method, best_of=1), method)
            running[index] = [
                a for each in both for a in candidates_of(bundle, question, index, each).answers
            ]
            batch.add(running[index])
        batch.step()
        for index in [index for index, answers in running.items() if all(each.finish for each in answers)]:
            journal.add(
                index, {"answers": [dataclasses.asdict(SampledAnswer.of(a)) for a in running.pop(index)]}
            )


def any_of(pick: Callable[[Stored], Sequence[SampledAnswer]], join: Callable[[list[bool]], float]) -> Way:
    def way(stored: Stored) -> tuple[float, int]:
        pool = pick(stored)
        return join([stored.question.is_right(each) for each in pool]), sum(each.tokens for each in pool)

    return way


def majority(stored: Stored) -> tuple[float, int]:
    """A tie is broken at random."""
    kind, tally = stored.question.kind, votes(stored.samples, stored.question.kind)
    leaders = [each for each in stored.samples if tally[each.final(kind)] == max(tally.values(), default=0)]
    return sum(map(stored.question.is_right, leaders)) / len(leaders), sum(s.tokens for s in stored.samples)


def cascade(given: Rules, vote: bool = True) -> Way:
    """As a `Contest` draws and chooses."""

    def way(stored: Stored) -> tuple[float, int]:
        rules = dataclasses.replace(given, final_answer=stored.question.kind if vote else "none")
        drawn, total = 0, len(stored.samples)
        while size := next_wave(drawn, total, rules):
            drawn += size
            if is_convincing(stored.samples[:drawn], drawn / total, rules):
                break
        pool = stored.samples[:drawn]
        return stored.question.is_right(pool[rank(pool, rules)[0].index]), sum(each.tokens for each in pool)

    return way


def accuracy(way: Way, questions: Sequence[Stored]) -> float:
    return sum(way(each)[0] for each in questions) / len(questions)


def tuned(questions: Sequence[Stored]) -> tuple[Rules, Rules]:
    """The stages that do best, the published ones on a tie; and with the earliest stop that loses little."""
    subsets = (part for size in range(4) for part in itertools.combinations(STAGES_OFF.items(), size))
    options = [dataclasses.replace(PUBLISHED, **dict(part)) for part in subsets]
    best = max(options, key=lambda rules: accuracy(cascade(rules), questions))
    floor = accuracy(cascade(best), questions) - MOST_LOSS
    stops = [dataclasses.replace(best, early_stop=True, stop_agreement=n / 10) for n in range(3, 11)]
    return best, next((rules for rules in stops if accuracy(cascade(rules), questions) >= floor), stops[-1])


def tables(sets: dict[str, dict[int, Stored]], count: int) -> str:
    tuning = [each for found in sets.values() for index, each in found.items() if index % 3 == 0]
    shown = {name: [each for index, each in found.items() if index % 3] for name, found in sets.items()}
    shown["all"] = [each for found in shown.values() for each in found]
    best, stopping = tuned(tuning)
    ways = {
        "greedy": any_of(lambda each: [each.greedy], any),
        "one sample": any_of(lambda each: each.samples[:1], any),
        f"a random pick of {count}": any_of(lambda each: each.samples, lambda right: sum(right) / len(right)),
        "majority vote": majority,
        "the cascade": cascade(best),
        "the cascade with CSVET": cascade(stopping),
        f"pass@{count}": any_of(lambda each: each.samples, any),
    }
    text = table(
        "Percent right (95% interval), and tokens a question",
        ["", *(f"{name}, {len(found)} questions" for name, found in shown.items())],
        [[name, *(_cell(way, found) for found in shown.values())] for name, way in ways.items()],
    )
    pairs = {
        "the cascade, against majority vote": (cascade(best), majority),
        "with CSVET, against the cascade": (cascade(stopping), cascade(best)),
        "qplan's defaults, against majority vote": (cascade(Rules()), majority),
        "the published thresholds, against majority vote": (cascade(PUBLISHED), majority),
        "the vote on the final answer, among those": (cascade(PUBLISHED), cascade(PUBLISHED, vote=False)),
    }
    for name, off in STAGES_OFF.items():
        without = cascade(dataclasses.replace(PUBLISHED, **{name: off}))
        pairs[f"`{name}`, among those"] = (cascade(PUBLISHED), without)
    text += table(
        "\nPoints gained, question by question (95% interval), and the share of tokens saved",
        ["", *shown],
        [[name, *(_gain(*pair, found) for found in shown.values())] for name, pair in pairs.items()],
    )
    settings = ", ".join(f"{key}={getattr(stopping, key):g}" for key in (*STAGES_OFF, "stop_agreement"))
    return f"{text}\nSet on {len(tuning)} other questions: {settings}"


def _cell(way: Way, questions: Sequence[Stored]) -> str:
    right, tokens = zip(*map(way, questions), strict=True)
    value, (low, high) = intervals.share(right)
    return f"{100 * value:.1f} ({100 * low:.0f}–{100 * high:.0f}), {sum(tokens) / len(tokens):.0f}"


def _gain(way: Way, other: Way, questions: Sequence[Stored]) -> str:
    (right, tokens), (their_right, their_tokens) = (
        zip(*map(w, questions), strict=True) for w in (way, other)
    )
    gains = [100 * (ours - theirs) for ours, theirs in zip(right, their_right, strict=True)]
    value, bounds = intervals.mean(gains)
    spread = " ({:+.1f} to {:+.1f})".format(*bounds) if bounds and any(gains) else ""
    saved = 1 - sum(tokens) / sum(their_tokens)
    return f"{value:+.1f}{spread}{f', {saved:.0%}' if saved else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--set", nargs=3, action="append", required=True, metavar=("TASK", "FILE", "MINUTES"))
    parser.add_argument("--samples", type=int, default=16, help="default: 16")
    parser.add_argument("--work", type=Path, default=HERE / "work", help="keeps the samples")
    arguments = parser.parse_args()
    if arguments.samples < 2 or not all(
        task in READERS and minutes.replace(".", "", 1).isdecimal() for task, _, minutes in arguments.set
    ):
        parser.error(f"give 2 or more samples, a TASK among {', '.join(READERS)}, and MINUTES of CPU time")
    arguments.work.mkdir(parents=True, exist_ok=True)
    bundle, sets = Bundle(arguments.bundle, slots=2 * arguments.samples), {}
    for task, file, minutes in arguments.set:
        data, method = Data.read(Path(file)), Method(task, arguments.samples)
        questions, run = READERS[task](data), {**identity(bundle, data, method), "greedy": True}
        with open_journal(arguments.work / f"samples-{task}.jsonl", run) as journal:
            if float(minutes):
                draw(bundle, questions, method, journal, float(minutes))
        answers = {i: [SampledAnswer(**each) for each in r["answers"]] for i, r in journal.records.items()}
        sets[task] = {i: Stored(questions[i], greedy, samples) for i, (greedy, *samples) in answers.items()}
        note(f"{task}: {len(answers)} questions are stored")
        if len(answers) < 2:
            parser.error(f"{task} has too few questions stored; give it more minutes")
    print(tables(sets, arguments.samples))


if __name__ == "__main__":
    try:
        main()
    except (QplanError, BundleError) as error:
        sys.exit(f"error: {error}")
