"""Two workers read one prompt at once, and either may be lost meanwhile."""

import dataclasses
import signal

import pytest
from harness import executor_of
from sequences import tokens

from qplan.runtime import Bundle, Links

GREEDY = {"max_new_tokens": 4, "ignore_eos": True}


@pytest.mark.parametrize(("host", "number"), [("left", signal.SIGKILL), ("right", signal.SIGSTOP)])
def test_a_worker_that_is_lost_amid_a_prompt_changes_no_token(pair, fleet, alone, host, number):
    prompt = tokens(100, 0)
    with Bundle(pair, links=Links(heartbeat_s=0.25)) as model:
        main, *standbys = model.manifest.deployment.plans
        assert main.pipeline_chunk and not any(plan.pipeline_chunk for plan in standbys)
        plans = [dataclasses.replace(main, pipeline_chunk=8), *standbys]
        deployment = dataclasses.replace(model.manifest.deployment, plans=plans)
        model.manifest = dataclasses.replace(model.manifest, deployment=deployment)
        batch, (answer,) = model.batch(1), model.answers(prompt, **GREEDY)
        batch.add([answer])
        batch.step()
        assert batch.work[answer] == 4
        fleet.signal(host, number)
        while batch:
            batch.step()
        assert answer.ids == alone.generate(prompt, **GREEDY).ids
        assert (executor_of(model).switches, executor_of(model).pipeline_chunk) == (1, 0)
    if number == signal.SIGKILL:
        fleet.workers[host].wait()
