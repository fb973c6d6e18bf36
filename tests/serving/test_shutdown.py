"""A server that is told to stop while it has work."""

import json
import signal
import threading

import pytest
from harness import engines_of, hold_until
from installs import amend, install
from servers import served, serving

from qplan.runtime import Bundle
from qplan.runtime.serving import shutdown

TEXT = "/v1/completions"
SLOW = b"""
GRACE_S = 0.2
from ..generation.scheduler import Scheduler
Scheduler.step = lambda self, step=Scheduler.step: time.sleep(0.05) or step(self)
"""


def last_event(reply):
    return reply.read().decode().strip().rpartition("data: ")[2]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_each_request_gets_an_error_and_the_log_stays_clean(number, status, decoder_bundle, tmp_path):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("a background job passes on that it ignores this signal")
    folder, name = install(decoder_bundle("llama", "ort"), tmp_path / "b"), "runtime/serving/shutdown.py"
    amend(folder, name, (folder / name).read_bytes() + SLOW)
    with served(folder) as server:
        request = {"prompt": "a", "max_tokens": 600, "ignore_eos": True}
        streams = [server.send(TEXT, {**request, "stream": True}) for _ in range(16)]
        others = [server.send(TEXT, request) for _ in range(14)]
        others.append(server.send(TEXT, b"{", {"Content-Length": "100"}))  # its body never comes
        server.until("qplan_accepted", 30)
        server.process.send_signal(number)
        errors = [json.loads(last_event(each.getresponse())) for each in streams]
        for reply in (each.getresponse() for each in others):
            assert reply.status == 503
            errors.append(json.load(reply))
        assert [each["error"]["code"] for each in errors] == 31 * ["shutting_down"]
        assert server.end() == (status, "")


def test_a_request_that_ends_in_time_is_answered(decoder_bundle, monkeypatch):
    bundle, stopping = Bundle(decoder_bundle("llama", "ort"), 2), threading.Event()
    end = shutdown.Server._end_requests
    monkeypatch.setattr(shutdown, "GRACE_S", 60)
    monkeypatch.setattr(shutdown.Server, "_end_requests", lambda self: stopping.set() or end(self))
    hold_until(monkeypatch, stopping, engines_of(bundle)[0])
    with serving(bundle) as server:
        stream = server.send(TEXT, {"prompt": "a", "stream": True})
        server.until("qplan_accepted", 1)
    assert last_event(stream.getresponse()) == "[DONE]"
