"""A task as a list of trials, each of which runs the bundle once and returns a record of it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from qplan.errors import QplanError
from qplan.evaluation.likelihood import surprise
from qplan.evaluation.questions import READERS, Question
from qplan.evaluation.rows import Data
from qplan.runtime import Bundle, BundleError, Sampling
from qplan.runtime.generation.best_of import TEMPERATURE
from qplan.runtime.generation.best_of.request import BestOfN
from qplan.runtime.generation.best_of.rules import Rules
from qplan.runtime.generation.sequence import check_prompt
from qplan.runtime.inputs.tokenizer import Tokenizer
from qplan.runtime.telemetry.energy import Energy

PERPLEXITY, BY_LIKELIHOOD = "wikitext", "arc-likelihood"
Record = dict[str, Any]
Trial = Callable[[], Record]
_WINDOW = 1024


@dataclasses.dataclass(frozen=True)
class Method:
    """All that changes a trial's result, beside the bundle and the data. None takes the task's default."""

    task: str
    best_of: int = 1
    temperature: float | None = None
    seed: int = 0
    max_new_tokens: int | None = None
    chat: bool | None = None
    select: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    window: int | None = None

    def __post_init__(self) -> None:
        Rules.of(self.select)
        if self.window and self.task != PERPLEXITY:
            raise QplanError(f"--window is for --task {PERPLEXITY}; leave it out")
        writes = self.temperature or self.max_new_tokens or self.chat or self.select or self.best_of > 1
        if writes and self.task not in READERS:
            raise QplanError(f"--task {self.task} samples no answers; leave out the options for those")


def trials(bundle: Bundle, data: Data, method: Method, energy: Energy, part: slice) -> dict[int, Trial]:
    """By their places in the whole set. Each is checked here, so that no long run ends on a bad row."""
    if (tokenizer := bundle.tokenizer) is None:
        raise QplanError(f"{bundle.folder}: it has no tokenizer, so it reads no text; compile one that has")
    if method.task == PERPLEXITY:
        windows = list(enumerate(_windows(bundle, tokenizer, data, method.window)))[part]
        return {index: partial(_read, bundle, *window) for index, window in windows}
    found: dict[int, Trial] = {}
    questions = READERS["arc-challenge" if method.task == BY_LIKELIHOOD else method.task](data)
    for index, question in list(enumerate(questions))[part]:
        try:
            if method.task == BY_LIKELIHOOD:
                found[index] = partial(_weigh, bundle, question, *_endings(bundle, question))
            else:
                question = dataclasses.replace(
                    question, kind=method.select.get("final_answer", question.kind)
                )
                candidates_of(
                    bundle, question, index, dataclasses.replace(method, best_of=min(method.best_of, 2))
                )
                found[index] = partial(_answer, bundle, question, index, method, energy)
        except BundleError as error:
            raise QplanError(f"{question.place}: {error}") from error
    return found


def candidates_of(bundle: Bundle, question: Question, index: int, method: Method) -> BestOfN:
    chat = bundle.decoder.chat_template is not None if method.chat is None else method.chat
    (prompt, stop), usual = question.prompt(chat), TEMPERATURE if method.best_of > 1 else 0.0
    temperature = usual if method.temperature is None else method.temperature
    return bundle.language_model.best_of(
        bundle.encode(prompt, as_text=True),
        method.best_of,
        Rules.of({**method.select, "final_answer": question.kind}),
        sampling=Sampling(temperature, seed=(method.seed << 32) + index),  # each question has its own noise
        max_new_tokens=method.max_new_tokens or question.new_tokens,
        stop=stop,
    )


def _answer(bundle: Bundle, question: Question, index: int, method: Method, energy: Energy) -> Record:
    best_of = candidates_of(bundle, question, index, method)
    report = bundle.select(best_of, energy).report
    right = [question.is_right(candidate) for candidate in best_of.candidates]
    return {
        "right": right[report["chosen"]],
        "any_right": any(right),
        "unanswered": question.kind != "none" and report["final_answer"] is None,
        "tokens": report["tokens"],
        "samples": report["drawn"],
        "expected": question.answers,
        "candidates": [{**each, "right": r} for each, r in zip(report["candidates"], right, strict=True)],
    }


def _windows(
    bundle: Bundle, tokenizer: Tokenizer, data: Data, size: int | None
) -> Iterator[tuple[list[int], int]]:
    """They do not overlap. Each begins as the tokenizer begins a text, and with its first token to score."""
    context, (whole, bare) = (
        bundle.decoder.max_context,
        (tokenizer.encode("a", each) for each in (True, False)),
    )
    start, size = whole[: whole.index(bare[0])] if bare else [], size or min(_WINDOW, context)
    if not len(start) + 2 <= size <= context:
        raise QplanError(f"--window is {size}; give from {len(start) + 2} to the bundle's context, {context}")
    try:
        ids, step = tokenizer.encode(data.text(), add_special_tokens=False, as_text=True), size - len(start)
    except BundleError as error:
        raise QplanError(f"{data.path}: {error}") from error
    for at in range(0, len(ids) - 1, step):
        yield [*start, *ids[at : at + step]], len(start) or 1


def _read(bundle: Bundle, ids: list[int], first: int) -> Record:
    return {"nats": surprise(bundle, ids, first), "tokens": len(ids) - first}


def _endings(bundle: Bundle, question: Question) -> tuple[int, list[list[int]]]:
    """How many tokens the choices share, and the question ended by each."""
    stem = f"Question: {question.text}\nAnswer:"
    own, *texts = (
        bundle.encode(f"{stem}{end}", as_text=True) for end in ["", *map(" {}".format, question.choices)]
    )
    for ids in texts:
        check_prompt(bundle.decoder, ids)
    # A choice may join the stem's last token.
    return next(n for n in range(len(own), 0, -1) if all(ids[:n] == own[:n] for ids in texts)), texts


def _weigh(bundle: Bundle, question: Question, shared: int, texts: Sequence[list[int]]) -> Record:
    """The choice with the least surprise for each of its characters."""
    nats = [surprise(bundle, ids, shared, cached=shared - 1 if n else 0) for n, ids in enumerate(texts)]
    best = min(range(len(texts)), key=lambda n: nats[n] / len(question.choices[n]))
    right = chr(ord("A") + best) in question.answers
    tokens = sum(len(ids) - shared for ids in texts)
    return {
        "right": right,
        "any_right": right,
        "unanswered": False,
        "tokens": tokens,
        "samples": 1,
        "nats": nats,
    }
