"""Keeps to `limits.power`: by the meters if every machine has one, and otherwise by the predicted watts."""

import logging
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..manifest import Deployment, Manifest
from ..telemetry.energy import METERED, open_energy
from ..telemetry.sysfs import SensorError

# In seconds at the limit: what idling may save up, and what other programs may run up meanwhile.
_MOST_CREDIT_S, _MOST_DEBT_S = 1.0, 30.0
_BOOT = Path("/proc/sys/kernel/random/boot_id")
_log = logging.getLogger("qplan")


@dataclass(frozen=True)
class Reading:
    meter: str  # workers that share a machine read the same one
    joules: float  # since its process opened it
    seconds: float  # by that machine's clock, since a reading reaches the runner late


Readings = Mapping[str | None, Reading | None]  # by host, for each that has devices and is up


class OwnMeter:
    """For the devices in this process. It is opened only if there is a limit to keep."""

    def __init__(self, folder: Path, manifest: Manifest, host: str | None) -> None:
        deployment = manifest.deployment
        assert deployment
        own = [stage for stage in manifest.stages if deployment.devices[stage.device].host == host]
        self.has_devices, self._energy = bool(own), None
        self.latest: Reading | None = None
        if own and deployment.power_limit_w is not None:
            energy = open_energy(folder, replace(manifest, stages=own, deployment=None))
            self._energy = energy if energy.basis == METERED else None
            self._name = f"{energy.source} on {_machine()}"

    def read(self) -> Reading | None:
        try:
            if self._energy:
                self.latest = Reading(self._name, self._energy.joules(), time.monotonic())
        except SensorError as error:
            _log.warning("%s; from now on, limits.power is kept by the predicted watts", error)
            self.latest = self._energy = None
        return self.latest


class PowerLimit:
    def __init__(self, deployment: Deployment, read: Callable[[], Readings] = dict, sharers: int = 1) -> None:
        """`sharers` are the replicas. A meter sees them all; without one, each gets an equal part."""
        self._limit_w, self._idle_w = deployment.power_limit_w, deployment.idle_power_w
        self._read, self._sharers = read, sharers
        self._last: Readings = {}
        self._credit_j, self._metered = 0.0, False

    @property
    def binds(self) -> bool:
        """Whether the meters have read at the limit or above it lately."""
        return self._metered and self._credit_j < _MOST_CREDIT_S * (self._limit_w or 0)

    def refresh(self) -> None:
        """The limit pays joules in, and the meters take them out."""
        if (limit_w := self._limit_w) is None:
            return
        last, self._last = self._last, self._read()
        spent = {
            now.meter: (now.joules - before.joules, now.seconds - before.seconds)
            for host, now in self._last.items()
            if now and (before := last.get(host)) and now.joules >= before.joules  # or it has restarted
        }
        self._metered = bool(spent) and all(self._last.values())
        gain_j = sum(limit_w * seconds / len(spent) - joules for joules, seconds in spent.values())
        credit_j = self._credit_j + gain_j if self._metered else 0.0
        self._credit_j = min(max(credit_j, -_MOST_DEBT_S * limit_w), _MOST_CREDIT_S * limit_w)

    def duty(self, predicted_w: float) -> tuple[float, str]:
        """The share of the time that a plan may work, and why."""
        if (limit_w := self._limit_w) is None:
            return 1.0, ""
        if self._metered:
            return float(self._credit_j >= 0), f"the meters read more than limits.power, {limit_w:.3g} W"
        spare_w, wanted_w = (limit_w - self._idle_w) / self._sharers, predicted_w - self._idle_w
        if wanted_w <= max(spare_w, 0):
            return 1.0, ""
        allowed = f"limits.power allows it {self._idle_w + spare_w:.3g} W"
        return spare_w / wanted_w, f"this plan is predicted to draw {predicted_w:.3g} W, and {allowed}"


def _machine() -> str:
    """Boards from one image share their name, and containers on one board do not."""
    return _BOOT.read_text().strip() if _BOOT.exists() else socket.gethostname()
