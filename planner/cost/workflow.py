"""The work that one request brings to each device and link, before memory pressure and heat."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from qplan.data.profile import Profile
from qplan.data.target import Device, Target
from qplan.planner.arithmetic import Arithmetic, Number, prefix_sums
from qplan.planner.constants import Constants
from qplan.planner.cost.energy import nominal_power_w
from qplan.planner.cost.roofline import PhaseTable, phase_table
from qplan.planner.cost.topology import Topology, crowded
from qplan.planner.placement import Route

# The parts of a request. A model with no phases has only the first.
FIRST, DECODE, HANDOVER = range(3)


class Demand(NamedTuple):
    """For one run of each part. Plain tuples, as the search makes many."""

    jobs: list[tuple[int, str, Number, Number]]  # part, device, seconds, nominal joules
    transfers: list[tuple[int, str, str, Number]]  # part, from, to, seconds


class Workflow:
    def __init__(
        self, profile: Profile, target: Target, devices: Sequence[Device], constants: Constants
    ) -> None:
        self.topology = Topology(target)
        self._profile, self._target, self._devices, self._constants = profile, target, devices, constants
        self._tables: dict[float, list[PhaseTable]] = {}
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

    def tables(self, batch: float = 1) -> list[PhaseTable]:
        """By phase, where each decode pass takes `batch` sequences."""
        if batch not in self._tables:
            given = self._profile, self._devices, self._target, self._constants
            self._tables[batch] = (
                [phase_table(phase, *given) for phase in self._profile.phases]
                if batch == 1
                else [self.tables()[FIRST], phase_table("decode", *given, batch)]
            )
        return self._tables[batch]

    def demand(
        self,
        routes: Sequence[Route],
        own: tuple[list[Number], list[Number]] | None,
        batch: float,
        ops: Arithmetic,
    ) -> Demand:
        """A pass starts and ends at the runner. `own` says which stages serve one phase alone."""
        at, home = ops.at, self.topology.home
        demand = jobs, transfers = Demand([], [])
        for part, table in enumerate(self.tables(batch)):
            if not (route := routes[-part]):
                continue
            if part == DECODE and self._profile.encoding:
                self._decode_past_encoder(route, table, self._profile.encoding.layers, demand, ops)
                continue
            turning, turns_s = self._turning(route), table.passes * self._constants.turn_s
            for device, start, stop in route:
                seconds, joules, _, stage_s, stage_j = table.work[device]
                if device in turning:
                    stage_s, stage_j = stage_s + turns_s, stage_j + turns_s * self._floor_w[device]
                stage_s = stage_s + at(seconds, stop) - at(seconds, start)
                jobs.append((part, device, stage_s, stage_j + at(joules, stop) - at(joules, start)))
            for (a, _, _), (b, start, _) in pairwise(route):
                transfers.append((part, a, b, self.crossing_s(table, a, b, start, ops)))
            (first, start, _), (last, _, stop) = route[0], route[-1]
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
        """Its devices whose threads take their cores over from another's."""
        names = tuple([stage[0] for stage in route])
        if names not in self._taking_turns:
            groups = crowded(self._target, dict.fromkeys(names))
            self._taking_turns[names] = {name for _, views in groups for name in views}
        return self._taking_turns[names]

    def _decode_past_encoder(
        self, route: Route, table: PhaseTable, edge: int, demand: Demand, ops: Arithmetic
    ) -> None:
        """A token enters at the stage that holds the layer `edge`. Those before it have nothing to do."""
        last, _, end = route[-1]
        for index, (device, start, stop) in enumerate(route):
            seconds, joules, _, stage_s, stage_j = table.work[device]
            runs, enters = stop > edge, (start <= edge) & (stop > edge)
            stage_s = stage_s * runs + ops.at(seconds, stop) - ops.at(seconds, start)
            stage_j = stage_j * runs + ops.at(joules, stop) - ops.at(joules, start)
            demand.jobs.append((DECODE, device, stage_s, stage_j))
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
        self, routes: Sequence[Route], batch: float, shares: Sequence[float], ops: Arithmetic
    ) -> dict[str, Number]:
        """By device, for one request, which bears `shares` runs of each part."""
        moved: dict[str, Number] = {}
        for part, table in enumerate(self.tables(batch)):
            for device, start, stop in routes[-part]:
                sums = table.work[device].moved_bytes
                moved[device] = moved.get(device, 0.0) + shares[part] * (
                    ops.at(sums, stop) - ops.at(sums, start)
                )
        return moved

    def _hand_over(
        self, routes: Sequence[Route], own: tuple[list[Number], list[Number]], demand: Demand, ops: Arithmetic
    ) -> None:
        """Each unshared stage exports its cache to the runner, or imports it from there."""
        runner = self.topology.home or routes[-1][0][0]
        placed = routes[0][-1][2]  # in part of a plan, a decode stage past this may yet be shared
        for route, alone in zip((routes[0], routes[-1]), own, strict=True):
            for (device, start, stop), counted in zip(route, alone, strict=True):
                size = ops.at(self._state_bytes[device], stop) - ops.at(self._state_bytes[device], start)
                size = size * (counted & (start < placed))
                seconds = size * self._state_s_per_byte[device]
                demand.jobs.append((HANDOVER, device, seconds, seconds * self._floor_w[device]))
                if device != runner:
                    bytes_s, latency_s = self.topology.routes[device, runner]
                    demand.transfers.append(
                        (HANDOVER, device, runner, size / bytes_s + latency_s * (size > 0))
                    )
