"""Keeps to `limits.power`: by the meters if every machine has one, and otherwise by the predicted watts."""

from collections.abc import Callable, Mapping

from ..format.manifest import Deployment
from ..hosts.sensors import SensorReading

# In seconds at the limit: what idling may save up, and what other programs may run up meanwhile.
_MOST_CREDIT_S, _MOST_DEBT_S = 1.0, 30.0

Readings = Mapping[str | None, SensorReading | None]  # by host, for each that has devices and is up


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
            if now and (before := last.get(host)) and now.follows(before)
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
