"""requirements.txt on each kind of system. test_python_310.py installs one."""

import itertools
import subprocess
import zipfile
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from qplan import templates
from qplan.runtime.format.requirements import requirements_on
from qplan.runtime.hosts.pack import Wheels
from qplan.templates.requirements import requirements_in

LINES = ["numpy>=2.2", "onnxruntime-gpu[cuda,cudnn]~=1.32.0", "openvino~=2026.5.1", "pillow>=13"]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "requirements.txt").write_text(templates.render("requirements.txt", requirements=LINES))
    return tmp_path / "requirements.txt"


@pytest.mark.parametrize(
    ("python", "machine"), [*itertools.product(("3.9", "3.10", "3.11", "3.14"), ("x86_64", "aarch64"))]
)
def test_each_system_gets_one_release_of_each_package_as_pip_would_choose(python, machine, file):
    system = {"python_version": python, "platform_machine": machine, "sys_platform": "linux"}
    every = [Requirement(line) for line in file.read_text().splitlines() if line and line[0] != "#"]
    chosen = [(r.name, r.specifier) for r in every if not r.marker or r.marker.evaluate(system)]
    assert [(r.name, r.specifier) for r in map(Requirement, requirements_on(file, python, machine))] == chosen
    on_jetpack_6 = machine == "aarch64" and python in ("3.9", "3.10")
    wanted = ["numpy", *["onnxruntime-gpu"] * (not on_jetpack_6), "openvino", "pillow"]
    assert sorted(name for name, _ in chosen) == wanted


def test_the_compiler_reads_back_what_it_wrote(file):
    assert requirements_in(file) == LINES


def test_wheels_are_those_of_the_boards_python(file, monkeypatch):
    needs = {
        "tomli>=1.1": '< "3.11"',
        "old": "<'3.10'",
        "edge": '<= "3.10"',
        "test": '< "3.11" and extra == "x"',
    }
    (file.parent / "wheels").mkdir()
    with zipfile.ZipFile(file.parent / "wheels/a.whl", "w") as wheel:
        lines = (f"Requires-Dist: {name}; python_version {when}\n" for name, when in needs.items())
        wheel.writestr("a-1.dist-info/METADATA", "".join(lines))
    commands = []
    monkeypatch.setattr(subprocess, "run", lambda c, **_: commands.append(c) or SimpleNamespace(returncode=0))
    Wheels("3.10", {"": "aarch64"}).download("runner", file.parent)
    asked = commands[-1][commands[-1].index("wheels") + 1 :]
    assert asked == [*requirements_on(file, "3.10", "aarch64"), "edge", "tomli>=1.1"]
