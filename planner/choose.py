"""The planner from top to bottom: tables, search, check."""

import time
from dataclasses import replace

from qplan.data.groups import Member, devices_of
from qplan.data.plan import Alternative, Decision, Plan, PlannedStage, Prediction, Search
from qplan.data.profile import Profile
from qplan.data.target import Objective, Target
from qplan.errors import NoRoomError, QplanError
from qplan.planner import reasons
from qplan.planner.constants import CONSTANTS, Constants
from qplan.planner.cost.intervals import remarks
from qplan.planner.cost.limits import misses, unchecked
from qplan.planner.cost.predictor import Predictor
from qplan.planner.cost.staleness import check_fresh
from qplan.planner.cost.support import misspelt
from qplan.planner.placement import Layout, devices_in, spans
from qplan.planner.search.archive import Archive, Goal
from qplan.planner.search.exact import check_size, exact
from qplan.planner.search.front import Candidate
from qplan.planner.search.greedy import greedy
from qplan.planner.search.margin import Margin
from qplan.planner.search.pgsam import pgsam
from qplan.planner.search.pins import pins_of
from qplan.planner.search.space import Space

_FRONT_SHOWN = 36
_REJECTED_SHOWN = 8


def choose_plan(profile: Profile, target: Target, search: Search = Search()) -> Decision:
    """The best plan found that fits in memory, meets the limits and honours the pins, or `NoPlanError`."""
    if any(len(each.devices) > len(each.pin) for each in search.pins.values()):
        return _with_groups(profile, target, search)
    started = time.perf_counter()
    space, archive = pose(profile, target, search)
    if search.method == "exact":
        check_size(space)
    if search.method == "greedy":
        greedy(space, archive)
    else:
        pgsam(space, archive, search.seed)
    if search.method == "exact":
        exact(space, archive)

    margin = None
    if archive.goal.cautious and search.method != "greedy" and not all(space.pins):
        margin = Margin(space, archive)
        margin.refine()

    predictor, rejected = archive.predictor, []
    for leader in archive.ranked(archive.goal.weights):
        if not (weighed := _weighed(predictor, leader.layout)).missed:
            break
        rejected.append(weighed)
    else:
        nearest = archive.nearest_miss().layout
        if not isinstance(refusal := reasons.refusal(nearest, predictor, search), NoRoomError):
            check_fresh(devices_in(nearest), profile, target)
        raise refusal
    worthy = margin.ranked() if margin else []
    chosen = next((plan for plan in worthy if not _weighed(predictor, plan.layout).missed), leader)
    check_fresh(devices_in(chosen.layout), profile, target)
    best = _weighed(predictor, chosen.layout)

    notes = [
        *reasons.passed_over(leader, chosen, margin),
        *reasons.cautions(best.prediction, predictor),
        *remarks(best.prediction, profile, target, len(best.plan.stages) > 1),
        *misspelt(profile, target),
        *unchecked(best.prediction, target),
        *predictor.workflow.topology.notes,
    ]
    return Decision(
        plan=best.plan,
        prediction=best.prediction,
        single_device={name: _alone(predictor, name) for name in target.devices},
        scores={
            phase: t.scores for phase, t in zip(profile.phases, predictor.workflow.tables(), strict=True)
        },
        notes=tuple(notes),
        memory=predictor.footprints(chosen.layout),
        unused=dict(reasons.unused(chosen, archive, space, search, margin)),
        front=tuple(_weighed(predictor, plan.layout) for plan in _sampled_front(archive, chosen)),
        rejected=tuple(rejected[:_REJECTED_SHOWN]),
        search_s=time.perf_counter() - started,
    )


