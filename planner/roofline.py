"""What each layer costs on each device over one phase of a request, as tables that add."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from qplan.data.plan import LayerScore
from qplan.data.profile import Layer, Profile, Scaled, Step
from qplan.data.target import PREFILL_CHUNK, Device, Precision, Workload
from qplan.planner.constants import ENGINES
from qplan.planner.energy import Array, dasi, nominal_power_w

_SAMPLES = 8  # cost is linear in the context but for a few bends, at windows and at the ridge
_TOKEN = Scaled(per_sequence=8)  # a decoder samples beside its head, so only the id travels back

Passes = Sequence[tuple[Step, float]]  # each with the number of times that it counts


@dataclass(frozen=True)
class PhaseTable:
    """One run of a phase: the whole prompt, the mean decoded token, or one forward pass."""

    name: str
    runs: int  # in one request
    passes: float  # through every stage, in one run
    seconds: Mapping[str, list[float]]  # by device; entry i is the sum over the layers before i
    nominal_j: Mapping[str, list[float]]  # likewise, before the CPQ penalty and Φ
    boundary_bytes: list[float]  # entry i enters layer i; the last one leaves the model
    scores: tuple[LayerScore, ...]


def phase_tables(profile: Profile, devices: Sequence[Device], workload: Workload) -> list[PhaseTable]:
    def table(name: str, runs: int, passes: Passes) -> PhaseTable:
        return _table(name, runs, passes, profile, [d.in_phase(name) for d in devices], workload.weights)

    if not profile.decoder:
        return [table("forward", 1, [(Step(), 1.0)])]
    prompt, decoded = workload.prompt_tokens, workload.new_tokens - 1  # prefill gives the first token
    chunks, rest = divmod(prompt, PREFILL_CHUNK)
    prefill = [(Step(PREFILL_CHUNK, round(i * PREFILL_CHUNK)), count) for i, count in _sample(chunks)]
    prefill += [(Step(rest, prompt - rest), 1.0)] if rest else []
    steps = max(1, decoded)
    decode = [(Step(1, prompt + round(i)), count / steps) for i, count in _sample(steps)]
    return [table("prefill", 1, prefill), table("decode", decoded, decode)]


def _sample(count: int) -> list[tuple[float, float]]:
    """`range(count)` in a few even groups: the middle and size of each."""
    edges = sorted({count * i // _SAMPLES for i in range(_SAMPLES + 1)})
    return [((low + high - 1) / 2, high - low) for low, high in pairwise(edges)]


def _table(
    name: str, runs: int, passes: Passes, profile: Profile, devices: Sequence[Device], precision: Precision
) -> PhaseTable:
    layers = profile.layers
    counts = np.array([count for _, count in passes])
    flops, stated = _costs(layers, passes)
    operators = np.array([layer.operators for layer in layers])
    total_flops, total_moved = counts @ flops, counts @ stated

    seconds, nominal_j, saturation = {}, {}, {}
    for device in devices:
        engine, peak, bandwidth = (
            ENGINES[device.backend],
            device.peak_flops[precision],
            device.bandwidth_bytes_s,
        )
        own = profile.layers_on(device.name, name)
        moved = stated if own is layers else _costs(own, passes)[1]
        compute_s = flops / (peak * engine.compute_efficiency)
        memory_s = moved / (bandwidth * engine.bandwidth_efficiency)
        busy_s = np.maximum(compute_s, memory_s) + operators * engine.operator_s
        power_w = nominal_power_w(device.tdp_w, dasi(flops, moved, peak / bandwidth))
        seconds[device.name] = _prefix_sums(counts @ busy_s)
        nominal_j[device.name] = _prefix_sums(counts @ (busy_s * power_w))
        saturation[device.name] = dasi(total_flops, counts @ moved, peak / bandwidth).tolist()

    result = _TOKEN if profile.decoder else layers[-1].cut_bytes
    boundaries = [profile.input_bytes, *(layer.cut_bytes for layer in layers[:-1]), result]
    boundary_bytes = [sum(size.at(step) * count for step, count in passes) for size in boundaries]
    scores = tuple(
        LayerScore(float(total_flops[i]), float(total_moved[i]), {d: row[i] for d, row in saturation.items()})
        for i in range(len(layers))
    )
    return PhaseTable(name, runs, float(counts.sum()), seconds, nominal_j, boundary_bytes, scores)


def _costs(layers: Sequence[Layer], passes: Passes) -> tuple[Array, Array]:
    """FLOPs and bytes, by pass and then by layer."""
    costs = [[layer.cost(step) for layer in layers] for step, _ in passes]
    return (
        np.array([[cost.flops for cost in row] for row in costs], np.float64),
        np.array([[cost.bytes for cost in row] for row in costs], np.float64),
    )


def _prefix_sums(values: Array) -> list[float]:
    return [0.0, *np.cumsum(values).tolist()]  # a list: the search reads single entries, where numpy is slow
