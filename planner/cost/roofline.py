"""What each layer costs on each device over one phase of a request, as tables that add."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qplan.data.plan import LayerScore
from qplan.data.precisions import computing_rate
from qplan.data.profile import Layer, Profile, Scaled
from qplan.data.target import Device, Target
from qplan.data.timed import cost_model_names
from qplan.planner.arithmetic import Array, prefix_sums
from qplan.planner.constants import Constants
from qplan.planner.cost.energy import dasi, gpu_power_w, nominal_power_w
from qplan.planner.cost.support import calibration_of, cost_model_of
from qplan.planner.cost.timing import Load, Passes, layer_seconds, load_of, passes_of, static_passes

_TOKEN = Scaled(per_sequence=8)  # a decoder samples beside its head, so only the id travels back


class Work(NamedTuple):
    """One device's tables. Entry i of each is the sum over the layers before i."""

    seconds: Array
    nominal_j: Array  # before the CPQ penalty and Φ
    moved_bytes: Array
    stage_s: float  # for each stage, whatever its layers
    stage_j: float


@dataclass(frozen=True)
class PhaseTable:
    """One run of a phase: the whole prompt, the mean decoded token of a batch, or one forward pass."""

    passes: float  # over every link, in one run
    work: Mapping[str, Work]
    boundary_bytes: Array  # entry i enters layer i; the last one leaves the model
    flops: Array  # by layer, at the stated precisions and with no padding
    moved_bytes: Array
    saturation: Mapping[str, Array]

    @property
    def scores(self) -> tuple[LayerScore, ...]:
        saturation = {name: row.tolist() for name, row in self.saturation.items()}
        seconds = {name: np.diff(work.seconds).tolist() for name, work in self.work.items()}
        return tuple(
            LayerScore(
                flops,
                moved,
                {name: row[i] for name, row in saturation.items()},
                {name: row[i] for name, row in seconds.items()},
            )
            for i, (flops, moved) in enumerate(
                zip(self.flops.tolist(), self.moved_bytes.tolist(), strict=True)
            )
        )


def phase_table(
    phase: str,
    profile: Profile,
    devices: Sequence[Device],
    target: Target,
    constants: Constants,
    batch: float = 1,
) -> PhaseTable:
    workload = target.workload
    known: dict[tuple[int, Passes, bool], Load] = {}

    def load_for(layers: Sequence[Layer], passes: Passes, static: bool) -> Load:
        if (key := (id(layers), passes, static)) not in known:
            known[key] = load_of(layers, passes, static)
        return known[key]

    layers, dynamic = profile.layers, passes_of(phase, workload, batch, profile.encoding)
    alone = passes_of(phase, workload, 1, profile.encoding)
    convolves = "convolution" in cost_model_names(profile).values()
    work, saturation = {}, {}
    for device in (each.in_phase(phase) for each in devices):
        static = device.static_shapes and profile.autoregressive
        passes = static_passes(phase, workload, batch, device.chunk, profile.encoding) if static else dynamic
        load = load_for(profile.layers_on(device.name, phase), passes, static)
        counts, flops, moved = load[:3]
        fitted = cost_model_of(device, profile, phase, workload)  # its rates are shares of the stated peak
        peak = device.peak_flops[workload.format.rate] if fitted else computing_rate(device, workload)
        assumed = constants.rates_of(device, workload, profile.autoregressive, convolves)
        rates, slowdown = (fitted.rates, fitted.slowdown) if fitted else (assumed, 1.0)
        if not fitted and (tried := target.trials.get((device.name, device.backend))):
            # The trial gives one request's time in the whole model. The formula shares it among layers.
            one = load_for(profile.layers_on(device.name, phase), alone, False)
            by_pass = layer_seconds(one, rates, peak, device.bandwidth_bytes_s).sum(axis=1) + rates.stage_s
            count = float(one.counts.sum())
            runner_s = count * constants.runner_s(tried[phase] / count, profile.autoregressive)
            slowdown = float((tried[phase] + runner_s) / (one.counts @ by_pass))
        ridge = peak / device.bandwidth_bytes_s
        busy_s = slowdown * layer_seconds(load, rates, peak, device.bandwidth_bytes_s)
        floor_w, calibration = (
            nominal_power_w(device.tdp_w, 0.0, constants),
            calibration_of(device, phase, workload),
        )
        if metered := calibration and calibration.power:
            floor_w = metered.floor_w
            power_w = floor_w + (metered.full_w - floor_w) * dasi(flops, moved, ridge)
        elif device.kind == "gpu":
            reached = np.maximum(flops / peak, moved / device.bandwidth_bytes_s) / np.maximum(busy_s, 1e-12)
            power_w = gpu_power_w(device.tdp_w, dasi(flops, moved, ridge), reached, constants)
        else:
            power_w = nominal_power_w(device.tdp_w, dasi(flops, moved, ridge), constants)
        stage_s = float(counts.sum()) * rates.stage_s * slowdown
        work[device.name] = Work(
            prefix_sums(counts @ busy_s),
            prefix_sums(counts @ (busy_s * power_w)),
            prefix_sums(counts @ moved) / rates.bandwidth_efficiency,
            stage_s,
            stage_s * floor_w,
        )
        saturation[device.name] = dasi(counts @ flops, counts @ moved, ridge)

    counts, flops, moved = load_for(layers, dynamic, False)[:3]
    result = _TOKEN if profile.autoregressive else layers[-1].cut_bytes
    boundaries = [profile.input_bytes, *(layer.cut_bytes for layer in layers[:-1]), result]
    sizes = {size: sum(size.at(step) * count for step, count in dynamic) for size in set(boundaries)}
    boundary_bytes = np.array([sizes[size] for size in boundaries], np.float64)
    return PhaseTable(float(counts.sum()), work, boundary_bytes, counts @ flops, counts @ moved, saturation)
