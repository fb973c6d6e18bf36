"""Planning for a device that is not as it was when calibrated: busy, throttled, hot or on its battery."""

import math
from collections.abc import Mapping
from dataclasses import replace

from pydantic import ValidationError

from qplan.data.rates import Calibration, CostModel
from qplan.data.target import Device, Target
from qplan.errors import QplanError
from qplan.target.schema import ConditionSpec, explain

# Until runs have measured a signal: how far off, at 90%, the slowdown's logarithm is for each unit of it.
ASSUMED_DOUBT = 0.8
_MOST_DOUBT = 5.0
_FORM = "write now, or figures like load=1.5,clock=80%"


def whole_gate(device: Device, name: str, learned: Mapping[str, float]) -> dict[str, float]:
    """What was not learned is physics: a fair scheduler, and arithmetic that follows the clock."""
    from qplan.runtime.telemetry.gate import SIGNALS

    cpu = {"crowding": 1.0, "clock": 0.5 if name == "decode" else 1.0} if device.kind == "cpu" else {}
    return {
        **dict.fromkeys(SIGNALS, 0.0),
        **cpu,
        "bias": -2.0,
        "slope": 20.0,
        "doubt": ASSUMED_DOUBT,
        **learned,
    }


def threads_of(device: Device, cpus: int) -> int:
    return min(cpus, device.threads or (cpus if device.kind == "cpu" else 1))


def in_condition(device: Device, condition: Mapping[str, float]) -> Device:
    """With each cost model's slowdown. What `condition` leaves out is as it was when calibrated."""
    if not condition:
        return device
    from qplan.runtime.telemetry.gate import signals, slowdown

    def slowed(calibration: Calibration, name: str, model: CostModel) -> CostModel:
        # Unlike a reading, a stated figure counts even if the calibrated machine had no such sensor.
        baseline = {"load": 0.0, "clock": 1.0, "memory_used": 0.0, "temperature": 0.0, **calibration.baseline}
        now = {**baseline, **condition}  # or leaving `battery` out would mean mains power
        moved = signals(now, baseline, threads_of(device, calibration.cpus), calibration.cpus)
        gate = whole_gate(device, name, model.gate)
        doubt = math.fsum(
            abs(by) * (gate["doubt"] if key in model.gate else ASSUMED_DOUBT) for key, by in moved.items()
        )
        return replace(model, slowdown=slowdown(gate, moved), doubt=min(_MOST_DOUBT, doubt))

    calibrations = tuple(
        replace(each, models={name: slowed(each, name, model) for name, model in each.models.items()})
        for each in device.calibrations
    )
    return replace(device, calibrations=calibrations, condition=condition)


def with_condition(target: Target, text: str, may_read: bool = True) -> Target:
    """`--condition`, over what each device with no `host` states. A command that builds may not read it."""
    local = [device for device in target.devices.values() if device.host is None]
    if not local:
        raise QplanError("--condition: every device is on a host; state each one's `condition` in the target")
    if text.strip().lower() != "now":
        conditions = dict.fromkeys((device.name for device in local), _parsed(text))
    else:
        from qplan.runtime.calibration import processor
        from qplan.runtime.telemetry.condition import read_condition

        here = processor()
        local = [device for device in local if any(each.processor == here for each in device.calibrations)]
        if not local:
            raise QplanError(
                "--condition now: no device is calibrated on this machine; run `qplan calibrate`"
            )
        conditions = {device.name: read_condition(device.sensor) for device in local}
        if not may_read:
            figures = ",".join(f"{key}={value:g}" for key, value in conditions[local[0].name].items())
            raise QplanError(
                f"--condition now: no later build could repeat this one; state it, as --condition {figures}"
            )
    changed = {each.name: in_condition(each, {**each.condition, **conditions[each.name]}) for each in local}
    return replace(target, devices={**target.devices, **changed})


def _parsed(text: str) -> dict[str, float]:
    given: dict[str, str] = {}
    for part in text.split(","):
        key, _, value = (word.strip() for word in part.partition("="))
        if not key or not value or (key := key.lower().replace("-", "_")) in given:
            raise QplanError(
                f"--condition {text!r:.80}: each figure needs a name of its own and a value; {_FORM}"
            )
        given[key] = value
    try:
        if figures := ConditionSpec.model_validate(given).model_dump(exclude_none=True):
            return figures
    except ValidationError as error:
        place, problem = explain(error.errors()[0])
        raise QplanError(f"--condition: {place[0]!s:.40}: {problem:.200}") from None
    raise QplanError(f"--condition {text!r:.80}: it states nothing; {_FORM}")
