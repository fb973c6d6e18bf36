"""The parts of failover, with no engine behind them."""

import threading
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from heat import chips, manifest_of

from qplan.runtime import BundleError
from qplan.runtime.engines import Chunk
from qplan.runtime.errors import LostError
from qplan.runtime.generation.sequence import Choice
from qplan.runtime.supervision.in_flight import InFlightSteps
from qplan.runtime.supervision.policy import Policy
from qplan.runtime.supervision.replicas import Replicas
from qplan.runtime.supervision.supervisor import Health


def ended(outcome):
    future = Future()
    (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
    return future


def test_an_interrupt_during_a_replay_leaves_no_pass_to_wait_for():
    def retry(*_):
        raise KeyboardInterrupt

    flights = InFlightSteps(lock := threading.RLock(), retry, lambda *_: None)
    with lock:
        results = [flights.add(lambda: ended(LostError("gone", ["a"])), [slot]) for slot in range(2)]
        with pytest.raises(KeyboardInterrupt):
            flights.drain()
    assert [type(result.exception(0)) for result in results] == [BundleError] * 2


@pytest.mark.parametrize(("dies", "holds_s"), [(True, [2, 2, 2]), (False, [2, 4, 8])])
def test_a_link_that_stays_cut_between_live_workers_is_tried_ever_more_rarely(dies, holds_s):
    now, down, found = 0, {}, []
    policy = Policy(manifest_of(chips(), None), lambda: ({}, {}), lambda: down, lambda: now, 2)
    main, standby = policy.plans
    for _ in holds_s:
        policy.blame(LostError("lost", ["gpu"]))
        start, down = now, {"gpu": "lost"} if dies else {}
        while policy.choose(standby)[0] is not main:
            now, down = now + 1, {}
        found.append(now - start)
    assert found == holds_s


def test_replicas_may_have_their_heads_in_different_places():
    class Copy:
        engines, routes = [], {}

        def health(self):
            return Health.SOUND, ""

        def __init__(self, rows):
            self.submit = lambda *_: ended(rows)

    chosen, logits = Choice(7, None), np.arange(4, dtype=np.float32)
    copies = [Copy(np.array([chosen], object)), Copy(logits[None])]
    replicas = Replicas(SimpleNamespace(decoder=None, rewind=None), 2, copies)
    first, second = replicas.step([3, 3], [Chunk(1, 1, 1), Chunk(0, 1, 1)])
    assert second is chosen
    np.testing.assert_array_equal(first, logits, strict=True)
