"""Layers that two engines run, each in one phase. They have one set of weights, which is then not rotated."""

from collections.abc import Iterator, Mapping

from qplan.data.plan import Decision, Plan
from qplan.data.target import Target

Shares = Mapping[tuple[str, str], float]  # by device and phase


def unrotated_layers(plan: Plan, target: Target) -> set[int]:
    """Those that some engine runs which loses by rotated weights."""
    others = (stage for stage in plan.stages if not stage.device_in(target).capabilities.rotates)
    return {index for stage in others for index in range(stage.start, stage.stop)}


def unrotated_shares(decision: Decision, target: Target) -> Shares:
    """The share of a device's time in such layers, if its engine prefers rotation."""
    unrotated, found = unrotated_layers(decision.plan, target), {}
    for phase, stages in decision.plan.phases.items():
        rotating = [stage for stage in stages if stage.device_in(target).capabilities.rotates]
        for name in {name for stage in rotating for name in stage.devices}:
            own = (range(stage.start, stage.stop) for stage in rotating if name in stage.devices)
            seconds = {index: decision.scores[phase][index].seconds[name] for span in own for index in span}
            if shared_s := sum(seconds[index] for index in sorted(unrotated & seconds.keys())):
                found[name, phase] = shared_s / sum(seconds.values())
    return found


def remarks(decision: Decision, target: Target) -> Iterator[str]:
    """Only a trial times an engine on unrotated weights. Any other ground for its times assumes rotation."""
    names = sorted({name for name, _ in unrotated_shares(decision, target)})
    for name in names if target.workload.format.rotates else ():
        timed = decision.prediction.rests_on.get(name) == "trial"
        yield f"{name}: layers that it shares with another engine are not rotated, which is slower" + (
            "" if timed else "; its predicted times assume rotated ones, so they may be too short"
        )
