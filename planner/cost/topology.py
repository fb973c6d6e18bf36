"""How devices stand to each other: how tensors travel between two, and which share cores or memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from qplan.data.target import Device, Target
from qplan.planner.constants import NETWORK_BYTES_S, NETWORK_LATENCY_S, Constants


class Route(NamedTuple):
    bytes_s: float
    latency_s: float


class Bus(NamedTuple):
    """Devices that work from one memory."""

    devices: list[str]
    bytes_s: float | None
    power_w: float | None
    takes_turns: bool = False  # nothing says that each has cores of its own


class Topology:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.routes: dict[tuple[str, str], Route] = {}
        self.notes: list[str] = []
        # Requests start and end in the runner. With no device in its process, it is beside the first stage.
        local = [device for device in target.devices.values() if device.host is None]
        self.home = min(local, key=lambda device: device.kind != "cpu").name if local else None

        measured = {
            frozenset(link.hosts): Route(link.bandwidth_bytes_s, link.latency_s)
            for link in target.measured_links
        }
        self._exchanges = {
            frozenset(link.hosts): Route(link.exchange_bytes_s, link.exchange_latency_s)
            for link in target.measured_links
            if link.exchange_bytes_s and link.exchange_latency_s is not None
        }
        self.notes += [
            f"links: took the measured {route.bytes_s * 8e-6:.4g} Mbit/s and {route.latency_s * 1e3:.3g} ms"
            f" between {' and '.join(sorted(host or 'the runner' for host in hosts))}"
            for hosts, route in measured.items()
        ]
        unlinked: dict[str, None] = {}
        for a, b in combinations(target.devices.values(), 2):
            route = measured.get(frozenset((a.host, b.host))) or _declared(a, b, target)
            if route is None and a.host == b.host:
                route = Route(min(a.bandwidth_bytes_s, b.bandwidth_bytes_s), 0.0)
            elif route is None:
                route = Route(NETWORK_BYTES_S, NETWORK_LATENCY_S)
                unlinked[" and ".join(sorted(device.host or "the runner" for device in (a, b)))] = None
            self.routes[a.name, b.name] = self.routes[b.name, a.name] = route
        if unlinked:
            assumed = f"{NETWORK_BYTES_S * 8e-9:g} Gbit/s and {NETWORK_LATENCY_S * 1e3:g} ms"
            self.notes.append(f"links: assumed {assumed} between {', '.join(unlinked)}")

    def exchange(self, members: Sequence[str], constants: Constants) -> Route:
        """Of one round of an exchange among these devices, which waits for the slowest pair."""
        routes = [
            self._exchanges.get(self._hosts(pair)) or exchange_over(self.routes[pair], constants)
            for pair in combinations(members, 2)
        ]
        latency_s = max(route.latency_s for route in routes) + (len(members) - 2) * constants.message_s
        return Route(min(route.bytes_s for route in routes), latency_s)

    def has_untimed_exchange(self, members: Sequence[str]) -> bool:
        """Whether some two of them are on hosts between which no exchange is calibrated."""
        pairs = map(self._hosts, combinations(members, 2))
        return any(len(hosts) > 1 and hosts not in self._exchanges for hosts in pairs)

    def _hosts(self, devices: Iterable[str]) -> frozenset[str | None]:
        return frozenset(self._target.devices[name].host for name in devices)


def exchange_over(link: Route, constants: Constants) -> Route:
    """A pair's exchange on a link of these figures. The members' own work on it overlaps with nothing."""
    return Route(1 / (1 / link.bytes_s + 1 / constants.cipher_bytes_s), link.latency_s + constants.message_s)


def buses(target: Target, names: Iterable[str]) -> Iterator[Bus]:
    """Those that several of these CPUs share: a pool's, or that of a host whose devices name no pool.

    Two such devices with a link between them stand for separate boards.
    """
    sharers: dict[tuple[str | None, str | None], list[Device]] = {}
    for device in (target.devices[name] for name in names):
        sharers.setdefault((device.pool, None if device.pool else device.host), []).append(device)
    for (name, _), devices in sharers.items():
        if name and len(devices) > 1:
            pool, unknown = target.pools[name], len({each.host for each in devices}) < len(devices)
            turns = unknown and not pool.cores and not all(each.threads for each in devices)
            yield Bus([each.name for each in devices], pool.bandwidth_bytes_s, pool.power_w, turns)
        elif not all(_declared(a, b, target) for a, b in combinations(devices, 2)):
            bytes_s = max(each.bandwidth_bytes_s for each in devices)
            yield Bus([each.name for each in devices], bytes_s, None, not all(d.threads for d in devices))


def crowded(target: Target, devices: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Each processor's cores and its views among `devices`, if they want more cores, and so take turns."""
    cpus = [device for name in devices if (device := target.devices[name]).kind == "cpu"]
    for name, pool in target.pools.items():
        views = [device for device in cpus if device.pool == name]
        if pool.cores and len(views) > 1 and sum(view.threads or pool.cores for view in views) > pool.cores:
            yield pool.cores, [view.name for view in views]


def _declared(a: Device, b: Device, target: Target) -> Route | None:
    """The link that names the two devices most nearly."""
    if not target.links:
        return None
    links = {frozenset(link.between): Route(link.bandwidth_bytes_s, link.latency_s) for link in target.links}
    ends_a, ends_b = _ends(a, b, target), _ends(b, a, target)
    found = [
        (distance_a + distance_b, -route.bytes_s, route)
        for end_a, distance_a in ends_a.items()
        for end_b, distance_b in ends_b.items()
        if (route := links.get(frozenset((end_a, end_b))))
    ]
    return min(found)[-1] if found else None


def _ends(device: Device, peer: Device, target: Target) -> dict[str, int]:
    """The names under which a link towards `peer` can reach `device`, and how indirectly."""
    ends: dict[str | None, int] = {}
    if device.host != peer.host:
        for other in target.devices.values():
            if other.host == device.host:
                ends |= dict.fromkeys((other.name, other.pool, other.host), 2)
    if device.pool is not None and device.pool != peer.pool:
        ends |= {other.name: 1 for other in target.devices.values() if other.pool == device.pool}
        ends[device.pool] = 1
    ends[device.name] = 0
    return {name: distance for name, distance in ends.items() if name is not None}
