"""A tensor-parallel group on workers: its tokens, its failures, its heat, its parts and its server."""

import dataclasses
import os
import signal
import threading
import time

import chaos
import pytest
from fleet import Fleet, loopback, serving, until
from harness import before_each, run_py
from hosted import OPTIONS, PROMPT, QUICK, interrupted, rehomed, taken_direct_port
from servers import serving as http

from qplan.runtime import Bundle, BundleError
from qplan.runtime.engines.tvm_library import TvmEngine
from qplan.runtime.format.manifest import read_manifest
from qplan.runtime.hosts.channels import Channel
from qplan.runtime.hosts.keys import Keys
from qplan.runtime.hosts.worker import Worker
from qplan.runtime.supervision import governor

PROMPTS = [list(range(2, 3 + 5 * n)) for n in range(7)]
ALL = ["a", "b", "c"]


@pytest.fixture(scope="module")
def keys(trio):
    assert run_py(trio, "keygen", trio.with_name("keys")).returncode == 0
    return trio.with_name("keys")


@pytest.fixture(scope="module")
def links(keys):
    return dataclasses.replace(QUICK, keys=keys)


@pytest.fixture(scope="module")
def running(trio, keys):
    """Each worker has only its part."""
    parts = trio.with_name("parts")
    assert run_py(trio, "pack", parts).returncode == 0
    with Fleet(trio, "--keys", keys, parts=parts) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def expected(alone):
    return alone.generate(PROMPT, **OPTIONS).ids


def test_a_group_gives_one_devices_tokens_and_only_tokens_reach_the_runner(
    trio, fleet, links, alone, log, monkeypatch
):
    sizes, receive = [], Channel.receive
    monkeypatch.setattr(Channel, "receive", lambda self: sizes.append(receive(self)) or sizes[-1])
    with Bundle(trio, links=links) as model:
        assert "PyTorch's answer" in list(model.check())[-1]
        found = model.generate_batch(PROMPTS, samples=2, **OPTIONS)
        assert [x.ids for x in found] == [x.ids for x in alone.generate_batch(PROMPTS, samples=2, **OPTIONS)]
        sizes.clear()
        assert model.generate(PROMPT, speculation=False, **OPTIONS).devices == ALL
    assert len(sizes) == OPTIONS["max_new_tokens"] and max(len(part) for (part,) in sizes) < 200
    assert not log


def test_each_host_gets_only_its_share(trio, running):
    manifest = read_manifest(trio)

    def weights(stage):
        folder = trio.with_name("parts") / f"host-{manifest.deployment.devices[stage.device].host}"
        return {(folder / stage.file).parent / item["file"] for item in stage.options["weights"]}

    def held(stage):
        return sum(file.stat().st_size for file in weights(stage))

    members, whole = [s for s in manifest.stages if s.members], [s for s in manifest.stages if not s.members]
    assert len(members) == 3 and max(map(held, members)) < min(map(held, whole))
    shipped = {*trio.with_name("parts").rglob("*.bin")}
    assert shipped == {file for stage in manifest.stages for file in weights(stage)}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize(("host", "device"), [("left", "a"), ("right", "c")])
def test_a_lost_member_loses_no_token_and_is_taken_back(
    trio, fleet, links, expected, log, host, device, number
):
    with Bundle(trio, links=links) as model:
        assert interrupted(model, lambda: fleet.signal(host, number)) == expected
        assert device not in model.pipeline.devices
        (switch,) = log
        assert "switching from the plan 'main'" in switch and f"host {host} (127.0.0.1" in switch
        if number == signal.SIGKILL:
            fleet.workers[host].wait()
        fleet.mend()
        until(lambda: time.sleep(0.1) or model.generate([3], max_new_tokens=1).devices == ALL)
        assert model.generate(PROMPT, **OPTIONS).ids == expected


@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_a_follower_whose_engine_fails_is_blamed_and_not_those_that_wait_for_it(
    trio, fleet, links, expected, log, monkeypatch, fault
):
    fleet.kill("middle")
    broken, released = threading.Event(), threading.Event()

    def strike(engine, *_):
        if broken.is_set() and engine.stage.members:
            assert fault == "hangs" and released.wait(), "it broke"

    before_each(monkeypatch, TvmEngine, "_run", strike)
    with serving(Worker(trio, read_manifest(trio), "middle", Keys.read(links.keys, "middle"))):
        try:
            with Bundle(trio, links=dataclasses.replace(links, deadline_s=1.5)) as model:
                assert interrupted(model, broken.set) == expected
        finally:
            released.set()
    switch = next(line for line in log if "switching" in line)
    assert [f"host {host} " in switch for host in fleet.hosts] == [host == "middle" for host in fleet.hosts]
    assert ("missed the deadline" if fault == "hangs" else "it broke") in switch


