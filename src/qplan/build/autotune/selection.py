"""Plans a model on the best engines that its autotuner knows of. It measures nothing."""

import contextlib
import math
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace

from qplan.build.autotune.candidates import EngineCandidates
from qplan.build.autotune.rule import EngineChoice
from qplan.build.autotune.tuner import Autotuner
from qplan.build.planning import Planned, decide
from qplan.build.sharing import unrotated_shares
from qplan.build.summary import EngineReasons
from qplan.data.groups import devices_of
from qplan.data.plan import Search
from qplan.data.target import Limits, Target
from qplan.errors import EngineError, NoPlanError, QplanError, TraceError
from qplan.planner.grouping import why_ungroupable
from qplan.planner.placement import has_group
from qplan.planner.search.margin import MODEL_ERROR

_WHEN_QUIET = "compile with --remeasure when it is quiet"
_MOST_SECOND_COPY_BYTES = 2**30  # nobody would ship a large model twice to gain a few percent
_SHARE_STEPS = 32  # a share of unrotated layers is rounded up to one of so many

Choices = dict[str, EngineChoice]  # by device


def select_plan(tuner: Autotuner, provisional: bool = False) -> Planned:
    """The plan on the fastest engines with which it fits in memory and meets the limits.

    A `provisional` one comes before the trials. It may miss a limit on time or energy, as they may meet it.
    """
    limits = tuner.target.limits
    try:
        return _select(tuner, limits)
    except NoPlanError as refusal:
        certain = replace(limits, latency_s=None, first_token_s=None, per_token_s=None, energy_j=None)
        if provisional and tuner.untimed and certain != limits:
            with contextlib.suppress(NoPlanError):
                return _select(tuner, certain)
        if any(each.disturbed for each in tuner.candidates.values()):
            refusal.args = (f"{refusal}\nthis machine was too busy to time its engines; {_WHEN_QUIET}",)
        raise


def pass_over(tuner: Autotuner, planned: Planned, error: QplanError) -> Planned:
    """The plan without the engine whose build raised `error`. With none left, raises what the first did."""
    if not (suspects := _suspects(tuner, planned, error)):
        raise error
    traceback.clear_frames(error.__traceback__)  # they hold the failed engine's weights
    tuner.first_failure = tuner.first_failure or error
    reason = str(error)
    for each in planned.with_draft:
        reason = reason.removeprefix(f"{each.model.place}: ")
    for device, suspect in suspects.items():
        tuner.fail(device, suspect, reason)
    if all(each.choices() for each in tuner.candidates.values()):
        with contextlib.suppress(NoPlanError):  # the engines that are left do not fit
            return select_plan(tuner)
    raise tuner.first_failure


def pass_over_outgrown(tuner: Autotuner, planned: Planned, refusal: NoPlanError) -> Planned:
    """The plan on other engines than those whose quantised weights did not fit. With none left, it refuses.

    The lock file does not hear of it, since the engines have not failed, and would fit another device.
    """
    tuner.outgrown[_engines(tuner, planned)] = refusal.with_traceback(None)
    return select_plan(tuner)


def _suspects(tuner: Autotuner, planned: Planned, error: QplanError) -> dict[str, str]:
    """By device, the choice to give up. A wrong result does not say whose it is."""
    if isinstance(error, TraceError):  # no engine could do better
        return {}
    used = {name: planned.target.devices[name] for name in tuner.used_by(planned)}
    if isinstance(error, EngineError) and error.device:
        return {error.device: error.backend} if error.device in used else {}
    return {
        name: EngineChoice(device.backend, device.prefill.backend if device.prefill else None).name
        for name, device in used.items()
    }


