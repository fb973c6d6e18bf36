"""Verifies the phases of a model that generates, by stepping it through its cache as its runner does."""

from pathlib import Path

import numpy as np

from qplan.build.verify.compare import blaming, compare, save_answer
from qplan.build.verify.decoder_steps import TOKENS, hardened, random_cases, stepped
from qplan.build.verify.logits import Expected, LogitsRow
from qplan.build.verify.reference import (
    Reference,
    Tolerance,
)
from qplan.build.verify.runner import Steps
from qplan.data.summary import Verification
from qplan.errors import TraceError
from qplan.passes import heap
from qplan.passes.eager import eager
from qplan.passes.model import Model, is_pretrained_model
from qplan.runtime.check import TOLERANCE, error_of, largest, thinned
from qplan.runtime.engines.base import Arrays
from qplan.runtime.format.manifest import Manifest
from qplan.runtime.format.phases import ENCODE

_TEXT_TOKENS = 96  # enough for every kind of pass


def verify_generation(
    reference: Reference, contents: Manifest, pipeline: Steps, folder: Path, text: Arrays | None
) -> Verification:
    """On random tokens, and on real `text` if there is any."""
    task, decoder = reference.model, contents.decoder
    assert decoder
    given = random_cases(contents, decoder, task.encoder_cases(reference.program))
    length = given[0]["ids"].shape[1]
    checked = f"{length} tokens stepped through the cache"
    checked += f", and {len(given)} random inputs through the encoder" if ENCODE in task.phases else ""
    known = slice(min(length, TOKENS) - 2, min(length, TOKENS))  # the rows that `run.py check` repeats

    if text is not None:
        text = {**text, "ids": text["ids"][:, :_TEXT_TOKENS]}
        checked += f", and {text['ids'].shape[1]} of {'held-out ' * reference.quantised}samples"
    if not reference.quantised:
        given = [hardened(given[0], decoder), *given[1:], *filter(None, [text])]
    cases = [(arrays, eager(task, arrays)) for arrays in given]
    _check_first_token(task, *cases[0])

    def question() -> Arrays:
        return {**given[0], "ids": given[0]["ids"][0, : known.stop]}

    if not reference.quantised:
        with blaming(reference, cases):
            worst = max(
                compare(
                    reference, step.logits, cases[step.case][1][0][0, step.places], Tolerance(), step.what
                )
                for step in stepped(pipeline, contents, decoder, given)
            )
        save_answer(
            reference, folder, question(), {"logits": cases[0][1][0][0, known]}, {"logits": TOLERANCE}
        )
        return Verification(checked=checked, error=worst, tolerance=TOLERANCE, reference=reference.name)

    reference.check_graph(cases)
    del cases
    groups = [Expected(reference, given, "random tokens")]
    if text is not None:
        groups.append(Expected(reference, [text], "held-out samples"))
    heap.trim()  # before the bundle is loaded
    verdicts = [
        group.judge(
            [
                LogitsRow(step.case, position, step.kind, logits)
                for step in stepped(pipeline, contents, decoder, group.cases)
                for position, logits in zip(step.places, step.logits, strict=True)
            ]
        )
        for group in groups
    ]
    if places := sorted({position for verdict in verdicts for _, position in verdict.own_limits}):
        checked += (
            f" (token {', '.join(map(str, places))}: ill-conditioned, so held to its own rounding noise)"
        )
    if rerouted := sum(verdict.rerouted for verdict in verdicts):
        checked += f" ({rerouted} tokens at or after a router's near tie are judged only by the median)"
    # A device may break a tie in another way than this machine did.
    stops = (stop for stop in range(known.stop, 1, -1) if not groups[0].tied[0][stop - 2 : stop].any())
    known = next((slice(stop - 2, stop) for stop in stops), known)
    first, answer = verdicts[0], groups[0].logits[0][known]
    limit = max(
        first.own_limits.get((0, position), first.limit) for position in range(known.start, known.stop)
    )
    allowed = limit * groups[0].scale / largest(thinned(answer))
    save_answer(reference, folder, question(), {"logits": answer}, {"logits": allowed})
    nearest = max(verdicts, key=lambda verdict: verdict.error / verdict.limit)
    return Verification(
        checked=checked, error=nearest.error, tolerance=nearest.limit, reference=reference.name
    )


def _check_first_token(model: Model, arrays: Arrays, answers: list[np.ndarray]) -> None:
    """Raises if a hand-written model treats a single token differently, since its trace is of two or more."""
    if is_pretrained_model(model.module):
        return
    (alone,), (together,) = eager(model, {**arrays, "ids": arrays["ids"][:, :1]}), answers
    if (error := error_of(alone, together[:, :1])) > TOLERANCE:
        raise TraceError(
            f"{model.place}: its logits for one token alone differ from those for the first of several, by"
            f" {error:.1e} of the largest value, so no bundle was written; make forward treat both alike"
        )
