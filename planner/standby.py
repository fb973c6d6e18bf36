"""Plans for when devices are lost or too hot. All are loaded at once, so they must fit in memory together."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby, islice, permutations

from qplan.data.groups import site_of
from qplan.data.plan import Decision, Footprint, Plan, PlannedStage, Search, Standby
from qplan.data.profile import Layer, Profile
from qplan.data.target import Limits, Target
from qplan.data.units import format_bytes, format_seconds
from qplan.errors import NoPlanError, NoRoomError, QplanError
from qplan.planner.choose import choose_plan
from qplan.planner.cost.group import MemberLayers
from qplan.planner.cost.limits import misses
from qplan.planner.cost.memory import MemoryModel, resident_bytes

MOST_PLANS = 64
_MOST_SUBSTITUTES = 12
_NO_GROUPS = "groups: the search formed none, as they left no room for the plans that survive a failure"
HOT = 0.93  # the share of max_temperature at which the runner steps in


def with_standbys(profile: Profile, target: Target, search: Search, decision: Decision) -> Decision:
    """Adds a plan for every loss that must be survived, and a cooler one for each sensor where it can."""
    if not (target.survive_failures or any(target.devices[name].sensor for name in decision.plan.devices)):
        return decision
    reserve = _Reserve(profile, target, search, decision.plan, groups=True)
    try:
        return _covered(decision, target, reserve)
    except NoRoomError as refusal:
        plans = decision.plan, *(each.plan for each in reserve.standbys)
        if not any(stage.members for plan in plans for stage in plan.stages):
            raise
        with contextlib.suppress(NoPlanError):  # a member's weights serve no other plan, as a stage's may
            plain = choose_plan(profile, target, search, unasked_groups=False)
            plain = replace(plain, notes=(*plain.notes, _NO_GROUPS))
            return _covered(plain, target, _Reserve(profile, target, search, plain.plan, groups=False))
        raise refusal from None


def _covered(decision: Decision, target: Target, reserve: "_Reserve") -> Decision:
    sensed = [name for name in decision.plan.devices if target.devices[name].sensor]
    notes = list(decision.notes)
    # A loss that hits a plan is followed through that plan's devices alone: any other changes nothing.
    losses: dict[frozenset[str], Plan] = {frozenset(): decision.plan}
    for _ in range(target.survive_failures):
        further = dict.fromkeys(lost | {name} for lost, plan in losses.items() for name in plan.devices)
        losses = {lost: reserve.cover(lost) for lost in further}
    for name in sensed:
        try:
            reserve.cover(frozenset([name]))
        except NoPlanError:
            if decision.prediction.temperature_c.get(name, 0) > HOT * target.devices[name].max_temperature_c:
                notes.append(
                    f"devices.{name}: it is predicted to get hot, and no plan avoids it, so the"
                    " runner will pace it; sustained load will then be slower than predicted"
                )
    resident = reserve.resident([decision.plan, *(each.plan for each in reserve.standbys)])
    unused = {
        name: f"{why}; it holds standby stages" if name in resident else why
        for name, why in decision.unused.items()
    }
    memory = {
        name: parts._replace(second_copy=parts.second_copy + max(0, resident[name] - sum(parts)))
        for name, parts in decision.memory.items()
    }
    return replace(
        decision,
        standbys=tuple(reserve.standbys),
        prediction=replace(decision.prediction, memory_bytes=resident),
        memory=memory,
        unused=unused,
        notes=(*notes, *map(_note, reserve.standbys)),
    )


class _Reserve:
    def __init__(self, profile: Profile, target: Target, search: Search, main: Plan, groups: bool) -> None:
        self._groups = groups
        self._profile, self._target, self._main = profile, target, main
        self._search = Search(seed=search.seed)  # pins bind the main plan alone
        self._memory = MemoryModel(profile, target, target.workload.max_context or 0)
        self._parts, self._held = MemberLayers(profile), cache(self._held_by)
        self.standbys: list[Standby] = []

    def cover(self, lost: frozenset[str]) -> Plan:
        """A plan without these devices: one that is there already, or else a new one."""
        plans = [self._main, *(each.plan for each in self.standbys)]
        if known := next((plan for plan in plans if lost.isdisjoint(plan.devices)), None):
            return known
        without = tuple(name for name in self._target.devices if name in lost)
        problem, no_room = "no other device is left", False
        if len(plans) >= MOST_PLANS:
            problem = f"a bundle holds at most {MOST_PLANS} plans"
        for target, search in self._attempts(lost, plans) if len(plans) < MOST_PLANS else ():
            try:
                found = choose_plan(self._profile, target, search, unasked_groups=self._groups)
            except QplanError as error:
                problem, no_room = str(error), isinstance(error, NoRoomError)
                continue
            if short := self._shortfall([*plans, found.plan]):
                problem, no_room = short, True
                continue
            # A device that is hot, or cut off, still idles.
            idle_w = sum(self._target.devices[name].idle_power_w for name in lost)
            prediction = replace(found.prediction, power_w=found.prediction.power_w + idle_w)
            missed = tuple(map(str, misses(prediction, self._target.limits)))
            self.standbys.append(Standby(without, found.plan, prediction, missed))
            return found.plan
        raise (NoRoomError if no_room else NoPlanError)(
            f"{self._target.place('survive_failures')}: the loss of {' and '.join(without)} cannot be"
            f" survived: {problem}"
        )

    def resident(self, plans: Sequence[Plan]) -> dict[str, int]:
        """Bytes by device, with each distinct stage loaded once."""
        resident: dict[str, int] = {}
        engines: set[tuple[str, str]] = set()
        mapped: set[tuple[object, ...]] = set()
        # Decode first, as for one plan, so that what a process shares counts for the same device.
        routes = (route for plan in plans for route in reversed([*plan.phases.values()]))
        for stage in dict.fromkeys(stage for route in routes for stage in route):
            for name, parts, layers in self._held(stage):
                device = replace(stage, device=name).device_in(self._target)
                size = parts.weights + parts.cache + parts.scratch + parts.engine
                if device.static_shapes:  # a graph for each phase
                    size += parts.second_copy
                if (name, device.backend) in engines:
                    size -= resident_bytes(device, self._profile)
                else:
                    size -= self._memory.shared_bytes(name, resident)
                if device.backend_spec.maps_weights and device.on_cpu:  # a member's files hold its own part
                    own = {(name, stage.members, key): n for x in layers for key, n in x.weights.items()}
                    size -= sum(n for key, n in own.items() if key in mapped)
                    mapped |= own.keys()
                engines.add((name, device.backend))
                resident[name] = resident.get(name, 0) + size
        return resident

    def _held_by(self, stage: PlannedStage) -> list[tuple[str, Footprint, Sequence[Layer]]]:
        """Each of its devices, with what that would hold for this stage alone, and its part of the layers."""
        profile, target, memory = self._profile, self._target, self._memory
        layers = {stage.device: profile.layers_on(stage.device, "decode")}
        if stage.members:
            layers = self._parts.of(stage.members)
            memory = MemoryModel(profile, target, target.workload.max_context or 0, [layers])
        found = memory.footprints([[(stage.site, stage.start, stage.stop)]], self._main.overlap)
        held: list[tuple[str, Footprint, Sequence[Layer]]] = []
        for rank, (name, own) in enumerate(layers.items()):  # with what a process shares with earlier members
            engine = found[name].engine + memory.shared_bytes(name, stage.devices[:rank])
            held.append((name, found[name]._replace(engine=engine), own[stage.start : stage.stop]))
        return held

    def _attempts(self, lost: Collection[str], plans: Sequence[Plan]) -> Iterator[tuple[Target, Search]]:
        """The best plan; one that keeps the main plan's other stages; the best in the room that is left.

        All of them within the limits first. An answer that is late is still better than none.
        """
        devices = {name: device for name, device in self._target.devices.items() if name not in lost}
        limits = [self._target.limits, Limits()] if devices else []
        resident = {name: size for name, size in self.resident(plans).items() if name in devices}
        for each in dict.fromkeys(limits):
            target = replace(self._target, devices=devices, limits=each)
            yield target, self._search
            yield from ((target, pinned) for pinned in self._substitutes(lost))
            yield target.less(resident, "the other plans' stages"), self._search

    def _substitutes(self, lost: Collection[str]) -> Iterator[Search]:
        used = self._main.devices
        spare = [name for name in self._target.devices if name not in lost and name not in used]
        gone = [name for name in used if name in lost]
        for chosen in islice(permutations(spare, len(gone)), _MOST_SUBSTITUTES):
            instead = dict(zip(gone, chosen, strict=True))
            first, *_, last = [_pin(route, instead) for route in self._main.phases.values()] * 2
            alike = last == first or self._profile.encoding  # its prefill is the encoder and then the decoder
            yield replace(self._search, split=first, decode=None if alike else last)

    def _shortfall(self, plans: Sequence[Plan]) -> str | None:
        for budget, used in self._memory.usage(dict(self.resident(plans))).items():
            if used > budget.capacity_bytes:
                return (
                    f"{budget.place}: with the standby stages it needs {format_bytes(used)} of"
                    f" {format_bytes(budget.capacity_bytes)}; add a device"
                )
        return None


def _pin(route: Sequence[PlannedStage], instead: dict[str, str]) -> str:
    """Neighbours on one device, as at an encoder's end, are one run of layers."""
    runs = groupby(route, lambda stage: site_of(instead.get(name, name) for name in stage.devices))
    return ",".join(f"{name}:{sum(stage.stop - stage.start for stage in run)}" for name, run in runs)


def _note(standby: Standby) -> str:
    missed = f", but {' and '.join(standby.missed)}" if standby.missed else ""
    return (
        f"standby {standby.name}: on {', '.join(standby.plan.devices)}, with a predicted latency of"
        f" ~{format_seconds(standby.prediction.latency_s)}{missed}"
    )
