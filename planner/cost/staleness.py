"""Keeps `limits` from passing on assumed rates where the target's calibration has gone stale."""

from collections.abc import Collection

from qplan.data.profile import Profile
from qplan.data.rates import Stale
from qplan.data.target import Device, Target
from qplan.data.timed import cost_model_names
from qplan.errors import NoPlanError
from qplan.planner.cost.limits import stated
from qplan.planner.cost.support import cost_model_of


def check_fresh(devices: Collection[str], profile: Profile, target: Target) -> None:
    """Raises if there are limits, and a plan on these devices would have rested on a stale measurement."""
    used = [target.devices[name] for name in devices]
    for stale in target.stale if stated(target.limits, profile.autoregressive) else ():
        if _is_crossed(stale, used, target) or any(_is_missed(stale, d, profile, target) for d in used):
            raise NoPlanError(
                f"{target.place(stale.key)}: the limits cannot be checked, since this calibration is stale:"
                f" {stale.reason}; {stale.cure}, or remove it to check them without one"
            )


def _is_missed(stale: Stale, device: Device, profile: Profile, target: Target) -> bool:
    """On any engine: a change of engine must not lift the gate either."""
    workload = target.workload
    if stale.device not in (None, device.name) or stale.precisions != (
        workload.weights,
        workload.activations,
    ):
        return False
    return any(
        name in stale.models and not cost_model_of(device, profile, phase, workload)
        for phase, name in cost_model_names(profile).items()
    )


def _is_crossed(stale: Stale, used: Collection[Device], target: Target) -> bool:
    """A host that is no longer named may be any of them."""
    hosts = {device.host for device in used if device.host}
    return bool(hosts and stale.hosts) and all(h in hosts or h not in target.hosts for h in stale.hosts)
