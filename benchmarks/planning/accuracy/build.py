"""Emits the bundles to be timed, unverified, and keeps what is needed to predict them."""

import functools
import json
import pickle
from dataclasses import replace
from pathlib import Path

from benchmarks.planning.accuracy.cases import (
    CASES,
    CONTEXT,
    ENGINES,
    NEW_TOKENS,
    REFERENCE,
    searches,
    target_in,
)

from qplan.build.frontend import trace_model
from qplan.build.planning import decide
from qplan.calibration import kit
from qplan.calibration.job import CalibrationJob
from qplan.data.plan import Search
from qplan.data.target import Workload
from qplan.passes.costs import profile_on
from qplan.passes.load import Source


def build(work: Path, name: str) -> None:
    """`name` is a case, `reference`, or a kit such as `kit.decoders.int8`."""
    target, folder = target_in(work), work / "bundles" / name
    target = replace(target, devices={engine: target.devices[engine] for engine in ENGINES})
    if name.startswith("kit."):
        _, family, weights = name.split(".")
        job = CalibrationJob([*target.devices.values()], [weights], [family])
        entries, _, notes = kit.write_models(target, job, folder, print)
        (folder / "entries.json").write_text(json.dumps(entries))
        print(*notes, sep="\n")
        return
    target = replace(target, workload=Workload(1, 2, CONTEXT))
    if name == "reference":
        kit.write_model(REFERENCE.traced(name, CONTEXT), target, folder, Search("onnx"))
        return
    case, plans = CASES[name], {}
    if isinstance(case.source, str):
        whole, _ = trace_model(Source(case.source), target, weights=True)
    else:
        whole = case.source.traced(name, CONTEXT)
    for weights in case.precisions:
        job = replace(target, workload=replace(target.workload, weights=weights))
        in_form = functools.cache(functools.partial(kit.quantised_model, whole, job.workload))
        for key, search in searches(case, weights, len(whole.layers)):
            traced = in_form(decide(replace(whole, search=search), job).rotating())
            program, layers = traced.program, traced.layers
            profiles = {
                n: profile_on(program if program.autoregressive else kit.at_length(program, n), layers, job)
                for n in case.lengths
            }
            kit.write_model(traced, job, folder / f"{weights}.{key}", search)
            plans[f"{weights}.{key}"] = search, profiles
    request = {"new_tokens": NEW_TOKENS}
    runs = [{"length": n, "prompt_tokens": n, "sizes": {"length": n}, **request} for n in case.lengths]
    (folder / "runs.json").write_text(json.dumps(dict.fromkeys(plans, runs)))
    (work / "plans").mkdir(exist_ok=True)
    (work / "plans" / f"{name}.pickle").write_bytes(pickle.dumps(plans))
