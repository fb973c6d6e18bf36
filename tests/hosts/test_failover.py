"""Workers die, freeze and hang in mid-answer, and the answer stays the same."""

import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import chaos
import pytest
from fleet import Fleet, serving, until
from hosted import OPTIONS, PROMPT, QUICK, interrupted, taken_direct_port

from qplan.runtime import Bundle, BundleError
from qplan.runtime.errors import StageError
from qplan.runtime.format.manifest import read_manifest
from qplan.runtime.hosts import stages
from qplan.runtime.hosts.frames import Call, Done, Frame
from qplan.runtime.hosts.worker import Worker
from qplan.runtime.supervision import governor
from qplan.runtime.telemetry import energy


@pytest.mark.parametrize(("host", "left"), [("left", "b"), ("right", "a")])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_answer_goes_on_and_the_worker_is_taken_back(pair, fleet, alone, log, host, left, number):
    expected = alone.generate(PROMPT, **OPTIONS).ids
    with Bundle(pair, links=QUICK) as model:
        assert interrupted(model, lambda: fleet.signal(host, number)) == expected
        assert model.pipeline.devices == [left]
        assert f"host {host} (127.0.0.1" in next(
            line for line in log if "switching from the plan 'main'" in line
        )
        if number == signal.SIGKILL:
            fleet.workers[host].wait()
        fleet.mend()
        until(lambda: model.generate([3], max_new_tokens=1).devices == ["a", "b"])
        assert "can be used again" in log[-1]
        assert model.generate(PROMPT, **OPTIONS).ids == expected


def test_a_worker_that_restarts_between_two_tokens_has_its_cache_rebuilt(pair, fleet, alone):
    with Bundle(pair, links=QUICK) as model:

        def restart():
            fleet.kill("right")
            fleet.mend()

        assert interrupted(model, restart) == alone.generate(PROMPT, **OPTIONS).ids


@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_an_engine_that_hangs_or_raises_in_a_live_worker(pair, fleet, alone, log, monkeypatch, fault):
    fleet.kill("left")
    broken, released, open_engine = threading.Event(), threading.Event(), stages.open_engine

    def faulty(*arguments):
        engine = open_engine(*arguments)
        run = engine._run
        engine._run = lambda *given: (
            (fault == "hangs" and released.wait()) / 0 if broken.is_set() else run(*given)
        )
        return engine

    monkeypatch.setattr(stages, "open_engine", faulty)
    with serving(Worker(pair, read_manifest(pair), "left", None)):
        try:
            with Bundle(pair, links=dataclasses.replace(QUICK, deadline_s=1.5)) as model:
                assert interrupted(model, broken.set) == alone.generate(PROMPT, **OPTIONS).ids
        finally:
            released.set()
    switch = next(line for line in log if "to 'without a': host left" in line)
    assert ("missed the deadline" if fault == "hangs" else "failed: division by zero") in switch


@pytest.mark.parametrize("overlap", [1, 8])
def test_seeded_faults_under_eight_requests_lose_nothing(pair, fleet, alone, overlap):
    prompts = [list(range(2, 3 + 5 * n)) for n in range(7)]
    expected = [alone.generate(p, max_new_tokens=4 + n, ignore_eos=True).ids for n, p in enumerate(prompts)]
    with Bundle(pair, 8, QUICK) as model:
        decoder = dataclasses.replace(model.decoder, prefill_chunk=8)
        model.manifest = dataclasses.replace(
            model.manifest, overlap=overlap, groups=min(2, overlap), decoder=decoder
        )
        outcome = chaos.play(model, fleet, prompts, expected, 4, overlap, heartbeat_s=QUICK.heartbeat_s)
        assert (outcome.wrong, outcome.faults.total()) == (0, 4)
        assert model.pipeline.switches >= 2


def test_replicas_share_the_answers_fail_apart_and_take_over_from_each_other(pair, fleet, alone, log):
    prompts, options = [PROMPT, [9], [4, 4]], OPTIONS | {"samples": 2}
    expected = [each.ids for each in alone.generate_batch(prompts, **options)]

    def answered(fault=lambda: None):
        answers, batch = [a for p in prompts for a in model.answers(p, **options)], model.batch(6)
        batch.add(answers)
        while min(len(answer.ids) for answer in answers) < 3:
            batch.step()
        fault()
        while batch:
            batch.step()
        return [answer.ids for answer in answers]

    links = dataclasses.replace(QUICK, replicas=2)
    with Fleet(pair, "--replica", "1") as second, Bundle(pair, links=links) as model:
        assert answered(lambda: second.kill("left")) == expected
        assert [copy.plan.name for copy in model.pipeline.copies] == ["main", "without a"]
        assert answered(lambda: second.signal("right", signal.SIGSTOP)) == expected
        assert "replica 1 has no sound plan" in log[-1]
        second.signal("right", signal.SIGCONT)
        until(lambda: answered() == expected and "replica 1 can be used again" in log)
        assert answered(lambda: [fleet.kill(host) for host in fleet.hosts]) == expected
        with pytest.raises(BundleError, match="no standby plan can run"):
            answered(lambda: second.kill("right"))


