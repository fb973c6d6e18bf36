"""Keeps what the quantiser made, by the content of the graph, the weights and the samples."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from qplan.cache import digests
from qplan.cache.job import Job
from qplan.cache.store import Miss
from qplan.cache.tensors import Weights, bytes_of
from qplan.data.target import Workload
from qplan.data.weights import CODES, Grid, Narrow
from qplan.passes.interpret import Inputs
from qplan.passes.program import Program
from qplan.passes.quantise import Kept, quantise
from qplan.passes.text import program_text

Quantised = tuple[Program, list[Kept]]


def reusing(
    job: Job,
    weights: Weights,
    program: Program,
    workload: Workload,
    calibration: Sequence[Inputs],
    probes: Sequence[Inputs],
    seed: int,
    progress: Callable[[str], None],
    rotating: Collection[Node] = (),
) -> Quantised:
    """The arguments after the first two are those of `quantise`."""
    workload = Workload(weights=workload.weights, activations=workload.activations)  # all that it may read
    if not job.store.enabled or workload.weights not in CODES:  # halving is quicker than reading
        return quantise(program, workload, calibration, probes, seed, progress, rotating)
    samples = [
        [{name: (x.shape, digests.of_bytes(bytes_of(x))) for name, x in case.items()} for case in cases]
        for cases in (calibration, probes)
    ]
    forms = sorted(node.name for node in rotating)
    key = digests.of_values(
        job.environment, program_text(program), weights.digest(program), workload, samples, seed, forms
    )
    if entry := job.store.get("quantisation", key):
        with contextlib.suppress(Miss):
            found = _decode(program, entry.record, job.store.read(entry))
            job.reused.append("quantisation")
            return found
    found = quantise(program, workload, calibration, probes, seed, progress, rotating)
    if job.may_keep:
        job.store.put("quantisation", key, *_encode(*found))
    return found


def _encode(program: Program, kept: list[Kept]) -> tuple[dict[str, Any], dict[str, memoryview]]:
    record = {
        "narrow": {
            node.name: (x.precision, len(x.codes), x.group, x.rotated) for node, x in program.narrow.items()
        },
        "activations": {node.name: (grid.scale, grid.zero) for node, grid in program.activations.items()},
        "kept": [dataclasses.astuple(matrix) for matrix in kept],
    }
    files = {
        f"{node.name}.{part}": bytes_of(array)
        for node, narrow in program.narrow.items()
        for part, array in (("codes", narrow.codes), ("scales", narrow.scales))
        if array is not None
    }
    return record, files


def _decode(program: Program, record: Mapping[str, Any], files: Mapping[str, bytearray]) -> Quantised:
    nodes, narrow = {node.name: node for node in program.graph.nodes}, {}
    for name, (precision, rows, group, rotated) in record["narrow"].items():
        integer = precision in CODES
        codes = np.frombuffer(files[f"{name}.codes"], np.int8 if integer else np.float16).reshape(rows, -1)
        scales = np.frombuffer(files[f"{name}.scales"], np.float16).reshape(rows, -1) if integer else None
        narrow[nodes[name]] = Narrow(precision, codes, scales, group, rotated)
    activations = {nodes[name]: Grid(*grid) for name, grid in record["activations"].items()}
    kept = [Kept(*matrix) for matrix in record["kept"]]
    return dataclasses.replace(program, narrow=narrow, activations=activations), kept
