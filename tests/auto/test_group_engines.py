"""An `auto` device whose fastest engine cannot run in a group. The timings are made up."""

import pytest
from fleet import write_target
from harness import source

from qplan.build import frontend, quantisation
from qplan.build.autotune import selection, timing, tuner
from qplan.data.plan import Search
from qplan.data.request import Options
from qplan.passes.hook import Hook
from qplan.runtime.calibration import processor
from qplan.target import load_target

TOKEN_S = {"onnx": 0.1, "openvino": 0.2, "tvm": 0.105}


@pytest.mark.parametrize(
    ("latency", "site", "engine"), [("10 us", "here+far", "tvm"), ("50 ms", "here", "onnx")]
)
def test_it_gives_that_engine_up_only_for_a_group_that_pays(
    decoder_folder, tmp_path, monkeypatch, latency, site, engine
):
    def run_trial(program, layers, pieces, candidates, workload):
        rounds = {x.backend: dict.fromkeys(("prefill", "decode"), TOKEN_S[x.backend]) for x in candidates}
        return {backend: timing.summarise([each]) for backend, each in rounds.items()}, {}

    monkeypatch.setattr(tuner, "run_trial", run_trial)
    slow = {"peak_flops": "1 GFLOP/s", "bandwidth": "6 MB/s", "threads": None}
    devices = {"here": slow | {"processor": processor().rpartition(", ")[0]}, "far": slow | {"host": "there"}}
    links = [{"between": ["here", "far"], "bandwidth": "10 Gbit/s", "latency": latency}]
    hosts = {"there": "127.0.0.1:1"}
    path = write_target(tmp_path / "t.yaml", hosts, devices, links=links, objective="latency")
    given = source(decoder_folder("llama")), load_target(path), Search(), Options(), True, Hook(None)
    tuning = tuner.Autotuner(*frontend.trace_model(*given), None)
    first = selection.select_plan(tuning, provisional=True)
    tuning.measure(first, quantisation.prepare(first, None), lambda _: None)
    (stage,) = selection.select_plan(tuning).summary.plan["decode"]
    assert (stage.site, stage.backend) == (site, engine)
