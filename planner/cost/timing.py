"""The time of a layer in a pass. The planner sums this formula, and calibration fits its constants."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qplan.data.profile import Cost, Encoding, Layer, Step
from qplan.data.rates import Rates
from qplan.data.target import PREFILL_CHUNK, Device, Workload
from qplan.planner.arithmetic import Array

_SAMPLES = 8  # cost is linear in the context but for a few bends, at windows and at the ridge

Passes = tuple[tuple[Step, float], ...]  # each with the number of times that it counts


class Load(NamedTuple):
    """What passes ask of layers. All but `counts` are by pass and then by layer."""

    counts: Array
    flops: Array
    moved_bytes: Array
    attention_flops: Array  # of `flops`
    cache_bytes: Array  # of `moved_bytes`
    activation_bytes: Array  # of `moved_bytes`
    operators: Array


def layer_seconds(load: Load, rates: Rates, peak_flops: float, bandwidth_bytes_s: float) -> Array:
    bytes_s = rates.bytes_s(bandwidth_bytes_s)
    flops = load.flops + (rates.attention_cost - 1) * load.attention_flops
    compute_s = flops / (peak_flops * rates.compute_efficiency)
    memory_s = memory_seconds(load, rates, bandwidth_bytes_s)
    return (
        np.maximum(compute_s, memory_s)
        + rates.unhidden * np.minimum(compute_s, memory_s)
        + rates.activation_cost * load.activation_bytes / bytes_s
        + load.operators * rates.operator_s
    )


def memory_seconds(load: Load, rates: Rates, bandwidth_bytes_s: float) -> Array:
    return (load.moved_bytes + (rates.cache_cost - 1) * load.cache_bytes) / rates.bytes_s(bandwidth_bytes_s)


def with_extra_passes(load: Load, count: int) -> Load:
    """The same tokens in more passes. Each reads the weights again, and no arithmetic is taken to hide it."""
    weights, none = (load.moved_bytes - load.cache_bytes - load.activation_bytes)[0], 0 * load.flops[0]
    extra = Load(np.array(count), none, np.maximum(weights, 0), none, none, none, load.operators[0])
    return Load(*(np.concatenate([rows, row[None]]) for rows, row in zip(load, extra, strict=True)))


def load_of(layers: Sequence[Layer], passes: Passes, static: bool = False) -> Load:
    """Blocks repeat, so each distinct layer is costed once."""
    known: dict[object, int] = {}
    rows: list[list[tuple[float, ...]]] = []
    indices = []
    for layer in layers:
        key = layer.flops, layer.bytes, layer.caches, layer.experts, layer.operators, layer.scratch_bytes
        indices.append(known.setdefault(key, len(known)))
        if len(known) > len(rows):
            # A static graph reads every row that it holds, and a window only masks them.
            caches = tuple(replace(c, window=c.most_rows) if static else c for c in layer.caches)
            rows.append([_terms(replace(layer, caches=caches), step) for step, _ in passes])
    return Load(np.array([count for _, count in passes]), *np.array(rows, np.float64)[indices].T)


def _terms(layer: Layer, step: Step) -> tuple[float, ...]:
    whole, cached = layer.cost(step), sum((cache.at(step) for cache in layer.caches), Cost())
    activation_bytes = layer.bytes.at(replace(step, encodes=False)) - layer.bytes.fixed
    idle = layer.bytes.once and not step.encodes  # an encoder has run
    if not idle:
        activation_bytes += 2 * layer.scratch_bytes.fixed  # where no tokens scale them: written and read once
    attention_flops = cached.flops + min(layer.attention_flops, whole.flops)
    operators = 0 if idle else layer.operators
    return whole.flops, whole.bytes, attention_flops, cached.bytes, activation_bytes, operators


def passes_of(phase: str, workload: Workload, batch: float = 1, encoding: Encoding | None = None) -> Passes:
    """Of one run of a phase: the whole prompt, the mean decoded token of a batch, or one forward pass."""
    prompt = sum(encoding.prompt_passes) if encoding else workload.prompt_tokens
    if phase == "prefill" and encoding:  # the real prompt goes through the encoder alone
        counts = encoding.prompt_passes
        return tuple((Step(count, sum(counts[:i]), encodes=not i), 1.0) for i, count in enumerate(counts))
    if phase == "prefill":
        chunks, rest = divmod(prompt, PREFILL_CHUNK)
        whole = tuple((Step(PREFILL_CHUNK, round(i * PREFILL_CHUNK)), count) for i, count in _sample(chunks))
        return (*whole, (Step(rest, prompt - rest), 1.0)) if rest else whole
    if phase == "decode":
        steps = max(1, workload.new_tokens - 1)  # prefill gives the first token
        return tuple((Step(1, prompt + round(i), batch), count / steps) for i, count in _sample(steps))
    return ((Step(), 1.0),)


def passes_on(device: Device, phase: str, workload: Workload) -> Passes:
    """Of one request."""
    if device.static_shapes and phase != "forward":
        return static_passes(phase, workload, 1, device.chunk)
    return passes_of(phase, workload)


def static_passes(
    phase: str, workload: Workload, batch: float, chunk: int, encoding: Encoding | None = None
) -> Passes:
    """A static graph takes one sequence, pads it to a fixed width, and attends over the whole context."""
    context = workload.max_context or 1
    if phase == "decode":
        return ((Step(1, context - 1), batch),)
    if encoding and not encoding.is_tower:  # it has only the graph for one token
        return (Step(1, context - 1, encodes=True), 1.0), (
            Step(1, context - 1),
            sum(encoding.prompt_passes) - 1,
        )
    width = min(chunk, context)
    step, count = Step(width, context - width), math.ceil(workload.prompt_tokens / width)
    return ((replace(step, encodes=True), 1.0), (step, count - 1)) if encoding else ((step, count),)


def _sample(count: int) -> list[tuple[float, float]]:
    """`range(count)` in a few even groups: the middle and size of each."""
    edges = sorted({count * i // _SAMPLES for i in range(_SAMPLES + 1)})
    return [((low + high - 1) / 2, high - low) for low, high in pairwise(edges)]