def _select(tuner: Autotuner, limits: Limits) -> Planned:
    calibrated_s = {name: _calibrated_s(tuner, each) for name, each in tuner.candidates.items()}
    # Until the model itself has been timed, a calibration of the engines ranks them.
    ranking = {
        name: sorted(seconds, key=seconds.__getitem__) or tuner.candidates[name].choices()
        for name, seconds in calibrated_s.items()
    }
    in_groups = {name: [c for c in own if _can_group(tuner, name, c)] for name, own in ranking.items()}
    sites = (site for option in tuner.traced.search.pins.values() for site, _ in option.pin)
    pinned = {name for site in sites if has_group([site]) for name in devices_of(site)}
    allowed = {
        name: in_groups[name] if name in pinned and in_groups[name] else own for name, own in ranking.items()
    }
    choices, planned = _first_to_pass(tuner, allowed, limits)
    choices, planned = _with_a_group(tuner, choices, in_groups, planned, limits) or (choices, planned)
    members = {member.device for stage in planned.decision.stages for member in stage.members}
    for name in tuner.used_by(planned):
        for pair in (choice for choice in ranking[name] if choice.prefill and name not in members):
            with contextlib.suppress(NoPlanError):
                if _is_affordable(paired := _plan_on(tuner, {**choices, name: pair}, limits), planned):
                    choices[name], planned = pair, paired
                    break
    reasons = {
        name: _reasons(each, choices[name], ranking[name][0], calibrated_s[name], name in members)
        for name, each in tuner.candidates.items()
    }
    return replace(planned, engines=reasons)


def _can_group(tuner: Autotuner, name: str, choice: EngineChoice) -> bool:
    return not why_ungroupable(tuner.candidates[name].device_for(choice))


def _with_a_group(
    tuner: Autotuner,
    choices: Choices,
    in_groups: Mapping[str, list[EngineChoice]],
    best: Planned,
    limits: Limits,
) -> tuple[Choices, Planned] | None:
    """Devices give up their fastest engines, if those that can form a group are clearly faster together."""
    other, target = choices | {name: own[0] for name, own in in_groups.items() if own}, tuner.target
    several_hosts = len({device.host for device in target.devices.values()}) > 1
    if other == choices or tuner.traced.search.pins or not (several_hosts and target.objective.latency):
        return None
    with contextlib.suppress(NoPlanError):
        found = _plan_on(tuner, other, limits).decision
        members = {member.device for stage in found.plan.stages for member in stage.members}
        if members and found.prediction.period_s < (1 - MODEL_ERROR) * best.decision.prediction.period_s:
            kept = choices | {name: other[name] for name in members & other.keys()}
            return kept, _plan_on(tuner, kept, limits)
    return None


def _plan_on(tuner: Autotuner, choices: Choices, limits: Limits) -> Planned:
    """Layers that a plan shares between engines are not rotated, so it is made again with their true times.

    The shares only grow, so this ends, and never assumes more rotation than the last plan has.
    """
    shares: dict[tuple[str, str], float] = {}
    target = replace(tuner.target_with(choices, shares), limits=limits)
    while True:
        planned = decide(tuner.traced, target)
        for key, share in unrotated_shares(planned.decision, target).items():
            shares[key] = max(shares.get(key, 0.0), math.ceil(share * _SHARE_STEPS) / _SHARE_STEPS)
        if (trials := tuner.target_with(choices, shares).trials) == target.trials:
            break
        target = replace(target, trials=trials)
    if refusal := tuner.outgrown.get(_engines(tuner, planned)):
        raise refusal
    return planned


def _engines(tuner: Autotuner, planned: Planned) -> frozenset[tuple[str, str]]:
    """Each `auto` device that it uses, with each of its engines."""
    used = tuner.used_by(planned)
    devices = (each for stage in planned.decision.plan.stages for each in stage.devices_in(planned.target))
    return frozenset((device.name, device.backend) for device in devices if device.name in used)


def _first_to_pass(
    tuner: Autotuner, ranking: Mapping[str, list[EngineChoice]], limits: Limits
) -> tuple[Choices, Planned]:
    """One engine for each device, best first; then the pairs, which may meet a limit that none does."""
    singles = {name: [c for c in choices if not c.prefill] for name, choices in ranking.items()}
    tries = [
        {name: own[min(rank, len(own) - 1)] for name, own in singles.items()}
        for rank in range(max(map(len, singles.values()), default=1))
    ]
    fastest, refusals = {name: own[0] for name, own in ranking.items()}, []
    for choices in tries if fastest in tries else [*tries, fastest]:
        try:
            return choices, _plan_on(tuner, choices, limits)
        except QplanError as error:
            refusals.append(error)
    # An engine that fits but misses a limit says more than one that does not fit.
    raise next((error for error in refusals if type(error) is NoPlanError), refusals[0])


