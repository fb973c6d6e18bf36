"""The hardware and the job, with every default filled in and every quantity in SI units or °C."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from qplan.data.backend import BackendSpec, Capabilities, Kind
from qplan.data.formats import FORMATS, FormatName, Precision, WeightFormat
from qplan.data.machine import Machine, family
from qplan.data.rates import Calibration, MeasuredLink, Stale
from qplan.errors import QplanError

Backend = str  # the name of one

PREFILL_CHUNK = 512  # the runner feeds a long prompt in pieces of this many tokens, which bounds scratch
STATIC_CHUNK = (
    64  # a static-shape device takes a prompt in pieces of this many tokens, unless it says otherwise
)
STATIC_CONTEXT = 1024  # its context where none is stated: every pass there pays for the whole of it


@dataclass(frozen=True)
class Device:
    name: str
    backend_spec: BackendSpec
    kind: Kind
    peak_flops: Mapping[Precision, float]
    bandwidth_bytes_s: float
    memory_bytes: int
    tdp_w: float
    idle_power_w: float
    temperature_c: float
    max_temperature_c: float
    runs_on: str  # the engine's own name for it
    threads: int | None = None  # None: every core of the machine that runs it
    pool: str | None = None
    host: str | None = None
    arch: str | None = None  # None: this machine's
    static_shapes: bool = False
    chunk: int = STATIC_CHUNK  # tokens in a static prefill graph
    lacks: frozenset[str] = frozenset()  # operators, as `Layer.kinds` names them
    plan_only: str | None = None  # why no bundle can run on it
    preset: str | None = None
    ambient_c: float | None = None
    thermal_resistance_c_w: float | None = None
    time_constant_s: float | None = None
    sensor: str | None = None
    place: str = ""  # "edge.yaml:14: devices.npu", to begin a message with
    engines: Mapping[Backend, BackendSpec] = field(default_factory=dict)  # that an `auto` CPU chooses from
    timed: bool = False  # this machine can time those engines
    any_level: bool = False  # its instruction set is unknown, so its code must run on any CPU of its arch
    probed: bool = False  # it took a rate from the probe
    prefill: "Device | None" = None  # this device through another engine, which then takes the prompts
    handover_s: float = 0.0  # to pass a prompt's cache from that engine to this one
    processor: str | None = None  # the name of its machine's CPU, where the target says or implies it
    digest: str = ""  # of what the target states of its hardware
    calibrations: tuple[Calibration, ...] = ()
    condition: Mapping[str, float] = field(default_factory=dict)  # the load, clock and so on to plan for
    reserved_bytes: int = 0  # of its memory, for the operating system

    @property
    def backend(self) -> Backend:
        return self.backend_spec.name

    @property
    def capabilities(self) -> Capabilities:
        return self.backend_spec.capabilities(self.runs_on)

    @property
    def on_cpu(self) -> bool:
        """Whether its engine runs on a CPU, whatever kind of device that stands for."""
        return self.runs_on == self.backend_spec.cpu

    @property
    def family(self) -> str:
        """Its architecture without the level, as `uname -m` prints it."""
        return family(self.arch)

    @property
    def usable_bytes(self) -> int:
        return max(1, self.memory_bytes - self.reserved_bytes)

    def calibration(self, weights: FormatName, activations: str = "fp32") -> Calibration | None:
        key = self.backend, weights, activations
        return next((c for c in self.calibrations if (c.backend, c.weights, c.activations) == key), None)

    def through(self, backend: Backend | BackendSpec) -> Self:
        """This CPU through another back end: any spec, or the name of one of its `engines`."""
        spec = self.engines[backend] if isinstance(backend, str) else backend
        return replace(self, backend_spec=spec, runs_on=spec.devices["cpu"])

    def in_phase(self, phase: str) -> "Device":
        return self.prefill if self.prefill and phase == "prefill" else self


@dataclass(frozen=True)
class Pool:
    memory_bytes: int | None = None
    bandwidth_bytes_s: float | None = None
    power_w: float | None = None
    place: str = ""
    idle_power_w: float = 0.0  # of members that are one piece of silicon: drawn while none of them works
    cores: int | None = None  # that its CPU members share, as views of one processor
    reserved_bytes: int = 0  # of its memory, for the operating system

    @property
    def usable_bytes(self) -> int | None:
        return self.memory_bytes and max(1, self.memory_bytes - self.reserved_bytes)


@dataclass(frozen=True)
class Link:
    between: tuple[str, str]  # names of devices, pools or hosts
    bandwidth_bytes_s: float
    latency_s: float


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 128
    new_tokens: int = 64
    max_context: int | None = None  # None until the model's own limit is known
    concurrency: int = 1
    weights: FormatName = "fp32"
    cache: Precision | None = None  # as the user states it; see `cache_type`
    activations: Literal["fp32", "int8"] = "fp32"
    inputs: tuple[str, ...] = ()  # as `--input` takes them
    states_weights: bool = False  # the user named their format, so fp32 widens a 16-bit checkpoint too
    bits: float | None = None  # the mean for a weight, scales included. `weights` then only sets the rates
    file_weights: FormatName | None = None  # the default for `weights`, where the model's file is quantised
    file_spare_bits: float = 0.0  # that each of its values which is rounded again may then gain
    image_tokens: int | None = None  # the most that one image takes; a larger one is scaled down

    def with_weights(self, weights: FormatName) -> Self:
        """In that format, in place of any mean number of bits."""
        return replace(self, weights=weights, bits=None, states_weights=True)

    def with_bits(self, bits: float) -> Self:
        """With the format whose rates and calibrations are nearest."""
        return replace(self, weights="int4" if bits < 6 else "int8", bits=float(bits), states_weights=True)

    @property
    def format(self) -> WeightFormat:
        return FORMATS[self.weights]

    @property
    def follows_file(self) -> bool:
        """Whether each matrix's format follows from its file's. `weights` then only sets the rates."""
        return self.weights == self.file_weights and not self.states_weights

    @property
    def cache_type(self) -> Precision:
        """The stated one, or that of the weights' format, which an engine may widen."""
        return self.cache or self.format.cache

    @property
    def integer_activations(self) -> bool:
        return FORMATS[self.activations].integer

    @property
    def lossy(self) -> bool:
        return self.format.lossy or FORMATS[self.cache_type].lossy


