import json
import math
import platform
import re
from dataclasses import replace

import pytest
import torch
from calibrations import FIGURES, TARGET, feed, simulated, tiny_models
from harness import qplan, refusal, run_py
from pytest import approx

from qplan.backends import BACKENDS
from qplan.data.rates import Rates
from qplan.runtime.calibration.kit import read_kit
from qplan.runtime.calibration.timing import measure
from qplan.target import load_target
from qplan.target.editing import write_calibration


def test_measuring_here_adds_to_what_a_kit_brought_and_keeps_the_users_lines(target, tmp_path):
    target.write_text(target.read_text() + "# Mine too.\nobjective: latency\n")
    (meter := tmp_path / "power1_input").write_text("7000000")
    options = ["-o", tmp_path / "new.yaml", "--models", "convolutions", "--under-load", "--meter", meter]
    with tiny_models():
        done = qplan("calibrate", "--target", target, *options)
    assert "b is on another machine; use --device b --kit" in done.stdout
    text = (tmp_path / "new.yaml").read_text()
    assert text.startswith(TARGET) and "# Mine too.\nobjective: latency\n" in text
    before, after = (load_target(path).devices for path in (target, tmp_path / "new.yaml"))
    assert before["b"].calibrations == after["b"].calibrations != ()
    assert not before["a"].calibrations and not after["a"].calibration("int8")
    found = after["a"].calibration("fp32")
    assert list(found.models) == ["convolution"] and found.power.meter == str(meter)
    assert (found.power.idle_w, found.power.floor_w) == approx((7, 7), rel=0.1)


def test_a_model_with_no_phases_takes_the_head_of_its_kind(target, tmp_path):
    (script := tmp_path / "m.py").write_text(
        "from torch import nn\nconv = lambda: nn.Conv2d(8, 8, 3)\nlinear = lambda: nn.Linear(8, 8)\n"
    )

    def planned(name):
        options = ["--input", "input=float32[1,8,8,8]", "--target", target, "--split", "b", "--json"]
        return json.loads(qplan("plan", f"{script}:{name}", *options).stdout)

    found = planned("conv")["prediction"]
    low, high = found["interval"]["latency_s"]
    assert found["basis"] == "calibrated" and low < found["latency_s"] < high
    assert "first_token_s" not in found["interval"]
    target.write_text(re.sub(r" +convolution: .*\n", "", target.read_text()))
    assert planned("linear")["prediction"]["basis"] == "calibrated"
    assert any("--models convolutions" in note for note in planned("conv")["notes"])


def test_a_plan_rests_on_the_calibration_and_is_gated_at_its_upper_end(target, decoder_folder, tmp_path):
    options = [decoder_folder("gpt2"), "--target", target, "--split"]
    heads = load_target(target).devices["b"].calibration("fp32").models
    assert (
        0.08 < heads["decode"].margin < 0.25 < heads["convolution"].margin
    )  # one model says little of others
    result = json.loads(qplan("plan", *options, "b", "--json").stdout)
    found = result["prediction"]
    low, high = found["interval"]["per_token_s"]
    assert found["basis"] == "calibrated" and math.sqrt(low * high) == approx(found["per_token_s"])
    other = json.loads(qplan("plan", *options, "a", "--json").stdout)
    assert (other["prediction"]["basis"], other["prediction"]["interval"]) == ("datasheet", {})
    assert any("onnx at fp32 is not calibrated" in note for note in other["notes"])
    assert found["first_token_s"] > 0.8 / 0.3 * other["prediction"]["first_token_s"]

    text = target.read_text()
    target.write_text(f"{text}limits: {{per_token: {(found['per_token_s'] + high) / 2} s}}")
    message = refusal(qplan("plan", *options, "b"), 3)
    assert "at the upper end of its calibrated 90% interval" in message
    target.write_text(f"{text}limits: {{energy: 1e-9 J, per_token: 1 ns}}")
    assert "interval, with modelled power" in refusal(qplan("plan", *options, "b"), 3)
    assert "from the data sheet, widened" in refusal(qplan("plan", *options, "a,b"), 3)
    target.write_text(f"{text}limits: {{per_token: {re.search('raise it to (.*)', message)[1]}}}")
    assert "90%: ~" in qplan("plan", *options, "b", "--explain").stdout


def test_auto_follows_the_calibration(target, decoder_folder):
    from qplan.compiler import plan_model
    from qplan.passes.load import Source

    loaded = load_target(target)
    (slow,), engines = (
        loaded.devices["b"].calibrations,
        {name: BACKENDS[name] for name in ("onnx", "openvino")},
    )
    heads = {phase: replace(head, rates=Rates(1, 1, 1e-6, 1e-6)) for phase, head in slow.models.items()}
    both = slow, replace(slow, backend="openvino", models=heads)
    auto = replace(loaded, devices={"a": replace(loaded.devices["a"], engines=engines, calibrations=both)})
    summary = plan_model(Source(str(decoder_folder("gpt2"))), auto).summary.as_dict()
    assert (summary["plan"]["decode"][0]["backend"], summary["prediction"]["basis"]) == (
        "openvino",
        "calibrated",
    )


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("host: far,", "host: far, threads: 1,", "other hardware for b"),
        ("    b: {", "    c: {", "no device is named b"),
        ('engine: "onnx ', 'engine: "onnx 0', "it is of onnx 0"),
    ],
)
def test_a_calibration_of_something_else_is_not_used_and_fails_the_limits(old, new, reason, target):
    target.write_text(text := target.read_text().replace(old, new))
    loaded = load_target(target)
    assert not any(device.calibrations for device in loaded.devices.values())
    assert any(
        re.search(rf"t.yaml:\d+: calibration.entries\[0\]: not used.*{reason}", n) for n in loaded.notes
    )

    torch.save(torch.nn.Sequential(torch.nn.Linear(8, 8)), model := target.with_name("m.pt"))
    command = [
        "plan",
        model,
        "--input",
        "input=float32[1,8]",
        "--target",
        target,
        "--split",
        [*loaded.devices][1],
    ]
    assert qplan(*command).exit_code == 0
    for limit in ("energy: 1e6 J", "latency: 1 ns"):  # whether or not the data sheet would meet it
        target.write_text(f"{text}limits: {{{limit}}}")
        message = refusal(qplan(*command), 3)
        assert re.search(
            rf"t.yaml:\d+: calibration.entries.0.: .* stale: .*{reason}.*; (run|correct)", message
        )


def test_a_stale_entry_that_the_plan_would_not_have_used_fails_nothing(target):
    stale = target.read_text().replace('engine: "onnx ', 'engine: "onnx 0')
    target.write_text(f"{stale}limits: {{latency: 9 s}}")
    torch.save(torch.nn.Sequential(torch.nn.Linear(8, 8)), model := target.with_name("m.pt"))
    for options in (["a"], ["b", "--weights", "int8"]):
        assert (
            qplan(
                "plan", model, "--input", "input=float32[1,8]", "--target", target, "--split", *options
            ).exit_code
            == 0
        )


def test_this_machines_calibration_is_not_used_on_another(target, tmp_path):
    from ruamel.yaml import YAML

    (entry,), local = YAML(typ="safe").load(target)["calibration"]["entries"], tmp_path / "local.yaml"
    local.write_text("devices: {b: {backend: onnx}}")
    entry["hardware"] = load_target(local).devices["b"].digest
    for processor, used in ((entry["processor"], True), ("Z80, 1 CPUs", False)):
        write_calibration(local, local, [{**entry, "processor": processor}])
        assert bool(load_target(local).devices["b"].calibrations) == used


def test_a_target_that_names_its_processor_takes_no_others_times(results, tmp_path):
    (path := tmp_path / "t.yaml").write_text(f"devices: {{b: {{backend: onnx, processor: Z80, {FIGURES}}}}}")
    assert "b is on another machine" in refusal(qplan("calibrate", "--target", path))
    found = simulated(results, hardware=load_target(path).devices["b"].digest)
    del found["entries"][0]["runs"][2:]
    assert "and b has Z80" in refusal(feed(path, found))
    feed(path, {**found, "processor": "Z80, 2 CPUs"})
    assert load_target(path).devices["b"].calibrations
    path.write_text(path.read_text().replace("Z80, 2", "6502, 2"))
    assert not load_target(path).devices["b"].calibrations


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a machine that is no Pi")
def test_a_boards_kit_and_results_are_refused_on_another_kind_of_machine(results, tmp_path):
    (path := tmp_path / "pi.yaml").write_text("devices: {b: {preset: raspberry-pi-5}}")
    with tiny_models():
        qplan("calibrate", "--target", path, "--models", "convolutions", "--kit", tmp_path / "kit")
    done = run_py(tmp_path / "kit")
    assert "b is aarch64, and this machine is x86_64; run the kit on that device" in refusal(done)
    assert [each["backend"] for each in json.loads(done.stdout)["entries"] if "failure" in each] == [
        "onnx",
        "tvm",
    ]
    assert "nothing was measured" in refusal(feed(path, json.loads(done.stdout)))
    timed = simulated(results, hardware=load_target(path).devices["b"].digest)
    assert "it was measured on x86_64, and b is aarch64" in refusal(feed(path, timed))

    # With no `arch` to go by, as for a level that this CPU lacks, the twin itself is noticed.
    (entry,) = (each for each in read_kit(tmp_path / "kit")["entries"] if each["backend"] == "tvm")
    measure(
        tmp_path / "kit",
        [entry := {**entry, "arch": None}],
        {"meter": "model", "rounds": 1, "under_load": False},
    )
    assert "only its slower twin could be timed" in entry["failure"]


