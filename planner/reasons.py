"""The planner's answers in words: why no plan passes, why a device is unused, and what to beware of."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from qplan.data.groups import devices_of, site_of
from qplan.data.pins import Pin
from qplan.data.plan import Footprint, Plan, Prediction, Search, describe_grounds
from qplan.data.profile import Profile
from qplan.data.reserve import memory_for
from qplan.data.target import Target
from qplan.data.units import format_bytes
from qplan.errors import NoPlanError, NoRoomError, QplanError
from qplan.planner.cost.energy import thermal_yield
from qplan.planner.cost.limits import MissedLimit, misses
from qplan.planner.cost.memory import MemoryModel
from qplan.planner.cost.predictor import Predictor
from qplan.planner.cost.support import calibration_of, lacking, why_unusable
from qplan.planner.cost.topology import crowded
from qplan.planner.grouping import why_ungroupable, why_unshareable
from qplan.planner.placement import Layout, describe, devices_in, routes_of
from qplan.planner.search.archive import Archive
from qplan.planner.search.front import Candidate
from qplan.planner.search.margin import LARGE_LOSS, MODEL_ERROR, Margin
from qplan.planner.search.space import Space

_WARM_PHI = 0.9


def check_support(profile: Profile, target: Target, pins: Sequence[Pin | None]) -> None:
    """Refuses if a pinned device cannot run the model, or if some layer has no device that can run it."""
    why = {name: why_unusable(device, profile, target) for name, device in target.devices.items()}
    sites = [devices_of(site) for pin in pins for site, _ in pin or ()]
    for device in (target.devices[name] for names in sites if len(names) > 1 for name in names):
        if problem := why_ungroupable(device):
            raise QplanError(f"{target.place(f'devices.{device.name}')}: {problem}")
    needed = [name for names in sites for name in names] or (list(why) if all(why.values()) else [])
    for name in filter(why.get, needed):
        if name in profile.refusals:
            raise QplanError(profile.refusals[name])
        if (precision := target.workload.format.rate) not in target.devices[name].peak_flops:
            place = target.place(f"devices.{name}.peak_flops")
            raise NoPlanError(f"{place}: no figure for {precision}; state one, or use another device")
        raise NoPlanError(f"{target.place(f'devices.{name}')}: {why[name]}; use another device")
    if (group := next((names for names in sites if len(names) > 1), ())) and (
        cause := why_unshareable(profile)
    ):
        raise QplanError(
            f"{site_of(group)}: no group can run this model, since {cause};"
            f" write {','.join(group)} for a pipeline"
        )
    for pin in pins:
        names = [name for site in dict(pin or why) for name in devices_of(site)]
        devices = [target.devices[name] for name in names if not why[name]]
        for layer in profile.layers:
            if all(layer.kinds & device.lacks for device in devices):
                raise NoPlanError(
                    f"{target.place(f'devices.{devices[0].name}.lacks')}: no {'pinned ' if pin else ''}device"
                    f" can run {layer.name}, which has {', '.join(sorted(layer.kinds & devices[0].lacks))};"
                    f" {'pin' if pin else 'add'} a device that has it"
                )


def refusal(nearest: Layout, predictor: Predictor, search: Search) -> NoPlanError:
    """One line for each thing that the nearest plan misses, with the value that would let it pass."""
    target, (prediction, _) = predictor.target, predictor.predict(nearest)
    shortfalls, others = list(_shortfalls(nearest, predictor)), []
    if shortfalls and (context := _longest_context(nearest, predictor)):
        request = target.workload.prompt_tokens + target.workload.new_tokens
        shorter = ", with a request that fits in it" if context < request else ""
        others.append(f"lower workload.max_context to {context}{shorter}")
    missed = {miss.key for miss in misses(prediction, target.limits)}
    if predictor.profile.autoregressive and {"latency", "energy"} & missed:
        others.append("shorten the request")
    if target.workload.concurrency > 1 and (
        missed - {"energy"} or (shortfalls and predictor.profile.autoregressive)
    ):
        others.append("lower workload.concurrency")
    if search.method == "greedy":
        others.append("use --search pgsam, which tries more than one plan")
    others.append(f"change or drop {options}" if (options := _pin_options(search)) else "add a device")
    lines = [
        *shortfalls,
        *_unrunnable(nearest, predictor),
        *_missed_limits(prediction, target),
        f"No plan passes; the nearest is {describe(nearest)}. You could also {', or '.join(others)}.",
    ]
    return (NoRoomError if shortfalls else NoPlanError)("\n".join(lines))


def unused(
    chosen: Candidate, archive: Archive, space: Space, search: Search, margin: Margin | None
) -> Iterator[tuple[str, str]]:
    profile, target = archive.predictor.profile, archive.predictor.target
    rivals: dict[str, list[Candidate]] = {name: [] for name in target.devices}
    for plan in archive.seen.values():
        for name in devices_in(plan.layout):
            rivals[name].append(plan)
    for name, device in target.devices.items():
        if name in devices_in(chosen.layout):
            continue
        if reason := why_unusable(device, profile, target):
            yield name, reason
        elif all(space.pins):
            yield name, f"it is not named by {_pin_options(search)}"
        elif search.method == "greedy":
            yield name, "the greedy rule placed every layer on devices that it ranks higher"
        else:
            reason = _against(chosen, rivals[name], archive, margin)
            lacks = lacking(device, profile)
            yield name, f"it lacks {', '.join(lacks)}, and {reason}" if lacks else reason


def passed_over(leader: Candidate, chosen: Candidate, margin: Margin | None) -> Iterator[str]:
    """Why the plan that the weights rank first is not chosen, unless an unused device's reason says."""
    if leader is chosen or not devices_in(leader.layout) <= devices_in(chosen.layout):
        return
    if objection := _objection(leader, chosen, margin):
        yield (
            f"objective: its weights alone would choose {describe(leader.layout)}, which"
            f" {_compared(leader, chosen, 'latency')}{objection}"
        )


