"""Keeps what the quantiser made, by the content of the graph, the weights and the samples.

The entry is also written along the way, so that a quantisation that was interrupted resumes.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from torch.fx import Node

from qplan.build.cache import digests
from qplan.build.cache.job import CompileJob
from qplan.build.cache.store import CacheMiss, Generated, StoreEntry
from qplan.build.cache.tensors import Weights, bytes_of
from qplan.data.formats import STORED
from qplan.data.summary import KeptMatrix
from qplan.data.target import Workload
from qplan.data.weights import QuantisedWeight, compact, from_compact
from qplan.passes.file_weights import file_format
from qplan.passes.interpret import Inputs
from qplan.passes.program import Program
from qplan.passes.quantise import Workspace, quantise
from qplan.passes.quantise.matrices import find_matrices
from qplan.passes.quantise.rounding import quantise_matrix
from qplan.passes.text import program_text

_CHECKPOINT_EVERY_S = 15.0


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
) -> tuple[Program, list[KeptMatrix]]:
    """The arguments after the first two are those of `quantise`."""
    # All that it may read.
    workload = Workload(
        weights=workload.weights,
        bits=workload.bits,
        activations=workload.activations,
        file_weights=workload.weights if workload.follows_file else None,
        file_spare_bits=workload.file_spare_bits,
    )
    given = program, workload, calibration, probes, seed, progress, rotating
    if not job.store.enabled or not workload.format.integer:  # halving is quicker than reading
        return quantise(*given, Workspace(job.scratch))
    samples = [
        [{name: (x.shape, digests.of_bytes(bytes_of(x))) for name, x in case.items()} for case in cases]
        for cases in (calibration, probes)
    ]
    progress("reading the weights")
    forms = sorted(node.name for node in rotating), [*map(file_format, find_matrices(program))]
    key = digests.of_values(
        job.environment, program_text(program), weights.digest(program), workload, samples, seed, forms
    )
    workspace = _Checkpointed(job, key)
    found = quantise(*given, workspace)
    if not workspace.finished:
        workspace.save(finished=True)
    return found


class _Checkpointed(Workspace):
    def __init__(self, job: CompileJob, key: str) -> None:
        super().__init__(job.scratch)
        self._job, self._key, self._saved_at = job, key, time.monotonic()
        self._files = functools.cache(_files)
        self._entry, self.finished = job.store.get("quantisation", key), False
        if self._entry:
            self.measured = self._entry.record["measured"]

    def resume(self, program: Program) -> None:
        if self._entry:
            with contextlib.suppress(CacheMiss):
                self.rounded = self._restored(program, self._entry)
                self.finished = self._entry.record["finished"]
                some = f"{len(self.rounded)} matrices of an interrupted quantisation"
                self._job.reused.append("quantisation" if self.finished else some)

    def add(self, found: Mapping[Node, QuantisedWeight]) -> None:
        super().add(found)
        if time.monotonic() - self._saved_at >= _CHECKPOINT_EVERY_S:
            self.save(finished=False)

    def save(self, finished: bool) -> None:
        """Caches the matrices and the measurements so far."""
        if self._job.may_keep:
            forms = {
                node.name: (x.precision, x.shape, x.group, x.rotated) for node, x in self.rounded.items()
            }
            files = {
                f"{node.name}.{part}": content
                for node, form in self.rounded.items()
                for part, content in self._files(form).items()
            }
            record = {"matrices": forms, "measured": self.measured, "finished": finished}
            self._job.store.put("quantisation", self._key, record, files)
        self._saved_at = time.monotonic()

    def _restored(self, program: Program, entry: StoreEntry) -> dict[Node, QuantisedWeight]:
        """All of the entry's matrices, read one at a time. Raises `CacheMiss` if one is lost."""
        nodes, found = {node.name: node for node in program.graph.nodes}, {}
        for name, (precision, shape, group, rotated) in entry.record["matrices"].items():
            if not STORED[precision].integer:
                found[nodes[name]] = quantise_matrix(program.lazily(nodes[name]).flatten(1), precision)
                continue
            own = {part: entry.files[f"{name}.{part}"] for part in ("quants", "scales")}
            files = self._job.store.read(StoreEntry(None, own))
            quants = from_compact(self.spill.put(np.frombuffer(files["quants"], np.uint8)), shape, precision)
            scales = np.frombuffer(files["scales"], np.float16).reshape(shape[0], -1)
            found[nodes[name]] = QuantisedWeight(precision, quants, scales, group, rotated)
        return found


def _files(form: QuantisedWeight) -> dict[str, Generated]:
    if (scales := form.scales) is None:
        return {}

    def generated(make: Callable[[], memoryview]) -> Generated:
        return Generated(digests.of_bytes(content := make()), content.nbytes, make)

    return {
        "quants": generated(lambda: bytes_of(compact(form.quants, form.precision))),
        "scales": generated(lambda: bytes_of(scales)),
    }
