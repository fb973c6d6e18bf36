"""The inputs that a bundle is verified on besides made-up ones: samples, and the caller's example tensors."""

from collections.abc import Mapping

import numpy as np

from qplan.build.emit.write import interface
from qplan.build.quantisation.samples import Samples, gather
from qplan.build.verify.reference import eager
from qplan.data.request import Options
from qplan.errors import QplanError
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.runtime.engines.base import Arrays
from qplan.runtime.errors import BundleError
from qplan.runtime.inputs import feeds


def own_inputs(
    model: Model, program: Program, options: Options, samples: Samples | None, seed: int
) -> list[Arrays]:
    """`samples` are those that a quantised compile has gathered already."""
    if samples is None and options.samples:
        samples = gather(model, program, options.samples, seed)
    if program.decoder:
        return [samples.real_case] if samples and samples.real_case else []
    real = [*samples.report, *samples.calibration] if samples and samples.calibration else []
    return [*_example(model, program, options.examples), *real]


def _example(model: Model, program: Program, examples: Mapping[str, np.ndarray]) -> list[Arrays]:
    """An example may be there for its shape alone, as `torch.empty` makes one. Such values are left out."""
    if not examples or not all(np.isfinite(array).all() for array in examples.values()):
        return []
    takes = interface(program)
    given = {name: array for name, array in examples.items() if name in {x.name for x in takes.inputs}}
    try:
        case = feeds.conform(takes, feeds.sample(takes, feeds.typical_sizes(takes)) | given)
        answers = eager(model, case)
    except (BundleError, QplanError):
        return []
    return [] if any(np.isnan(answer).any() for answer in answers) else [case]
