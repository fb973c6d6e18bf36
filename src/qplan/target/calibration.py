"""A target's `calibration`: which of its entries still hold, and their figures as the planner takes them."""

import functools
import hashlib
import importlib.metadata
from dataclasses import replace

from qplan import __version__
from qplan.backends import BACKENDS
from qplan.data.formats import FORMATS
from qplan.data.rates import Calibration, CostModel, MeasuredLink, Power, Rates, Stale
from qplan.data.target import Backend, Device
from qplan.data.timed import FAMILY_OF
from qplan.target.conditions import in_condition
from qplan.target.devices import DeclaredDevice
from qplan.target.schema import CalibratedSpec, CalibrationSpec, HeadSpec, TargetSpec

_SHARES = ("attention_cost", "cache_cost", "activation_cost", "unhidden")
_HARDWARE = ("preset", "kind", "host", "threads", "arch", "static_shapes", "chunk")


@functools.cache
def engine_of(backend: Backend) -> str:
    """The release that a bundle would ask for. qplan's counts too, since it makes the graphs and kernels."""
    found = (
        each for name in BACKENDS[backend].packages for each in importlib.metadata.distributions(name=name)
    )
    return f"{backend} {next((each.version for each in found), 'unknown')}, qplan {__version__}"


def calibrated(
    device: Device, entry: DeclaredDevice, spec: CalibrationSpec | None
) -> tuple[Device, list[Stale]]:
    """The device with the entries that hold for it, and those that do not."""
    digest = _digest(device, entry)
    kept, stale = [], []
    for index, each in enumerate(spec.entries if spec else ()):
        if each.device != device.name:
            continue
        if reason := _stale(each, digest, entry, device):
            stale.append(_unused(index, each, device.name, reason, "run `qplan calibrate` again"))
        else:
            kept.append(calibration_in(each, device))
    device = replace(device, digest=digest, calibrations=tuple(kept))
    idle_w = [each.power.idle_w for each in kept if each.power]
    if idle_w and entry.spec.idle_power is None and not device.pool:  # a pool's members share one meter
        device = replace(device, idle_power_w=min(idle_w))
    return in_condition(device, entry.spec.condition.model_dump(exclude_none=True)), stale


def orphans(spec: TargetSpec) -> list[Stale]:
    """The entries whose device has been renamed or removed."""
    return [
        _unused(index, each, None, f"no device is named {each.device}", "correct its `device`")
        for index, each in enumerate(spec.calibration.entries if spec.calibration else ())
        if each.device not in spec.devices
    ]


def _unused(index: int, spec: CalibratedSpec, device: str | None, reason: str, cure: str) -> Stale:
    models = tuple(name for name in FAMILY_OF if getattr(spec, name))
    return Stale(
        f"calibration.entries[{index}]", reason, cure, device, (spec.weights, spec.activations), models
    )


def calibration_in(spec: CalibratedSpec, device: Device) -> Calibration:
    figures = device.peak_flops[FORMATS[spec.weights].rate], device.bandwidth_bytes_s
    models = {name: _cost_model(model, *figures) for name in FAMILY_OF if (model := getattr(spec, name))}
    watts, baseline = spec.power, spec.condition.model_dump(exclude_none=True)
    power = Power(watts.idle, watts.floor, watts.full, spec.meter) if watts and spec.meter else None
    return Calibration(
        spec.backend,
        spec.weights,
        spec.processor,
        models,
        spec.activations,
        spec.cpus,
        baseline,
        power,
        spec.like,
    )


def measured_links(spec: TargetSpec) -> tuple[tuple[MeasuredLink, ...], list[Stale]]:
    """Those whose hosts still have the addresses that were timed, and the others."""
    kept, stale = [], []
    for index, link in enumerate(spec.calibration.links if spec.calibration else ()):
        if [
            spec.hosts[name].address if name in spec.hosts else None for name in link.hosts
        ] == link.addresses:
            exchange = (link.exchange.bandwidth, link.exchange.latency) if link.exchange else (None, None)
            kept.append(MeasuredLink((*link.hosts, None)[:2], link.bandwidth, link.latency, *exchange))
        else:
            why = "its hosts have other addresses now", "time the link again with `qplan calibrate --links`"
            stale.append(Stale(f"calibration.links[{index}]", *why, hosts=tuple(link.hosts)))
    return tuple(kept), stale


