"""The time, energy and temperature that a plan settles at, as requests follow each other without a pause."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Literal, NamedTuple

from qplan.data.profile import Profile
from qplan.data.target import Device, Target
from qplan.planner.arithmetic import Arithmetic, Number
from qplan.planner.constants import Constants
from qplan.planner.cost import overlap, support
from qplan.planner.cost.energy import thermal_yield
from qplan.planner.cost.pipelining import Pipelining
from qplan.planner.cost.workflow import DECODE, FIRST, HANDOVER, Demand, Workflow
from qplan.planner.placement import Route

_SETTLED_C = 0.05
_MOST_WARMING_STEPS = 30

# Of a plan that has these stages among others. To an additive one, those of its other stages may be added.
Bound = Literal["tight", "additive"]


class SteadyTiming(NamedTuple):
    energy_j: Number
    latency_s: Number
    period_s: Number  # between two finished requests
    first_token_s: Number
    per_token_s: Number
    handover_s: Number
    power_w: Number
    underutilization: Number
    microbatches: Number


class _Chip(NamedTuple):
    cap_w: float
    idle_w: float
    rest_c: float  # its stated temperature or, if it warms with its load, what it idles at
    rest_phi: float
    sustainable_w: float  # above idle; 0 if it does not warm with its load


class SteadyState:
    """`sharing`: sets of phases, by index, whose own devices are to be evenly used, and not all devices."""

    def __init__(
        self,
        profile: Profile,
        target: Target,
        usable: Sequence[Device],
        workflow: Workflow,
        constants: Constants,
        sharing: Sequence[Sequence[int]],
    ) -> None:
        self._decoder, self._target, self._workflow, self._constants = (
            profile.autoregressive,
            target,
            workflow,
            constants,
        )
        self._sharing, self._overlapped = sharing, target.overlapped
        self.idle_w = sum(
            each.idle_power_w for group in (target.devices, target.pools) for each in group.values()
        )
        decoded = (
            target.workload.new_tokens - 1 if profile.autoregressive else 0
        )  # prefill gives the first token
        self.runs = (1, decoded, min(1, decoded))  # of each part, in one request
        self._chips = {device.name: self._chip(device) for device in usable}

    def rest_c(self, device: str) -> float:
        return self._chips[device].rest_c

    def settle(
        self,
        routes: Sequence[Route],
        demand: Demand,
        penalty: Mapping[str, Number],
        requests: int,
        microbatches: int,
        ops: Arithmetic,
        bound: Bound | None,
    ) -> tuple[SteadyTiming, Mapping[str, Number]]:
        """Warms the devices from rest until `T = ambient + R * P` holds, as Φ raises P in its turn.

        For a `bound` they stay at rest.
        """
        chips = self._chips
        stress = {device: each / chips[device].rest_phi for device, each in penalty.items()}
        warmed_c = {d: chips[d].rest_c for d in penalty if not bound and chips[d].sustainable_w}
        for _ in range(_MOST_WARMING_STEPS):
            timing, above_idle_j = self._time(
                routes, demand, stress, warmed_c, requests, microbatches, ops, bound
            )
            moving = False
            for name, was_c in warmed_c.items():
                device = self._target.devices[name]
                rise_c = device.thermal_resistance_c_w * above_idle_j[name] / timing.period_s
                now_c = ops.min(device.max_temperature_c, chips[name].rest_c + rise_c)
                moves = abs(now_c - was_c) > _SETTLED_C
                warmed_c[name], moving = ops.where(moves, now_c, was_c), moving | moves
                phi = thermal_yield(warmed_c[name], device.max_temperature_c, self._constants, ops)
                stress[name] = penalty[name] / phi
            if not warmed_c or not ops.any(moving):
                break
        return timing, warmed_c

    def _time(
        self,
        routes: Sequence[Route],
        demand: Demand,
        stress: Mapping[str, Number],
        warming: Mapping[str, Number],
        requests: int,
        microbatches: int,
        ops: Arithmetic,
        bound: Bound | None,
    ) -> tuple[SteadyTiming, dict[str, Number]]:
        """`stress` is the CPQ penalty over Φ. Also gives each device's energy above idle."""
        most, chips, runs = ops.max, self._chips, self.runs
        shares = 1, runs[DECODE] * microbatches / requests, runs[HANDOVER]  # a batch shares a decode pass
        run_s: list[Number] = [0.0, 0.0, 0.0]
        busy_s, above_idle_j = dict.fromkeys(stress, 0.0), dict.fromkeys(stress, 0.0)
        spent, linked_s = [], 0.0
        for part, _, seconds, drawn in demand.jobs:
            for device, joules in drawn:  # a chip throttles rather than pass its power cap
                seconds = most(seconds, joules * stress[device] / chips[device].cap_w)
            run_s[part] = run_s[part] + seconds
            for device, joules in drawn:
                busy_s[device] = busy_s[device] + shares[part] * seconds
                above_idle_j[device] = above_idle_j[device] + shares[part] * most(
                    0.0, joules * stress[device] - chips[device].idle_w * seconds
                )
            spent.append(seconds)
        for part, _, _, seconds in demand.transfers:
            run_s[part] = run_s[part] + seconds
            linked_s = linked_s + shares[part] * seconds
        for part, seconds in demand.exchanges:
            linked_s = linked_s + shares[part] * seconds
        if pipelined := demand.pipelining:
            if bound == "additive":
                first = [(job[1], s) for job, s in zip(demand.jobs, spent, strict=True) if job[0] == FIRST]
                run_s[FIRST] = pipelined.least_s(run_s[FIRST], first)
            else:
                demands_s = self._prompt_demands_s(routes, demand, pipelined, spent, stress, ops)
                run_s[FIRST] = pipelined.prompt_s(run_s[FIRST], demands_s, ops)

        alone_s = run_s[FIRST] + runs[DECODE] * run_s[DECODE] + runs[HANDOVER] * run_s[HANDOVER]
        period_s, busiest_s = alone_s / requests, reduce(most, busy_s.values())
        if self._overlapped:
            busy_j = {d: above_idle_j[d] + chips[d].idle_w * busy_s[d] for d in busy_s}
            batch = requests / microbatches if self._decoder else 1
            moved = self._workflow.moved_bytes(routes, batch, None, shares, ops)
            pools_s = overlap.pool_demands_s(self._target, busy_s, busy_j, moved)
            period_s = reduce(most, [busiest_s, *overlap.link_demands_s(demand, shares), *pools_s], period_s)
        for device in warming:  # it also throttles rather than pass its max_temperature
            period_s = most(period_s, above_idle_j[device] / chips[device].sustainable_w)

        # By Little's law. The waiting is spread over the request, in proportion to the work.
        latency_s = requests * period_s
        stretch = latency_s / alone_s
        energy_j = (
            sum(above_idle_j.values()) + self._constants.link_power_w * linked_s + self.idle_w * period_s
        )
        evenness = sum(busy_s.values()) / len(chips) / busiest_s
        if self._sharing:
            evenness = _evenness(self._sharing, demand, spent, shares, ops)
        # The first decoded token fetches the cache, so the mean token bears a share of that.
        handover_s = stretch * runs[HANDOVER] * run_s[HANDOVER]
        per_token_s = stretch * run_s[DECODE] + handover_s / (runs[DECODE] or 1)
        return SteadyTiming(
            energy_j,
            latency_s,
            period_s,
            stretch * run_s[FIRST],
            per_token_s,
            handover_s,
            energy_j / period_s,
            1.0 - evenness,
            microbatches,
        ), above_idle_j

    def _prompt_demands_s(
        self,
        routes: Sequence[Route],
        demand: Demand,
        pipelined: Pipelining,
        spent: Sequence[Number],
        stress: Mapping[str, Number],
        ops: Arithmetic,
    ) -> Iterator[Number]:
        """For how long a pipelined prompt takes each host, link and pool. Latency holds up no link."""
        target, workflow = self._target, self._workflow
        hosts_s: dict[str | None, Number] = {}
        busy_s: dict[str, Number] = {}
        busy_j: dict[str, Number] = {}
        for (part, _, _, drawn), seconds in zip(demand.jobs, spent, strict=True):
            for host in {target.devices[device].host for device, _ in drawn} if part == FIRST else ():
                hosts_s[host] = hosts_s.get(host, 0.0) + seconds
            for device, joules in drawn if part == FIRST else ():
                busy_s[device] = busy_s.get(device, 0.0) + seconds
                busy_j[device] = busy_j.get(device, 0.0) + joules * stress[device]
        yield from hosts_s.values()
        passes = workflow.tables(1, pipelined)[FIRST].passes
        for part, a, b, seconds in demand.transfers:
            if part == FIRST:
                yield seconds - passes * workflow.topology.routes[a, b].latency_s
        if any(target.devices[device].pool for device in busy_s):
            moved = workflow.moved_bytes(routes, 1, pipelined, (1, 0), ops)
            yield from overlap.pool_demands_s(target, busy_s, busy_j, moved)

    def _chip(self, device: Device) -> _Chip:
        pool_w = self._target.pools[device.pool].power_w if device.pool else None
        idle_w, sustainable_w = (
            support.idle_w(device, self._target),
            support.sustainable_w(device, self._target),
        )
        rest_c = device.temperature_c
        if sustainable_w is not None and device.thermal_resistance_c_w:
            rest_c = device.max_temperature_c - device.thermal_resistance_c_w * sustainable_w
        phi = thermal_yield(rest_c, device.max_temperature_c, self._constants)
        # What a meter saw it draw did not slow it beyond its calibrated times.
        drawn_w = [each.power.full_w for each in device.calibrations if each.power]
        cap_w = max([min(device.tdp_w, pool_w or device.tdp_w), *drawn_w])
        return _Chip(cap_w, idle_w, rest_c, phi, sustainable_w or 0.0)


def _evenness(
    sharing: Sequence[Sequence[int]],
    demand: Demand,
    spent: Sequence[Number],
    shares: Sequence[float],
    ops: Arithmetic,
) -> Number:
    """Where a prompt is pipelined, its shares alone count: they set its time, and decoding's set nothing."""
    total, pipelined = 0.0, demand.pipelining and demand.pipelining.pieces > 1
    for phases in sharing:
        parts = (FIRST,) if pipelined and FIRST in phases else phases
        busy_s: dict[str, Number] = {}
        for (part, site, _, _), seconds in zip(demand.jobs, spent, strict=True):
            if part in parts:
                busy_s[site] = busy_s.get(site, 0.0) + (shares[part] or 1) * seconds
        total = total + (
            sum(busy_s.values()) / len(busy_s) / reduce(ops.max, busy_s.values()) if busy_s else 1
        )
    return total / len(sharing)
