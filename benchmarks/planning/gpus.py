"""Fits the planner's GPU rates to published llama.cpp runs, and predicts each GPU from the others alone.

SPEED has the columns device, n_devices, model, quant, weights_gib, tokens, prefill_tok_s and decode_tok_s.
SPECS has device, mem_gb, mem_bw_gbs, fp32_tflops, fp16_tensor_dense_tflops and tdp_w.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from pathlib import Path

from benchmarks.planning import models
from benchmarks.planning.tables import rows_of, show

from qplan.backends import BACKENDS
from qplan.data.profile import Profile
from qplan.data.rates import Rates
from qplan.data.target import Device, Link, Target, Workload
from qplan.planner.constants import CONSTANTS
from qplan.planner.cost.predictor import Predictor
from qplan.planner.cost.timing import load_of, passes_of
from qplan.planner.fitting import Run, fit

MOST_ERROR = 0.09
_MODELS = {"llama3-8b": "Llama-3.1-8B", "llama3-70b": "Llama-3.1-70B"}  # of the same shapes
_QUANTS = {"F16": "fp16", "Q4_K_M": "int4"}
_UNFITTED = BACKENDS["onnx"].costs.rates
_FITTED = {
    "decode": dict.fromkeys(("bandwidth_efficiency", "wide_share", "cache_cost", "operator_s"), 1.0),
    "prefill": dict.fromkeys(("compute_efficiency", "attention_cost"), 1.0),
}


@dataclass(frozen=True)
class Case:
    gpu: Device
    count: int  # of such GPUs, that share the layers evenly
    profile: Profile
    workload: Workload
    phase: str
    seconds: float

    @property
    def run(self) -> Run:
        load = load_of(self.profile.layers, passes_of(self.phase, self.workload))
        return Run(load, self.gpu.peak_flops["fp16"], self.gpu.bandwidth_bytes_s, self.seconds)

    def error(self, rates: Rates) -> float:
        """Of the whole predictor. The GPUs are assumed to be on PCIe 4.0."""
        names, layers = [str(i) for i in range(self.count)], len(self.profile.layers)
        links = tuple(Link(pair, 25e9, 10e-6) for pair in combinations(names, 2))
        target = Target({n: replace(self.gpu, name=n) for n in names}, links=links, workload=self.workload)
        split = tuple((name, (layers + i) // self.count) for i, name in enumerate(names))
        found, _ = Predictor(self.profile, target, replace(CONSTANTS, gpu=rates)).predict((split,))
        return abs((found.first_token_s if self.phase == "prefill" else found.per_token_s) / self.seconds - 1)


def cases(speed: Path, specs: Path, work: Path) -> Iterator[Case]:
    """Prefill is left out where the data sheet has no tensor rate. Decode hardly depends on it."""
    sheets = {row["device"]: row for row in rows_of(specs)}
    profiles = {name: models.profiles(traced, work) for name, traced in _MODELS.items()}
    for row in rows_of(speed):
        sheet, weights, tokens = sheets[row["device"]], _QUANTS[row["quant"]], int(row["tokens"])
        peak = 1e12 * float(sheet["fp16_tensor_dense_tflops"] or sheet["fp32_tflops"])
        figures = 1e9 * float(sheet["mem_bw_gbs"]), int(sheet["mem_gb"]) * 2**30, float(sheet["tdp_w"])
        gpu = models.gpu(row["device"], peak, *figures)
        profile = profiles[row["model"]][weights]
        profile = models.scaled(profile, float(row["weights_gib"]) * 2**30 / models.weight_bytes(profile))
        given = gpu, int(row["n_devices"]), profile
        if row["decode_tok_s"]:
            workload = Workload(1, tokens, tokens + 1, weights=weights)
            yield Case(*given, workload, "decode", 1 / float(row["decode_tok_s"]))
        if row["prefill_tok_s"] and sheet["fp16_tensor_dense_tflops"]:
            workload = Workload(tokens, 1, tokens + 1, weights=weights)
            yield Case(*given, workload, "prefill", tokens / float(row["prefill_tok_s"]))


def fitted(runs: Sequence[tuple[Case, Run]]) -> Rates:
    rates = _UNFITTED
    for phase, doubts in _FITTED.items():
        rates = fit(rates, doubts, [run for case, run in runs if case.phase == phase])
    return rates


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speed", type=Path, metavar="SPEED")
    parser.add_argument("specs", type=Path, metavar="SPECS")
    parser.add_argument("--work", type=Path, default=Path("build/planning"))
    given = parser.parse_args()
    every = list(cases(given.speed, given.specs, given.work))
    runs = [(case, case.run) for case in every if case.count == 1]
    without: Mapping[str, Rates] = {
        name: fitted([each for each in runs if each[0].gpu.name != name])
        for name in {case.gpu.name for case in every}
    }
    errors = defaultdict(list)
    for case in every:
        key = case.phase, "one" if case.count == 1 else "2 to 8"
        errors[key].append((case.error(without[case.gpu.name]), case.error(_UNFITTED)))
    rows = []
    for key, pairs in errors.items():
        ours, plain = zip(*pairs, strict=True)
        figures = statistics.mean(ours), statistics.median(ours), max(ours), statistics.mean(plain)
        rows.append([*key, len(pairs), *(f"{each:.1%}" for each in figures)])
    header = "phase", "GPUs", "runs", "mean error", "median", "worst", "mean error with a CPU's constants"
    show("Each GPU left out of the fit", header, rows)
    show("Fitted to all", ["constant", "value"], ((k, f"{v:.3g}") for k, v in asdict(fitted(runs)).items()))
    return int(statistics.mean(ours for ours, _ in errors["decode", "one"]) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
