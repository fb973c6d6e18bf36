"""The analytic predictor: time, energy, heat and memory of a request under a plan."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from qplan.data.groups import devices_of
from qplan.data.plan import Footprint, Prediction
from qplan.data.profile import Profile
from qplan.data.target import Target
from qplan.planner.arithmetic import ONE, Arithmetic, Number, prefix_sums
from qplan.planner.constants import CONSTANTS, Constants
from qplan.planner.cost import basis, limits, overlap, support
from qplan.planner.cost.energy import cpq_penalty
from qplan.planner.cost.group import Group
from qplan.planner.cost.intervals import Intervals
from qplan.planner.cost.memory import MemoryModel, Parts
from qplan.planner.cost.pipelining import Pipelining
from qplan.planner.cost.steady_state import Bound, SteadyState, SteadyTiming
from qplan.planner.cost.workflow import Workflow
from qplan.planner.placement import Layout, Placement, Route, routes_of, spans

# The overflow; and for each number of micro-batches, the timing and the temperatures that move.
_Outcomes = tuple[Number, list[tuple[SteadyTiming, Mapping[str, Number]]]]


class Estimate(NamedTuple):
    """What a search compares."""

    energy_j: Number
    time_s: Number  # the latency, or for `throughput` the period
    underutilization: Number  # 1 - mean / max of the devices' busy times
    overflow: (
        Number  # memory beyond capacity, and layers that their device cannot run, as shares; 0 if it fits
    )
    excess: Number  # beyond the limits, as shares; 0 if it meets them


class Predictor:
    """Each estimate takes a few table look-ups a stage, whatever the number of layers."""

    def __init__(
        self,
        profile: Profile,
        target: Target,
        constants: Constants = CONSTANTS,
        sharing: Sequence[Sequence[int]] = (),
        groups: Sequence[Group] = (),
    ) -> None:
        usable = [d for d in target.devices.values() if not support.why_unusable(d, profile, target)]
        self.profile, self.target, self.constants = profile, target, constants
        self.devices = tuple(device.name for device in usable)
        self.groups = {group.site: group for group in groups}
        self.memory = MemoryModel(profile, target, target.workload.max_context or 1, self.parts)
        self.workflow = Workflow(profile, target, usable, constants, groups)
        self._steady = SteadyState(profile, target, usable, self.workflow, constants, sharing)
        self.idle_w, self.runs = self._steady.idle_w, self._steady.runs
        self._unrunnable = {}
        for site in (*self.devices, *self.groups):
            lacks = {
                kind for name in devices_of(site) for kind in support.lacking(target.devices[name], profile)
            }
            if lacks:
                unrun = [bool(layer.kinds & lacks) for layer in profile.layers]
                self._unrunnable[site] = prefix_sums(unrun) / len(profile.layers)
        self._limits = limits.stated(target.limits, profile.autoregressive)
        self._intervals = Intervals(profile, target)
        self._overlapped = target.overlapped
        self._by_rate = target.objective.name == "throughput"

    @property
    def parts(self) -> list[Parts]:
        return [group.layers for group in self.groups.values()]

    def pipelining(self, sites: tuple[str, ...]) -> Pipelining | None:
        """Of prefill's stages, as far as a prediction counts it. Overlapping requests leave no stage idle."""
        return None if self._overlapped else self.workflow.pipelining(sites)

    def estimate(self, routes: Sequence[Route], ops: Arithmetic = ONE) -> Estimate:
        overflow, outcomes = self._whole_outcomes(routes, ops)
        timing = outcomes[0][0]
        for other, _ in outcomes[1:]:
            better = other.period_s < timing.period_s
            timing = SteadyTiming(
                *(ops.where(better, new, old) for new, old in zip(other, timing, strict=True))
            )
        excess, upper = 0.0, self._intervals.ends(routes, timing) if self._limits else {}
        for field, allowed in self._limits:
            excess = excess + ops.max(0.0, (upper.get(field, getattr(timing, field)) - allowed) / allowed)
        time_s = timing.period_s if self._by_rate else timing.latency_s
        return Estimate(timing.energy_j, time_s, timing.underutilization, overflow, excess)

    def least(
        self, routes: Sequence[Route], width: int, pipelined: Pipelining | None, bound: Bound, ops: Arithmetic
    ) -> tuple[Number, Number, Number]:
        """Energy, time and overflow below which no plan goes that has these stages among others.

        `width` is the number of sites in that plan's last phase, and `pipelined` is how it reads a prompt.
        """
        overflow, outcomes = self._outcomes(routes, width, pipelined, ops, bound)
        times_s = (timing.period_s if self._by_rate else timing.latency_s for timing, _ in outcomes)
        return reduce(ops.min, (t.energy_j for t, _ in outcomes)), reduce(ops.min, times_s), overflow

    def predict(self, layout: Layout) -> tuple[Prediction, int]:
        """With the number of micro-batches in which the requests are decoded."""
        routes, decoder = routes_of(layout), self.profile.autoregressive
        _, outcomes = self._whole_outcomes(routes, ONE)
        timing, warmed_c = min(outcomes, key=lambda outcome: outcome[0].period_s)
        footprints = self.footprints(layout)
        lower, upper = (self._intervals.ends(routes, timing, sign) for sign in (-1, 1))
        rests_on = basis.grounds(routes, self.profile, self.target)
        prediction = Prediction(
            first_token_s=timing.first_token_s if decoder else None,
            per_token_s=timing.per_token_s if decoder else None,
            latency_s=timing.latency_s,
            energy_j=timing.energy_j,
            energy_above_idle_j=timing.energy_j - self.idle_w * timing.period_s,
            power_w=timing.power_w,
            memory_bytes={device: sum(footprint) for device, footprint in footprints.items()},
            basis=basis.basis_of(rests_on),
            rests_on=rests_on,
            interval={field: (lower[field], upper[field]) for field in upper},
            handover_s=timing.handover_s,
            requests_per_s=1 / timing.period_s if self._overlapped else None,
            temperature_c={
                device: warmed_c.get(device, self._steady.rest_c(device)) for device in footprints
            },
        )
        return prediction, timing.microbatches

    def footprints(self, layout: Layout) -> dict[str, Footprint]:
        return self.memory.footprints(routes_of(layout), self.sequences(layout))

    def sequences(self, layout: Layout) -> int:
        return overlap.in_flight(self.target, self._width(routes_of(layout)), self.profile.autoregressive)

    def fits(self, placement: Placement) -> bool:
        """Also of a placement that covers only the first layers."""
        route = spans(placement)
        return not self._unrun([route], ONE) and self.memory.fits([route], self.sequences((placement,)))

    def _width(self, routes: Sequence[Route]) -> int:
        return len({stage[0] for stage in routes[-1]}) if self._overlapped else 1

    def _unrun(self, routes: Sequence[Route], ops: Arithmetic) -> Number:
        return sum(
            ops.at(sums, stop) - ops.at(sums, start)
            for route in routes
            for site, start, stop in route
            if (sums := self._unrunnable.get(site)) is not None
        )

    def _whole_outcomes(self, routes: Sequence[Route], ops: Arithmetic) -> _Outcomes:
        pipelined = self.pipelining(tuple([stage[0] for stage in routes[0]]))
        return self._outcomes(routes, self._width(routes), pipelined, ops, None)

    def _outcomes(
        self,
        routes: Sequence[Route],
        width: int,
        pipelined: Pipelining | None,
        ops: Arithmetic,
        bound: Bound | None,
    ) -> _Outcomes:
        memory, requests, counts = self.memory, 1, [1]
        if self._overlapped:
            requests = overlap.in_flight(self.target, width, self.profile.autoregressive)
            counts = overlap.microbatch_counts(self.target, width) if self.profile.autoregressive else [1]
        own = memory.unshared(routes)
        held = memory.held(routes, own and own[0], requests, ops)
        overflow, penalties = self._unrun(routes, ops) if self._unrunnable else 0.0, {}
        for budget, used in memory.usage(held).items():
            fill = used / budget.capacity_bytes
            overflow = overflow + ops.max(0.0, fill - 1.0)
            # An overfull memory is costed as just full, which is what it would be once enlarged to fit.
            penalties[budget] = cpq_penalty(ops.min(1.0, fill), self.constants, ops)
        penalty = {d: reduce(ops.max, [penalties[budget] for budget in memory.budgets[d]]) for d in held}
        outcomes = []
        for count in counts:
            demand = self.workflow.demand(
                routes, own, requests / count if self.profile.autoregressive else 1, pipelined, ops
            )
            outcomes.append(self._steady.settle(routes, demand, penalty, requests, count, ops, bound))
        return overflow, outcomes
