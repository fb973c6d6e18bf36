"""Fits the planner's GPU power to published serving runs, and predicts each model from the others alone.

POWER has the columns device (H100 or B200), model, params_b, avg_batch, avg_output_len and avg_gpu_w. A run
is costed as decoding alone, on Llama-3.1-8B's graph scaled to the model's size. No measured rate is used.
"""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from benchmarks.planning import models
from benchmarks.planning.tables import rows_of, show

from qplan.data.profile import Profile
from qplan.data.target import Target, Workload
from qplan.planner.constants import CONSTANTS
from qplan.planner.cost.roofline import phase_table

MOST_ERROR = 0.18
_FITTED = "gpu_power_floor", "gpu_power_reached", "gpu_power_dasi"
_FIXED_FACTOR = 0.5  # QEIL v1's, for an NVIDIA GPU
_GPUS = {  # as commonly quoted
    "H100": models.gpu("H100", 989e12, 3350e9, 80 * 2**30, 700.0),
    "B200": models.gpu("B200", 2250e12, 8000e9, 180 * 2**30, 1000.0),
}


def shares(row: Mapping[str, str], base: Profile, *constants: np.ndarray) -> list[float]:
    """Of the TDP, by the planner's own tables, for each choice of the constants."""
    gpu, size = _GPUS[row["device"]], 2e9 * float(row["params_b"]) / models.weight_bytes(base)
    workload = Workload(1, round(float(row["avg_output_len"])), weights="fp16")
    given, found = ("decode", models.scaled(base, size, size), [gpu], Target({}, workload=workload)), []
    for each in constants:
        tried = replace(CONSTANTS, **dict(zip(_FITTED, each, strict=True)))
        work = phase_table(*given, tried, float(row["avg_batch"])).work[gpu.name]
        found.append(work.draws[0].nominal_j[-1] / work.seconds[-1] / gpu.tdp_w)
    return found


def least_squares(terms: np.ndarray, measured: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Of the relative errors of `fixed + terms @ constants`."""
    return np.linalg.lstsq(terms / measured[:, None], 1 - fixed / measured, rcond=None)[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("power", type=Path, metavar="POWER")
    parser.add_argument("--work", type=Path, default=Path("build/planning"))
    given = parser.parse_args()
    rows, base = rows_of(given.power), models.profiles("Llama-3.1-8B", given.work)["fp16"]
    measured = np.array([float(row["avg_gpu_w"]) / _GPUS[row["device"]].tdp_w for row in rows])
    names = np.array([row["model"] for row in rows])
    terms = np.array([shares(row, base, *np.eye(len(_FITTED))) for row in rows])  # it is linear below its cap
    dasi = terms[:, -1]
    each_gpu = np.array([[row["device"] == name for name in _GPUS] for row in rows])
    lines = np.column_stack([each_gpu, each_gpu * dasi[:, None]])

    def left_out(terms: np.ndarray, fixed: np.ndarray = 0 * dasi) -> np.ndarray:
        """For each run, the constants from the other models' runs."""
        return np.array([least_squares(*(a[names != n] for a in (terms, measured, fixed))) for n in names])

    ours = [shares(row, base, own)[0] for row, own in zip(rows, left_out(terms), strict=True)]
    predictions = {
        "qplan, one fit for both GPUs": np.array(ours),
        "`a + (1 - a) * DASI`": dasi + left_out(1 - dasi[:, None], dasi)[:, 0] * (1 - dasi),
        "a line in DASI for each GPU": (lines * left_out(lines)).sum(axis=1),
        f"QEIL v1: {_FIXED_FACTOR} of the TDP": _FIXED_FACTOR,
    }
    errors = {name: np.abs(found / measured - 1) for name, found in predictions.items()}
    table = ([name, *(f"{f(e):.1%}" for f in (np.mean, np.median, np.max))] for name, e in errors.items())
    show(
        f"{len(rows)} runs, each model left out of the fit", ["power", "mean error", "median", "worst"], table
    )
    fitted = (f"{each:.3g}" for each in least_squares(terms, measured, 0 * dasi))
    show("Fitted to all", ["constant", "value"], zip(_FITTED, fitted, strict=True))
    return int(next(iter(errors.values())).mean() >= MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
