"""Tensor-parallel groups: devices that share each layer of one stage."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from qplan.data.target import Device

_JOINER = "+"  # which no device's name may hold


@dataclass(frozen=True, order=True)
class Member:
    """One device of a group."""

    device: str
    share: float  # of what can be divided in each layer; a group's shares sum to 1


def site_of(devices: Iterable[str]) -> str:
    """A site is where a stage runs: a device, or a group, which is named as in `--split a+b`."""
    return _JOINER.join(devices)


@lru_cache(maxsize=4096)
def devices_of(site: str) -> tuple[str, ...]:
    """In rank order. The first leads the group: a pass enters and leaves the stage there."""
    return tuple(site.split(_JOINER))


def round_alike(devices: Sequence[Device]) -> bool:
    """Whether they get the same bits from the same work, which takes one known instruction set."""
    return len({device.arch for device in devices}) == 1 and not any(device.any_level for device in devices)


def apportion(units: int, shares: Sequence[float]) -> list[int]:
    """Deals whole units, such as heads, so that the member who is furthest over its share is least so.

    The compiler cuts each layer by this rule, and the planner costs it so. A member may get none.
    """
    counts = [int(units * share / sum(shares)) for share in shares]
    while sum(counts) < units:
        counts[min(range(len(shares)), key=lambda rank: (counts[rank] + 1) / shares[rank])] += 1
    return counts
