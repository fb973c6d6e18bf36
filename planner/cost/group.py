"""A tensor-parallel group, as the cost model reads it."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from qplan.data.groups import Member, site_of
from qplan.data.profile import Layer, Profile, Step
from qplan.planner.arithmetic import Array
from qplan.planner.cost.timing import Passes
from qplan.planner.cost.topology import Route


class Group(NamedTuple):
    members: tuple[Member, ...]
    layers: Mapping[str, tuple[Layer, ...]]  # by device, in rank order: its part of each layer
    link: Route  # what one round of an exchange takes

    @property
    def site(self) -> str:
        return site_of(self.layers)


class MemberLayers:
    """Divides the model's layers. Groups of like devices in like shares get the very same parts."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._known: dict[tuple[int, tuple[float, ...], int], tuple[Layer, ...]] = {}

    def of(self, members: Sequence[Member]) -> dict[str, tuple[Layer, ...]]:
        shares, found = tuple(member.share for member in members), {}
        for rank, member in enumerate(members):
            whole = self._profile.layers_on(member.device)
            if (key := (id(whole), shares, rank)) not in self._known:
                self._known[key] = tuple(layer.of_member(shares, rank) for layer in whole)
            found[member.device] = self._known[key]
        return found


def expert_imbalance(layers: Sequence[Layer], passes: Passes, members: int) -> Array:
    """By pass and layer, how many times the mean member's time the busiest takes.

    Members hold whole experts, and the few that a token chooses seldom fall evenly among them.
    """
    # The expected greatest of so many deviations that sum to zero, by Blom's approximation.
    greatest = NormalDist().inv_cdf((members - 0.375) / (members + 0.25)) * math.sqrt(members / (members - 1))

    def factor(layer: Layer, step: Step) -> float:
        experts = next((each.grain.length for each in layer.divisions if each.has_experts), 0)
        if experts < 2 or not (read := sum(each.at(step).bytes for each in layer.experts)):
            return 1.0
        chosen = experts * read / sum(each.bytes for each in layer.experts)
        variance = chosen * (members - 1) / members**2 * (experts - chosen) / (experts - 1)  # hypergeometric
        excess = min(members - 1, greatest * math.sqrt(max(0.0, variance)) * members / chosen)
        return 1 + excess * read / layer.cost(step).bytes

    return np.array(
        [[factor(layer, step) if layer.experts else 1.0 for layer in layers] for step, _ in passes]
    )
