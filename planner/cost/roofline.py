"""What each layer costs on each site over one phase of a request, as tables that add."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from qplan.data.groups import round_alike
from qplan.data.plan import LayerScore
from qplan.data.precisions import computing_rate
from qplan.data.profile import Layer, Profile, Scaled, Step
from qplan.data.target import Device, Target
from qplan.data.timed import cost_model_names
from qplan.planner.arithmetic import Array, prefix_sums
from qplan.planner.constants import Constants
from qplan.planner.cost.energy import dasi, gpu_power_w, nominal_power_w
from qplan.planner.cost.exchange import PASS_ROUNDS, traffic
from qplan.planner.cost.group import Group, expert_imbalance
from qplan.planner.cost.support import calibration_of, cost_model_of, idle_w
from qplan.planner.cost.timing import (
    Load,
    Passes,
    layer_seconds,
    load_of,
    memory_seconds,
    passes_of,
    static_passes,
    with_extra_passes,
)
from qplan.planner.cost.topology import buses, crowded

_TOKEN = Scaled(per_sequence=8)  # a decoder samples beside its head, so only the id travels back


class Draw(NamedTuple):
    """What one device puts into a site's work."""

    device: str
    nominal_j: Array  # before the CPQ penalty and Φ
    moved_bytes: Array
    stage_j: float


class Exchanges(NamedTuple):
    """A group's, over the whole model."""

    rounds: float
    sent_bytes: float  # by each member
    seconds: Array  # of the group's own


class Work(NamedTuple):
    """One site's tables. Entry i of each array is the sum over the layers before i."""

    seconds: Array
    stage_s: float  # for each stage, whatever its layers
    draws: tuple[Draw, ...]
    exchanges: Exchanges | None = None

    @property
    def whole_s(self) -> float:
        """In the whole model, as one stage."""
        return self.seconds.item(-1) + self.stage_s


@dataclass(frozen=True)
class PhaseTable:
    """One run of a phase: the whole prompt, the mean decoded token of a batch, or one forward pass."""

    passes: float  # over every link, in one run
    work: Mapping[str, Work]
    boundary_bytes: Array  # entry i enters layer i; the last one leaves the model
    flops: Array  # by layer, at the stated precisions and with no padding
    moved_bytes: Array
    saturation: Mapping[str, Array]  # by device

    def scores(self, sites: Collection[str]) -> tuple[LayerScore, ...]:
        """For every device, and the groups among these sites."""
        saturation = {name: row.tolist() for name, row in self.saturation.items()}
        shown = [name for name in self.work if name in saturation or name in sites]
        seconds = {name: np.diff(self.work[name].seconds).tolist() for name in shown}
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
    groups: Sequence[Group] = (),
    extra_passes: int = 0,
) -> PhaseTable:
    """`extra_passes`: those that a prompt takes more, because it is pipelined in smaller chunks."""
    run, work, saturation = _PhaseRun(phase, profile, target, constants, batch, extra_passes), {}, {}
    for device in (each.in_phase(phase) for each in devices):
        own = run.effort(device, profile.layers_on(device.name, phase))
        work[device.name] = Work(
            prefix_sums(own.counts @ own.busy_s), own.stage_s, (own.draw(0.0, own.stage_s),)
        )
        saturation[device.name] = own.saturation
    work |= {group.site: run.shared(group) for group in groups}

    layers = profile.layers
    counts, flops, moved = run.load(layers, run.passes, False)[:3]
    result = _TOKEN if profile.autoregressive else layers[-1].cut_bytes
    boundaries = [profile.input_bytes, *(layer.cut_bytes for layer in layers[:-1]), result]
    sizes = {size: sum(size.at(step) * count for step, count in run.passes) for size in set(boundaries)}
    boundary_bytes = np.array([sizes[size] for size in boundaries], np.float64)
    passes = float(counts.sum()) + extra_passes
    return PhaseTable(passes, work, boundary_bytes, counts @ flops, counts @ moved, saturation)


class _Effort(NamedTuple):
    """One device's part in some layers. The tables are by pass and then by layer."""

    device: Device
    counts: Array  # of each pass
    busy_s: Array
    busy_j: Array
    memory_s: Array  # for which its memory is busy
    moved_bytes: Array  # with the bandwidth that its kernels leave unused
    stage_s: float
    floor_w: float
    saturation: Array  # by layer

    def draw(self, waiting_j: Array | float, stage_s: float) -> Draw:
        joules, moved = self.counts @ (self.busy_j + waiting_j), self.counts @ self.moved_bytes
        return Draw(self.device.name, prefix_sums(joules), prefix_sums(moved), stage_s * self.floor_w)


