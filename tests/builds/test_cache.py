"""What a rebuild reuses, and that the bundle is then what a build without the cache gives."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import building
import pytest
import torch
from building import build, hashes, summary_of
from harness import qplan, refusal, source

from qplan.build.autotune import timing, tuner
from qplan.build.cache import environment
from qplan.build.cache.model_files import ModelFiles
from qplan.build.cache.store import CacheMiss, Store, default_folder
from qplan.runtime import Bundle
from qplan.system import cpu
from qplan.target import machine


def as_without_the_cache(options):
    build({**options, "output": "plain", "build_cache": False})
    return hashes("build") == hashes("plain")


def test_moving_a_boundary_emits_only_the_stages_beside_it_and_verifies_again(monkeypatch):
    options, steps = {"weights": "int8", "split": "a:1,b:1,c"}, []
    assert build(options) == []
    moved = {**options, "split": "a:1,b:2,c"}
    assert build({**moved, "progress": steps.append}) == ["quantisation", "stage a.0-1"]
    assert sum("emitting" in step for step in steps) == 2 and "verifying against PyTorch" in steps
    assert as_without_the_cache(moved)
    assert build(options) == ["bundle"]


def test_new_weights_in_one_layer_emit_only_its_stage():
    build(options := {"split": "a:3,b"})
    building.save_model(last=7)
    assert build(options) == ["stage a.0-3"]
    assert as_without_the_cache(options)


def test_every_input_is_in_the_key(monkeypatch):
    def edit(old, new):
        return lambda: Path("board.yaml").write_text(Path("board.yaml").read_text().replace(old, new))

    options, stage = {}, "stage a.0-4"
    build()
    for change, reused in [
        (lambda: os.utime("model.pt", (0, 0)), ["bundle"]),
        (edit("50 G", "60 G"), [stage]),
        (edit("a: {", "a: {threads: 1, "), []),
        (lambda: options.update(objective="energy"), [stage]),
        (lambda: options.update(seed=1), [stage]),
        (lambda: options.update(inputs=["x=float32[batch:1..5,16]"]), []),
        (lambda: monkeypatch.setattr(cpu, "flags", lambda: {"mmx"}), []),
        (lambda: monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2"), []),
    ]:
        change()
        assert build(options) == reused


def test_qplans_source_and_the_installed_packages_are_in_the_key(monkeypatch, tmp_path):
    def digest():
        return environment._software.__wrapped__()

    assert {"passes/trace.py", "templates/run.py.j2", "target/catalogue/presets.yaml"} < {
        *environment.source_files()
    }
    (record := tmp_path / "site/engine-1.0.dist-info/RECORD").parent.mkdir(parents=True)
    seen = {environment._software(), digest()}
    monkeypatch.setattr(environment, "_import_folders", lambda: [tmp_path / "site"])
    monkeypatch.setattr(environment, "source_files", lambda: {"pass.py": tmp_path / "pass.py"})
    for file, text in [
        (record, "a"),
        (record, "b"),
        (tmp_path / "pass.py", "a"),
        (tmp_path / "pass.py", "b"),
    ]:
        file.write_text(text)
        seen.add(digest())
    assert len(seen) == 5
    assert "has changed since this process began" in summary_of({})["assumptions"][-1]
    assert not Store(default_folder()).usage()[1]


def test_a_library_that_runs_from_a_checkout_is_in_the_key(monkeypatch, tmp_path):
    (file := tmp_path / "checkout/some_engine/__init__.py").parent.mkdir(parents=True)
    file.write_text("")
    monkeypatch.syspath_prepend(tmp_path / "checkout")
    monkeypatch.setattr(environment, "_LIBRARIES", ("some_engine",))
    before = environment._software.__wrapped__()
    file.write_text("edited = True")
    assert environment._software.__wrapped__() != before
    assert environment._checkout("torch") == []  # its RECORD speaks for it


def test_labels_from_a_pipe_are_read_in_every_build():
    torch.save(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 2)), "model.pt")
    for labels in (["cat", "dog"], ["dog", "cat"]):
        reader, writer = os.pipe()
        os.write(writer, "\n".join(labels).encode())
        os.close(writer)
        summary_of(
            {"inputs": "x=float32[1,3,2,2]", "preprocess": "resize=2x2", "labels": f"/dev/fd/{reader}"}
        )
        os.close(reader)
        assert json.loads(Path("build/labels.json").read_text()) == labels


def test_one_process_compiles_a_script_as_it_is_now(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    script = (
        "import torch, edited_size as s\nnet = lambda: torch.nn.Sequential(torch.nn.Linear(16, s.N + {}))"
    )
    for more, size in ((1, 2), (2, 2), (2, 10)):
        Path("edited_net.py").write_text(script.format(more))
        Path("edited_size.py").write_text(f"N = {size}")
        summary_of({"model": "edited_net.py:net"})
        assert Bundle("build").infer(x=torch.zeros(1, 16).numpy())["output"].shape == (1, size + more)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "~old/model.pt"}, "no such file or folder"),
        ({"model": "a" * 300 + ".pt"}, "File name too long; check the path"),
        ({"samples": "a" * 300, "weights": "int8"}, "File name too long; check the path"),
        ({"dump_dir": "build/graphs"}, "give --dump-dir another folder"),
        ({"output": "loop"}, "choose another folder"),
    ],
)
def test_a_path_that_cannot_serve_is_refused(options, message):
    Path("loop").symlink_to("loop")
    assert message in build(options) and not Path("build").exists()


def test_every_path_may_begin_with_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert build({"model": "~/model.pt", "target": "~/board.yaml", "output": "~/mine"}) == []
    assert qplan("diff", "~/mine", "mine").exit_code == 0 and not Path("~").exists()


def test_a_model_that_changes_during_its_build_is_not_kept():
    build({"progress": lambda step: "loading" in step and building.save_model(seed=1)})
    building.save_model()
    assert build() == []


def test_each_shard_is_in_the_key():
    Path("weights.index.json").write_text(json.dumps({"weight_map": {"a": "one.bin", "b": "two.weights"}}))
    for name in ("one.bin", "two.weights", "net.py"):
        Path(name).touch()
    for name in ("one.bin", "weights.index.json", "."):
        found = ModelFiles.of(source(name, model_class="net.py:Net")).sha256
        assert {"one.bin", "two.weights", "weights.index.json", "net.py"} <= found.keys()


def test_a_module_in_memory_is_traced_again_and_its_stages_reused():
    module = torch.nn.Sequential(torch.nn.Linear(16, 4))
    assert [build({"model": module}) for _ in range(2)] == [[], ["stage a.0-1"]]
    module[0].bias.data += 1
    assert build({"model": module}) == []


def test_the_lock_file_overrules_the_cache_and_is_written_from_it(monkeypatch):
    def run_trial(program, layers, pieces, candidates, workload):
        return {"onnx": timing.summarise([{"forward": seconds.pop()}])}, {}

    seconds, options = [3.0, 1.0], {"target": None, "split": None}
    monkeypatch.setattr(tuner, "run_trial", run_trial)
    monkeypatch.setattr(machine, "_measure", lambda *_: (len(seconds) * 1e10,) * 4)
    monkeypatch.setattr(machine, "_measure_peaks", lambda _: {})
    build(options)
    first, kept = hashes("build"), Path("qplan.lock").read_text()
    Path("qplan.lock").unlink()
    assert (build(options), Path("qplan.lock").read_text()) == (["bundle"], kept)

    assert "bundle" not in build({**options, "remeasure": True})
    assert not seconds and hashes("build") != first
    assert json.loads(Path("qplan.lock").read_text())["machines"][0]["flops"] == 1e10
    Path("qplan.lock").write_text(kept.replace('"seconds": 1.0', '"seconds": 2.0'))
    assert "bundle" not in build(options)
    Path("qplan.lock").write_text(kept)
    build(options)
    assert hashes("build") == first

    # An idle device is not timed, but its figures count once the lock file has some.
    Path("board.yaml").write_text(building.BOARD + "  cpu: {}\n")
    assert [build({"lock": None}) == ["bundle"] for _ in range(2)] == [False, True]
    assert "bundle" not in build()


@pytest.mark.parametrize("part", ["entries", "blobs"])
def test_damage_is_noticed_and_mended(part):
    build(options := {"weights": "int8"})
    whole = hashes("build")
    for path in (default_folder() / part).iterdir():
        if content := path.read_bytes():
            path.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    shutil.rmtree("build")
    again = summary_of(options)
    assert again["reused"] == []
    assert "it held a damaged entry" in again["assumptions"][-1] and hashes("build") == whole
    assert build({**options, "output": "next"}) == ["bundle"]
    assert hashes("next") == whole


def test_a_rebuild_mends_an_edited_bundle_and_renews_a_whole_one():
    build()
    whole = hashes("build")
    Path("build/run.py").write_text("edited")
    assert (build(), hashes("build")) == (["bundle"], whole)
    os.utime("build/manifest.json", (0, 0))
    assert build() == ["bundle"] and Path("build/manifest.json").stat().st_mtime > 0


def test_a_stage_that_fails_verification_is_not_kept():
    with pytest.raises(ZeroDivisionError):
        build({"progress": lambda step: "verifying" in step and 1 / 0})
    assert build() == []


def test_a_cache_that_cannot_be_written_is_a_note(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("model.pt").absolute()))
    assert "some of this build is not kept" in summary_of({})["assumptions"][-1]


def test_the_least_recently_used_entries_go_first():
    store = Store(default_folder())
    store.set_limit(25_000)
    for age, name in enumerate("ab"):
        store.put("stage", name, None, {"own": name.encode() * 8000, "shared": bytes(5000)})
        os.utime(store.folder / f"entries/stage-{name}", (age, age))
    first, second = store.get("stage", "b"), store.get("stage", "a")
    os.utime(store.folder / "entries/stage-b", (1, 1))
    store.put("stage", "c", None, {"own": b"c" * 8000})
    store.put("stage", "d", None, {"own": b"d" * 30_000})
    assert [name for name in "abcd" if store.get("stage", name)] == ["a", "c"]
    assert store.read(second) == {"own": b"a" * 8000, "shared": bytes(5000)}
    with pytest.raises(CacheMiss):
        store.read(first)
    assert len(store.notes) == 1 and "raise `qplan cache limit`" in store.notes[0]


def test_the_command_shows_clears_and_limits():
    def shown():
        return json.loads(qplan("cache", "--json").stdout)

    command = ["compile", "model.pt", "--input", building.X, "--target", "board.yaml"]
    qplan(*command, "--no-build-cache")
    assert shown()["bytes"] == 0 and not default_folder().exists()
    qplan(*command)
    assert "entries: quantisation 0, stage 1, bundle 1" in qplan("cache").stdout
    qplan("cache", "limit", "100KiB")
    assert 0 < shown()["bytes"] <= shown()["limit_bytes"] == 102400
    assert "freed" in qplan("cache", "clear").stdout and shown()["bytes"] == 0
    assert "needs a unit" in refusal(qplan("cache", "limit", "5"))
    qplan("cache", "limit", "0")
    qplan(*command)
    assert shown()["bytes"] == 0 and "off" in qplan("cache").stdout


def test_the_manifest_names_its_inputs_and_tools():
    build()
    record = json.loads(Path("build/manifest.json").read_text())["build"]
    model, target = (
        hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in ("model.pt", "board.yaml")
    )
    assert (record["inputs"]["model"], record["inputs"]["target"]) == ({"model.pt": model}, {"file": target})
    assert record["tools"]["torch"] == torch.__version__ and "onnxruntime" in record["tools"]


def test_what_a_process_built_earlier_leaves_no_trace():
    """OpenVINO numbers its nodes through the life of a process."""
    Path("board.yaml").write_text(building.BOARD.replace("onnx", "openvino"))
    build()
    assert as_without_the_cache({})
