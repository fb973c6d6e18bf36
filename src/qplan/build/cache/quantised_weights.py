"""Keeps what the quantiser made, by the content of the graph, the weights and the samples.

The entry is also written along the way, so that a quantisation that was interrupted resumes.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from qplan.build.cache import digests
from qplan.build.cache.job import CompileJob
from qplan.build.cache.store import CacheMiss, Generated, StoreEntry
from qplan.build.cache.tensors import Weights, bytes_of
from qplan.data.formats import FORMATS
from qplan.data.summary import KeptMatrix
from qplan.data.target import Workload
from qplan.data.weights import QuantisedWeight, QuantParams, compact, from_compact
from qplan.passes.interpret import Inputs
from qplan.passes.program import Program
from qplan.passes.quantise import Workspace, quantise
from qplan.passes.quantise.rounding import quantise_matrix
from qplan.passes.text import program_text

_CHECKPOINT_EVERY_S = 15.0
Quantised = tuple[Program, list[KeptMatrix]]


def reusing(
    job: CompileJob,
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
    given = program, workload, calibration, probes, seed, progress, rotating
    if not job.store.enabled or not workload.format.integer:  # halving is quicker than reading
        return quantise(*given, Workspace(job.scratch))
    samples = [
        [{name: (x.shape, digests.of_bytes(bytes_of(x))) for name, x in case.items()} for case in cases]
        for cases in (calibration, probes)
    ]
    progress("reading the weights")
    forms = sorted(node.name for node in rotating)
    key = digests.of_values(
        job.environment, program_text(program), weights.digest(program), workload, samples, seed, forms
    )
    workspace = _Checkpointed(job, key)
    if entry := job.store.get("quantisation", key):
        with contextlib.suppress(CacheMiss):
            workspace.restore(program, entry)
            if result := entry.record["result"]:
                job.reused.append("quantisation")
                return _decode(program, workspace.rounded, result)
            job.reused.append(f"{len(workspace.rounded)} matrices of an interrupted quantisation")
    quantised, kept = quantise(*given, workspace)
    activations = {node.name: (params.scale, params.zero) for node, params in quantised.activations.items()}
    workspace.save(
        quantised.quantised, {"activations": activations, "kept": [*map(dataclasses.astuple, kept)]}
    )
    return quantised, kept


class _Checkpointed(Workspace):
    def __init__(self, job: CompileJob, key: str) -> None:
        super().__init__(job.scratch)
        self._job, self._key, self._saved_at = job, key, time.monotonic()
        self._files = functools.cache(_files)

    def add(self, found: Mapping[Node, QuantisedWeight]) -> None:
        super().add(found)
        if time.monotonic() - self._saved_at >= _CHECKPOINT_EVERY_S:
            self.save(self.rounded, None)

    def save(self, matrices: Mapping[Node, QuantisedWeight], result: Mapping[str, Any] | None) -> None:
        """Caches the matrices so far, and at the end the rest of the quantiser's `result`."""
        if self._job.may_keep:
            forms = {node.name: (x.precision, x.shape, x.group, x.rotated) for node, x in matrices.items()}
            files = {
                f"{node.name}.{part}": content
                for node, form in matrices.items()
                for part, content in self._files(form).items()
            }
            self._job.store.put("quantisation", self._key, {"matrices": forms, "result": result}, files)
        self._saved_at = time.monotonic()

    def restore(self, program: Program, entry: StoreEntry) -> None:
        """Takes all of the entry's matrices, one at a time, or else raises `CacheMiss` and takes none."""
        nodes, found = {node.name: node for node in program.graph.nodes}, {}
        for name, (precision, shape, group, rotated) in entry.record["matrices"].items():
            if not FORMATS[precision].integer:
                found[nodes[name]] = quantise_matrix(program.lazily(nodes[name]).flatten(1), precision)
                continue
            own = {part: entry.files[f"{name}.{part}"] for part in ("quants", "scales")}
            files = self._job.store.read(StoreEntry(None, own))
            quants = from_compact(self.spill.put(np.frombuffer(files["quants"], np.uint8)), shape, precision)
            scales = np.frombuffer(files["scales"], np.float16).reshape(shape[0], -1)
            found[nodes[name]] = QuantisedWeight(precision, quants, scales, group, rotated)
        self.rounded = found


def _files(form: QuantisedWeight) -> dict[str, Generated]:
    if (scales := form.scales) is None:
        return {}

    def generated(make: Callable[[], memoryview]) -> Generated:
        return Generated(digests.of_bytes(content := make()), content.nbytes, make)

    return {
        "quants": generated(lambda: bytes_of(compact(form.quants, form.precision))),
        "scales": generated(lambda: bytes_of(scales)),
    }


def _decode(
    program: Program, matrices: Mapping[Node, QuantisedWeight], result: Mapping[str, Any]
) -> Quantised:
    nodes = {node.name: node for node in program.graph.nodes}
    activations = {nodes[name]: QuantParams(*params) for name, params in result["activations"].items()}
    kept = [KeptMatrix(*matrix) for matrix in result["kept"]]
    return dataclasses.replace(program, quantised=matrices, activations=activations), kept
