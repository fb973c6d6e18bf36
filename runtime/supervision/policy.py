"""Chooses among the compiled plans. It runs nothing, so a simulation can drive it with its own clock."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from ..errors import LostError, StageError
from ..format.manifest import Manifest, PlanEntry
from .governor import Governor, Read
from .power import PowerLimit

_LONGEST_HOLD_S = 300.0


class Policy:
    """The first plan whose devices are sound and cool. Failing that, sound; failing that, reachable."""

    def __init__(
        self,
        manifest: Manifest,
        read: Read,
        down: Callable[[], Mapping[str, str]],
        clock: Callable[[], float],
        hold_s: float,
        power: PowerLimit | None = None,
    ) -> None:
        """`down` says why each unreachable device is so. One that returns is left alone for `hold_s`."""
        assert manifest.deployment
        self.governor = Governor(manifest.deployment, read, clock, power or PowerLimit(manifest.deployment))
        self.plans = manifest.deployment.plans
        self._down, self._clock, self._hold_s = down, clock, hold_s
        placed = {each.name: [m.device for m in manifest.members_of(each)] for each in manifest.stages}
        used = {plan.name: [name for route in plan.phases.values() for name in route] for plan in self.plans}
        self.devices = {
            plan: list(dict.fromkeys(device for name in names for device in placed[name]))
            for plan, names in used.items()
        }
        self._doubts: dict[str, tuple[float, str]] = {}  # by device: until when, and why
        self._strikes: Counter[str] = Counter()
        self._cuts: Counter[str] = Counter()  # losses in a row while the runner itself could reach it

    def blame(self, error: StageError) -> None:
        """An engine or a link that keeps failing is tried ever more rarely: each try stalls every request."""
        now = self._clock()
        for device in error.devices:
            if now > self._doubts.get(device, (now, ""))[0] + _LONGEST_HOLD_S:
                self._strikes[device] = self._cuts[device] = 0
            failures = self._strikes[device] + self._cuts[device]
            hold_s = min(_LONGEST_HOLD_S, self._hold_s * 2 ** min(failures, 20))
            self._doubts[device] = now + hold_s, str(error)
            (self._cuts if isinstance(error, LostError) else self._strikes)[device] += 1

    def choose(self, current: PlanEntry) -> tuple[PlanEntry | None, str]:
        """With the cause, if it is not the current one. None: every plan needs a device that is down."""
        self.governor.refresh()
        now, down = self._clock(), self._down()
        for device, why in down.items():
            self._cuts[device] = 0
            self._doubts[device] = max(now + self._hold_s, self._doubts.get(device, (0.0, ""))[0]), why
        doubted = {device: why for device, (until, why) in self._doubts.items() if now < until}
        troubles = self.governor.hot | doubted
        for avoided, plans in self._tiers(current, troubles, doubted, down):
            for plan in plans:
                if not any(device in avoided for device in self.devices[plan.name]):
                    return plan, "" if plan is current else self._cause(current, plan, troubles)
        return None, "; ".join(dict.fromkeys(down.values()))

    def doubts(self, plan: PlanEntry) -> str:
        """Why its devices cannot be trusted yet; empty if they can."""
        noted = (self._doubts[device] for device in self.devices[plan.name] if device in self._doubts)
        return "; ".join(dict.fromkeys(why for until, why in noted if self._clock() < until))

    def pause_s(self, plan: PlanEntry) -> float:
        return self.governor.pause_s(self.devices[plan.name], plan.power_w)

    def _tiers(
        self, current: PlanEntry, troubles: Collection[str], doubted: Collection[str], down: Collection[str]
    ) -> Iterator[tuple[Collection[str], Sequence[PlanEntry]]]:
        """Devices to avoid, and plans in order. Most passes need only the first pair."""
        yield troubles, self.plans
        staying = [current, *self.plans]  # among plans that all have their troubles, a switch gains nothing
        yield doubted, staying
        # So that a retry goes to another plan than the one that has just failed.
        yield down, sorted(staying, key=self._doubted_until)

    def _doubted_until(self, plan: PlanEntry) -> float:
        return max(self._doubts.get(device, (0.0, ""))[0] for device in self.devices[plan.name])

    def _cause(self, old: PlanEntry, new: PlanEntry, troubles: Mapping[str, str]) -> str:
        left = [device for device in self.devices[old.name] if device not in self.devices[new.name]]
        if causes := [troubles[device] for device in left if device in troubles]:
            return "; ".join(dict.fromkeys(causes))
        gained = [device for device in self.devices[new.name] if device not in self.devices[old.name]]
        return f"{' and '.join(gained or self.devices[new.name])} can be used again"
