"""What takes other processes: another environment, a model's own code, a kill, a full disk, a race."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import building
import numpy as np
import pytest
import torch
from building import build, build_until, hashes, litter
from harness import THREE_ENGINES

from qplan.build.cache.store import Store, default_folder

NEW = {"split": "a:2,b", "weights": "int8"}
NET = """
import torch
from parts import sizes
{imports}

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, sizes.OUT)
        {init}

    def forward(self, x):
        with open("gain.txt") as file:
            return super().forward(x) * float(file.read())

if __name__ == "__main__":
    import os, pandas
    print(os.environ)
"""
SCRIPT = {"model": "net.py:Net"}


def write_net(imports="", init=""):
    Path("net.py").write_text(NET.format(imports=imports, init=init))
    Path("parts").mkdir()
    Path("parts/__init__.py").touch()
    Path("parts/sizes.py").write_text("OUT = 4")
    Path("gain.txt").write_text("2")


def test_another_folder_and_environment_give_the_same_bytes(forks, decoder_folder, tmp_path, monkeypatch):
    """Lossy, on all three engines, for this machine."""
    options = {"model": decoder_folder("llama"), "inputs": None, "target": THREE_ENGINES, "max_kl": 10}
    options |= {"split": "ort:2,ov:3,tvm", "weights": "int4"}
    assert build(options) == []
    first, lock = hashes("build"), Path("qplan.lock").read_text()

    monkeypatch.chdir(shutil.copytree(Path.cwd(), tmp_path / "else where", ignore=lambda *_: ["build"]))
    model = shutil.copytree(options["model"], Path("models", options["model"].name))
    options |= {"model": model, "target": shutil.copy(THREE_ENGINES, "mine.yaml")}
    assert forks.run(build, {**options, "output": "whole"}) == ["bundle"]
    next(default_folder().glob("entries/bundle-*")).unlink()
    assert len(build({**options, "output": "parts"})) == 4
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "no probe"))
    assert forks.run(build, {**options, "output": "cold"}) == []
    assert first == hashes("whole") == hashes("parts") == hashes("cold")
    assert Path("qplan.lock").read_text() == lock
    assert not list((tmp_path / "no probe").glob("qplan/cpu-*"))
    modes = [{path.name: path.stat().st_mode for path in Path(out).rglob("*")} for out in ("whole", "cold")]
    assert modes[0] == modes[1] and modes[0]["run.py"] & 0o777 == 0o700


def test_the_number_of_cpus_changes_nothing(forks):
    """Wide enough for PyTorch to share its sums and its Cholesky factors among threads."""
    building.save_model(width=512)
    np.savez("samples.npz", x=np.random.default_rng(0).standard_normal((24, 16), np.float32))
    options = {"weights": "int4", "samples": "samples.npz", "build_cache": False}
    assert build(options) == forks.run(building.build_on_one_cpu, {**options, "output": "one"}) == []
    assert hashes("build") == hashes("one")


def test_an_unchanged_rebuild_imports_no_torch(forks):
    code = (
        "import sys; from qplan.cli import main; main(standalone_mode=False);"
        "print({'torch', 'numpy', 'onnxruntime', 'rich'} & sys.modules.keys())"
    )
    forks.run(build)
    command = ["compile", "model.pt", "--input", building.X, "--target", "board.yaml", "--split", "a"]
    done = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, text=True)
    assert "from the build cache: bundle" in done.stdout, done.stderr
    assert done.stdout.endswith("set()\n")


def test_whatever_a_models_code_imports_or_reads_is_in_its_key(forks):
    write_net(
        "try:\n    from local import BIAS\nexcept ImportError:\n    BIAS = 0",
        'self.bias.data = torch.load("bias.pt") + BIAS',
    )
    torch.save(torch.zeros(4), "bias.pt")
    assert forks.run(build, SCRIPT) == []
    assert forks.run(build, SCRIPT) == ["bundle"]
    known = [hashes("build")["check.npz"]]
    for change in (
        lambda: Path("gain.txt").write_text("3"),
        lambda: torch.save(torch.ones(4), "bias.pt"),
        lambda: Path("local.py").write_text("BIAS = 5"),
        lambda: Path("parts/sizes.py").write_text("import torch; OUT = 4; torch.manual_seed(1)"),
    ):
        change()
        assert forks.run(build, SCRIPT) == []
        known.append(hashes("build")["check.npz"])
    assert len(set(known)) == len(known)


@pytest.mark.parametrize(
    ("imports", "init", "reason"),
    [
        ("from os import getenv", "", "net.py uses getenv"),
        ("import safetensors", "", "its code imports safetensors"),
        ("import subprocess", "subprocess.run('true')", "its code calls subprocess.Popen"),
        ("import building", "", "building.py was imported before this build"),
    ],
)
def test_code_that_cannot_be_followed_is_run_every_time(forks, imports, init, reason):
    write_net(imports, init)
    forks.run(build, SCRIPT)
    again = forks.run(building.summary_of, SCRIPT)
    assert again["reused"] == ["stage a.0-1"]  # its random weights were seeded
    assert f"every build traces it again, as {reason}" in again["assumptions"][-1]


def test_a_trusted_pickle_is_keyed_by_the_modules_that_it_names(forks):
    Path("scaled.py").write_text(
        "import torch\nclass Scaled(torch.nn.Module):\n  forward = lambda _, x: 2 * x"
    )
    trusted = {"model": "scaled.pt", "trust": True}
    forks.run(building.save_instance, "scaled", "Scaled")
    assert [forks.run(building.build_from_here, trusted) for _ in range(2)] == [[], ["bundle"]]
    Path("scaled.py").write_text(Path("scaled.py").read_text().replace("2 *", "30 *"))
    assert forks.run(building.build_from_here, trusted) == []


@pytest.fixture
def moments(forks):
    """Of a build that replaces `old` with `new`, and writes a lock file. A loop counts a few times only."""
    forks.run(build, {"output": "old"})
    shutil.copytree(default_folder(), "cache")
    Path("board.yaml").write_text(building.BOARD.replace(", memory: 1 GiB", ""))
    shutil.copytree("old", "build")
    found = forks.run(build_until, NEW)
    Path("build").rename("new")
    last = dict(found)
    return [[site, count] for site, count in found if count in (1, (last[site] + 1) // 2, last[site])]


def start_again():
    for source, folder in (("old", "build"), ("cache", default_folder())):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(source, folder)
    Path("qplan.lock").unlink()


def test_a_compile_killed_at_any_of_20_moments_leaves_the_bundle_and_the_cache_usable(forks, moments):
    old, new, left = hashes("old"), hashes("new"), []
    moments = [each for each in moments if "target.machine" not in each[0]]  # the probe ran only once
    for moment in [*random.Random(0).sample(sorted(moments), 19), moments[-1]]:
        start_again()
        assert forks.run(build_until, NEW, moment) == "killed", moment
        left.append([old, new].index(hashes("build")))
        assert isinstance(forks.run(build, NEW), list), moment
        assert (hashes("build"), litter()) == (new, []), moment
    assert set(left) == {0, 1}


def test_litter_does_not_grow_with_each_kill(forks, moments):
    start_again()
    site = next(site for site, _ in moments if "store" in site and "rename" in site)
    for seed in range(3):
        building.save_model(seed=seed + 1)
        assert forks.run(build_until, NEW, [site, 2]) == "killed"
        assert len(list(Path().glob(".*"))) <= 1 and 0 < len(litter()) <= 8


def test_a_disk_that_fills_at_any_moment_costs_at_most_that_build(forks, moments):
    old, new, failed = hashes("old"), hashes("new"), set()
    writes = [each for each in moments if each[0].endswith("open") and each[1] == 1]
    parts = ("cache.store", "backends", "emit.write", "file_lock")  # the last opens the lock file's draft
    for moment in ([each for each in writes if part in each[0]][-1] for part in parts):
        start_again()
        outcome = forks.run(build_until, NEW, moment, "full")
        failed.add(refused := isinstance(outcome, str))
        assert not refused or "No space left on device; free some space" in outcome
        assert (hashes("build"), litter()) == (old if refused else new, []), moment
        assert isinstance(forks.run(build, NEW), list)
        assert hashes("build") == new
    assert failed == {True, False}


def test_a_real_disk_that_is_too_small_for_the_bundle_or_for_the_cache(forks):
    forks.run(build, {"output": "old"})
    forks.run(build, {**NEW, "output": "new"})
    old, new = hashes("old"), hashes("new")
    pages = sum(-(-path.stat().st_size // 4096) for path in Path("new").rglob("*") if path.is_file())
    results = forks.run(building.build_on_small_disks, NEW, [0, 4096 * pages // 2, 4096 * pages * 3 // 2])
    if results is None:
        pytest.skip("this user cannot mount a tmpfs")
    assert [left for _, left, _, _ in results] == [old, old, new]
    assert all("free some" in outcome for outcome, *_ in results[:2])
    assert all((strays, later) == ([], new) for _, _, strays, later in results)


def test_parallel_builds_share_a_small_cache_an_output_and_a_lock(forks):
    Path("board.yaml").write_text(building.BOARD.replace(", memory: 1 GiB", ""))
    splits = ["a:1,b", "a:2,b", "a:1,b", "a:2,b"]
    for split in splits[:2]:
        forks.run(build, {"split": split, "output": split, "build_cache": False, "lock": None})
    limit = sum(path.stat().st_size for path in Path(splits[0]).rglob("*")) + 20_000
    Store(default_folder()).set_limit(limit)  # so that they evict each other's
    outputs = ["shared", "shared", "first", "second"]
    calls = [(build, {"split": split, "output": out}) for split, out in zip(splits, outputs, strict=True)]
    assert all(isinstance(outcome, list) for outcome in forks.together(calls))
    assert [hashes("first"), hashes("second")] == [*map(hashes, splits[:2])]
    assert hashes("shared") in map(hashes, splits[:2])
    assert len(json.loads(Path("qplan.lock").read_text())["machines"]) == 1
    assert Store(default_folder()).usage()[0] <= limit and not litter()
