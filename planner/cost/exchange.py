"""What the members of a tensor-parallel group spend on exchanging their partial results.

This follows the algorithms of `templates/executor/collectives.c`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qplan.data.profile import Layer
from qplan.planner.arithmetic import Array
from qplan.planner.cost.timing import Passes

_MOST_SPARE_BYTES = 8192  # that a member sends beyond the least, to save a round
PASS_ROUNDS = 2  # the leader sends a pass's inputs, and hears that each member has ended it


class Traffic(NamedTuple):
    """Of the busiest member, by pass and then by layer. Each round waits for one message from every peer."""

    rounds: Array
    sent_bytes: Array  # it receives as many meanwhile


def traffic(layers: Sequence[Layer], passes: Passes, members: int, alike: bool) -> Traffic:
    """`alike`: the members round alike, and so need no exchange to agree on a router's choice."""

    def of_layer(layer: Layer) -> list[tuple[float, float]]:
        found: list[tuple[float, float]] = []
        for step, _ in passes:
            sums = layer.exchanges if alike else layer.agreements + layer.exchanges
            each = [_all_reduce(size.at(step), members) for size in sums]
            # The logits' gather travels with the end of the pass.
            gathered = layer.gathered.at(step) * (members - 1) / members
            found.append((sum(rounds for rounds, _ in each), sum(sent for _, sent in each) + gathered))
        return found

    keys = [(layer.exchanges, layer.agreements, layer.gathered) for layer in layers]  # blocks repeat
    known = {key: of_layer(layer) for key, layer in dict(zip(keys, layers, strict=True)).items()}
    return Traffic(*np.array([known[key] for key in keys], np.float64).T)


def _all_reduce(size: float, members: int) -> tuple[int, float]:
    """A small tensor goes whole to every peer. A large one takes a reduce-scatter and an all-gather."""
    whole, scattered = (members - 1) * size, 2 * size * (members - 1) / members
    return (1, whole) if whole - scattered <= _MOST_SPARE_BYTES else (2, scattered)