@pytest.mark.parametrize("overlap", [1, 8])
def test_seeded_faults_under_eight_requests_lose_nothing(trio, fleet, links, alone, overlap):
    tokens = [alone.generate(p, max_new_tokens=4 + n, ignore_eos=True).ids for n, p in enumerate(PROMPTS)]
    with Bundle(trio, 8, links) as model:
        model.manifest = dataclasses.replace(model.manifest, overlap=overlap, groups=min(2, overlap))
        outcome = chaos.play(model, fleet, PROMPTS, tokens, 3, overlap, heartbeat_s=links.heartbeat_s)
        assert (outcome.wrong, outcome.faults.total()) == (0, 3)
        assert model.pipeline.switches >= 2


def test_a_hot_follower_moves_the_answer_and_a_hot_group_is_paced(
    trio, fleet, links, expected, log, monkeypatch
):
    monkeypatch.setattr(governor, "READ_EVERY_S", 0.001)
    monkeypatch.setattr(governor, "_LEAST_BURST_S", 0.001)

    def heat(degrees, *names):
        for name in names:
            trio.with_name("new").write_text(f"{degrees}000")
            trio.with_name("new").replace(trio.with_name(name))

    def answered():
        found = model.generate(PROMPT, **OPTIONS)
        assert found.ids == expected
        return found.devices

    try:
        with Bundle(trio, links=links) as model:
            assert answered() == ALL
            heat(95, "c")
            until(lambda: "c" not in answered())
            assert "c is at 95 of 100 °C" in log[0]
            heat(40, "c")
            until(lambda: answered() == ALL)
        with Bundle(trio, links=links) as model:
            deployment = model.manifest.deployment
            alone = dataclasses.replace(deployment, plans=deployment.plans[:1])
            model.manifest = dataclasses.replace(model.manifest, deployment=alone)
            heat(95, "c")
            until(lambda: answered() == ALL and "pacing the work: c is at 95" in log[-1])
    finally:
        heat(40, "c")


def test_a_server_shares_prefixes_on_a_group_and_outlives_a_follower(trio, fleet, links, alone):
    prompts = [[*range(2, 40), last] for last in (7, 8, 9)]
    texts = [alone.generate(prompt, max_new_tokens=8).text for prompt in prompts]

    def ask(prompt):
        request = {"model": "tiny", "prompt": prompt, "max_tokens": 8, "temperature": 0, "n": 2}
        status, reply = server.call("/v1/completions", request)
        assert status == 200, reply
        (text,) = {choice["text"] for choice in reply["choices"]}
        return text, reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    with Bundle(trio, 4, links) as model, http(model) as server:
        assert [ask(prompt) for prompt in prompts[:2]] == [(texts[0], False), (texts[1], True)]
        assert server.metric("qplan_plan_switches_total") == 0
        fleet.kill("middle")
        assert ask(prompts[2])[0] == texts[2]
        assert server.call("/health")[0] == 200 and server.metric("qplan_plan_switches_total") == 1


@pytest.mark.parametrize("homes", [(None, "far", "far"), ("far", None, "far")], ids=["leads", "follows"])
def test_the_runner_may_be_a_member_and_a_host_may_hold_two(trio, expected, tmp_path, homes):
    folder = rehomed(trio, tmp_path / "bundle", loopback("far"), dict(zip(ALL, homes, strict=True)))
    with Fleet(folder) as fleet, Bundle(folder, links=QUICK) as model:

        def restart():
            fleet.kill("far")
            fleet.mend()

        first = model.generate(PROMPT, **OPTIONS)
        assert (first.ids, first.devices) == (expected, ALL)
        assert interrupted(model, restart) == expected


def test_a_group_whose_direct_port_is_taken_says_so_and_a_standby_answers(trio, fleet, links, expected, log):
    with taken_direct_port(trio, "right") as port, Bundle(trio, links=links) as model:
        assert model.generate(PROMPT, **OPTIONS).ids == expected
    assert any(f"cannot listen on 127.0.0.1:{port}" in line and "a group needs it" in line for line in log)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_the_child_of_a_fork_sends_nothing_under_its_parents_keys(trio, fleet, links, expected, log):
    """It would repeat their nonces."""
    with Bundle(trio, links=links) as model:
        model.generate([3], max_new_tokens=1)
        if not (child := os.fork()):
            try:
                model.generate([4], max_new_tokens=1)
            except BundleError as error:
                os._exit(int("before a fork" not in str(error)))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert (model.generate(PROMPT, **OPTIONS).ids, log) == (expected, [])
