"""Which devices are too hot to use, and how much of the time the others may work."""

import logging
import math
from collections.abc import Callable, Collection, Mapping

from ..format.manifest import Deployment
from .power import PowerLimit

# As shares of max_temperature, at which a device throttles itself. Between the first two, it stays as it was.
# Boards run warm: a Raspberry Pi 5's fan reaches full speed only at 88%, and its clock falls from 94%.
COOL, HOT, CEILING = 0.86, 0.93, 0.99
_PHI_ONSET, _PHI_GAIN = 0.65, 15.0  # as in the planner
_LEAST_DUTY = 0.02  # an answer still ends, in a room that is too hot
_BLIND_DUTY = 0.5  # with a broken sensor
READ_EVERY_S = 0.25
_LEAST_BURST_S = 0.05  # shorter pauses are mostly the timer's error
_log = logging.getLogger("qplan")

Read = Callable[[], tuple[Mapping[str, float], Mapping[str, str]]]  # temperatures, and broken sensors


def phi(share: float) -> float:
    """Φ: the part of its cool efficiency that a device keeps at this share of its maximum."""
    return math.exp(-_PHI_GAIN * max(0.0, share - _PHI_ONSET) ** 2)


class Governor:
    def __init__(
        self, deployment: Deployment, read: Read, clock: Callable[[], float], power: PowerLimit
    ) -> None:
        self._deployment, self._read, self._clock, self._power = deployment, read, clock, power
        self._sensed = bool(deployment.power_limit_w) or any(d.sensor for d in deployment.devices.values())
        self.temperatures: Mapping[str, float] = {}
        self.hot: dict[str, str] = {}  # why, by device; a broken sensor counts
        self._broken: Mapping[str, str] = {}
        self._read_s = -math.inf
        self._burst_s, self._worked_s, self._paced = 0.0, 0.0, False

    def refresh(self) -> None:
        if not self._sensed or self._clock() - self._read_s < READ_EVERY_S:
            return
        self._read_s, known = self._clock(), self._broken
        self._power.refresh()  # first: the meters' latest readings then all answer the same earlier request
        self.temperatures, self._broken = self._read()
        was_hot, self.hot = self.hot, {}  # one with no reading is asleep, or out of reach
        for name, why in self._broken.items():
            self.hot[name] = f"the sensor of {name} is broken ({why})"
            if name not in known:
                _log.warning("%s; until it reads again, %s counts as hot", self.hot[name], name)
        for name, degrees in self.temperatures.items():
            limit = self._deployment.devices[name].max_temperature_c
            if degrees >= HOT * limit or (name in was_hot and degrees > COOL * limit):
                self.hot[name] = f"{name} is at {degrees:.0f} of {limit:g} °C (Φ {phi(degrees / limit):.2f})"

    def worked(self, start_s: float, end_s: float) -> None:
        if not self._worked_s:
            self._burst_s = start_s
        self._worked_s += end_s - start_s

    def pause_s(self, devices: Collection[str], power_w: float) -> float:
        """How long to rest before asking again; 0 lets the next pass start. `power_w` is the plan's."""
        if self._worked_s < _LEAST_BURST_S:
            return 0.0
        duty, why = min([self._power.duty(power_w), *map(self._heat_duty, devices)])
        duty = max(duty, _LEAST_DUTY)
        # It is announced again only after everything has cooled.
        if duty < 1 and not self._paced:
            _log.warning("pacing the work: %s", why)
        strained = self._power.binds or any(name in self.hot for name in devices)
        self._paced = duty < 1 or (self._paced and strained)
        left_s = self._worked_s / duty - (self._clock() - self._burst_s)
        if duty < 1 and left_s > 1e-6:
            return min(left_s, READ_EVERY_S)
        self._worked_s = 0.0
        return 0.0

    def _heat_duty(self, name: str) -> tuple[float, str]:
        """It falls with Φ, from all of the time at `HOT` to almost none at `CEILING`."""
        if name in self._broken:
            return _BLIND_DUTY, self.hot[name]
        if name not in self.hot or name not in self.temperatures:
            return 1.0, ""
        now = phi(self.temperatures[name] / self._deployment.devices[name].max_temperature_c)
        return min(1.0, (now - phi(CEILING)) / (phi(HOT) - phi(CEILING))), self.hot[name]
