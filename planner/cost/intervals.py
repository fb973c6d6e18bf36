"""How far a calibrated prediction may be from a measurement."""

from collections.abc import Iterator, Sequence

from qplan.data.groups import devices_of
from qplan.data.plan import Prediction
from qplan.data.profile import Profile
from qplan.data.target import Device, Target
from qplan.data.timed import FAMILY_OF, cost_model_names
from qplan.planner.arithmetic import Number
from qplan.planner.cost.basis import ground_of
from qplan.planner.cost.steady_state import SteadyTiming
from qplan.planner.cost.support import calibration_of, cost_model_of
from qplan.planner.placement import Route


class Intervals:
    """A phase takes the widest margin among its calibrated devices, and the two phases err together."""

    def __init__(self, profile: Profile, target: Target) -> None:
        workload = target.workload
        self._stretches = [
            {
                n: h.stretch
                for n, d in target.devices.items()
                if (h := cost_model_of(d, profile, phase, workload))
            }
            for phase in profile.phases
        ]

    def ends(self, routes: Sequence[Route], timing: SteadyTiming, sign: int = 1) -> dict[str, Number]:
        """The 90% interval by `SteadyTiming`'s field: the upper ends, or with a `sign` of -1 the lower."""
        if not any(self._stretches):
            return {}
        factors = [
            max(own.get(name, 1.0) for stage in routes[-i] for name in devices_of(stage[0])) ** sign
            for i, own in enumerate(self._stretches)
        ]
        first, later = factors[0], factors[-1]
        if first == later == 1:
            return {}
        latency_s = first * timing.first_token_s + later * (timing.latency_s - timing.first_token_s)
        tokens = {"first_token_s": first * timing.first_token_s, "per_token_s": later * timing.per_token_s}
        return {
            **(tokens if len(factors) > 1 else {}),
            "latency_s": latency_s,
            "energy_j": timing.energy_j * latency_s / timing.latency_s,
        }


def remarks(prediction: Prediction, profile: Profile, target: Target, crosses: bool) -> Iterator[str]:
    """What a plan's calibration does not cover. `crosses`: it uses more than one device, or stage."""
    used = [target.devices[name] for name in prediction.temperature_c]
    if not any(device.calibrations or device.condition for device in target.devices.values()):
        return
    if not cost_model_names(profile):
        yield "calibration and conditions: not used, as no encoder-decoder, tower or recurrence is timed"
        return
    for device in used:
        yield f"devices.{device.name}: {_basis(device, profile, target)}"
    if prediction.interval and (crosses or target.overlapped):
        parts = "hand-overs" if target.measured_links else "links, hand-overs"
        yield f"calibration: {parts} and batches are not measured, and the interval omits them"


def _basis(device: Device, profile: Profile, target: Target) -> str:
    workload, stated = (
        target.workload,
        ", ".join(f"{key} {value:g}" for key, value in device.condition.items()),
    )
    models = {
        phase: model for phase in profile.phases if (model := cost_model_of(device, profile, phase, workload))
    }
    if not (found := calibration_of(device, "decode", workload)) or profile.phases[-1] not in models:
        family = FAMILY_OF[cost_model_names(profile)[profile.phases[-1]]]
        tried = ground_of(device, profile, profile.phases[-1], target) == "trial"
        return (
            f"{device.backend} at {workload.weights} is not calibrated for {family}, so its times rest on the"
            f" {'engine trial' if tried else 'data sheet'},"
            f" {'ignore its condition, ' * bool(stated)}and have no interval;"
            f" run `qplan calibrate --weights {workload.weights} --models {family}`"
        )
    text = (
        f"its times are calibrated on {found.processor}{f', starting from {found.like}' * bool(found.like)}"
    )
    text += f"; its power is fitted to {found.power.meter}" if found.power else "; its power is modelled"
    if stated:
        factors = ", ".join(
            f"{phase} takes {model.slowdown:.2f} times as long" for phase, model in models.items()
        )
        text += f"; at {stated}, {factors}"
        if assumed := [key for key in device.condition if any(key not in h.gate for h in models.values())]:
            text += f" (the effect of {', '.join(assumed)} is assumed, as no run measured it)"
    return text
