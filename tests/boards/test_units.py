"""A worker's systemd unit, for each kind of device."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

from qplan.build.emit import deployment
from qplan.runtime.format import manifest
from qplan.runtime.hosts import install


def unit_for(backend, runs_on, folder):
    """Of a host with that one device. Another host has an NVIDIA GPU."""
    places = {"own": (backend, runs_on), "other": ("onnx", "CUDAExecutionProvider")}
    stages = [manifest.StageEntry(name, name, *how, None, "", [], [], [], {}) for name, how in places.items()]
    devices = {name: manifest.DeviceEntry(name, None, 90) for name in places}
    contents = manifest.Manifest(
        [], {}, [], None, stages, {}, {}, deployment=manifest.Deployment({}, devices, [], 0.0, None)
    )
    (folder / "hosts/own").mkdir(parents=True)
    deployment.write_parts(contents, {"own": []}, folder)
    return folder / "hosts/own/qplan-own.service"


@pytest.mark.parametrize(
    ("backend", "runs_on", "groups", "nvidia"),
    [
        ("tvm", "llvm", None, False),
        ("openvino", "CPU", None, False),
        ("openvino", "NPU", "video render", False),
        ("openvino", "GPU.1", "video render", False),
        ("onnx", "QNNExecutionProvider", "video render fastrpc", False),
        ("onnx", "CUDAExecutionProvider:1", "video render", True),
        ("tvm", "nvidia/jetson-orin-nano", "video render", True),
    ],
)
def test_it_may_open_its_own_devices_and_gains_nothing_else(backend, runs_on, groups, nvidia, tmp_path):
    lines = unit_for(backend, runs_on, tmp_path).read_text().splitlines()
    keys = dict(line.split("=", 1) for line in lines if "=" in line)
    assert (keys.get("SupplementaryGroups"), keys["NoNewPrivileges"]) == (groups, "true")
    # As root, and with no harm done on a Jetson, which may lack the program.
    assert keys.get("ExecStartPre", "").startswith("-+") == nvidia == ("nvidia-modprobe -u" in str(keys))


def test_a_group_that_the_machine_lacks_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "grp", SimpleNamespace(getgrnam={"render": ("render",)}.__getitem__))
    text = install._fitted(unit_for("openvino", "NPU", tmp_path).read_text(), tmp_path)
    assert "\nSupplementaryGroups=render\n" in text


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="it needs systemd")
def test_systemd_finds_nothing_wrong_with_a_gpus_unit(tmp_path):
    unit = unit_for("tvm", "cuda", tmp_path)
    unit.write_text(install._fitted(unit.read_text(), tmp_path))
    (python := tmp_path / "host-own/current/venv/bin/python").parent.mkdir(parents=True)
    python.symlink_to(shutil.which("true"))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr
