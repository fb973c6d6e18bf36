"""The questions of each task, from the layouts in which it is published, and what counts as right."""

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qplan.evaluation.rows import Data, DataRow
from qplan.runtime.generation.best_of.candidates import SampledAnswer
from qplan.runtime.generation.best_of.finals import KINDS, words
from qplan.runtime.tasks.causal_lm import Prompt

_LETTERS = string.ascii_uppercase
_CONTEXT_WORDS = 40
_PLAIN_STOPS = ("\nQuestion:",)  # a base model goes on to invent the next one


@dataclass(frozen=True)
class Question:
    place: str
    text: str | list[dict[str, str]]  # or a conversation
    answers: Sequence[str]  # any of them is right
    kind: str  # of final answer
    new_tokens: int
    choices: Sequence[str] = ()
    continues: bool = False  # it is a text to go on with, even for a chat model

    def prompt(self, chat: bool) -> tuple[Prompt, Sequence[str]]:
        """With its stop strings."""
        if not isinstance(self.text, str) or self.continues:
            return self.text, ()
        text = "\n".join([self.text, *map("{}. {}".format, _LETTERS, self.choices)])
        if not chat:
            return f"Question: {text}\nAnswer:", _PLAIN_STOPS
        advice = "\nAnswer with the letter of the right choice." if self.choices else ""
        return [{"role": "user", "content": text + advice}], ()

    def is_right(self, candidate: SampledAnswer) -> bool:
        """With no kind of final answer, the text must hold an answer's words, in a row."""
        if self.kind == "none":
            text = f" {' '.join(words(candidate.text))} "
            return any(f" {' '.join(words(answer))} " in text for answer in self.answers)
        final = candidate.final(self.kind)
        return final is not None and any(final == KINDS[self.kind](answer, True) for answer in self.answers)


def _gsm8k(data: Data) -> list[Question]:
    def question(row: DataRow) -> Question:
        text, answer = row.get("question", str), str(row.get("answer", str, int)).rpartition("####")[2]
        if not _is_number(answer):
            row.refuse("`answer` does not end in `#### NUMBER`; check --task")
        return Question(row.place, text, [answer], "number", 320)

    return [question(row) for row in data.rows()]


def _arc(data: Data) -> list[Question]:
    return [_multiple_choice(row) for row in data.rows()]


def _multiple_choice(row: DataRow) -> Question:
    """In the layout of AI2's release, of the Hugging Face hub, or of llm-foundry."""
    asked = row.get("question query prompt", str, dict)
    holder = DataRow(row.place, asked) if isinstance(asked, dict) else row
    text, choices = holder.get("stem question query prompt", str), holder.get("choices", list, dict)
    labels: list[Any] = list(_LETTERS[: len(choices)])
    if isinstance(choices, dict):
        choices, labels = (DataRow(row.place, choices).get(key, list) for key in ("text", "label"))
    elif all(isinstance(each, dict) for each in choices):
        choices, labels = (
            [DataRow(row.place, c).get(key, str) for c in choices] for key in ("text", "label")
        )
    if not 2 <= len(choices) == len(labels) <= len(_LETTERS) or not all(
        isinstance(each, str) and each.strip() for each in choices
    ):
        row.refuse(f"`choices` must be from 2 to {len(_LETTERS)} texts, with one label each if they have any")
    key = row.get("answerKey gold answer", str, int)
    names = range(len(choices)) if isinstance(key, int) else labels if key in labels else choices
    if key not in names:
        row.refuse(f"its answer {key!a:.40} is none of its choices; give a label, a text, or a place from 0")
    text = text.removeprefix("Question:").strip()
    return Question(row.place, text, [_LETTERS[names.index(key)]], "choice", 8, choices)


def _continuation(data: Data) -> list[Question]:
    """From each long paragraph: the first plain word of four letters or more after its first forty."""
    questions = []
    for number, line in enumerate(data.text().split("\n"), 1):
        tokens = list(re.finditer(r"\S+", line))[_CONTEXT_WORDS:]
        if word := next((each for each in tokens if each[0].isalpha() and len(each[0]) > 3), None):
            place, text = f"{data.path}:{number}", line[: word.start()].rstrip()
            questions.append(Question(place, text, [word[0]], "word", 4, continues=True))
    return questions


def _own(data: Data) -> list[Question]:
    return [_multiple_choice(row) if row.fields.get("choices") else _open(row) for row in data.rows()]


def _open(row: DataRow) -> Question:
    text, given = (
        row.get("prompt question messages", str, list),
        row.get("answer answers", str, int, float, list),
    )
    if isinstance(text, list) and not all(
        isinstance(each, dict) and all(isinstance(each.get(key), str) for key in ("role", "content"))
        for each in text
    ):
        row.refuse("each of its messages must have a `role` and a `content`, both text")
    answers = given if isinstance(given, list) else [given]
    if not all(type(each) in (str, int, float) and words(str(each)) for each in answers):
        row.refuse("each answer must be a number, or a text with a letter or a digit in it")
    # Python would write a small or a large float with an exponent.
    texts = [np.format_float_positional(a, trim="-") if isinstance(a, float) else str(a) for a in answers]
    return Question(row.place, text, texts, "number" if all(map(_is_number, texts)) else "none", 320)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?", text.strip()) is not None


# The tasks in which the model writes its answers.
READERS: dict[str, Callable[[Data], list[Question]]] = {
    "wikitext-continuation": _continuation,
    "gsm8k": _gsm8k,
    "arc-challenge": _arc,
    "jsonl": _own,
}
