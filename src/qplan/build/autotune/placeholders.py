"""Weights for a trial: laid out as the quantiser would store them for an engine, but not rounded.

An integer matmul takes the same time whatever its values, so those are random. That reads no weight, and
only the matrix that is being emitted is in memory.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from qplan.build.autotune.sample import Piece
from qplan.data import rotation
from qplan.data.formats import STORED, StoredName
from qplan.data.target import Device, Workload
from qplan.data.weights import ROW_QUANT_RANGE, Deferred, QuantisedWeight, translated
from qplan.passes.interpret import as_inputs
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program, shape
from qplan.passes.quantise.activations import calibrate_activations
from qplan.passes.quantise.allocation import allocate
from qplan.passes.quantise.matrices import Storage, find_matrices, is_matmul, storage_of
from qplan.passes.quantised_weight import as_floats
from qplan.passes.vision.parts import tower_workload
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
    """With the matrices of these pieces as the device would get them, were all equally sensitive.

    Each stands for several of the model's, so the sample takes the same mean number of bits.
    """
    if not workload.format.lossy:
        return program
    if program.tower:
        tower = with_weights_for(device, program.tower, layers, pieces, tower_workload(workload))
        program = replace(program, tower=tower)
    scale_of = {node: p.scale for p in pieces for layer in layers[p.start : p.stop] for node in layer.nodes}
    every = find_matrices(program)
    scales = {w: scale for w, readers in every.items() if (scale := max(scale_of.get(x, 0) for x in readers))}
    ways = {w: storage_of(w, every[w], workload, device.capabilities.rotates) for w in scales}
    formats = allocate(ways, {}, scales)
    return replace(program, quantised={w: _placeholder(program, ways[w], formats[w]) for w in scales})


def _placeholder(program: Program, way: Storage, precision: StoredName) -> QuantisedWeight:
    weight, stored, rotated = way.weight, STORED[precision], way.rotated
    rows, columns = size = int(shape(weight)[0]), int(math.prod(shape(weight)[1:]))
    if not stored.integer:  # the real values: an engine may hold floats in another way if they have outliers

        def halved() -> np.ndarray:
            return np.nan_to_num(as_floats(program.lazily(weight).flatten(1), stored))

        return QuantisedWeight(stored.name, Deferred(size, halved))
    # No two matrices or scales are equal, or an engine could hold them once.
    seed = zlib.crc32(weight.name.encode())
    group = rotation.run_for(columns) if rotated else columns if way.whole_rows else stored.group
    half = min(2 ** (stored.bits - 1), ROW_QUANT_RANGE[1])
    levels = np.array(stored.levels or range(-half, half), np.int8)

    def values() -> np.ndarray:
        words = np.random.PCG64(seed).random_raw(-(-rows * columns // 8))
        return translated(words.view(np.uint8)[: rows * columns], np.resize(levels, 256)).reshape(size)

    # Of such a size that a matmul keeps the size of its input, and later layers meet ordinary numbers.
    unit = 1 / math.sqrt(columns) / levels.std()
    scales = np.random.default_rng(seed).uniform(unit / 2, unit, (rows, -(-columns // group)))
    return QuantisedWeight(stored.name, Deferred(size, values), scales.astype(np.float16), group, rotated)
