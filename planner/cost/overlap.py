"""What stages contend for when they work on successive requests at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from qplan.data.target import Target
from qplan.planner.arithmetic import Number
from qplan.planner.cost.topology import crowded
from qplan.planner.cost.workflow import Demand


def in_flight(target: Target, devices: int, decoder: bool) -> int:
    """Requests under way at once, with this many devices in the last phase.

    Unless the workload says, `throughput` gives each device one, and has a spare frame ready for the first.
    """
    concurrency = target.workload.concurrency
    return devices + (not decoder) if concurrency == 1 and target.overlapped else concurrency


def microbatch_counts(target: Target, devices: int) -> list[int]:
    """Into how many batches a decoder's requests may be parted. Each reads the weights for itself."""
    if target.workload.concurrency == 1:
        return [devices]
    most = min(devices, target.workload.concurrency)
    return sorted({min(count, most) for count in (1, 2, 3, 4, 8, 16, most)})


def pool_demands_s(
    target: Target,
    busy_s: Mapping[str, Number],
    busy_j: Mapping[str, Number],
    moved_bytes: Mapping[str, Number],
) -> Iterator[Number]:
    """For how long one request takes the whole of each pool's bandwidth, power and cores."""
    for name, pool in target.pools.items():
        members = [device for device in busy_s if target.devices[device].pool == name]
        if len(members) < 2:
            continue
        if pool.bandwidth_bytes_s:
            yield sum(moved_bytes[device] for device in members) / pool.bandwidth_bytes_s
        if pool.power_w:
            yield sum(busy_j[device] for device in members) / pool.power_w
    for _, views in crowded(target, busy_s):
        yield sum(busy_s[view] for view in views)


def link_demands_s(demand: Demand, shares: Sequence[float]) -> Iterable[Number]:
    """For how long one request takes each link, in each direction."""
    links: dict[tuple[str, str], Number] = {}
    for part, a, b, seconds in demand.transfers:
        links[a, b] = links.get((a, b), 0.0) + shares[part] * seconds
    return links.values()
