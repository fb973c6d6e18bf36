"""The forms in which the planner handles a plan: cheap to build, hash and change."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from qplan.data.groups import devices_of
from qplan.planner.arithmetic import Number

# Sites (a device, or a group such as "a+b") in the model's order, each with its number of layers.
Placement = tuple[tuple[str, int], ...]
# One placement for every phase; or, only where they differ, prefill's and then decode's.
Layout = tuple[Placement, ...]
# A placement as the predictor reads it: each stage's site, first layer, and the layer after its last.
Route = Sequence[tuple[str, Number, Number]]
# A layout without its sizes.
Shape = tuple[tuple[str, ...], ...]


@lru_cache(maxsize=4096)
def spans(placement: Placement) -> Route:
    route, start = [], 0
    for device, layers in placement:
        route.append((device, start, start + layers))
        start += layers
    return tuple(route)


def routes_of(layout: Layout) -> list[Route]:
    return [spans(placement) for placement in layout]


def joined(*placements: Placement) -> Layout:
    return placements[:1] if placements[0] == placements[-1] else placements


def shape_of(layout: Layout) -> Shape:
    return tuple([tuple([device for device, _ in placement]) for placement in layout])


def devices_in(layout: Layout) -> set[str]:
    return {name for placement in layout for site, _ in placement for name in devices_of(site)}


def has_group(sites: Iterable[str]) -> bool:
    return any(len(devices_of(site)) > 1 for site in sites)


def repeats_only_at_ends(sites: Sequence[str]) -> bool:
    """A device has one run of layers in a phase, except that one site may hold both ends of the model."""
    wraps = len(sites) > 2 and sites[0] == sites[-1]
    devices = [name for site in sites[wraps:] for name in devices_of(site)]
    return len(set(devices)) == len(devices)


def describe(layout: Layout) -> str:
    """In the syntax of `--split`."""
    splits = [",".join(f"{device}:{layers}" for device, layers in placement) for placement in layout]
    return splits[0] if len(splits) == 1 else f"prefill {splits[0]} and decode {splits[1]}"
