"""The server over two workers, of which one and then both are lost."""

import openai
import pytest
from fleet import until
from servers import probe_at_every_health_check, serving

from qplan.runtime import Bundle, Links, Sampling

HELLO = [{"role": "user", "content": "Hi"}]


def test_answers_outlive_one_worker_and_health_turns_red_without_both(pair, fleet, alone, monkeypatch):
    probe_at_every_health_check(monkeypatch)
    select, options = {"min_samples": 2, "wave": 1}, {"max_new_tokens": 8, "sampling": Sampling(1.0, seed=1)}
    expected = alone.best_of(HELLO, 4, select, **options)
    with Bundle(pair, 4, Links(heartbeat_s=0.25)) as model, serving(model) as server:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0)

        def ask():
            extra = {"best_of": 4, "selection": select}
            request = {"model": "tiny", "messages": HELLO, "max_tokens": 8, "seed": 1, "extra_body": extra}
            (choice,) = client.chat.completions.create(**request).choices
            assert choice.message.content == expected.completion.text
            assert choice.selection["tokens"] == expected.report["tokens"]
            assert "on another host" in choice.selection["energy_source"]

        ask()
        fleet.kill("left")
        ask()
        assert server.call("/health")[0] == 200 and server.metric("qplan_plan_switches_total") >= 1
        fleet.kill("right")
        assert server.call("/health")[0] == 503
        with pytest.raises(openai.InternalServerError, match="no standby plan can run"):
            ask()
        fleet.mend()
        until(lambda: server.call("/health")[0] == 200)
        ask()
