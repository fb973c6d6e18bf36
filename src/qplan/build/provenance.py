"""The manifest's `build`: what went into a bundle. It is the same with the cache and without."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Iterable

from qplan import __version__
from qplan.build.autotune import lock
from qplan.build.cache import digests
from qplan.build.cache.job import CompileJob
from qplan.build.cache.tensors import Weights
from qplan.build.emit.stage import Emitted
from qplan.data.summary import Provenance
from qplan.passes.program import Program
from qplan.passes.text import program_text

_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "onnx", "onnx-ir", "onnxscript", "jinja2")


def record(
    job: CompileJob, program: Program, weights: Weights, stages: Iterable[Emitted], measured: lock.Lock
) -> Provenance:
    inputs = {
        **{
            role: {"revision": files.revision} if files.revision else files.sha256
            for role, files in job.inputs.models.items()
        },
        "target": {"file": job.target.sha256} if job.target.sha256 else {},
        **job.inputs.files,
        "lock": {} if measured == lock.Lock() else {"used": digests.of_bytes(lock.render(measured))},
        # It stands for whatever the model's code imports or reads.
        "traced": _traced(program, weights),
        "traced tower": _traced(program.tower, weights) if program.tower else {},
    }
    return Provenance(
        inputs={role: hashes for role, hashes in inputs.items() if hashes},
        search=dataclasses.asdict(job.search),
        tools={
            "qplan": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
            **{name: version for each in stages for name, version in each.artifact.tools.items()},
        },
    )


def _traced(program: Program, weights: Weights) -> dict[str, str]:
    exact = dataclasses.replace(program, quantised={}, activations={})
    return {"graph": digests.of_bytes(program_text(exact).encode()), "weights": weights.digest(exact)}
