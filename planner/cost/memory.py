"""How much memory a plan needs, and the capacities that it must stay within."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from qplan.data.groups import devices_of, site_of
from qplan.data.plan import Footprint
from qplan.data.profile import Layer, Profile
from qplan.data.target import PREFILL_CHUNK, Device, Target
from qplan.planner.arithmetic import ONE, Arithmetic, Number, prefix_sums
from qplan.planner.constants import PROCESS_BYTES, SERVER_BYTES, TOKENIZER_BYTES, memory_of
from qplan.planner.cost.resident import Resident, held_by
from qplan.planner.placement import Route

Parts = Mapping[str, tuple[Layer, ...]]  # of a group: each member's part of the layers, in rank order


@dataclass(frozen=True, eq=False)
class Budget:
    """One memory: a device's own, or a pool's."""

    capacity_bytes: int  # less what is reserved
    place: str
    reserved_bytes: int = 0


class _Tables:
    """The bytes of any run of layers, as one engine holds them. The square tables take [start, stop]."""

    def __init__(self, layers: Sequence[Layer], held: Sequence[Resident], context: int) -> None:
        edges = np.arange(len(layers) + 1)
        self.layers, self.held = layers, held
        self.cache = prefix_sums([layer.state_bytes(context) for layer in layers])  # of a sequence
        scratch = np.array([0, *(each.scratch_bytes for each in held)], np.float64)
        self.scratch = np.maximum.accumulate((edges[:, None] < edges) * scratch, axis=1)

        # A weight of one layer adds along a prefix table. A tied one counts once, if any user is present.
        users: defaultdict[str, list[int]] = defaultdict(list)
        sizes: dict[str, int] = {}
        for i, each in enumerate(held):
            sizes |= each.weights
            for key in each.weights:
                users[key].append(i)
        tied: Counter[tuple[int, ...]] = Counter()
        for key, group in users.items():
            tied[tuple(group)] += sizes[key]
        alone = prefix_sums([tied.pop((i,), 0) for i in range(len(layers))])
        self.fixed = alone - alone[:, None] + self.scratch  # weights and scratch
        self.at_both_ends = np.zeros_like(self.fixed)  # by the first stage's stop and the last one's start
        for members, size in tied.items():
            before = np.searchsorted(members, edges)
            self.fixed += size * (before[:, None] < before)
            self.at_both_ends[members[0] + 1 :, : members[-1] + 1] += size


class MemoryModel:
    def __init__(self, profile: Profile, target: Target, context: int, groups: Iterable[Parts] = ()) -> None:
        self.budgets = _budgets(target)
        known: dict[tuple[int, int, int], _Tables] = {}

        parts = {site_of(each): each for each in groups}

        def tables(device: Device, layers: Sequence[Layer], phase: str) -> _Tables:
            chunk = device.chunk if device.static_shapes else PREFILL_CHUNK
            if (key := (id(layers), chunk, id(memory := memory_of(device.in_phase(phase))))) not in known:
                held = held_by(memory, layers, target.workload.weights, context, chunk)
                known[key] = _Tables(layers, held, context)
            return known[key]

        @cache
        def tables_at(site: str, index: int) -> dict[str, _Tables]:
            """By device: prefill's or else decode's. A model with no phases has only the second."""
            phase = ("prefill", "decode")[index]
            own = parts.get(site) or {site: profile.layers_on(site, phase)}
            return {name: tables(target.devices[name], layers, phase) for name, layers in own.items()}

        self._tables = tables_at
        self._engine_bytes = [
            {name: resident_bytes(d.in_phase(phase), profile) for name, d in target.devices.items()}
            for phase in ("prefill", "decode")
        ]
        # CPUs of one memory and one host run in one process.
        self._process = {
            name: (d.pool, d.host) if d.pool else name
            for name, d in target.devices.items()
            if d.kind == "cpu"
        }
        self._process_bytes = PROCESS_BYTES + _text_bytes(profile)
        self._two_engines = {
            name for name, d in target.devices.items() if d.prefill and profile.autoregressive
        }
        # A static stage compiles a graph for each phase. They share the cache, but not the weights.
        prefills = profile.autoregressive and (not profile.encoding or profile.encoding.is_tower)
        self._two_graphs = {name for name, d in target.devices.items() if d.static_shapes and prefills}

    def unshared(self, routes: Sequence[Route]) -> tuple[list[Number], list[Number]] | None:
        """Whether each stage of prefill, and of decode, serves that phase alone. None if they plainly don't.

        The runner loads a stage once if it is the same in both phases.
        """
        prefill, decode = routes[0], routes[-1]
        if len(routes) == 1:
            alone = [stage[0] in self._two_engines for stage in decode] if self._two_engines else []
            return (alone, alone) if any(alone) else None
        first: list[Number] = [True] * len(prefill)
        second: list[Number] = [True] * len(decode)
        for i, (device, start, stop) in enumerate(prefill):
            for j, (other, other_start, other_stop) in enumerate(decode):
                if device == other and device not in self._two_engines:
                    differs = (start != other_start) | (stop != other_stop)
                    first[i], second[j] = first[i] & differs, second[j] & differs
        return first, second

    def held(
        self, routes: Sequence[Route], own: Sequence[Number] | None, sequences: int, ops: Arithmetic = ONE
    ) -> dict[str, Number]:
        """Bytes by device. `own` says which of prefill's stages are unshared."""
        held: dict[str, Number] = self._engines(routes, bool(own or self._two_graphs))
        for _, device, fixed, state in self._stages(routes[-1], 1, None, ops):
            held[device] = held[device] + fixed + sequences * state
        if own or self._two_graphs:
            own = own or [False] * len(routes[0])
            loaded = [
                stage[0] in self._two_graphs or alone for stage, alone in zip(routes[0], own, strict=True)
            ]
            for i, device, fixed, state in self._stages(routes[0], 0, loaded, ops):
                held[device] = held[device] + loaded[i] * fixed + own[i] * sequences * state
        return held

    def _engines(self, routes: Sequence[Route], prefill_apart: bool) -> dict[str, int]:
        """Bytes by device, of the engines with no model. What a process shares counts for its first."""
        loaded = dict.fromkeys((1, device) for site, _, _ in routes[-1] for device in devices_of(site))
        for device in (
            [name for site, _, _ in routes[0] for name in devices_of(site)] if prefill_apart else ()
        ):
            if (1, device) not in loaded or device in self._two_engines:
                loaded[0, device] = None
        found: dict[str, int] = {}
        for phase, device in loaded:
            size = self._engine_bytes[phase][device] - self.shared_bytes(device, found)
            found[device] = found.get(device, 0) + size
        return found

    def shared_bytes(self, device: str, loaded: Iterable[str]) -> int:
        """Of an engine's resident size, what is there already once these devices have one."""
        process = self._process.get(device)
        return self._process_bytes if process and process in map(self._process.get, loaded) else 0

    def _stages(
        self, route: Route, phase: int, loaded: Sequence[Number] | None, ops: Arithmetic
    ) -> list[tuple[int, str, Number, Number]]:
        """For each device of each stage: the stage's index, weights with scratch, and one sequence's cache.

        Two ends share tied weights.
        """
        at, found = ops.at, []
        wraps = len(route) > 2 and route[0][0] == route[-1][0]
        for index, (site, start, stop) in enumerate(route):
            for device, table in self._tables(site, phase).items():
                fixed = at(table.fixed, (start, stop))
                if wraps and index == len(route) - 1:
                    fixed = fixed - at(table.at_both_ends, (route[0][2], start)) * (
                        loaded[0] if loaded else 1
                    )
                found.append((index, device, fixed, at(table.cache, stop) - at(table.cache, start)))
        return found

    def usage(self, held: dict[str, Number]) -> dict[Budget, Number]:
        used: dict[Budget, Number] = {}
        for device, size in held.items():
            for budget in self.budgets[device]:
                used[budget] = used.get(budget, 0) + size
        return used

    def fits(self, routes: Sequence[Route], sequences: int) -> bool:
        own = self.unshared(routes)
        usage = self.usage(self.held(routes, own and own[0], sequences))
        return all(used <= budget.capacity_bytes for budget, used in usage.items())

    def footprints(self, routes: Sequence[Route], sequences: int) -> dict[str, Footprint]:
        """`held` by part, for one plan. A weight or a cache that a device holds again is its second copy."""
        own = self.unshared(routes)
        stages = [(1, *stage) for stage in routes[-1]]
        stages += (
            [(0, *stage) for stage, alone in zip(routes[0], own[0], strict=True) if alone] if own else []
        )
        parts, engines = {}, self._engines(routes, bool(own or self._two_graphs))
        for device, total in self.held(routes, own and own[0], sequences).items():
            weights: dict[str, int] = {}
            copied: dict[str, int] = {}
            caches: dict[int, float] = {}
            scratch = 0.0
            for phase, site, start, stop in (x for x in reversed(stages) if device in devices_of(x[1])):
                table = self._tables(site, phase)[device]
                scratch += table.scratch.item(start, stop)
                for i in range(start, stop):
                    weights |= table.layers[i].weights
                    copied |= table.held[i].weights
                    caches[i] = sequences * (table.cache.item(i + 1) - table.cache.item(i))
            engine = engines[device] + sum(copied.values()) - sum(weights.values())
            once = sum(weights.values()), round(sum(caches.values())), round(scratch), engine
            parts[device] = Footprint(*once, round(total) - sum(once))
        return parts