def test_comments_in_and_around_a_calibration_outlast_the_next(target):
    from ruamel.yaml import YAML

    (entry,) = YAML(typ="safe").load(target)["calibration"]["entries"]
    write_calibration(target, target, [{**entry, "weights": "int8", "like": "a # no comment"}])
    first, _, last = target.read_text().rpartition("    - device")
    first = first.replace("calibration:", "# Of May.\ncalibration:").replace("version: 1", "version: 1 # v")
    first = first.replace("cpus: 2", "cpus: 2  # the fan's off")
    target.write_text(f"{first}# Redo.\n    - device{last}# Ours.\nobjective: latency\n")
    write_calibration(target, target, [entry])
    text = target.read_text()
    assert "# Of May.\ncalibration:" in text and text.endswith("# Ours.\nobjective: latency\n")
    assert re.search(r'(?s)# v\n.*# the fan.s off\n +- device.*"fp32".*# Redo.\n +- device.*"int8"', text)
    assert text.count("# no comment") == 1
    write_calibration(target, target, [entry])
    assert target.read_text() == text


@pytest.mark.parametrize(
    "text",
    [
        TARGET.replace("\n", "\r\n"),
        f"---\n{TARGET}...\n",
        f"# The bench in the hall.\n{{devices: {{b: {{{FIGURES}}}}}}}",
        '{"devices": {"b": {"peak_flops": 1e10, "bandwidth": 1e9, "memory": "4 GiB"}}}',
    ],
)
def test_any_form_of_target_takes_a_calibration_twice(text, target, tmp_path):
    from ruamel.yaml import YAML

    (entry,), path = YAML(typ="safe").load(target)["calibration"]["entries"], tmp_path / "form"
    path.write_text(text)
    entry["hardware"] = load_target(path).devices["b"].digest
    for _ in range(2):
        write_calibration(path, path, [entry])
    assert len(load_target(path).devices["b"].calibrations) == 1
    assert ("# The bench" in text) == ("# The bench" in path.read_text())


def test_refusals_leave_the_target_alone(results, target, tmp_path):
    def refused(*options):
        return refusal(qplan("calibrate", "--target", target, *options))

    text, file = target.read_text(), tmp_path / "r.json"
    assert "a kit is for one machine" in refused("--kit", tmp_path / "kit")
    assert "needs a new folder" in refused("--device", "a", "--kit", tmp_path)
    assert "no such device" in refused("--device", "c")
    assert "no file can be written" in refused("-o", tmp_path / "no/t.yaml")
    assert "is no meter" in refused("--meter", "wall")
    entry = results["entries"][0]
    for change, message in (
        ({"version": 2}, "not version 1 of a kit's results"),
        ({"entries": [{**entry, "hardware": "0"}]}, "is not as .* now states it"),
        ({"entries": [{**entry, "runs": [{**entry["runs"][0], "samples": []}]}]}, "a run has no times"),
        ({"entries": [{**entry, "runs": [{**entry["runs"][0], "heads": {}}]}]}, "entries.0.runs.0"),
        ({"entries": [{**entry, "failure": "it has no GPU"}]}, "nothing was measured: .* no GPU"),
    ):
        file.write_text(json.dumps(results | change))
        assert re.search(message, refused("--results", file))
    assert target.read_text() == text


def test_bench_puts_the_prediction_beside_the_same_request_only(decoder_bundle):
    from qplan.runtime import Bundle
    from qplan.runtime.bench import bench

    folder = decoder_bundle("gpt2", "ort")
    planned = json.loads((folder / "manifest.json").read_text())["prediction"]
    assert f"predicted ~{planned['per_token_s']:.4g}" in run_py(folder, "bench", "--runs", "1").stdout
    assert bench(Bundle(folder), 3, 2, 1)["predicted"] is None
