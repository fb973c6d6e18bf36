"""CSVET: draws candidates in waves, and stops once those so far are convincing."""

import math
from collections.abc import Sequence

from .candidates import SampledAnswer, votes
from .rules import Rules


def next_wave(drawn: int, total: int, rules: Rules) -> int:
    """A remainder smaller than a wave joins the one before: in a batch it costs far less than alone."""
    size = rules.wave if drawn else max(rules.min_samples, math.ceil(rules.min_share * total - 1e-9))
    left = total - drawn
    return size if rules.early_stop and left - size >= rules.wave else left


def is_convincing(candidates: Sequence[SampledAnswer], spent: float, rules: Rules) -> bool:
    """`spent` is the share of the budget that has gone: of the samples or the energy, whichever is more."""
    leniency = 1 - rules.relax * spent
    if rules.final_answer != "none":
        most = max(votes(candidates, rules.final_answer).values(), default=0)
        return most / len(candidates) >= rules.stop_agreement * leniency
    return math.exp(max(each.confidence for each in candidates)) >= rules.stop_confidence * leniency
