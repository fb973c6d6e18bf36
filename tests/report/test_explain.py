import json
import os
import shlex
import subprocess
import sys

import pytest
import zoo
from harness import THREE_ENGINES, ZOO, qplan, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from qplan.data.saved import parse_summary
from qplan.report import as_page, as_text
from qplan.report.sections.words import pins
from qplan.runtime.format.manifest import FORMAT, VERSION

from .summaries import SHAPES, saved, summary

MLP = [f"{ZOO}:Mlp", "--input", zoo.Mlp.inputs[0], "--target", THREE_ENGINES]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def manifest(**changes):
    return {"format": FORMAT, "version": VERSION, **saved(devices=2, layers=3, front=5), **changes}


def prose(text):
    return " ".join(text.split())


def test_explain_says_what_compile_and_plan_said_from_the_manifest_alone(tmp_path):
    compiled = json.loads(qplan("compile", *MLP, "--split", "ort", "--json").stdout)
    (tmp_path / "alone").mkdir()
    (tmp_path / "build/manifest.json").rename(tmp_path / "alone/manifest.json")
    explained = json.loads(qplan("explain", "alone", "--json").stdout)
    assert compiled["verification"].pop("error") <= compiled["verification"]["tolerance"]
    passing = ("search", "assumptions", "reused")
    assert explained == {key: item for key, item in compiled.items() if key not in passing}

    text = qplan("explain", "alone").stdout
    assert text == qplan("explain", "alone/manifest.json").stdout
    assert f"within the limit of {compiled['verification']['tolerance']:.1e}" in prose(text)
    assert f"ov is unused: {compiled['unused']['ov']}" in prose(text)

    planned = qplan("plan", *MLP, "--split", "ort", "--explain", "--report", "plan.html").stdout
    start, stop = "Where the layers run", "Memory"
    assert planned[planned.index(start) : planned.index(stop)] == text[text.index(start) : text.index(stop)]
    for said in (prose(planned), (tmp_path / "plan.html").read_text("utf-8")):
        assert "not built or run" in said
        assert "Verification" not in said


def test_explain_imports_no_torch_and_no_engine_and_suits_any_encoding(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps(manifest()))
    command = [sys.executable, "-X", "importtime", "-m", "qplan", "explain", "."]
    done = subprocess.run(command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "latin-1"})
    assert b"###" in done.stdout, done.stderr[-500:]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "onnx", "onnxruntime", "openvino", "tvm", "tvm_ffi"}


def test_a_rejected_plan_is_shown_with_the_options_that_pin_it(decoder_folder, tmp_path):
    (tmp_path / "edge.yaml").write_text(
        "devices:\n"
        "  hot: {backend: onnx, peak_flops: 10 GFLOP/s, bandwidth: 1 GB/s, memory: 1 GB, tdp: 100 W}\n"
        "  cool: {backend: onnx, peak_flops: 1 GFLOP/s, bandwidth: 0.1 GB/s, memory: 1 GB, tdp: 2 W}\n"
        "limits: {power: 40 W}\nobjective: latency\n"
    )
    command = ["plan", decoder_folder("llama"), "--target", tmp_path / "edge.yaml"]
    planned = json.loads(qplan(*command, "--json").stdout)
    assert str(tmp_path) not in json.dumps({**planned, "assumptions": []})
    best = parse_summary(planned).rejected[0]
    assert best.prediction.latency_s < planned["prediction"]["latency_s"]
    text = as_text(parse_summary(planned), width=200)
    assert best.missed[0] in text
    assert "hot alone x over a limit" in text
    assert "cool alone x" not in text
    assert "limits.power" in refusal(qplan(*command, *shlex.split(" ".join(pins(best.plan)))), status=3)
    chosen = " ".join(pins(parse_summary(planned).plan))
    assert json.loads(qplan(*command, *shlex.split(chosen), "--json").stdout)["plan"] == planned["plan"]


def test_the_hand_over_names_the_layers_that_change_device():
    record = saved(devices=3, layers=10)
    record["plan"] = {
        "prefill": [{"device": "igpu", "backend": "onnx", "layers": [0, 10]}],
        "decode": [
            {"device": "cpu", "backend": "tvm", "layers": [0, 4]},
            {"device": "igpu", "backend": "onnx", "layers": [4, 10]},
        ],
    }
    text = prose(as_text(parse_summary(record)))
    assert "Prefill runs on igpu; decode on cpu and igpu." in text
    assert "to the decode stages in ~3 ms," in text
    assert "What changes place: igpu → cpu (layers 0–3)." in text
    assert "hold ~256 MiB twice" in text


def test_a_pool_holds_the_sum_of_its_members_and_their_drafts():
    text = prose(as_text(summary(), width=120))
    assert "~1.02 GiB of 1 GiB" in text  # 784 MiB, and 256 MiB for the draft
    assert "~2.03 GiB of 2 GiB █ weights ~1 GiB ▚ second copy ~256 MiB" in text


@pytest.mark.parametrize("width", [48, 80, 120])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_text_fits_its_width_and_holds_no_control_character(shape, width):
    lines = as_text(summary(**SHAPES[shape]), width).split("\n")
    assert max(map(cell_len, lines)) <= width
    assert all(line.isprintable() for line in lines)


def test_predicted_and_measured_differ_without_colour():
    text = prose(as_text(summary()))
    assert "latency ~1.5 s under load, limit 2 s" in text
    assert "tvm [12.3 ms +400 us] [12.3 ms +400 us] [800 ms]" in text
    assert "KL divergence [0.00123 nats]" in text
    assert "2 stages never ran on the real hardware" in text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("", "damaged"),
        (json.dumps(manifest())[:500], "damaged"),
        ("[" * 100_000, "damaged"),
        ("[]", "not a bundle's manifest"),
        (manifest(version=VERSION + 1), f"format version {VERSION + 1}"),
        (manifest(prediction=None), "damaged ('prediction': "),
        (manifest(limits={"kl": float("nan")}), "NaN is not a number"),
        (manifest(unused={"tpu": ""}), "no device 'tpu'"),
        (manifest(layers=saved(layers=4)["layers"]), "do not run each layer once"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_missing_damaged_or_newer_bundle_gets_one_message(content, message, tmp_path):
    if content is not None:
        (tmp_path / "manifest.json").write_text(content if isinstance(content, str) else json.dumps(content))
    for options in ([], ["--json"]):
        assert message in refusal(qplan("explain", ".", *options))


def paths(value, path=()):
    yield path
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield from paths(item, (*path, key))


@settings(max_examples=60)
@given(
    st.sampled_from(list(paths(saved(devices=2, layers=3, front=1)))[1:]),
    st.sampled_from([None, "", "\x1b", [], {}, 0, -1, 1e-320, 1e29, 1e300, 10**400]),
)
def test_any_one_edit_is_refused_or_explained(path, value):
    edited = holder = json.loads(json.dumps(saved(devices=2, layers=3, front=1)))
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    try:
        read = parse_summary(edited)
    except ValueError:
        return
    assert "\x1b" not in as_text(read) + as_page(read)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "absent"], "absent: No such file"),
        (["explain", ZOO], "qplan plan MODEL --explain"),
        (["plan", "absent.pt", "--report", "edge.yaml"], "ends in .html"),
        (["plan", "absent.pt", "--report", "absent/plan.html"], "there is no folder absent"),
        (["plan", "absent.pt", "--explain", "--json"], "drop one"),
    ],
)
def test_a_slip_is_refused_before_any_planning(arguments, message):
    assert message in refusal(qplan(*arguments))
