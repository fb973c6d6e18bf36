"""What the choice knows of one sampled answer."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..sequence import TokenSequence
from .finals import KINDS

CUT = "energy"  # the `finish` of one that the energy budget ended


@dataclass(frozen=True)
class SampledAnswer:
    """The three means are over its tokens, and of the model's own distribution, before any temperature."""

    text: str
    tokens: int
    finish: str
    entropy: float  # nats
    probability: float
    confidence: float  # the log probability, in nats

    @staticmethod
    def of(sequence: TokenSequence) -> "SampledAnswer":
        steps, count = sequence.logprobs, len(sequence.logprobs)
        return SampledAnswer(
            text="".join(sequence.pieces),
            tokens=count,
            finish=sequence.finish or CUT,
            entropy=sum(step.entropy for step in steps) / count,
            probability=sum(math.exp(step.logprob) for step in steps) / count,
            confidence=sum(step.logprob for step in steps) / count,
        )

    def final(self, kind: str) -> str | None:
        return KINDS[kind](self.text, self.finish in ("eos", "stop"))


def votes(candidates: Sequence[SampledAnswer], kind: str) -> "Counter[str]":
    return Counter(final for each in candidates if (final := each.final(kind)) is not None)
