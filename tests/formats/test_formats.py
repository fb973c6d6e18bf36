"""What every release wrote must still open. A released version's files never change."""

import dataclasses
import hashlib
import json
import platform
import re
import shutil
import tarfile
from pathlib import Path

import jsonschema
import pytest
from harness import qplan, refusal, run_py
from ruamel.yaml import YAML
from torch import nn

import qplan as api
from qplan.build.autotune import lock
from qplan.runtime.cli import main as runner
from qplan.runtime.format import manifest
from qplan.target import calibration, load_target

HERE = Path(__file__).parent
BUNDLES = ("decoder", "int4", "encoder-decoder", "vision")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundles hold x86 code")


@pytest.fixture(scope="module", params=sorted(path.parent.name for path in HERE.glob("*/target.yaml")))
def release(request, tmp_path_factory):
    folder = shutil.copytree(HERE / request.param, tmp_path_factory.mktemp("formats") / request.param)
    with tarfile.open(folder / "bundles.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def test_this_version_has_its_fixtures():
    assert ".dev" in api.__version__ or (HERE / api.__version__).is_dir(), "run scripts/freeze-formats"


def test_a_target_means_what_it_did(release):
    target = load_target(release / "target.yaml")
    board, npu = target.devices["board"], target.devices["npu"]
    assert (board.backend, board.memory_bytes, board.bandwidth_bytes_s) == ("onnx", 2**31, 8e9)
    assert (npu.peak_flops["int8"], npu.chunk, npu.lacks, npu.pool) == (4e12, 16, {"embedding"}, "soc")
    assert (target.links[0].bandwidth_bytes_s, target.limits.power_w) == (125e6, 90)
    schema = json.loads(qplan("schema", "target").stdout)
    for name in ("target.yaml", "calibrated.yaml"):
        jsonschema.validate(YAML(typ="safe").load(release / name), schema)


def test_a_calibration_is_used_with_its_own_releases_and_noted_with_others(release, monkeypatch):
    def planned(engine):
        monkeypatch.setattr(calibration, "engine_of", lambda _: engine)
        return api.plan(nn.Sequential(nn.Linear(8, 8)), target=file, split="board", lock=None)

    file = release / "calibrated.yaml"
    (entry,) = YAML(typ="safe").load(file)["calibration"]["entries"]
    assert planned(entry["engine"]).prediction.basis == "calibrated"
    with pytest.raises(api.NoPlanError, match="stale"):
        planned("onnx 99, qplan 99")
    ungated = re.sub("(?m)^limits.*", "", file.read_text("utf-8"))
    (file := release / "ungated.yaml").write_text(ungated, "utf-8")
    later = planned("onnx 99, qplan 99")
    assert later.prediction.basis == "datasheet" and any("not used" in note for note in later.notes)


def test_a_lock_keeps_its_figures(release):
    stored, read = json.loads((release / "qplan.lock").read_text()), lock.read(release / "qplan.lock")
    assert read.machines[0].flops == stored["machines"][0]["flops"]
    seconds = stored["entries"][0]["measured"]["onnx"]["phases"]["forward"]["seconds"]
    assert read.entries[0].measured["onnx"].timing.phases["forward"].seconds == seconds


@pytest.mark.parametrize("name", ["plan.json", *(f"bundles/{name}" for name in BUNDLES)])
def test_it_is_explained_and_compared(release, name):
    assert "predicted" in qplan("explain", release / name).stdout
    assert api.diff(release / name, release / name, {"all": 0}).passed
    others = {each.name for each in api.diff(release / "bundles/int4", release / name).differences}
    assert ("workload.weights" in others) == (name != "bundles/int4")


@on_x86
@pytest.mark.parametrize("name", BUNDLES)
def test_todays_runner_gives_a_bundles_known_answer(release, name, capsys):
    folder = release / "bundles" / name
    assert runner(folder, ["check"]) == 0
    assert "the known input gives PyTorch's answer" in capsys.readouterr().out
    schema = json.loads(qplan("schema", "manifest").stdout)
    migrated = {"version": manifest.VERSION, **dataclasses.asdict(manifest.read_manifest(folder))}
    stored = json.loads((folder / "manifest.json").read_text())
    for each in (stored, json.loads(json.dumps(stored | migrated))):
        jsonschema.Draft202012Validator(schema).validate(each)


@pytest.mark.parametrize(
    ("name", "task", "kinds"),
    [
        ("decoder", "causal_lm", ["full"] * 2),
        ("encoder-decoder", "seq2seq", ["full"] * 2 + ["cross"] * 4),
        ("vision", "forward", []),
    ],
)
def test_a_manifest_names_its_task_and_its_states(release, name, task, kinds):
    found = manifest.read_manifest(release / "bundles" / name)
    assert (found.task, [spec.kind for spec in found.caches]) == (task, kinds)
    if name == "decoder":
        planned = json.loads((release / "bundles/decoder/manifest.json").read_text())["memory"].values()
        held = sum(spec.bytes_at(found.max_context) for spec in found.caches)
        assert held == sum(device["cache"] for device in planned)


@pytest.mark.parametrize(
    ("name", "key", "place"),
    [
        ("decoder", "head_size", r"stages\[0\]"),
        ("decoder", "max_context", "the model"),
        ("encoder-decoder", "start_id", "encoder"),
        ("vision", "range", "images"),
    ],
)
def test_an_edited_manifest_is_not_sealed_anew_by_its_migration(release, name, key, place, tmp_path):
    text = (release / "bundles" / name / "manifest.json").read_text()
    (tmp_path / "manifest.json").write_text(re.sub(rf'("{key}": )[\d.]+', r"\g<1>77", text))
    with pytest.raises(api.BundleError, match=f"it is damaged .{place} is not as compiled"):
        api.load(tmp_path)


def test_a_convolution_that_posed_as_a_cache_becomes_convolution_state(release, tmp_path):
    """No frozen bundle has one, so this adds one as version 1 wrote it."""
    stored = json.loads((release / "bundles/decoder/manifest.json").read_text())
    if stored["version"] != 1:
        pytest.skip("only version 1 had that form")
    stage = stored["stages"][0]
    stage["caches"].append(
        {"key": "c", "kv_heads": 1, "head_size": 3, "window": 3, "lags": [2, 1], "width": 5}
    )
    sealed = [stage[key] for key in ("backend", "file", "inputs", "outputs", "caches", "options")]
    stage["seal"] = hashlib.sha256(json.dumps(sealed, sort_keys=True).encode()).hexdigest()[:16]
    (tmp_path / "manifest.json").write_text(json.dumps(stored))
    found = manifest.read_manifest(tmp_path)
    assert found.stages[0].caches[-1].layout(7) == {"c.rows": (7, 5)}
    assert (len(found.stages[0].kv_caches), found.rewind) == (1, 128)


@on_x86
def test_a_bundle_loads_and_its_own_runner_runs(release):
    expected = json.loads((release / "bundles/expected.json").read_text())
    with api.load(release / "bundles/vision") as vision, api.load(release / "bundles/decoder") as decoder:
        scores = {guess.label: guess.score for guess in vision.classify(release / "bundles/image.png")}
        assert scores == pytest.approx(expected["scores"], abs=1e-3)
        assert decoder.generate(expected["prompt"], max_new_tokens=6).ids == expected["ids"]
        assert decoder.generate([{"role": "user", "content": "Hi"}]).text
    options = ["--ids", ",".join(map(str, expected["prompt"])), "--max-new-tokens", 6, "--json"]
    assert (
        json.loads(run_py(release / "bundles/decoder", "generate", *options).stdout)["ids"] == expected["ids"]
    )


@pytest.mark.parametrize(
    ("name", "line", "command"),
    [
        ("target.yaml", "version: ", "plan model.pt --target"),
        ("calibrated.yaml", " +version: ", "plan model.pt --target"),
        ("qplan.lock", ' +"version": ', "plan model.pt --lock"),
        ("plan.json", ' "version": ', "explain"),
        ("bundles/vision/manifest.json", ' "version": ', "explain"),
        ("bundles/vision/manifest.json", ' "version": ', "load"),
    ],
)
def test_a_newer_format_is_refused_by_name(release, name, line, command, tmp_path):
    key = '\\g<1>99,\n"new_key": 1' if '"' in line else "\\g<1>99\n\\g<2>new_key: 1"
    text, count = re.subn(rf"(?m)^((?=( *)){line})\d+", key, (release / name).read_text("utf-8"), count=1)
    (newer := tmp_path / Path(name).name).write_text(text, "utf-8")
    assert count == 1
    if command == "load":
        with pytest.raises(api.BundleError) as refused:
            api.load(tmp_path)
    message = str(refused.value) if command == "load" else refusal(qplan(*command.split(), newer))
    assert message.startswith(str(newer)) and re.search(r"reads version \d", message)
    assert re.search(r"(version|not) 99\b", message)
