"""Weights for a trial: laid out as the quantiser would store them for an engine, but not rounded.

An integer matmul takes the same time whatever its values, so those are random. That reads no weight, and
only the matrix that is being emitted is in memory.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.fx import Node

from qplan.build.autotune.sample import Piece
from qplan.data import rotation
from qplan.data.formats import FORMATS, WeightFormat
from qplan.data.target import Device, Workload
from qplan.data.weights import ROW_QUANT_RANGE, Deferred, QuantisedWeight
from qplan.passes.interpret import as_inputs
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program, shape
from qplan.passes.quantise.activations import calibrate_activations
from qplan.passes.quantise.matrices import (
    allowance,
    bytes_at,
    can_rotate,
    find_matrices,
    is_matmul,
    spare_share,
    whole_rows,
)
from qplan.passes.quantised_weight import as_floats
from qplan.runtime.engines.base import Arrays


def with_activation_ranges(program: Program, case: Arrays) -> Program:
    """With its activations rounded where the quantiser will round them, in the ranges of one case."""
    matmuls = {node for readers in find_matrices(program).values() for node in readers if is_matmul(node)}
    with torch.no_grad():
        return replace(
            program, activations=calibrate_activations(program, matmuls, [as_inputs(program, case)])
        )


def with_weights_for(
    device: Device,
    program: Program,
    layers: Sequence[LayerNodes],
    pieces: Sequence[Piece],
    workload: Workload,
) -> Program:
    """With the matrices of these pieces in the workload's format, rotated if the device prefers that."""
    if not workload.format.lossy:
        return program
    scale_of = {node: p.scale for p in pieces for layer in layers[p.start : p.stop] for node in layer.nodes}
    every = find_matrices(program)
    scales = {w: scale for w, readers in every.items() if (scale := max(scale_of.get(x, 0) for x in readers))}
    rotated = {w for w in scales if device.capabilities.rotates and can_rotate(w, every[w], workload)}
    widened = _widened(scales, every, rotated, workload)
    quantised = {
        weight: _placeholder(
            program,
            weight,
            FORMATS[workload.format.wider or ""] if weight in widened else workload.format,
            whole_rows(every[weight], workload),
            weight in rotated,
        )
        for weight in scales
    }
    return replace(program, quantised=quantised)


def _widened(
    scales: Mapping[Node, float], readers: Mapping[Node, list[Node]], rotated: set[Node], workload: Workload
) -> set[Node]:
    """Matrices to hold at more bits, so that the sample spends the model's allowance for sensitive ones.

    Which those are is known only after rounding. Each here stands for its `scales` times as many.
    """
    if not (spare_share(workload) and (wider := workload.format.wider)):
        return set()
    spare, added, chosen = 0.0, {}, set()
    for weight, scale in scales.items():
        plain, wide = (
            bytes_at(weight, name, rotated=weight in rotated) for name in (workload.weights, wider)
        )
        spare += scale * (allowance(weight, readers[weight], workload, weight in rotated) - plain)
        added[weight] = scale * (wide - plain)
    for weight in sorted(added, key=added.__getitem__, reverse=True):
        if added[weight] <= spare:
            spare -= added[weight]
            chosen.add(weight)
    return chosen


def _placeholder(
    program: Program, weight: Node, stored: WeightFormat, one_scale_a_row: bool, rotated: bool
) -> QuantisedWeight:
    rows, columns = size = int(shape(weight)[0]), int(math.prod(shape(weight)[1:]))
    if not stored.integer:  # the real values: an engine may hold floats in another way if they have outliers

        def halved() -> np.ndarray:
            return np.nan_to_num(as_floats(program.lazily(weight).flatten(1), stored))

        return QuantisedWeight(stored.name, Deferred(size, halved))
    # No two matrices or scales are equal, or an engine could hold them once.
    seed = zlib.crc32(weight.name.encode())
    group = rotation.run_for(columns) if rotated else columns if one_scale_a_row else stored.group
    half = min(2 ** (stored.bits - 1), ROW_QUANT_RANGE[1])  # values lie from -half up to, not including, half

    def values() -> np.ndarray:
        words = np.random.PCG64(seed).random_raw(-(-rows * columns // 8))
        drawn = words.view(np.int8)[: rows * columns].reshape(size)
        drawn &= 2 * half - 1
        drawn -= half
        return drawn

    # Of such a size that a matmul keeps the size of its input, and later layers meet ordinary numbers.
    unit = math.sqrt(3 / columns) / half
    scales = np.random.default_rng(seed).uniform(unit / 2, unit, (rows, -(-columns // group)))
    return QuantisedWeight(stored.name, Deferred(size, values), scales.astype(np.float16), group, rotated)
