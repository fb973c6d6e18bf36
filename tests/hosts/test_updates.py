"""Workers whose files change under them, and the first start on their hardware."""

from unittest import mock

import pytest
from fleet import Fleet, serving
from harness import executor_of
from installs import amend, copy_over, install, largest, spoil_known_answer, zero_in_place

from qplan.runtime import Bundle, BundleError, Links, check
from qplan.runtime.format.manifest import read_manifest
from qplan.runtime.hosts import stages
from qplan.runtime.hosts.worker import Worker

GREEDY = {"max_new_tokens": 6, "ignore_eos": True}


def test_a_worker_survives_its_own_bytes_and_stops_at_others(pair, alone, tmp_path):
    folder, expected = install(pair, tmp_path / "bundle"), alone.generate([5, 6], **GREEDY).ids
    with Fleet(folder) as fleet, Bundle(pair) as model:
        model.generate([5, 6], **GREEDY)
        copy_over(pair, folder)
        assert (model.generate([5, 6], **GREEDY).ids, executor_of(model).switches) == (expected, 0)
        for weights in folder.glob("hosts/right/stages/tvm/weights/*"):
            zero_in_place(weights)
        assert (model.generate([5, 6], **GREEDY).ids, executor_of(model).switches) == (expected, 1)
        assert fleet.workers["right"].wait(60) == 2
        assert "it was overwritten while in use" in fleet.log("right")
        fleet.start("right")
        assert fleet.workers["right"].wait(60) == 2 and "SHA-256" in fleet.log("right")


def test_a_worker_never_loads_a_later_bundles_stages(pair, tmp_path):
    folder = install(pair, tmp_path / "bundle")
    own = stages.HostStages(folder, read_manifest(folder), "left")
    own.load(1)
    folder.rename(tmp_path / "old")
    amend(install(pair, folder), str(largest(folder, "hosts/left/stages/**/*").relative_to(folder)), b"new")
    with pytest.raises(BundleError, match="another bundle"):
        own.load(2)
    assert own.slots == 1


def tried(folder, hosts):
    """The number of plans whose known answer a start checks."""
    first, *others = (serving(Worker(folder, read_manifest(folder), host, None)) for host in hosts)
    with (
        first,
        others[0] if others else mock.MagicMock(),
        mock.patch.object(check, "check_plan", wraps=check.check_plan) as trying,
        Bundle(folder, links=Links(wait_s=30 if others else 1)) as model,
    ):
        model.generate([5, 6], **GREEDY)
    return trying.call_count


def test_each_plan_is_checked_once_for_each_workers_hardware(pair, tmp_path, monkeypatch):
    folder, both = install(pair, tmp_path / "bundle"), ("left", "right")
    plans = len(read_manifest(folder).deployment.plans)
    assert [tried(folder, hosts) for hosts in (["left"], both, both)] == [1, plans, 0]
    monkeypatch.setattr(stages, "fingerprint", lambda _: "another board")
    assert tried(folder, both) == plans
    spoil_known_answer(folder)
    with pytest.raises(BundleError, match=r"on this hardware, in plan '.*', for the known input"):
        tried(folder, both)