class _PhaseRun:
    def __init__(
        self, phase: str, profile: Profile, target: Target, constants: Constants, batch: float, extra: int
    ) -> None:
        self._phase, self._profile, self._target, self._constants = phase, profile, target, constants
        self._batch, self._extra = batch, extra
        self.passes = passes_of(phase, target.workload, batch, profile.encoding)
        self._convolves = "convolution" in cost_model_names(profile).values()
        self._loads: dict[tuple[int, Passes, bool], Load] = {}

    def load(self, layers: Sequence[Layer], passes: Passes, static: bool) -> Load:
        if (key := (id(layers), passes, static)) not in self._loads:
            self._loads[key] = load_of(layers, passes, static)
        return self._loads[key]

    def effort(self, device: Device, layers: Sequence[Layer]) -> _Effort:
        """`layers` are the model's, or a member's part of each."""
        phase, profile, constants, workload = (
            self._phase,
            self._profile,
            self._constants,
            self._target.workload,
        )
        if device.static_shapes and profile.autoregressive:
            passes = static_passes(phase, workload, self._batch, device.chunk, profile.encoding)
            load = self.load(layers, passes, True)
        else:
            load = self.load(layers, self.passes, False)
        if self._extra:
            load = with_extra_passes(load, self._extra)
        counts, flops, moved = load[:3]
        fitted = cost_model_of(device, profile, phase, workload)  # its rates are shares of the stated peak
        peak = device.peak_flops[workload.format.rate] if fitted else computing_rate(device, workload)
        assumed = constants.rates_of(device, workload, profile.autoregressive, self._convolves)
        rates, slowdown = (fitted.rates, fitted.slowdown) if fitted else (assumed, 1.0)
        if not fitted and (tried := self._target.trials.get((device.name, device.backend))):
            # The trial gives one request's time in the whole model. The formula shares it among layers.
            alone = passes_of(phase, workload, 1, profile.encoding)
            one = self.load(profile.layers_on(device.name, phase), alone, False)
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
        return _Effort(
            device,
            counts,
            busy_s,
            busy_s * power_w,
            slowdown * memory_seconds(load, rates, device.bandwidth_bytes_s),
            moved / rates.bandwidth_efficiency,
            float(counts.sum()) * rates.stage_s * slowdown,
            floor_w,
            dasi(counts @ flops, counts @ moved, ridge),
        )

    def shared(self, group: Group) -> Work:
        """A layer lasts until its slowest member has ended and all have exchanged. The others wait."""
        efforts = {
            name: self.effort(self._target.devices[name], layers) for name, layers in group.layers.items()
        }
        leader = group.members[0].device
        counts, layers = efforts[leader].counts, self._profile.layers_on(leader)
        passes = (*self.passes, (Step(0, 0, 0), self._extra)) if self._extra else self.passes
        alike = round_alike([own.device for own in efforts.values()])
        rounds, sent_bytes = traffic(layers, passes, len(efforts), alike)
        exchange_s = rounds * group.link.latency_s + sent_bytes / group.link.bytes_s
        slowest_s = reduce(np.maximum, (own.busy_s for own in efforts.values()))
        slowest_s = slowest_s * expert_imbalance(layers, passes, len(efforts))
        seconds = reduce(np.maximum, self._contended_s(efforts), slowest_s) + exchange_s
        pass_rounds = PASS_ROUNDS * float(counts.sum())
        stage_s = max(own.stage_s for own in efforts.values()) + pass_rounds * group.link.latency_s

        def draw(own: _Effort) -> Draw:
            """A member that waits spins at first, and then sleeps."""
            waiting_s = seconds - own.busy_s
            spinning_s = np.minimum(
                waiting_s, rounds * self._constants.spin_s + sent_bytes / group.link.bytes_s
            )
            asleep_j = (waiting_s - spinning_s) * idle_w(own.device, self._target)
            return own.draw(spinning_s * own.floor_w + asleep_j, stage_s)

        exchanges = Exchanges(
            float((counts @ rounds).sum()) + pass_rounds,
            float((counts @ sent_bytes).sum()),
            prefix_sums(counts @ exchange_s),
        )
        return Work(prefix_sums(counts @ seconds), stage_s, tuple(map(draw, efforts.values())), exchanges)

    def _contended_s(self, efforts: Mapping[str, _Effort]) -> Iterator[Array]:
        """For how long each layer takes the whole of the cores, memory or power that members share."""
        target = self._target
        for _, views in crowded(target, efforts):
            yield reduce(np.add, (efforts[name].busy_s for name in views))
        for bus in buses(target, efforts):
            own = [efforts[name] for name in bus.devices]
            if bus.bytes_s:
                yield reduce(np.add, (x.memory_s * x.device.bandwidth_bytes_s for x in own)) / bus.bytes_s
            if bus.power_w:
                yield reduce(np.add, (x.busy_j for x in own)) / bus.power_w
            if bus.takes_turns:
                yield reduce(np.add, (x.busy_s for x in own))
