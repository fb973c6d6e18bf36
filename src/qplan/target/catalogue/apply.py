"""Fills a target's devices from their presets, and pools the parts of one chip. Stated keys always win."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qplan.data.reserve import reserve_of
from qplan.data.units import format_bytes
from qplan.target.catalogue import Preset, choose
from qplan.target.document import Key, SourceMap
from qplan.target.references import checked_reserve
from qplan.target.schema import DeviceSpec, PoolSpec, TargetSpec
from qplan.target.values import kind_of

_SHARED = {"memory": "memory", "bandwidth": "bandwidth", "power": "tdp"}  # a pool's key, and a device's


@dataclass(frozen=True)
class Hardware:
    """A target's devices and pools, as if the file had spelt its presets out."""

    devices: dict[str, DeviceSpec]
    pools: dict[str, PoolSpec]
    plan_only: dict[str, str] = field(default_factory=dict)  # why, by device
    idle_power_w: dict[str, float] = field(default_factory=dict)  # by pool
    cores: dict[str, int | None] = field(default_factory=dict)  # by pool
    notes: list[str] = field(default_factory=list)


def apply_presets(spec: TargetSpec, source: SourceMap) -> Hardware:
    hardware, chosen = Hardware(dict(spec.devices), dict(spec.pools)), {}
    for name, stated in spec.devices.items():
        if not stated.preset:
            continue
        try:
            preset = chosen[name] = choose(stated.preset, stated.kind or kind_of(name))
        except ValueError as error:
            raise source.error(("devices", name, "preset"), str(error)) from None
        hardware.devices[name] = _fill(name, stated, preset, source)
        if preset.part.plan_only and not stated.runs_on:  # a stated one is the user's own way to reach it
            hardware.plan_only[name] = preset.part.plan_only

    inherited: dict[str, set[str]] = defaultdict(set)
    for pool, members in _chips(spec, chosen):
        inherited |= _share(hardware, spec, pool, {name: chosen[name] for name in members})
        _reserve(hardware, spec, source, members, chosen[members[0]])
    for name, preset in chosen.items():
        if not preset.chip.figures:  # a card, with a memory of its own
            _reserve(hardware, spec, source, [name], preset)
    hardware.notes[:0] = [_note(name, p, spec.devices[name], inherited[name]) for name, p in chosen.items()]
    systems = {p.family: p.chip.system for name, p in chosen.items() if name not in hardware.plan_only}
    hardware.notes.extend(f"devices: a bundle for {chip} needs {s}" for chip, s in systems.items() if s)
    return hardware


def _fill(name: str, stated: DeviceSpec, preset: Preset, source: SourceMap) -> DeviceSpec:
    base, part = preset.spec, preset.part
    share = min(1, stated.threads / part.cores) if stated.threads and part.cores else 1
    rates = {precision: rate * share for precision, rate in (base.peak_flops or {}).items()}
    update: dict[str, Any] = {key: getattr(stated, key) for key in stated.model_fields_set}
    update |= {"preset": preset.name, "peak_flops": rates | (stated.peak_flops or {})}
    if part.runs_on:
        backend = next(iter(part.runs_on)) if stated.backend == "auto" else stated.backend
        if backend not in part.runs_on and not (stated.runs_on or part.plan_only):
            raise source.error(
                ("devices", name, "backend"),
                f"{backend} does not reach {preset.name}; use {' or '.join(part.runs_on)}, or state runs_on",
            )
        update |= {"backend": backend, "runs_on": stated.runs_on or part.runs_on.get(backend, "none")}
    return base.model_copy(update=update)


def _chips(spec: TargetSpec, chosen: Mapping[str, Preset]) -> list[tuple[str | None, list[str]]]:
    """The devices that are one piece of silicon, with the pool that the file gives them."""
    by_host = defaultdict(list)
    for name, preset in chosen.items():
        if preset.chip.figures:
            by_host[preset.family, spec.devices[name].host].append(name)
    chips: list[tuple[str | None, list[str]]] = []
    for names in by_host.values():
        # Different pools tell two such chips apart; a part that names none is of the first.
        first = next(filter(None, (spec.devices[name].pool for name in names)), None)
        by_pool = defaultdict(list)
        for name in names:
            by_pool[spec.devices[name].pool or first].append(name)
        chips += by_pool.items()
    return chips