def cautions(prediction: Prediction, predictor: Predictor) -> Iterator[str]:
    target = predictor.target
    for name, celsius in prediction.temperature_c.items():
        device = target.devices[name]
        if device.plan_only:
            yield f"devices.{name}: it can be planned for, but no bundle runs on it: {device.plan_only}"
        if (phi := thermal_yield(celsius, device.max_temperature_c, predictor.constants)) < _WARM_PHI:
            yield (
                f"devices.{name}: at {celsius:.0f} °C it is modelled at {phi:.0%} of its cool efficiency,"
                " by a formula that no measurement of ours confirms"
            )
    for cores, views in crowded(target, prediction.memory_bytes) if target.overlapped else ():
        yield (
            f"devices: {', '.join(views)} share {cores} cores, so they take turns; to let"
            " them overlap, give each `threads` that add up to no more"
        )


def on_prefill(plan: Plan, target: Target) -> Iterator[str]:
    if plan.pipeline_chunk and plan.pipeline_chunk < target.workload.prompt_tokens and not target.overlapped:
        yield f"prefill is pipelined: all hosts work on a prompt, in pieces of {plan.pipeline_chunk} tokens"


def _pin_options(search: Search) -> str:
    return " or ".join(each.option for each in search.pins.values())


def _against(chosen: Candidate, rivals: list[Candidate], archive: Archive, margin: Margin | None) -> str:
    if not (fitting := [plan for plan in rivals if not plan.overflow]):
        return "no plan found with it fits in memory"
    if not (passing := [plan for plan in fitting if not plan.excess]):
        return "no plan found with it meets the limits"
    best = min(passing, key=lambda plan: archive.distance(plan, archive.goal.guide))
    time, energy = best.time_s / chosen.time_s - 1, best.energy_j / chosen.energy_j - 1
    measure = "time between requests" if archive.goal.weights.name == "throughput" else "latency"
    verdict = _compared(best, chosen, measure)
    if max(abs(time), abs(energy)) < 0.0005:
        verdict = "is no better"
    elif min(time, energy) < 0:
        verdict += _objection(best, chosen, margin) or ", which the objective ranks lower"
    return f"the best plan with it ({describe(best.layout)}) {verdict}"


def _compared(plan: Candidate, chosen: Candidate, measure: str) -> str:
    time, energy = plan.time_s / chosen.time_s - 1, plan.energy_j / chosen.energy_j - 1
    return f"is predicted at {time:+.1%} {measure} and {energy:+.1%} energy (idle devices and links included)"