def _with_groups(profile: Profile, target: Target, search: Search) -> Decision:
    """Costs each pinned group as its leader alone, and shares its layers by memory bandwidth."""
    pins_of(search, profile, target)
    groups = {devices_of(site)[0]: devices_of(site) for each in search.pins.values() for site, _ in each.pin}
    for name in (name for names in groups.values() if len(names) > 1 for name in names):
        if not target.devices[name].capabilities.collectives:
            raise QplanError(f"{target.devices[name].place}: a group runs on TVM on CPUs; set `backend: tvm`")
    texts = {
        name: ",".join(devices_of(site)[0] + (f":{n}" if n else "") for site, n in each.pin)
        for name, each in search.pins.items()
    }
    found = choose_plan(profile, target, Search(method=search.method, seed=search.seed, **texts))

    def grouped(stage: PlannedStage) -> PlannedStage:
        rates = {name: target.devices[name].bandwidth_bytes_s for name in groups.get(stage.device, ())}
        members = tuple(Member(name, rate / sum(rates.values())) for name, rate in rates.items())
        return replace(stage, members=members) if len(members) > 1 else stage

    plan = replace(found.plan, phases={p: tuple(map(grouped, own)) for p, own in found.plan.phases.items()})
    leaders = {name: stage.device for stage in plan.stages for name in stage.devices}
    held = {name: found.prediction.memory_bytes[leader] for name, leader in leaders.items()}
    return replace(
        found,
        plan=plan,
        prediction=replace(found.prediction, memory_bytes=held),
        memory={name: found.memory[leader] for name, leader in leaders.items()},
        unused={name: why for name, why in found.unused.items() if name not in leaders},
        notes=(*found.notes, "a group is costed as its first device alone"),
    )


def pose(
    profile: Profile, target: Target, search: Search = Search(), constants: Constants = CONSTANTS
) -> tuple[Space, Archive]:
    """The problem as every search takes it: where to look, and an empty archive that costs what it finds."""
    if profile.autoregressive and target.workload.max_context is None:
        raise ValueError("a decoder's cache has no size until Target.with_context sets one")
    pins = pins_of(search, profile, target)
    reasons.check_support(profile, target, pins)
    # A pin that leaves sizes open asks to share the work, unless the user has weights or wants a rate.
    sharing = [
        (phase,) if len(pins) > 1 else (0, 1)
        for phase, pin in enumerate(pins)
        if pin and sum(layers is None for _, layers in pin) > 1
        if target.objective.name not in (None, "throughput")
    ]
    predictor = Predictor(profile, target, constants, sharing)
    space = Space(len(profile.layers), predictor.devices, predictor.fits, pins)
    return space, Archive(predictor, _goal(target.objective, bool(sharing)))


def _goal(objective: Objective, sharing: bool) -> Goal:
    if sharing:  # energy and latency alone would leave all but one device a single layer
        return Goal(replace(objective, utilization=1.0))
    # The user's weights are taken as given, and an objective that names one figure takes any gain in it.
    return Goal(objective, efficient_only=objective.name is not None, cautious=objective.name == "balanced")


def _weighed(predictor: Predictor, layout: Layout) -> Alternative:
    target, (prediction, groups) = predictor.target, predictor.predict(layout)
    phases = {
        phase: tuple(
            PlannedStage(
                name, start, stop, prefill=phase == "prefill" and target.devices[name].prefill is not None
            )
            for name, start, stop in spans(placement)
        )
        for phase, placement in zip(predictor.profile.phases, (layout[0], layout[-1]), strict=False)
    }
    if encoding := predictor.profile.encoding:  # no stage holds both halves, and decoding runs the second
        edge, whole = encoding.layers, phases["decode"]
        decode = tuple(replace(each, start=max(each.start, edge)) for each in whole if each.stop > edge)
        encode = tuple(replace(each, stop=min(each.stop, edge)) for each in whole if each.start < edge)
        phases = {"prefill": encode + decode, "decode": decode}
    plan = Plan(phases, groups, predictor.sequences(layout))
    return Alternative(plan, prediction, tuple(map(str, misses(prediction, target.limits))))


def _alone(predictor: Predictor, device: str) -> Prediction | None:
    placement = ((device, len(predictor.profile.layers)),)
    runs = device in predictor.devices and predictor.fits(placement)
    return predictor.predict((placement,))[0] if runs else None


def _sampled_front(archive: Archive, chosen: Candidate) -> list[Candidate]:
    """Fastest first, with both ends and the chosen plan, which may lie just behind it."""
    front = archive.efficient.plans[::-1]
    kept = {round(i * (len(front) - 1) / (_FRONT_SHOWN - 1)) for i in range(_FRONT_SHOWN)}
    shown = {chosen, *(plan for i, plan in enumerate(front) if i in kept)}
    return sorted(shown, key=lambda plan: (plan.time_s, plan))