def _share(
    hardware: Hardware, spec: TargetSpec, pool: str | None, members: Mapping[str, Preset]
) -> dict[str, set[str]]:
    """Pools one chip's parts. Gives each one's keys whose figure the file has stated for the whole chip."""
    first, preset = next(iter(members.items()))
    figures, stated = preset.chip.figures, {name: spec.devices[name] for name in members}
    chip = PoolSpec.model_validate({key: each.value for key, each in figures.items() if key in _SHARED})
    leads = [stated[name] for name in members if len(members) == 1 or members[name].part.kind == "cpu"]

    # A pool with other hardware in it is not this chip's memory, so it stays as the file has it.
    outsiders = pool and any(d.pool == pool and name not in members for name, d in spec.devices.items())
    given: dict[str, float] = {}
    for key, own in _SHARED.items():
        most = max(getattr(device, own) or 0 for device in stated.values())
        # Less memory or bandwidth for a part is that part's share; for the one CPU, it is the board's.
        lowered = key != "power" and len(leads) == 1 and getattr(leads[0], own)
        if pool and not outsiders and getattr(spec.pools[pool], key):
            given[key] = getattr(spec.pools[pool], key)
        elif lowered or most > getattr(chip, key):
            given[key] = most

    idle_w = 0.0 if any(lead.idle_power is not None for lead in leads) else preset.spec.idle_power or 0.0
    names = ", ".join(members)
    if len(members) > 1 and not outsiders:
        host = stated[first].host
        pool = pool or f"{preset.family} {f'on {host}' if host else 'chip'}"  # no file can name it
        hardware.pools[pool] = chip.model_copy(update=given)
        hardware.cores[pool] = preset.chip.parts["cpu"].cores
        hardware.idle_power_w[pool], idle_w = idle_w, 0.0
        hardware.notes.append(
            f"devices: {names} are one {preset.family}, and share its memory, bandwidth and power"
        )
    elif len(members) > 1:
        hardware.notes.append(
            f"pools.{pool}: it has other hardware too, so {names} share only what it states"
        )

    inherited = {}
    for name, member in members.items():
        taken = {*stated[name].model_fields_set, *member.part.figures}
        update: dict[str, Any] = {_SHARED[key]: x for key, x in given.items() if _SHARED[key] not in taken}
        inherited[name] = set(update)
        if stated[name].idle_power is None:
            update["idle_power"] = idle_w if name == first else 0.0
        hardware.devices[name] = hardware.devices[name].model_copy(update=update | {"pool": pool})
    return inherited


def _reserve(
    hardware: Hardware, spec: TargetSpec, source: SourceMap, members: list[str], preset: Preset
) -> None:
    """Leaves room for the operating system, once, in the memory that these parts of one chip have."""
    devices = {name: hardware.devices[name] for name in members}
    name = devices[members[0]].pool
    ours = name and all(other in devices for other, each in hardware.devices.items() if each.pool == name)
    pool = hardware.pools[name] if name and ours else PoolSpec()
    memory = pool.memory or max(device.memory or 0 for device in devices.values())
    stated: dict[Key, DeviceSpec | PoolSpec] = {("pools", name or ""): pool}
    stated |= {("devices", member): spec.devices[member] for member in members}
    key = next((key for key, each in stated.items() if each.reserved_memory is not None), None)
    reserved = checked_reserve(stated[key], memory, source, *key) if key else None
    if reserved is None:
        reserved = reserve_of(preset.spec.reserved_memory or 0, memory)
        hardware.notes.append(
            f"devices.{members[0]}: assumed that the system takes {format_bytes(reserved)} of the"
            f" {format_bytes(memory)}; state reserved_memory to change that"
        )
    if name and pool.memory:
        hardware.pools[name] = pool.model_copy(update={"reserved_memory": reserved})
    for member, device in devices.items():  # a part with a smaller share may use all of that
        own = max(0, reserved - max(0, memory - (device.memory or memory)))
        hardware.devices[member] = device.model_copy(update={"reserved_memory": own})


def _note(name: str, preset: Preset, stated: DeviceSpec, inherited: set[str]) -> str:
    replaced = {*stated.model_fields_set, *(stated.peak_flops or ()), *inherited, "reserved_memory"}
    rates = [key for key, rate in preset.rates.items() if rate.estimate and key not in replaced]
    estimates = [f"peak_flops ({', '.join(rates)})"] if rates else []
    estimates += [key for key, figure in preset.figures.items() if figure.estimate and key not in replaced]
    caveat = f", which only estimates {', '.join(estimates)}" if estimates else ""
    return f"devices.{name}: preset {preset.name}{caveat}"
