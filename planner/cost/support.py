"""Which devices can run a model at all, and which of its layers."""

from collections.abc import Iterator
from difflib import get_close_matches

from qplan.data.profile import Profile
from qplan.data.rates import Calibration, CostModel
from qplan.data.target import Device, Target, Workload
from qplan.data.timed import cost_model_names


def why_unusable(device: Device, profile: Profile, target: Target) -> str | None:
    """Without the device's place, as the answer may go into a bundle."""
    if device.name in profile.refusals:
        return profile.refusals[device.name].removeprefix(f"{device.place}: ")
    if target.workload.format.rate not in device.peak_flops:
        return f"its peak_flops has no figure for {target.workload.format.rate}"
    if all(layer.kinds & device.lacks for layer in profile.layers):
        return f"every layer has an operator that it lacks ({', '.join(lacking(device, profile))})"
    if (headroom_w := sustainable_w(device, target)) is not None and headroom_w <= 0:
        return "its idle power alone takes it to its max_temperature"
    return None


def calibration_of(device: Device, phase: str, workload: Workload) -> Calibration | None:
    return device.in_phase(phase).calibration(workload.weights, workload.activations)


def cost_model_of(device: Device, profile: Profile, phase: str, workload: Workload) -> CostModel | None:
    found = calibration_of(device, phase, workload)
    return found.models.get(cost_model_names(profile).get(phase, "")) if found else None


def lacking(device: Device, profile: Profile) -> list[str]:
    """The model's operators that the device lacks."""
    return sorted({kind for layer in profile.layers for kind in layer.kinds & device.lacks})


def idle_w(device: Device, target: Target) -> float:
    """What a device stops drawing as idle power while it works."""
    return device.idle_power_w + (target.pools[device.pool].idle_power_w if device.pool else 0.0)


def sustainable_w(device: Device, target: Target) -> float | None:
    """The mean power above idle that holds it at its max_temperature, if it states how it warms."""
    if not device.thermal_resistance_c_w or device.ambient_c is None:
        return None
    rise_c = device.max_temperature_c - device.ambient_c
    return rise_c / device.thermal_resistance_c_w - idle_w(device, target)


def misspelt(profile: Profile, target: Target) -> Iterator[str]:
    """No list of all operators exists to check `lacks` against, so it is compared with the model's."""
    kinds = sorted({kind for layer in profile.layers for kind in layer.kinds})
    for name, device in target.devices.items():
        for lack in sorted(device.lacks.difference(kinds)):
            for close in get_close_matches(
                lack, [kind for kind in kinds if kind not in device.lacks], 1, 0.8
            ):
                yield f"devices.{name}.lacks: the model has no operator {lack}; did you mean {close}?"
