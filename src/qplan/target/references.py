"""Checks that a target file's names are distinct and declared, and that its keys agree with each other."""

from collections.abc import Collection

from qplan.data.units import format_bytes
from qplan.target.document import SourceMap
from qplan.target.schema import DeviceSpec, PoolSpec, TargetSpec
from qplan.target.values import suggest


def check_references(spec: TargetSpec, source: SourceMap) -> None:
    """A reference in another letter case is respelt as its name was declared."""
    _check_distinct(spec, source)
    _respell(spec)
    _check_devices(spec, source)
    _check_links(spec, source)
    if spec.survive_failures >= len(spec.devices):
        raise source.error(
            ("survive_failures",),
            f"losing {spec.survive_failures} of {len(spec.devices)} leaves no device; lower it, or add one",
        )


def checked_reserve(
    spec: DeviceSpec | PoolSpec, memory_bytes: float | None, source: SourceMap, *key: str | int
) -> int:
    """Its `reserved_memory` in bytes, which must leave some of the memory."""
    reserved = round(spec.reserved_memory or 0)
    if reserved and not memory_bytes:
        raise source.error((*key, "reserved_memory"), "it is a part of `memory`; state that too, or drop it")
    if memory_bytes and reserved >= memory_bytes:
        raise source.error(
            (*key, "reserved_memory"),
            f"{format_bytes(reserved)} leaves nothing of the memory, {format_bytes(memory_bytes)}; lower it",
        )
    return reserved


def _check_distinct(spec: TargetSpec, source: SourceMap) -> None:
    for section, names in (("devices", spec.devices), ("pools", spec.pools), ("hosts", spec.hosts)):
        seen: dict[str, str] = {}
        for name in names:  # names become file names, and some file systems ignore case
            if (first := seen.setdefault(name.lower(), name)) != name:
                raise source.error((section, name), f"differs from {first} only in case; rename one")
    owners: dict[str, str] = {}
    for name, host in spec.hosts.items():
        if (first := owners.setdefault(host.address, name)) != name:
            raise source.error(("hosts", name, "address"), f"{first} has the same address; use another port")


def _respell(spec: TargetSpec) -> None:
    def declared(word: str, names: Collection[str]) -> str:
        return word if word in names else next((name for name in names if name.lower() == word.lower()), word)

    for device in spec.devices.values():
        if device.pool:
            device.pool = declared(device.pool, spec.pools)
        if device.host:
            device.host = declared(device.host, spec.hosts)
    for link in spec.links:
        link.between = [declared(end, [*spec.devices, *spec.pools, *spec.hosts]) for end in link.between]


def _check_devices(spec: TargetSpec, source: SourceMap) -> None:
    first_member: dict[str, str] = {}
    for name, device in spec.devices.items():
        for key, value, declared in (("pool", device.pool, spec.pools), ("host", device.host, spec.hosts)):
            if value is not None and value not in declared:
                raise source.error(
                    ("devices", name, key), f"{key}s has no {value}; {suggest(value, declared)}"
                )
        if (
            device.pool
            and spec.devices[first := first_member.setdefault(device.pool, name)].host != device.host
        ):
            raise source.error(
                ("devices", name, "pool"), f"{first} has this pool on another host; give each host its own"
            )


def _check_links(spec: TargetSpec, source: SourceMap) -> None:
    names = [*spec.devices, *spec.pools, *spec.hosts]
    seen: dict[frozenset[str], int] = {}
    for i, link in enumerate(spec.links):
        key = ("links", i, "between")
        for end in link.between:
            if end not in names:
                raise source.error(key, f"no device, pool or host is named {end}; {suggest(end, names)}")
            device = spec.devices.get(end)  # a board and its one device may well share a name
            if names.count(end) > 1 and not (device and end in (device.host, device.pool)):
                raise source.error(key, f"{end} names more than one device, pool or host; rename one")
        if len(ends := frozenset(link.between)) == 1:
            raise source.error(key, f"links {link.between[0]} to itself; name two different ends")
        if (first := seen.setdefault(ends, i)) != i:
            raise source.error(key, f"links[{first}] already joins these, in both directions; keep one")