def _objection(plan: Candidate, chosen: Candidate, margin: Margin | None) -> str | None:
    """The end of a sentence that has compared the two."""
    if not margin or not (found := margin.objection(plan, chosen)):
        return None
    over = "" if found.rival is chosen else f" on {describe(found.rival.layout)}"
    if found.needed > MODEL_ERROR:
        return f"; the objective gives that much time only for a saving of {found.needed:.0%}{over}"
    price = "another device" if found.price == "device" else f"over {LARGE_LOSS:.0%} more time"
    return f"; a gain of under {found.needed:.0%}{over} is within the model's error, and does not buy {price}"


def _shortfalls(nearest: Layout, predictor: Predictor) -> Iterator[str]:
    memory, footprints = predictor.memory, predictor.footprints(nearest)
    for budget, used in memory.usage({name: sum(parts) for name, parts in footprints.items()}).items():
        if (short := used - budget.capacity_bytes) > 0:
            members = [parts for name, parts in footprints.items() if budget in memory.budgets[name]]
            sizes = zip(Footprint._fields, map(sum, zip(*members, strict=True)), strict=True)
            parts = ", ".join(
                f"{part.replace('_', ' ')} {format_bytes(size)}" for part, size in sizes if size
            )
            needed = format_bytes(used, up=True)
            whole = format_bytes(memory_for(used, budget.capacity_bytes, budget.reserved_bytes), up=True)
            room = format_bytes(budget.capacity_bytes)
            if budget.reserved_bytes:
                room = f"the {room} that its reserved_memory of {format_bytes(budget.reserved_bytes)} leaves"
            yield (
                f"{budget.place}: the nearest plan needs {needed} of {room} "
                f"({parts}), {short:,} bytes too many; raise memory to {whole}"
            )


def _unrunnable(nearest: Layout, predictor: Predictor) -> Iterator[str]:
    stages = dict.fromkeys(stage for route in routes_of(nearest) for stage in route)
    members = ((name, start, stop) for site, start, stop in stages for name in devices_of(site))
    for name, start, stop in members:
        lacks = predictor.target.devices[name].lacks
        if layer := next((each for each in predictor.profile.layers[start:stop] if each.kinds & lacks), None):
            yield (
                f"{predictor.target.place(f'devices.{name}.lacks')}: the nearest plan gives it {layer.name},"
                f" which has {', '.join(sorted(layer.kinds & lacks))}"
            )


def _missed_limits(prediction: Prediction, target: Target) -> Iterator[str]:
    for miss in misses(prediction, target.limits):
        needed = miss.format(miss.predicted, up=True)
        basis = _basis(miss, prediction, target)
        yield (
            f"{target.place(f'limits.{miss.key}')}: the nearest plan is predicted at {needed} {basis}, "
            f"over the limit of {miss.format(miss.allowed)}; raise it to {needed}"
        )


def _basis(miss: MissedLimit, prediction: Prediction, target: Target) -> str:
    found = (
        calibration_of(target.devices[name], "decode", target.workload) for name in prediction.memory_bytes
    )
    power = "power fitted to a meter" if all(each and each.power for each in found) else "modelled power"
    if miss.key == "power":
        return f"from {power}"
    measured = set(prediction.rests_on.values()) - {"datasheet", "calibrated"}
    text = f"from {describe_grounds(prediction.rests_on) if measured else 'the data sheet'}"
    if miss.upper and prediction.basis == "calibrated":
        text = "at the upper end of its calibrated 90% interval"
    elif miss.upper:
        text += ", widened by the margin of its calibrated devices"
    return f"{text}, with {power}" if miss.key == "energy" else text


def _longest_context(layout: Layout, predictor: Predictor) -> int | None:
    """The longest context at which `layout` fits, if one holds a prompt and an answer."""
    profile, target, sequences = predictor.profile, predictor.target, predictor.sequences(layout)
    if not profile.autoregressive:
        return None

    def overflows(context: int) -> bool:
        return not MemoryModel(profile, target, context, predictor.parts).fits(routes_of(layout), sequences)

    longest = bisect_left(range(1, target.workload.max_context or 1), True, key=overflows)
    return longest if longest >= 2 else None