def entry_text(calibration: Calibration, device: Device) -> dict[str, object]:
    """The inverse of `calibration_in`."""
    figures = device.peak_flops[FORMATS[calibration.weights].rate], device.bandwidth_bytes_s
    power = calibration.power
    watts = {"idle": power.idle_w, "floor": power.floor_w, "full": power.full_w} if power else {}
    text = {
        "device": device.name,
        "backend": calibration.backend,
        "weights": calibration.weights,
        "activations": calibration.activations != "fp32" and calibration.activations,
        "engine": engine_of(calibration.backend),
        "hardware": device.digest,
        "processor": calibration.processor,
        "cpus": calibration.cpus,
        "like": calibration.like,
        "condition": {key: round(value, 2) for key, value in calibration.baseline.items()},
        **{name: _cost_model_text(model, *figures) for name, model in calibration.models.items()},
        "meter": power and power.meter,
        "power": {key: f"{value:.4g} W" for key, value in watts.items()},
    }
    return {key: part for key, part in text.items() if part}


def _cost_model_text(model: CostModel, peak_flops: float, bandwidth_bytes_s: float) -> dict[str, object]:
    """As rates, and not as shares of the data sheet's: a new probe of this machine must not move them."""
    rates = model.rates
    return {
        "flops": f"{peak_flops * rates.compute_efficiency / 1e9:.4g} GFLOP/s",
        "bandwidth": f"{rates.bytes_s(bandwidth_bytes_s) / 1e9:.4g} GB/s",
        "operator": f"{rates.operator_s * 1e6:.3g} us",
        "stage": f"{rates.stage_s * 1e6:.3g} us",
        **{name: round(getattr(rates, name), 3) for name in _SHARES},
        "margin": round(model.margin, 3),
        **({"gate": {name: round(value, 3) for name, value in model.gate.items()}} if model.gate else {}),
    }


def _cost_model(spec: HeadSpec, peak_flops: float, bandwidth_bytes_s: float) -> CostModel:
    efficiencies = spec.flops / peak_flops, spec.bandwidth / bandwidth_bytes_s
    shares = {name: getattr(spec, name) for name in _SHARES}
    rates = Rates(*efficiencies, spec.operator, spec.stage, **shares)
    return CostModel(rates, spec.margin, spec.gate.model_dump(exclude_none=True))


def _digest(device: Device, entry: DeclaredDevice) -> str:
    """Of stated figures only: those of a probe vary from one to the next."""
    rates = [*sorted((entry.spec.peak_flops or {}).items()), ("bandwidth", entry.bandwidth_bytes_s or 0)]
    parts = [getattr(device, key) for key in _HARDWARE] + [f"{key} {rate:.6g}" for key, rate in rates]
    parts += [entry.spec.processor, not device.on_cpu and device.runs_on]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def may_be(device: Device, processor: str) -> bool:
    """Whether a timing on `processor`, which ends in its number of CPUs, can be of this device."""
    return device.processor in (None, processor.rpartition(", ")[0])


def _stale(each: CalibratedSpec, digest: str, entry: DeclaredDevice, device: Device) -> str | None:
    if each.hardware != digest or FORMATS[each.weights].rate not in device.peak_flops:
        return f"the target now states other hardware for {device.name}"
    if each.engine != (now := engine_of(each.backend)):
        return f"it is of {each.engine}, and this is {now}"
    if entry.is_this_machine or entry.is_measured:
        from qplan.runtime.calibration import processor

        if each.processor != (here := processor()):
            return f"it was measured on {each.processor}, and this machine is {here}"
    if not may_be(device, each.processor):
        return f"it was measured on {each.processor}, and {device.name} has {device.processor}"
    return None
