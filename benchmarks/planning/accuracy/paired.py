"""Times a compile's trial and its bundle by turns, which shows the trial's error without the machine's drift.

Run nothing else meanwhile.
"""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.planning.accuracy.defaults import MODELS, PRECISIONS
from benchmarks.planning.tables import show

import qplan
from qplan.build.autotune import placeholders, timing, tuner
from qplan.planner.constants import CONSTANTS
from qplan.runtime import Bundle
from qplan.runtime.calibration.timing import time_request

_ROUNDS, _NEW_TOKENS = 5, 12


def rows_of(model: str, weights: str, work: Path) -> Iterator[list[str]]:
    with mock.patch.object(tuner, "run_trial", wraps=timing.run_trial) as tried:
        qplan.compile(model, weights=weights, output=work / "bundle", lock=None, remeasure=True)
    program, layers, pieces, candidates, workload = tried.call_args.args
    request = {"prompt_tokens": workload.prompt_tokens, "new_tokens": _NEW_TOKENS}
    bundle = Bundle(work / "bundle")
    device = next(each for each in candidates if each.backend == bundle.manifest.stages[-1].backend)
    program = placeholders.with_weights_for(device, program, layers, pieces, workload)
    samples = [timing._emit(program, layers, piece, device, workload, work) for piece in pieces]
    stages = [timing._load(each, program.max_context, workload, work) for each in samples]
    _, *turns = (  # the first warms up
        (timing._decoder_round(stages, workload), time_request(bundle, request)["seconds"])
        for _ in range(_ROUNDS + 1)
    )
    for phase, seconds in timing.summarise([turn for turn, _ in turns]).usual_s.items():
        predicted_s, measured_s = (
            seconds + CONSTANTS.runner_s(seconds, True),
            median(run[phase] for _, run in turns),
        )
        times_ms = (f"{1e3 * each:.4g}" for each in (measured_s, predicted_s))
        yield [
            Path(model).name,
            weights,
            device.backend,
            phase,
            *times_ms,
            f"{predicted_s / measured_s - 1:+.0%}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    given, rows = parser.parse_args(), []
    for model, weights in itertools.product(given.models, given.precisions):
        with tempfile.TemporaryDirectory() as work:
            rows += rows_of(model, weights, Path(work))
    header = "model", "weights", "engine", "phase", "bundle, ms", "predicted", "error"
    show("The trial against the bundle, by turns", header, rows)


if __name__ == "__main__":
    main()
