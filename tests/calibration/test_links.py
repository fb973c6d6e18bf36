import contextlib
import json
import socket
import subprocess
import sys

import numpy
import pytest
import torch
from calibrations import FIGURES, feed
from fleet import loopback
from harness import qplan, refusal, run_py
from pytest import approx

from qplan.planner.constants import CONSTANTS
from qplan.planner.cost.topology import Topology
from qplan.runtime.calibration.kit import other_releases
from qplan.runtime.links import DIRECT_PORTS
from qplan.target import load_target


@contextlib.contextmanager
def echo(kit, *options):
    command = [sys.executable, kit / "run.py", "echo", "--host", "far", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "echoing at" in process.stderr.readline()
            yield
        finally:
            process.terminate()


@pytest.fixture
def linked(tmp_path):
    address = loopback("far")["far"]
    (path := tmp_path / "t.yaml").write_text(
        f"hosts: {{far: {{address: '{address}'}}}}\n"
        f"devices: {{a: {{{FIGURES}}}, b: {{host: far, {FIGURES}}}}}\n"
        "links: [{between: [a, far], bandwidth: 1 Mbit/s, latency: 1 s}]\n"
    )
    assert qplan("calibrate", "--target", path, "--links", "--kit", tmp_path / "kit").exit_code == 0
    return path


def test_a_timed_link_replaces_the_stated_one_until_its_host_moves(linked, tmp_path):
    kit, keys = tmp_path / "kit", tmp_path / "keys"
    run_py(kit, "keygen", keys)
    with echo(kit, "--keys", keys):
        found = json.loads(run_py(kit, "links", "--keys", keys).stdout)
        assert "keys" in refusal(run_py(kit, "links"))
    (link,) = found["links"]
    assert len(link["trips"]) >= 2 and all(seconds > 0 for _, seconds in link["trips"])
    assert len(link["exchanges"]) >= 2 and all(seconds > 0 for _, seconds in link["exchanges"])
    link["trips"] = [(size, 0.005 + size / 12.5e6) for size, _ in link["trips"]]
    exchanges = [(size, 0.004 + size / 25e6) for size, _ in link.pop("exchanges")]
    assert "from the runner to far: 100 Mbit/s, 5 ms" in feed(linked, found).stdout  # as the first release's
    topology = Topology(load_target(linked))
    assert topology.routes["a", "b"] == approx((12.5e6, 0.005))
    assert topology.exchange("ab", CONSTANTS) == approx((12.5e6, 0.005), rel=0.05)
    link["exchanges"] = exchanges
    assert "for a group's exchange, 200 Mbit/s, 4 ms" in feed(linked, found).stdout
    assert Topology(load_target(linked)).exchange("ab", CONSTANTS) == approx((25e6, 0.004))

    linked.write_text(linked.read_text().replace("address: '127.0.0.1", "address: '127.0.0.2"))
    moved = load_target(linked)
    assert Topology(moved).routes["a", "b"].latency_s == 1 and any(
        "other addresses" in n for n in moved.notes
    )
    assert "make a new kit" in refusal(feed(linked, found))

    torch.save(torch.nn.Sequential(torch.nn.Linear(8, 8)), model := tmp_path / "m.pt")
    linked.write_text(f"{linked.read_text()}limits: {{latency: 60 s}}")
    command = ["plan", model, "--input", "input=float32[1,8]", "--target", linked, "--split"]
    assert "time the link again" in refusal(qplan(*command, "b"), 3) and qplan(*command, "a").exit_code == 0


def test_a_link_whose_direct_port_is_taken_is_timed_without_the_exchange(linked, tmp_path):
    port = int(load_target(linked).hosts["far"].rpartition(":")[2]) + DIRECT_PORTS
    with socket.create_server(("127.0.0.1", port)), echo(tmp_path / "kit"):
        done = run_py(tmp_path / "kit", "links")
    assert f"cannot listen on 127.0.0.1:{port}" in done.stderr
    assert [[*link] for link in json.loads(done.stdout)["links"]] == [["hosts", "trips"]]


def test_a_kit_of_links_says_what_it_cannot_do(linked, tmp_path):
    assert "no host near" in refusal(run_py(tmp_path / "kit", "links", "--to", "near"))
    assert "only links" in refusal(run_py(tmp_path / "kit"))
    assert "goes with --kit" in refusal(qplan("calibrate", "--target", linked, "--links"))
    file = tmp_path / "kit/kit.json"
    file.write_text(file.read_text().replace('"entries": []', '"entries": [1]'))
    assert "damaged or edited" in refusal(run_py(tmp_path / "kit"))


def test_a_kit_notices_another_release_than_its_own(tmp_path):
    (tmp_path / "requirements.txt").write_text(
        f"numpy~={numpy.__version__}\nonnxruntime~=1.3.0\nabsent==1.0\n"
    )
    (warning,) = other_releases(tmp_path)
    assert warning.startswith("onnxruntime ") and "those of 1.3;" in warning
