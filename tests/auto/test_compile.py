"""`backend: auto` from the command line. Where the winner matters, the timings are made up."""

import itertools
import json
import shutil
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import zoo
from harness import ZOO, engines_of, plant, qplan, refusal, source

from qplan.backends.onnx import emitter as onnx
from qplan.backends.openvino import emitter as openvino_ir
from qplan.backends.tvm import emitter as tvm
from qplan.build.autotune import selection, timing, tuner
from qplan.compiler import compile_model, plan_model
from qplan.data.request import Options
from qplan.planner.constants import CONSTANTS, PROCESS_BYTES, SERVER_BYTES, TOKENIZER_BYTES
from qplan.runtime import Bundle
from qplan.target import contention, load_target, machine, system

MLP = [f"{ZOO}:Mlp", "--input", zoo.Mlp.inputs[0]]
FORWARD = {"onnx": {"forward": 2.0}, "openvino": {"forward": 1.0}, "tvm": {"forward": 3.0}}
PHASES = {
    "onnx": {"prefill": 2.0, "decode": 0.01, "import": 0.004},
    "openvino": {"prefill": 1.0, "decode": 0.04, "export": 0.003},
    "tvm": {"prefill": 3.0, "decode": 0.05},
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trials(monkeypatch):
    """Makes the timings up. Lists the engines of each trial."""
    calls = []

    def run_trial(program, layers, pieces, candidates, workload):
        calls.append([device.backend for device in candidates])
        rounds = PHASES if program.autoregressive else FORWARD
        return {backend: timing.summarise([rounds[backend]]) for backend in calls[-1]}, {}

    monkeypatch.setattr(tuner, "run_trial", run_trial)
    return calls


def run(*arguments):
    result = qplan(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def engines(summary):
    return [stage["backend"] for stages in summary["plan"].values() for stage in stages]


def target(text):
    Path("edge.yaml").write_text(text)
    return load_target(Path("edge.yaml"))


def break_emit(monkeypatch, backend, message=None):
    def emit(stage, device, folder):
        raise RuntimeError(message or f"no kernel in {folder}/stage")

    monkeypatch.setattr(backend, "emit", emit)


def test_a_real_trial_of_some_layers_is_kept_and_gives_the_same_bundle_again(decoder_folder, monkeypatch):
    monkeypatch.setattr(system, "last_level_cache_bytes", lambda: 1)
    first = qplan("compile", decoder_folder("llama"))
    assert "timing onnx, openvino, tvm on 2 layers" in first.stderr
    assert "the times rest on the engine trial of this model (cpu)" in first.stdout
    assert "measured on cpu, over 2 layers and scaled to the whole model" in first.stdout
    kept = Path("qplan.lock").read_text()
    (entry,) = json.loads(kept)["entries"]
    assert entry["measured"].keys() == {"onnx", "openvino", "tvm"}
    assert all(engine["export_s"] and engine["import_s"] for engine in entry["measured"].values())

    assert "timing" not in qplan("compile", decoder_folder("llama"), "-o", "again").stderr
    assert Path("qplan.lock").read_text() == kept
    assert Path("again/report.html").read_text() == Path("build/report.html").read_text()


def test_a_real_trial_skips_engines_that_lack_a_linker_or_cannot_compile(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    break_emit(monkeypatch, onnx)
    summary = run("compile", *MLP)
    assert engines(summary) == list(summary["trials"]["cpu"]["engines"]) == ["openvino"]
    notes = "\n".join(summary["notes"])
    assert "skipped tvm: TVM's linker is not installed" in notes
    assert "passed over onnx" in notes
    assert "no kernel in stage" in Path("qplan.lock").read_text()


def test_each_phase_gets_its_engine_and_plan_follows_the_lock(decoder_folder, trials):
    Path("config").mkdir()
    shutil.copy(decoder_folder("llama") / "config.json", "config")
    before = run("plan", "config")
    assert "backend auto is tvm, unmeasured" in before["notes"][-1]
    assert (before["prediction"]["basis"], before["prediction"]["rests_on"]) == (
        "datasheet",
        {"cpu": "probe"},
    )
    assert not before["trials"] and not Path("qplan.lock").exists()

    compiled, after = run("compile", decoder_folder("llama")), run("plan", "config")
    assert engines(compiled) == ["openvino", "onnx"]
    assert len(trials) == 1
    for key in ("plan", "prediction", "trials"):
        assert after[key] == compiled[key]

    bundle, ids = Bundle(Path("build")), [5, 9, 200, 17]
    assert [engine.stage.backend for engine in engines_of(bundle)] == ["openvino", "onnx"]
    expected = zoo.decoder("llama").generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)
    assert bundle.generate(ids, max_new_tokens=6).ids == expected[0, len(ids) :].tolist()


def test_a_pair_is_paid_for_and_is_dropped_if_it_does_not_fit_or_misses_a_limit(decoder_folder, trials):
    model, locked = source(decoder_folder("llama")), Options(lock=Path("my.lock"))
    pair = compile_model(model, target("devices: {cpu: {}}"), Path("build"), options=locked).as_dict()[
        "prediction"
    ]
    alone = [
        plan_model(model, target(f"devices: {{cpu: {{backend: {name}}}}}")).summary.as_dict()["prediction"]
        for name in ("onnx", "openvino")
    ]
    one_process = PROCESS_BYTES + SERVER_BYTES + zoo.VOCABULARY * TOKENIZER_BYTES
    both = sum(prediction["memory_bytes"]["cpu"] for prediction in alone) - one_process
    assert pair["memory_bytes"]["cpu"] == both
    assert pair["first_token_s"] == pytest.approx(1.0 + CONSTANTS.token_s)
    assert pair["per_token_s"] == pytest.approx(0.01 + CONSTANTS.token_s + 0.007 / 63)

    summary = plan_model(
        model, target(f"devices: {{cpu: {{memory: {both - 1}}}}}"), options=locked
    ).summary.as_dict()
    assert engines(summary) == ["onnx", "onnx"]
    assert "openvino then onnx measured faster" in summary["notes"][-1]

    tight = f"devices: {{cpu: {{}}}}\nlimits: {{per_token: {pair['per_token_s'] - 50e-6} s}}"
    assert engines(plan_model(model, target(tight), options=locked).summary.as_dict()) == ["onnx", "onnx"]
    # No single engine meets this one.
    tight = f"devices: {{cpu: {{}}}}\nlimits: {{latency: {pair['latency_s'] + 0.1} s}}"
    assert engines(plan_model(model, target(tight), options=locked).summary.as_dict()) == ["openvino", "onnx"]


def test_a_large_second_copy_is_taken_only_to_meet_a_limit(decoder_folder, trials, monkeypatch):
    model, locked = source(decoder_folder("llama")), Options(lock=Path("my.lock"))
    monkeypatch.setattr(selection, "_MOST_SECOND_COPY_BYTES", 1)
    single = compile_model(model, target("devices: {cpu: {}}"), Path("build"), options=locked).as_dict()
    assert engines(single) == ["onnx", "onnx"]

    tight = f"devices: {{cpu: {{}}}}\nlimits: {{latency: {single['prediction']['latency_s'] - 0.1} s}}"
    assert engines(plan_model(model, target(tight), options=locked).summary.as_dict()) == ["openvino", "onnx"]


def test_limits_are_judged_on_the_trial(trials, monkeypatch):
    Path("slow.yaml").write_text("devices: {cpu: {}}\nlimits: {latency: 0.5 s}")
    assert run("plan", *MLP, "--target", "slow.yaml")["prediction"]["latency_s"] < 0.5
    refused = qplan("compile", *MLP, "--target", "slow.yaml", "--weights", "int8")
    assert "predicted at 1.01 s" in refusal(refused, status=3)
    assert "timing" in refused.stderr and "rounding" not in refused.stderr  # which is slow

    Path("fast.yaml").write_text("devices: {cpu: {peak_flops: 1 MFLOP/s}}\nlimits: {latency: 100 us}")
    monkeypatch.setitem(FORWARD, "tvm", {"forward": 50e-6})
    refusal(qplan("plan", *MLP, "--target", "fast.yaml"), status=3)
    summary = run("compile", *MLP, "--target", "fast.yaml")
    assert (engines(summary), summary["limits"]) == (["tvm"], {"latency_s": pytest.approx(100e-6)})
    assert summary["prediction"]["latency_s"] == pytest.approx(50e-6 + CONSTANTS.infer_s)


@pytest.mark.parametrize("calm_looks", [0, 2], ids=["before", "meanwhile"])
def test_a_busy_machine_compiles_and_keeps_nothing(monkeypatch, calm_looks):
    busy = replace(machine.this_machine()[0], busy=True)
    answers = itertools.chain([False] * calm_looks, itertools.repeat(True))
    monkeypatch.setattr(machine, "this_machine", lambda refresh: (busy, []))
    monkeypatch.setattr(contention.ContentionWatch, "was_busy", lambda _: next(answers))
    monkeypatch.setitem(sys.modules, "ziglang", None)  # which saves building for TVM
    summary = run("compile", *MLP)
    assert (engines(summary), summary["trials"]) == (["onnx"], {})
    assert summary["prediction"]["rests_on"] == {"cpu": "busy probe"}
    assert "too busy to time the engines" in summary["notes"][-2]
    assert not Path("qplan.lock").exists()

    Path("edge.yaml").write_text("devices: {cpu: {}}\nlimits: {latency: 1 ns}")
    assert "too busy" in refusal(qplan("compile", *MLP, "--target", "edge.yaml"), status=3)


def test_large_samples_are_loaded_one_engine_at_a_time(monkeypatch):
    def open_engine(stage, *arguments):
        assert not opened, "the engine before is still in memory"
        opened.add(engine := real(stage, *arguments))
        return engine

    opened, real = weakref.WeakSet(), timing.open_engine
    monkeypatch.setattr(timing, "open_engine", open_engine)
    monkeypatch.setattr(timing, "_TOGETHER_BYTES", 0)
    assert list(run("compile", *MLP)["trials"]["cpu"]["engines"]) == ["onnx", "openvino", "tvm"]


def test_only_what_a_result_depends_on_measures_again(trials):
    Path("one.yaml").write_text("devices: {cpu: {threads: 97}}")
    Path("two.yaml").write_text("devices: {a: {tdp: 9 W}, b: {}}")
    for options, count in [
        ([], 1),
        (["--target", "two.yaml", "--split", "a,b"], 1),
        (["--remeasure"], 2),
        (["--target", "one.yaml"], 3),
        (["--weights", "fp16"], 4),
        (["--lock", "other.lock"], 5),
        ([], 5),
    ]:
        assert set(engines(run("compile", *MLP, *options))) == {"openvino"}
        assert len(trials) == count
    assert len(json.loads(Path("qplan.lock").read_text())["entries"]) == 3


@pytest.mark.parametrize("fault", ["emit", "wrong result", "crash"])
def test_an_engine_that_fails_on_the_whole_model_is_passed_over_from_then_on(trials, monkeypatch, fault):
    if fault == "emit":
        break_emit(monkeypatch, openvino_ir)
    else:
        wrong = "{name: 2 * y for name, y in infer(*a).items()}"
        result = wrong if fault == "wrong result" else "__import__('os').abort()"
        code = f"infer = InferRequest.infer; InferRequest.infer = lambda *a: {result}"
        plant(monkeypatch, "engines/openvino_compiled.py", code)
    compiled, planned = run("compile", *MLP), run("plan", *MLP)
    assert engines(compiled) == engines(planned) == ["onnx"]
    assert "passed over openvino" in compiled["notes"][-1]
    assert "openvino measured faster, but failed to build" in compiled["notes"][-2]
    assert "earlier build" not in str(compiled)
    assert "earlier build; compile with --remeasure" in planned["assumptions"][-1]
    assert compiled["notes"] == planned["notes"]


@pytest.mark.parametrize("cause", ["ld: No space left on device", "ld terminated with signal 9 [Killed]"])
def test_a_machine_that_runs_out_is_not_held_against_an_engine(trials, monkeypatch, tmp_path, cause):
    break_emit(monkeypatch, openvino_ir, f"Compilation error:\n{cause}")
    assert "ran out of disk or memory" in refusal(qplan("compile", *MLP))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("weights", ["fp32", "fp16"])
def test_a_model_that_tracing_gets_wrong_is_tried_on_one_engine(trials, weights):
    Path("counter.py").write_text(
        "import itertools, torch\n"
        "calls = itertools.count(1)\n"
        "class Counter(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(12, 4)\n"
        "    def forward(self, x): return super().forward(x) * next(calls)\n"
    )
    result = qplan("compile", "counter.py:Counter", *MLP[1:], "--weights", weights)
    assert "the traced graph differs from PyTorch" in refusal(result, status=4)
    assert result.stderr.count("emitting") == 1


def test_if_every_engine_fails_the_error_is_the_fastests_and_nothing_is_kept(trials, monkeypatch, tmp_path):
    for backend in (onnx, openvino_ir, tvm):
        break_emit(monkeypatch, backend)
    assert "the openvino back end cannot compile" in refusal(qplan("compile", *MLP))
    assert not list(tmp_path.iterdir())


def test_a_damaged_lock_is_an_error_and_an_unwritable_one_a_note(trials):
    Path("qplan.lock").write_text("<<<<<<< HEAD")
    assert "qplan.lock: the lock file is not valid JSON" in refusal(qplan("compile", *MLP, "--remeasure"))
    assert Path("qplan.lock").read_text() == "<<<<<<< HEAD"
    assert "is not kept" in run("compile", *MLP, "--lock", "absent/qplan.lock")["assumptions"][-1]


def test_python_writes_no_lock_unless_given_a_path(trials, tmp_path):
    compile_model(source(f"{ZOO}:Mlp", zoo.Mlp.inputs), load_target(None), tmp_path / "build")
    assert len(trials) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["build"]


def test_engines_that_cannot_hold_the_cache_are_skipped(decoder_folder):
    summary = run("plan", decoder_folder("gemma2"), "--cache", "int8")
    assert engines(summary) == ["tvm", "tvm"]
    assert "skipped onnx" in summary["notes"][-2]
    assert "skipped openvino" in summary["notes"][-1]


def test_a_draft_takes_the_decode_engine(decoder_folder, trials):
    summary = run("compile", decoder_folder("llama"), "--draft", decoder_folder("gpt2"))
    assert (engines(summary), engines(summary["draft"])) == (["openvino", "onnx"], ["onnx", "onnx"])
    assert (summary["prediction"]["basis"], summary["draft"]["prediction"]["basis"]) == ("trial", "datasheet")
    assert len(trials) == 1
