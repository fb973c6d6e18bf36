"""The form in which the search handles a plan: cheap to build, hash and change."""

from collections.abc import Iterator

# Devices in the order that the model passes them, each with its number of layers.
Placement = tuple[tuple[str, int], ...]


def spans(placement: Placement) -> Iterator[tuple[str, int, int]]:
    """Each stage's device and half-open range of layers."""
    start = 0
    for device, layers in placement:
        yield device, start, start + layers
        start += layers


def repeats_only_at_ends(devices: list[str]) -> bool:
    """A device has one run of layers, except that one may hold both ends of the model."""
    wraps = len(devices) > 2 and devices[0] == devices[-1]
    return len(set(devices)) == len(devices) - wraps


def as_split(placement: Placement) -> str:
    """In the syntax of `--split`."""
    return ",".join(f"{device}:{layers}" for device, layers in placement)
