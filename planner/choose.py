"""The planner from top to bottom: tables, search, check."""

import time
from dataclasses import replace

from qplan.data.groups import devices_of
from qplan.data.plan import Alternative, Decision, Plan, PlannedStage, Prediction, Search
from qplan.data.profile import Profile
from qplan.data.target import Objective, Target
from qplan.errors import NoRoomError
from qplan.planner import group_notes, reasons
from qplan.planner.constants import CONSTANTS, Constants
from qplan.planner.cost.intervals import remarks
from qplan.planner.cost.limits import misses, unchecked
from qplan.planner.cost.predictor import Predictor
from qplan.planner.cost.staleness import check_fresh
from qplan.planner.cost.support import misspelt
from qplan.planner.grouping import form_groups
from qplan.planner.placement import Layout, devices_in, shape_of, spans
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


def choose_plan(
    profile: Profile, target: Target, search: Search = Search(), *, unasked_groups: bool = True
) -> Decision:
    """The best plan found that fits in memory, meets the limits and honours the pins, or `NoPlanError`."""
    started = time.perf_counter()
    space, archive = pose(profile, target, search, unasked_groups=unasked_groups)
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
        *remarks(best.prediction, profile, target, len(best.plan.stages) > 1 or len(best.plan.devices) > 1),
        *group_notes.notes(chosen, predictor),
        *reasons.on_prefill(best.plan, target),
        *misspelt(profile, target),
        *unchecked(best.prediction, target),
        *predictor.workflow.topology.notes,
    ]
    return Decision(
        plan=best.plan,
        prediction=best.prediction,
        single_device={name: _alone(predictor, name) for name in target.devices},
        scores={
            phase: table.scores([stage.site for stage in best.plan.stages])
            for phase, table in zip(profile.phases, predictor.workflow.tables(), strict=True)
        },
        notes=tuple(notes),
        memory=predictor.footprints(chosen.layout),
        unused=dict(reasons.unused(chosen, archive, space, search, margin)),
        front=tuple(_weighed(predictor, plan.layout) for plan in _sampled_front(archive, chosen)),
        rejected=tuple(rejected[:_REJECTED_SHOWN]),
        search_s=time.perf_counter() - started,
    )


def pose(
    profile: Profile,
    target: Target,
    search: Search = Search(),
    constants: Constants = CONSTANTS,
    *,
    unasked_groups: bool = True,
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
    pinned = [site for pin in pins for site, _ in pin or ()]
    unasked = unasked_groups and not pinned and search.method != "greedy"
    predictor = Predictor(
        profile, target, constants, sharing, form_groups(profile, target, constants, pinned, unasked)
    )
    groups = tuple(site for site in predictor.groups if pinned or _may_pay(site, predictor))
    space = Space(len(profile.layers), predictor.devices, predictor.fits, pins, groups)
    return space, Archive(predictor, _goal(target.objective, bool(sharing)))


def _may_pay(group: str, predictor: Predictor) -> bool:
    """A group that is slower than each member loses to their pipeline, unless only the group has room."""
    layers, tables = len(predictor.profile.layers), predictor.workflow.tables()

    def request_s(site: str) -> float:
        return sum(runs * t.work[site].whole_s for runs, t in zip(predictor.runs, tables, strict=False))

    if request_s(group) < max(map(request_s, devices_of(group))):
        return True
    return not any(predictor.fits(((name, layers),)) for name in devices_of(group)) and predictor.fits(
        ((group, layers),)
    )


def _goal(objective: Objective, sharing: bool) -> Goal:
    if sharing:  # energy and latency alone would leave all but one device a single layer
        return Goal(replace(objective, utilization=1.0))
    # The user's weights are taken as given, and an objective that names one figure takes any gain in it.
    return Goal(objective, efficient_only=objective.name is not None, cautious=objective.name == "balanced")


def _weighed(predictor: Predictor, layout: Layout) -> Alternative:
    target, (prediction, microbatches) = predictor.target, predictor.predict(layout)

    def stage(phase: str, site: str, start: int, stop: int) -> PlannedStage:
        if group := predictor.groups.get(site):
            return PlannedStage(group.members[0].device, start, stop, members=group.members)
        return PlannedStage(
            site, start, stop, phase == "prefill" and target.devices[site].prefill is not None
        )

    phases = {
        phase: tuple(stage(phase, *span) for span in spans(placement))
        for phase, placement in zip(predictor.profile.phases, (layout[0], layout[-1]), strict=False)
    }
    if encoding := predictor.profile.encoding:  # no stage holds both halves, and decoding runs the second
        edge, whole = encoding.layers, phases["decode"]
        decode = tuple(replace(each, start=max(each.start, edge)) for each in whole if each.stop > edge)
        encode = tuple(replace(each, stop=min(each.stop, edge)) for each in whole if each.start < edge)
        phases = {"prefill": encode + decode, "decode": decode}
    pipelined = predictor.workflow.pipelining(shape_of(layout)[0])
    plan = Plan(phases, microbatches, predictor.sequences(layout), pipelined.chunk if pipelined else None)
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
