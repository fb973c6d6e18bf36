"""The steps that only a lossy compile has: samples, quantisation, and the record of both."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch.fx import Node

from qplan.build.quantisation import quality
from qplan.build.quantisation.samples import Samples, gather
from qplan.build.verify.runner import Steps
from qplan.data.summary import KeptMatrix, Quality, Quantisation
from qplan.data.target import Target
from qplan.errors import QplanError, first_line, raise_if_exhausted
from qplan.passes.interpret import as_inputs
from qplan.passes.model import Model
from qplan.passes.program import Program, byte_size, is_constant
from qplan.passes.quantise import quantise
from qplan.passes.quantise.matrices import find_matrices, rotatable
from qplan.passes.quantise.outliers import mark_outlier_caches
from qplan.passes.quantise.smoothing import smooth_outliers


@dataclass(frozen=True)
class QuantisedModel:
    program: Program
    kept: Sequence[KeptMatrix]
    samples: Samples
    kl_limit: float | None

    @property
    def storage(self) -> Quantisation:
        stored: Counter[str] = Counter()
        whole = 0
        for node in self.program.graph.nodes:
            if is_constant(node) and not all(map(is_constant, node.users)):
                weight, size = self.program.quantised.get(node), int(byte_size(node))
                stored[weight.precision if weight else "fp32"] += weight.bytes if weight else size
                whole += size
        return Quantisation(
            weight_bytes=stored.total(),
            fp32_weight_bytes=whole,
            bytes_by_precision=dict(stored.most_common()),
            kept=tuple(self.kept),
            integer_activations=len(self.program.activations),
        )


def quantise_model(
    model: Model,
    program: Program,
    target: Target,
    file: Path | None,
    seed: int,
    progress: Callable[[str], None],
    quantise: Callable[..., tuple[Program, list[KeptMatrix]]] = quantise,
    rotating: Collection[Node] = (),
) -> QuantisedModel | None:
    """None if nothing lossy is asked for."""
    if not target.workload.lossy or (target.workload.weights == "fp32" and not program.decoder):
        return None
    limit = quality.kl_limit(program, target)
    samples = gather(model, program, file, seed)
    calibration, probes = (
        [as_inputs(program, case) for case in part] for part in (samples.calibration, samples.probes)
    )
    try:
        mark_outlier_caches(program, target.workload.cache or "fp16")
        smooth_outliers(program, rotatable(find_matrices(program), rotating, target.workload), calibration)
        found = quantise(program, target.workload, calibration, probes, seed, progress, rotating)
        return QuantisedModel(*found, samples, limit)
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
    measured = quality.measure(model, quantised.program, pipeline, quantised.samples)
    quality.enforce(measured, quantised.kl_limit, target)
    return Quality(**{**vars(measured), "kl_limit": quantised.kl_limit})
