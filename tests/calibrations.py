"""A kit runs for real on tiny models. Its times are then replaced with those of a known, slow device."""

import contextlib
import copy
import json
from functools import partial

import pytest
from harness import qplan

from qplan.backends import BACKENDS
from qplan.calibration import models
from qplan.calibration.results import RequestResult
from qplan.data.rates import Rates
from qplan.data.target import Device
from qplan.planner.fitting import Run

FIGURES = "peak_flops: 10 GFLOP/s, bandwidth: 1 GB/s, memory: 4 GiB"
TARGET = f"""# The bench in the hall.
hosts: {{far: {{address: "board.invalid:7101"}}}}
devices:
    a: {{backend: onnx,   {FIGURES}}}  # mine
    b: {{backend: onnx, host: far, {FIGURES}}}
"""
TRUE = Rates(0.3, 0.4, 2e-6, 50e-6, attention_cost=2, activation_cost=1, unhidden=0.3)
CALM = {"load": 0.0, "clock": 1.0, "memory_used": 0.1}
_DYNAMIC = Device("", BACKENDS["onnx"], "cpu", {}, 1, 1, 1, 1, 1, 1, "CPU")


@contextlib.contextmanager
def tiny_models():
    probes = {
        "narrow": models.Probe("decoders", partial(models.llama, 64, 1, 1, 4000), (4, 16, 48, 160)),
        "wide": models.Probe("decoders", partial(models.llama, 192, 1, 1, 200), (6, 24, 64)),
        "text": models.Probe("encoders", partial(models.text_encoder, 64, 1), (8, 64)),
        "basic": models.Probe("convolutions", partial(models.residual, "basic", (16,), 1), image=32),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "PROBES", probes)
        yield


def seconds_of(run, rates=TRUE):
    request = RequestResult.model_validate({**run, "samples": []})
    return {p: Run(request.load(_DYNAMIC, p), 1e10, 1e9, 1).predicted_s(rates) for p in run["heads"]}


def simulated(results, rates=TRUE, rounds=((0.98, CALM), (1, CALM), (1.02, CALM)), **entry):
    """Each of the `rounds` is a factor on the true times, and the condition that it ran in."""
    found = copy.deepcopy({**results, "cpus": 2})
    found["entries"][0] |= entry
    for run in found["entries"][0]["runs"]:
        true = seconds_of(run, rates)
        run["samples"] = [
            {
                "seconds": {p: s * factor for p, s in true.items()},
                "condition": state,
                "competing": state != CALM,
            }
            for factor, state in rounds
        ]
    return found


def feed(target, results, *options):
    (file := target.with_name("r.json")).write_text(json.dumps(results))
    return qplan("calibrate", "--target", target, "--results", file, *options)
