"""Chooses each matrix's format, so that the bytes allowed leave the least estimated KL divergence."""

import statistics
from collections.abc import Mapping
from itertools import pairwise

from torch.fx import Node

from qplan.data.formats import STORED, StoredName
from qplan.passes.program import value
from qplan.passes.quantise.matrices import Storage
from qplan.passes.quantise.sensitivity import Sensitivity


def allocate(
    storages: Mapping[Node, Storage],
    sensitivities: Mapping[Node, Sensitivity],
    copies: Mapping[Node, float] | None = None,
) -> dict[Node, StoredName]:
    """Each starts at its narrowest. Then comes the step that gains most for each byte, while the bytes last.

    Each bit gains less than the one before, so but for the last few steps this is the knapsack's optimum.
    A matrix stands for as many as `copies` says. The allowance also bounds the bytes that a token reads, or a
    mixture would spend its experts' spare bytes on the matrices that every token reads, and decode slowly.
    """
    known, copies = with_unseen(storages, sensitivities), copies or dict.fromkeys(storages, 1)
    chosen = {weight: storage.formats[0] for weight, storage in storages.items()}
    left = {w: copies[w] * (each.allowance - each.bytes(chosen[w])) for w, each in storages.items()}
    spare, spare_read = sum(left.values()), sum(left[w] * each.active for w, each in storages.items())
    steps = []
    for weight, storage in storages.items():
        for narrow, wide in pairwise(storage.formats):
            more = storage.bytes(wide) - storage.bytes(narrow)
            gain = known[weight].harm(STORED[narrow]) - known[weight].harm(STORED[wide])
            worth = gain / (more * storage.active) if more > 0 else float("inf")
            steps.append((worth, weight, narrow, wide, copies[weight] * more))
    for _, weight, narrow, wide, added in sorted(steps, key=lambda step: -step[0]):
        read = added * storages[weight].active
        if chosen[weight] == narrow and added <= spare and read <= spare_read:
            chosen[weight], spare, spare_read = wide, spare - added, spare_read - read
    return chosen


def with_unseen(
    storages: Mapping[Node, Storage], sensitivities: Mapping[Node, Sensitivity]
) -> dict[Node, Sensitivity]:
    """A matrix that no probe reached counts as an ordinary one."""
    seen = {weight: each for weight, each in sensitivities.items() if each.weights > 0}
    ordinary = statistics.median([each.weights / value(w).numel() for w, each in seen.items()] or [1.0])
    return {w: seen.get(w) or Sensitivity(ordinary * value(w).numel(), 0.0) for w in storages}
