"""Fills in what a device's entry leaves out: from its pool, from this machine, or from stated defaults."""

import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from qplan.backends import BACKENDS
from qplan.data.backend import BackendSpec, Kind
from qplan.data.machine import Machine, family, is_native
from qplan.data.target import STATIC_CHUNK, Backend, Device
from qplan.data.units import format_watts
from qplan.target import instructions, system
from qplan.target.document import SourceMap
from qplan.target.schema import DeviceSpec, PoolSpec
from qplan.target.values import kind_of

# Estimates for a small device of each kind.
DEFAULT_TDP_W: Mapping[Kind, float] = {"cpu": 15.0, "gpu": 150.0, "igpu": 15.0, "npu": 5.0}
DEFAULT_IDLE_SHARE = 0.1  # of the TDP
DEFAULT_AMBIENT_C = 25.0
DEFAULT_TEMPERATURE_C = 40.0
DEFAULT_MAX_TEMPERATURE_C = 100.0


@dataclass(frozen=True)
class DeclaredDevice:
    """One device as the file gives it."""

    name: str
    spec: DeviceSpec
    pool: PoolSpec
    source: SourceMap
    plan_only: str | None = None

    @property
    def kind(self) -> Kind:
        return self.spec.kind or kind_of(self.name) or "cpu"

    @property
    def bandwidth_bytes_s(self) -> float | None:
        return min(filter(None, (self.spec.bandwidth, self.pool.bandwidth)), default=None)

    @property
    def memory_bytes(self) -> float | None:
        return min(filter(None, (self.spec.memory, self.pool.memory)), default=None)

    @property
    def missing(self) -> list[str]:
        """The figures that no plan can do without."""
        figures = self.spec.peak_flops, self.bandwidth_bytes_s, self.memory_bytes
        return [
            key
            for key, given in zip(("peak_flops", "bandwidth", "memory"), figures, strict=True)
            if not given
        ]

    @property
    def is_this_machine(self) -> bool:
        """It takes this machine's figures."""
        return self._is_local_cpu and bool(self.missing)

    @property
    def is_measured(self) -> bool:
        """Its engines are timed here. Stated figures may be another board's, unless `processor` says not."""
        spec = self.spec
        here = self.is_this_machine if spec.processor is None else spec.processor == system.cpu_name()
        native = self._is_local_cpu and spec.arch in (None, platform.machine())  # a level may be emulated
        return self._has_a_choice and native and here

    @property
    def engines(self) -> dict[Backend, BackendSpec]:
        """Those that `auto` chooses from. Empty if it has no choice."""
        found = {name: spec for name, spec in BACKENDS.items() if spec.cpu and self._has_a_choice}
        if not self.is_measured:
            own = family(self.spec.arch)
            found = {n: s for n, s in found.items() if s.untimed and own in (s.architectures or [own])}
        return found if len(found) > 1 else {}

    @property
    def arch(self) -> str:
        return self.spec.arch or platform.machine()

    @property
    def _has_a_choice(self) -> bool:
        spec = self.spec
        any_engine = (spec.runs_on or "CPU").upper() == "CPU" and not spec.static_shapes
        return spec.backend == "auto" and self.kind == "cpu" and any_engine

    @property
    def _is_local_cpu(self) -> bool:
        return self.kind == "cpu" and self.spec.host is None and is_native(self.spec.arch)