def _is_affordable(paired: Planned, single: Planned) -> bool:
    """Whether a pair's second copy of the weights is small, and pushes no layer to another device."""
    copied_bytes = sum(each.second_copy for each in paired.decision.memory.values())
    in_place = paired.decision.plan.phases["decode"] == single.decision.plan.phases["decode"]
    return copied_bytes <= _MOST_SECOND_COPY_BYTES and in_place


def _calibrated_s(tuner: Autotuner, candidates: EngineCandidates) -> dict[EngineChoice, float]:
    """Each untimed engine's latency. Empty unless all are calibrated for this kind of model.

    Where no trial can run, one is enough: the others come last, as their times are only assumed.
    """
    workload, found = tuner.target.workload, {}
    for choice in () if candidates.measured else candidates.choices():
        device = replace(candidates.device_for(choice), memory_bytes=2**60, pool=None)
        found[choice] = math.inf
        if not any(layer.encodes for layer in tuner.traced.layers) and device.calibration(
            workload.weights, workload.activations
        ):
            alone = Target({device.name: device}, workload=workload)
            prediction = decide(replace(tuner.traced, search=Search(), draft=None), alone).decision.prediction
            found[choice] = prediction.latency_s if prediction.basis == "calibrated" else math.inf
    enough = all if candidates.device.timed else any
    return found if enough(map(math.isfinite, found.values())) else {}


def _reasons(
    candidates: EngineCandidates,
    chosen: EngineChoice,
    best: EngineChoice,
    calibrated_s: Mapping[EngineChoice, float],
    in_group: bool,
) -> EngineReasons:
    place = f"devices.{candidates.device.name}"
    for_group = [f"is {chosen.name}, which can run in a group"] if in_group and chosen != best else []
    notes = [
        *(for_group or _why(candidates, chosen, best, calibrated_s)),
        *(f"skipped {engine}: {reason}" for engine, reason in candidates.unusable.items()),
        *(f"passed over {engine}: {reason}" for engine, reason in candidates.failed.items()),
    ]
    return EngineReasons(
        trial=candidates.trial if candidates.measured else None,
        notes=tuple(f"{place}: backend auto {note}" for note in notes),
        # Not among the notes, since the bundle must not tell the build that failed from a later one.
        assumptions=tuple(
            f"{place}: {engine} failed in an earlier build; compile with --remeasure to try it again"
            for engine in sorted(candidates.failed_earlier)
        ),
        busy=candidates.disturbed,
    )


def _why(
    candidates: EngineCandidates,
    chosen: EngineChoice,
    best: EngineChoice,
    calibrated_s: Mapping[EngineChoice, float],
) -> Iterator[str]:
    """Each to follow "backend auto"."""
    if chosen == best and math.inf in calibrated_s.values():
        others = ", ".join(each.name for each, seconds in calibrated_s.items() if seconds == math.inf)
        yield f"is {chosen.name}, which is calibrated; run `qplan calibrate` to compare {others}"
    elif chosen == best and calibrated_s:
        yield f"is {chosen.name}, which its calibration predicts to be fastest"
    elif not candidates.measured:
        yield f"is {chosen.name}, {_why_unmeasured(candidates)}"
        if chosen != best:
            yield f"passed over {best.name}: it is predicted not to fit or meet the limits"
    elif chosen == best and (faster := candidates.faster_but_failed()):
        yield f"is {chosen.name}; {faster.name} measured faster, but failed to build"
    elif chosen == best:
        yield f"is {chosen.name}, which measured fastest"
    else:
        yield (
            f"is {chosen.name}; {best.name} measured faster,"
            " but is predicted not to fit in memory or meet the limits"
        )


def _why_unmeasured(candidates: EngineCandidates) -> str:
    if not candidates.device.timed:
        return "by a fixed rule; `qplan calibrate` compares the engines on the device"
    if candidates.disturbed:
        return f"unmeasured: this machine was too busy to time the engines; {_WHEN_QUIET}"
    if candidates.layers_tried:
        return "unmeasured: no engine ran the trial"
    return "unmeasured; `qplan compile` times each engine on the model"
