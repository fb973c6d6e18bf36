"""How devices stand to each other: how tensors travel between two, and which share cores."""

from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

from qplan.data.target import Device, Target
from qplan.planner.constants import NETWORK_BYTES_S, NETWORK_LATENCY_S


class Route(NamedTuple):
    bytes_s: float
    latency_s: float


class Topology:
    def __init__(self, target: Target) -> None:
        self.routes: dict[tuple[str, str], Route] = {}
        self.notes: list[str] = []
        # Requests start and end in the runner. With no device in its process, it is beside the first stage.
        local = [device for device in target.devices.values() if device.host is None]
        self.home = min(local, key=lambda device: device.kind != "cpu").name if local else None

        links = {
            frozenset(link.between): Route(link.bandwidth_bytes_s, link.latency_s) for link in target.links
        }
        measured = {
            frozenset(link.hosts): Route(link.bandwidth_bytes_s, link.latency_s)
            for link in target.measured_links
        }
        self.notes += [
            f"links: took the measured {route.bytes_s * 8e-6:.4g} Mbit/s and {route.latency_s * 1e3:.3g} ms"
            f" between {' and '.join(sorted(host or 'the runner' for host in hosts))}"
            for hosts, route in measured.items()
        ]
        unlinked: dict[str, None] = {}
        for a, b in combinations(target.devices.values(), 2):
            route = measured.get(frozenset((a.host, b.host))) or _declared(a, b, links, target)
            if route is None and a.host == b.host:
                route = Route(min(a.bandwidth_bytes_s, b.bandwidth_bytes_s), 0.0)
            elif route is None:
                route = Route(NETWORK_BYTES_S, NETWORK_LATENCY_S)
                unlinked[" and ".join(sorted(device.host or "the runner" for device in (a, b)))] = None
            self.routes[a.name, b.name] = self.routes[b.name, a.name] = route
        if unlinked:
            assumed = f"{NETWORK_BYTES_S * 8e-9:g} Gbit/s and {NETWORK_LATENCY_S * 1e3:g} ms"
            self.notes.append(f"links: assumed {assumed} between {', '.join(unlinked)}")


def crowded(target: Target, devices: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Each processor's cores and its views among `devices`, if they want more cores, and so take turns."""
    cpus = [device for name in devices if (device := target.devices[name]).kind == "cpu"]
    for name, pool in target.pools.items():
        views = [device for device in cpus if device.pool == name]
        if pool.cores and len(views) > 1 and sum(view.threads or pool.cores for view in views) > pool.cores:
            yield pool.cores, [view.name for view in views]


def _declared(a: Device, b: Device, links: dict[frozenset[str], Route], target: Target) -> Route | None:
    """The link that names the two devices most nearly."""
    if not links:
        return None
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