def complete(entry: DeclaredDevice, machine: Machine | None) -> tuple[Device, list[str]]:
    """The device, and what was assumed for it. `machine` supplies figures when the entry is this machine."""
    spec, kind, key = entry.spec, entry.kind, ("devices", entry.name)
    if machine is not None:
        machine = machine.limited_to(spec.threads)
        peak_flops = spec.peak_flops or instructions.probed(machine, spec.arch)
        bandwidth = entry.bandwidth_bytes_s or machine.rates.bytes_s
        memory = entry.memory_bytes or machine.memory_bytes
    elif spec.peak_flops and entry.bandwidth_bytes_s and entry.memory_bytes:
        peak_flops, bandwidth, memory = spec.peak_flops, entry.bandwidth_bytes_s, entry.memory_bytes
    else:
        missing = ", ".join(entry.missing)
        raise entry.source.error(
            key, f"only this machine's CPU is measured; state {missing} from the data sheet, or a preset"
        )

    derived, remarks = instructions.derived(spec, machine) if kind == "cpu" else ({}, [])
    backend = _default_backend(kind) if spec.backend == "auto" else BACKENDS[spec.backend]
    tdp = spec.tdp or (machine.tdp_w if machine else entry.pool.power or DEFAULT_TDP_W[kind])
    idle = _stated(spec.idle_power, DEFAULT_IDLE_SHARE * tdp)
    hottest = _stated(spec.max_temperature, DEFAULT_MAX_TEMPERATURE_C)
    ambient = _stated(spec.ambient, DEFAULT_AMBIENT_C)
    temperature = _stated(spec.temperature, min(hottest, max(ambient, DEFAULT_TEMPERATURE_C)))

    device = Device(
        name=entry.name,
        backend_spec=backend,
        kind=kind,
        peak_flops={**peak_flops, **derived},
        bandwidth_bytes_s=bandwidth,
        memory_bytes=round(memory),
        tdp_w=tdp,
        idle_power_w=idle,
        temperature_c=temperature,
        max_temperature_c=hottest,
        runs_on=_runs_on(entry, backend),
        threads=spec.threads,
        pool=spec.pool,
        host=spec.host,
        arch=spec.arch,
        static_shapes=spec.static_shapes,
        chunk=spec.chunk or STATIC_CHUNK,
        lacks=frozenset(spec.lacks),
        plan_only=entry.plan_only,
        preset=spec.preset,
        ambient_c=ambient if spec.thermal_resistance else spec.ambient,
        thermal_resistance_c_w=spec.thermal_resistance,
        time_constant_s=spec.time_constant,
        sensor=spec.sensor,
        processor=spec.processor or (machine.name if machine else None),
        place=entry.source.place(*key),
        engines=entry.engines,
        timed=entry.is_measured,
        any_level=bool(_guessing(entry)),
        probed=machine is not None and not (spec.peak_flops and entry.bandwidth_bytes_s),
    )
    for name, conflict in _conflicts(spec, device):
        raise entry.source.error((*key, name), conflict)
    return device, [*_assumptions(entry, device), *(f"devices.{entry.name}: {each}" for each in remarks)]


def _conflicts(spec: DeviceSpec, device: Device) -> Iterator[tuple[str, str]]:
    """Figures that cannot both be right: the key to blame, and why."""
    hottest = f"max_temperature, {device.max_temperature_c:g} °C; correct either"
    if device.idle_power_w > device.tdp_w:
        idle, tdp = format_watts(device.idle_power_w), format_watts(device.tdp_w)
        yield "idle_power", f"{idle} is above the tdp of {tdp}; correct either"
    if device.temperature_c > device.max_temperature_c:
        yield "temperature", f"{device.temperature_c:g} °C is above {hottest}"
    if device.ambient_c is not None and device.ambient_c >= device.max_temperature_c:
        yield "ambient", f"{device.ambient_c:g} °C is not below {hottest}"
    if spec.chunk and not spec.static_shapes:
        yield "chunk", "only a static-shape device has one; add static_shapes: true, or drop it"


def _stated(value: float | None, default: float) -> float:
    return default if value is None else value


def _default_backend(kind: Kind) -> BackendSpec:
    return next(spec for spec in BACKENDS.values() if kind in spec.devices)


def _runs_on(entry: DeclaredDevice, backend: BackendSpec) -> str:
    if entry.spec.runs_on:
        return backend.spelt(entry.spec.runs_on)
    if entry.kind not in backend.devices:
        raise entry.source.error(
            ("devices", entry.name, "backend"),
            f"{backend.name} has no default device for kind {entry.kind}; set runs_on, or use backend"
            f" {_default_backend(entry.kind).name}",
        )
    return backend.devices[entry.kind]


def _guessing(entry: DeclaredDevice) -> list[str]:
    """The engines that would generate code for this CPU without knowing its instruction set."""
    engines = () if entry.is_measured else entry.engines.values()
    return [spec.title for spec in engines if entry.arch in spec.architectures]


def _assumptions(entry: DeclaredDevice, device: Device) -> list[str]:
    defaults = {
        "kind": device.kind,
        "tdp": format_watts(device.tdp_w),
        "idle_power": format_watts(device.idle_power_w),
        "temperature": f"{device.temperature_c:g} °C",
        "max_temperature": f"{device.max_temperature_c:g} °C",
    }
    if device.thermal_resistance_c_w:
        defaults["ambient"] = f"{device.ambient_c:g} °C"
    if device.static_shapes:
        defaults["chunk"] = f"{device.chunk} tokens"
    notes = []
    if entry.spec.backend == "auto" and not device.engines:
        notes.append(f"backend auto is {device.backend}, by a fixed rule for kind {device.kind}")
    notes += [
        f"{each} builds for any {entry.arch} CPU, unless arch names its level" for each in _guessing(entry)
    ]
    if entry.is_this_machine:
        notes.append(f"took this machine's {', '.join(entry.missing)}")
    if assumed := [f"{key} {text}" for key, text in defaults.items() if getattr(entry.spec, key) is None]:
        notes.append(f"assumed {', '.join(assumed)}")
    unused = [key for key in ("ambient", "time_constant") if getattr(entry.spec, key) is not None]
    if unused and not device.thermal_resistance_c_w:
        notes.append(f"without thermal_resistance, {' and '.join(unused)} cannot say how hot load makes it")
    return [f"devices.{entry.name}: {'; '.join(notes)}"] if notes else []
