"""What the predicted times of each device rest on."""

from collections.abc import Mapping, Sequence

from qplan.data.groups import devices_of
from qplan.data.plan import Basis, Ground
from qplan.data.profile import Profile
from qplan.data.target import Device, Target
from qplan.planner.cost.support import cost_model_of
from qplan.planner.placement import Route

_WEAKEST_FIRST: tuple[Ground, ...] = ("busy probe", "datasheet", "probe", "trial", "calibrated")


def ground_of(device: Device, profile: Profile, phase: str, target: Target) -> Ground:
    """A calibration comes before a trial, since it has an interval and follows the device's condition."""
    if cost_model_of(device, profile, phase, target.workload):
        return "calibrated"
    if (device.name, device.in_phase(phase).backend) in target.trials:
        return "trial"
    if device.probed and target.machine:
        return "busy probe" if target.machine.busy else "probe"
    return "datasheet"


def grounds(routes: Sequence[Route], profile: Profile, target: Target) -> dict[str, Ground]:
    """For each device of a plan, the weaker of its phases'."""
    found: dict[str, list[Ground]] = {}
    for index, phase in enumerate(profile.phases):
        for name in (name for site, _, _ in routes[-index] for name in devices_of(site)):
            found.setdefault(name, []).append(ground_of(target.devices[name], profile, phase, target))
    return {name: min(own, key=_WEAKEST_FIRST.index) for name, own in found.items()}


def basis_of(rests_on: Mapping[str, Ground]) -> Basis:
    """A plan's is that of its weakest device. The probe stands in for a data sheet."""
    weakest = min(rests_on.values(), key=_WEAKEST_FIRST.index)
    return weakest if weakest == "trial" or weakest == "calibrated" else "datasheet"