def test_replicas_load_with_half_of_them_down_and_take_them_in_later(pair, fleet, alone, log):
    expected = [alone.generate(PROMPT, **OPTIONS).ids] * 2

    def answered():
        return [each.ids for each in model.generate_batch([PROMPT] * 2, **OPTIONS)]

    with Bundle(pair, links=dataclasses.replace(QUICK, replicas=2, wait_s=1)) as model:
        assert answered() == expected
        with Fleet(pair, "--replica", "1"):
            until(lambda: answered() == expected and "replica 1 can be used again" in log)
            assert model.pipeline.copies[1].length(0)
    for host in fleet.hosts:
        fleet.kill(host)
    with pytest.raises(BundleError, match="no standby plan can run"):
        Bundle(pair, links=dataclasses.replace(QUICK, replicas=2, wait_s=0)).batch()


def test_the_workers_meters_pace_the_runner(pair, fleet, log, monkeypatch):
    watts, total = 1.0, SimpleNamespace(joules=0.0, seconds=time.monotonic())

    def joules():
        last_s, total.seconds = total.seconds, time.monotonic()
        total.joules += watts * (total.seconds - last_s)
        return total.joules

    def paced():
        return [line for line in log if "pacing" in line]

    monkeypatch.setattr(
        energy, "find_meter", lambda *_: SimpleNamespace(name="a meter", joules=joules, lags=False)
    )
    monkeypatch.setattr(governor, "READ_EVERY_S", 0.01)
    manifest = read_manifest(pair)
    deployment = dataclasses.replace(manifest.deployment, power_limit_w=1e4)
    manifest = dataclasses.replace(manifest, deployment=deployment)
    with contextlib.ExitStack() as stack:
        for host in fleet.hosts:
            fleet.kill(host)
            stack.enter_context(serving(Worker(pair, manifest, host, None)))
        model = stack.enter_context(Bundle(pair))
        model.manifest = manifest
        for _ in range(8):
            model.generate(PROMPT, **OPTIONS)
        assert paced() == []
        watts = 1e6
        monkeypatch.setattr(governor, "_LEAST_DUTY", 0.5)
        until(lambda: model.generate(PROMPT, **OPTIONS) and paced())
        assert paced() == ["pacing the work: the meters read more than limits.power, 1e+04 W"]


def test_the_runner_starts_on_a_standby_and_says_so(pair, fleet, alone):
    fleet.kill("right")
    command = [sys.executable, pair / "run.py", "generate", "--ids", "3", "--wait", "1", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    assert (found["ids"], found["devices"]) == (alone.generate([3]).ids, ["a"])
    assert "to 'without b': host right" in done.stderr


def test_the_runner_ends_cleanly_on_sigterm(pair, fleet):
    command = [sys.executable, pair / "run.py", "bench", "--runs", "1000000"]
    fleet.kill("right")  # so that it says when it has started
    with subprocess.Popen([*command, "--wait", "1"], stderr=subprocess.PIPE, text=True) as runner:
        runner.stderr.readline()
        runner.terminate()
        assert (runner.wait(60), "Traceback" in runner.stderr.read()) == (143, False)


def test_a_pipeline_does_without_a_direct_port_and_says_so_once(pair, fleet, alone, log):
    with taken_direct_port(pair, "right") as port, Bundle(pair, links=QUICK) as model:
        assert "PyTorch's answer" in list(model.check())[-1]
        found = model.generate(PROMPT, **OPTIONS)
    assert (found.ids, found.devices) == (alone.generate(PROMPT, **OPTIONS).ids, ["a", "b"])
    (line,) = log
    assert f"host right: it cannot listen on 127.0.0.1:{port}" in line and "each token takes longer" in line


def test_a_pass_that_has_waited_for_its_stage_is_dropped_if_it_is_stale_or_the_worker_stops(pair):
    own = stages.HostStages(pair, read_manifest(pair), "left")
    own.load(1)
    frame = Frame("", 0, 0, Call("free", next(iter(own.own)), 0))
    assert own.run(frame, lambda _: True).message == Done()
    with pytest.raises(StageError, match="earlier plan"):
        own.run(frame, lambda _: False)
    own.finish()
    with pytest.raises(StageError, match="is stopping"):
        own.run(frame, lambda _: True)
