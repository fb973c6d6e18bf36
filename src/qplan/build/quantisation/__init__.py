"""The steps that only a quantised compile has: gathering samples, rounding, and measuring what was lost."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qplan.build.planning import Planned
from qplan.build.quantisation import quality
from qplan.build.verify.runner import Steps
from qplan.data.summary import KeptMatrix, Quality, Quantisation
from qplan.data.target import Target
from qplan.errors import QplanError, first_line, raise_if_exhausted
from qplan.passes.effective_precision import tries_int8_cache
from qplan.passes.inputs.samples import Samples
from qplan.passes.interpret import as_inputs
from qplan.passes.model import Model
from qplan.passes.program import Program, byte_size, is_constant
from qplan.passes.quantise import quantise
from qplan.passes.quantise.cache_trial import allowed_kl, try_int8_cache
from qplan.passes.quantise.outliers import mark_outlier_caches
from qplan.passes.vision.parts import tower_workload


@dataclass(frozen=True)
class Prepared:
    """What quantising a model needs, whichever engines it is for."""

    samples: Samples
    kl_limit: float | None


@dataclass(frozen=True)
class QuantisedModel:
    program: Program
    kept: Sequence[KeptMatrix]
    prepared: Prepared

    @property
    def storage(self) -> Quantisation:
        stored: Counter[str] = Counter()
        whole = 0
        quantised = {node: weight for part in self.program.parts for node, weight in part.quantised.items()}
        for node in (node for part in self.program.parts for node in part.graph.nodes):
            if is_constant(node) and not all(map(is_constant, node.users)):
                weight, size = quantised.get(node), int(byte_size(node))
                stored[weight.format.label if weight else "fp32"] += weight.bytes if weight else size
                whole += size
        matrices = self.program.quantised.values()
        values = sum(math.prod(matrix.shape) for matrix in matrices)
        return Quantisation(
            weight_bytes=stored.total(),
            fp32_weight_bytes=whole,
            bytes_by_precision=dict(stored.most_common()),
            kept=tuple(self.kept),
            integer_activations=len(self.program.activations),
            bits=round(8 * sum(matrix.bytes for matrix in matrices) / values, 3) if values else None,
        )


def prepare(planned: Planned, file: Path | None, judged: bool = True) -> Prepared | None:
    """Gathers the samples, and marks the KV caches that need more bits. None if nothing is to be quantised.

    The marks bear on the engines' speed, so this comes before they are timed.
    """
    task, program, workload = planned.model, planned.program, planned.target.workload
    if not (workload.format.lossy or (workload.lossy and task.generates)):
        return None
    limit = quality.kl_limit(program, planned.target) if judged else None
    samples = task.samples(program, file, planned.search.seed)
    with calibrating(task, samples):
        mark_outlier_caches(program, workload.cache_type)
        views = [d.through(name) for d in planned.target.devices.values() for name in d.engines]
        if any(tries_int8_cache(program, d, workload) for d in (*planned.target.devices.values(), *views)):
            probes = [as_inputs(program, case) for case in samples.probes]
            try_int8_cache(program, probes, allowed_kl(workload.bits or workload.format.bits, limit))
    return Prepared(samples, limit)


def quantise_model(
    planned: Planned,
    prepared: Prepared,
    progress: Callable[[str], None] = lambda _: None,
    quantise: Callable[..., tuple[Program, list[KeptMatrix]]] = quantise,
) -> QuantisedModel:
    """Rounds each matrix in the form that the engine which runs it prefers."""
    program, workload, rotating = planned.program, planned.target.workload, planned.rotating()
    samples, seed = prepared.samples, planned.search.seed
    calibration, probes = (
        [as_inputs(program, case) for case in part] for part in (samples.calibration, samples.probes)
    )
    with calibrating(planned.model, samples):
        rounded, kept = quantise(program, workload, calibration, probes, seed, progress, rotating)
        if tower := program.tower:  # at 8 bits it needs no samples, and the user's are text
            tower, more = quantise(tower, tower_workload(workload), (), (), seed, progress, rotating)
            rounded, kept = replace(rounded, tower=tower), kept + more
    return QuantisedModel(rounded, kept, prepared)


@contextlib.contextmanager
def calibrating(model: Model, samples: Samples) -> Iterator[None]:
    """Turns a failure of the disk or of PyTorch into a message."""
    try:
        yield
    except OSError as error:
        raise QplanError(
            f"{model.place}: no temporary file fits beside the bundle: {error.strerror or error};"
            " free some space, or choose another folder with -o"
        ) from error
    except (RuntimeError, IndexError, MemoryError) as error:
        raise_if_exhausted(error, model.place)
        raise QplanError(
            f"{model.place}: PyTorch fails while calibrating on {samples.origin}: {first_line(error)};"
            " check the samples, or use --weights fp16, which needs no calibration"
        ) from error


def measure_quality(model: Model, quantised: QuantisedModel, pipeline: Steps, target: Target) -> Quality:
    """Raises if it is outside its limit."""
    measured = quality.measure(model, quantised.program, pipeline, quantised.prepared.samples)
    quality.enforce(measured, quantised.prepared.kl_limit, target)
    return replace(measured, kl_limit=quantised.prepared.kl_limit)
