"""The work that one request brings to each site and link, before memory pressure and heat."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from qplan.data.groups import devices_of
from qplan.data.profile import Profile
from qplan.data.target import Device, Target
from qplan.planner.arithmetic import Arithmetic, Number, prefix_sums
from qplan.planner.constants import Constants
from qplan.planner.cost.energy import nominal_power_w
from qplan.planner.cost.group import Group
from qplan.planner.cost.pipelining import Pipelining, pipelining
from qplan.planner.cost.roofline import PhaseTable, phase_table
from qplan.planner.cost.topology import Topology, crowded
from qplan.planner.placement import Route

# The parts of a request. A model with no phases has only the first.
FIRST, DECODE, HANDOVER = range(3)


class Demand(NamedTuple):
    """For one run of each part. Plain tuples, as the search makes many."""

    # Part, site and seconds; and each of the site's devices, with its nominal joules.
    jobs: list[tuple[int, str, Number, list[tuple[str, Number]]]]
    transfers: list[tuple[int, str, str, Number]]  # part, from and to which device, seconds
    exchanges: list[tuple[int, Number]]  # part, and those of a group's seconds for which its links work
    pipelining: Pipelining | None  # of the first part, if its jobs overlap


class Workflow:
    def __init__(
        self,
        profile: Profile,
        target: Target,
        devices: Sequence[Device],
        constants: Constants,
        groups: Sequence[Group] = (),
    ) -> None:
        self.topology = Topology(target)
        self._profile, self._target, self._devices, self._constants = profile, target, devices, constants
        self._groups, self._tables = groups, cache(self._table)
        self._pipelinings: dict[tuple[str, ...], Pipelining | None] = {}
        self._taking_turns: dict[tuple[str, ...], set[str]] = {}
        self._end = len(profile.layers)
        prompt = target.workload.prompt_tokens
        self._state_bytes = {  # an engine that keeps only a window has less to hand over
            d.name: prefix_sums([layer.exported_bytes(prompt) for layer in profile.layers_on(d.name)])
            for d in devices
        }
        # A trial has timed the way out of one engine and into the other, for a device that has two.
        self._state_s_per_byte = {
            d.name: d.handover_s / 2 / max(1.0, self._state_bytes[d.name].item(-1))
            if d.prefill
            else 1 / constants.state_bytes_s
            for d in devices
        }
        self._floor_w = {d.name: nominal_power_w(d.tdp_w, 0.0, constants) for d in devices}

    def tables(self, batch: float = 1, pipelined: Pipelining | None = None) -> list[PhaseTable]:
        """By phase, where each decode pass takes `batch` sequences."""
        first, *later = self._profile.phases
        extra = pipelined.extra_passes if pipelined else 0
        return [self._tables(first, 1, extra), *[self._tables(phase, batch, 0) for phase in later]]

    def _table(self, phase: str, batch: float, extra_passes: int) -> PhaseTable:
        given = self._profile, self._devices, self._target, self._constants
        return phase_table(phase, *given, batch, self._groups, extra_passes)

    def pipelining(self, sites: tuple[str, ...]) -> Pipelining | None:
        """How the stages on these sites read a lone prompt. None if they take turns.

        Stages on one host do, and a static graph's passes have a width of their own.
        """
        if sites not in self._pipelinings:
            profile, target, found = self._profile, self._target, None
            names = dict.fromkeys(name for site in sites for name in devices_of(site))
            if (
                profile.autoregressive
                and not profile.encoding
                and len({target.devices[devices_of(site)[0]].host for site in sites}) > 1
                and not any(target.devices[name].static_shapes for name in names)
                and not any(crowded(target, names))
            ):
                whole, more = (self._tables("prefill", 1, extra).work for extra in (0, 1))
                times_s = {s: (whole[s].whole_s, more[s].whole_s - whole[s].whole_s) for s in sites}
                found = pipelining(target.workload.prompt_tokens, len(sites), times_s)
            self._pipelinings[sites] = found
        return self._pipelinings[sites]

    def demand(
        self,
        routes: Sequence[Route],
        own: tuple[list[Number], list[Number]] | None,
        batch: float,
        pipelined: Pipelining | None,
        ops: Arithmetic,
    ) -> Demand:
        """A pass starts and ends at the runner. `own` says which stages serve one phase alone."""
        at, home = ops.at, self.topology.home
        demand = jobs, transfers, exchanges, _ = Demand([], [], [], pipelined)
        for part, table in enumerate(self.tables(batch, pipelined)):
            if not (route := routes[-part]):
                continue
            if part == DECODE and self._profile.encoding:
                self._decode_past_encoder(route, table, self._profile.encoding.layers, demand, ops)
                continue
            turning, leaders = self._turning(route), []
            for site, start, stop in route:
                seconds, stage_s, draws, exchanged = table.work[site]
                turns_s = table.passes * self._constants.turn_s if site in turning else 0.0
                drawn = [
                    (name, stage_j + turns_s * self._floor_w[name] + at(joules, stop) - at(joules, start))
                    for name, joules, _, stage_j in draws
                ]
                jobs.append((part, site, stage_s + turns_s + at(seconds, stop) - at(seconds, start), drawn))
                if exchanged:
                    exchanges.append((part, at(exchanged.seconds, stop) - at(exchanged.seconds, start)))
                leaders.append((draws[0].device, start))
            for (a, _), (b, start) in pairwise(leaders):
                transfers.append((part, a, b, self.crossing_s(table, a, b, start, ops)))
            (first, start), (last, _), stop = leaders[0], leaders[-1], route[-1][2]
            if (runner := home or first) != first:
                transfers.append(
                    (part, runner, first, self.crossing_s(table, runner, first, 0, ops) * (start == 0))
                )
            if runner != last:
                back_s = self.crossing_s(table, last, runner, -1, ops)
                transfers.append((part, last, runner, back_s * (stop == self._end)))
        if own and routes[0] and routes[-1]:
            self._hand_over(routes, own, demand, ops)
        return demand

    def _turning(self, route: Route) -> set[str]:
        """Its sites whose threads take their cores over from another's."""
        sites = tuple([stage[0] for stage in route])
        if sites not in self._taking_turns:
            home = {name: site for site in sites for name in devices_of(site)}
            sharing = ({home[name] for name in views} for _, views in crowded(self._target, home))
            self._taking_turns[sites] = {site for each in sharing if len(each) > 1 for site in each}
        return self._taking_turns[sites]

    def _decode_past_encoder(
        self, route: Route, table: PhaseTable, edge: int, demand: Demand, ops: Arithmetic
    ) -> None:
        """A token enters at the stage that holds the layer `edge`. Those before it have nothing to do."""
        last, _, end = route[-1]
        for index, (device, start, stop) in enumerate(route):
            seconds, stage_s, ((_, joules, _, stage_j),), _ = table.work[device]  # no group has an encoder
            runs, enters = stop > edge, (start <= edge) & (stop > edge)
            stage_s = stage_s * runs + ops.at(seconds, stop) - ops.at(seconds, start)
            stage_j = stage_j * runs + ops.at(joules, stop) - ops.at(joules, start)
            demand.jobs.append((DECODE, device, stage_s, [(device, stage_j)]))
            runner = self.topology.home or device
            ways = [(runner, device, 0, enters), (last, runner, -1, enters & (end == self._end))]
            ways += [(route[index - 1][0], device, start, start > edge)] if index else []
            for a, b, boundary, taken in ways:
                if a != b:
                    demand.transfers.append(
                        (DECODE, a, b, self.crossing_s(table, a, b, boundary, ops) * taken)
                    )

    def crossing_s(self, table: PhaseTable, a: str, b: str, boundary: Number, ops: Arithmetic) -> Number:
        bytes_s, latency_s = self.topology.routes[a, b]
        return table.passes * latency_s + ops.at(table.boundary_bytes, boundary) / bytes_s

    def moved_bytes(
        self,
        routes: Sequence[Route],
        batch: float,
        pipelined: Pipelining | None,
        shares: Sequence[float],
        ops: Arithmetic,
    ) -> dict[str, Number]:
        """By device, for one request, which bears `shares` runs of each part."""
        moved: dict[str, Number] = {}
        for part, table in enumerate(self.tables(batch, pipelined)):
            for site, start, stop in routes[-part]:
                for device, _, sums, _ in table.work[site].draws:
                    size = ops.at(sums, stop) - ops.at(sums, start)
                    moved[device] = moved.get(device, 0.0) + shares[part] * size
        return moved

    def _hand_over(
        self, routes: Sequence[Route], own: tuple[list[Number], list[Number]], demand: Demand, ops: Arithmetic
    ) -> None:
        """Each unshared stage exports its cache to the runner, or imports it from there."""
        runner = self.topology.home or devices_of(routes[-1][0][0])[0]
        placed = routes[0][-1][2]  # in part of a plan, a decode stage past this may yet be shared
        for route, alone in zip((routes[0], routes[-1]), own, strict=True):
            for (device, start, stop), counted in zip(route, alone, strict=True):
                if device not in self._state_bytes:  # a group serves both phases
                    continue
                size = ops.at(self._state_bytes[device], stop) - ops.at(self._state_bytes[device], start)
                size = size * (counted & (start < placed))
                seconds = size * self._state_s_per_byte[device]
                demand.jobs.append((HANDOVER, device, seconds, [(device, seconds * self._floor_w[device])]))
                if device != runner:
                    bytes_s, latency_s = self.topology.routes[device, runner]
                    demand.transfers.append(
                        (HANDOVER, device, runner, size / bytes_s + latency_s * (size > 0))
                    )