def whole_bytes(
    device: Device, layers: Sequence[Layer], profile: Profile, target: Target, sequences: int
) -> int:
    """What a device holds to run these layers as its only stage."""
    context = target.workload.max_context or 1
    held = held_by(memory_of(device), layers, target.workload.weights, context, PREFILL_CHUNK)
    weights = {key: size for each in held for key, size in each.weights.items()}
    state = sequences * sum(layer.state_bytes(context) for layer in layers)
    scratch = max(each.scratch_bytes for each in held)
    return resident_bytes(device, profile) + sum(weights.values()) + state + scratch


def resident_bytes(device: Device, profile: Profile) -> int:
    """Of its engine, and a text model's tokenizer and server, however many stages that runs."""
    memory = memory_of(device)
    text = _text_bytes(profile) if device.kind == "cpu" else 0
    return memory.resident_bytes + profile.autoregressive * memory.decoder_bytes + text


def _text_bytes(profile: Profile) -> int:
    return (
        profile.vocabulary * TOKENIZER_BYTES
        + (profile.autoregressive or profile.vocabulary > 0) * SERVER_BYTES
    )


def _budgets(target: Target) -> dict[str, tuple[Budget, ...]]:
    """The memories that each device draws on. Its own counts only where it is tighter than its pool's."""
    pools = {
        name: Budget(pool.usable_bytes, pool.place or target.place(f"pools.{name}"), pool.reserved_bytes)
        for name, pool in target.pools.items()
        if pool.usable_bytes is not None
    }
    budgets: dict[str, tuple[Budget, ...]] = {}
    for name, device in target.devices.items():
        own = Budget(
            device.usable_bytes, device.place or target.place(f"devices.{name}"), device.reserved_bytes
        )
        if device.pool not in pools:
            budgets[name] = (own,)
        else:
            shared = pools[device.pool]
            budgets[name] = (own, shared) if own.capacity_bytes < shared.capacity_bytes else (shared,)
    return budgets
