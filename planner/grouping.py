"""Which devices can form a tensor-parallel group, which groups a search weighs, and each member's share."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations

from qplan.data.groups import Member, devices_of
from qplan.data.profile import Profile
from qplan.data.target import Device, Target
from qplan.planner.constants import Constants
from qplan.planner.cost import overlap, support
from qplan.planner.cost.group import Group, MemberLayers
from qplan.planner.cost.memory import whole_bytes
from qplan.planner.cost.roofline import phase_table
from qplan.planner.cost.topology import Topology, buses, crowded

_EVERY_SUBSET = 4  # devices; of more, only neighbours in speed are grouped
_MOST_MEMBERS = 8  # unless a pin names more
_SHARE_STEPS = 120  # so that noise in the speeds does not move the cuts, and most even shares are exact
_MOST_TRIES = 12


def why_unshareable(profile: Profile) -> str | None:
    """Why no group can run this model, to follow "since"."""
    if profile.encoding or not profile.autoregressive:
        return profile.indivisible or "it is not a decoder alone"
    every = (layer for own in (profile.layers, *profile.on_device.values()) for layer in own)
    return profile.indivisible or (
        None if any(x.exchanges for x in every) else "no layer of it can be divided"
    )


def why_ungroupable(device: Device) -> str | None:
    """The cause and the cure."""
    if device.kind != "cpu" or not device.on_cpu:
        return f"only CPUs can form a group, and its kind is {device.kind}; leave it out of the group"
    if device.static_shapes:
        return "a group takes no static shapes; drop static_shapes, or leave it out of the group"
    if not device.capabilities.collectives or device.prefill:
        return f"{device.backend_spec.title} cannot run in a group; set its backend to tvm or auto"
    return None


def form_groups(
    profile: Profile, target: Target, constants: Constants, pinned: Collection[str], unasked: bool
) -> list[Group]:
    """The `pinned` sites that are groups, and if `unasked`, those that a search should weigh."""
    devices = [
        device
        for device in target.devices.values()
        if not (why_ungroupable(device) or support.why_unusable(device, profile, target))
    ]
    named = [names for site in pinned if len(names := devices_of(site)) > 1]
    if len(devices) < 2 or why_unshareable(profile) or not (named or unasked):
        return []
    runs = 1, target.workload.new_tokens - 1
    tables = [phase_table(phase, profile, devices, target, constants) for phase in profile.phases]
    speeds = {
        device.name: 1
        / sum(n * table.work[device.name].whole_s for n, table in zip(runs, tables, strict=True))
        for device in devices
    }
    topology, sharer = Topology(target), _Sharer(profile, target, speeds)
    if unasked:
        named += [names for names in _candidates(speeds, topology.home) if _work_at_once(names, target)]
    return [
        Group(members := sharer.members(names), sharer.parts.of(members), topology.exchange(names, constants))
        for names in dict.fromkeys(named)
    ]


def _candidates(speeds: Mapping[str, float], home: str | None) -> Iterator[tuple[str, ...]]:
    """The fastest member leads, unless the runner's own device is one."""
    ranked = sorted(speeds, key=lambda name: -speeds[name])
    for size in range(2, min(len(ranked), _MOST_MEMBERS) + 1):
        found: Iterable[Sequence[str]] = combinations(ranked, size)
        if len(ranked) > _EVERY_SUBSET:
            starts = dict.fromkeys([*range(0, len(ranked) - size + 1, size), len(ranked) - size])
            found = (ranked[start : start + size] for start in starts)
        yield from (tuple(sorted(names, key=lambda name: name != home)) for names in found)


def _work_at_once(names: Sequence[str], target: Target) -> bool:
    """Whether each is known to have cores of its own."""
    return not any(crowded(target, names)) and not any(bus.takes_turns for bus in buses(target, names))


class _Sharer:
    """Shares follow speed, so that members end a layer together, as far as the whole model then fits.

    If it cannot fit, they follow memory, so that the group holds as many layers as it can.
    """

    def __init__(self, profile: Profile, target: Target, speeds: Mapping[str, float]) -> None:
        self._profile, self._target, self._speeds = profile, target, speeds
        self._sequences = overlap.in_flight(target, 1, decoder=True)
        self.parts = MemberLayers(profile)

    def members(self, names: Sequence[str]) -> tuple[Member, ...]:
        speeds = [self._speeds[name] for name in names]
        members, caps = _rounded(names, speeds), [1.0] * len(names)
        for _ in range(_MOST_TRIES):  # memory is not quite in proportion to a share, so the caps are refined
            fills = self._fills(members)
            if max(fills) <= 1:
                break
            for rank, (member, fill) in enumerate(zip(members, fills, strict=True)):
                if fill > 1:
                    caps[rank] = max(1e-3, min(caps[rank], member.share) / fill - 0.5 / _SHARE_STEPS)
            if sum(caps) < 1:
                return _rounded(
                    names, [member.share / fill for member, fill in zip(members, fills, strict=True)]
                )
            members = _rounded(names, _capped(speeds, caps))
        return members

    def _fills(self, members: Sequence[Member]) -> list[float]:
        """Of each one's memory, by its part of the whole model."""
        target = self._target
        return [
            whole_bytes(target.devices[name], layers, self._profile, target, self._sequences)
            / target.devices[name].usable_bytes
            for name, layers in self.parts.of(members).items()
        ]


def _capped(weights: Sequence[float], caps: Sequence[float]) -> list[float]:
    """Shares of 1 in proportion to the weights, except that none passes its cap."""
    shares, left, weight = [0.0] * len(weights), 1.0, sum(weights)
    for rank in sorted(range(len(weights)), key=lambda rank: caps[rank] / weights[rank]):
        shares[rank] = min(caps[rank], left * weights[rank] / weight)
        left, weight = left - shares[rank], weight - weights[rank]
    return shares


def _rounded(names: Sequence[str], weights: Sequence[float]) -> tuple[Member, ...]:
    """Like members get the same share."""
    steps = [max(1, round(_SHARE_STEPS * weight / sum(weights))) for weight in weights]
    return tuple(Member(name, count / sum(steps)) for name, count in zip(names, steps, strict=True))