@dataclass(frozen=True)
class Limits:
    latency_s: float | None = None
    first_token_s: float | None = None
    per_token_s: float | None = None
    energy_j: float | None = None
    power_w: float | None = None
    kl: float | None = None


@dataclass(frozen=True)
class Objective:
    """Weights of the Chebyshev distance."""

    energy: float = 0.5
    latency: float = 0.3
    utilization: float = 0.2
    name: str | None = "balanced"  # None: the user gave the weights


OBJECTIVES = {
    "balanced": Objective(),
    "latency": Objective(0.0, 1.0, 0.0, "latency"),
    "energy": Objective(1.0, 0.0, 0.0, "energy"),
    # Here the time between two finished requests stands in for the latency.
    "throughput": Objective(0.0, 1.0, 0.0, "throughput"),
}


@dataclass(frozen=True)
class Target:
    devices: Mapping[str, Device]
    pools: Mapping[str, Pool] = field(default_factory=dict)
    hosts: Mapping[str, str] = field(default_factory=dict)  # address by name
    links: tuple[Link, ...] = ()
    workload: Workload = Workload()
    limits: Limits = Limits()
    objective: Objective = Objective()
    survive_failures: int = 0
    source: str = "this machine"
    places: Mapping[str, str] = field(default_factory=dict)  # "edge.yaml:9" by key, as in "limits.latency"
    notes: tuple[str, ...] = ()  # what was assumed for figures that the file leaves out
    machine: Machine | None = None  # the probe's figures, if a device took some
    sha256: str | None = None  # of the file
    measured_links: tuple[MeasuredLink, ...] = ()  # between hosts; they count ahead of `links`
    stale: tuple[Stale, ...] = ()  # no plan that would have rested on one passes `limits`
    # By device and engine, the seconds that one model's trial gave for a run of each phase.
    trials: Mapping[tuple[str, Backend], Mapping[str, float]] = field(default_factory=dict)

    @property
    def overlapped(self) -> bool:
        """Whether stages work on successive requests at the same time."""
        return self.workload.concurrency > 1 or self.objective.name == "throughput"

    def place(self, key: str) -> str:
        """Where `key` stands in the file, to begin a message with."""
        return f"{self.places.get(key, self.source)}: {key}"

    def less(self, taken: Mapping[str, int], by: str) -> Self:
        """Without the bytes that something else takes on each device."""
        devices, pools, remark = dict(self.devices), dict(self.pools), f" (less {by})"
        for name, size in taken.items():
            device = devices[name]
            devices[name] = replace(
                device, memory_bytes=max(1, device.memory_bytes - size), place=device.place + remark
            )
            if device.pool and (capacity := (pool := pools[device.pool]).memory_bytes):
                pools[device.pool] = replace(
                    pool, memory_bytes=max(1, capacity - size), place=pool.place + remark
                )
        return replace(self, devices=devices, pools=pools)

    def with_context(self, max_context: int) -> Self:
        """This target with `max_context` set. Default lengths shrink to fit it; stated ones must fit."""
        prompt, new, notes = self.workload.prompt_tokens, self.workload.new_tokens, self.notes
        if prompt + new > max_context:
            prompt_stated = "workload.prompt_tokens" in self.places or prompt != Workload.prompt_tokens
            new_stated = "workload.new_tokens" in self.places or new != Workload.new_tokens
            if not prompt_stated:
                prompt = max(1, max_context - new if new_stated else max_context * prompt // (prompt + new))
            if not new_stated:
                new = max(1, max_context - prompt)
            if prompt + new > max_context:
                raise QplanError(
                    f"{self.place('workload')}: {prompt} prompt tokens and {new} new ones exceed the context "
                    f"of {max_context}; shorten them, or raise max_context to {prompt + new}"
                )
            notes += (f"workload: assumed {prompt} prompt tokens and {new} new ones, to fit the context",)
        workload = replace(self.workload, prompt_tokens=prompt, new_tokens=new, max_context=max_context)
        return replace(self, workload=workload, notes=notes)
